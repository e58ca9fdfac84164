"""DPO, a reward model and distillation on a compiled `transformers` Llama under FSDP2, with Liger's fused losses.

The second model is frozen, in bf16, and whole on every rank, which is the fastest that fits.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from liger_kernel.chunked_loss import LigerFusedLinearDPOLoss
from liger_kernel.transformers import LigerFusedLinearJSD
from torch import Tensor, nn

from benchmarks.cuda.contenders import Step
from benchmarks.cuda.contenders.transformers import blocks_of, build_model, shard, training_step
from megatron_lite.config import JobConfig


def build(job: JobConfig) -> Step:
    model = _compiled_llama(job, dtype=torch.float32, device="meta")
    root = _LOSSES[job.objective.objective](job, model)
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


class _WithSecondModel(nn.Module):
    def __init__(self, job: JobConfig, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        second = _compiled_llama(job, dtype=torch.bfloat16, device="cuda").requires_grad_(False).eval()
        # As a submodule it would be sharded too.
        self._run_second = lambda tokens: (_hidden_states(second, tokens), second.lm_head.weight)


class _Preferences(_WithSecondModel):
    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        reference, reference_head = self._run_second(tokens)
        hidden = _hidden_states(self.model, tokens)
        loss, _ = LigerFusedLinearDPOLoss()(self.model.lm_head.weight, hidden, labels, None, reference, reference_head)
        return loss


class _Distillation(_WithSecondModel):
    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        teacher, teacher_head = self._run_second(tokens)
        hidden = _hidden_states(self.model, tokens)
        # A beta of 0 is the KL divergence from the teacher. Without labels it does not wait to count them.
        divergence = LigerFusedLinearJSD(jsd_beta=0.0)
        return divergence(hidden.flatten(0, 1), self.model.lm_head.weight, teacher.flatten(0, 1), teacher_head, None)


class _Reward(nn.Module):
    def __init__(self, job: JobConfig, model: Any) -> None:
        super().__init__()
        self.model = model.base_model
        self.score = nn.Linear(job.model.hidden_size, 1, bias=False, device="meta")

    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        chosen, rejected = self.score(_hidden_states(self.model, tokens)[:, -1]).chunk(2)
        return -F.logsigmoid(chosen - rejected).mean()


_LOSSES = {"dpo": _Preferences, "distill": _Distillation, "reward": _Reward}
