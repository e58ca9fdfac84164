"""Records what a rank computes in a few steps, and compares it with what one process computes."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import NamedTuple

import numpy as np
import torch

from megatron_lite import rng
from megatron_lite.architecture.option import options_of
from megatron_lite.checkpoint import Shard
from megatron_lite.config import JobConfig
from megatron_lite.data import Sample, SampleFormat
from megatron_lite.engine.batch import GlobalBatch
from megatron_lite.layout import Box
from megatron_lite.models.lora import is_adapter_tensor
from megatron_lite.training import Engine

# A tensor is compared on its own scale, but on no less than this share of the largest tensor's. Some
# gradients, such as the key bias's, are zero in theory and rounding noise in practice.
_SCALE_FLOOR = 1e-3


class Difference(NamedTuple):
    """`error` is the largest difference, relative to the largest value of the one-process tensor."""

    error: float
    what: str


@dataclass
class Trace:
    """Groups of shards, by what they are, such as "step 1: gradient of"."""

    groups: dict[str, list[Shard]] = field(default_factory=dict)

    def record(self, title: str, shards: Iterable[Shard], scale: float = 1.0) -> None:
        self.groups[title] = [replace(shard, tensor=shard.tensor / scale) for shard in shards]

    def record_number(self, title: str, value: float) -> None:
        self.record(title, [Shard("", (), Box((), ()), torch.tensor(value, dtype=torch.float64))])

    def differences(self, reference: Trace) -> Iterator[Difference]:
        """One for each shard. `reference` is a trace of one process."""
        for title, shards in self.groups.items():
            whole = {shard.name: shard.tensor for shard in reference.groups[title]}
            scales = {name: float(tensor.abs().max()) for name, tensor in whole.items()}
            floor = _SCALE_FLOOR * max(scales.values()) or 1.0
            for shard in shards:
                gap = float((shard.tensor - whole[shard.name][shard.box.slices]).abs().max())
                error = gap / max(scales[shard.name], floor)
                yield Difference(math.inf if math.isnan(error) else error, f"{title} {shard.name}".strip())


def trace_steps(engine: Engine, batches: Sequence[GlobalBatch]) -> Trace:
    """Train from weights in which no norm is one and no bias or adapter zero, since those values hide mistakes."""
    engine.state.edit_weights(_perturb)
    trace = Trace()
    for step, batch in enumerate(batches, 1):
        result = engine.compute_gradients(batch)
        trace.record(f"step {step}: the gradient of", engine.state.gradients(), result.loss_scale)
        for name in ("loss", "grad_norm", "balancing_loss", "z_loss"):
            trace.record_number(f"step {step}: the {name}", getattr(result, name))
        for depth, loss in enumerate(result.mtp_loss, 1):
            trace.record_number(f"step {step}: the mtp_loss at depth {depth}", loss)
        for name, value in result.metrics.items():
            trace.record_number(f"step {step}: the metric {name}", value)
        engine.apply_gradients(result)
    engine.synchronize()
    trace.record("at the end: the weight", engine.state.weights())
    return trace


def _perturb(shard: Shard) -> None:
    if len(shard.shape) == 1 or is_adapter_tensor(shard.name):
        *rows, columns = (torch.arange(span.start, span.stop, device=shard.tensor.device) for span in shard.box.slices)
        noise = rng.normal(rng.derive_key(shard.name), rows[0] if rows else columns.new_zeros(()), columns)
        shard.tensor.add_(noise, alpha=0.1)


def single_process_job(job: JobConfig) -> JobConfig:
    """The same run with every layout setting at its default. The micro-batch stays, for `aux_loss`."""
    job = copy.deepcopy(job)
    for section in (job.model, job.optimizer):
        layout_fields = {name for name, details in options_of(section).items() if details.kind == "layout"}
        for entry in fields(section):
            if entry.name in layout_fields:
                setattr(section, entry.name, entry.default)
    return job


def random_batches(job: JobConfig, batch_size: int, steps: int) -> list[list[Sample]]:
    """Random tokens in short documents, marked as the job's data flags say."""
    generator = np.random.default_rng(job.training.seed % 2**63)
    data = job.data
    length = job.training.seq_length or 0
    vocabulary = job.model.vocab_size
    form = SampleFormat(
        length, vocabulary, vocabulary - 1, data.eod_mask_loss, data.reset_position_ids, data.reset_attention_mask
    )
    form = replace(form, as_pair=job.objective.reads_pairs)
    windows = generator.integers(vocabulary, size=(steps, batch_size, length + 1))
    windows[generator.random(windows.shape) < 2 / length] = vocabulary - 1
    return [[form.sample(window) for window in batch] for batch in windows]
