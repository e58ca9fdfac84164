"""Modules that declare a layout-free spec for each of their tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from megatron_lite import kernels, parallel_state, readback, rng
from megatron_lite.comm import ParallelContext, autograd
from megatron_lite.config import TransformerConfig
from megatron_lite.errors import ConfigError
from megatron_lite.kernels.weight_gradient import sink_of
from megatron_lite.layout import Box, Init, ParamSpec, Part, Piece, local_shape, place, place_flat_range
from megatron_lite.tensor_parallel.hollow import make_hollow, placeholder
from megatron_lite.tensor_parallel.initialize import initialize_piece

InitMethod = Callable[[Tensor], Any] | Init | None


@dataclass(frozen=True)
class Scope:
    """What a module inherits from its parent: where it runs, the run's seed, and its global name.

    With `hollow`, its matrices get no memory, and wait for ZeRO-3's buckets to take them over.
    """

    context: ParallelContext
    seed: int
    name: str = ""
    hollow: bool = field(default=False, kw_only=True)

    @classmethod
    def default(cls, config: TransformerConfig, tp_group: object = None) -> Scope:
        """For a module built on its own: the default context, and a seed from torch's generator.

        All TP ranks take the first one's seed, or their replicated weights and dropout masks could differ.
        """
        context = parallel_state.get_context(tp_group)
        if tp_group is None:
            check_sizes_agree(config, context)
        group = context.group("tp")
        seed = torch.tensor([rng.draw_seed()], device=group.device)
        group.broadcast(seed)
        return cls(context, readback.read(seed[0], "seed"))

    def child(self, name: str | int) -> Scope:
        return replace(self, name=self.qualify(str(name)))

    def qualify(self, *names: str) -> str:
        return ".".join(filter(None, (self.name, *names)))


def check_sizes_agree(config: TransformerConfig, context: ParallelContext) -> None:
    """A size left at 1 in the config follows the context. Any other must equal the context's."""
    layout = context.layout
    for name, size in (
        ("tensor_model_parallel_size", layout.tp),
        ("pipeline_model_parallel_size", layout.pp),
        ("context_parallel_size", layout.cp),
        ("expert_model_parallel_size", layout.ep),
    ):
        if (wanted := getattr(config, name)) not in (1, size):
            raise ConfigError(
                f"The config has {name}={wanted}, but the process groups have {size}. Call "
                f"parallel_state.initialize_model_parallel({name}={wanted}) first."
            )


def init_rule(method: InitMethod, std: float) -> Init:
    """A user's init function, or else a normal distribution."""
    if method is None:
        return Init(std=std)
    return method if isinstance(method, Init) else Init(method=method)


