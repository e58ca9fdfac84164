"""The router's choices, weights and losses in Triton. A program holds all the logits of a few tokens."""

from __future__ import annotations

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_lite.kernels.operands import GroupLimit, RouterLosses, Scoring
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


@triton.jit
def _nan_first(values: tl.tensor) -> tl.tensor:
    """NaN equals nothing, so no place would match the best. As in `torch.topk`, it comes first."""
    return tl.where(values == values, values, float("inf"))


@triton.jit
def _best(values: tl.tensor, free: tl.tensor, place: tl.tensor, BEYOND: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Each row's largest free value, and the first free place that has it."""
    best = tl.max(tl.where(free, values, -float("inf")), axis=1)
    return best, tl.min(tl.where(free & (values == best[:, None]), place, BEYOND), axis=1)


@triton.jit
def _in_best_groups(
    preference: tl.tensor,
    GROUPS: tl.constexpr,
    KEPT: tl.constexpr,
    SCORED_BY: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    SIZE_BLOCK: tl.constexpr,
) -> tl.tensor:
    """Which of `[ROWS, GROUP_BLOCK x SIZE_BLOCK]` columns lie in a token's best groups."""
    by_group = tl.reshape(preference, (ROWS * GROUP_BLOCK, SIZE_BLOCK))
    member = tl.arange(0, SIZE_BLOCK)[None, :]
    unscored = tl.broadcast_to(member < SIZE, (ROWS * GROUP_BLOCK, SIZE_BLOCK))
    total = tl.zeros((ROWS * GROUP_BLOCK,), tl.float32)
    for _ in range(SCORED_BY):
        score, chosen = _best(by_group, unscored, member, SIZE_BLOCK)
        total += score
        unscored &= member != chosen[:, None]

    group_scores = _nan_first(tl.reshape(total, (ROWS, GROUP_BLOCK)))
    group = tl.arange(0, GROUP_BLOCK)[None, :]
    closed = tl.broadcast_to(group < GROUPS, (ROWS, GROUP_BLOCK))
    for _ in range(KEPT):
        closed &= group != _best(group_scores, closed, group, GROUP_BLOCK)[1][:, None]
    is_open = tl.broadcast_to(~closed[:, :, None], (ROWS, GROUP_BLOCK, SIZE_BLOCK))
    return tl.reshape(is_open, (ROWS, GROUP_BLOCK * SIZE_BLOCK))


@triton.jit(do_not_specialize=["tokens"])
def _choose_kernel(
    all_logits: tl.tensor,
    bias: tl.tensor,
    experts: tl.tensor,
    tokens: tl.int64,
    SIGMOID: tl.constexpr,
    BY_LOGIT: tl.constexpr,
    TOPK: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT: tl.constexpr,
    SCORED_BY: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    SIZE_BLOCK: tl.constexpr,
) -> None:
    """Each of the GROUPS groups of SIZE experts is padded to SIZE_BLOCK columns. Without a limit there is one."""
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = tl.arange(0, GROUP_BLOCK * SIZE_BLOCK)[None, :]
    expert = column // SIZE_BLOCK * SIZE + column % SIZE_BLOCK
    real = (column // SIZE_BLOCK < GROUPS) & (column % SIZE_BLOCK < SIZE)
    free = (token[:, None] < tokens) & real
    preference = load(all_logits + token[:, None] * (GROUPS * SIZE) + expert, free)
    if not BY_LOGIT:
        preference = tl.sigmoid(preference) if SIGMOID else _shares(preference, free, False)
    if bias is not None:
        preference += load(bias + expert, real)
    preference = _nan_first(preference)
    if KEPT < GROUPS:
        free &= _in_best_groups(preference, GROUPS, KEPT, SCORED_BY, SIZE, ROWS, GROUP_BLOCK, SIZE_BLOCK)
    for place in range(TOPK):
        chosen = _best(preference, free, expert, GROUPS * SIZE)[1]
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


@cache
def _choice_blocks(experts: int, topk: int, limit: GroupLimit | None) -> dict[str, int]:
    groups, kept, scored_by = (1, 1, 1) if limit is None else (limit.groups, limit.kept, limit.scored_by)
    group_block = triton.next_power_of_2(groups)
    size_block = triton.next_power_of_2(experts // groups)
    return {
        "TOPK": topk,
        "GROUPS": groups,
        "KEPT": kept,
        "SCORED_BY": scored_by,
        "SIZE": experts // groups,
        "ROWS": max(_TILE_ELEMENTS // (group_block * size_block), 1),
        "GROUP_BLOCK": group_block,
        "SIZE_BLOCK": size_block,
    }


def choose_experts(
    logits: Tensor, bias: Tensor | None, topk: int, sigmoid: bool, limit: GroupLimit | None = None
) -> Tensor:
    length, batch, count = logits.shape
    blocks = _choice_blocks(count, topk, limit)
    experts = logits.new_empty((length, batch, topk), dtype=torch.int64)
    launch(
        _choose_kernel,
        (count_tiles(length * batch, blocks["ROWS"]),),
        logits.contiguous(),
        bias,
        experts,
        length * batch,
        SIGMOID=sigmoid,
        BY_LOGIT=bias is None and (limit is None or limit.by_logit),
        **blocks,
    )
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
