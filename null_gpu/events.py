"""What a trace holds: one event for each thing that the host asked of the device, in the order of asking."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar


class Stream(NamedTuple):
    """The default stream has number 0. A priority below 0 is a higher one."""

    number: int
    priority: int


class Communicator(NamedTuple):
    """Numbered from 1 in the order of creation. The limits on CTAs are None where NCCL is left to choose."""

    number: int
    rank: int
    size: int
    min_ctas: int | None
    max_ctas: int | None


@dataclass(frozen=True, slots=True)
class Event:
    pass


@dataclass(frozen=True, slots=True)
class Launch(Event):
    """Work for the device, other than NCCL's."""

    stream: Stream


@dataclass(frozen=True, slots=True)
class Kernel(Launch):
    """A library's own kernel has no grid, and the name of the call: cuDNN's attention is "cudnnBackendExecute"."""

    name: str
    grid: tuple[int, int, int] | None


@dataclass(frozen=True, slots=True)
class Gemm(Launch):
    """`batch` products by cuBLAS or cuBLASLt. Shapes are column-major: torch's `[a, k] @ [k, b]` has m = b, n = a.

    Attributes:
        input_dtype, output_dtype: torch's names, such as "bfloat16".
        accumulates: The product is added to the output.
        aligned: Every matrix and row starts on 16 bytes, as the fastest kernels need.
    """

    m: int
    n: int
    k: int
    batch: int
    transpose_a: bool
    transpose_b: bool
    input_dtype: str
    output_dtype: str
    accumulates: bool
    aligned: bool

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k


@dataclass(frozen=True, slots=True)
class Copy(Launch):
    """`pageable`: the host's side is not pinned, so on a GPU the host may wait even though no `Sync` follows."""

    direction: Literal["to_device", "to_host", "within_device"]
    bytes: int
    pageable: bool


@dataclass(frozen=True, slots=True)
class Memset(Launch):
    bytes: int


@dataclass(frozen=True, slots=True)
class NcclCall(Event):
    """An all-to-all with uneven splits is a group of sends and receives.

    Attributes:
        bytes: Of the whole buffer: an all-gather's output, a reduce-scatter's input.
        peer: The other side of a send or receive, as a rank of the communicator.
        launch: The same number for the calls of one NCCL group, which run as one kernel.
    """

    stream: Stream
    op: Literal["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "reduce", "broadcast", "send", "recv"]
    communicator: Communicator
    bytes: int
    peer: int | None
    launch: int


@dataclass(frozen=True, slots=True)
class EventRecord(Event):
    stream: Stream
    event: int


@dataclass(frozen=True, slots=True)
class StreamWait(Event):
    """`stream` waits for the latest `EventRecord` of `event`."""

    stream: Stream
    event: int


@dataclass(frozen=True, slots=True)
class Sync(Event):
    """The host waits: for `stream`, for `event`, or for the whole device, which freeing memory also does."""

    cause: Literal["stream", "event", "device", "free"]
    stream: Stream
    event: int


@dataclass(frozen=True, slots=True)
class Allocation(Event):
    """An allocator asks CUDA for more memory: the device's, or else `pinned` memory on the host."""

    bytes: int
    pinned: bool


@dataclass(frozen=True, slots=True)
class CommunicatorInit(Event):
    communicator: Communicator


@dataclass(frozen=True, slots=True)
class CommunicatorDestroy(Event):
    communicator: Communicator


@dataclass(frozen=True, slots=True)
class ModuleLoad(Event):
    """A kernel that was compiled at run time is loaded."""


@dataclass(frozen=True, slots=True)
class Readback(Event):
    """A read through `megatron_lite.readback` has just ended. `text` is its name."""

    text: str


@dataclass(frozen=True, slots=True)
class Mark(Event):
    """Left by `tracing.mark`."""

    text: str


E = TypeVar("E", bound=Event)


def of_type(events: Iterable[Event], kind: type[E]) -> list[E]:
    return [event for event in events if isinstance(event, kind)]


@dataclass(frozen=True)
class Counts:
    """`launches` includes `gemms`, copies and memsets, but not NCCL's kernels, which are `nccl_launches`."""

    launches: int
    gemms: int
    host_syncs: int
    nccl_calls: int
    nccl_launches: int
    nccl_bytes: int


def count(events: list[Event]) -> Counts:
    calls = of_type(events, NcclCall)
    return Counts(
        launches=len(of_type(events, Launch)),
        gemms=len(of_type(events, Gemm)),
        host_syncs=len(of_type(events, Sync)),
        nccl_calls=len(calls),
        nccl_launches=len({call.launch for call in calls}),
        nccl_bytes=sum(call.bytes for call in calls),
    )


_TYPES = {name: kind for name, kind in globals().items() if isinstance(kind, type) and issubclass(kind, Event)}
_FROM_JSON: dict[str, Callable[[Any], Any]] = {
    "stream": Stream._make,
    "communicator": Communicator._make,
    "grid": tuple,
    "name": sys.intern,
}


def read_trace(path: Path) -> list[Event]:
    """A trace file has a JSON object on each line: a class of this module as "type", and its fields."""
    parse = cache(_parse)  # Many lines repeat, from layer to layer.
    with path.open() as lines:
        return [parse(line) for line in lines]


def _parse(line: str) -> Event:
    fields = json.loads(line)
    for name, convert in _FROM_JSON.items():
        if fields.get(name) is not None:
            fields[name] = convert(fields[name])
    return _TYPES[fields.pop("type")](**fields)
