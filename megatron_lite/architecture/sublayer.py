"""What the spec of every mixer and feed-forward says, and the small specs that they share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import MISSING, dataclass, fields
from typing import Any, ClassVar, NamedTuple, Self

from megatron_lite.architecture.config import TransformerConfig
from megatron_lite.architecture.option import options_of
from megatron_lite.errors import ConfigError
from megatron_lite.layout import Layout

LinearFlops = Callable[[str, int, int], int]
"""(a linear layer's name among LoRA's targets, inputs, outputs) -> its FLOPs for a token, forward and backward."""

# What a kind may say that it cannot be split over, and the flag of each.
AXES = {
    "tp": "--tensor-model-parallel-size",
    "sp": "--sequence-parallel",
    "cp": "--context-parallel-size",
    "pp": "--pipeline-model-parallel-size",
    "dp": "data parallelism",
    "ep": "--expert-model-parallel-size",
}


@dataclass(frozen=True, kw_only=True)
class NormSpec:
    """RMSNorm or LayerNorm. With `zero_centered`, the scale is one plus the weight."""

    rms: bool
    epsilon: float
    zero_centered: bool

    @classmethod
    def of(cls, model: TransformerConfig) -> NormSpec:
        return cls(
            rms=model.normalization == "RMSNorm",
            epsilon=model.layernorm_epsilon,
            zero_centered=model.layernorm_zero_centered_gamma,
        )


class SmoothingSite(NamedTuple):
    """Inside a sublayer: the input of the linear layer `reader`, whose range quantisation would like to even out.

    Attributes:
        source: The linear layer whose output channels it is proportional to, if there is one.
        degree: Multiplying the source's outputs by c > 0 multiplies this input by c^degree.
        takes_shift: Adding to the source's outputs adds the same to this input.
        sharers: How many heads of `head_size` channels repeat each head of the source.
    """

    reader: str
    source: str | None
    degree: int = 1
    takes_shift: bool = False
    sharers: int = 1
    head_size: int = 1


@dataclass(frozen=True, kw_only=True)
class SublayerSpec:
    """What one layer's mixer or feed-forward computes. It says nothing of the layout, the precision or the run.

    A subclass is a frozen, keyword-only dataclass. A field made with `option` is a new setting, and becomes a flag.
    A field with the name of one of the model's settings gets its value:

        @dataclass(frozen=True, kw_only=True)
        class ConvolutionSpec(SublayerSpec):
            conv_width: int = option(4, "Tokens that the convolution sees.", minimum=1)  # --conv-width
            ffn_hidden_size: int
            cannot_split = ("cp",)

    Attributes:
        kind: The name that it is registered under.
        norm: The model's kind of norm.
        cannot_split: The axes that are refused for a model with this kind: any of tp, sp, cp, pp, dp and ep.
        has_experts: Whether it routes tokens to the model's --num-experts. Each TP rank then routes its own tokens.
        follows_cp_comm_type: Whether it attends with the model's heads, in the way that --cp-comm-type names.
    """

    kind: str
    hidden_size: int
    norm: NormSpec

    cannot_split: ClassVar[tuple[str, ...]] = ()
    has_experts: ClassVar[bool] = False
    follows_cp_comm_type: ClassVar[bool] = False

    @classmethod
    def of(cls, model: TransformerConfig, layer: int, kind: str) -> Self:
        """The spec of the global, 0-based `layer`."""
        values: dict[str, Any] = {"kind": kind, "norm": NormSpec.of(model)} | cls.derive(model, layer)
        for entry in fields(cls):
            if entry.name in values:
                continue
            if "option" in entry.metadata or entry.name in _ARCHITECTURE:
                values[entry.name] = model.setting(entry.name)
            elif entry.default is MISSING or hasattr(model, entry.name):
                raise ConfigError(
                    f"{cls.__name__}.{entry.name} is not one of the model's architecture settings. Make it a new one "
                    "with option(...), return it from derive(), or read a setting of the run from the module's config."
                )
        return cls(**values)

    @classmethod
    def derive(cls, model: TransformerConfig, layer: int) -> dict[str, Any]:
        """The fields that are worked out from the settings, or that differ between layers."""
        return {}

    def check(self, layout: Layout) -> None:
        """Raise a `ConfigError` for values that make no sense, or that `layout` cannot split."""

    def cache_elements(self, layout: Layout, tokens: int) -> int:
        """What one rank keeps of a mixer's past, to generate a sequence of so many tokens."""
        return tokens * self.hidden_size

    def matrix_widths(self, layout: Layout) -> dict[str, int]:
        """The sides of one rank's matrices, by what a user would change. FP8 needs multiples of 16."""
        return {}

    @classmethod
    def small_settings(cls, model: TransformerConfig, layout: Layout) -> dict[str, Any]:
        """The kind's widths, cut down to the least that still tests `layout`. `selfcheck` shrinks a large model so."""
        return {}

    # Only built-in kinds are asked the rest.

    pattern_settings: ClassVar[tuple[str, ...]] = ()
    """Those by which `is_selected` tells one layer from another. They must be None once --mixer names the layers."""

    @classmethod
    def is_selected(cls, model: TransformerConfig, layer: int) -> bool:
        """Whether Megatron-LM's flags put this kind in `layer`, where --mixer or --feed-forward names none."""
        return False

    def check_run(self, model: TransformerConfig, layout: Layout) -> None:
        """`check`, for what also depends on the settings of the run."""

    def flops(self, seq_length: int, linear: LinearFlops) -> int:
        """For one token, forward and backward. A test compares this formula with the module."""
        raise NotImplementedError

    def smoothing_sites(self) -> list[SmoothingSite] | None:
        """One for each linear layer that does not read the sublayer's input. With None, `quantize` refuses the kind."""
        return None


_ARCHITECTURE = {name for name, details in options_of(TransformerConfig).items() if details.kind == "architecture"}
