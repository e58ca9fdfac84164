"""The default parallel context, under Megatron's getter names.

Modules look the context up once, when they are built, and never in forward or backward. With nothing
initialised it is a single rank. The setters pose as one rank of a larger job, on fake groups.

Under torchrun the getters return torch.distributed's process groups, as in Megatron-LM, and otherwise a `Group`.
`get_context().group("tp")` is a `Group` everywhere.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any

import torch

from megatron_lite.comm import (
    FakeProcessGroup,
    Group,
    ParallelContext,
    as_group,
    current_world,
    init_world,
    unwrap_group,
)
from megatron_lite.config import TrainingConfig
from megatron_lite.config.communicators import communicator_settings
from megatron_lite.errors import ConfigError
from megatron_lite.layout import Layout
from megatron_lite.layout.communicators import PIPELINE_MAX_CTAS
from megatron_lite.schedule.kinds import schedule_kind
from megatron_lite.schedule.placement import Placement, Ring


@dataclass
class _State:
    world: Group | None = None
    context: ParallelContext | None = None
    posed_sizes: dict[str, int] = field(default_factory=dict)
    posed_ranks: dict[str, int] = field(default_factory=dict)
    virtual_size: int | None = None
    virtual_rank: int | None = None
    schedule: str | None = None


_process = _State()
_thread = threading.local()


def _state() -> _State:
    return getattr(_thread, "state", _process)


@contextmanager
def as_rank_of(world: Group) -> Iterator[None]:
    """Give the calling thread a state of its own, as if it were a process in `world`."""
    _thread.state = _State(world)
    try:
        yield
    finally:
        del _thread.state


def get_world(backend: str | None = None, timeout_minutes: float = 10) -> Group:
    """The group of all ranks. This joins torchrun's job if the process has not yet."""
    world = _state().world
    return init_world(backend, timedelta(minutes=timeout_minutes)) if world is None else world


def initialize_model_parallel(
    tensor_model_parallel_size: int = 1,
    pipeline_model_parallel_size: int = 1,
    virtual_pipeline_model_parallel_size: int | None = None,
    *,
    context_parallel_size: int = 1,
    expert_model_parallel_size: int = 1,
    expert_tensor_parallel_size: int | None = None,
    distributed_timeout_minutes: float = 30,
    order: str = "tp-cp-ep-dp-pp",
    pipeline_schedule: str | None = None,
    nccl_communicator_config_path: str | None = None,
    high_priority_stream_groups: Sequence[str] | None = None,
    high_priority_streams: bool = True,
    pipeline_max_ctas: int = PIPELINE_MAX_CTAS,
) -> None:
    """Create the groups of a layout, and make them the default. Every rank calls this.

        initialize_model_parallel(tensor_model_parallel_size=2, pipeline_model_parallel_size=2)

    The ranks that these sizes leave over are data-parallel.

    Args:
        tensor_model_parallel_size: Ranks that split each layer.
        pipeline_model_parallel_size: Pipeline stages.
        virtual_pipeline_model_parallel_size: Model chunks on each pipeline rank.
        context_parallel_size: Ranks that split each sequence.
        expert_model_parallel_size: Ranks that share out the experts.
        expert_tensor_parallel_size: Ranks that split each expert. Default: `tensor_model_parallel_size`.
        distributed_timeout_minutes: How long a collective may wait.
        order: Of the ranks. Only Megatron-LM's default is supported.
        pipeline_schedule: Tells the getters where the last stage is: under `zero-bubble-v`, on the first pipeline rank.
            An `Engine` on these groups sets it too.
        nccl_communicator_config_path, high_priority_stream_groups, high_priority_streams, pipeline_max_ctas: Tune
            NCCL, as the flags of their names do.
    """
    tuning = TrainingConfig(
        nccl_communicator_config_path=nccl_communicator_config_path,
        high_priority_stream_groups=tuple(high_priority_stream_groups or ()),
        high_priority_streams=high_priority_streams,
        pipeline_max_ctas=pipeline_max_ctas,
    )
    communicators = communicator_settings(tuning)
    if order != "tp-cp-ep-dp-pp":
        raise ConfigError(f"The rank order {order!r} is not supported. Leave `order` at its default.")
    if model_parallel_is_initialized():
        raise ConfigError("Model parallelism is already initialised. Call destroy_model_parallel() first.")
    set_pipeline_schedule(pipeline_schedule)
    world = get_world(timeout_minutes=distributed_timeout_minutes)
    layout = Layout.fit(
        world.size(),
        tp=tensor_model_parallel_size,
        cp=context_parallel_size,
        pp=pipeline_model_parallel_size,
        ep=expert_model_parallel_size,
        etp=expert_tensor_parallel_size or tensor_model_parallel_size,
    )
    state = _state()
    state.context = ParallelContext(layout, world, communicators=communicators)
    state.virtual_size = virtual_pipeline_model_parallel_size
    state.virtual_rank = 0 if virtual_pipeline_model_parallel_size else None


