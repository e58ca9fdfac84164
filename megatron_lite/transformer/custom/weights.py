"""The weights of a user's layer, and the rule that gives each the right gradient wherever it is used.

The rule: inside the user's code, the gradient of anything that all TP ranks hold alike is the *sum* of the ranks' own.
So the input's gradient is summed once on the way out, every replicated weight's is summed with the data-parallel ones,
and a column layer needs no collective. It does not matter whether a norm, a plain parameter or the input itself meets
split channels or whole ones, so the user has nothing to declare.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from megatron_lite.architecture.mup import hidden_std
from megatron_lite.architecture.registry import MIXER
from megatron_lite.comm import Group, autograd
from megatron_lite.config import TransformerConfig
from megatron_lite.errors import ConfigError
from megatron_lite.kernels.weight_gradient import sink_of
from megatron_lite.layout import Init, ParamSpec, Part
from megatron_lite.tensor_parallel import ColumnParallelLinear, RowParallelLinear, ShardedModule
from megatron_lite.tensor_parallel.matmul import parallel_matmul
from megatron_lite.tensor_parallel.module import InitMethod, init_rule
from megatron_lite.transformer.norm import Norm, SplitNorm
from megatron_lite.transformer.sublayer import Slot, Sublayer, output_init


class Column(ColumnParallelLinear):
    """`[..., inputs] -> [..., outputs/tp]`."""

    shares_input_gradient = True

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        assert self.weight is not None
        low_rank = None if self.adapter is None else self.adapter()
        x = x.to(self.weight.dtype).contiguous()  # An fp32 buffer or constant widens what it touches.
        return parallel_matmul(x, self.weight, self.bias, library=self.library, low_rank=low_rank)


class Row(RowParallelLinear):
    """`[..., inputs/tp] -> all-reduce -> [..., outputs]`. Backward all-reduces the result's gradient."""

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        total, _ = super().forward(x.to(self.weight.dtype).contiguous())
        result = autograd.copy_to(total, self.tp_group)
        if result is not total:
            result.summed_already = total, result._version  # type: ignore[attr-defined]
        return result


