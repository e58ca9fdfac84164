"""The angles of rotary position embeddings."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from functools import lru_cache

import torch
from torch import Tensor

from megatron_lite.architecture.rotary import RotarySpec, rotary_spec
from megatron_lite.config import TransformerConfig
from megatron_lite.kernels import Rotary


@dataclass(frozen=True)
class RotaryTable:
    """Pair j of a head turns by `position x frequencies[j]`, and is scaled by `gain`. See `RotarySpec`."""

    frequencies: tuple[float, ...]
    gain: float
    interleaved: bool
    _: KW_ONLY
    long_frequencies: tuple[float, ...] = ()
    short_length: int | None = None

    @classmethod
    def of(cls, config: TransformerConfig) -> RotaryTable:
        """The model's RoPE, in a layer with no settings of its own."""
        return cls.of_spec(rotary_spec(config, config.rotary_channels))

    @classmethod
    def of_spec(cls, spec: RotarySpec) -> RotaryTable:
        return cls(
            spec.frequencies,
            spec.gain,
            spec.interleaved,
            long_frequencies=spec.long_frequencies,
            short_length=spec.short_length,
        )

    def at(self, positions: Tensor, dtype: torch.dtype, *, text_length: int = 0) -> Rotary:
        """LongRoPE goes by `Frame.text_length`. The greatest of `positions` would depend on the layout."""
        frequencies = self.frequencies
        if self.short_length is not None and text_length > self.short_length:
            frequencies = self.long_frequencies
        precise = torch.promote_types(dtype, torch.float32)
        angles = positions.unsqueeze(-1).to(precise) * _on_device(frequencies, precise, positions.device)
        return Rotary(angles.cos().mul_(self.gain), angles.sin_().mul_(self.gain), self.interleaved)


@lru_cache(maxsize=16)
def _on_device(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Copied once: a copy from the host in each micro-batch would wait for the GPU."""
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=dtype, device=device)
