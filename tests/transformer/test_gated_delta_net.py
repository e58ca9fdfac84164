"""The gated delta net and gated attention under each layout. tests/convert compares one process with `transformers`."""

import re

import pytest
import torch

from megatron_lite.config import validate_job
from megatron_lite.errors import ConfigError
from megatron_lite.inference import evaluate
from megatron_lite.testing import assert_matches_single_process
from megatron_lite.training import Engine
from tests import jobs
from tests.checkpoints import full_logits, on_models

LINEAR = "--experimental-attention-variant gdn --linear-attention-freq 3"
HYBRID = f"{jobs.LLAMA} {jobs.DELTA_NET} {LINEAR} --attention-output-gate --qk-layernorm"
CHUNKWISE = "--linear-cp-mode chunkwise"


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param(jobs.layout(tp=2), id="the shared norm's gradient is summed without SP"),
        pytest.param(f"{jobs.layout(tp=4, sp=True)} --add-qkv-bias {jobs.ZERO}", id="fewer KV heads than ranks"),
        pytest.param(f"{jobs.layout(tp=2, cp=2, sp=True)} {jobs.PACKED} --micro-batch-size 2", id="headwise"),
        pytest.param(f"{jobs.layout(cp=2)} {CHUNKWISE} --seq-length 160", id="chunkwise, several chunks a run"),
        pytest.param(
            f"{jobs.layout(cp=4)} {CHUNKWISE} {jobs.PACKED} --micro-batch-size 2",
            id="chunkwise, runs shorter than the convolution",
        ),
        pytest.param(f"{jobs.layout(cp=2)} {CHUNKWISE} --linear-conv-kernel-dim 1", id="chunkwise, one tap"),
        pytest.param(f"{jobs.layout(tp=2, pp=2)} --pipeline-schedule zero-bubble --lora-rank 2", id="LoRA"),
        pytest.param(f"{jobs.layout(tp=2, cp=2)} --recompute-activations --recompute-modules gdn layernorm", id="gdn"),
        pytest.param(
            f"{jobs.layout(tp=2, cp=2)} {CHUNKWISE} --recompute-activations --recompute-modules core_attn gdn_norm_out",
            id="core_attn and gdn_norm_out",
        ),
    ],
)
def test_a_layout_matches_one_process(flags):
    assert_matches_single_process(f"{HYBRID} --global-batch-size 2 {flags}", steps=2)


def test_a_run_resumes_in_another_layout_and_cp_mode_and_is_evaluated(tmp_path):
    def first_part(engine):
        engine.train_step(jobs.batch(seed=0))
        engine.save(tmp_path)
        return [engine.train_step(jobs.batch(seed=seed)).loss for seed in (1, 2)]

    def second_part(engine):
        return [engine.train_step(jobs.batch(seed=seed)).loss for seed in (1, 2)]

    unbroken = jobs.on_engines(jobs.job(HYBRID, jobs.layout(tp=2, cp=2), jobs.ZERO), first_part)[0]
    other = jobs.job(HYBRID, jobs.layout(pp=2, cp=2), CHUNKWISE, f"--load {tmp_path}")
    assert jobs.on_engines(other, second_part)[0] == pytest.approx(unbroken, rel=1e-9)

    tokens = jobs.batch()["tokens"][0].tolist()
    expected = torch.nn.functional.cross_entropy(full_logits(tmp_path, tokens[:-1]), torch.tensor(tokens[1:]))
    loss = on_models(tmp_path, lambda model: evaluate(model, tokens, 15).loss, tp=4)[0]
    assert loss == pytest.approx(expected.item(), rel=1e-9)


def gradients(*flags, dtype="float64"):
    def compute(engine):
        engine.compute_gradients(jobs.batch())
        return engine.gradients()

    return jobs.on_engines(jobs.job(HYBRID, *flags, dtype=dtype), compute)[0]


@pytest.mark.parametrize(
    "flags", [jobs.layout(cp=2), f"{jobs.layout(cp=2)} {CHUNKWISE}"], ids=["headwise", "chunkwise"]
)
def test_bf16_gradients_are_near_the_exact_ones(flags):
    # In very narrow heads some queries and outputs are almost zero, and their norms magnify the rounding.
    smooth = "--norm-epsilon 0.03 --linear-key-head-dim 16"
    exact, rough = gradients(smooth), gradients(smooth, flags, dtype="bfloat16")
    error = sum((rough[name] - exact[name]).square().sum() for name in exact)
    assert error < 0.03**2 * sum(gradient.square().sum() for gradient in exact.values())


def test_lora_adapts_both_projections_and_freezes_the_rest():
    first_mixer = "decoder.layers.0.self_attention."
    trained = {name.removeprefix(first_mixer) for name in gradients("--lora-rank 2") if name.startswith(first_mixer)}
    parts = [f"linear_in.{part}" for part in ("query", "key", "value", "gate", "beta", "decay")]
    assert trained == {
        *(f"{layer}.lora_a.weight" for layer in ("linear_in", "linear_out")),
        *(f"{layer}.lora_b.weight" for layer in (*parts, "linear_out")),
    }


def test_each_recompute_module_saves_less():
    def saved_bytes(modules):
        flags = f"--recompute-activations --recompute-modules {modules}" if modules else ""
        engine = Engine(jobs.job(jobs.LLAMA, jobs.DELTA_NET, "--mixer gated_delta_net --num-layers 1", flags))
        storages = {}

        def pack(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            engine.compute_gradients(jobs.batch())
        return sum(tensor.untyped_storage().nbytes() for tensor in storages.values())

    assert saved_bytes("") > saved_bytes("gdn_norm_out") > saved_bytes("core_attn") > saved_bytes("gdn")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (jobs.layout(tp=2, cp=4), "Use --linear-cp-mode chunkwise"),
        ("--linear-num-value-heads 6", "--linear-num-value-heads 6 is not divisible by --linear-num-key-heads 4"),
        (f"{jobs.layout(tp=2)} --linear-num-key-heads 1", "--linear-num-key-heads 1 is not divisible by --tensor"),
        ("--linear-attention-freq [1,0]", "one 0 or 1 for each of the 3 layers"),
        ("--linear-attention-freq 0", "Give a positive period"),
        ("--mixer gated_delta_net", "Keep one of them"),
    ],
)
def test_what_cannot_be_built_is_refused(flags, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        validate_job(jobs.job(HYBRID, flags), None)


@pytest.mark.parametrize("flag", ["--experimental-attention-variant gdn", "--linear-attention-freq 2"])
def test_either_of_megatrons_two_flags_needs_the_other(flag):
    with pytest.raises(ConfigError, match="has no effect without"):
        validate_job(jobs.job(jobs.LLAMA, flag), None)
