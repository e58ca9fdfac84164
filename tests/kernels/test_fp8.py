"""FP8 on torch's own product."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_lite.cli import main
from megatron_lite.comm import ParallelContext
from megatron_lite.config import validate_job
from megatron_lite.errors import ConfigError
from megatron_lite.kernels import torch_backend
from megatron_lite.kernels.fp8.products import scaled_product, widened
from megatron_lite.kernels.operands import Fp8Scaling
from megatron_lite.kernels.torch_backend import cast_to_fp8, transpose_fp8
from megatron_lite.planner import predict
from megatron_lite.tensor_parallel import ColumnParallelLinear
from megatron_lite.testing import assert_matches_single_process
from megatron_lite.training import Engine
from tests import jobs
from tests.jobs import BLOCKWISE, FP8_EXPERTS, FP8_TILED

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def spread_out(rows, width, seed=0):
    """Magnitudes differ so much that a wrong scale loses values."""
    generator = torch.Generator().manual_seed(seed)
    return (
        torch.randn(rows, width, generator=generator) * 30 ** torch.randn(rows, width, generator=generator)
    ).bfloat16()


@settings(max_examples=25)
@given(st.integers(1, 200), st.integers(1, 300), st.sampled_from(Fp8Scaling), st.sampled_from([E4M3, E5M2]))
def test_each_tile_is_rounded_under_the_least_power_of_two_that_holds_it(rows, width, scaling, dtype):
    x = spread_out(rows, width).double()
    height, across = {"TENSOR": (rows, width), "ROW_TILES": (1, 128), "SQUARE_TILES": (128, 128)}[scaling.name]
    expected = torch.empty_like(x)
    for strip, out_strip in zip(x.split(height), expected.split(height), strict=True):
        for tile, out in zip(strip.split(across, 1), out_strip.split(across, 1), strict=True):
            scale = 2 ** (tile.abs().max() / torch.finfo(dtype).max).log2().ceil()
            out.copy_((tile / scale).to(dtype).double() * scale)
    ours = widened(cast_to_fp8(x, dtype=dtype, scaling=scaling), torch.float64)
    assert torch.equal(ours[:rows], expected)
    assert len(ours) % 16 == 0 and not ours[rows:].any()


@pytest.mark.parametrize("scaling", Fp8Scaling)
@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_an_overflow_is_not_hidden_from_the_loss_scale(scaling, value):
    x = torch.ones(16, 32)
    x[3, 4] = value
    assert not widened(cast_to_fp8(x, dtype=E4M3, scaling=scaling), torch.float32)[3, 4].isfinite()


@pytest.mark.parametrize("scaling", [Fp8Scaling.TENSOR, Fp8Scaling.SQUARE_TILES])
def test_transposing_a_weight_rounds_nothing_again(scaling):
    weight = cast_to_fp8(spread_out(272, 656), dtype=E4M3, scaling=scaling)
    assert torch.equal(widened(transpose_fp8(weight), torch.float32), widened(weight, torch.float32).t())


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch 2.11 has no scaled_mm on a CPU")
def test_the_product_on_a_cpu_is_torchs_scaled_one():
    left = cast_to_fp8(torch.randn(32, 48), dtype=E5M2, scaling=Fp8Scaling.TENSOR)
    right = cast_to_fp8(torch.randn(16, 48), dtype=E4M3, scaling=Fp8Scaling.TENSOR)
    kind = F.ScalingType.TensorWise
    expected = F.scaled_mm(
        left.values, right.values.t(), left.scales, kind, right.scales, kind, output_dtype=torch.float32
    )
    torch.testing.assert_close(scaled_product(left, right, None, torch.float32), expected)


@pytest.mark.parametrize(
    ("model", "layout", "ranks"),
    [
        (jobs.GPT, f"{jobs.layout(tp=2, pp=2)} --recompute-granularity full --pipeline-schedule zero-bubble", 4),
        (jobs.LLAMA, f"{jobs.layout(tp=2, cp=2, sp=True)} --tp-comm-overlap {jobs.ZERO_3}", 4),
        (
            f"{jobs.LLAMA} --lora-rank 3",
            f"{jobs.layout(tp=2, sp=True)} --recompute-activations --recompute-modules mlp",
            4,
        ),
        (f"{jobs.LLAMA} {FP8_EXPERTS}", f"{jobs.layout(tp=2, ep=2, sp=True)} {jobs.ZERO}", 4),
        (
            f"{jobs.LLAMA} {FP8_EXPERTS}",
            f"{jobs.layout(tp=2, ep=2, etp=1)} --recompute-activations --recompute-modules moe_act",
            2,
        ),
    ],
    ids=["tp-pp", "sp-cp-zero-3", "lora-dp", "ep-etp", "ep"],
)
def test_blockwise_rounds_alike_in_every_layout(model, layout, ranks, capsys):
    assert_matches_single_process(f"{model} {FP8_TILED} {BLOCKWISE} {layout}", ranks, steps=2)
    assert "FP8 tiles" not in capsys.readouterr().err


def test_a_layout_that_cuts_tiles_says_so(capsys):
    jobs.on_engines(jobs.job(jobs.LLAMA, FP8_TILED, BLOCKWISE, "--ffn-hidden-size 128", jobs.layout(tp=2)), id)
    assert "whole FP8 tiles" in capsys.readouterr().err


def engine_of(*flags):
    return Engine(
        jobs.job(jobs.LLAMA, FP8_TILED, jobs.NO_DROPOUT, "--bf16", *flags, dtype=None), context=ParallelContext()
    )


@pytest.mark.parametrize("fp8", [BLOCKWISE, "--fp8-format hybrid"])
def test_gradients_are_near_16_bit_ones_and_each_weight_is_cast_once_a_step(fp8, monkeypatch):
    def gradients(engine):
        engine.compute_gradients(jobs.batch(length=8))
        engine.state.edit_weights(lambda shard: shard.tensor.mul_(0.5))
        engine.compute_gradients(jobs.batch(length=8))
        return torch.cat([gradient.flatten() for gradient in engine.gradients().values()])

    casts = Counter()
    dtypes = Counter()

    def counting(matrix, **options):
        casts["rows" if len(matrix) == 8 else "weight"] += 1
        dtypes[options["dtype"]] += 1
        return cast_to_fp8(matrix, **options)

    monkeypatch.setattr(torch_backend, "cast_to_fp8", counting)
    ours, plain = gradients(engine_of(fp8)), gradients(engine_of())
    assert 0.01 < (ours - plain).norm() / plain.norm() < 0.15
    steps, linears, microbatches = 2, 8, 4
    assert casts == {"weight": steps * linears, "rows": steps * linears * microbatches * 2}
    assert dtypes[E5M2] == (steps * linears * microbatches if "hybrid" in fp8 else 0)


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--fp8-recipe blockwise", "needs --fp8-format"), (f"{BLOCKWISE} --fp8-format hybrid", "Use --fp8-format e4m3")],
)
def test_a_recipe_that_cannot_apply_is_refused(flags, message):
    with pytest.raises(ConfigError, match=message):
        validate_job(jobs.job(jobs.LLAMA, FP8_TILED, flags), 1)


@pytest.mark.parametrize(("inputs", "outputs"), [(32, 1), (32, 24), (24, 32)])
def test_a_layer_of_ones_own_is_refused_if_a_width_would_be_padded(inputs, outputs):
    config = jobs.job(jobs.LLAMA, FP8_TILED, BLOCKWISE).model
    layer = ColumnParallelLinear(inputs, outputs, config=config, bias=False)
    with pytest.raises(ConfigError, match=f"{inputs} inputs and {outputs} outputs"):
        layer(torch.ones(4, 1, inputs, dtype=torch.float64))


def test_the_planner_counts_faster_products_and_their_casts():
    def seconds(flags, hardware):
        job = jobs.job("--preset llama3-8b --bf16 --lr 1e-4 --train-iters 9 --num-layers 4", flags, dtype=None)
        return predict(job, 1, hardware).iteration_time

    assert seconds(BLOCKWISE, "h100-sxm") < seconds("--fp8-format e4m3", "h100-sxm") < seconds("", "h100-sxm")
    assert seconds(BLOCKWISE, "a100-80gb") > seconds("", "a100-80gb")


def test_a_plan_for_a_gpu_without_fp8_says_so(capsys):
    for hardware, says_so in [("a100-80gb", True), ("h100-sxm", False)]:
        assert main(f"plan --preset gpt2 --bf16 --fp8-format e4m3 --gpus 1 --hardware {hardware}".split()) == 0
        assert ("has no FP8 speed" in capsys.readouterr().err) == says_so


def test_a_run_says_that_it_is_in_fp8_and_resumes_without(tmp_path, capsys):
    run = f"""train --preset llama-tiny --num-layers 1 --seq-length 16 --mock-data --vocab-size 256 --lr 1e-3 --bf16
        --peak-tflops 1 --train-iters 2 --save {tmp_path} --load {tmp_path}"""
    assert main(f"{run} --fp8-format e4m3 --fp8-recipe blockwise --exit-interval 1".split()) == 0
    assert "in bfloat16 with blockwise FP8" in "".join(capsys.readouterr())
    assert main(run.split()) == 0
    said = "".join(capsys.readouterr())
    assert "Changed since the checkpoint: --fp8-format: e4m3" in said
    assert "--fp8-recipe" not in said
