"""The number formats of a quantised model, and how its files hold them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor


@dataclass(frozen=True)
class Grid:
    """A value is a code times a scale. One scale serves a `strategy`: a channel, a group, a token or a tensor."""

    bits: int
    strategy: str
    floating: bool = False
    group_size: int | None = None

    @property
    def reach(self) -> float:
        """The largest magnitude over its scale. For integers, compressed-tensors takes half the range."""
        return 448.0 if self.floating else 2 ** (self.bits - 1) - 0.5

    def codes(self, scaled: Tensor) -> Tensor:
        """The nearest codes, in the dtype that came in."""
        if self.floating:
            return scaled.clamp(-self.reach, self.reach).to(torch.float8_e4m3fn).to(scaled.dtype)
        return scaled.round().clamp_(-self.reach - 0.5, self.reach - 0.5)

    def as_json(self) -> dict[str, Any]:
        kind = {"num_bits": self.bits, "type": "float" if self.floating else "int", "symmetric": True}
        return kind | {"strategy": self.strategy, "group_size": self.group_size, "dynamic": self.strategy == "token"}


@dataclass(frozen=True)
class Scheme:
    weights: Grid
    activations: Grid | None = None

    @property
    def format(self) -> str:
        if self.weights.floating:
            return "float-quantized"
        return "int-quantized" if self.activations else "pack-quantized"

    def for_experts(self) -> Scheme:
        """As `transformers` runs them: it rounds no expert's input, and loads int8 experts only if they are packed."""
        return Scheme(self.weights)

    def as_json(self, targets: list[str]) -> dict[str, Any]:
        activations = self.activations and self.activations.as_json()
        return {
            "targets": targets,
            "format": self.format,
            "weights": self.weights.as_json(),
            "input_activations": activations,
        }


SCHEMES = {
    "w8a8": Scheme(Grid(8, "channel"), Grid(8, "token")),
    "w8a8-static": Scheme(Grid(8, "channel"), Grid(8, "tensor")),
    "w4a16": Scheme(Grid(4, "group")),
    "fp8": Scheme(Grid(8, "channel", floating=True), Grid(8, "token", floating=True)),
}


class Quantized(NamedTuple):
    """A linear's `[out, in]` codes, their `[out, groups]` scales, and a static activation scale if it has one."""

    codes: Tensor
    scales: Tensor
    input_scale: Tensor | None = None

    def values(self) -> Tensor:
        return (self.codes.unflatten(1, (self.scales.shape[1], -1)) * self.scales.unsqueeze(2)).flatten(1)


def pack(codes: Tensor, bits: int) -> Tensor:
    """Unsigned codes, to int32 words along the last dimension, with the first in the lowest bits."""
    codes = codes.to(torch.uint8).contiguous()
    if bits == 4:
        codes = codes[..., 0::2] | codes[..., 1::2] << 4
    return codes.contiguous().view(torch.int32)


def unpack_nibbles(words: Tensor) -> Tensor:
    octets = words.contiguous().view(torch.uint8)
    return torch.stack([octets & 15, octets >> 4], dim=-1).flatten(-2)
