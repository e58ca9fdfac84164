"""What a run optimises: the next token, preferences, a reward or a teacher's predictions."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from megatron_lite.architecture.option import option

PAIR_OBJECTIVES = ("dpo", "reward")


@dataclass(frozen=True, kw_only=True)
class SecondModel:
    """What resolution found of DPO's reference or of a teacher.

    Attributes:
        record: Where its weights come from, as checkpoints keep it: a `path` and a `checksum`, or a `seed` and an
            `init_method_std`. It is empty for the model itself with its adapters off.
        architecture: None in that last case.
    """

    record: dict[str, Any]
    architecture: dict[str, Any] | None


@dataclass(kw_only=True)
class ObjectiveConfig:
    objective: str = option(
        "lm",
        "Train on the next token, on preferences (dpo), a reward model, or on a teacher's predictions (distill).",
        choices=("lm", *PAIR_OBJECTIVES, "distill"),
    )
    z_loss_coeff: float = option(
        0.0, "Weight of the z-loss, the squared logsumexp of each target's logits. PaLM uses 1e-4.", minimum=0
    )
    dpo_beta: float = option(
        0.1, "DPO: multiplies the margin. More keeps the model nearer its reference.", minimum=1e-9
    )
    reference_checkpoint: str | None = option(
        None, "DPO: a checkpoint, or a Hugging Face name or folder. Default: the weights that the run started from."
    )
    teacher_checkpoint: str | None = option(
        None, "Distillation: a checkpoint, or a Hugging Face name or folder, with the model's own vocabulary."
    )
    distill_temperature: float = option(1.0, "Distillation: divides both models' logits.", minimum=1e-3)
    distill_alpha: float = option(
        1.0, "Distillation: the teacher's share of the loss. The rest is the labels' cross-entropy.", minimum=0
    )
    second_model: SecondModel | None = field(default=None, compare=False, repr=False)
    """Not a setting."""

    @property
    def reads_pairs(self) -> bool:
        return self.objective in PAIR_OBJECTIVES

    @property
    def second_role(self) -> str | None:
        """What messages call the second model, if the objective has one."""
        return {"dpo": "reference", "distill": "teacher"}.get(self.objective)
