"""Attention sinks (gpt-oss), added to the result of a kernel that knows nothing of them.

A sink is one more logit in a head's softmax, and has no value. With o and l the output and logsumexp over the keys:

    L = logaddexp(l, sink)        O = o * exp(l - L)        d sink = -exp(sink - L) * (dO . O), summed over queries

A flash kernel's backward finds each probability from the logsumexp and each row's mean from the output. So, given O
and L, it returns the right gradients of q, k and v unchanged.

Outputs are contiguous `[s, b, heads, d]`. `logsumexps` are `[rows, b, heads]` views that hold their rows in order.
"""

import torch
from torch import Tensor

from megatron_lite.kernels.backend import runs_triton
from megatron_lite.kernels.precision import widen


def add_sinks_(out: Tensor, logsumexps: list[Tensor], sinks: Tensor) -> None:
    """Turn o and l into O and L, in place."""
    for rows, lse in zip(_by_rows(out, logsumexps), logsumexps, strict=True):
        if not runs_triton(out):
            rows.mul_(torch.sigmoid(lse - sinks).unsqueeze(3))
            lse.copy_(torch.logaddexp(lse, sinks.to(lse.dtype)))
        else:
            from megatron_lite.kernels.attention import triton_sinks

            triton_sinks.add_sinks_(rows, lse, sinks)


def sinks_gradient(grad: Tensor, out: Tensor, logsumexps: list[Tensor], sinks: Tensor) -> Tensor:
    """`[heads]`, from dO, O and L."""
    terms = logsumexps[0].new_empty(out.shape[:3])
    parts = (_by_rows(x, logsumexps) for x in (grad, out, terms))
    for grad_rows, out_rows, term_rows, lse in zip(*parts, logsumexps, strict=True):
        if not runs_triton(out):
            torch.mul((widen(grad_rows) * out_rows).sum(3), -torch.exp(sinks - lse), out=term_rows)
        else:
            from megatron_lite.kernels.attention import triton_sinks

            triton_sinks.gradient_terms(grad_rows, out_rows, lse, sinks, term_rows)
    return terms.sum((0, 1)).to(sinks.dtype)


def _by_rows(x: Tensor, logsumexps: list[Tensor]) -> tuple[Tensor, ...]:
    return x.split([len(lse) for lse in logsumexps])
