"""Where one of our tensors lies inside a Hugging Face tensor, which may hold others too."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_lite.layout import Box


@dataclass(frozen=True, kw_only=True)
class Location:
    """Their rows form groups of equal size. Ours are the same few rows of each group.

        one group:      q q q q k v       k has first_row 4, own_rows 1 and group_rows 6
        two groups:     q q k v q q k v   k has first_row 2, own_rows 1 and group_rows 4

    Attributes:
        name: Their tensor's.
        our_shape: Our tensor's.
        transposed: Their rows are the last dimension.
        expert: Our index along their first dimension, if they stack the experts.
        unit_dim: They have a dimension of size 1 after the rows, which we lack.
    """

    name: str
    our_shape: tuple[int, ...]
    first_row: int
    own_rows: int
    group_rows: int
    transposed: bool = False
    expert: int | None = None
    experts: int = 0
    unit_dim: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        """Their tensor's."""
        rows = self.our_shape[0] // self.own_rows * self.group_rows
        shape = self._as_theirs(Box.whole((rows, *self.our_shape[1:]))).shape
        return shape if self.expert is None else (self.experts, *shape[1:])

    def read(self, read_theirs: Callable[[Box], Tensor], box: Box) -> Tensor:
        """A region of our tensor, given a function that reads regions of theirs."""
        start, stop = box.start[0], box.stop[0]
        if self.own_rows == self.our_shape[0]:
            rows = box.along(0, self.first_row + start, self.first_row + stop)
            return self._as_ours(read_theirs(self._as_theirs(rows)))
        first_group = start // self.own_rows
        end_group = -(-stop // self.own_rows)
        groups = box.along(0, first_group * self.group_rows, end_group * self.group_rows)
        ours = self._own(self._as_ours(read_theirs(self._as_theirs(groups)))).flatten(0, 1)
        skipped = first_group * self.own_rows
        return ours[start - skipped : stop - skipped]

    def fill(self, theirs: Tensor, read_ours_into: Callable[[Tensor], object]) -> None:
        """Put our tensor in its place in the whole of theirs, in place where its rows are evenly spaced."""
        if self.expert is not None:
            theirs = theirs[self.expert : self.expert + 1]
        place = self._own(self._as_ours(theirs))
        if 1 in place.shape[:2]:
            read_ours_into(place.view(self.our_shape))
            return
        ours = torch.empty(self.our_shape, dtype=theirs.dtype, device=theirs.device)
        read_ours_into(ours)
        place.copy_(ours.view(place.shape))

    def _own(self, groups: Tensor) -> Tensor:
        """`[groups x group_rows, ...]` to `[groups, own_rows, ...]`."""
        return groups.unflatten(0, (-1, self.group_rows)).narrow(1, self.first_row, self.own_rows)

    def _as_theirs(self, box: Box) -> Box:
        if self.unit_dim:
            box = Box((box.start[0], 0, *box.start[1:]), (box.stop[0], 1, *box.stop[1:]))
        if self.transposed:
            box = Box(box.start[::-1], box.stop[::-1])
        return box if self.expert is None else box.under(self.expert, self.expert + 1)

    def _as_ours(self, region: Tensor) -> Tensor:
        """Undoes `_as_theirs`, as a view."""
        if self.expert is not None:
            region = region[0]
        if self.transposed:
            region = region.t()
        return region.squeeze(1) if self.unit_dim else region
