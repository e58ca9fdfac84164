"""The router's choices, weights and losses in torch."""

from __future__ import annotations

import torch
from torch import Tensor

from megatron_lite.kernels.operands import GroupLimit, RouterLosses, Scoring


def _shares(logits: Tensor, sigmoid: bool) -> Tensor:
    if not sigmoid:
        return logits.softmax(-1)
    scores = logits.sigmoid()
    return scores / (scores.sum(-1, keepdim=True) + 1e-20)


def _shares_backward(grad: Tensor, logits: Tensor, sigmoid: bool) -> Tensor:
    shares = _shares(logits, sigmoid)
    result = shares * (grad - (grad * shares).sum(-1, keepdim=True))
    if sigmoid:
        result *= 1 - logits.sigmoid()
    return result


def _weighted(terms: Tensor, losses: RouterLosses) -> Tensor:
    return terms if losses.token_weights is None else terms * losses.token_weights.unsqueeze(-1)


def _within_best_groups(preference: Tensor, limit: GroupLimit) -> Tensor:
    by_group = preference.unflatten(-1, (limit.groups, -1))
    group_scores = by_group.topk(limit.scored_by, dim=-1).values.sum(-1)
    kept = group_scores.topk(limit.kept, dim=-1).indices
    closed = torch.ones_like(group_scores, dtype=torch.bool).scatter_(-1, kept, False)
    return by_group.masked_fill(closed.unsqueeze(-1), -torch.inf).flatten(-2)


def choose_experts(
    logits: Tensor, bias: Tensor | None, topk: int, sigmoid: bool, limit: GroupLimit | None = None
) -> Tensor:
    preference = logits
    if bias is not None or (limit is not None and not limit.by_logit):
        preference = logits.sigmoid() if sigmoid else logits.softmax(-1)
    if bias is not None:
        preference = preference + bias
    if limit is not None:
        preference = _within_best_groups(preference, limit)
    return preference.topk(topk, dim=-1).indices


def weigh_forward(
    logits: Tensor, experts: Tensor, scoring: Scoring, losses: RouterLosses | None
) -> tuple[Tensor, Tensor | None]:
    if scoring.sigmoid and experts.shape[-1] == 1:
        weights = logits.gather(-1, experts).sigmoid()
    elif scoring.pre_softmax and not scoring.sigmoid:
        weights = logits.softmax(-1).gather(-1, experts)
    else:
        weights = _shares(logits.gather(-1, experts), scoring.sigmoid)
    weights *= scoring.scale
    if losses is None:
        return weights, None

    values = logits.new_zeros(2)
    if losses.balancing_weight:
        shares = _weighted(_shares(logits, scoring.sigmoid), losses)
        values[0] = (shares.sum(0) * losses.counts).sum() * losses.balancing_factor
    if losses.z_weight:
        values[1] = _weighted(logits.logsumexp(-1, keepdim=True).square(), losses).sum() * losses.z_factor
    return weights, values


def weigh_backward(
    grad: Tensor, logits: Tensor, experts: Tensor, scoring: Scoring, losses: RouterLosses | None
) -> Tensor:
    grad = grad * scoring.scale
    result = torch.zeros_like(logits)
    if scoring.sigmoid and experts.shape[-1] == 1:
        score = logits.gather(-1, experts).sigmoid()
        result.scatter_(-1, experts, grad * score * (1 - score))
    elif scoring.pre_softmax and not scoring.sigmoid:
        result = _shares_backward(result.scatter_(-1, experts, grad), logits, sigmoid=False)
    else:
        result.scatter_(-1, experts, _shares_backward(grad, logits.gather(-1, experts), scoring.sigmoid))
    if losses is None:
        return result

    loss_scale = 1.0 if losses.loss_scale is None else losses.loss_scale.to(logits.dtype)
    if losses.balancing_weight:
        grad_shares = losses.counts.to(logits.dtype) * (losses.balancing_weight * losses.balancing_factor * loss_scale)
        result += _shares_backward(_weighted(grad_shares, losses), logits, scoring.sigmoid)
    if losses.z_weight:
        grad_logsumexp = logits.logsumexp(-1, keepdim=True) * (2 * losses.z_weight * losses.z_factor * loss_scale)
        result.addcmul_(_weighted(grad_logsumexp, losses), logits.softmax(-1))
    return result
