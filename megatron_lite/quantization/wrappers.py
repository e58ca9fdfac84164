"""Modules that shift and scale a linear's input where no neighbouring weight can absorb that."""

from __future__ import annotations

from typing import Any, cast

import torch
from torch import Tensor, nn

from megatron_lite.comm import autograd
from megatron_lite.layout import ParamSpec, Part
from megatron_lite.tensor_parallel import ColumnParallelLinear, RowParallelLinear, ShardedModule

Linear = nn.Linear | ColumnParallelLinear | RowParallelLinear


class ShiftSmoothLinear(nn.Module):
    """`layer((x + shift_bias) * smooth_weight)`, which at first is `layer(x)`. It returns what the layer returns.

    The two buffers are as wide as x: for a row-parallel layer whose input is already split, this rank's channels.
    """

    shift_bias: Tensor
    smooth_weight: Tensor

    def __init__(self, layer: Linear) -> None:
        super().__init__()
        if not isinstance(layer, Linear) or layer.weight is None or getattr(layer, "adapter", None) is not None:
            raise ValueError(
                "ShiftSmoothLinear wraps an nn.Linear, a ColumnParallelLinear or a RowParallelLinear that has its own "
                f"weight and no unmerged adapter, which this {type(layer).__name__} is not."
            )
        self.layer: Any = layer
        self._group = layer.tp_group if isinstance(layer, RowParallelLinear) else None
        scatters = isinstance(layer, RowParallelLinear) and not layer.input_is_parallel
        width: Any = self.layer.input_size if scatters else layer.weight.shape[1]
        self.register_buffer("shift_bias", layer.weight.new_zeros(width))
        self.register_buffer("smooth_weight", layer.weight.new_ones(width))

    @property
    def weight(self) -> Tensor:
        return self.layer.weight

    @property
    def bias(self) -> Tensor | None:
        return self.layer.bias

    def forward(self, x: Tensor, *args: Any, recompute: Any = None, **kwargs: Any) -> Any:
        """`recompute` would give the layer its input without the shift and the scale, so it is dropped."""
        return self.layer((x + self.shift_bias) * self.smooth_weight, *args, **kwargs)

    @torch.no_grad()
    def convert_weight(self, shift_bias: Tensor | None = None, smooth_weight: Tensor | None = None) -> None:
        """Make the layer see `(x - shift_bias) / smooth_weight`, with its output unchanged.

        An argument that is None keeps its last value. For a row-parallel layer each is the whole vector or this
        rank's part, and all ranks of its group call this together.
        """
        shift = self._fitted("shift_bias", shift_bias)
        scale = self._fitted("smooth_weight", smooth_weight)
        if scale is not None and not scale.all():
            raise ValueError("smooth_weight holds a zero, and the input is divided by it. Use 1 for an idle channel.")
        if shift is not None:
            change = self._own((shift.double() + self.shift_bias) * self.smooth_weight)
            term = self.weight.double() @ change
            if self._group is not None:
                self._group.all_reduce(term)
            self._ensure_bias().add_(term)
            self.shift_bias.copy_(-shift)
        if scale is not None:
            before = self.smooth_weight.to(torch.float64, copy=True)
            self.smooth_weight.copy_(scale.double().reciprocal())
            self.weight.copy_(self.weight.double() * self._own(before / self.smooth_weight))

    def _own(self, vector: Tensor) -> Tensor:
        """The part that belongs to this rank's columns of the weight."""
        if self._group is None or len(vector) == self.weight.shape[1]:
            return vector
        return vector.chunk(self._group.size())[self._group.rank()]

    def _fitted(self, name: str, vector: Tensor | None) -> Tensor | None:
        if vector is None:
            return None
        vector = torch.as_tensor(vector).detach().to(self.shift_bias).flatten()
        local = self.weight.shape[1]
        ranks = self._group.size() if self._group else 1
        if len(vector) not in (local, local * ranks) or not vector.isfinite().all():
            raise ValueError(f"{name} needs {local * ranks} finite values, one for each input channel.")
        if self._group is not None and len(vector) < len(self.shift_bias):
            return autograd.gather_from(vector, self._group)
        return vector if len(vector) == len(self.shift_bias) else self._own(vector)

    def _ensure_bias(self) -> Tensor:
        layer = self.layer
        if layer.bias is None:
            layer.bias = nn.Parameter(self.weight.new_zeros(len(self.weight)), self.weight.requires_grad)
            if isinstance(layer, ShardedModule):
                weights = layer.specs["weight"].parts
                parts = tuple(Part(part.name.removesuffix("weight") + "bias", part.shape[:1]) for part in weights)
                by_rows = isinstance(layer, RowParallelLinear)
                layer.specs["bias"] = ParamSpec(
                    parts, None if by_rows else 0, partial=by_rows and self.layer.sequence_parallel
                )
        return layer.bias


class BiasedNorm(nn.Module):
    """`norm(x) + bias`, with a bias that starts at zero, so that a norm without one can absorb a shift."""

    def __init__(self, norm: nn.Module) -> None:
        super().__init__()
        if not isinstance(weight := getattr(norm, "weight", None), Tensor):
            raise ValueError(
                f"BiasedNorm takes its width from the norm's weight, and this {type(norm).__name__} has none."
            )
        self.norm: Any = norm
        self.bias = nn.Parameter(torch.zeros_like(weight), weight.requires_grad)
        # Under sequence parallelism each rank sees some of the tokens, so the bias' gradient is a sum.
        partial = isinstance(norm, ShardedModule) and norm.specs["weight"].partial
        self._group = cast(ShardedModule, norm).scope.context.group("tp") if partial else None

    @property
    def weight(self) -> Tensor:
        return self.norm.weight

    def _bias(self) -> Tensor:
        return self.bias if self._group is None else autograd.copy_to(self.bias, self._group)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(x) + self._bias()

    def with_residual(self, x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        normed, total = self.norm.with_residual(x, residual)
        return normed + self._bias(), total
