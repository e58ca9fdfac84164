from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F

from megatron_lite.kernels import (
    RowGroups,
    accumulate_grouped_weight_grad,
    grouped_gemm,
    grouped_linear,
    grouped_linear_input_grad,
)
from megatron_lite.kernels.backend import force_backend
from megatron_lite.kernels.grouped_gemm import accumulate_grouped_bias_grad

DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
DTYPES = pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16], ids=str)
SIZES = pytest.mark.parametrize("sizes", [[5], [3, 1, 9], [0, 4, 0, 0, 7, 0], [0, 1], [0, 0]], ids=str)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def grouped_mm(monkeypatch):
    """Sends CPU tensors the way of an H100's, and counts the calls."""
    monkeypatch.setattr(grouped_gemm, "_has_grouped_kernel", lambda x: True)
    monkeypatch.setattr(F, "grouped_mm", Mock(wraps=F.grouped_mm))
    return F.grouped_mm


def integers(*shape, dtype=torch.float32, device="cpu"):
    """Values so small that every sum here is exact in every dtype."""
    return torch.randint(-3, 4, shape).to(device, dtype)


def make_groups(sizes, device="cpu"):
    return RowGroups(sizes, torch.tensor(sizes, device=device))


def assert_both_products(x, weight, bias, sizes):
    groups = make_groups(sizes, x.device)
    owners = torch.repeat_interleave(groups.counts)
    grad = integers(len(x), weight.shape[1], dtype=x.dtype, device=x.device)
    results = grouped_linear(x, weight, bias, groups), grouped_linear_input_grad(grad, weight, groups)
    expected = (
        (weight[owners] * x.unsqueeze(1)).sum(2) + (0 if bias is None else bias[owners]),
        (weight[owners] * grad.unsqueeze(2)).sum(1),
    )
    torch.testing.assert_close(results, expected, rtol=0, atol=0)
    assert all(result.is_contiguous() and not result.requires_grad for result in results)


def operands(sizes, outputs, inputs, biased, **options):
    x, weight = integers(sum(sizes), inputs, **options), integers(len(sizes), outputs, inputs, **options)
    return x, weight.requires_grad_(), integers(len(sizes), outputs, **options) if biased else None


@DEVICES
@DTYPES
@SIZES
@pytest.mark.parametrize(("outputs", "inputs", "biased"), [(8, 16, False), (8, 16, True), (3, 5, True)])
def test_each_row_meets_its_own_expert(outputs, inputs, biased, sizes, dtype, device):
    assert_both_products(*operands(sizes, outputs, inputs, biased, dtype=dtype, device=device), sizes)


@SIZES
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("biased", [False, True])
def test_grouped_mm_gives_the_same_products_in_one_call_each(biased, dtype, sizes, grouped_mm):
    assert_both_products(*operands(sizes, 8, 16, biased, dtype=dtype), sizes)
    products = 1 if biased else 2  # It cannot add a bias.
    assert grouped_mm.call_count == (products if len(sizes) > 1 and sum(sizes) else 0)


@pytest.mark.parametrize(
    ("experts", "weight"),
    [
        pytest.param(2, lambda: integers(2, 7, 16), id="odd outputs"),
        pytest.param(2, lambda: integers(2, 8, 15), id="odd inputs"),
        pytest.param(2, lambda: integers(2, 8, 17)[..., :16], id="odd stride"),
        pytest.param(2, lambda: integers(257)[1:].view(2, 8, 16), id="odd address"),
        pytest.param(1024, lambda: integers(1024, 4, 4), id="too many groups"),
    ],
)
def test_grouped_mm_never_sees_what_its_cuda_kernel_refuses(experts, weight, grouped_mm):
    stacked = weight()
    assert_both_products(integers(experts, stacked.shape[2]), stacked, None, [1] * experts)
    grouped_mm.assert_not_called()


@pytest.mark.gpu
@DTYPES
@pytest.mark.parametrize("sizes", [[3, 0, 9], [3, 0, 9, 1, 1, 2]], ids=str)
def test_no_product_waits_for_the_device(sizes, dtype):
    x, weight, bias = operands(sizes, 8, 16, True, dtype=dtype, device="cuda")
    groups, previous = make_groups(sizes, "cuda"), torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        out = grouped_linear(x, weight, bias, groups)
        grouped_linear_input_grad(out, weight, groups)
        accumulate_grouped_weight_grad(torch.zeros_like(weight), out, x, groups)
    finally:
        torch.cuda.set_sync_debug_mode(previous)


@DEVICES
@DTYPES
@SIZES
def test_weight_gradients_accumulate_in_place(sizes, dtype, device):
    grad, x = (integers(sum(sizes), width, dtype=dtype, device=device) for width in (4, 5))
    target = torch.ones(len(sizes), 4, 5, dtype=dtype, device=device)
    accumulate_grouped_weight_grad(target, grad, x, make_groups(sizes, device))
    products = [left.T @ right for left, right in zip(grad.split(sizes), x.split(sizes), strict=True)]
    assert torch.equal(target, 1 + torch.stack(products))


@DEVICES
@DTYPES
def test_a_wide_target_never_sees_a_rounded_product(dtype, device):
    ones = torch.ones(4100, 8, dtype=dtype, device=device)
    target = torch.full((3, 8, 8), 0.5, dtype=torch.promote_types(dtype, torch.float32), device=device)
    accumulate_grouped_weight_grad(target, ones, ones, make_groups([4097, 0, 3], device))
    assert [expert.unique().tolist() for expert in target] == [[4097.5], [0.5], [3.5]]


