"""The back end for verl, against the real package. No test starts Ray."""

import importlib
import importlib.util
import json

import pytest
import torch

from megatron_lite.convert import export_checkpoint
from megatron_lite.errors import ConfigError
from megatron_lite.testing import run_ranks
from megatron_lite.training import Engine
from tests.jobs import LLAMA, ZERO_3, job, layout
from tests.processes import launch

pytestmark = [
    pytest.mark.download,
    pytest.mark.skipif(not importlib.util.find_spec("verl"), reason="needs verl, which `make test-outside` installs"),
]


@pytest.fixture(scope="module")
def verl():
    return importlib.import_module("tests.plugins.verl_job")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("verl")
    Engine(job(LLAMA, "--num-layers 4 --max-position-embeddings 64", dtype="float32")).save(root / "ours")
    export_checkpoint(root / "ours", root / "hf", "hf")
    return root / "hf"


def new_engine(configs):
    from verl.workers.engine import EngineRegistry

    engine = EngineRegistry.new("language_model", configs["engine_config"].strategy, **configs)
    engine.initialize()
    return engine


def load_in_transformers(folder):
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64)


def plain_loss(verl, logits_of, mode):
    """verl's loss on all samples at once, from whole logits: no packing, no ranks and none of the back end."""
    data = verl.rollouts(range(8))
    verl.tensordict_utils.assign_non_tensor(data, dp_size=1, batch_num_tokens=data["loss_mask"].sum().item())
    outputs = {"log_probs": [], "entropy": []}
    for ids in data["input_ids"].unbind():
        choices = torch.distributions.Categorical(logits=logits_of(ids[None])[0] / verl.TEMPERATURE)
        outputs["log_probs"].append(choices.log_prob(ids.roll(-1)))
        outputs["entropy"].append(choices.entropy())
    nested = {name: torch.nested.as_nested_tensor(rows, layout=torch.jagged) for name, rows in outputs.items()}
    return verl.verl_loss(mode)(nested, data)[0], outputs


@pytest.mark.parametrize(
    ("flags", "ranks", "mode"),
    [
        (ZERO_3, 4, "token-mean"),
        (layout(tp=2, cp=2, sp=True), 4, "seq-mean-token-mean"),
        (f"{layout(pp=2)} --pipeline-schedule zero-bubble-v", 4, "seq-mean-token-sum"),
    ],
)
def test_gradients_through_verls_loss_are_those_of_one_process_and_its_outputs_those_of_transformers(
    verl, folder, flags, ranks, mode
):
    def gradients(layout_flags):
        engine = new_engine(verl.configs(folder, layout_flags))
        share = verl.share_of(engine)
        output = engine.forward_backward_batch(verl.rollouts(share), verl.verl_loss(mode))
        return engine.engine.gradients(), share, output if engine.is_mp_src_rank_with_outputs() else None

    model = load_in_transformers(folder)
    loss, expected = plain_loss(verl, lambda ids: model(ids).logits, mode)
    loss.backward()
    alone, _, _ = gradients("")
    # transformers computes its norms and RoPE in fp32.
    norm = torch.cat([param.grad.flatten() for param in model.parameters()]).norm().item()
    our_norm = torch.cat([gradient.flatten() for gradient in alone.values()]).norm().item()
    assert our_norm == pytest.approx(norm, rel=1e-5)
    torch.testing.assert_close(alone["output_layer.weight"], model.lm_head.weight.grad, rtol=0, atol=1e-6)

    results = run_ranks(lambda _: gradients(flags), ranks)
    for found, _, _ in results:
        torch.testing.assert_close(found, alone, rtol=1e-9, atol=1e-12)
    spoken = [(share, output) for _, share, output in results if output is not None]
    assert [number for share, _ in spoken for number in share] == list(range(8))
    assert sum(sum(output["loss"]) for _, output in spoken) / len(spoken) == pytest.approx(loss.item(), rel=1e-5)
    for name, rows in expected.items():
        ours = [row for _, output in spoken for row in output["model_output"][name].unbind()]
        torch.testing.assert_close([row[:-1] for row in ours], [row[:-1] for row in rows], rtol=0, atol=1e-5)


def train_round(verl, engine):
    with engine.train_mode():
        output = engine.train_batch(verl.rollouts(verl.share_of(engine)), verl.verl_loss())
    return {"loss": sum(output["loss"]), "grad_norm": output["metrics"]["grad_norm"], "lr": engine.lr_scheduler_step()}


def log_probs(verl, engine):
    with engine.eval_mode():
        return engine.infer_batch(verl.rollouts(range(8)))["model_output"]["log_probs"]


def test_offloaded_adapters_train_stream_merged_turn_off_and_resume(verl, folder, tmp_path):
    configs = verl.configs(folder, "--lora-rank 2", param_offload=True, optimizer_offload=True)
    engine = new_engine(configs)
    start = log_probs(verl, new_engine(verl.configs(folder, forward_only=True))).values()
    assert [train_round(verl, engine)["lr"] for _ in range(2)] == [5e-3, 1e-2]
    trained = log_probs(verl, engine)
    assert (trained.values() - start).abs().max() > 1e-3
    with engine.disable_adapter():
        torch.testing.assert_close(log_probs(verl, engine).values(), start)

    weights, adapter = engine.get_per_tensor_param(layered_summon=False, base_sync_done=True)
    model = load_in_transformers(folder)
    model.load_state_dict(dict(weights))
    _, streamed = plain_loss(verl, lambda ids: model(ids).logits, "token-mean")
    assert adapter is None
    for ours, theirs in zip(trained.unbind(), streamed["log_probs"], strict=True):
        torch.testing.assert_close(ours[:-1], theirs[:-1], rtol=0, atol=1e-5)

    engine.save_checkpoint(str(tmp_path))
    resumed = new_engine(configs)
    resumed.load_checkpoint(str(tmp_path))
    assert [train_round(verl, resumed) for _ in range(2)] == [train_round(verl, engine) for _ in range(2)]
    engine.initialize()
    torch.testing.assert_close(log_probs(verl, engine).values(), start)


def test_verls_own_worker_trains_on_two_processes_as_one_engine_does(verl, folder, tmp_path):
    engine = new_engine(verl.configs(folder))
    steps = [train_round(verl, engine) for _ in range(3)]
    launch(2, "tests/plugins/verl_job.py", folder, tmp_path)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    for ours, theirs in zip(steps, ranks[0]["steps"], strict=True):
        assert theirs == pytest.approx(ours, rel=1e-6)  # The worker adds up the losses in fp32.
    expected = log_probs(verl, engine).values().tolist()
    assert ranks[0]["log_probs"] + ranks[1]["log_probs"] == pytest.approx(expected, abs=1e-9)


def test_what_the_back_end_cannot_do_is_refused(verl, folder):
    with pytest.raises(ConfigError, match="move together"):
        new_engine(verl.configs(folder, optimizer_offload=True))
    with pytest.raises(ConfigError, match="use_dynamic_bsz"):
        new_engine(verl.configs(folder, use_dynamic_bsz=False))
    engine = new_engine(verl.configs(folder))
    data = verl.rollouts(range(2))
    engine.forward_backward_batch(data, verl.verl_loss())
    with pytest.raises(ConfigError, match="do not add up"):
        engine.forward_backward_batch(data, verl.verl_loss())
    verl.tensordict_utils.assign_non_tensor(data, calculate_sum_pi_squared=True)
    with pytest.raises(ConfigError, match="calculate_sum_pi_squared"):
        engine.infer_batch(data)
