"""The step time and the memory of a job under one layout."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from megatron_lite.config import (
    BatchSchedule,
    JobConfig,
    PipelinePlan,
    TransformerConfig,
    flops_per_token,
    plan_pipeline,
    validate_job,
)
from megatron_lite.layout import Layout
from megatron_lite.planner.activations import Activations
from megatron_lite.planner.hardware import Hardware, load_hardware
from megatron_lite.planner.parameters import Held, Inventory, State, exact_state
from megatron_lite.planner.shapes import Shapes
from megatron_lite.planner.timing import Timing, Work
from megatron_lite.schedule import Costs, Timeline, generate, simulate

# Further micro-batches only repeat the schedule's steady state.
_SIMULATED_ROUNDS = 3


class Memory(NamedTuple):
    """Bytes on one rank of a pipeline stage, at its peak."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    scratch: int


@dataclass(frozen=True)
class Plan:
    """A layout and what it is predicted to cost.

    Attributes:
        flags: The arguments that select it.
        seconds_by_cause: On the rank with the most work. They add up to `iteration_time`.
        memory: By pipeline rank, with room for uneven expert loads.
        activation_bytes: Of one micro-batch, by virtual stage, when expert loads are even.
        timeline: The simulated passes; of a long step, only the first micro-batches'.
    """

    job: JobConfig = field(repr=False)
    layout: Layout
    pipeline: PipelinePlan = field(repr=False)
    hardware: Hardware = field(repr=False)
    iteration_time: float
    seconds_by_cause: dict[str, float]
    memory: tuple[Memory, ...] = field(repr=False)
    activation_bytes: tuple[int, ...] = field(repr=False)
    timeline: Timeline = field(repr=False)
    flags: tuple[str, ...] = ()

    @property
    def peak_memory_bytes(self) -> int:
        return max(map(sum, self.memory))

    @property
    def fits(self) -> bool:
        return self.peak_memory_bytes <= self.hardware.memory_bytes

    @property
    def tflops_per_gpu(self) -> float:
        training = self.job.training
        length, batch = training.seq_length or 0, BatchSchedule(training, self.layout.dp).full_size
        return (
            batch
            * length
            * flops_per_token(self.job.model, length)
            / self.iteration_time
            / self.layout.world_size
            / 1e12
        )

    @property
    def mfu(self) -> float:
        return self.tflops_per_gpu * 1e12 / self.hardware.peak_flops(2 if "16" in self.job.model.dtype_name else 4)

    def as_json(self) -> dict[str, object]:
        names = ("iteration_time", "peak_memory_bytes", "tflops_per_gpu", "fits")
        return {"flags": list(self.flags), **{name: getattr(self, name) for name in names}}


class Stage(NamedTuple):
    """What a virtual stage holds, or some of them together."""

    dense: int
    moe: int
    embedding: int
    head: int

    @classmethod
    def all_of(cls, model: TransformerConfig, stages: Sequence[range]) -> list[Stage]:
        sparse = [sum(map(model.is_moe_layer, layers)) for layers in stages]
        return [
            cls(len(layers) - moe, moe, index == 0, index == len(stages) - 1)
            for index, (layers, moe) in enumerate(zip(stages, sparse, strict=True))
        ]


