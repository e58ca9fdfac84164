"""What an MoE layer asks of the device, at Qwen3-30B-A3B's sizes."""

import pytest
import torch

from megatron_lite.transformer import MoELayer
from null_gpu.engine import batch_for, build_engine
from null_gpu.events import Gemm, Kernel, Launch, Mark, NcclCall, Readback, Sync, of_type
from null_gpu.processes import run_as
from null_gpu.role import Role
from null_gpu.tracing import mark, measure

QWEN = """--preset mixtral-8x7b --hidden-size 2048 --num-attention-heads 32 --kv-channels 128 --num-query-groups 4
    --qk-layernorm --num-experts 128 --moe-ffn-hidden-size 768 --moe-router-topk 8 --moe-aux-loss-coeff 0.001
    --micro-batch-size 1 --lr 1e-4 --train-iters 9"""


def events_of_a_layer(flags):
    """The forward and backward passes of the middle one of three layers, and of its MoE sublayer alone."""
    engine = build_engine(f"{flags} --num-layers 3")
    batch = batch_for(engine)
    parent, sublayer = [
        (module, module.mlp) for module in engine._model.modules() if isinstance(getattr(module, "mlp", None), MoELayer)
    ][1]
    for name, module in (("layer", parent), ("sublayer", sublayer)):
        mark_passes(module, name)
    events = measure(lambda: engine.train_step(batch), warm_up=1).events
    return between_marks(events, "layer"), between_marks(events, "sublayer")


class Marker(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, name):
        ctx.name = name
        mark(name)
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        mark(ctx.name)
        return grad, None


def mark_passes(module, name):
    def after(_, __, output):
        if isinstance(output, tuple):
            return Marker.apply(output[0], name), *output[1:]
        return Marker.apply(output, name)

    module.register_forward_pre_hook(lambda _, inputs: (Marker.apply(inputs[0], name), *inputs[1:]))
    module.register_forward_hook(after)


def between_marks(events, name):
    first, second, third, fourth = (place for place, event in enumerate(events) if event == Mark(name))
    return events[first:second] + events[third:fourth]


def layer_events(flags, ep, etp=1):
    layout = f"--expert-model-parallel-size {ep} --tensor-model-parallel-size {etp} --global-batch-size {ep}"
    return run_as(Role(world_size=ep * etp, skew=0.2), events_of_a_layer, f"{QWEN} {layout} {flags}")


def kernel_names(events):
    return [kernel.name for kernel in of_type(events, Kernel)]


@pytest.mark.parametrize("ep", [1, 8, 64, 128])
def test_a_layer_is_under_a_hundred_launches_and_one_sync_whatever_its_local_experts(ep):
    layer, sublayer = layer_events("--bf16", ep)
    assert len(of_type(layer, Launch)) < 100
    assert len(of_type(sublayer, Launch)) <= 45
    assert of_type(layer, Readback) == [Readback("expert counts")]
    assert len(of_type(layer, Sync)) == 1
    # The device has the tokens to permute while the host waits.
    assert kernel_names(layer[: layer.index(of_type(layer, Sync)[0])])[-1] == "_scatter_kernel"
    # The router multiplies no fp32 copy, and every weight's gradient is added straight to its fp32 buffer.
    gemms = of_type(sublayer, Gemm)
    assert {gemm.input_dtype for gemm in gemms} == {"bfloat16"}
    assert {gemm.output_dtype for gemm in gemms if gemm.accumulates} == {"float32"}
    assert kernel_names(sublayer).count("_grouped_gemm_weight_grad_kernel") == (2 if ep <= 8 else 0)


@pytest.mark.parametrize(
    ("flags", "etp", "budget"),
    [
        ("--fp16 --no-disable-bias-linear", 1, 45),
        ("--bf16 --lora-rank 16 --lora-target-modules linear_fc1 linear_fc2", 1, 65),
        (
            "--bf16 --sequence-parallel --moe-router-score-function sigmoid --moe-router-enable-expert-bias "
            "--moe-router-load-balancing-type aux_loss --moe-z-loss-coeff 0.001",
            2,
            50,
        ),
    ],
    ids=["fp16 with biases", "LoRA", "ETP and the other router options"],
)
def test_no_option_loops_over_the_experts(flags, etp, budget):
    _, sublayer = layer_events(flags, ep=4, etp=etp)
    assert len(of_type(sublayer, Launch)) <= budget


def test_mixtrals_few_large_experts_keep_cublas_for_their_weight_gradients():
    flags = "--preset mixtral-8x7b --bf16 --micro-batch-size 1 --global-batch-size 1 --lr 1e-4 --train-iters 9"
    layer, sublayer = run_as(Role(no_oom=True), events_of_a_layer, flags)
    assert sum(gemm.accumulates and gemm.m * gemm.n >= 4096 * 14336 for gemm in of_type(sublayer, Gemm)) == 2 * 8
    assert len(of_type(layer, Launch)) < 100


def events_of_a_step(flags):
    engine = build_engine(f"{QWEN} --bf16 --num-layers 2 --vocab-size 1024 --moe-ffn-hidden-size 64 {flags}")
    batch = batch_for(engine)
    return measure(lambda: engine.train_step(batch), warm_up=1).events


def test_the_global_balancing_loss_reads_nothing_and_needs_fewer_collectives():
    layout = "--context-parallel-size 2 --expert-model-parallel-size 4 --global-batch-size 4"
    sequence, whole = (
        run_as(Role(world_size=4), events_of_a_step, f"{layout} --moe-router-load-balancing-type {kind}")
        for kind in ("seq_aux_loss", "global_aux_loss")
    )
    assert of_type(whole, Readback) == of_type(sequence, Readback)
    assert len(of_type(whole, Sync)) == len(of_type(sequence, Sync))
    # One all-reduce for the step takes the place of one for each layer and micro-batch.
    assert len(of_type(whole, NcclCall)) == len(of_type(sequence, NcclCall)) - 2 * 2 + 1
    # The forecast is made once a step, for all layers together.
    assert len(of_type(whole, Launch)) <= len(of_type(sequence, Launch)) + 20
