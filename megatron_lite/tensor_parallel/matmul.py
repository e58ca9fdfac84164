"""A linear layer's GEMMs and collectives, as one autograd function for each way to split it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from megatron_lite import kernels
from megatron_lite.comm import FakeProcessGroup, Group, Work
from megatron_lite.comm.autograd import finish, gathered, scattered_sum, start_gather, start_reduce_scatter
from megatron_lite.kernels import OWN, Library
from megatron_lite.kernels.weight_gradient import bias_gradient, operand_for, sink_of, weight_gradient
from megatron_lite.tensor_parallel.low_rank import LowRank, add_wide_product, narrow_product
from megatron_lite.tensor_parallel.overlap import (
    BlockProduct,
    gather_and_multiply,
    in_piece_order,
    multiply_and_scatter,
)
from megatron_lite.tensor_parallel.traced_matmul import traced_matmul

Recompute = Callable[[], Tensor]

_ALONE = FakeProcessGroup()
_DONE = Work()


class _Settings(NamedTuple):
    group: Group
    sequence_parallel: bool
    recompute: Recompute | None
    overlap: bool
    library: Library
    low_rank_scale: float = 0.0


def start_input_reduction(grad: Tensor, group: Group, sequence_parallel: bool) -> tuple[Tensor, Work]:
    """Begin to sum the ranks' shares of a column-parallel layer's input gradient."""
    if group.size() == 1:
        return grad, _DONE
    if sequence_parallel:
        return start_reduce_scatter(grad, group)
    return grad, group.all_reduce(grad, async_op=True)


class _LocalMatmul(torch.autograd.Function):
    """`_ColumnMatmul` with no collective, adapter, recompute or vendor. Those options cost the host time."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        sink = sink_of(weight)
        ctx.sinks = sink, None if bias is None else sink_of(bias)
        ctx.save_for_backward(x if sink or weight.requires_grad else None, weight)
        return kernels.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_input, needs_weight, needs_bias = ctx.needs_input_grad
        weight_sink, bias_sink = ctx.sinks
        grad = grad.contiguous()
        grad_input = kernels.linear_input_grad(grad, weight) if needs_input else None
        grad_weight = None
        if weight_sink or needs_weight:
            grad_weight = weight_gradient(weight, weight_sink, lambda to: kernels.accumulate_weight_grad(to, grad, x))
        return grad_input, grad_weight, bias_gradient(grad, bias_sink) if needs_bias else None


