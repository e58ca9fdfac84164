"""The gated delta rule, and the choice of the code that runs it."""

from __future__ import annotations

import torch
from torch import Tensor

from megatron_lite.kernels.delta_rule import flash_linear_attention
from megatron_lite.kernels.delta_rule.chunked import L2_NORM_EPS, ChunkedDeltaRule
from megatron_lite.kernels.delta_rule.documents import Documents
from megatron_lite.kernels.precision import widen


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    *,
    documents: Documents | None = None,
    state: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The outputs `[s, b, value heads, dv]`, and the last state. Gradients flow through both states.

    q and k are scaled to the lengths `dk ** -0.5` and 1. Then each token does, to each head's state S:

        S = exp(log_decay) S;  S += beta k (v - S^T k)^T;  out = S^T q

    Args:
        q, k: `[s, b, key heads, dk]`. A key head serves a run of adjacent value heads.
        v: `[s, b, value heads, dv]`.
        log_decay: `[s, b, value heads]`, at most 0.
        beta: `[s, b, value heads]`, from 0 to 1.
        documents: The state is zeroed where one starts.
        state: `[b, value heads, dk, dv]`, in at least fp32: what earlier tokens left. None is zeros.
    """
    if state is not None and len(v) == 1 and documents is None:
        return _one_token(q[0], k[0], v[0], log_decay[0], beta[0], state)
    places = None if documents is None else documents.places
    return ChunkedDeltaRule.apply(q, k, v, log_decay, beta, state, places)


def gated_delta_rule_outputs(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, *, documents: Documents | None = None
) -> Tensor:
    """`gated_delta_rule` over whole sequences, as training runs it: by flash-linear-attention if that can."""
    if flash_linear_attention.accepts(k, v):
        return flash_linear_attention.gated_delta_rule(q, k, v, log_decay, beta, documents)
    return gated_delta_rule(q, k, v, log_decay, beta, documents=documents)[0]


def _one_token(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    rows = widen(torch.stack([q, k], dim=2))
    rows = rows * (rows.square().sum(-1, keepdim=True) + L2_NORM_EPS).rsqrt()
    query, key = rows.repeat_interleave(v.shape[1] // k.shape[1], dim=1).split(1, dim=2)
    state = state * widen(log_decay).exp()[..., None, None]
    write = (v.unsqueeze(2) - key @ state) * beta[..., None, None]
    state = torch.addcmul(state, key.mT, write)
    out = (query @ state) * k.shape[-1] ** -0.5
    return out.squeeze(2).unsqueeze(0).to(v.dtype), state
