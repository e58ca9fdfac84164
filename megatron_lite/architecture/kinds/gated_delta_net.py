"""The mixer `gated_delta_net`: linear attention, with a state of fixed size in place of past keys and values."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from megatron_lite.architecture.config import TransformerConfig
from megatron_lite.architecture.option import option
from megatron_lite.architecture.registry import MIXER, Kind, register
from megatron_lite.architecture.requirements import TP_FLAG, require, require_divides
from megatron_lite.architecture.sublayer import LinearFlops, SublayerSpec
from megatron_lite.layout import Layout


@dataclass(frozen=True, kw_only=True)
class GatedDeltaNetSpec(SublayerSpec):
    """Sizes are those of the whole model. Each key head serves a run of adjacent value heads."""

    linear_num_key_heads: int = option(16, "A delta net's query and key heads.", minimum=1)
    linear_num_value_heads: int = option(32, "A delta net's value heads: a multiple of its key heads.", minimum=1)
    linear_key_head_dim: int = option(128, "Width of a delta net's query and key heads.", minimum=1)
    linear_value_head_dim: int = option(128, "Width of a delta net's value heads.", minimum=1)
    linear_conv_kernel_dim: int = option(4, "Tokens that a delta net's convolution sees.", minimum=1)

    pattern_settings = ("experimental_attention_variant", "linear_attention_freq")

    @classmethod
    def is_selected(cls, model: TransformerConfig, layer: int) -> bool:
        pattern = model.linear_attention_freq
        # The validator asks for the kinds before it has looked at the pattern, so this must survive a bad one.
        if isinstance(pattern, int):
            return pattern < 1 or (layer + 1) % pattern != 0
        return isinstance(pattern, tuple | list) and (layer >= len(pattern) or bool(pattern[layer]))

    @property
    def convolved_parts(self) -> dict[str, int]:
        """The widths of what passes the convolution."""
        keys = self.linear_num_key_heads * self.linear_key_head_dim
        return {"query": keys, "key": keys, "value": self.value_width}

    @property
    def input_parts(self) -> dict[str, int]:
        """The widths of all that the input projection gives."""
        heads = self.linear_num_value_heads
        return {**self.convolved_parts, "gate": self.value_width, "beta": heads, "decay": heads}

    @property
    def value_width(self) -> int:
        return self.linear_num_value_heads * self.linear_value_head_dim

    def check(self, layout: Layout) -> None:
        key_heads = self.linear_num_key_heads
        require_divides("--linear-num-key-heads", key_heads, "--linear-num-value-heads", self.linear_num_value_heads)
        require_divides(TP_FLAG, layout.tp, "--linear-num-key-heads", key_heads)

    def check_run(self, model: TransformerConfig, layout: Layout) -> None:
        ranks = layout.tp * layout.cp
        require(
            model.linear_cp_mode == "chunkwise" or self.linear_num_key_heads % ranks == 0,
            f"--linear-cp-mode headwise shares out --linear-num-key-heads {self.linear_num_key_heads} among TP x CP = "
            f"{ranks} ranks, which do not divide it. Use --linear-cp-mode chunkwise, or a smaller TP or CP.",
        )

    def cache_elements(self, layout: Layout, tokens: int) -> int:
        state = 2 * self.value_width * self.linear_key_head_dim  # It has 32 bits where the model has 16.
        history = (self.linear_conv_kernel_dim - 1) * sum(self.convolved_parts.values())
        return (state + history) // layout.tp

    def matrix_widths(self, layout: Layout) -> dict[str, int]:
        return {
            "the delta net's input projection": sum(self.input_parts.values()) // layout.tp,
            "the delta net's output": self.value_width // layout.tp,
        }

    @classmethod
    def small_settings(cls, model: TransformerConfig, layout: Layout) -> dict[str, Any]:
        return {"linear_key_head_dim": 8, "linear_value_head_dim": 8}

    def flops(self, seq_length: int, linear: LinearFlops) -> int:
        total = linear("linear_qkv", self.hidden_size, sum(self.input_parts.values()))
        total += linear("linear_proj", self.value_width, self.hidden_size)
        # A token reads the state with its key, writes to it, and reads it with its query. What working in chunks adds
        # to that is the kernel's choice, and is not counted.
        return total + 3 * 6 * self.linear_key_head_dim * self.value_width


register(Kind(role=MIXER, name="gated_delta_net", spec=GatedDeltaNetSpec, built_in=True))
