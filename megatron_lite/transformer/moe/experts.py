"""A rank's experts, as grouped GEMMs over stacked weights."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from megatron_lite.architecture.kinds.mlp import MLPSpec, mlp_spec
from megatron_lite.architecture.mup import hidden_std
from megatron_lite.config import TransformerConfig
from megatron_lite.kernels import OWN, Library, RowGroups
from megatron_lite.kernels.grouped_gemm import accumulate_grouped_bias_grad
from megatron_lite.kernels.weight_gradient import sink_of, weight_gradient
from megatron_lite.layout import Init, ParamSpec, Part
from megatron_lite.tensor_parallel import Scope, ShardedModule
from megatron_lite.tensor_parallel.matmul import Recompute
from megatron_lite.tensor_parallel.module import init_rule
from megatron_lite.transformer.mlp import activate
from megatron_lite.transformer.moe.postponed import PostponedGradient
from megatron_lite.transformer.offload import call_again
from megatron_lite.transformer.sublayer import output_init


class _GroupedMatmul(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        groups: RowGroups,
        recompute: Recompute | None,
        library: Library,
        _link: Tensor | None,
        postponed: list[Callable[[], Tensor | None]] | None,
    ) -> Tensor:
        ctx.groups = groups
        ctx.recompute = recompute
        ctx.library = library
        ctx.postponed = postponed
        ctx.sink = sink_of(weight)
        ctx.bias_sink = sink_of(bias)
        ctx.save_for_backward(x if weight.requires_grad and recompute is None else None, weight, bias)
        return library.grouped_linear(x, weight, bias, groups)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias = ctx.saved_tensors
        needs_input, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        groups = ctx.groups
        recompute = ctx.recompute
        library = ctx.library
        grad = grad.contiguous()

        def accumulate(target: Tensor) -> None:
            library.accumulate_grouped_weight_grad(target, grad, x if recompute is None else recompute(), groups)

        def accumulate_bias(target: Tensor) -> None:
            accumulate_grouped_bias_grad(target, grad, groups)

        grad_x = library.grouped_linear_input_grad(grad, weight, groups) if needs_input else None
        grad_weight = None
        if ctx.postponed is not None:
            ctx.postponed.append(partial(weight_gradient, weight, ctx.sink, accumulate))
        elif needs_weight:
            grad_weight = weight_gradient(weight, ctx.sink, accumulate)
        grad_bias = weight_gradient(bias, ctx.bias_sink, accumulate_bias) if needs_bias else None
        return grad_x, grad_weight, grad_bias, None, None, None, None, None


def grouped_matmul(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    groups: RowGroups,
    recompute: Recompute | None,
    library: Library = OWN,
    *,
    postponed: PostponedGradient | None = None,
) -> Tensor:
    """Each group of rows times its own expert's `weight[e].T`. With `recompute`, x is not saved."""
    link, work = postponed or (None, None)
    return _GroupedMatmul.apply(x, weight, bias, groups, recompute, library, link, work)


class GroupedLinear(ShardedModule):
    """One linear layer of every local expert: the weight is `[E/ep, out, in]`, split over ETP.

    It has no collectives. When the input is split (`split_dim=1`), the output is this rank's term of a sum.
    """

    def __init__(
        self, config: TransformerConfig, inputs: int, parts: dict[str, int], split_dim: int, init: Init, scope: Scope
    ) -> None:
        super().__init__(config, scope)
        context = scope.context
        name = scope.qualify
        spec = partial(ParamSpec, experts=config.num_moe_experts)
        weights = tuple(Part(name(part, "weight"), (size, inputs), init) for part, size in parts.items())
        self.weight = self.add_parameter("weight", spec(weights, split_dim))
        biases = tuple(Part(name(part, "bias"), (size,)) for part, size in parts.items())
        bias = spec(biases, 0) if split_dim == 0 else spec(biases, partial=context.layout.etp > 1)
        self.bias = self.add_parameter("bias", bias) if config.add_bias_linear else None
        self._mutes_bias = bias.partial and context.coordinates.etp > 0
        self.adapter: nn.Module | None = None

    def forward(
        self,
        x: Tensor,
        groups: RowGroups,
        recompute: Recompute | None = None,
        *,
        postponed: PostponedGradient | None = None,
    ) -> Tensor:
        bias = self.use("bias")
        if bias is not None and self._mutes_bias:
            # One term of the sum carries the bias. The others keep it in their graphs, so that
            # every rank's gradients are ready, and reduced, at the same point.
            bias = bias * 0
        output = grouped_matmul(x, self.weight, bias, groups, recompute, self.library, postponed=postponed)
        return output if self.adapter is None else output + self.adapter(x, groups, recompute)


class Experts(ShardedModule):
    """`[rows, h] -> [rows, h]`, for rows grouped by local expert."""

    def __init__(self, config: TransformerConfig, scope: Scope, *, spec: MLPSpec | None = None) -> None:
        super().__init__(config, scope)
        self.spec = spec = spec or mlp_spec(config, config.moe_ffn_hidden_size)
        hidden = spec.hidden_size
        width = spec.width
        self.activation = partial(activate, spec=spec)
        self.recompute_activation = config.recomputes("moe_act")
        init = init_rule(config.init_method, hidden_std(config))
        each = scope.child("{expert}")
        self.linear_fc1 = GroupedLinear(config, hidden, spec.input_parts, 0, init, each.child("linear_fc1"))
        self.linear_fc2 = GroupedLinear(config, width, {"": hidden}, 1, output_init(config), each.child("linear_fc2"))

    def forward(self, rows: Tensor, groups: RowGroups, *, postponed: PostponedGradient | None = None) -> Tensor:
        """`postponed` is for the first layer's weight."""
        if postponed is None:
            wide = self.linear_fc1(rows, groups)
        else:
            wide = self.linear_fc1(rows, groups, postponed=postponed)
        again = call_again(self.activation, wide) if self.recompute_activation else None
        return self.linear_fc2(self.activation(wide), groups, again)


_EXPERTS_FORWARD = Experts.forward
_LINEAR_FORWARD = GroupedLinear.forward


def takes_postponed_gradient(experts: Experts) -> bool:
    """Not if a script has replaced or wrapped them or their first layer, or computes that layer's weight."""
    if getattr(experts.forward, "__func__", None) is not _EXPERTS_FORWARD:
        return False
    first = experts.linear_fc1
    return getattr(first.forward, "__func__", None) is _LINEAR_FORWARD and isinstance(first.weight, nn.Parameter)
