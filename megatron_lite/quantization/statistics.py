"""What each linear's input looks like on the calibration text, whichever ranks hold its channels and tokens."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from megatron_lite.comm import Group, autograd
from megatron_lite.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron_lite.transformer import MoELayer, ParallelTransformerLayer
from megatron_lite.transformer.moe.experts import GroupedLinear

_SAMPLE_TOKENS = 2048


class Statistics:
    """Sums over tokens, each with an importance; the extremes; and the first tokens themselves.

    Attributes:
        gram: This rank's rows of X^T X, from which the error of any change to a weight follows; or None.
    """

    def __init__(self, like: Tensor, group: Group, with_gram: bool) -> None:
        width = like.shape[-1]
        self._group = group
        self._own = slice(*(width * rank // group.size() for rank in (group.rank(), group.rank() + 1)))
        self.mass = 0.0
        self.sums = like.new_zeros(width)
        self.squares = like.new_zeros(width)
        self.low = like.new_full((width,), torch.inf)
        self.high = like.new_full((width,), -torch.inf)
        self.gram = like.new_zeros(len(self.sums[self._own]), width) if with_gram else None
        self.sample = like.new_empty(0, width)
        self.sample_importance = like.new_empty(0)

    def add(self, rows: Tensor, importance: Tensor) -> None:
        if not len(rows):
            return
        weighted = rows * importance.unsqueeze(1)
        self.mass += float(importance.sum())
        self.sums += weighted.sum(0)
        self.squares += (weighted * rows).sum(0)
        self.low = torch.minimum(self.low, rows.amin(0))
        self.high = torch.maximum(self.high, rows.amax(0))
        if self.gram is not None:
            self.gram.addmm_(weighted[:, self._own].t(), rows)
        if (room := _SAMPLE_TOKENS - len(self.sample)) > 0:
            self.sample = torch.cat([self.sample, rows[:room]])
            self.sample_importance = torch.cat([self.sample_importance, importance[:room]])

    def take_gram(self) -> Tensor:
        """The whole of X^T X, which is then no longer held here. All ranks call this together."""
        own, self.gram = self.gram, None
        assert own is not None, "a Gram matrix is taken once"
        if self._group.size() == 1:
            return own
        whole = own.new_zeros(len(self.sums), len(self.sums))
        whole[self._own] = own
        self._group.all_reduce(whole)
        return whole

    def ranges(self, shift: Tensor | float = 0.0) -> Tensor:
        """Each channel's largest magnitude."""
        return torch.maximum(self.high - shift, shift - self.low).clamp_(min=0)

    def mean_squares(self, shift: Tensor) -> Tensor:
        return (self.squares - 2 * shift * self.sums + self.mass * shift.square()).clamp_(min=0) / (self.mass or 1)

    def transform(self, shift: Tensor, scale: Tensor) -> None:
        """Become the statistics of `(x - shift) / scale`."""
        self.squares = self.mass * self.mean_squares(shift) / scale.square()
        if self.gram is not None:
            own = self._own
            self.gram.addr_(shift[own], self.mass * shift - self.sums).addr_(self.sums[own], shift, alpha=-1)
            self.gram.div_(scale).div_(scale[own].unsqueeze(1))
        self.sums = (self.sums - self.mass * shift) / scale
        self.low, self.high, self.sample = ((x - shift) / scale for x in (self.low, self.high, self.sample))


def _inputs(module: Any, arguments: tuple[Any, ...]) -> Iterator[tuple[str, Tensor]]:
    """A module's whole input as rows, under its name; for grouped experts, each one's."""
    x = arguments[0]
    name = module.scope.name
    group = module.scope.context.group("tp")
    if isinstance(module, RowParallelLinear | GroupedLinear) and module.specs["weight"].split_dim == 1:
        x = autograd.gather_from(x, group, dim=-1)
    elif getattr(module, "sequence_parallel", False):
        x = autograd.gather_from(x, group)
    if isinstance(module, GroupedLinear):
        yield from ((name.format(expert=n), rows) for n, rows in enumerate(x.split(arguments[1].sizes)))
    else:
        yield name, x.flatten(0, 1)


@torch.no_grad()
def calibrate(
    layer: ParallelTransformerLayer, batches: list[Tensor], with_gram: bool = True
) -> tuple[dict[str, Statistics], list[Tensor]]:
    """The statistics by module name, and the layer's outputs.

    The next norm divides a token by its size. So an error that is written to a large token counts for less, and the
    few huge tokens that most models have do not decide every choice. But every token attends to a window's first, so
    that one counts as much as all the others.
    """
    seen: dict[str, Tensor] = {}
    found: dict[str, Statistics] = {}
    outputs = []
    group = layer.scope.context.group("tp")
    with hooked(layer, lambda module, arguments: seen.update(_inputs(module, arguments)), MoELayer, GroupedLinear):
        for hidden in batches:
            outputs.append(layer(hidden))
            stream = autograd.gather_from(outputs[-1], group) if layer.sequence_parallel else outputs[-1]
            importance = stream.square().mean(2).clamp_(min=1e-12).reciprocal_()
            importance[0] *= len(stream)
            importance = importance.flatten()
            for name, rows in seen.items():
                writes = name.endswith(("linear_proj", "linear_fc2")) and ".experts." not in name
                if name not in found:
                    found[name] = Statistics(rows, group, with_gram and not name.endswith(".mlp"))
                found[name].add(rows, importance if writes else rows.new_ones(len(rows)))
    return found, outputs


def hooked(layer: nn.Module, hook: Callable[..., Any], *others: type) -> ExitStack:
    """For a `with` block, in which `hook` runs before each dense linear of `layer`, and each module of `others`."""
    stack = ExitStack()
    for module in layer.modules():
        if isinstance(module, (ColumnParallelLinear, RowParallelLinear, *others)):
            stack.callback(module.register_forward_pre_hook(hook).remove)
    return stack
