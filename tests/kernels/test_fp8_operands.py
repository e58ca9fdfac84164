"""How often our code has an operand quantised, and that it never uses a stale or a dropped copy.

The stand-in here rounds nothing, and tests nothing of Transformer Engine: test_vendor.py does that, on a GPU. It keeps
only Hopper's rule on which of a copy's two orientations a product reads.
"""

from collections import Counter
from types import SimpleNamespace

import pytest
import torch

from megatron_lite.comm import ParallelContext
from megatron_lite.kernels import Library
from megatron_lite.kernels.fp8 import weights as fp8_weights
from megatron_lite.kernels.vendor import transformer_engine
from megatron_lite.training import Engine
from tests import jobs

LAYERS, MICROBATCHES = 2, 4
SIZES = f"""--hidden-size 32 --ffn-hidden-size 64 --moe-ffn-hidden-size 32 --num-attention-heads 2 --num-query-groups 2
    --num-layers {LAYERS} --micro-batch-size 1 --global-batch-size {MICROBATCHES} --bf16 --lr 0.1 --optimizer sgd"""


class Copy(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def update_usage(self, rowwise_usage=None, columnwise_usage=None):
        assert self.rowwise or not (rowwise_usage or (columnwise_usage and not self.columnwise))
        self.rowwise = self.rowwise if rowwise_usage is None else rowwise_usage
        self.columnwise = self.columnwise if columnwise_usage is None else columnwise_usage


def general_gemm(first, second, out_dtype, layout, out=None, accumulate=False, bias=None, **_):
    assert first.rowwise if layout[0] == "T" else first.columnwise
    assert second.rowwise if layout[1] == "N" else second.columnwise
    left = second.float() if layout[1] == "N" else second.float().T
    product = left @ (first.float().T if layout[0] == "T" else first.float())
    if out is None:
        return (product.to(out_dtype),)
    return (out.add_(product) if accumulate else out.copy_(product),)


@pytest.fixture
def counts(monkeypatch):
    """Of the copies made, by their type. Meanwhile --fp8-format takes our products over the stand-in."""
    made = Counter()

    def quantizer(kind, device, rowwise, columnwise):
        def quantize(matrix):
            made[kind] += 1
            copy = matrix.clone().as_subclass(Copy)
            copy.rowwise, copy.columnwise = rowwise, columnwise
            return copy

        return SimpleNamespace(quantize=quantize)

    te = SimpleNamespace(Float8Tensor=Copy, Float8CurrentScalingQuantizer=quantizer)
    products = transformer_engine._Products(te, SimpleNamespace(general_gemm=general_gemm), "value", "gradient")
    names = [name for name in vars(Library()) if hasattr(products, name)]
    library = Library(**{name: getattr(products, name) for name in names})
    monkeypatch.setattr(transformer_engine, "library", lambda *_: library)
    return made


def engine_of(*flags):
    return Engine(jobs.job(*flags, SIZES, jobs.NO_DROPOUT, dtype=None), context=ParallelContext())


def test_each_operand_is_quantised_once_and_each_weight_once_a_step(counts):
    engine, linears = engine_of(jobs.LLAMA, "--fp8-format hybrid --transformer-impl transformer_engine"), 4 * LAYERS
    for step in (1, 2):
        engine.train_step(jobs.batch(MICROBATCHES))
        assert counts == {"value": step * linears * (1 + MICROBATCHES), "gradient": step * linears * MICROBATCHES}
    assert not fp8_weights._copies


@pytest.mark.parametrize(
    "model",
    [
        jobs.LLAMA,
        f"{jobs.MOE} --moe-router-topk 4",
        f"{jobs.LLAMA} --recompute-activations --recompute-modules mlp_act",
    ],
    ids=["dense", "moe", "recompute"],
)
def test_gradients_follow_the_weights_through_updates_and_edits(counts, model):
    def gradients(*flags):
        engine = engine_of(model, *flags)
        engine.train_step(jobs.batch(MICROBATCHES))
        engine.state.edit_weights(lambda shard: shard.tensor.mul_(0.5))
        engine.compute_gradients(jobs.batch(MICROBATCHES))
        return torch.cat([gradient.flatten() for gradient in engine.gradients().values()])

    ours, plain = gradients("--fp8-format hybrid --transformer-impl transformer_engine"), gradients()
    assert counts["gradient"]
    assert (ours - plain).norm() < 3e-2 * plain.norm()  # bf16's rounding.


def test_a_copy_is_shared_only_by_the_same_matrix_of_a_steady_weight():
    weight, other = torch.randn(2, 4, 4), torch.randn(4, 4)
    with fp8_weights.steady_weights([weight]):
        first = fp8_weights.quantized(weight, 0, torch.clone)
        assert fp8_weights.quantized(weight.detach(), 0, torch.clone) is first
        assert torch.equal(fp8_weights.quantized(weight, 1, torch.clone), weight[1])
        assert torch.equal(fp8_weights.quantized(weight.mT, 0, torch.clone), weight[0].T)
        assert fp8_weights.quantized(other, None, torch.clone) is not fp8_weights.quantized(other, None, torch.clone)
    assert fp8_weights.quantized(weight, 0, torch.clone) is not first
