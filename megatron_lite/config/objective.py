"""What a run optimises: the next token, preferences, a reward or a teacher's predictions."""

from __future__ import annotations

from dataclasses import dataclass

from megatron_lite.architecture.option import option


@dataclass(kw_only=True)
class ObjectiveConfig:
    z_loss_coeff: float = option(
        0.0, "Weight of the z-loss, the squared logsumexp of each target's logits. PaLM uses 1e-4.", minimum=0
    )
