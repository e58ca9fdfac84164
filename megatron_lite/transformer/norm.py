"""LayerNorm and RMSNorm."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from megatron_lite.architecture.sublayer import NormSpec
from megatron_lite.comm import autograd
from megatron_lite.config import TransformerConfig
from megatron_lite.layout import Init, ParamSpec, Part
from megatron_lite.tensor_parallel import Scope, ShardedModule


class Norm(ShardedModule):
    """Replicated over TP. `partial` says that each rank sees only some of the tokens or heads.

    Without `spec`, it is the config's kind of norm.
    """

    _split_dim: int | None = None

    def __init__(
        self, config: TransformerConfig, width: int, partial: bool, scope: Scope, *, spec: NormSpec | None = None
    ) -> None:
        super().__init__(config, scope)
        self.spec = spec = spec or NormSpec.of(config)
        self.options: dict[str, Any] = {"eps": spec.epsilon, "rms": spec.rms, "zero_centered": spec.zero_centered}
        weight = Part(scope.qualify("weight"), (width,), Init(mean=0.0 if spec.zero_centered else 1.0))
        self.weight = self.add_parameter("weight", ParamSpec((weight,), self._split_dim, partial=partial))
        self.bias = None
        if not spec.rms:
            bias = Part(scope.qualify("bias"), (width,))
            self.bias = self.add_parameter("bias", ParamSpec((bias,), self._split_dim, partial=partial))

    def forward(self, x: Tensor) -> Tensor:
        return self.library.norm(x, self.use("weight"), self.use("bias"), **self.options)

    def with_residual(self, x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The norm of `x + residual`, and that sum. Go on with the sum, so that backward is one kernel too."""
        return self.library.add_norm(x, residual, self.use("weight"), self.use("bias"), **self.options)


class SplitNorm(Norm):
    """A norm over channels that TP splits: `[s, b, width/tp]`. Forward and backward all-reduce each statistic."""

    _split_dim = 0

    def __init__(self, config: TransformerConfig, width: int, scope: Scope, *, spec: NormSpec) -> None:
        super().__init__(config, width, partial=False, scope=scope, spec=spec)
        self.width = width
        self.tp_group = scope.context.group("tp")

    def forward(self, x: Tensor) -> Tensor:
        if self.tp_group.size() == 1:
            return super().forward(x)
        precise = torch.promote_types(x.dtype, torch.float32)
        if not self.spec.rms:
            x = x - self._mean_over_ranks(x.sum(-1, keepdim=True, dtype=precise))
        squares = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=precise).square()
        scale = self.weight.to(precise) + 1 if self.spec.zero_centered else self.weight
        normed = x * (self._mean_over_ranks(squares) + self.spec.epsilon).rsqrt() * scale
        if self.bias is not None:
            normed = normed + self.bias
        return normed.to(self.weight.dtype)

    def _mean_over_ranks(self, local_sum: Tensor) -> Tensor:
        # Each rank uses the total for its own channels, so the total's gradient is a sum over the ranks too.
        return autograd.copy_to(autograd.reduce_from(local_sum, self.tp_group), self.tp_group) / self.width