class ShardedModule(nn.Module):
    """`specs` maps each direct parameter and persistent buffer to its spec.

    They live here rather than on the tensors, because `deepcopy` and `to_empty` drop a tensor's attributes.
    """

    def __init__(self, config: TransformerConfig, scope: Scope) -> None:
        super().__init__()
        self.config = config
        self.scope = scope
        self.library = kernels.library_for(config, scope.context.device)
        self.specs: dict[str, ParamSpec] = {}

    @property
    def sums_plain_gradients(self) -> bool:
        """Whether each TP rank computes only a share of the gradient of an ordinary parameter inside this module."""
        return self.config.sequence_parallel and self.scope.context.layout.tp > 1

    def add_parameter(self, name: str, spec: ParamSpec) -> nn.Parameter:
        """Make this rank's share of `spec`. Assign the result to the attribute `name`."""
        self.specs[name] = spec
        dtype = getattr(torch, self.config.dtype_name)
        if not self.scope.hollow or len(spec.parts[0].shape) < 2:
            return nn.Parameter(self._allocate(spec, dtype))
        context = self.scope.context
        param = nn.Parameter(placeholder(local_shape(spec, context.layout), dtype, context.device))
        make_hollow(param, partial(self._initial_values, spec, dtype))
        return param

    def add_buffer(self, name: str, spec: ParamSpec, dtype: torch.dtype) -> None:
        self.specs[name] = spec
        self.register_buffer(name, self._allocate(spec, dtype))

    def use(self, name: str) -> Any:
        """The parameter `name`, ready to compute with. Read every `partial` parameter through this.

        The engine sums partial gradients once a step, with the data-parallel ones. Outside it, the sum
        happens here, in backward, so that `.grad` is complete and a plain torch optimizer works.
        """
        tensor = getattr(self, name)
        if tensor is None or not self.specs[name].partial or sink_of(tensor) or not tensor.requires_grad:
            return tensor
        return autograd.copy_to(tensor, self.scope.context.group(self.specs[name].tensor_axis))

    def pieces(self, name: str) -> list[Piece]:
        context = self.scope.context
        return place(self.specs[name], context.layout, context.rank)

    def reset_parameters(self) -> None:
        """Initialise again, for instance after `to_empty`. The values are those of the first time."""
        for name, spec in self.specs.items():
            self._initialize(getattr(self, name).data.zero_(), spec)

    def _first_device(self) -> torch.device:
        """Where initial values are drawn."""
        context = self.scope.context
        device = torch.get_default_device()
        if device.type != "meta":
            on_cpu = self.config.use_cpu_initialization and context.device.type == "cuda"
            device = torch.device("cpu") if on_cpu else context.device
        return device

    def _initial_values(self, spec: ParamSpec, dtype: torch.dtype, start: int, stop: int) -> Tensor:
        """Elements [start, stop) of what `_allocate` gives, flattened."""
        context = self.scope.context
        values = torch.zeros(stop - start, dtype=dtype, device=self._first_device())
        if self.config.perform_initialization and not values.is_meta:
            for part, box, offset in place_flat_range(spec, context.layout, context.rank, start, stop):
                region = values[offset - start : offset - start + box.numel].view(box.shape)
                initialize_piece(region, Piece(part, box, Box.whole(box.shape), owner=True), self.scope.seed)
        return values

    def _allocate(self, spec: ParamSpec, dtype: torch.dtype) -> Tensor:
        tensor = torch.zeros(local_shape(spec, self.scope.context.layout), dtype=dtype, device=self._first_device())
        if self.config.perform_initialization and not tensor.is_meta:
            self._initialize(tensor, spec)
        return tensor

    def _initialize(self, tensor: Tensor, spec: ParamSpec) -> None:
        context = self.scope.context
        for piece in place(spec, context.layout, context.rank):
            initialize_piece(tensor[piece.local.slices].view(piece.box.shape), piece, self.scope.seed)


def sharded_tensors(model: nn.Module) -> Iterator[tuple[ParamSpec, Tensor]]:
    """Each parameter and persistent buffer once, in forward order. One that has no spec is taken to be replicated."""
    seen = set()
    # By module path: its global name, and whether it sees only this rank's share of the tokens.
    places: dict[str, tuple[str, bool]] = {}
    for path, module in model.named_modules():
        parent, _, attribute = path.rpartition(".")
        prefix, is_partial = places.get(parent, ("", False))
        prefix, specs = f"{prefix}.{attribute}".lstrip("."), {}
        if isinstance(module, ShardedModule):
            specs = module.specs
            if module.scope.name:
                prefix = module.scope.name
                is_partial = module.sums_plain_gradients
        places[path] = prefix, is_partial

        for name, tensor in _own_tensors(module, specs).items():
            if id(tensor) in seen:
                continue
            seen.add(id(tensor))
            spec = specs.get(name)
            if spec is None:
                part = Part(f"{prefix}.{name}".lstrip("."), tuple(tensor.shape))
                spec = ParamSpec((part,), partial=is_partial and isinstance(tensor, nn.Parameter), plain=True)
            yield spec, tensor


def _own_tensors(module: nn.Module, specs: dict[str, ParamSpec]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = dict(module.named_parameters(recurse=False))
    for name, buffer in module.named_buffers(recurse=False):
        if name not in module._non_persistent_buffers_set:
            tensors[name] = buffer
    return tensors | {name: getattr(module, name) for name in specs}