def destroy_model_parallel() -> None:
    state = _state()
    vars(state).update(vars(_State(state.world)))


def model_parallel_is_initialized() -> bool:
    return _state().context is not None


is_initialized = model_parallel_is_initialized


def get_context(tp_group: object = None) -> ParallelContext:
    """The context that a module built now would take, given its `tp_group` argument."""
    state = _state()
    if tp_group is not None and (
        state.context is None or tp_group not in (own := state.context.group("tp"), unwrap_group(own))
    ):
        group = as_group(tp_group)
        context = ParallelContext.of_tensor_group(group)
        context.device = group.device if group.device.type == "cuda" else _default_device()
        return context
    context = state.context or ParallelContext(device=_default_device())
    posed = {axis: (_size(axis), _rank(axis)) for axis in state.posed_sizes | state.posed_ranks}
    if all(pose == (context.group(axis).size(), context.group(axis).rank()) for axis, pose in posed.items()):
        return context
    return _posed_context(context)


def _posed_context(base: ParallelContext) -> ParallelContext:
    tp = _size("tp")
    pp = _size("pp")
    ep = _size("ep")
    etp = _state().posed_sizes.get("etp", tp)
    # The fewest replicas that leave room for the expert grid.
    dp = next(n for n in range(1, ep * etp + 1) if (tp * base.layout.cp * n) % (ep * etp) == 0)
    layout = replace(base.layout, tp=tp, pp=pp, ep=ep, etp=etp, dp=dp)
    wanted = _state().posed_ranks
    for rank in range(layout.world_size):
        here = layout.coordinates(rank)
        if all(getattr(here, axis) == index for axis, index in wanted.items()):
            return ParallelContext.fake(layout, rank, base.device)
    raise ConfigError(f"No rank of {layout} has the coordinates {wanted}. Set each rank below its size.")


def _default_device() -> torch.device:
    world = _state().world
    world = current_world() if world is None else world
    if world is not None:
        return world.device
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def _group(*axes: str) -> Any:
    return unwrap_group(get_context().group(*axes))


def _size(axis: str) -> int:
    state = _state()
    return state.posed_sizes.get(axis, state.context.layout.size(axis) if state.context else 1)


def _rank(axis: str) -> int:
    state = _state()
    return state.posed_ranks.get(axis, getattr(state.context.coordinates, axis) if state.context else 0)


class _Axis:
    """The getters and setters of one axis."""

    def __init__(self, name: str) -> None:
        self.name = name

    def group(self) -> Any:
        return _group(self.name)

    def rank(self) -> int:
        return _rank(self.name)

    def size(self) -> int:
        return _size(self.name)

    def set_rank(self, rank: int | None) -> None:
        self._pose(_state().posed_ranks, rank)

    def set_size(self, world_size: int | None) -> None:
        self._pose(_state().posed_sizes, world_size)

    def _pose(self, posed: dict[str, int], value: int | None) -> None:
        posed.pop(self.name, None)
        if value is not None:
            posed[self.name] = value


_tp, _pp, _cp, _ep, _etp, _edp = map(_Axis, ("tp", "pp", "cp", "ep", "etp", "edp"))

get_tensor_model_parallel_group = _tp.group
get_tensor_model_parallel_rank = _tp.rank
get_tensor_model_parallel_world_size = _tp.size
set_tensor_model_parallel_rank = _tp.set_rank
set_tensor_model_parallel_world_size = _tp.set_size

get_pipeline_model_parallel_group = _pp.group
get_pipeline_model_parallel_rank = _pp.rank
get_pipeline_model_parallel_world_size = _pp.size
set_pipeline_model_parallel_rank = _pp.set_rank
set_pipeline_model_parallel_world_size = _pp.set_size

get_context_parallel_group = _cp.group
get_context_parallel_rank = _cp.rank
get_context_parallel_world_size = _cp.size

