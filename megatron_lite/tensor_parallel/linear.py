"""Linear layers split by output (column) or by input (row)."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from megatron_lite import kernels
from megatron_lite.architecture.mup import hidden_std
from megatron_lite.comm import autograd
from megatron_lite.config import TransformerConfig
from megatron_lite.errors import ConfigError
from megatron_lite.layout import ParamSpec, Part
from megatron_lite.tensor_parallel.matmul import Recompute, parallel_matmul, summed_matmul
from megatron_lite.tensor_parallel.module import InitMethod, Scope, ShardedModule, init_rule


class _ParallelLinear(ShardedModule):
    shares_input_gradient = False
    """It leaves each TP rank with a share of the input's gradient, for its caller to sum."""

    def __init__(
        self,
        input_size: int,
        output_size: int,
        config: TransformerConfig,
        skip_bias_add: bool,
        is_expert: bool,
        tp_group: object,
        scope: Scope | None,
    ) -> None:
        super().__init__(config, scope or Scope.default(config, tp_group))
        if is_expert:
            raise ConfigError("is_expert=True is not supported: experts are grouped, in MoELayer. Use that.")
        self.input_size, self.output_size, self.skip_bias_add = input_size, output_size, skip_bias_add
        self.tp_group = self.scope.context.group("tp")
        self.sequence_parallel = config.sequence_parallel and self.tp_group.size() > 1
        self.overlap = self.sequence_parallel and config.tp_comm_overlap
        self.adapter: nn.Module | None = None  # Calling it gives a `LowRank`.

    def extra_repr(self) -> str:
        return f"in={self.input_size}, out={self.output_size}, tp={self.tp_group.size()}"


class ColumnParallelLinear(_ParallelLinear):
    """The weight is `[out/tp, in]`. Returns `(output, bias)`; bias is None unless `skip_bias_add`.

    Forward: `[s, b, in] -> [s, b, out/tp]`, and backward all-reduces the input's gradient.
    Under SP: `[s/tp, b, in] -> all-gather -> [s, b, out/tp]`, and backward reduce-scatters it.

    `parts` names the outputs of a fused layer with their sizes, such as gate and up. Each is split
    over the ranks on its own. `stride=n` is n equal parts without names.
    """

    def __init__(
        self,
        input_size: int,
        output_size: int,
        *,
        config: TransformerConfig,
        init_method: InitMethod = None,
        bias: bool = True,
        gather_output: bool = False,
        stride: int = 1,
        skip_bias_add: bool = False,
        skip_weight_param_allocation: bool = False,
        is_expert: bool = False,
        tp_group: object = None,
        parts: Mapping[str, int] | None = None,
        scope: Scope | None = None,
    ) -> None:
        super().__init__(input_size, output_size, config, skip_bias_add, is_expert, tp_group, scope)
        self.parts = dict(parts or {str(n) * (stride > 1): output_size // stride for n in range(stride)})
        if sum(self.parts.values()) != output_size:
            raise ConfigError(f"The parts {self.parts} do not make up an output_size of {output_size}.")
        self.gather_output = gather_output
        init, name = init_rule(init_method or config.init_method, hidden_std(config)), self.scope.qualify
        weights = tuple(Part(name(part, "weight"), (size, input_size), init) for part, size in self.parts.items())
        biases = tuple(Part(name(part, "bias"), (size,)) for part, size in self.parts.items())
        self.weight = None if skip_weight_param_allocation else self.add_parameter("weight", ParamSpec(weights, 0))
        self.bias = self.add_parameter("bias", ParamSpec(biases, 0)) if bias else None
        self.output_size_per_partition = output_size // self.tp_group.size()

    def forward(
        self,
        input_: Tensor,
        weight: Tensor | None = None,
        runtime_gather_output: bool | None = None,
        *,
        recompute: Recompute | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        weight = self.weight if weight is None else weight
        expected = (self.output_size_per_partition, self.input_size)
        if weight is None or weight.shape != expected:
            raise ValueError(f"This layer needs a weight of shape {list(expected)}; pass it as `weight`.")
        bias = None if self.skip_bias_add else self.bias
        output = parallel_matmul(
            input_,
            weight,
            bias,
            self.tp_group,
            self.sequence_parallel,
            recompute,
            self.overlap,
            self.library,
            low_rank=None if self.adapter is None else self.adapter(),
        )
        if self.gather_output if runtime_gather_output is None else runtime_gather_output:
            output = self._gather(output)
        return output, self.bias if self.skip_bias_add else None

    def _gather(self, output: Tensor) -> Tensor:
        ranks = self.tp_group.size()
        whole = autograd.gather_from(output, self.tp_group, dim=-1)
        if len(self.parts) == 1 or ranks == 1:
            return whole
        by_part = whole.unflatten(-1, (ranks, -1)).split([size // ranks for size in self.parts.values()], -1)
        return torch.cat([part.flatten(-2) for part in by_part], -1)


class RowParallelLinear(_ParallelLinear):
    """The weight is `[out, in/tp]`, and the bias is added after the sum. Returns `(output, bias)`.

    Forward: `[s, b, in/tp] -> all-reduce -> [s, b, out]`, with no collective in backward.
    Under SP: `[s, b, in/tp] -> reduce-scatter -> [s/tp, b, out]`, and backward all-gathers.
    """

    def __init__(
        self,
        input_size: int,
        output_size: int,
        *,
        config: TransformerConfig,
        init_method: InitMethod = None,
        bias: bool = True,
        input_is_parallel: bool = False,
        skip_bias_add: bool = False,
        stride: int = 1,
        is_expert: bool = False,
        tp_group: object = None,
        scope: Scope | None = None,
    ) -> None:
        super().__init__(input_size, output_size, config, skip_bias_add, is_expert, tp_group, scope)
        if stride != 1:
            raise ConfigError(f"A row-parallel layer splits its input in one run, but stride is {stride}. Use 1.")
        self.input_is_parallel = input_is_parallel
        self.input_size_per_partition = input_size // self.tp_group.size()
        init, name = init_rule(init_method or config.init_method, hidden_std(config)), self.scope.qualify
        weight = ParamSpec((Part(name("weight"), (output_size, input_size), init),), split_dim=1)
        self.weight = self.add_parameter("weight", weight)
        spec = ParamSpec((Part(name("bias"), (output_size,)),), partial=self.sequence_parallel)
        self.bias = self.add_parameter("bias", spec) if bias else None

    def forward(self, input_: Tensor, *, recompute: Recompute | None = None) -> tuple[Tensor, Tensor | None]:
        if not self.input_is_parallel:
            input_, recompute = autograd.scatter_to(input_, self.tp_group, dim=-1), None
        if self.adapter is not None:
            share = parallel_matmul(
                input_, self.weight, recompute=recompute, library=self.library, low_rank=self.adapter()
            )
            reduce = autograd.reduce_scatter if self.sequence_parallel else autograd.reduce_from
            output = reduce(share, self.tp_group)
        elif self.tp_group.size() == 1:
            output = parallel_matmul(input_, self.weight, recompute=recompute, library=self.library)
        else:
            output = summed_matmul(
                input_,
                self.weight,
                self.tp_group,
                sequence_parallel=self.sequence_parallel,
                recompute=recompute,
                overlap=self.overlap,
                library=self.library,
            )
        bias = self.use("bias")
        if bias is None or self.skip_bias_add:
            return output, bias
        return kernels.bias_dropout_add(output, bias, None, None), None
