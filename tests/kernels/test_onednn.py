"""The products that oneDNN computes on AMD's processors, forced on here whatever the processor."""

import os
import subprocess
import sys

import pytest
import torch

from megatron_lite.kernels import accumulate_weight_grad, linear, linear_input_grad, onednn
from megatron_lite.tensor_parallel.matmul import parallel_matmul

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")


@pytest.fixture(autouse=True)
def always_onednn(monkeypatch):
    monkeypatch.setattr(onednn, "_amd_family", lambda: 26)
    monkeypatch.setattr(onednn, "_LEAST_PRODUCTS", 1)
    monkeypatch.setattr(onednn, "_CACHED_ELEMENTS", 1)


@pytest.mark.parametrize("rows", [1, 16, 37, 300])
def test_padding_and_blocks_change_no_product(rows):
    generator = torch.Generator().manual_seed(rows)
    x, weight, bias, grad = (
        torch.randint(-3, 4, shape, generator=generator).float() for shape in [(rows, 7), (600, 7), (600,), (rows, 600)]
    )
    assert torch.equal(linear(x, weight, bias), x @ weight.T + bias)
    assert torch.equal(linear(x, weight, bias, out=torch.empty(rows, 600)), x @ weight.T + bias)
    assert torch.equal(linear_input_grad(grad, weight, out=torch.empty(rows, 7)), grad @ weight)
    target = torch.ones(600, 7)
    accumulate_weight_grad(target, grad, x)
    assert torch.equal(target, 1 + grad.T @ x)


def test_an_experts_changing_row_counts_make_few_shapes():
    lengths = {rows: len(onednn._padded(torch.empty(rows, 1))) for rows in range(1, 4097)}
    assert len(set(lengths.values())) <= 48
    assert all(rows <= length <= max(rows + 15, 1.125 * rows) for rows, length in lengths.items())


@pytest.mark.parametrize("rows", [1, 37, 300])
def test_bf16_products_are_rounded_once_and_a_weights_gradient_never(rows):
    """Integers, whose sums fp32 holds exactly and bf16 does not."""
    generator = torch.Generator().manual_seed(rows)
    x, weight, bias, grad = (
        torch.randint(-99, 100, shape, generator=generator).bfloat16()
        for shape in [(rows, 70), (60, 70), (60,), (rows, 60)]
    )
    expected = (x.float() @ weight.float().T + bias).bfloat16()
    assert torch.equal(linear(x, weight, bias), expected)
    assert torch.equal(linear(x, weight, bias, out=torch.empty_like(expected)), expected)
    assert torch.equal(linear_input_grad(grad, weight), (grad.float() @ weight.float()).bfloat16())
    target = torch.ones(60, 70)
    accumulate_weight_grad(target, grad, x)
    assert torch.equal(target, 1 + grad.float().T @ x.float())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_bias_may_have_any_strides(dtype):
    x = torch.ones(5, 4, dtype=dtype)
    weight = torch.ones(3, 4, dtype=dtype)
    numbers = torch.arange(6, dtype=dtype)
    for bias in (numbers[::2], numbers[1:2].expand(3)):
        assert torch.equal(linear(x, weight, bias), 4 + bias.expand(5, 3))
        assert torch.equal(linear(x, weight, bias, out=x.new_empty(5, 3)), 4 + bias.expand(5, 3))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_layers_output_may_be_changed_in_place(dtype):
    x = torch.ones(5, 2, 4, dtype=dtype, requires_grad=True)
    parallel_matmul(x, torch.ones(3, 4, dtype=dtype)).mul_(2).sum().backward()
    assert torch.equal(x.grad, torch.full_like(x, 6))


def test_bf16_is_widened_where_onednn_is_kept_from_its_instructions():
    program = """
import torch
from megatron_lite.kernels import linear
ones = torch.ones(256, 256, dtype=torch.bfloat16)
assert (linear(ones, ones) == 256).all()
"""
    subprocess.run([sys.executable, "-c", program], env={**os.environ, "ONEDNN_MAX_CPU_ISA": "AVX2"}, check=True)
