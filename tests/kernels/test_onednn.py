"""The products that oneDNN computes on AMD's processors, forced on here whatever the processor."""

import pytest
import torch

from megatron_lite.kernels import accumulate_weight_grad, linear, linear_input_grad, onednn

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
