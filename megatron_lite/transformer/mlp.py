"""The dense feed-forward."""

from __future__ import annotations

from typing import Any, Self

from torch import Tensor

from megatron_lite import kernels
from megatron_lite.architecture.kinds.mlp import MLPSpec, mlp_spec
from megatron_lite.architecture.registry import FEED_FORWARD
from megatron_lite.config import TransformerConfig
from megatron_lite.tensor_parallel import ColumnParallelLinear, Scope
from megatron_lite.tensor_parallel.matmul import Recompute
from megatron_lite.transformer.compiling import compiles, maybe_compile
from megatron_lite.transformer.offload import call_again
from megatron_lite.transformer.sublayer import Slot, Sublayer, output_projection, register_feed_forward
from megatron_lite.transformer.sublayer import output_init as output_init


def input_parts(config: TransformerConfig, width: int) -> dict[str, int]:
    return mlp_spec(config, width).input_parts


def activate(wide: Tensor, spec: MLPSpec) -> Tensor:
    """From the first linear layer's output to the second's input."""
    return kernels.activation(wide, spec.activation, spec.gated, clamp=spec.clamp, offset=spec.offset)


@register_feed_forward("mlp")
class MLP(Sublayer):
    """`[s, b, h] -> column-parallel [gate|up] -> activation -> row-parallel -> ([s, b, h], bias)`.

    Without `spec`, it is the config's MLP at this `width`.
    """

    role = FEED_FORWARD
    spec_class = MLPSpec
    recompute_name = "mlp"

    def __init__(self, config: TransformerConfig, width: int, scope: Scope, *, spec: MLPSpec | None = None) -> None:
        super().__init__(config, scope)
        self.spec = spec = spec or mlp_spec(config, width)
        self.kind = spec.activation
        self.gated = spec.gated
        self.compiles = compiles(config, scope.context)
        self.recompute_activation = config.recomputes("mlp_act")
        self.is_one_graph = not self.recompute_activation
        self.linear_fc1 = ColumnParallelLinear(
            spec.hidden_size,
            sum(spec.input_parts.values()),
            config=config,
            bias=spec.bias,
            parts=spec.input_parts,
            scope=scope.child("linear_fc1"),
        )
        self.linear_fc2 = output_projection(config, spec.width, scope.child("linear_fc2"), bias=spec.bias)

    @classmethod
    def build(cls, spec: MLPSpec, slot: Slot) -> Self:
        return cls(slot.config, spec.width, slot.scope, spec=spec)

    def run(self, x: Tensor, inputs: Any, recompute: Recompute | None) -> tuple[Tensor, Tensor | None]:
        return self(x, recompute)

    def activation(self, wide: Tensor) -> Tensor:
        return maybe_compile(self.compiles, activate, wide, self.spec)

    def forward(self, x: Tensor, recompute: Recompute | None = None) -> tuple[Tensor, Tensor | None]:
        wide, _ = self.linear_fc1(x, recompute=recompute)
        again = call_again(self.activation, wide) if self.recompute_activation else None
        return self.linear_fc2(self.activation(wide), recompute=again)
