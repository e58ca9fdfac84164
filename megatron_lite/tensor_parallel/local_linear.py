"""Linear layers that run no collective, for a module that places its own between them."""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor, nn

from megatron_lite.architecture.mup import hidden_std
from megatron_lite.config import TransformerConfig
from megatron_lite.layout import ParamSpec, Part
from megatron_lite.tensor_parallel.matmul import Recompute, parallel_matmul
from megatron_lite.tensor_parallel.module import Scope, ShardedModule, init_rule


class LocalLinear(ShardedModule):
    """`[..., in] -> [..., this rank's outputs]`. `parts` names the outputs with their sizes.

    Attributes:
        sequence_parallel: Each TP rank multiplies other tokens.
        shares_input_gradient: Each TP rank has other outputs, and so only a share of the input's gradient.
    """

    def __init__(
        self,
        input_size: int,
        parts: Mapping[str, int],
        *,
        config: TransformerConfig,
        bias: bool,
        split: bool,
        scope: Scope,
    ) -> None:
        super().__init__(config, scope)
        self.shares_input_gradient = split
        self.sequence_parallel = not split and config.sequence_parallel and scope.context.layout.tp > 1
        self.adapter: nn.Module | None = None  # Calling it gives a `LowRank`.
        init = init_rule(config.init_method, hidden_std(config))
        weights = tuple(Part(scope.qualify(part, "weight"), (size, input_size), init) for part, size in parts.items())
        biases = tuple(Part(scope.qualify(part, "bias"), (size,)) for part, size in parts.items())
        self.weight = self.add_parameter("weight", self._spec(weights))
        self.bias = self.add_parameter("bias", self._spec(biases)) if bias else None

    def _spec(self, parts: tuple[Part, ...]) -> ParamSpec:
        return ParamSpec(parts, 0 if self.shares_input_gradient else None, partial=self.sequence_parallel)

    def forward(self, x: Tensor, *, recompute: Recompute | None = None) -> Tensor:
        low_rank = None if self.adapter is None else self.adapter()
        weight, bias = self.use("weight"), self.use("bias")
        return parallel_matmul(x, weight, bias, recompute=recompute, library=self.library, low_rank=low_rank)

    def merged_weight(self) -> Tensor:
        """This rank's weight, plus its adapter's term if it has one."""
        if self.adapter is None:
            return self.weight
        a, b, scale = self.adapter()
        return self.weight.addmm(b, a, alpha=scale)


class ReplicatedLinear(LocalLinear):
    """Every TP rank has the whole weight, and multiplies the stream as it holds it: under SP, its own tokens."""

    def __init__(
        self, input_size: int, parts: Mapping[str, int], *, config: TransformerConfig, bias: bool, scope: Scope
    ) -> None:
        super().__init__(input_size, parts, config=config, bias=bias, split=False, scope=scope)


class HeadwiseLinear(LocalLinear):
    """The weight is `[out/tp, in]`. Every TP rank gives it the same tokens, and the caller sums their gradient."""

    def __init__(self, input_size: int, output_size: int, *, config: TransformerConfig, scope: Scope) -> None:
        super().__init__(input_size, {"": output_size}, config=config, bias=False, split=True, scope=scope)