get_expert_model_parallel_group = _ep.group
get_expert_model_parallel_rank = _ep.rank
get_expert_model_parallel_world_size = _ep.size
set_expert_model_parallel_rank = _ep.set_rank
set_expert_model_parallel_world_size = _ep.set_size

get_expert_tensor_parallel_group = _etp.group
get_expert_tensor_parallel_rank = _etp.rank
get_expert_tensor_parallel_world_size = _etp.size
set_expert_tensor_parallel_rank = _etp.set_rank
set_expert_tensor_parallel_world_size = _etp.set_size

get_expert_data_parallel_group = _edp.group
get_expert_data_parallel_rank = _edp.rank
get_expert_data_parallel_world_size = _edp.size


def get_data_parallel_group(with_context_parallel: bool = False) -> Any:
    return _group(*(("cp", "dp") if with_context_parallel else ("dp",)))


def get_data_parallel_rank(with_context_parallel: bool = False) -> int:
    return get_data_parallel_group(with_context_parallel).rank()


def get_data_parallel_world_size(with_context_parallel: bool = False) -> int:
    return get_data_parallel_group(with_context_parallel).size()


def get_model_parallel_group() -> Any:
    return _group("tp", "pp")


def get_embedding_group() -> Any:
    """The ranks with the first and the last stage. Under a V schedule they are one rank."""
    if _last_stage_rank() == 0 and _size("pp") > 1:
        return FakeProcessGroup()
    return _group("ends")


def get_amax_reduction_group(with_context_parallel: bool = False) -> Any:
    """The ranks of this stage. Context-parallel ranks always take part, since they share weights."""
    return _group("tp", "cp", "dp")


def _peer(axis: str, index: int) -> int:
    context = get_context()
    peers = context.layout.peers([axis], context.rank)
    return peers[index % len(peers)]


def get_tensor_model_parallel_src_rank() -> int:
    return _peer("tp", 0)


def get_pipeline_model_parallel_first_rank() -> int:
    return _peer("pp", 0)


def get_pipeline_model_parallel_last_rank() -> int:
    """The one with the last stage."""
    return _peer("pp", _last_stage_rank())


def get_pipeline_model_parallel_next_rank() -> int:
    return _peer("pp", _rank("pp") + 1)


def get_pipeline_model_parallel_prev_rank() -> int:
    return _peer("pp", _rank("pp") - 1)


def get_virtual_pipeline_model_parallel_rank() -> int | None:
    return _state().virtual_rank


def get_virtual_pipeline_model_parallel_world_size() -> int | None:
    return _state().virtual_size


def set_virtual_pipeline_model_parallel_rank(rank: int | None) -> None:
    _state().virtual_rank = rank


def set_virtual_pipeline_model_parallel_world_size(world_size: int | None) -> None:
    _state().virtual_size = world_size


def set_pipeline_schedule(name: str | None) -> None:
    """Have the getters follow the placement of this value of `--pipeline-schedule`. None is Megatron-LM's."""
    if name is not None:
        schedule_kind(name)  # Refuses an unknown one.
    _state().schedule = name


def _chunks() -> int:
    state = _state()
    if state.schedule is not None and _size("pp") > 1:
        kind = schedule_kind(state.schedule)
        if kind.chunks > 1 and not kind.any_chunks:
            return kind.chunks
    return state.virtual_size or 1


def _last_stage_rank() -> int:
    schedule = _state().schedule
    placement: Placement = Ring() if schedule is None else schedule_kind(schedule).placement
    pp = _size("pp")
    chunks = _chunks()
    return next(rank for rank in range(pp) if pp * chunks - 1 in placement.stages_of(rank, pp, chunks))


def _is_chunk(index: int, ignore_virtual: bool, vp_stage: int | None) -> bool:
    if ignore_virtual or (not _state().virtual_size and _chunks() == 1):
        return True
    chunk = _state().virtual_rank if vp_stage is None else vp_stage
    if chunk is None and not _state().virtual_size:  # The schedule implies the chunks, and none has been chosen.
        chunk = 0
    return chunk == index % _chunks()


def is_pipeline_first_stage(ignore_virtual: bool = True, vp_stage: int | None = None) -> bool:
    return _rank("pp") == 0 and _is_chunk(0, ignore_virtual, vp_stage)


def is_pipeline_last_stage(ignore_virtual: bool = True, vp_stage: int | None = None) -> bool:
    return _rank("pp") == _last_stage_rank() and _is_chunk(-1, ignore_virtual, vp_stage)
