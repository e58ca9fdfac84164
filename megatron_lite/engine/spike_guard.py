"""`--spike-factor`: skips a step whose gradient norm is far above those of the steps before it.

The usual norm is the largest in the window once its top tenth is set aside. A skipped step's norm joins the window like
any other. So a few spikes leave the limit where it was, while norms that stay high, or that come back in more than one
step in ten, soon are the usual ones: the guard cannot starve a run, and needs no rule for giving up.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from megatron_lite import readback
from megatron_lite.config import OptimizerConfig
from megatron_lite.engine.result import StepResult
from megatron_lite.errors import CheckpointError
from megatron_lite.resolution.weight_source import WeightSource

GRADIENT_NORMS = "gradient_norms"
"""The window's key in a checkpoint's record of the optimizer."""


class SpikeGuard:
    """It sees only the global norm, so all ranks decide alike, and the host never waits for the decision."""

    def __init__(self, factor: float, window: int, device: torch.device) -> None:
        self._factor = factor
        # Oldest first. Zeros stand for steps not yet taken.
        self._norms = torch.zeros(window, dtype=torch.float64, device=device)

    @classmethod
    def of(cls, config: OptimizerConfig, device: torch.device) -> SpikeGuard | None:
        """None for a run without one."""
        return cls(config.spike_factor, config.spike_window, device) if config.spike_factor else None

    def judge(self, norm: Tensor, result: StepResult, *, not_finite: Tensor) -> Tensor:
        """Whether to skip the step as a spike, which is also noted in its `result`."""
        usual = self._norms.topk(len(self._norms) // 10 + 1).values[-1]
        limit = self._factor * usual
        counts = ~not_finite & (norm > 0)  # A batch without targets says nothing of the usual norm.
        is_full = self._norms[0] > 0
        is_spike = counts & is_full & (norm > limit)
        self._norms = torch.where(counts, torch.cat([self._norms[1:], norm.view(1)]), self._norms)
        result.add("spike_limit", limit * is_spike)
        return is_spike

    def to_json(self) -> list[float]:
        return [norm for norm in readback.read(self._norms, "gradient norms") if norm]

    def restore(self, norms: list[float]) -> int:
        """Take over the newest of what `to_json` gave. Returns how many more the window needs."""
        newest = norms[-len(self._norms) :]
        missing = len(self._norms) - len(newest)
        self._norms.copy_(torch.tensor([0.0] * missing + newest, dtype=torch.float64))
        return missing


def restore_spike_guard(guard: SpikeGuard | None, source: WeightSource, *, optimizer: bool) -> list[str]:
    """The window comes and goes with the `optimizer`'s state. Returns the notices."""
    record = source.metadata.optimizer if optimizer else None
    norms = record.get(GRADIENT_NORMS, []) if record else []
    if guard is None:
        return (
            ["The checkpoint's recent gradient norms are not loaded: only --spike-factor reads them."] if norms else []
        )
    if not isinstance(norms, list) or not all(type(norm) is float and 0 < norm < math.inf for norm in norms):
        raise CheckpointError(
            f"The recent gradient norms in {source.path} are not positive numbers. Check that its manifest was not "
            "edited, or add --no-load-optim to go on without them."
        ).on_all_ranks()
    if (missing := guard.restore(norms)) and record:
        return [f"The spike guard acts once it has seen {missing} more step(s): the checkpoint has too few norms."]
    return []
