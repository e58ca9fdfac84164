"""The interface that all traffic goes through."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from megatron_lite import readback
from megatron_lite.layout.communicators import CommunicatorOptions

Reduction = Literal["sum", "max", "min"]


class Work:
    """A call in flight. Until `wait()`, its outputs are undefined and its buffers must stay unchanged."""

    def __init__(self, finish: Callable[[], object] | None = None) -> None:
        self._finish = finish

    def wait(self) -> None:
        finish = self._finish
        self._finish = None
        if finish is not None:
            finish()


@dataclass(frozen=True)
class Call:
    """One communication call, as data. `sources` and `targets` are ranks within the group.

    `blocking` says that the caller will wait at once. A back end may use that to save work, or ignore it.
    """

    op: Literal["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "exchange"]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    reduction: Reduction = "sum"
    sources: tuple[int, ...] = ()
    targets: tuple[int, ...] = ()
    input_splits: tuple[int, ...] = ()
    output_splits: tuple[int, ...] = ()
    blocking: bool = field(default=False, kw_only=True)


class Group(ABC):
    """Some ranks that communicate. Every member makes the same calls in the same order.

    Tensors must be contiguous, and are gathered, scattered and split along dimension 0. A call is
    complete on return unless `async_op` is set. A back end implements `launch` and `split`.
    """

    device = torch.device("cpu")

    @abstractmethod
    def rank(self) -> int: ...

    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def launch(self, call: Call) -> Work:
        """Start a call whose arguments have been checked."""

    @abstractmethod
    def split(self, partition: Sequence[Sequence[int]], name: str) -> Group:
        """Make a new group of each run of ranks, and return this rank's. All members call it together."""

    def split_with(self, partition: Sequence[Sequence[int]], name: str, options: CommunicatorOptions) -> Group:
        """As `split`. The `options` are NCCL's, and mean nothing to another back end."""
        return self.split(partition, name)

    def __deepcopy__(self, memo: dict[int, object]) -> Group:
        """A copy of a module talks to the same peers."""
        return self

    def all_reduce(self, tensor: Tensor, op: Reduction = "sum", *, async_op: bool = False) -> Work:
        return self._submit(Call("all_reduce", (tensor,), (tensor,), reduction=op, blocking=not async_op))

    def all_gather(self, output: Tensor, shard: Tensor, *, async_op: bool = False) -> Work:
        """`shard` may be this rank's own slice of `output`."""
        self._check_shard(output, shard)
        return self._submit(Call("all_gather", (shard,), (output,), blocking=not async_op))

    def reduce_scatter(self, shard: Tensor, tensor: Tensor, *, async_op: bool = False) -> Work:
        """Sum `tensor` over the group and keep one slice. `shard` may be that slice of `tensor`."""
        self._check_shard(tensor, shard)
        return self._submit(Call("reduce_scatter", (tensor,), (shard,), blocking=not async_op))

    def all_to_all(
        self,
        output: Tensor,
        tensor: Tensor,
        output_splits: Sequence[int],
        input_splits: Sequence[int],
        *,
        async_op: bool = False,
    ) -> Work:
        """Send `input_splits[r]` rows to rank r, and receive `output_splits[r]` rows from it."""
        for buffer, splits in ((output, output_splits), (tensor, input_splits)):
            if len(splits) != self.size() or sum(splits) != buffer.shape[0]:
                raise ValueError(f"{list(splits)} does not split {len(buffer)} rows {self.size()} ways.")
        call = Call(
            "all_to_all",
            (tensor,),
            (output,),
            input_splits=tuple(input_splits),
            output_splits=tuple(output_splits),
            blocking=not async_op,
        )
        return self._submit(call)

    def broadcast(self, tensor: Tensor, source: int = 0, *, async_op: bool = False) -> Work:
        return self._submit(Call("broadcast", (tensor,), (tensor,), sources=(source,), blocking=not async_op))

    def exchange(
        self,
        sends: Sequence[tuple[Tensor, int]] = (),
        receives: Sequence[tuple[Tensor, int]] = (),
        *,
        async_op: bool = False,
    ) -> Work:
        """Start (tensor, peer) sends and receives as one batch. Messages match by order: no tags."""
        if not sends and not receives:
            return Work()
        inputs, targets = zip(*sends, strict=True) if sends else ((), ())
        outputs, sources = zip(*receives, strict=True) if receives else ((), ())
        rank = self.rank()
        size = self.size()
        for peer in targets + sources:
            if peer == rank or not 0 <= peer < size:
                raise ValueError(f"A peer must be another rank of this group of {size}.")
        return self._submit(Call("exchange", inputs, outputs, sources=sources, targets=targets, blocking=not async_op))

    def barrier(self) -> None:
        """Block the host until every member has arrived."""
        token = torch.zeros(1, device=self.device)
        self.all_reduce(token)
        readback.read(token, "barrier")

    def all_gather_json(self, value: Any) -> list[Any]:
        """Every member's small JSON value, by rank. It blocks the host."""
        encoded = bytearray(json.dumps(value).encode())
        longest = torch.tensor([len(encoded)], device=self.device)
        self.all_reduce(longest, "max")
        padded = encoded.ljust(readback.read(longest[0], "message length"))
        mine = torch.frombuffer(padded, dtype=torch.uint8).to(self.device)
        gathered = mine.new_empty(self.size() * len(mine))
        self.all_gather(gathered, mine)
        rows = readback.read_array(gathered.view(self.size(), -1), "messages")
        # One parse for all, since a call for each of 16,384 ranks adds up to a large part of a commit.
        separated = np.pad(rows, ((0, 0), (0, 1)), constant_values=ord(","))
        return json.loads(b"[" + separated.tobytes()[:-1] + b"]")

    def _check_shard(self, whole: Tensor, shard: Tensor) -> None:
        if whole.numel() != shard.numel() * self.size() or whole.dtype != shard.dtype:
            raise ValueError(
                f"{self.size()} shards of {shard.dtype}{list(shard.shape)} do not make "
                f"{whole.dtype}{list(whole.shape)}."
            )

    def _submit(self, call: Call) -> Work:
        # gloo returns wrong numbers for a strided view, without an error.
        for tensor in call.inputs + call.outputs:
            if not tensor.is_contiguous():
                raise ValueError(f"{call.op} needs contiguous tensors; call .contiguous() first.")
        if self.size() == 1:
            (source,), (target,) = call.inputs, call.outputs
            if source is not target and not source.is_meta and source.data_ptr() != target.data_ptr():
                target.detach().view(-1).copy_(source.detach().view(-1))
            return Work()
        work = self.launch(call)
        if call.blocking:
            work.wait()
        return work
