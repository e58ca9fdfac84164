"""The results as Markdown."""

from __future__ import annotations

import textwrap
from typing import Any

from benchmarks.cuda.cost_model import CostModel

# Each column's heading, where its figure is, and its format.
_COLUMNS = (
    ("Layer: launches", "layer", "launches", ".0f"),
    ("GB moved", "layer", "moved_gb", ".2f"),
    ("host ms", "layer", "host_ms", ".2f"),
    ("GPU ms (model)", "layer", "model_gpu_ms", ".2f"),
    ("Step: launches", "step", "launches", ",.0f"),
    ("GB moved", "step", "moved_gb", ",.1f"),
    ("NCCL GB", "step", "nccl_sent_gb", ",.1f"),
    ("host ms", "step", "host_ms", ",.0f"),
    ("GPU ms (model)", "step", "model_gpu_ms", ",.0f"),
    ("with host ms (model)", "step", "model_step_ms", ",.0f"),
    ("traffic exposed (model)", "step", "model_exposed_share", ".0%"),
)
# A wider spread between the quartiles, as a share of the median, is reported.
_NOISY = 0.25


def legend(model: CostModel) -> str:
    paragraphs = [
        "Rank 0 of each job on the null GPU, where no kernel runs. Memory is the allocator's peak, with expandable "
        "segments; a job fits if that leaves 3 GiB. A layer's figures are what one more layer adds to one more "
        "micro-batch, forward and backward. GB moved are read and written outside GEMMs and attention, so they leave "
        "out gradients that a GEMM adds up itself; the model charges for those too. NCCL GB are what the rank sends. "
        "Host times are medians, and leave out what CUDA's own libraries would spend.",
        "Each peer has the fastest settings that fit, not the smallest: FSDP2 keeps gathered weights where it can.",
        "Columns marked (model) are no measurements. They replay the trace on its streams: with an infinitely fast "
        f"host, and with the measured host time spread evenly over the launches. {model.describe()}",
    ]
    return "\n\n".join(textwrap.fill(paragraph, 120) for paragraph in paragraphs)


def job_report(name: str, job: dict[str, Any]) -> str:
    measured = {contender: result for contender, result in job["contenders"].items() if "error" not in result}
    parts = [f"## {name}: {job['title']}"]
    if measured:
        parts.append(_table(measured))
    notes = [_ratio_note(ratio) for ratio in job["host_ratios"]]
    for contender, result in job["contenders"].items():
        notes += _contender_notes(contender, result)
    if notes:
        parts.append("\n".join(textwrap.fill(f"- {note}", 120, subsequent_indent="  ") for note in notes))
    return "\n\n".join(parts)


def _table(results: dict[str, Any]) -> str:
    rows = [["Contender", "Allocated / reserved GiB", *(column[0] for column in _COLUMNS)]]
    for name, result in results.items():
        memory = f"{result['peak_allocated_gib']:.1f} / {result['peak_reserved_gib']:.1f}"
        if not result["fits"]:
            memory += ": does not fit"
        row = [name, memory]
        for _, scope, key, style in _COLUMNS:
            value = result[scope].get(key)
            row.append("" if value is None else format(value, style))
        rows.append(row)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def _ratio_note(ratio: dict[str, Any]) -> str:
    parts = [
        f"{ratio[f'{scope}_medians']:.2f}x for a {scope} ({ratio[f'{scope}_minima']:.2f}x by minima)"
        for scope in ("layer", "step")
        if f"{scope}_medians" in ratio and f"{scope}_minima" in ratio
    ]
    return f"Host time, {ratio['ours']} over {ratio['other']}: {' and '.join(parts)}."


def _contender_notes(name: str, result: dict[str, Any]) -> list[str]:
    if "error" in result:
        return [f"{name} was NOT MEASURED: {result['error'].splitlines()[-1]}"]
    notes = [f"WARNING, {name}: {warning}" for warning in result["warnings"]]
    if "host_ms_quartiles" in result["layer"]:
        lower, upper = result["layer"]["host_ms_quartiles"]
        if upper - lower > _NOISY * result["layer"]["host_ms"]:
            notes.append(
                f"Noisy, {name}: the middle half of its {result['timed_steps']} timings of a layer span "
                f"{lower:.2f} to {upper:.2f} ms. Use a quieter machine, or more --seconds."
            )
    if result["unequal"]:
        versions = ", ".join(f"{package} {version}" for package, version in result["versions"].items())
        notes.append(f"Unequal, {name} ({versions}): {result['unequal']}")
    return notes
