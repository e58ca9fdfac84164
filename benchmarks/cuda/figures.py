"""One contender's figures, from its recordings and timed steps. A key that starts with `model_` is no measurement."""

from __future__ import annotations

from collections import Counter
from statistics import median, quantiles
from typing import Any

from benchmarks.cuda.activities import HostWait, Launch, Transfer
from benchmarks.cuda.cost_model import CostModel
from benchmarks.cuda.messages import Ready, Recording, Size, per_layer
from benchmarks.cuda.replay import steady_step

_GIB = 2**30
# For the CUDA context and NCCL's buffers, which the allocator does not see.
_SET_ASIDE_BYTES = 3 * _GIB


def figures(
    ready: Ready, recordings: dict[Size, Recording], seconds: dict[Size, list[float]], model: CostModel
) -> dict[str, Any]:
    """`step` has the figures of the job's step, and `layer` those of one layer and micro-batch.

    Without `recordings` or without `seconds`, the figures that need them are left out.
    """
    own = ready.sizes[0]
    by_size: dict[Size, dict[str, float]] = {size: {} for size in ready.sizes}
    for size, recording in recordings.items():
        by_size[size] |= _counts(recording)
        times = steady_step(recording.first, recording.second, model)
        by_size[size]["model_gpu_ms"] = times.total * (1 + ready.bubble) * 1e3
    for size, samples in seconds.items():
        by_size[size] |= {"host_ms": median(samples) * 1e3, "least_host_ms": min(samples) * 1e3}

    layer: dict[str, Any] = {}
    if len(ready.sizes) > 1:
        layer = {key: per_layer({size: by_size[size][key] for size in ready.sizes}) for key in by_size[own]}
        if seconds:
            layer |= _layer_host_ms(seconds)
    step: dict[str, Any] = dict(by_size[own])
    if recordings:
        first, second, _ = recordings[own]
        step["model_exposed_share"] = steady_step(first, second, model).exposed_share
        if seconds:
            with_host = steady_step(first, second, model, median(seconds[own]))
            step["model_step_ms"] = with_host.total * (1 + ready.bubble) * 1e3
    return {
        "peak_allocated_gib": ready.peak_allocated_bytes / _GIB,
        "peak_reserved_gib": ready.peak_reserved_bytes / _GIB,
        "fits": ready.peak_reserved_bytes + _SET_ASIDE_BYTES <= ready.device_bytes,
        "step": step,
        "layer": layer,
        "timed_steps": len(seconds.get(own, ())),
        "warnings": _warnings(recordings[own]) if recordings else [],
    }


def _layer_host_ms(seconds: dict[Size, list[float]]) -> dict[str, Any]:
    """A difference magnifies noise, so each is taken among the steps of one turn, which ran within a second or so."""
    turns = [per_layer(dict(zip(seconds, turn, strict=True))) * 1e3 for turn in zip(*seconds.values(), strict=True)]
    lower, middle, upper = quantiles(turns, method="inclusive")
    return {"host_ms": middle, "host_ms_quartiles": [lower, upper]}


def _counts(recording: Recording) -> dict[str, float]:
    nbytes: Counter[str] = Counter()
    flops: Counter[str] = Counter()
    for launch in _launches(recording):
        if launch.work is not None:
            family = launch.work.kind.rpartition("_")[2]
            nbytes[family] += launch.work.nbytes
            flops[family] += launch.work.flops
    transfers = [activity for activity in recording.second if isinstance(activity, Transfer)]
    return {
        "launches": recording.unwatched_launches,
        "moved_gb": nbytes["memory"] / 1e9,
        "moved_in_gemms_gb": nbytes["gemm"] / 1e9,
        "gemm_tflop": flops["gemm"] / 1e12,
        "attention_tflop": flops["attention"] / 1e12,
        "nccl_launches": len(transfers),
        "nccl_sent_gb": sum(transfer.sent for transfer in transfers) / 1e9,
        "host_syncs": sum(isinstance(activity, HostWait) for activity in recording.second),
    }


def _launches(recording: Recording) -> list[Launch]:
    return [activity for activity in recording.second if isinstance(activity, Launch)]


def _warnings(recording: Recording) -> list[str]:
    """Where the recording falls short of the step."""
    warnings = []
    launches = _launches(recording)
    unknown = Counter(launch.name[:60] for launch in launches if launch.work is None)
    if unknown:
        listed = ", ".join(f"{count} of {name}" for name, count in unknown.most_common())
        warnings.append(f"The bytes and FLOPs of these launches are unknown, and left out: {listed}.")
    if len(launches) != recording.unwatched_launches:
        warnings.append(
            f"A step has {recording.unwatched_launches} launches, but {len(launches)} while its operators are watched."
        )
    return warnings
