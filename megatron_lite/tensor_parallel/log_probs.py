"""The labels' log-probabilities and the entropy, with gradients, from a head whose logits are never whole.

What the loss does with them is not known in forward, so backward computes each chunk's logits again. That is a fourth
GEMM beside the three of `linear_cross_entropy`, which is why only the tokens that count are scored.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from megatron_lite import kernels
from megatron_lite.comm.autograd import finish, gathered
from megatron_lite.kernels.precision import compute_dtype
from megatron_lite.kernels.weight_gradient import sink_of
from megatron_lite.tensor_parallel.cross_entropy import VocabularyShard, chunk_tokens
from megatron_lite.tensor_parallel.matmul import start_input_reduction


class _LinearLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        scored: Tensor,
        vocabulary: VocabularyShard,
        sequence_parallel: bool,
        with_entropy: bool,
    ) -> tuple[Tensor, Tensor]:
        whole = gathered(hidden, vocabulary.group) if sequence_parallel else hidden
        tokens = whole.reshape(-1, whole.shape[-1])[scored]
        ids = labels.reshape(-1)[scored]
        # Sized by all the tokens, so that the chunks have the same shape from one micro-batch to the next.
        step = chunk_tokens(labels.numel(), len(weight), hidden.device.type)
        found = hidden.new_empty(3, len(ids), dtype=compute_dtype(hidden.dtype))
        for start in range(0, len(ids), step):
            rows = slice(start, start + step)
            logits = kernels.linear(tokens[rows], weight)
            found[:, rows] = torch.stack(vocabulary.log_probs(logits, ids[rows], with_entropy=with_entropy))
            del logits  # Before the next chunk's are made.

        ctx.set_materialize_grads(False)
        ctx.settings = vocabulary, sequence_parallel, step, whole.shape
        ctx.sink = sink_of(weight)
        ctx.save_for_backward(tokens, weight, ids, scored, found)
        log_probs, entropy = (found.new_zeros(labels.numel()).index_copy_(0, scored, row) for row in found[:2])
        return log_probs, entropy

    @staticmethod
    def backward(ctx: Any, grad_log_probs: Tensor | None, grad_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        tokens, weight, ids, scored, (_, entropy, logsumexp) = ctx.saved_tensors
        vocabulary, sequence_parallel, step, shape = ctx.settings
        scale = torch.zeros_like(entropy) if grad_log_probs is None else -grad_log_probs[scored]
        terms = None
        if grad_entropy is not None:  # The entropy's gradient is -softmax * (entropy + log softmax).
            slope = -grad_entropy[scored]
            terms = torch.stack([slope * entropy, slope])

        # The weight's gradient is never deferred, since that would keep the logits or compute them a third time.
        target = own_target = None
        if ctx.sink is not None:
            target = ctx.sink.target
        elif ctx.needs_input_grad[1]:
            target = own_target = torch.zeros_like(weight, dtype=entropy.dtype)
        grad_hidden = tokens.new_zeros(shape)
        for start in range(0, len(ids), step):
            rows = slice(start, start + step)
            logits = kernels.linear(tokens[rows], weight)
            vocabulary.gradient_(
                logits, ids[rows], logsumexp[rows], scale[rows], None if terms is None else terms[:, rows]
            )
            grad_hidden.view(-1, shape[-1]).index_copy_(0, scored[rows], kernels.linear_input_grad(logits, weight))
            if target is not None:
                kernels.accumulate_weight_grad(target, logits, tokens[rows])
            del logits

        grad_hidden = finish(*start_input_reduction(grad_hidden, vocabulary.group, sequence_parallel))
        return grad_hidden, None if own_target is None else own_target.to(weight.dtype), None, None, None, None, None


def linear_log_probs(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    scored: Tensor,
    vocabulary: VocabularyShard,
    *,
    sequence_parallel: bool,
    with_entropy: bool,
) -> dict[str, Tensor]:
    """`log_probs`, and if asked `entropy`: `[s, b]` in at least fp32, and the same on every TP rank.

    Args:
        hidden: `[s, b, h]`, or `[s/tp, b, h]` under SP.
        weight: `[V/tp, h]`.
        labels: `[s, b]`.
        scored: Distinct places in the flattened labels. The other tokens get 0.
    """
    log_probs, entropy = _LinearLogProbs.apply(
        hidden, weight, labels, scored, vocabulary, sequence_parallel, with_entropy
    )
    outputs = {"log_probs": log_probs.view(labels.shape)}
    if with_entropy:
        outputs["entropy"] = entropy.view(labels.shape)
    return outputs
