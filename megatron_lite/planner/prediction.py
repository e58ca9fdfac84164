"""The step time and the memory of a job under one layout."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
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
from megatron_lite.models.frozen_flops import frozen_flops_per_token
from megatron_lite.planner.hardware import Hardware, load_hardware
from megatron_lite.planner.parameters import Inventory, State, exact_state, rough_state
from megatron_lite.planner.second_model import SecondModelCosts
from megatron_lite.planner.stages import Parts, Stage
from megatron_lite.planner.timing import PassTimes, Timing
from megatron_lite.schedule import Costs, Timeline, generate, simulate

# Further micro-batches only repeat the schedule's steady state.
_SIMULATED_ROUNDS = 3
# A V schedule frees an MoE's activations out of order, and the allocator keeps the gaps. For Mixtral on the null GPU
# they were 7% of the activations. This much of them is beyond the room that every plan leaves the allocator.
_GAPS_UNDER_V = 0.03


class Memory(NamedTuple):
    """Bytes on one rank of a pipeline stage, at its peak. The weights include a reference's or a teacher's."""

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
        offloaded_bytes: The most that a rank keeps in its host's memory.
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
    offloaded_bytes: int = field(default=0, kw_only=True, repr=False)

    @property
    def peak_memory_bytes(self) -> int:
        return max(map(sum, self.memory))

    @property
    def fits(self) -> bool:
        return self.peak_memory_bytes <= self.hardware.memory_bytes

    @property
    def tflops_per_gpu(self) -> float:
        training = self.job.training
        length = training.seq_length or 0
        tokens = BatchSchedule(training, self.layout.dp).full_size * length
        flops = tokens * (flops_per_token(self.job.model, length) - frozen_flops_per_token(self.job))
        return flops / self.iteration_time / self.layout.world_size / 1e12

    @property
    def mfu(self) -> float:
        return self.tflops_per_gpu * 1e12 / self.hardware.peak_flops(2 if "16" in self.job.model.dtype_name else 4)

    def as_json(self) -> dict[str, object]:
        names = ("iteration_time", "peak_memory_bytes", "tflops_per_gpu", "fits")
        return {"flags": list(self.flags), **{name: getattr(self, name) for name in names}}


def exposed_data_parallel(state: State, job: JobConfig, hardware: Hardware, forward: float, backward: float) -> float:
    """Gradients travel behind one micro-batch's `backward` seconds, and weights behind one's `forward`."""
    settings = job.optimizer
    gathers_behind = settings.gathers_behind_forward(hardware.device)
    reduce = hardware.exposed_seconds(state.reduce_seconds, backward if settings.overlap_grad_reduce else 0)
    gather = hardware.exposed_seconds(state.gather_seconds, forward if gathers_behind else 0)
    return reduce + gather + state.unhidden_seconds


def exposed_in_passes(
    state: State, job: JobConfig, hardware: Hardware, forward: float, backward: float
) -> tuple[float, float]:
    """What ZeRO-2 and -3 add to a micro-batch's `forward` and `backward` seconds."""
    settings = job.optimizer
    gathers = state.pass_gather_seconds
    hidden_gathers = 0.0 if settings.overlap_param_gather is False else gathers
    hidden_sums = state.pass_reduce_seconds if settings.overlap_grad_reduce else 0.0
    in_forward = gathers - hardware.overlap * min(hidden_gathers, forward)
    in_backward = gathers + state.pass_reduce_seconds - hardware.overlap * min(hidden_gathers + hidden_sums, backward)
    return in_forward, in_backward + state.pass_copy_seconds


def as_built(model: TransformerConfig, layout: Layout) -> TransformerConfig:
    """A copy without the switches that this layout leaves idle."""
    model = copy.copy(model)
    model.sequence_parallel &= layout.tp > 1
    model.pipeline_schedule = model.pipeline_schedule if layout.pp > 1 else None
    return model


