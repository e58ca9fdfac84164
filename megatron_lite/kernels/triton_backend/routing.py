"""The router's choices, weights and losses in Triton. A program holds all the logits of a few tokens."""

from __future__ import annotations

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_lite.kernels.operands import RouterLosses, Scoring
from megatron_lite.kernels.triton_backend.launch import launch
from megatron_lite.kernels.triton_backend.tiles import count_tiles, load

# Small, because the logits are few and a tile's reductions follow one another: many programs hide their latency.
_TILE_ELEMENTS = 1024


@triton.jit
def _tile(
    tokens: tl.int64, EXPERTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's tokens `[ROWS]`, the experts' numbers `[1, COLUMNS]`, and the mask of real elements."""
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    expert = tl.arange(0, COLUMNS)[None, :]
    return token, expert, (token[:, None] < tokens) & (expert < EXPERTS)


@triton.jit
def _token_weights(token_weights: tl.tensor, token: tl.tensor, tokens: tl.int64) -> tl.tensor:
    weight = tl.full(token.shape, 1.0, tl.float32)
    if token_weights is not None:
        weight = load(token_weights + token, token < tokens)
    return weight


@triton.jit
def _logsumexp(logits: tl.tensor, among: tl.tensor) -> tl.tensor:
    logits = tl.where(among, logits, -float("inf"))
    largest = tl.max(logits, axis=1)
    return largest + tl.log(tl.sum(tl.exp(logits - largest[:, None]), axis=1))


@triton.jit
def _shares(logits: tl.tensor, among: tl.tensor, SIGMOID: tl.constexpr) -> tl.tensor:
    """Each token's shares of the experts that `among` marks, and zeros for the others."""
    if SIGMOID:
        scores = tl.where(among, tl.sigmoid(logits), 0.0)
    else:
        largest = tl.max(tl.where(among, logits, -float("inf")), axis=1)
        scores = tl.where(among, tl.exp(logits - largest[:, None]), 0.0)
    # A softmax's sum is at least one, which the small term leaves as it is.
    return scores / (tl.sum(scores, axis=1)[:, None] + 1e-20)


@triton.jit
def _shares_backward(grad: tl.tensor, logits: tl.tensor, among: tl.tensor, SIGMOID: tl.constexpr) -> tl.tensor:
    shares = _shares(logits, among, SIGMOID)
    result = shares * (grad - tl.sum(grad * shares, axis=1)[:, None])
    if SIGMOID:
        result *= 1 - tl.sigmoid(logits)
    return result


@triton.jit(do_not_specialize=["tokens"])
def _choose_kernel(
    all_logits: tl.tensor,
    bias: tl.tensor,
    experts: tl.tensor,
    tokens: tl.int64,
    SIGMOID: tl.constexpr,
    TOPK: tl.constexpr,
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, expert, mask = _tile(tokens, EXPERTS, ROWS, COLUMNS)
    preference = load(all_logits + token[:, None] * EXPERTS + expert, mask)
    if bias is not None:
        preference = tl.sigmoid(preference) if SIGMOID else _shares(preference, mask, False)
        preference += load(bias + expert, expert < EXPERTS)
    # NaN equals nothing, so no expert would match the best. As in `torch.topk`, it comes first.
    preference = tl.where(preference == preference, preference, float("inf"))
    free = mask
    for place in range(TOPK):
        best = tl.max(tl.where(free, preference, -float("inf")), axis=1)
        chosen = tl.min(tl.where(free & (preference == best[:, None]), expert, COLUMNS), axis=1)
        tl.store(experts + token * TOPK + place, chosen, mask=token < tokens)
        free &= expert != chosen[:, None]


@triton.jit(do_not_specialize=["tokens", "samples"])
def _weigh_forward_kernel(
    all_logits: tl.tensor,
    experts: tl.tensor,
    counts: tl.tensor,
    token_weights: tl.tensor,
    weights: tl.tensor,
    values: tl.tensor,
    tokens: tl.int64,
    samples: tl.int32,
    scale: float,
    balancing_factor: float,
    z_factor: float,
    Z_LOSS: tl.constexpr,
    SIGMOID: tl.constexpr,
    PRE_SOFTMAX: tl.constexpr,
    TOPK: tl.constexpr,
    PLACES: tl.constexpr,
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Given `values` `[programs, 2]`, also this program's terms of the losses. Balancing needs `counts`."""
    token, expert, mask = _tile(tokens, EXPERTS, ROWS, COLUMNS)
    logits = load(all_logits + token[:, None] * EXPERTS + expert, mask)
    place = tl.arange(0, PLACES)[None, :]
    entry = token[:, None] * TOPK + place
    real = (token[:, None] < tokens) & (place < TOPK)
    chosen = load(all_logits + token[:, None] * EXPERTS + tl.load(experts + entry, mask=real, other=0), real)
    if SIGMOID and TOPK == 1:
        result = tl.sigmoid(chosen)
    elif PRE_SOFTMAX and not SIGMOID:
        largest = tl.max(tl.where(mask, logits, -float("inf")), axis=1)[:, None]
        result = tl.exp(chosen - largest) / tl.sum(tl.where(mask, tl.exp(logits - largest), 0.0), axis=1)[:, None]
    else:
        result = _shares(chosen, real, SIGMOID)
    tl.store(weights + entry, result * scale, mask=real)

    if values is not None:
        token_weight = _token_weights(token_weights, token, tokens)
        balancing = 0.0
        if counts is not None:
            sent = load(counts + (token % samples)[:, None] * EXPERTS + expert, mask)
            balancing = tl.sum(tl.sum(_shares(logits, mask, SIGMOID) * sent, axis=1) * token_weight) * balancing_factor
        z = 0.0
        if Z_LOSS:
            logsumexp = tl.where(token < tokens, _logsumexp(logits, mask), 0.0)
            z = tl.sum(logsumexp * logsumexp * token_weight) * z_factor
        tl.store(values + 2 * tl.program_id(0), balancing)
        tl.store(values + 2 * tl.program_id(0) + 1, z)


@triton.jit(do_not_specialize=["tokens", "samples"])
def _weigh_backward_kernel(
    all_logits: tl.tensor,
    experts: tl.tensor,
    counts: tl.tensor,
    token_weights: tl.tensor,
    loss_scale: tl.tensor,
    grad_weights: tl.tensor,
    grad_logits: tl.tensor,
    tokens: tl.int64,
    samples: tl.int32,
    scale: float,
    grad_balancing: float,
    grad_z: float,
    Z_LOSS: tl.constexpr,
    SIGMOID: tl.constexpr,
    PRE_SOFTMAX: tl.constexpr,
    TOPK: tl.constexpr,
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, expert, mask = _tile(tokens, EXPERTS, ROWS, COLUMNS)
    logits = load(all_logits + token[:, None] * EXPERTS + expert, mask)
    # Each weight's gradient goes to its expert's column.
    grad = tl.zeros((ROWS, COLUMNS), tl.float32)
    chosen = tl.zeros((ROWS, COLUMNS), tl.int1)
    for place in tl.static_range(TOPK):
        entry = token * TOPK + place
        here = expert == tl.load(experts + entry, mask=token < tokens, other=0).to(tl.int32)[:, None]
        grad = tl.where(here, load(grad_weights + entry, token < tokens)[:, None] * scale, grad)
        chosen |= here
    if SIGMOID and TOPK == 1:
        score = tl.sigmoid(logits)
        result = grad * score * (1 - score)
    elif PRE_SOFTMAX and not SIGMOID:
        result = _shares_backward(grad, logits, mask, False)
    else:
        result = _shares_backward(grad, logits, chosen, SIGMOID)

    scaled = _token_weights(token_weights, token, tokens)[:, None]
    if loss_scale is not None:
        scaled *= tl.load(loss_scale).to(tl.float32)
    if counts is not None:
        sent = load(counts + (token % samples)[:, None] * EXPERTS + expert, mask)
        result += _shares_backward(sent * (grad_balancing * scaled), logits, mask, SIGMOID)
    if Z_LOSS:
        result += (2 * grad_z * scaled) * _logsumexp(logits, mask)[:, None] * _shares(logits, mask, False)
    tl.store(grad_logits + token[:, None] * EXPERTS + expert, result, mask=mask)


@cache
def _blocks(experts: int, topk: int) -> dict[str, int]:
    columns = triton.next_power_of_2(experts)
    return {"TOPK": topk, "EXPERTS": experts, "ROWS": max(_TILE_ELEMENTS // columns, 1), "COLUMNS": columns}


def _tiling(logits: Tensor, topk: int) -> tuple[int, int, dict[str, int]]:
    """The numbers of tokens and of programs, and the kernels' sizes."""
    length, batch, experts = logits.shape
    blocks = _blocks(experts, topk)
    return length * batch, count_tiles(length * batch, blocks["ROWS"]), blocks


def _balancing_counts(losses: RouterLosses | None) -> Tensor | None:
    return losses.counts.contiguous() if losses is not None and losses.balancing_weight else None


def choose_experts(logits: Tensor, bias: Tensor | None, topk: int, sigmoid: bool) -> Tensor:
    tokens, programs, blocks = _tiling(logits, topk)
    experts = logits.new_empty((*logits.shape[:2], topk), dtype=torch.int64)
    launch(_choose_kernel, (programs,), logits.contiguous(), bias, experts, tokens, SIGMOID=sigmoid, **blocks)
    return experts


def weigh_forward(
    logits: Tensor, experts: Tensor, scoring: Scoring, losses: RouterLosses | None
) -> tuple[Tensor, Tensor | None]:
    topk = experts.shape[-1]
    tokens, programs, blocks = _tiling(logits, topk)
    counts = _balancing_counts(losses)
    weights = logits.new_empty(experts.shape)
    values = None if losses is None else logits.new_empty(programs, 2)
    launch(
        _weigh_forward_kernel,
        (programs,),
        logits.contiguous(),
        experts.contiguous(),
        counts,
        None if losses is None else losses.token_weights,
        weights,
        values,
        tokens,
        1 if counts is None else counts.shape[0],
        float(scoring.scale),
        0.0 if losses is None else float(losses.balancing_factor),
        0.0 if losses is None else float(losses.z_factor),
        Z_LOSS=losses is not None and losses.z_weight != 0,
        SIGMOID=scoring.sigmoid,
        PRE_SOFTMAX=scoring.pre_softmax,
        PLACES=1 << (topk - 1).bit_length(),
        **blocks,
    )
    return weights, None if values is None else values.sum(0)


def weigh_backward(
    grad: Tensor, logits: Tensor, experts: Tensor, scoring: Scoring, losses: RouterLosses | None
) -> Tensor:
    tokens, programs, blocks = _tiling(logits, experts.shape[-1])
    counts = _balancing_counts(losses)
    grad_logits = logits.new_empty(logits.shape)
    launch(
        _weigh_backward_kernel,
        (programs,),
        logits.contiguous(),
        experts.contiguous(),
        counts,
        None if losses is None else losses.token_weights,
        None if losses is None else losses.loss_scale,
        grad.contiguous(),
        grad_logits,
        tokens,
        1 if counts is None else counts.shape[0],
        float(scoring.scale),
        0.0 if losses is None else float(losses.balancing_weight * losses.balancing_factor),
        0.0 if losses is None else float(losses.z_weight * losses.z_factor),
        Z_LOSS=losses is not None and losses.z_weight != 0,
        SIGMOID=scoring.sigmoid,
        PRE_SOFTMAX=scoring.pre_softmax,
        **blocks,
    )
    return grad_logits
