"""Multi-token prediction in training: against `transformers`, across layouts, and at the ends of documents."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from megatron_lite import GPTModel
from megatron_lite.architecture.flops import flops_per_token
from megatron_lite.config import plan_pipeline
from megatron_lite.engine.lookahead import look_ahead
from megatron_lite.errors import ConfigError
from megatron_lite.testing import assert_matches_single_process
from megatron_lite.training import Engine, train
from tests import jobs
from tests.jobs import GPT, LLAMA, MOE, NO_DROPOUT, PACKED, ZERO, layout
from tests.models.test_against_transformers import SIZES, close, llama_names
from tests.processes import read_metrics

transformers = pytest.importorskip("transformers")

MTP = "--num-layers 1 --mtp-num-layers 2 --mtp-loss-scaling-factor 0.7"
BALANCED = "--moe-aux-loss-coeff 1 --moe-z-loss-coeff 0.1 --moe-router-enable-expert-bias"


def test_one_process_gives_the_losses_and_gradients_of_transformers():
    config = transformers.MixtralConfig(**SIZES, num_local_experts=4, num_experts_per_tok=2, num_mtp_layers=2)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager").double()
    mtp = transformers.modeling_layers.MtpModel(model, 2).double()
    for param in (*model.parameters(), *mtp.layers.parameters()):
        param.data.normal_(1.0 if param.ndim == 1 else 0.0, 0.2)
    batch = {key: torch.tensor(values) for key, values in jobs.batch().items()}
    batch["labels"][0, :5] = batch["labels"][1, 9:] = -100  # A prompt, and padding.

    def loss_of(hidden, labels):
        return F.cross_entropy(model.lm_head(hidden).flatten(0, 1), labels.flatten())

    hidden = model.model(batch["tokens"]).last_hidden_state
    losses = [loss_of(hidden, batch["labels"])]
    for depth in (1, 2):  # Each is one token shorter than the last.
        positions = torch.arange(depth, 16).expand(4, -1)
        hidden = mtp.forward_layer(depth - 1, hidden[:, :-1], positions, None, input_ids=batch["tokens"][:, depth:])
        losses.append(loss_of(hidden, batch["labels"][:, depth:]))
    (losses[0] + 0.7 * (losses[1] + losses[2]) / 2).backward()

    params = dict(model.named_parameters())
    for name, param in mtp.layers.named_parameters():
        ours = name.replace("mtp_block", "transformer_layer").replace("post_norm", "final_layernorm")
        params[f"mtp.layers.{ours}"] = param
    weights = llama_names({name: param.data for name, param in params.items()})
    expected = llama_names({name: param.grad for name, param in params.items()})
    engine = Engine(jobs.job(LLAMA, MTP, "--num-layers 3 --num-experts 4 --rotary-base 1e6", NO_DROPOUT))
    engine.state.edit_weights(lambda shard: shard.tensor.copy_(weights[shard.name][shard.box.slices]))
    result = engine.compute_gradients(batch)
    assert [result.loss, *result.mtp_loss] == pytest.approx([loss.item() for loss in losses], rel=1e-6)
    gradients = engine.gradients()
    assert gradients.keys() == expected.keys()
    for name, gradient in gradients.items():
        close(gradient, expected[name])


def uneven_batch():
    """With 1, 3, 15 and 16 targets: the first sample has none at any depth, and some CP ranks have none either."""
    batch = jobs.batch()
    return batch | {"loss_mask": (np.arange(16) < np.array([[1], [3], [15], [16]])).astype(np.float32)}


@pytest.mark.parametrize(
    ("flags", "ranks"),
    [
        (f"{GPT} {layout(tp=2, pp=2, sp=True)} --pipeline-schedule zero-bubble --label-smoothing 0.1", 4),
        (f"{LLAMA} {layout(pp=2)} {ZERO} --pipeline-schedule interleaved --clip-grad 0.01", 4),
        (f"{MOE} {BALANCED} {layout(cp=2, ep=2)} --recompute-granularity full", 2),
        (f"{LLAMA} {layout(cp=4)}", 4),
        (f"{LLAMA} {layout(tp=2)} --lora-rank 2 --recompute-granularity full --distribute-saved-activations", 2),
    ],
    ids=["tied", "untied", "experts", "ranks with no targets", "lora"],
)
def test_a_layout_matches_one_process(flags, ranks):
    assert_matches_single_process(f"{flags} {MTP}", ranks, batches=[uneven_batch()])


def test_packed_documents_match_one_process_under_context_parallelism():
    assert_matches_single_process(f"{LLAMA} {MTP} {PACKED} {layout(cp=2)}", steps=1)


def step_of(flags, batch, dtype="float64"):
    engine = Engine(jobs.job(flags, MTP, NO_DROPOUT, dtype=dtype))
    return engine.compute_gradients(batch), engine.gradients()


def assert_same_step(actual, expected):
    assert actual[0].mtp_loss == pytest.approx(expected[0].mtp_loss, rel=1e-12)
    torch.testing.assert_close(actual[1], expected[1], rtol=1e-9, atol=1e-12)


def test_neither_the_micro_batch_nor_the_padding_changes_a_step():
    batch = uneven_batch()
    other_padding = batch | {"tokens": np.where(batch["loss_mask"], batch["tokens"], 7)}
    expected = step_of(f"{MOE} {BALANCED} --micro-batch-size 1", batch)
    actual = step_of(f"{MOE} {BALANCED} --micro-batch-size 4", other_padding)
    assert_same_step(actual, expected)
    assert actual[0].expert_loads == expected[0].expert_loads


@pytest.mark.parametrize("model", [GPT, f"{MOE} {jobs.DELTA_NET} --mixer gated_delta_net"], ids=["gpt", "delta net"])
def test_packed_documents_equal_the_same_documents_alone(model):
    lengths = [6, 1, 2, 7]
    documents = [jobs.batch(1, length, seed=length) for length in lengths]
    packed = {key: np.concatenate([one[key] for one in documents], axis=1) for key in ("tokens", "labels")}
    packed["document_ids"] = np.repeat([0, 1, 0, 1], lengths)[None]
    packed["position_ids"] = np.concatenate([np.arange(length) for length in lengths])[None]
    alone = {"tokens": np.zeros((4, 16), int), "labels": np.full((4, 16), -100)}
    for row, document in enumerate(documents):
        for key, values in document.items():
            alone[key][row, : lengths[row]] = values
    assert_same_step(step_of(model, packed), step_of(model, alone))


@seed(0)
@settings(max_examples=40)
@given(st.lists(st.integers(0, 1), min_size=1, max_size=9), st.integers(0, 9), st.integers(1, 4))
def test_a_depth_looks_no_further_than_its_document_and_the_padding(ids, real, depths):
    real = min(real, len(ids))
    arrays = dict.fromkeys(("tokens", "labels", "loss_mask"), np.arange(len(ids))[None])
    found = look_ahead(arrays, depths, padding_starts=np.array([real]), document_ids=np.array([ids]))
    for depth in range(1, depths + 1):
        expected = [
            i + depth if i + depth < real and len({*ids[i : i + depth + 1]}) == 1 else 0 for i in range(len(ids))
        ]
        assert all(array[0, depth - 1].tolist() == expected for array in found.values())


def test_the_main_loss_and_validation_are_those_of_the_model_without_it():
    with_mtp, without = (Engine(jobs.job(LLAMA, MTP, flags)) for flags in ("", "--mtp-num-layers 0"))
    assert with_mtp.compute_gradients(jobs.batch()).loss == without.compute_gradients(jobs.batch()).loss
    assert with_mtp.eval_step(jobs.batch()).loss == without.eval_step(jobs.batch()).loss


def test_each_depths_router_counts_once_and_moves_its_own_bias():
    engine = Engine(jobs.job(MOE, MTP, BALANCED, "--num-layers 2 --moe-layer-freq [0,1] --recompute-granularity full"))
    result = engine.train_step(jobs.batch())
    assert {layer: sum(loads) for layer, loads in result.expert_loads.items()} == dict.fromkeys((1, 2, 3), 4 * 16 * 2)
    weights = engine.weights()
    for place in (0, 1):
        bias = weights[f"mtp.layers.{place}.transformer_layer.mlp.router.expert_bias"]
        assert bias.tolist() == [1e-3 * np.sign(32 - load) for load in result.expert_loads[2 + place]]
    assert not torch.equal(weights["mtp.layers.0.eh_proj.weight"], weights["mtp.layers.1.eh_proj.weight"])


def test_fp16_scales_its_loss_with_the_main_one():
    _, expected = step_of(LLAMA, jobs.batch())
    result, gradients = step_of(f"{LLAMA} --fp16 --loss-scale 512 --fp32-residual-connection", jobs.batch(), dtype=None)
    assert result.loss_scale == 512
    for name, gradient in gradients.items():
        assert (gradient - expected[name]).norm() < 0.02 * expected[name].norm(), name


def test_flops_and_stage_balancing_count_it():
    def model(*flags):
        return jobs.job(LLAMA, "--num-layers 8", *flags).model

    head, projection = 6 * 16 * 101, 6 * 32 * 16
    deeper = flops_per_token(model("--num-layers 10"), 16)
    assert flops_per_token(model("--mtp-num-layers 2"), 16) == deeper + 2 * (head + projection)
    assert plan_pipeline(model(), 2).stages == (range(4), range(4, 8))
    assert plan_pipeline(model("--mtp-num-layers 2"), 2).stages == (range(7), range(7, 8))


def test_each_depths_loss_is_in_the_console_the_metrics_and_tensorboard(tmp_path, capsys):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    logs = f"--log-interval 1 --metrics-file {tmp_path}/metrics --tensorboard-dir {tmp_path}/board"
    train(f"{LLAMA} {MTP} --mock-data --train-iters 1 --eval-iters 0 {logs}")
    (record,) = read_metrics(tmp_path / "metrics")
    board = events.EventAccumulator(str(tmp_path / "board")).Reload()
    console = capsys.readouterr().out
    assert len({record["lm_loss"], record["mtp_1_loss"], record["mtp_2_loss"]}) == 3
    for depth in (1, 2):
        loss = record[f"mtp_{depth}_loss"]
        assert f"| mtp_{depth} loss: {loss:.6E} |" in console
        assert board.Scalars(f"mtp_{depth} loss")[0].value == pytest.approx(loss)


def test_what_would_not_train_it_refuses_it():
    job = jobs.job(LLAMA, MTP)
    with pytest.raises(ConfigError, match=r"custom loss or head\. Add --mtp-num-layers 0"):
        Engine(job, loss=lambda logits, batch: logits.sum(-1))
    model, tokens = GPTModel(job.model), torch.tensor(jobs.batch()["tokens"])
    with pytest.raises(ConfigError, match="would never train"):
        model(tokens)
    assert model.eval()(tokens).shape == (4, 16, 101)
