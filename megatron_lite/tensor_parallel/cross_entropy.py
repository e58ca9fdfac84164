"""Cross-entropy over a vocabulary that is split across ranks.

Label smoothing is torch's: (1 - e) x the label's loss + e x the mean loss over the whole vocabulary.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from megatron_lite import kernels
from megatron_lite.comm import Group
from megatron_lite.comm.autograd import finish, gathered
from megatron_lite.kernels.precision import compute_dtype
from megatron_lite.kernels.softcap import check_softcap
from megatron_lite.kernels.weight_gradient import sink_of
from megatron_lite.tensor_parallel.embedding import check_ids
from megatron_lite.tensor_parallel.matmul import start_input_reduction
from megatron_lite.tensor_parallel.regions import tensor_group

IGNORE_INDEX = -100

# (Logits, least tokens) in a chunk. Each chunk passes over the weight's gradient once, so it must
# have enough tokens for its GEMMs to outweigh that.
_CHUNK = {"cpu": (1 << 22, 256), "cuda": (1 << 28, 2048)}


@dataclass(frozen=True)
class VocabularyShard:
    """One rank's columns of a vocabulary of `size`, padding included in `width`."""

    group: Group
    size: int
    width: int
    smoothing: float = 0.0
    softcap: float | None = None

    @property
    def bounds(self) -> tuple[int, int]:
        start = self.group.rank() * self.width
        return start, min(max(self.size - start, 0), self.width)

    def loss(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's loss and logsumexp, for one all-gather of three numbers a token."""
        local = kernels.cross_entropy_stats(
            logits, labels, *self.bounds, with_sum=self.smoothing > 0, softcap=self.softcap
        )
        if self.group.size() == 1:
            logsumexp, picked, total = local
        else:
            by_rank = gathered(local.unsqueeze(0), self.group)
            logsumexp, (picked, total) = by_rank[:, 0].logsumexp(0), by_rank[:, 1:].sum(0)
        if self.smoothing:
            picked = (1 - self.smoothing) * picked + self.smoothing / self.size * total
        return logsumexp - picked, logsumexp

    def log_probs(self, logits: Tensor, labels: Tensor, *, with_entropy: bool) -> tuple[Tensor, Tensor, Tensor]:
        """Each label's log-probability, the entropy (meaningless unless asked for), and the logsumexp."""
        local = kernels.cross_entropy_stats(
            logits, labels, *self.bounds, softcap=self.softcap, with_expectation=with_entropy
        )
        logsumexps, picked, expectations = gathered(local.unsqueeze(0), self.group).unbind(1)
        logsumexp = logsumexps.logsumexp(0)
        expectation = (logsumexps.softmax(0) * expectations).sum(0)
        return picked.sum(0) - logsumexp, logsumexp - expectation, logsumexp

    def gradient_(
        self, logits: Tensor, labels: Tensor, logsumexp: Tensor, scale: Tensor, softmax_terms: Tensor | None = None
    ) -> Tensor:
        hit, spread = 1 - self.smoothing, self.smoothing / self.size
        return kernels.cross_entropy_grad_(
            logits,
            labels,
            *self.bounds,
            logsumexp,
            scale,
            hit=hit,
            spread=spread,
            softcap=self.softcap,
            softmax_terms=softmax_terms,
        )


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, vocabulary: VocabularyShard) -> Tensor:
        loss, logsumexp = vocabulary.loss(logits, labels)
        ctx.vocabulary = vocabulary
        ctx.save_for_backward(logits, labels, logsumexp)
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        logits, labels, logsumexp = ctx.saved_tensors
        return ctx.vocabulary.gradient_(logits.clone(), labels, logsumexp, grad.contiguous()), None, None


def vocab_parallel_cross_entropy(
    vocab_parallel_logits: Tensor,
    target: Tensor,
    label_smoothing: float = 0.0,
    tp_group: object = None,
    *,
    vocab_size: int | None = None,
) -> Tensor:
    """Logits `[s, b, V/tp]` and global ids `[s, b]` give the unreduced loss `[s, b]`, in at least fp32.

    Columns from `vocab_size` on are padding, and do not count. A target of -100 has no loss.
    """
    group = tensor_group(tp_group)
    if vocab_parallel_logits.shape[:-1] != target.shape:
        raise ValueError(f"Logits {list(vocab_parallel_logits.shape)} do not fit targets {list(target.shape)}.")
    width = vocab_parallel_logits.shape[-1]
    vocabulary = VocabularyShard(group, vocab_size or width * group.size(), width, label_smoothing)
    ignored = target == IGNORE_INDEX
    labels = target.masked_fill(ignored, 0).reshape(-1).long()
    check_ids(labels, vocabulary.size, "target")
    loss = _CrossEntropy.apply(vocab_parallel_logits.reshape(-1, width).contiguous(), labels, vocabulary)
    return loss.view(target.shape).masked_fill(ignored, 0)


class ChunkLoss(Protocol):
    """A loss of each token's logits, which `fused_head_loss` asks for a chunk of tokens at a time."""

    def __call__(self, logits: Tensor, rows: slice, scale: Tensor | None) -> Tensor:
        """The losses of the tokens `rows`. Given each one's `scale`, it overwrites `logits` with their gradient."""


