"""Norms and biases add their gradients straight into the engine's fp32 buffers."""

from types import SimpleNamespace

import pytest
import torch

from megatron_lite import kernels
from megatron_lite.kernels.backend import force_backend
from megatron_lite.tensor_parallel.matmul import parallel_matmul

PLATFORMS = [("torch", "cpu"), ("triton", "cpu"), pytest.param("triton", "cuda", marks=pytest.mark.gpu)]


def with_sink(tensor, start=0.0):
    tensor.grad_sink = SimpleNamespace(target=torch.full(tensor.shape, start, device=tensor.device))
    return tensor


def norm_gradients(backend, x, parameters):
    weight, bias = (*parameters, None)[:2]
    with force_backend(backend):
        normed = kernels.norm(x, weight, bias, eps=1e-5, rms=bias is None)
    wanted = [x, *(parameter for parameter in parameters if parameter.requires_grad)]
    return torch.autograd.grad(normed, wanted, x.detach().cos(), allow_unused=True)


@pytest.mark.parametrize(("backend", "device"), PLATFORMS)
@pytest.mark.parametrize("count", [1, 2], ids=["rms", "layer"])
def test_a_norm_adds_to_its_sinks_or_skips_frozen_parameters(backend, device, count):
    torch.manual_seed(0)
    x = torch.randn(70, 3, 100, device=device, requires_grad=True)
    parameters = [torch.randn(100, device=device, requires_grad=True) for _ in range(count)]
    expected_x, *expected = norm_gradients("torch", x, parameters)

    (frozen_x,) = norm_gradients(backend, x, [parameter.detach() for parameter in parameters])
    grad_x, *returned = norm_gradients(backend, x, [with_sink(parameter, start=2.0) for parameter in parameters])

    assert returned == [None] * count
    torch.testing.assert_close([grad_x, frozen_x], [expected_x] * 2)
    for parameter, gradient in zip(parameters, expected, strict=True):
        torch.testing.assert_close(parameter.grad_sink.target, gradient + 2, rtol=0, atol=1e-5 * gradient.abs().max())


@pytest.mark.parametrize(
    "add_bias",
    [
        lambda x, bias: parallel_matmul(x, torch.eye(4, dtype=x.dtype), bias),
        lambda x, bias: kernels.bias_dropout_add(x, bias, None, None),
    ],
    ids=["linear", "residual"],
)
def test_a_bias_gradient_may_pass_the_range_of_fp16(add_bias):
    bias = with_sink(torch.zeros(4, dtype=torch.float16, requires_grad=True))
    x = torch.zeros(50, 2, 4, dtype=torch.float16)
    add_bias(x, bias).backward(torch.full_like(x, 1000))
    assert bias.grad_sink.target.tolist() == [100_000] * 4
