"""The feed-forward `mlp`: two linear layers around an activation."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from megatron_lite.architecture.config import TransformerConfig
from megatron_lite.architecture.registry import FEED_FORWARD, Kind, register
from megatron_lite.architecture.requirements import TP_FLAG, require_divides
from megatron_lite.architecture.sublayer import LinearFlops, NormSpec, SmoothingSite, SublayerSpec
from megatron_lite.layout import Layout

# The activations f with f(c x) = c^degree f(x), for c > 0.
_DEGREES = {"relu": 1, "squared_relu": 2}


@dataclass(frozen=True, kw_only=True)
class MLPSpec(SublayerSpec):
    """With `gated`, the first layer gives a gate and an up, and the second takes `act(gate) x (up + offset)`.

    Attributes:
        clamp: First limits the gate from above, and the up on both sides.
    """

    width: int
    activation: str
    gated: bool
    clamp: float | None
    offset: float
    bias: bool

    @classmethod
    def derive(cls, model: TransformerConfig, layer: int) -> dict[str, Any]:
        return {
            "width": model.ffn_hidden_size,
            "activation": model.activation,
            "gated": bool(model.gated_linear_unit),
            "clamp": model.activation_func_clamp_value,
            "offset": model.glu_linear_offset,
            "bias": bool(model.add_bias_linear),
        }

    @property
    def input_parts(self) -> dict[str, int]:
        """The outputs of the first linear layer, by their names in a checkpoint."""
        return {"gate": self.width, "up": self.width} if self.gated else {"": self.width}

    def check(self, layout: Layout) -> None:
        require_divides(TP_FLAG, layout.tp, "--ffn-hidden-size", self.width)

    def matrix_widths(self, layout: Layout) -> dict[str, int]:
        return {"--ffn-hidden-size": self.width // layout.tp}

    def flops(self, seq_length: int, linear: LinearFlops) -> int:
        first = linear("linear_fc1", self.hidden_size, sum(self.input_parts.values()))
        return first + linear("linear_fc2", self.width, self.hidden_size)

    def smoothing_sites(self) -> list[SmoothingSite] | None:
        if self.clamp is not None or self.offset:  # The output is then not proportional to the up.
            return [SmoothingSite("linear_fc2", None)]
        if self.gated:
            return [SmoothingSite("linear_fc2", "linear_fc1.up")]
        if self.activation in _DEGREES:
            return [SmoothingSite("linear_fc2", "linear_fc1", degree=_DEGREES[self.activation])]
        return [SmoothingSite("linear_fc2", None)]


def mlp_spec(model: TransformerConfig, width: int) -> MLPSpec:
    """The model's MLP at another width, as an expert is."""
    values: dict[str, Any] = MLPSpec.derive(model, 0) | {"width": width}
    return MLPSpec(kind="mlp", hidden_size=model.hidden_size, norm=NormSpec.of(model), **values)


register(Kind(role=FEED_FORWARD, name="mlp", spec=MLPSpec, built_in=True))
