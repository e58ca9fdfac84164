"""fp16 loss scaling, kept on the device."""

from __future__ import annotations

import torch
from torch import Tensor

from megatron_lite.config import OptimizerConfig


class LossScale:
    """Megatron-LM's rule: halve after `hysteresis` overflows, double after a window without one."""

    def __init__(self, config: OptimizerConfig, fp16: bool, device: torch.device) -> None:
        self._config = config
        self.dynamic = fp16 and config.loss_scale is None
        scale = (config.loss_scale or config.initial_loss_scale) if fp16 else 1.0
        # The scale, good steps in a row, and overflows still forgiven.
        self._initial = torch.tensor([scale, 0, config.hysteresis], dtype=torch.float64, device=device)
        self.reset()

    def reset(self) -> None:
        self.state = self._initial.clone()

    @property
    def value(self) -> Tensor:
        return self.state[0]

    def update(self, overflow: Tensor) -> None:
        if not self.dynamic:
            return
        scale, good, forgiven = self.state
        good = torch.where(overflow, 0, good + 1)
        forgiven = forgiven - overflow.to(forgiven.dtype)
        grow = good >= self._config.loss_scale_window
        halved = (scale / 2).clamp(min=self._config.min_loss_scale)
        scale = torch.where(overflow & (forgiven <= 0), halved, torch.where(grow, scale * 2, scale))
        self.state = torch.stack([scale, good * ~grow, torch.where(grow, self._config.hysteresis, forgiven)])
