"""Every tensor of a live model has one global name and the right gradient, or the engine refuses the model.

A `ShardedModule` declares how its tensors are split. An ordinary module declares nothing, so what `sharded_tensors`
assumes of its tensors is checked here.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from megatron_lite import readback
from megatron_lite.comm import FakeProcessGroup, Group, ParallelContext, together
from megatron_lite.config import TransformerConfig
from megatron_lite.engine.replicas import find_differing_replica
from megatron_lite.errors import ConfigError
from megatron_lite.kernels.operands import FP8_TILE
from megatron_lite.layout import Layout, ParamSpec
from megatron_lite.models import GPTModel
from megatron_lite.models.omissions import describe_names
from megatron_lite.tensor_parallel import sharded_tensors
from megatron_lite.tensor_parallel.hollow import initial_values

Tensors = Sequence[tuple[ParamSpec, Tensor]]

# Of the gradient's norm. Whole gradients differ between ranks by rounding at most, and shares of one by about 1.
_SAME_GRADIENT = 1e-2
_DECLARE = (
    "Build the layer on megatron_lite.plugin's classes, which get this right. Or declare it in a ShardedModule, "
    "whose ParamSpec says with `partial` whether the ranks' gradients are summed."
)


def check_tensors(chunks: Sequence[GPTModel], tensors: Tensors, context: ParallelContext) -> None:
    """At start-up, on all ranks together."""
    plain = [(spec, tensor) for spec, tensor in tensors if spec.plain and isinstance(tensor, nn.Parameter)]

    def check_own() -> bool:
        _check_names(chunks, tensors)
        return bool(plain)

    if not any(together(context.world, check_own, "", ConfigError)) or context.device.type == "meta":
        return
    if difference := find_differing_replica(((spec, initial_values(tensor)) for spec, tensor in plain), context):
        raise ConfigError(
            f"At the start, {difference}. Draw its initial values from torch's CPU generator, which the engine seeds."
        ).on_all_ranks()
    group = context.group("tp")
    if group.size() > 1 and not isinstance(group, FakeProcessGroup):
        for spec, tensor in plain:
            if tensor.requires_grad:
                tensor.register_hook(_FirstGradientCheck(spec, group))


def _check_names(chunks: Sequence[GPTModel], tensors: Tensors) -> None:
    """A layer's names start with its own global one, so names that differ on each stage differ between stages too."""
    counts = Counter(part.name for spec, _ in tensors for part in spec.parts)
    unplaced = [name for name, count in counts.items() if count > 1]
    for chunk in chunks:
        for layer in chunk.transformer_layers():
            names = (spec.parts[0].name for spec, _ in sharded_tensors(layer))
            unplaced += [name for name in names if not name.startswith(f"{layer.scope.name}.")]
        for path, module in chunk.named_modules():
            if type(module).get_extra_state is not nn.Module.get_extra_state:
                raise ConfigError(f"{path} has extra state, which a checkpoint cannot hold. Keep it in a buffer.")
    if unplaced:
        raise ConfigError(
            f"These tensors have no name of their own in the whole model: {describe_names(sorted(set(unplaced)))}. "
            "Build their modules with scope=self.scope.child(NAME)."
        )


def check_no_new_parameters(known: Tensors, live: Tensors) -> None:
    """The optimizer would not train one that was added or replaced after it was built."""
    taken = {id(tensor) for _, tensor in known}
    new = [spec.parts[0].name for spec, tensor in live if isinstance(tensor, nn.Parameter) and id(tensor) not in taken]
    if new:
        raise ConfigError(
            f"The engine does not train what was put into its model after it was built: {describe_names(new)}. "
            "Give a head as Engine(head=...), and change weights with state.edit_weights."
        )


class _FirstGradientCheck:
    """Under SP a plain parameter is taken to see a share of the tokens, and otherwise all. Its gradient shows which."""

    def __init__(self, spec: ParamSpec, group: Group) -> None:
        self._spec = spec
        self._group = group
        self._done = False

    def __call__(self, grad: Tensor | None) -> None:
        if self._done or grad is None:
            return
        bounds = torch.stack([grad, -grad]).double().contiguous()
        self._group.all_reduce(bounds, "max")
        norms = torch.stack([bounds.sum(0).norm(), bounds.amax(0).norm()])
        spread, size = readback.read(norms, "plain gradient")
        if not 0 < size < float("inf"):
            return  # A gradient that is zero or has overflowed shows nothing, so look at the next.
        self._done = True
        name = self._spec.parts[0].name
        is_whole = spread <= _SAME_GRADIENT * size
        if self._spec.partial and spread == 0:
            raise ConfigError(
                f"Under --sequence-parallel the gradient of {name} would be summed over the tensor-parallel ranks, but "
                f"each computes all of it. {_DECLARE}"
            )
        if not self._spec.partial and not is_whole:
            raise ConfigError(
                f"The tensor-parallel ranks compute different gradients of {name}, so it sees only some heads or "
                f"tokens, or each rank draws its own random numbers. {_DECLARE}"
            )


def fp8_tile_notices(model: TransformerConfig, specs: Iterable[ParamSpec], layout: Layout) -> list[str]:
    """Blockwise FP8 rounds as one process does only if every rank's share of a matrix is made of whole tiles."""
    if not model.fp8 or model.fp8_recipe != "blockwise":
        return []
    for spec in specs:
        ranks = layout.size(spec.tensor_axis)
        if spec.split_dim is None or spec.vocabulary or ranks == 1:
            continue
        for part in spec.parts:
            if len(part.shape) == 2 and part.shape[spec.split_dim] % (ranks * FP8_TILE) and "lora" not in part.name:
                return [
                    f"{ranks} ranks do not split {part.name} into whole FP8 tiles of {FP8_TILE}, so this layout rounds "
                    "some values in another way than one process does."
                ]
    return []