class _ColumnMatmul(torch.autograd.Function):
    """`a` and `b` are LoRA's factors, or None."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        a: Tensor | None,
        b: Tensor | None,
        settings: _Settings,
    ) -> Tensor:
        group, sequence_parallel, recompute, overlap, library, scale = settings
        sink = sink_of(weight)
        keeps_input = recompute is None and (sink is not None or weight.requires_grad or a is not None)
        if library.linear_keeping_input and keeps_input and a is None and not sequence_parallel:
            output, x = library.linear_keeping_input(x, weight, bias)
        elif not sequence_parallel:
            output = library.linear(x, weight, bias)
        elif overlap:
            _, output = gather_and_multiply(x, BlockProduct(weight, bias, library, group, backward=False), group)
        else:
            output = library.linear(gathered(x, group), weight, bias)

        narrow = None
        if a is not None and b is not None:
            narrow = narrow_product(x, a.t(), scale)
            if sequence_parallel:
                narrow = gathered(narrow, group)
            add_wide_product(output, narrow, b.t())

        ctx.settings = settings
        ctx.sinks = sink, sink_of(bias), sink_of(a), sink_of(b)
        ctx.save_for_backward(x if keeps_input else None, weight, a, b, narrow)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        kept_input, weight, a, b, narrow = ctx.saved_tensors
        needs_input, needs_weight, needs_bias, needs_a, needs_b, _ = ctx.needs_input_grad
        group, sequence_parallel, recompute, _, library, scale = ctx.settings
        weight_sink, bias_sink, a_sink, b_sink = ctx.sinks
        needs_weight |= weight_sink is not None
        grad = grad.contiguous()
        grad_input = grad_weight = grad_bias = grad_a = grad_b = None

        def own_input() -> Tensor:
            return kept_input if recompute is None else recompute().detach()

        def start_whole_input() -> tuple[Tensor, Work]:
            return start_gather(own_input(), group) if sequence_parallel else (own_input(), _DONE)

        # The gather runs behind the input gradient's GEMM, and the reduction behind the weight's.
        # A deferred weight pass gathers for itself, so that only the shard is kept until then.
        gathering = None
        if needs_weight and not (weight_sink and weight_sink.deferring):
            gathering = start_whole_input()
        if a is not None:
            grad_narrow, narrowing = start_input_reduction(narrow_product(grad, b, scale), group, sequence_parallel)
        reducing = _DONE
        if needs_input:
            share = library.linear_input_grad(grad, weight)
            grad_input, reducing = start_input_reduction(share, group, sequence_parallel)

        def accumulate_weight(target: Tensor) -> None:
            library.accumulate_weight_grad(target, grad, finish(*(gathering or start_whole_input())))

        if needs_weight:
            grad_weight = weight_gradient(weight, weight_sink, accumulate_weight)
        if needs_bias:
            grad_bias = bias_gradient(grad, bias_sink)
        if needs_b:
            grad_b = weight_gradient(b, b_sink, lambda target: kernels.accumulate_weight_grad(target, grad, narrow))
        if a is not None:
            narrowing.wait()
        if needs_a:
            grad_a = weight_gradient(
                a, a_sink, lambda target: kernels.accumulate_weight_grad(target, grad_narrow, own_input())
            )
        reducing.wait()
        if a is not None and grad_input is not None:
            add_wide_product(grad_input, grad_narrow, a)
        return grad_input, grad_weight, grad_bias, grad_a, grad_b, None


def parallel_matmul(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    group: Group = _ALONE,
    sequence_parallel: bool = False,
    recompute: Recompute | None = None,
    overlap: bool = False,
    library: Library = OWN,
    *,
    low_rank: LowRank | None = None,
) -> Tensor:
    """`x @ weight.T + bias`, where every rank of `group` holds some rows of the weight.

    Args:
        sequence_parallel: x is `[s/tp, b, in]`. It is gathered here, and again in backward: only the shard is saved.
        recompute: If given, x is not saved at all, and backward calls this to get it.
        overlap: Forward's gather runs in pieces, behind its GEMM.
        low_rank: An adapter, whose term is added.
    """
    a, b, scale = low_rank or (None, None, 0.0)
    if is_dynamo_compiling() and group.size() == 1:
        output = traced_matmul(x, weight, bias)
        if a is None or b is None:
            return output
        return output + traced_matmul(traced_matmul(x, a, None) * scale, b, None)
    if library is OWN:
        weight = operand_for(weight, x)
        if low_rank is None and recompute is None and group.size() == 1:
            return _LocalMatmul.apply(x, weight, bias)
    settings = _Settings(group, sequence_parallel, recompute, overlap, library, scale)
    return _ColumnMatmul.apply(x, weight, bias, a, b, settings)


class _RowMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, settings: _Settings) -> Tensor:
        group, sequence_parallel, recompute, overlap, library, _ = settings
        ctx.settings, ctx.sink = settings, sink_of(weight)
        keeps_input = recompute is None and (ctx.sink is not None or weight.requires_grad)
        if overlap:
            ctx.save_for_backward(x if keeps_input else None, weight)
            return multiply_and_scatter(x, BlockProduct(weight, None, library, group, backward=False), group)
        if library.linear_keeping_input and keeps_input:
            share, x = library.linear_keeping_input(x, weight, None)
        else:
            share = library.linear(x, weight)
        ctx.save_for_backward(x if keeps_input else None, weight)
        if sequence_parallel:
            return scattered_sum(share, group)
        group.all_reduce(share)
        return share

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        kept_input, weight = ctx.saved_tensors
        needs_input, needs_weight, _ = ctx.needs_input_grad
        needs_weight |= ctx.sink is not None
        group, sequence_parallel, recompute, overlap, library, _ = ctx.settings
        grad_input: Tensor | None
        if overlap:
            product = BlockProduct(weight, None, library, group, backward=True)
            whole, grad_input = gather_and_multiply(grad, product, group)
        else:
            whole = gathered(grad, group) if sequence_parallel else grad.contiguous()
            grad_input = library.linear_input_grad(whole, weight) if needs_input else None

        def accumulate(target: Tensor) -> None:
            x = kept_input if recompute is None else recompute()
            # The gradient was gathered in pieces. Of the two, x is the narrower one to reorder.
            library.accumulate_weight_grad(target, whole, in_piece_order(x, group) if overlap else x)

        return grad_input, weight_gradient(weight, ctx.sink, accumulate) if needs_weight else None, None


def summed_matmul(
    x: Tensor,
    weight: Tensor,
    group: Group,
    *,
    sequence_parallel: bool,
    recompute: Recompute | None,
    overlap: bool,
    library: Library,
) -> Tensor:
    """`x @ weight.T`, summed over `group`, whose ranks each hold some columns of the weight.

    With `sequence_parallel` the result is `[s/tp, b, out]`. With `overlap` too, the reduce-scatter and backward's
    gather run in pieces, behind the GEMMs. `recompute` is as in `parallel_matmul`.
    """
    if library is OWN:
        weight = operand_for(weight, x)
    return _RowMatmul.apply(x, weight, _Settings(group, sequence_parallel, recompute, overlap, library))