class CustomSublayer(Sublayer):
    """Make the weights in `setup`, with the `add_` methods or as ordinary torch modules and parameters.

    Attributes:
        spec: The layer's settings.
        layer_number: Global, from 1.
        tp_size, tp_rank: How many ranks share out the outputs of `add_column`, and which of them this is.
    """

    spec: Any

    def setup(self) -> None:
        """Make the weights."""

    def add_column(
        self, name: str, inputs: int, outputs: int, *, bias: bool = False, init: InitMethod = None
    ) -> Column:
        """A linear layer whose outputs are split over the TP ranks, each of which gets one run of `outputs / tp_size`.

        Args:
            name: Its attribute, and its name in a checkpoint.
            init: `Init(mean=..., std=...)`, or a function that fills the whole weight. Default: as the model's others.
        """
        config = self._whole_sequence_config()
        scope = self.scope.child(name)
        return self._add(name, Column(inputs, outputs, config=config, init_method=init, bias=bias, scope=scope))

    def add_row(self, name: str, inputs: int, outputs: int, *, bias: bool = False, init: InitMethod = None) -> Row:
        """A linear layer that takes split channels, and gives every rank the whole result. See `add_column`."""
        config = self._whole_sequence_config()
        scope = self.scope.child(name)
        init = init or output_init(config)
        row = Row(inputs, outputs, config=config, init_method=init, bias=bias, input_is_parallel=True, scope=scope)
        return self._add(name, row)

    def add_norm(self, name: str, width: int, *, split: bool = False) -> Norm:
        """The model's kind of norm, over the last dimension.

        Args:
            width: That dimension's length in the whole model.
            split: The TP ranks each hold a run of it, as they do of a column layer's outputs.
        """
        scope = self.scope.child(name)
        if split:
            return self._add(name, SplitNorm(self.config, width, scope, spec=self.spec.norm))
        return self._add(name, Norm(self.config, width, partial=self.tp_size > 1, scope=scope, spec=self.spec.norm))

    def add_weight(
        self, name: str, shape: Sequence[int], *, split: int | None = None, init: InitMethod = None
    ) -> nn.Parameter:
        """Any other parameter, such as one value for each head.

        Args:
            shape: In the whole model.
            split: The dimension of which each TP rank holds a run. Default: every rank holds it all.
            init: As in `add_column`.
        """
        if not shape or (split is not None and not -len(shape) <= split < len(shape)):
            raise ConfigError(f"{self.scope.qualify(name)} needs a shape such as (1,), and `split` must be inside it.")
        std = hidden_std(self.config) if len(shape) == 2 else self.config.init_method_std
        rule: Init = init_rule(init or self.config.init_method, std)
        part = Part(self.scope.qualify(name), tuple(shape), rule)
        if split is None:
            spec = ParamSpec((part,), partial=self.tp_size > 1)
        else:
            spec = ParamSpec((part,), split_dim=split % len(shape))
        return self._add(name, self.add_parameter(name, spec))

    def _add(self, name: str, member: Any) -> Any:
        if not name.isidentifier() or hasattr(self, name):
            raise ConfigError(
                f"{type(self).__name__} cannot call a weight {name!r}: it is taken, or not a Python name."
            )
        setattr(self, name, member)
        return member

    def _whole_sequence_config(self) -> TransformerConfig:
        config = copy.copy(self.config)
        config.sequence_parallel = False
        return config

    @property
    def tp_size(self) -> int:
        return self.scope.context.layout.tp

    @property
    def tp_rank(self) -> int:
        return self.scope.context.coordinates.tp

    @property
    def sums_plain_gradients(self) -> bool:
        return self.tp_size > 1

    def lora_targets(self) -> Iterator[tuple[str, nn.Module]]:
        """Column layers count as the sublayer's first linear, and row layers as its last."""
        first, last = ("linear_qkv", "linear_proj") if self.role == MIXER else ("linear_fc1", "linear_fc2")
        for module in self.modules():
            if isinstance(module, ColumnParallelLinear):
                yield first, module
            elif isinstance(module, RowParallelLinear):
                yield last, module

    def _finish_building(self, slot: Slot) -> Self:
        """Run `setup`, and give ordinary modules the model's dtype and device."""
        self.layer_number = slot.layer_number
        device = self.scope.context.device
        with torch.device("meta") if device.type == "meta" else nullcontext():
            self.setup()
        dtype = getattr(torch, self.config.dtype_name)
        for parameter in self.parameters():
            if parameter.is_floating_point():
                parameter.data = parameter.data.to(dtype)
        if torch.get_default_device().type != "meta" and not self.config.use_cpu_initialization:
            self.to(device)
        return self

    def _enter(self, x: Tensor) -> Tensor:
        """The stream, to all of this rank's tokens under the rule above."""
        group = self.scope.context.group("tp")
        if group.size() > 1 and torch.is_grad_enabled():
            self._sum_gradients_outside_the_engine(group)
        return autograd.gather_shared(x, group) if self.sequence_parallel else autograd.copy_to(x, group)

    def _leave(self, output: Tensor) -> Tensor:
        """The inverse of `_enter`, for a result that all TP ranks hold."""
        group = self.scope.context.group("tp")
        if group.size() == 1:
            return output
        total, version = getattr(output, "summed_already", (None, None))
        if total is not None and version == output._version:  # Straight from a row layer: this saves an all-reduce.
            output = total
        else:
            output = autograd.count_once(output, group)
        return autograd.scatter_to(output, group) if self.sequence_parallel else output

    def _sum_gradients_outside_the_engine(self, group: Group) -> None:
        """Built-in modules read their parameters through `use`, which does this. A user's code reads them directly."""
        for module in self.modules():
            if isinstance(module, ShardedModule) and module is not self:
                continue
            for name, parameter in module.named_parameters(recurse=False):
                is_split = module is self and name in self.specs and not self.specs[name].partial
                if parameter.requires_grad and not (is_split or sink_of(parameter) or hasattr(parameter, "is_summed")):
                    parameter.register_hook(partial(_summed, group))
                    parameter.is_summed = True  # type: ignore[attr-defined]

    def use(self, name: str) -> Any:
        return getattr(self, name)


def _summed(group: Group, gradient: Tensor) -> Tensor:
    total = gradient.clone(memory_format=torch.contiguous_format)
    group.all_reduce(total)
    return total