class Parts:
    """The costs of one micro-batch in each part of a model, whichever stage the part is in."""

    def __init__(self, model: TransformerConfig, seq_length: int, batch: int, hardware: Hardware) -> None:
        self.model, self.shapes = model, Shapes.of(model, seq_length, batch, hardware.device)
        timing = Timing(self.shapes, hardware)
        dense = Work() if model.num_moe_experts and model.moe_layer_freq == 1 else timing.layer(sparse=False)
        moe = timing.layer(sparse=True) if model.num_moe_experts else Work()
        self._seconds: dict[Stage, float] = {}
        self._most_saved: dict[Stage, int] = {}
        self.works, self._device = (dense, moe, timing.embedding(), timing.head()), hardware.device

    @cached_property
    def activations(self) -> Activations:
        return Activations.of(self.shapes, self._device)

    def _recomputed(self, layers: int) -> tuple[float, int, int]:
        """Under full recompute: the share of a stage's layers that run twice, the runs of them, and the longest."""
        model, count = self.model, self.model.recompute_num_layers or 1
        if model.recompute_granularity != "full" or not layers:
            return 0.0, 0, 0
        if model.recompute_method == "block":
            return min(count / layers, 1), min(count, layers), 1
        return 1.0, -(-layers // count), min(count, layers)

    def seconds(self, stage: Stage) -> float:
        """The total of `work`, without its details. The search asks about the same few stages again and again."""
        if stage not in self._seconds:
            self._seconds[stage] = self._total_seconds(stage)
        return self._seconds[stage]

    def _total_seconds(self, stage: Stage) -> float:
        dense, moe, embedding, head = self.works
        again = self._recomputed(stage.dense + stage.moe)[0] * (stage.dense * dense.forward + stage.moe * moe.forward)
        ends = stage.embedding * embedding.total + stage.head * head.total
        return stage.dense * dense.total + stage.moe * moe.total + ends + again

    def work(self, stage: Stage) -> Work:
        share, total = self._recomputed(stage.dense + stage.moe)[0], Work()
        for index, (work, count) in enumerate(zip(self.works, stage, strict=True)):
            total.include(work, count, count * share * (index < 2))
        return total

    def saved_bytes(self, stage: Stage) -> int:
        sizes, (share, runs, _) = self.activations, self._recomputed(stage.dense + stage.moe)
        layers = (1 - share) * (stage.dense * sizes.dense + stage.moe * sizes.moe) + runs * sizes.kept_input
        return round(layers) + sizes.rotary * bool(layers) + stage.head * sizes.head

    def most_saved_bytes(self, stage: Stage) -> int:
        """As `saved_bytes`, on a rank whose experts are favoured."""
        if stage not in self._most_saved:
            share = self._recomputed(stage.dense + stage.moe)[0]
            surplus = round((1 - share) * stage.moe * self.activations.moe_surplus)
            self._most_saved[stage] = self.saved_bytes(stage) + surplus
        return self._most_saved[stage]

    def deferred_bytes(self, stage: Stage) -> int:
        """Of one micro-batch, between its two backward passes."""
        return stage.dense * self.activations.dense_deferred + stage.moe * self.activations.moe_deferred

    def scratch_bytes(self, stage: Stage) -> int:
        sizes, longest = self.activations, self._recomputed(stage.dense + stage.moe)[2]
        layer = max(sizes.dense * bool(stage.dense), (sizes.moe + sizes.moe_surplus) * bool(stage.moe))
        return max(longest * layer + sizes.scratch, stage.head * sizes.head_scratch)


def exposed_data_parallel(state: State, job: JobConfig, hardware: Hardware, forward: float, backward: float) -> float:
    """Gradients travel behind one micro-batch's `backward` seconds, and weights behind one's `forward`."""
    settings = job.optimizer
    gathers_behind = (
        hardware.device == "cuda" if settings.overlap_param_gather is None else settings.overlap_param_gather
    )
    reduce = hardware.exposed_seconds(state.reduce_seconds, backward * settings.overlap_grad_reduce)
    return reduce + hardware.exposed_seconds(state.gather_seconds, forward * gathers_behind)


def as_built(model: TransformerConfig, layout: Layout) -> TransformerConfig:
    """A copy without the switches that this layout leaves idle."""
    model = copy.copy(model)
    model.sequence_parallel &= layout.tp > 1
    model.pipeline_schedule = model.pipeline_schedule if layout.pp > 1 else None
    return model


def predict(job: JobConfig, gpus: int, hardware: Hardware | str, inventory: Inventory | None = None) -> Plan:
    """The plan of a job whose layout is settled. Raises what training would raise, if it cannot run."""
    hardware, layout = load_hardware(hardware), validate_job(job, gpus)
    model, training = as_built(job.model, layout), job.training
    pipeline = plan_pipeline(job.model, layout.pp, training.seq_length or 0)
    parts = Parts(model, training.seq_length or 0, training.micro_batch_size, hardware)
    stages = Stage.all_of(model, pipeline.stages)
    message = hardware.transfer_seconds("send", parts.shapes.message_bytes, layout.pp, layout.stage_size)
    works = {stage: parts.work(stage) for stage in set(stages)}
    for work in works.values():
        work.add("PP", *[hardware.exposed_seconds(message, work.forward)] * 2)

    microbatches = BatchSchedule(training, layout.dp).full_size // (training.micro_batch_size * layout.dp)
    simulated = min(microbatches, _SIMULATED_ROUNDS * layout.pp + microbatches % layout.pp)
    costs = [Costs(works[stage].forward, works[stage].backward, works[stage].weight) for stage in stages]
    timeline = simulate(generate(pipeline.schedule, layout.pp, simulated, pipeline.chunks), costs, message)
    saved = [parts.saved_bytes(stage) for stage in stages]
    deferred = [parts.deferred_bytes(stage) for stage in stages]
    peaks = timeline.peak_memory([parts.most_saved_bytes(stage) for stage in stages], deferred=deferred)
    if pipeline.schedule == "gpipe":
        peaks = tuple(peak * microbatches / simulated for peak in peaks)

    held = (inventory or Inventory(job.model)).under(layout, model.sequence_parallel)
    states: dict[tuple[Stage, ...], State] = {}
    memory, loads, tails = [], [], []
    for rank in range(layout.pp):
        own, load = tuple(stages[rank :: layout.pp]), Work()
        if own not in states:
            states[own] = exact_state(_tensors_of(rank, model, pipeline, held), job, layout, hardware)
        for stage in own:
            load.include(works[stage])
        state, spans = states[own], timeline.spans[rank]
        # A later stage has the pipeline's fill and drain to hide its traffic in, too.
        idle = spans[0].start + timeline.makespan - spans[-1].end
        traffic = exposed_data_parallel(state, job, hardware, load.forward, load.backward + load.weight)
        tails.append((max(traffic - idle, 0), state.update_seconds))
        loads.append(load)
        scratch = max(map(parts.scratch_bytes, own))
        if job.optimizer.grad_reduce_in_bf16 and layout.dp * layout.cp > 1:
            # The copies on the wire pile up as the last backward pass frees its activations.
            scratch = max(scratch, state.gradients // 2 - round(peaks[rank]))
        memory.append(Memory(*state[:3], round(peaks[rank]), scratch))

    busiest = max(loads, key=lambda load: load.total)
    causes = Counter({cause: microbatches * seconds for cause, seconds in busiest.causes.items()})
    data_parallel, update = map(max, zip(*tails, strict=True))
    data_parallel += hardware.transfer_seconds("all_reduce", 0, min(gpus, 64), max(gpus // 64, 1))  # The norm's.
    extras = {"bubble": timeline.makespan - simulated * busiest.total, "DP": data_parallel, "optimizer": update}
    seconds = {cause: value for cause, value in {**causes, **extras}.items() if value > 1e-12}
    return Plan(job, layout, pipeline, hardware, sum(seconds.values()), seconds, tuple(memory), tuple(saved), timeline)


def _tensors_of(rank: int, model: TransformerConfig, pipeline: PipelinePlan, held: dict[str, list[Held]]) -> list[Held]:
    tensors = list(held["embedding"]) if rank == 0 else []
    for stage in pipeline.stages_of(rank):
        for layer in pipeline.stages[stage]:
            tensors += held["moe" if model.is_moe_layer(layer) else "dense"]
    return tensors + held["head"] * (rank == pipeline.pp - 1)
