"""Shifts, smooths and rounds one layer in place, and then runs it as an engine would."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from megatron_lite.convert.compressed.schemes import Quantized, Scheme
from megatron_lite.quantization.rounding import quantize_weight, round_activations, stored_scale
from megatron_lite.quantization.sites import Site, find_sites, linears_under
from megatron_lite.quantization.smoothing import choose_smoothing
from megatron_lite.quantization.statistics import Statistics, hooked
from megatron_lite.quantization.weights import Weights
from megatron_lite.tensor_parallel import RowParallelLinear
from megatron_lite.transformer import ParallelTransformerLayer

# The search for scales looks at no more than this many of the readers' rows, evenly spaced.
_SEARCHED_ROWS = 8192
_NEVER_ROUNDED = (".router", ".shared_expert_gate")


@dataclass(frozen=True)
class SiteReport:
    """`ranges` are the channels' largest magnitudes, before and after. `no_shift` says why there could be none."""

    name: str
    strengths: tuple[float, ...]
    shifted: bool
    no_shift: str | None
    foldable: bool
    ranges: tuple[Tensor, Tensor] = field(repr=False)


class LayerQuantizer:
    """All tensor-parallel ranks call its methods together. `statistics` follow every change of the layer."""

    def __init__(self, layer: ParallelTransformerLayer, statistics: dict[str, Statistics], scheme: Scheme) -> None:
        self.layer = layer
        self.weights = Weights(layer, layer.scope.context)
        self._statistics = statistics
        self._scheme = scheme
        self._input_scales: dict[str, Tensor] = {}

    def _scheme_of(self, name: str) -> Scheme:
        return self._scheme.for_experts() if ".experts." in name or name.endswith(".mlp") else self._scheme

    def _stacked(self, linears: tuple[str, ...], most_rows: int | None = None) -> Tensor:
        names = [f"{name}.weight" for name in linears if not name.endswith(_NEVER_ROUNDED)]
        step = -(-sum(self.weights.shapes[name][0] for name in names) // most_rows) if most_rows else 1
        return torch.cat([self.weights.whole(name)[::step].contiguous() for name in names])

    def smooth(self, held: Container[str], shift: bool = True, smooth: bool = True) -> list[SiteReport]:
        """The function stays the same. Later sites go first, since they rescale rows that earlier ones read."""
        sites = find_sites(self.layer.scope.name, self.weights, self.layer.spec, held)
        return [self._smooth_site(site, shift=shift, smooth=smooth) for site in reversed(sites)][::-1]

    def _smooth_site(self, site: Site, *, shift: bool, smooth: bool) -> SiteReport:
        statistics = self._statistics[site.name]
        before = statistics.ranges()
        if site.source is None or not (shift or smooth):
            foldable = site.source is not None
            return SiteReport(
                site.name, (), shifted=False, no_shift=site.no_shift, foldable=foldable, ranges=(before, before)
            )
        weight = self._stacked(site.readers, _SEARCHED_ROWS)
        found = choose_smoothing(site, statistics, weight, self._scheme_of(site.name), shift=shift, smooth=smooth)
        # Every rank has searched alike. Copies of a norm must be equal even if a device rounds its own way.
        both = torch.stack([found.shift, found.scale])
        self.weights.group.broadcast(both)
        shifts, scales = both
        site.fold(self.weights, shifts, scales, zero_centered=self.layer.config.layernorm_zero_centered_gamma)
        for name, seen in self._statistics.items():
            holds_a_reader = not name.endswith(".mlp") and any(f"{r}.".startswith(f"{name}.") for r in site.readers)
            if name == site.name or holds_a_reader:
                seen.transform(shifts, scales)
        return SiteReport(
            site.name,
            found.strengths,
            shifted=bool(shifts.any()),
            no_shift=site.no_shift,
            foldable=True,
            ranges=(before, statistics.ranges()),
        )

    def round(self, dtype: torch.dtype) -> dict[str, Tensor | Quantized]:
        """Every tensor of the layer as the file holds it, on the host. The layer takes the same values."""
        done: dict[str, Tensor | Quantized] = {}
        for name, statistics in self._statistics.items():
            if statistics.gram is None:
                continue
            scheme = self._scheme_of(name)
            parts = linears_under(name, self.weights)
            group = self.weights.group
            found = quantize_weight(self._stacked(parts), statistics.take_gram(), scheme.weights, dtype, group)
            if scheme.activations and scheme.activations.strategy == "tensor":
                self._input_scales[name] = stored_scale(statistics.ranges().max() / scheme.activations.reach, dtype)
            rows = [self.weights.shapes[f"{part}.weight"][0] for part in parts]
            for part, codes, scales in zip(parts, found.codes.split(rows), found.scales.split(rows), strict=True):
                self.weights.assign(f"{part}.weight", Quantized(codes, scales).values())
                done[f"{part}.weight"] = Quantized(
                    codes.to("cpu", torch.float16), scales.cpu(), self._input_scales.get(name)
                )
        for name in self.weights:
            if name not in done:
                offset = self.layer.config.layernorm_zero_centered_gamma and name.endswith("layernorm.weight")
                rounded = (self.weights.whole(name) + offset).to(dtype).double() - float(offset)
                self.weights.assign(name, rounded)
                done[name] = rounded.cpu()
        return done

    @torch.no_grad()
    def simulate(self, batches: list[Tensor]) -> list[Tensor]:
        """The outputs with each linear's input rounded too."""
        with hooked(self.layer, self._round_input):
            return [self.layer(hidden) for hidden in batches]

    def _round_input(self, module: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        x = arguments[0]
        grid = self._scheme.activations
        if grid is None:
            return arguments
        if (scale := self._input_scales.get(module.scope.name)) is None:
            # The largest value would lie exactly between two codes, where the order of a sum would decide.
            # It goes outwards, as it nearly always does in compressed-tensors, which rounds half to even.
            scale = x.abs().amax(-1, keepdim=True) * ((1 - 1e-9) / grid.reach)
            if isinstance(module, RowParallelLinear):
                module.tp_group.all_reduce(scale, "max")
        return round_activations(x, scale, grid), *arguments[1:]
