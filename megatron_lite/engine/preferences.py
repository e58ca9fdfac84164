"""The objectives on pairs of a chosen and a rejected reply: DPO, and a reward model.

A sample holds whole pairs. Its documents are a chosen text, its rejected one, the next chosen one and so on, and an odd
one at the end is padding. A text's reward is a sum over its targets, of which a reward model's has only its last token.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.engine.objective import MicroBatch, Objective, Sums
from megatron_lite.errors import DataError


class _PairObjective(Objective):
    """The mean over the step's pairs of -log sigmoid(the chosen text's reward - the rejected one's)."""

    metrics = ("accuracy", "margin", "chosen_reward", "rejected_reward")

    @abstractmethod
    def _token_rewards(self, outputs: Mapping[str, Tensor]) -> Tensor: ...

    def count(self, batch: MicroBatch) -> int:
        counts = [len(bounds) - 1 for bounds in batch.documents]
        for targets in batch.sum_by_document(batch["loss_mask"]).split(counts):
            paired = len(targets) // 2 * 2
            if not targets[:paired].all() or targets[paired:].any():
                raise DataError(
                    f"A sample must hold whole pairs, but one has documents with {targets[:20].tolist()} targets. Give "
                    "'document_ids' that mark a chosen text, its rejected one and so on, each with a target, and any "
                    "padding as one last document with none."
                )
        return sum(count // 2 for count in counts)

    def sums(self, outputs: Mapping[str, Tensor], batch: MicroBatch) -> Sums:
        by_document = batch.sum_by_document(self._token_rewards(outputs) * batch["loss_mask"])
        by_sample = by_document.split([len(bounds) - 1 for bounds in batch.documents])
        chosen, rejected = torch.cat([rewards[: len(rewards) // 2 * 2] for rewards in by_sample]).view(-1, 2).unbind(1)
        margins = chosen - rejected
        return {
            "loss": -F.logsigmoid(margins).sum(),
            "accuracy": (margins > 0).sum(),
            "margin": margins.sum(),
            "chosen_reward": chosen.sum(),
            "rejected_reward": rejected.sum(),
        }


class DirectPreference(_PairObjective):
    """DPO (arXiv 2305.18290): a reply's reward is beta x its log-probability less the reference's."""

    def __init__(self, beta: float) -> None:
        self._beta = beta

    def _token_rewards(self, outputs: Mapping[str, Tensor]) -> Tensor:
        # Subtracted for each token: the sums are large and nearly equal, and would round their difference away.
        return self._beta * (outputs["log_probs"] - outputs["reference_log_probs"])


class RewardModel(_PairObjective):
    """The Bradley-Terry loss on the scores of a reward head."""

    def _token_rewards(self, outputs: Mapping[str, Tensor]) -> Tensor:
        return outputs["scores"]