@pytest.mark.parametrize("sizes", [[2, 2], [2, 2, 1]], ids=str)
def test_groups_that_do_not_cover_the_rows_and_experts_are_refused(sizes):
    with pytest.raises(ValueError, match="do not fit 2 experts and 5 rows"):
        grouped_linear(integers(5, 4), integers(2, 3, 4), None, make_groups(sizes))


def test_rows_of_another_width_are_refused():
    with pytest.raises(ValueError, match=r"rows of width 4, not \[5, 3\]"):
        accumulate_grouped_weight_grad(integers(2, 3, 4), integers(5, 3), integers(5, 3), make_groups([2, 3]))


@DEVICES
@DTYPES
def test_bias_gradients_accumulate_without_rounding(dtype, device):
    target = torch.full((6, 8), 0.5, dtype=torch.promote_types(dtype, torch.float32), device=device)
    sizes = [4097, 0, 3, 0, 0, 1]
    accumulate_grouped_bias_grad(target, torch.ones(4101, 8, dtype=dtype, device=device), make_groups(sizes, device))
    assert [expert.unique().tolist() for expert in target] == [[size + 0.5] for size in sizes]


# Triton's interpreter multiplies bf16 wrongly.
TRITON_PLATFORMS = pytest.mark.parametrize(
    ("device", "dtype"),
    [
        ("cpu", torch.float16),
        *(pytest.param("cuda", d, marks=pytest.mark.gpu) for d in (torch.float16, torch.bfloat16)),
    ],
    ids=str,
)


@pytest.fixture
def only_triton(monkeypatch):
    """Fails any product that would loop over the experts."""
    pytest.importorskip("triton")
    monkeypatch.setattr(grouped_gemm, "torch_backend", None)
    monkeypatch.setattr(grouped_gemm, "_has_grouped_kernel", lambda x: False)
    with force_backend("triton"):
        yield


@TRITON_PLATFORMS
@pytest.mark.usefixtures("only_triton")
@pytest.mark.parametrize(
    ("sizes", "outputs", "inputs"),
    [
        pytest.param([0, 129, 0, 128, 1, 65, 0], 136, 200, id="ragged tiles"),
        pytest.param([3, 0, 70, 1, 9], 8, 130, id="LoRA down"),
        pytest.param([3, 0, 70, 1, 9], 130, 1, id="LoRA up"),
        pytest.param([0] * 5, 8, 16, id="no rows"),
    ],
)
def test_tritons_products_are_exact(sizes, outputs, inputs, device, dtype):
    x, weight, bias = operands(sizes, outputs, inputs, True, dtype=dtype, device=device)
    grad, groups = integers(len(x), outputs, dtype=dtype, device=device), make_groups(sizes, device)
    weight_grad, bias_grad = (torch.full(like.shape, 0.5, device=device) for like in (weight, bias))
    out, grad_x = grouped_linear(x, weight, bias, groups), grouped_linear_input_grad(grad, weight, groups)
    accumulate_grouped_weight_grad(weight_grad, grad, x, groups)
    accumulate_grouped_bias_grad(bias_grad, grad, groups)

    leaves = [tensor.detach().double().requires_grad_() for tensor in (x, weight, bias)]
    expected = torch.cat(list(map(F.linear, leaves[0].split(sizes), *leaves[1:])))
    expected.backward(grad.double())
    assert torch.equal(out, expected.to(dtype))
    assert torch.equal(grad_x, leaves[0].grad.to(dtype))
    assert torch.equal(weight_grad, leaves[1].grad.float() + 0.5)
    assert torch.equal(bias_grad, leaves[2].grad.float() + 0.5)


@TRITON_PLATFORMS
@pytest.mark.usefixtures("only_triton")
def test_triton_never_rounds_a_weight_gradient_or_mixes_experts(device, dtype):
    sizes = [4097, 0, 3, 1, 2]
    rows = torch.ones(sum(sizes), 8, dtype=dtype, device=device)
    rows[4100] = torch.inf
    target = torch.full((5, 8, 8), 0.5, device=device)
    accumulate_grouped_weight_grad(target, rows, rows, make_groups(sizes, device))
    assert [expert.unique().tolist() for expert in target] == [[4097.5], [0.5], [3.5], [torch.inf], [2.5]]


@pytest.mark.gpu
@pytest.mark.usefixtures("only_triton")
def test_tritons_rows_may_pass_two_to_the_31_elements():
    sizes, width = [2**16] * 4 + [3], 2**13
    if torch.cuda.mem_get_info()[0] < 3 * sum(sizes) * width:
        pytest.skip("needs 6 GiB of free GPU memory")
    groups, options = make_groups(sizes, "cuda"), {"dtype": torch.float16, "device": "cuda"}
    wide = torch.zeros(sum(sizes), width, **options)
    wide[-3:] = 1
    narrow = grouped_linear(wide, torch.full((5, 16, width), 1 / width, **options), None, groups)
    target = torch.zeros(5, 16, width, device="cuda")
    accumulate_grouped_weight_grad(target, narrow, wide, groups)
    assert [expert.unique().tolist() for expert in target] == [[0]] * 4 + [[3]]
