"""A module's sharded tensors under their logical names, so that the methods need not know the layout."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from torch import Tensor, nn

from megatron_lite.comm import ParallelContext
from megatron_lite.layout import Box, place
from megatron_lite.tensor_parallel import sharded_tensors


class Weights:
    """Vectors and matrices that come in or go out are whole, and the same on all tensor-parallel ranks."""

    def __init__(self, module: nn.Module, context: ParallelContext) -> None:
        self.group = context.group("tp")
        self.shapes = dict[str, tuple[int, ...]]()
        self._pieces: dict[str, tuple[Box, Tensor]] = {}
        for spec, tensor in sharded_tensors(module):
            for piece in place(spec, context.layout, context.rank):
                self.shapes[piece.part.name] = piece.part.shape
                self._pieces[piece.part.name] = piece.box, tensor.detach()[piece.local.slices].view(piece.box.shape)

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def load(self, read_into: Callable[[str, Tensor, Box], object]) -> None:
        for name, (box, view) in self._pieces.items():
            read_into(name, view, box)

    def whole(self, name: str) -> Tensor:
        box, view = self._pieces[name]
        whole = view.new_zeros(self.shapes[name])
        whole[box.slices] = view
        if box.shape != self.shapes[name]:
            self.group.all_reduce(whole)
        return whole

    def assign(self, name: str, whole: Tensor) -> None:
        box, view = self._pieces[name]
        view.copy_(whole[box.slices])

    def add(self, name: str, whole: Tensor) -> None:
        box, view = self._pieces[name]
        view.add_(whole[box.slices])

    def scale(self, name: str, dim: int, factors: Tensor) -> None:
        box, view = self._pieces[name]
        view.movedim(dim, -1).mul_(factors[box.slices[dim]])
