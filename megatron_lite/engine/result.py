"""What a step measured."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite import readback
from megatron_lite.architecture.model import model_spec
from megatron_lite.config import TransformerConfig
from megatron_lite.errors import ConfigError

# The entries of `values`, so that one all-reduce sums them all. After them come the summed losses and the counts
# of targets of multi-token prediction, by depth; the sums and counts of the objective's means; the experts' loads, by
# layer; and last a user's own votes.
_VOTES = ("signalled", "out_of_time", "saving", "save_failed")
_SUMS = ("loss", "tokens", "loss_scale", "gradient_squares", "balancing_loss", "z_loss", "spike_limit", *_VOTES)


@dataclass(eq=False)
class StepResult:
    """The same on every rank. The numbers stay on the device until one is read, which waits for the step."""

    values: Tensor
    samples: int
    seq_length: int
    moe_layers: tuple[int, ...] = ()
    learning_rate: float = 0.0
    _host: list[float] | None = field(default=None, repr=False)
    _arriving: Callable[[], list[float]] | None = field(default=None, repr=False)
    _own_votes: tuple[str, ...] = field(default=(), repr=False, kw_only=True)
    _mtp_depths: int = field(default=0, repr=False, kw_only=True)
    _mean_names: tuple[str, ...] = field(default=(), repr=False, kw_only=True)

    @classmethod
    def zeros(
        cls,
        model: TransformerConfig,
        samples: int,
        seq_length: int,
        device: torch.device,
        *,
        means: tuple[str, ...] = (),
    ) -> StepResult:
        layers = model_spec(model).moe_layers
        depths = model.mtp_num_layers or 0
        size = len(_SUMS) + 2 * depths + 2 * len(means) + len(layers) * (model.num_moe_experts or 0)
        values = torch.zeros(size, dtype=torch.float64, device=device)
        return cls(values, samples, seq_length, layers, _mtp_depths=depths, _mean_names=means)

    @staticmethod
    def fetch(results: Sequence[StepResult]) -> None:
        """Read several steps' numbers with one transfer."""
        rows = readback.read(torch.stack([result.values for result in results]), "step results", names=_SUMS)
        for result, row in zip(results, rows, strict=True):
            result._host = row

    def on_device(self, name: str) -> Tensor:
        return self.values[_SUMS.index(name)]

    def load_on_device(self, layer: int) -> Tensor:
        return self.loads_on_device()[self.moe_layers.index(layer)]

    def loads_on_device(self) -> Tensor:
        """`[MoE layers, E]`."""
        return self.values[self._loads].view(len(self.moe_layers), -1)

    def mtp_on_device(self) -> Tensor:
        """`[2, depths]`: the summed losses, and the counts of targets."""
        return self.values[self._mtp].view(2, -1)

    def add(self, name: str, value: Tensor | float) -> None:
        self.on_device(name).add_(value)
        self._host = self._arriving = None  # A script may have read the loss before the update.

    def add_to_mean(self, name: str, total: Tensor, count: Tensor | float) -> None:
        place = self._means.start + 2 * self._mean_names.index(name)
        self.values[place].add_(total.detach())
        self.values[place + 1].add_(count.detach() if isinstance(count, Tensor) else count)

    def cast_votes(self, ballots: Mapping[str, object]) -> None:
        """Add this rank's, once, before `values` is summed over the ranks."""
        self._own_votes = tuple(sorted(name for name in ballots if name not in _VOTES))
        if self._own_votes:
            self.values = F.pad(self.values, (0, len(self._own_votes)))
        for name, holds in ballots.items():
            if holds:
                self.values[self._place_of_vote(name)].add_(1)

    def _place_of_vote(self, name: str) -> int:
        if name in _VOTES:
            return _SUMS.index(name)
        if name not in self._own_votes:
            raise ConfigError(f"There was no vote {name!r} in this step. Add it to Engine.votes first.")
        return self._loads.stop + self._own_votes.index(name)

    @property
    def _mtp(self) -> slice:
        return slice(len(_SUMS), len(_SUMS) + 2 * self._mtp_depths)

    @property
    def _means(self) -> slice:
        return slice(self._mtp.stop, self._mtp.stop + 2 * len(self._mean_names))

    @property
    def _loads(self) -> slice:
        return slice(self._means.stop, len(self.values) - len(self._own_votes))

    def send_to_host(self) -> None:
        """Begin the transfer now, so that a later read waits for this step, and not for those queued since."""
        self._arriving = readback.start_read(self.values, "step result", names=_SUMS)

    def votes(self, name: str) -> int:
        """How many ranks' `Engine.votes[name]` held in this step."""
        return round(self._read()[self._place_of_vote(name)])

    def _read(self) -> list[float]:
        if self._host is None:
            arriving = self._arriving or readback.start_read(self.values, "step result", names=_SUMS)
            self._host = arriving()
        return self._host

    def _sum(self, name: str) -> float:
        return self._read()[_SUMS.index(name)]

    @property
    def tokens(self) -> float:
        """Targets that count, in the global batch."""
        return self._sum("tokens")

    @property
    def count(self) -> float:
        """What the loss is a mean over: those targets, or what the objective counts, such as pairs."""
        return self._sums_and_counts().get("loss", (0.0, self.tokens))[1]

    @property
    def loss(self) -> float:
        """That mean, without the z-loss and the losses of the routers and of multi-token prediction."""
        return self._sum("loss") / (self.count or 1)

    @property
    def metrics(self) -> dict[str, float]:
        """The objective's own means, by name."""
        return pooled_metrics([self])

    def _sums_and_counts(self) -> dict[str, tuple[float, float]]:
        values = self._read()[self._means]
        return {name: (values[2 * n], values[2 * n + 1]) for n, name in enumerate(self._mean_names)}

    @property
    def mtp_loss(self) -> tuple[float, ...]:
        """For each depth of multi-token prediction, the mean over its own targets. Evaluation leaves these at 0."""
        sums = self._read()[self._mtp]
        losses = sums[: self._mtp_depths]
        targets = sums[self._mtp_depths :]
        return tuple(loss / (count or 1) for loss, count in zip(losses, targets, strict=True))

    @property
    def loss_scale(self) -> float:
        return self._sum("loss_scale")

    @property
    def grad_norm(self) -> float:
        """Before clipping."""
        return float(self._sum("gradient_squares") ** 0.5 / self.loss_scale)

    @property
    def skipped(self) -> bool:
        """No weight changed: a loss or gradient was not finite, or the step was a spike."""
        return not math.isfinite(self.loss + self.grad_norm) or self.spike_limit is not None

    @property
    def spike_limit(self) -> float | None:
        """If --spike-factor had this step skipped, the limit that its gradient norm was above."""
        return limit if (limit := self._sum("spike_limit")) > 0 else None

    @property
    def balancing_loss(self) -> float:
        """The mean over MoE layers, before its coefficient. It is 1 when loads are even."""
        return self._sum("balancing_loss") / max(len(self.moe_layers), 1)

    @property
    def z_loss(self) -> float:
        return self._sum("z_loss") / max(len(self.moe_layers), 1)

    @property
    def expert_loads(self) -> dict[int, list[float]]:
        """Tokens sent to each expert, by global, 0-based layer. Multi-token prediction's follow the last layer."""
        loads = self._read()[self._loads]
        experts = len(loads) // max(len(self.moe_layers), 1)
        return {layer: loads[n * experts : (n + 1) * experts] for n, layer in enumerate(self.moe_layers)}


def pooled_loss(results: Sequence[StepResult]) -> float:
    """As if the steps' batches had been one."""
    return sum(result.loss * result.count for result in results) / (sum(result.count for result in results) or 1)


def pooled_metrics(results: Sequence[StepResult]) -> dict[str, float]:
    """As if the steps' batches had been one."""
    pooled: dict[str, tuple[float, float]] = {}
    for result in results:
        for name, (total, count) in result._sums_and_counts().items():
            earlier_total, earlier_count = pooled.get(name, (0.0, 0.0))
            pooled[name] = earlier_total + total, earlier_count + count
    return {name: total / (count or 1) for name, (total, count) in pooled.items() if name != "loss"}
