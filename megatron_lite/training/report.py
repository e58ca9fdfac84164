"""The console line, the metrics file, TensorBoard and W&B, in Megatron-LM's formats."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple

from megatron_lite.config import JobConfig, flops_per_token
from megatron_lite.engine.result import StepResult, pooled_metrics
from megatron_lite.errors import ConfigError
from megatron_lite.models.frozen_flops import frozen_flops_per_token
from megatron_lite.notices import notify
from megatron_lite.training.logs.expert_loads import summarize_loads
from megatron_lite.training.logs.layer_norms import Norms
from megatron_lite.training.logs.metrics_file import MetricsFile
from megatron_lite.training.logs.weights_and_biases import WANDB_RUN, CurvePoint, WandbLog

if TYPE_CHECKING:
    from megatron_lite.training.logs.board import Board, Points

# The metrics file's own keys, which a user's metrics cannot have.
RECORD_KEYS = (
    "iteration", "consumed_samples", "lm_loss", "grad_norm", "learning_rate", "iteration_time", "tokens_per_second",
    "peak_memory_bytes", "skipped_iterations", "resumed_from", "valid_loss", "test_loss",
    "spike_iterations",
)  # fmt: skip


class Step(NamedTuple):
    iteration: int
    consumed_samples: int
    result: StepResult


@dataclass(frozen=True)
class Interval:
    """The steps since the last report."""

    steps: Sequence[Step]
    seconds: float
    last_iteration: int
    peak_flops: float
    peak_memory_bytes: int
    weight_norm: float | None
    own_metrics: Mapping[str, float] = field(default_factory=dict, kw_only=True)
    unprinted: Container[str] = field(default=(), kw_only=True)
    """Those of `own_metrics` that would crowd the console."""


class Reporter:
    """Every rank has one, and only the last rank's is `active`, as in Megatron-LM."""

    def __init__(self, job: JobConfig, world_size: int, active: bool) -> None:
        self._job = job
        self._world_size = world_size
        self._active = active
        self._frozen_flops = frozen_flops_per_token(job) if active else 0
        self._files = ExitStack()
        self._metrics: MetricsFile | None = None
        self._board: Board | None = None
        self._wandb: WandbLog | None = None
        logging = job.logging
        try:
            if active and logging.metrics_file:
                self._metrics = MetricsFile(Path(logging.metrics_file), self.notice)
                self._files.callback(self._metrics.close)
            if active and logging.tensorboard_dir:
                from megatron_lite.training.logs.board import Board  # Slow to import.

                self._board = Board(logging.tensorboard_dir, self.notice)
                self._files.callback(self._board.close)
        except (OSError, ValueError) as error:  # The second is for a URL that no installed package serves.
            raise ConfigError(f"Cannot write the logs: {error}. Check --metrics-file and --tensorboard-dir.") from None

    def open_wandb(self, run_record: Mapping[str, Any]) -> None:
        """If the flags ask for it. Call this last, so that a job that cannot start leaves no empty run there."""
        if self._active and self._job.logging.wandb_project:
            log = self._wandb = WandbLog(self._job, run_record[WANDB_RUN], self.notice)
            self._files.callback(lambda: log.close(failed=sys.exception() is not None))

    def start_after(self, iteration: int) -> None:
        """Mark what an earlier start logged beyond this iteration as superseded."""
        for log in (self._metrics, self._board):
            if log is not None:
                log.start_after(iteration)

    def close(self) -> None:
        self._files.close()

    def notice(self, message: str) -> None:
        if self._active:
            notify(message)

    def training(self, interval: Interval) -> None:
        if not self._active:
            return
        model = self._job.model
        results = [step.result for step in interval.steps]
        StepResult.fetch(results)
        iteration, consumed, last = interval.steps[-1]
        finite = [result for result in results if math.isfinite(result.loss)] or results
        loss = fmean(result.loss for result in finite)
        mtp_losses = [fmean(losses) for losses in zip(*(result.mtp_loss for result in finite), strict=True)]
        interval = replace(interval, own_metrics={**pooled_metrics(finite), **interval.own_metrics})
        step_seconds = interval.seconds / len(results)
        skipped = sum(r.skipped for r in results)
        spikes = sum(r.spike_limit is not None for r in results)
        diverged = sum(not math.isfinite(r.loss) for r in results)
        tokens_per_second = sum(result.samples * result.seq_length for result in results) / interval.seconds
        token_flops = flops_per_token(model, last.seq_length) - self._frozen_flops
        rank_flops = tokens_per_second * token_flops / self._world_size

        fields = [
            f"[{datetime.now():%Y-%m-%d %H:%M:%S.%f}] iteration {iteration:8d}/{interval.last_iteration:8d}",
            f"consumed samples: {consumed:12d}",
            f"elapsed time per iteration (ms): {step_seconds * 1000:.1f}",
        ]
        if self._job.logging.log_throughput:
            fields.append(f"throughput per GPU (TFLOP/s/GPU): {rank_flops / 1e12:.1f}")
        fields += [
            f"learning rate: {last.learning_rate:.6E}",
            f"global batch size: {last.samples:5d}",
            f"lm loss: {loss:.6E}",
            *(f"{tag}: {fmean(getattr(r, name) for r in finite):.6E}" for tag, name in self._router_losses().items()),
            *_console_fields(_by_depth("mtp_{} loss", mtp_losses)),
            f"loss scale: {last.loss_scale:.1f}",
            f"grad norm: {last.grad_norm:.3f}",
            *([] if interval.weight_norm is None else [f"params norm: {interval.weight_norm:.3f}"]),
            f"number of skipped iterations: {skipped:3d}",
            f"number of nan iterations: {diverged:3d}",
            f"tokens/s: {tokens_per_second:.0f}",
            f"MFU: {rank_flops / interval.peak_flops:.1%}",
            *_console_fields({name: x for name, x in interval.own_metrics.items() if name not in interval.unprinted}),
        ]
        _print(f" {' | '.join(fields)} |")
        self._record(
            iteration=iteration,
            lm_loss=loss,
            **_by_depth("mtp_{}_loss", mtp_losses),
            grad_norm=last.grad_norm,
            learning_rate=last.learning_rate,
            consumed_samples=consumed,
            iteration_time=step_seconds,
            tokens_per_second=tokens_per_second,
            peak_memory_bytes=interval.peak_memory_bytes,
            **({"skipped_iterations": skipped} if skipped else {}),
            **({"spike_iterations": spikes} if spikes else {}),
            **interval.own_metrics,
        )
        self._plot(lambda: self._points(interval, step_seconds, rank_flops), iteration)

    def evaluation(
        self,
        split: str,
        loss: float,
        iteration: int,
        consumed_samples: int,
        *,
        metrics: Mapping[str, float] | None = None,
        is_cross_entropy: bool = True,
    ) -> None:
        """`split` is "validation" or "test". `metrics` are the objective's. Only a cross-entropy has a perplexity."""
        if not self._active:
            return
        fields = [f"lm loss value: {loss:.6E}"]
        values = {f"lm loss {split}": loss}
        if is_cross_entropy:
            perplexity = math.exp(min(20, loss))
            fields.append(f"lm loss PPL: {perplexity:.6E}")
            values[f"lm loss {split} ppl"] = perplexity
        fields += _console_fields(metrics or {})
        where = " on test set" if split == "test" else ""
        _print(f" validation loss at iteration {iteration}{where} | {' | '.join(fields)} |")
        prefix = "valid" if split == "validation" else "test"
        own = {f"{prefix}_{name}": value for name, value in (metrics or {}).items()}
        self._record(iteration=iteration, **{f"{prefix}_loss": loss}, **own, consumed_samples=consumed_samples)
        self._plot(lambda: [CurvePoint(iteration, values | own, consumed_samples)], iteration)

    def own_metrics(self, metrics: Mapping[str, float], iteration: int, consumed_samples: int) -> None:
        """A user's, on a line of their own."""
        if not self._active:
            return
        _print(f" metrics at iteration {iteration} | {' | '.join(_console_fields(metrics))} |")
        self._record(iteration=iteration, consumed_samples=consumed_samples, **metrics)
        self._plot(lambda: [CurvePoint(iteration, metrics, consumed_samples)], iteration)

    def layer_norms(self, layers: Mapping[str, Norms], iteration: int, consumed_samples: int) -> None:
        """The console gets only the layer with the largest gradient."""
        if not self._active:
            return
        largest = max(layers, key=lambda layer: (math.isnan(layers[layer].gradient), layers[layer].gradient))
        fields = " | ".join(_console_fields(layers[largest]._asdict()))
        _print(f" norms at iteration {iteration} | largest gradient in: {largest} | {fields} |")
        values = {
            f"{kind}_norm/{layer}": value for layer, norms in layers.items() for kind, value in norms._asdict().items()
        }
        self._record(iteration=iteration, consumed_samples=consumed_samples, **values)
        self._plot(lambda: [CurvePoint(iteration, values)], iteration)

    def _router_losses(self) -> dict[str, str]:
        """Megatron-LM's tag for each loss that is on, and its name in a `StepResult`."""
        model = self._job.model
        tags = {}
        if model.num_moe_experts and model.moe_aux_loss_coeff and model.moe_router_load_balancing_type != "none":
            tags[model.moe_router_load_balancing_type.replace("aux_loss", "load_balancing_loss")] = "balancing_loss"
        if model.num_moe_experts and model.moe_z_loss_coeff:
            tags["z_loss"] = "z_loss"
        return tags

    def _record(self, /, **values: float) -> None:
        if self._metrics is not None:
            self._metrics.record(**values)

    def _plot(self, points: Callable[[], Iterable[CurvePoint]], iteration: int) -> None:
        """Each log asks for its own `points`, and reads them on its own thread."""
        if self._board is not None:
            self._board.plot(_on_both_axes(points()), iteration)
        if self._wandb is not None:
            self._wandb.plot(points())

    def _points(self, interval: Interval, step_seconds: float, rank_flops: float) -> Iterator[CurvePoint]:
        for iteration, consumed, result in interval.steps:
            if iteration % self._job.logging.tensorboard_log_interval:
                continue
            values = {
                "lm loss": result.loss,
                "learning-rate": result.learning_rate,
                "batch-size": result.samples,
                "loss-scale": result.loss_scale,
                "grad-norm": result.grad_norm,
                "world-size": self._world_size,
            }
            values |= {tag: getattr(result, name) for tag, name in self._router_losses().items()}
            values |= _by_depth("mtp_{} loss", result.mtp_loss)
            if self._job.optimizer.spike_factor:
                values["spike"] = float(result.spike_limit is not None)
            yield CurvePoint(iteration, values, consumed)
            if self._job.model.num_moe_experts:
                yield CurvePoint(iteration, summarize_loads(result.expert_loads))
        iteration, consumed, _ = interval.steps[-1]
        speed = {
            "iteration-time": step_seconds,
            "throughput": rank_flops / 1e12,
            "mfu": rank_flops / interval.peak_flops,
            "mem-max-allocated-bytes": interval.peak_memory_bytes,
        }
        yield CurvePoint(iteration, speed)
        if interval.weight_norm is not None:
            yield CurvePoint(iteration, {"params-norm": interval.weight_norm}, consumed)
        if interval.own_metrics:
            yield CurvePoint(iteration, interval.own_metrics, consumed)


def _by_depth(name: str, losses: Sequence[float]) -> dict[str, float]:
    """Those of multi-token prediction, numbered from 1 as in Megatron-LM."""
    return {name.format(depth): loss for depth, loss in enumerate(losses, 1)}


def _console_fields(metrics: Mapping[str, float]) -> list[str]:
    return [f"{name}: {value:.6E}" for name, value in metrics.items()]


def _on_both_axes(points: Iterable[CurvePoint]) -> Points:
    for iteration, values, consumed_samples in points:
        yield iteration, values
        if consumed_samples is not None:
            yield consumed_samples, {f"{tag} vs samples": value for tag, value in values.items()}


def _print(line: str) -> None:
    with suppress(OSError):  # The console may be a file on a full disk too, and then there is nowhere to say so.
        print(line, flush=True)