def predict(
    job: JobConfig,
    gpus: int,
    hardware: Hardware | str,
    inventory: Inventory | None = None,
    *,
    second: SecondModelCosts | None = None,
) -> Plan:
    """The plan of a job whose layout is settled. Raises what training would raise, if it cannot run.

        seconds = predict(parse_job(flags).job, 8, "h100-sxm").iteration_time

    Args:
        job: With its parallel sizes, --seq-length and --vocab-size.
        gpus: The ranks. Those that the layout leaves over are data-parallel.
        hardware: A shipped profile's name, a file's path, or a `Hardware`.
        inventory, second: What a search has worked out for the same model already.
    """
    hardware = load_hardware(hardware)
    layout = validate_job(job, gpus)
    model = as_built(job.model, layout)
    training = job.training
    pipeline = plan_pipeline(job.model, layout.pp, training.seq_length or 0)
    parts = Parts(model, training.seq_length or 0, training.micro_batch_size, hardware)
    stages = Stage.all_of(model, pipeline.stages)
    message = hardware.transfer_seconds("send", parts.shapes.message_bytes, layout.pp, layout.stage_size)
    inventory = inventory or Inventory(job.model, job.optimizer)
    held = inventory.under(layout, model.sequence_parallel, ends_meet=pipeline.ends_meet)
    saving = _saving_stages(model, pipeline, inventory.idle_layers)
    works = _stage_works(parts, pipeline, saving, inventory, hardware)
    pass_states: dict[Stage, State] = {}
    for stage, work in zip(stages, works, strict=True):
        work.add("PP", *[hardware.exposed_seconds(message, work.forward)] * 2)
        if job.optimizer.zero_level >= 2:
            if stage not in pass_states:
                counted = inventory.counted(held, stage.counts)
                pass_states[stage] = rough_state(counted, job, layout, hardware)
            state = pass_states[stage]
            work.add("DP", *exposed_in_passes(state, job, hardware, work.forward, work.backward + work.weight))

    microbatches = BatchSchedule(training, layout.dp).full_size // (training.micro_batch_size * layout.dp)
    simulated = min(microbatches, _SIMULATED_ROUNDS * layout.pp + microbatches % layout.pp)
    costs = [Costs(work.forward, work.backward, work.weight) for work in works]
    timeline = simulate(generate(pipeline.schedule, layout.pp, simulated, pipeline.chunks), costs, message)
    saved = [parts.activations(stage).saved for stage in saving]
    deferred = [parts.activations(stage).deferred for stage in saving]
    peaks = timeline.peak_memory([parts.most_saved_bytes(stage) for stage in saving], deferred=deferred)
    whole_step, simulated_part = (
        pipeline.kind.live(0, layout.pp, n, pipeline.chunks) for n in (microbatches, simulated)
    )
    peaks = tuple(peak * whole_step / simulated_part for peak in peaks)

    added = (second or SecondModelCosts(job, hardware)).by_rank(job, parts, layout, microbatches)
    states: dict[tuple[int, ...], State] = {}
    memory = []
    loads = []
    tails = []
    offloaded = 0
    for rank in range(layout.pp):
        own = tuple(stages[stage] for stage in pipeline.stages_of(rank))
        load = PassTimes()
        order = tuple(_parts_of(rank, inventory.layer_parts, pipeline, len(held)))
        if order not in states:
            states[order] = exact_state(held, order, job, layout, hardware)
        for index in pipeline.stages_of(rank):
            load.include(works[index])
        state = states[order]
        spans = timeline.spans[rank]
        # A later stage has the pipeline's fill and drain to hide its traffic in, too.
        idle = spans[0].start + timeline.makespan - spans[-1].end
        traffic = exposed_data_parallel(state, job, hardware, load.forward, load.backward + load.weight)
        tails.append((max(traffic - idle, 0), state.update_seconds))
        loads.append(load)
        live = pipeline.kind.live(rank, layout.pp, microbatches, pipeline.chunks)
        offloaded = max(offloaded, state.offloaded + live * max(parts.activations(stage).offloaded for stage in own))
        scratch = max(parts.activations(stage).scratch for stage in own)
        scratch += state.whole_bytes(model, pipeline)
        if model.num_moe_experts and pipeline.chunks > 1 and pipeline.kind.defers_weights:
            scratch += round(_GAPS_UNDER_V * peaks[rank])
        if job.optimizer.grad_reduce_in_bf16 and layout.dp * layout.cp > 1 and job.optimizer.zero_level < 2:
            # The copies on the wire pile up as the last backward pass frees its activations.
            scratch = max(scratch, state.gradients // 2 - round(peaks[rank]))
        scratch = max(scratch, state.update_scratch - round(peaks[rank]))
        scratch = max(scratch + added[rank].beside_activations, added[rank].scratch - round(peaks[rank]))
        memory.append(Memory(state.weights + added[rank].weights, *state[1:3], round(peaks[rank]), scratch))

    busiest = max(loads, key=lambda load: load.total)
    causes = Counter({cause: microbatches * seconds for cause, seconds in busiest.causes.items()})
    data_parallel, update = map(max, zip(*tails, strict=True))
    data_parallel += hardware.transfer_seconds("all_reduce", 0, gpus)  # The norm's.
    data_parallel += causes["DP"]
    extras = {"bubble": timeline.makespan - simulated * busiest.total, "DP": data_parallel, "optimizer": update}
    # Its passes go through the pipeline before the trained model's.
    extras["second model"] = (microbatches + (layout.pp - 1) / pipeline.chunks) * max(one.seconds for one in added)
    seconds = {cause: value for cause, value in {**causes, **extras}.items() if value > 1e-12}
    return Plan(
        job,
        layout,
        pipeline,
        hardware,
        sum(seconds.values()),
        seconds,
        tuple(memory),
        tuple(saved),
        timeline,
        offloaded_bytes=offloaded,
    )


def _stage_works(
    parts: Parts, pipeline: PipelinePlan, saving: Sequence[Stage], inventory: Inventory, hardware: Hardware
) -> list[PassTimes]:
    """Of one micro-batch, by virtual stage. Only the layers in `saving` have a backward pass."""
    frozen = inventory.frozen_work
    works = []
    for layers, stage in zip(pipeline.stages, saving, strict=True):
        idle = len(layers) - sum(stage.layers)
        work = parts.work(stage)
        frozen.add_forward_passes(work, layers[:idle], parts.works)
        frozen.drop_weight_gradients(work, layers[idle:], parts.works)
        works.append(work)
    frozen.drop_head_gradient(works[-1], Timing(parts.shapes, hardware))
    return works


def _saving_stages(model: TransformerConfig, pipeline: PipelinePlan, idle_layers: int) -> list[Stage]:
    """The first stage's idle layers save nothing. A later stage always finds its input's gradient."""
    first, *later = pipeline.stages
    # Which layers `block` recomputes depends on their places in the stage.
    return Stage.all_of(model, [first if model.recompute_method == "block" else first[idle_layers:], *later])


def _parts_of(rank: int, layer_types: Sequence[int], pipeline: PipelinePlan, parts: int) -> list[int]:
    """In forward order. Of all the `parts`, the last two are the embedding and the head."""
    order = []
    for stage in pipeline.stages_of(rank):
        if stage == 0:
            order.append(parts - 2)
        order += [layer_types[layer] for layer in pipeline.stages[stage]]
        if stage == len(pipeline.stages) - 1:
            order.append(parts - 1)
    return order
