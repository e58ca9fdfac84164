"""The places in a layer where a shift and a scale can pass from an activation into the weights around it."""

from __future__ import annotations

from collections.abc import Container, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_lite.architecture.model import LayerSpec
from megatron_lite.errors import ConfigError
from megatron_lite.quantization.weights import Weights


@dataclass(frozen=True)
class Site:
    """The input of the module `name`. Modules are named as in a checkpoint, without ".weight".

    Attributes:
        readers: Every linear that reads it, the router too.
        source: The norm or the linear whose output channels it is proportional to, if there is one.
        sharers: How many query heads repeat each head of the source.
        no_shift: Why the format cannot hold a shift here, if it cannot.
    """

    name: str
    readers: tuple[str, ...]
    source: str | None
    no_shift: str | None
    degree: int = 1
    sharers: int = 1
    head_size: int = 1

    def pooled(self, vector: Tensor, reduction: str) -> Tensor:
        """One value, by "amax" or "mean", for all the channels that come from one channel of the source."""
        heads = vector.view(-1, self.sharers, self.head_size)
        return getattr(torch, reduction)(heads, 1, keepdim=True).expand_as(heads).flatten()

    def fold(self, weights: Weights, shift: Tensor, scale: Tensor, zero_centered: bool) -> None:
        """The readers then see `(x - shift) / scale`, and their outputs stay."""
        assert self.source is not None, "only a site with a source is given a scale"
        own_shift, own_scale = (x.view(-1, self.sharers, self.head_size)[:, 0].flatten() for x in (shift, scale))
        if shift.any():
            weights.add(f"{self.source}.bias", -own_shift)
            for reader in self.readers:
                weights.add(f"{reader}.bias", weights.whole(f"{reader}.weight") @ shift)
        for reader in self.readers:
            weights.scale(f"{reader}.weight", 1, scale)
        factors = own_scale ** (-1 / self.degree)
        for name in (f"{self.source}.weight", f"{self.source}.bias"):
            if name in weights.shapes:
                weights.scale(name, 0, factors)
        if zero_centered and self.source.endswith("layernorm"):  # (1 + w) f = 1 + (w f + f - 1)
            weights.add(f"{self.source}.weight", factors - 1)


def linears_under(prefix: str, weights: Weights) -> tuple[str, ...]:
    """The parts of the linears that `prefix` names."""
    matrices = [name.removesuffix(".weight") for name, shape in weights.shapes.items() if len(shape) == 2]
    return tuple(name for name in matrices if f"{name}.".startswith(f"{prefix}."))


def check_quantizable(layers: Iterable[LayerSpec]) -> None:
    for layer in layers:
        for branch in layer.branches:
            if not branch.kind.built_in or branch.sublayer.smoothing_sites() is None:
                raise ConfigError(
                    f"Quantisation does not know this model's {branch.role}, {branch.sublayer.kind}. Export the model "
                    "with --format hf if a family can express it, and quantise that with another tool."
                )


def find_sites(layer: str, weights: Weights, spec: LayerSpec, held: Container[str]) -> list[Site]:
    """In forward order. `held` has the names of the tensors that the target format has room for."""

    def why_no_shift(source: str | None, readers: tuple[str, ...]) -> str | None:
        if source is None:
            return "no norm comes before it"
        for module in (source, *readers):
            if f"{module}.bias" not in weights.shapes or f"{module}.bias" not in held:
                return f"{module.removeprefix(layer + '.')} has no bias"
        return None

    sites = []
    for branch, name, norm in (
        (spec.mixer, f"{layer}.self_attention", f"{layer}.input_layernorm"),
        (spec.feed_forward, f"{layer}.mlp", f"{layer}.pre_mlp_layernorm"),
    ):
        inner = branch.sublayer.smoothing_sites() or []
        later = {f"{name}.{site.reader}" for site in inner}
        readers = tuple(linear for linear in linears_under(name, weights) if linear not in later)
        # The site has the name of the one module that takes this input: a fused linear layer, or else the sublayer.
        modules = {reader.removeprefix(f"{name}.").partition(".")[0] for reader in readers}
        entry = f"{name}.{modules.pop()}" if len(modules) == 1 else name
        source = None if branch.norm_before is None or spec.residual_after_norm else norm
        sites.append(Site(entry, readers, source, why_no_shift(source, readers)))
        for site in inner:
            reader = f"{name}.{site.reader}"
            source = site.source and f"{name}.{site.source}"
            no_shift = why_no_shift(source, (reader,)) if site.takes_shift else "an activation function comes between"
            sites.append(Site(reader, (reader,), source, no_shift, site.degree, site.sharers, site.head_size))
    return sites
