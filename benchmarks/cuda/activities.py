"""What a step asks of a GPU, in the order in which the host asks."""

from __future__ import annotations

from typing import Literal, NamedTuple

Kind = Literal["memory", "gemm", "fp32_gemm", "cudnn_attention", "flash_attention", "efficient_attention"]


class Work(NamedTuple):
    """What a launch has to do. An element counts once if it is read, and once more if it is written."""

    kind: Kind
    nbytes: float
    flops: float = 0.0


class Launch(NamedTuple):
    """A kernel, copy or memset. `work` is None if it could not be found."""

    stream: int
    name: str
    work: Work | None


class Transfer(NamedTuple):
    """One NCCL kernel: a collective, or a group of sends and receives.

    Attributes:
        sent, received: Bytes on this rank's wires, by the ring algorithms.
        ports: 0 within a node. Otherwise, how many of this node's network ports carry the transfer.
    """

    stream: int
    sent: float
    received: float
    ports: int = 0


class Record(NamedTuple):
    stream: int
    event: int


class Wait(NamedTuple):
    """A stream waits for the event's latest record."""

    stream: int
    event: int


class HostWait(NamedTuple):
    """The host waits for a stream or an event or, given neither, for the whole device."""

    stream: int | None = None
    event: int | None = None


Activity = Launch | Transfer | Record | Wait | HostWait
