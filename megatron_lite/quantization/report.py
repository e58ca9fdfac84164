"""What a quantisation did, and what it cost in accuracy."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

from megatron_lite.display import format_table
from megatron_lite.extras import new_figure
from megatron_lite.quantization.layer import SiteReport

REPORT_FILE = "quantization_report.json"
PLOT_FILE = "channel_ranges.png"
_PLOTTED = ("linear_qkv", "linear_proj", "linear_fc1", "linear_fc2")


class LayerReport(NamedTuple):
    """Root mean square errors of the layer's output, relative to each token's size: its own, and with all before."""

    own_error: float
    total_error: float
    sites: list[SiteReport]


@dataclass
class Report:
    scheme: str
    group_size: int | None
    calibration_tokens: int
    evaluation_tokens: int
    notes: list[str]
    layers: list[LayerReport] = field(default_factory=list)
    perplexity_before: float = 0.0
    perplexity_after: float = 0.0

    def remarks(self) -> list[str]:
        sites = [site for layer in self.layers for site in layer.sites]
        unshifted = Counter((_kind(site), site.no_shift) for site in sites if site.no_shift)
        unscaled = dict.fromkeys(_kind(site) for site in sites if not site.foldable)
        lines = [f"Shifted {sum(site.shifted for site in sites)} of {len(sites)} inputs."]
        lines += [f"No shift before {kind} ({count}): {reason}." for (kind, reason), count in unshifted.items()]
        lines += [f"No smoothing before {kind}: no weight can absorb a scale there." for kind in unscaled]
        return [*lines, *self.notes]

    def as_json(self) -> dict[str, Any]:
        def site_json(site: SiteReport) -> dict[str, Any]:
            before, after = site.ranges
            return {
                "name": site.name,
                "strengths": site.strengths,
                "shifted": site.shifted,
                "no_shift": site.no_shift,
                "largest_before": float(before.max()),
                "largest_after": float(after.max()),
            }

        layers = [layer._asdict() | {"sites": list(map(site_json, layer.sites))} for layer in self.layers]
        return vars(self) | {"notes": self.remarks(), "layers": layers}

    def as_text(self) -> str:
        rows = [["layer", "own error", "total error", "strengths: " + ", ".join(_PLOTTED)]]
        for index, (own, total, sites) in enumerate(self.layers):
            strengths = ["/".join(f"{value:g}" for value in site.strengths) or "-" for site in sites[: len(_PLOTTED)]]
            rows.append([str(index), f"{own:.2%}", f"{total:.2%}", ", ".join(strengths)])
        groups = f" in groups of {self.group_size}" if self.group_size else ""
        change = self.perplexity_after / self.perplexity_before - 1
        summary = (
            f"{self.scheme}{groups}, calibrated on {self.calibration_tokens:,} tokens. Perplexity on "
            f"{self.evaluation_tokens:,} others: {self.perplexity_before:.3f} before, {self.perplexity_after:.3f} "
            f"after ({change:+.2%})."
        )
        return "\n".join([*format_table(rows), *self.remarks(), summary])

    def draw(self, path: Path) -> None:
        """For each kind of input, the channels of the layer in which they were most uneven."""
        figure = new_figure("The plot of channel ranges", 12, 7)
        for place, axes in enumerate(figure.subplots(2, 2).flat):
            site = max((layer.sites[place] for layer in self.layers), key=lambda site: _spread(site.ranges[0]))
            for ranges, label in zip(site.ranges, ("before", "after"), strict=True):
                axes.plot(ranges.cpu().numpy(), label=label, linewidth=0.7)
            axes.set(title=site.name.removeprefix("decoder."), xlabel="input channel", ylabel="largest magnitude")
            axes.set_yscale("symlog", linthresh=1e-2)
            axes.legend()
        figure.savefig(path)


def _kind(site: SiteReport) -> str:
    return site.name.rpartition(".")[2]


def _spread(ranges: torch.Tensor) -> float:
    return float(ranges.max() / ranges.median().clamp(min=1e-30))
