"""DPO, a reward model and distillation on a compiled `transformers` Llama under FSDP2.

The second model is frozen, in bf16, and whole on every rank, which is the fastest that fits.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from liger_kernel.chunked_loss import LigerFusedLinearDPOLoss
from liger_kernel.transformers import LigerFusedLinearJSD
from torch import Tensor, nn

from benchmarks.cuda.contenders import Step
from benchmarks.cuda.contenders.transformers import blocks_of, build_model, shard, training_step
from megatron_lite.config import JobConfig


def build(job: JobConfig, *, liger: bool) -> Step:
    """The heads and the loss are Liger's, which work in chunks, or else one compiled graph."""
    model = _compiled_llama(job, dtype=torch.float32, device="meta")
    objective = job.objective.objective
    if objective == "reward":
        root = _Reward(model)
    else:
        losses = _LIGER_LOSSES if liger else _COMPILED_LOSSES
        second = _compiled_llama(job, dtype=torch.bfloat16, device="cuda").requires_grad_(False).eval()
        root = _WithSecondModel(model, second, losses[objective])
    shard(root, blocks_of(model))
    samples = job.training.micro_batch_size
    length = job.training.seq_length or 0
    if job.objective.reads_pairs:
        return training_step(job, root, (2 * samples, length // 2))
    return training_step(job, root, (samples, length))


def _compiled_llama(job: JobConfig, *, dtype: torch.dtype, device: str) -> Any:
    model = build_model(job, "llama", dtype=dtype, device=device)
    for block in blocks_of(model):
        block.compile(fullgraph=True)
    return model


def _hidden_states(model: Any, tokens: Tensor) -> Tensor:
    return model.base_model(input_ids=tokens).last_hidden_state


class _Head(NamedTuple):
    """A model's last hidden states `[b, s, h]`, and the weight that makes logits of them."""

    hidden: Tensor
    weight: Tensor

    def log_probs(self) -> Tensor:
        return F.linear(self.hidden, self.weight).float().log_softmax(-1)


def _head(model: Any, tokens: Tensor) -> _Head:
    return _Head(_hidden_states(model, tokens), model.lm_head.weight)


class _WithSecondModel(nn.Module):
    def __init__(self, model: nn.Module, second: nn.Module, loss: Callable[[_Head, _Head, Tensor], Tensor]) -> None:
        super().__init__()
        self.model = model
        # As a submodule it would be sharded too.
        self._second_head = partial(_head, second)
        self._loss = loss

    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        second = self._second_head(tokens)
        return self._loss(_head(self.model, tokens), second, labels)


class _Reward(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model.base_model
        self.score = nn.Linear(model.config.hidden_size, 1, bias=False, device="meta")

    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        return _pair_loss(self.score(_hidden_states(self.model, tokens)[:, -1]))


def _pair_loss(rewards: Tensor) -> Tensor:
    chosen, rejected = rewards.chunk(2)
    return -F.logsigmoid(chosen - rejected).mean()


@torch.compile(fullgraph=True)
def _compiled_dpo(own: _Head, reference: _Head, labels: Tensor) -> Tensor:
    log_ratios = (own.log_probs() - reference.log_probs()).gather(2, labels.unsqueeze(2))
    return _pair_loss(0.1 * log_ratios.sum((1, 2)))


@torch.compile(fullgraph=True)
def _compiled_distillation(own: _Head, teacher: _Head, labels: Tensor) -> Tensor:
    return F.kl_div(own.log_probs(), teacher.log_probs(), reduction="sum", log_target=True) / labels.numel()


def _liger_dpo(own: _Head, reference: _Head, labels: Tensor) -> Tensor:
    return LigerFusedLinearDPOLoss()(own.weight, own.hidden, labels, None, reference.hidden, reference.weight)[0]


def _liger_distillation(own: _Head, teacher: _Head, labels: Tensor) -> Tensor:
    """A beta of 0 is the KL divergence from the teacher. Without labels it does not wait to count them."""
    divergence = LigerFusedLinearJSD(jsd_beta=0.0)
    return divergence(own.hidden.flatten(0, 1), own.weight, teacher.hidden.flatten(0, 1), teacher.weight, None)


_COMPILED_LOSSES = {"dpo": _compiled_dpo, "distill": _compiled_distillation}
_LIGER_LOSSES = {"dpo": _liger_dpo, "distill": _liger_distillation}