@dataclass
class CrossEntropy:
    """The `ChunkLoss` of a language model, whose `labels` are flat.

    The z-loss (PaLM, arXiv 2204.02311) is `z_loss_coeff` x logsumexp squared. Like the routers' losses, it adds to the
    gradient but not to the loss. `squares` collects it by chunk, before its coefficient.
    """

    vocabulary: VocabularyShard
    labels: Tensor
    z_loss_coeff: float = 0.0
    squares: list[Tensor] = field(default_factory=list)

    def __call__(self, logits: Tensor, rows: slice, scale: Tensor | None, *, share: float = 1.0) -> Tensor:
        """`share` multiplies the gradient of the cross-entropy, but not of the z-loss."""
        labels = self.labels[rows]
        losses, logsumexp = self.vocabulary.loss(logits, labels)
        if self.z_loss_coeff:
            self.squares.append(logsumexp.square())
        if scale is not None:
            terms = None
            if self.z_loss_coeff:
                terms = torch.stack([2 * self.z_loss_coeff * logsumexp * scale, torch.zeros_like(scale)])
            self.vocabulary.gradient_(logits, labels, logsumexp, scale if share == 1 else scale * share, terms)
        return losses


class _FusedHeadLoss(torch.autograd.Function):
    """Finds both gradients in forward, a chunk of tokens at a time, so no logit is kept or computed twice."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        scale: Tensor | None,
        loss: ChunkLoss,
        group: Group,
        sequence_parallel: bool,
    ) -> tuple[Tensor, Tensor]:
        whole = gathered(hidden, group) if sequence_parallel else hidden.contiguous()
        tokens = whole.view(-1, whole.shape[-1])
        precise = compute_dtype(hidden.dtype)
        losses = torch.empty(len(tokens), dtype=precise, device=hidden.device)
        grad_hidden = target = own_target = None
        if scale is not None:
            scale = scale.reshape(-1).to(precise)
            grad_hidden = torch.empty_like(tokens)
            if sink := sink_of(weight):
                target = sink.target
            elif weight.requires_grad:
                target = own_target = torch.zeros_like(weight, dtype=precise)

        step = chunk_tokens(len(tokens), len(weight), hidden.device.type)
        for start in range(0, len(tokens), step):
            rows = slice(start, start + step)
            logits = kernels.linear(tokens[rows], weight)
            losses[rows] = loss(logits, rows, None if scale is None else scale[rows])
            if grad_hidden is not None:
                grad_hidden[rows] = kernels.linear_input_grad(logits, weight)
                if target is not None:
                    kernels.accumulate_weight_grad(target, logits, tokens[rows])
            del logits  # Before the next chunk's are made.

        if grad_hidden is not None:
            grad_hidden = finish(*start_input_reduction(grad_hidden.view_as(whole), group, sequence_parallel))
        ctx.save_for_backward(grad_hidden, None if own_target is None else own_target.to(weight.dtype))
        total = losses.sum() if scale is None else losses @ scale
        losses = losses.view(whole.shape[:-1])
        ctx.mark_non_differentiable(losses)
        return total, losses

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        grad_hidden, grad_weight = (None if saved is None else saved * grad for saved in ctx.saved_tensors)
        return grad_hidden, grad_weight, None, None, None, None


def fused_head_loss(
    hidden: Tensor, weight: Tensor, token_weights: Tensor, loss: ChunkLoss, *, group: Group, sequence_parallel: bool
) -> tuple[Tensor, Tensor]:
    """`linear_cross_entropy`, for any loss that is a sum over tokens."""
    if torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad):
        return _FusedHeadLoss.apply(hidden, weight, token_weights, loss, group, sequence_parallel)
    _, losses = _FusedHeadLoss.apply(hidden, weight, None, loss, group, sequence_parallel)
    return (losses * token_weights).sum(), losses


def chunk_tokens(tokens: int, width: int, device_type: str) -> int:
    budget, least = _CHUNK.get(device_type, _CHUNK["cuda"])
    chunks = max(-(-tokens // max(budget // width, least)), 2)
    return max(-(-tokens // chunks), 1)


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    token_weights: Tensor,
    *,
    group: Group,
    vocab_size: int,
    sequence_parallel: bool = False,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The output projection and its cross-entropy, without ever holding all the logits.

    `hidden` is `[s, b, h]`, or `[s/tp, b, h]` under SP; `weight` is `[V/tp, h]`; `labels` and
    `token_weights` are `[s, b]`. Returns the weighted sum, which is differentiable, and each token's loss.
    With a `softcap`, the logits are softcap * tanh(logits / softcap).

    Under the engine the weight's gradient goes into its buffer during this call. So there the sum must
    enter the objective as it is: put every factor into `token_weights`.
    """
    check_softcap(softcap)
    loss = CrossEntropy(VocabularyShard(group, vocab_size, len(weight), label_smoothing, softcap), labels.reshape(-1))
    return fused_head_loss(hidden, weight, token_weights, loss, group=group, sequence_parallel=sequence_parallel)
