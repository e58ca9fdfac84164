"""The search for a job's fastest layouts, in three sieves.

A layer's cost bounds the step time of every pipeline built from it, which rules most out unseen. The rest get a
closed formula. The best of those go through training's validator, the schedule simulator and exact byte counts.
A layer without a formula is measured at a few points for the first two, and at each plan's own for the last.
"""

from __future__ import annotations

import bisect
import heapq
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from megatron_lite.architecture.option import check_ranges
from megatron_lite.config import JobConfig, JobLike, PipelinePlan, TransformerConfig, as_parsed, plan_pipeline
from megatron_lite.config.batches import BatchSchedule
from megatron_lite.config.phases import check_phases, sized_for_all_phases
from megatron_lite.errors import ConfigError
from megatron_lite.layout import Layout, balance_stages
from megatron_lite.planner.choices import CHUNKS, PP, SPLITS, Choices, Settings, changed, flags_of, with_settings
from megatron_lite.planner.hardware import Hardware, load_hardware
from megatron_lite.planner.layers import CostModel
from megatron_lite.planner.parameters import Inventory, State, rough_state
from megatron_lite.planner.prediction import Plan, as_built, exposed_data_parallel, exposed_in_passes, predict
from megatron_lite.planner.second_model import SecondModelCosts
from megatron_lite.planner.stages import Parts, Stage

MAX_GPUS = 1 << 20
# Candidates that reach the last sieve, beyond those asked for: the formula's order is not quite the simulator's.
_SPARE = 14
_RESPLIT = 3
_MOST_GROWTH = 1024
# CP's gather gets rivals where it takes this share of the layers' time, or a layer's scratch this share of the memory.
_COSTLY_GATHER = 0.05


class _Candidate(NamedTuple):
    """Those that fit sort first, by time, and the others by their bytes."""

    excess: float
    seconds: float
    number: int
    settings: Settings


class _Way(NamedTuple):
    """A way to run the layers.

    Attributes:
        bound: The step's time if nothing but the layers cost any.
        recomputes: Settings that each make another way of this one.
        comm_types: If there are any, this way only stands for the ways that they make, which are not yet costed.
    """

    bound: float
    number: int
    settings: Settings
    parts: Parts
    recomputes: Sequence[Settings] = ()
    comm_types: Sequence[Settings] = ()


class _Rank(NamedTuple):
    """A pipeline rank, standing for the later ones that hold the same."""

    place: int
    copies: int
    stages: tuple[Stage, ...]
    total: Stage


class _Trial(NamedTuple):
    """A layout that lacks only its sharding. The seconds of a micro-batch, `loads`, and `activations` are by rank."""

    settings: Settings
    layout: Layout
    model: TransformerConfig
    pipeline: PipelinePlan
    microbatches: int
    ranks: list[_Rank]
    loads: list[float]
    activations: list[float]


class _Search:
    def __init__(self, job: JobConfig, given: frozenset[str], gpus: int, hardware: Hardware, wanted: int) -> None:
        self._job = job
        self._given = given
        self._gpus = gpus
        self._hardware = hardware
        self._wanted = wanted
        self._length = job.training.seq_length or 0
        self._batch = job.training.global_batch_size or 0
        self._choices = Choices(job, given, gpus, hardware)
        # Nothing can be asked of a model until the validator has accepted it under some layout.
        self._grids = list(self._choices.grids())
        if not self._grids:
            raise self._no_layout()
        self._choices.first_error = None  # The grids that it refused are not why the rest may fail.
        self._inventory = Inventory(job.model, job.optimizer)
        self._second = SecondModelCosts(job, hardware)
        self._costs = CostModel(job.model, rough=True)
        self._whole = Stage.all_of(job.model, [range(job.model.num_layers)])[0]
        self._pipelines: dict[tuple[object, ...], tuple[PipelinePlan, list[_Rank]] | None] = {}
        self._states: dict[tuple[object, ...], State] = {}
        self._best: list[_Candidate] = []
        self._last_deferring: tuple[Parts, Parts] | None = None
        self._seen = 0

    def plans(self) -> list[Plan]:
        queue = list(self._plain_ways())
        heapq.heapify(queue)
        while queue and self._could_be_among_the_best(queue[0].bound):
            way = heapq.heappop(queue)
            if way.comm_types:
                for comm_type in way.comm_types:
                    if other := self._way(way.settings | comm_type):
                        heapq.heappush(queue, other._replace(recomputes=way.recomputes))
                continue
            # Recompute only adds time, so it is not costed before the same way without it has come up.
            for recompute in way.recomputes:
                if other := self._way(way.settings | recompute):
                    heapq.heappush(queue, other)
            for pp in self._choices.depths(way.parts.model, way.settings["micro_batch_size"]):
                self._try_pipelines(way.settings | {PP: pp}, way.parts)
        found = [(plan, c.settings) for c in self._best if (plan := self._plan(c.settings))]
        if not found:
            raise self._no_layout()
        found.sort(key=lambda pair: _order(pair[0]))
        plans = [self._resplit(*pair) if place < _RESPLIT else pair[0] for place, pair in enumerate(found)]
        return sorted(plans, key=_order)

    def _no_layout(self) -> ConfigError:
        message = f"No layout runs on {self._gpus:,} rank(s). The plainest fails so: {self._choices.first_error}"
        for kind in self._job.model.kinds() if self._grids else ():
            if axes := kind.spec.cannot_split:
                message += f" The {kind.role} {kind.name} rules out {' and '.join(map(str.upper, axes))}."
        return ConfigError(message)

    def _parts(self, model: TransformerConfig, micro_batch: int) -> Parts:
        return Parts(model, self._length, micro_batch, self._hardware, costs=self._costs)

    def _could_be_among_the_best(self, seconds: float) -> bool:
        return len(self._best) < self._wanted or self._best[-1].excess > 0 or seconds <= self._best[-1].seconds

    def _plain_ways(self) -> Iterator[_Way]:
        """Those without any recompute that the user did not ask for."""
        recomputes = [settings for settings in self._choices.recomputes() if settings]
        for grid in self._grids:
            model = changed(self._job.model, grid)
            for size in self._choices.micro_batches():
                if any(self._choices.depths(model, size)) and (way := self._way(grid | {"micro_batch_size": size})):
                    yield way._replace(recomputes=recomputes)
                    if rivals := self._rivals_of_gather(way):
                        yield rivals._replace(recomputes=recomputes)

    def _rivals_of_gather(self, way: _Way) -> _Way | None:
        """Stands for the other values of --cp-comm-type, if one could matter. At best their traffic is free."""
        comm_types = self._choices.other_comm_types(way.parts.model)
        if not comm_types:
            return None
        layers = self._whole._replace(embedding=0, head=0)
        time_share = way.parts.work(layers).causes["CP"] / way.parts.seconds(self._whole)
        memory_share = way.parts.activations(layers).scratch / self._hardware.memory_bytes
        if max(time_share, memory_share) < _COSTLY_GATHER:
            return None
        self._seen += 1
        return way._replace(bound=way.bound * (1 - time_share), number=self._seen, comm_types=comm_types)

    def _way(self, settings: Settings) -> _Way | None:
        size = settings["micro_batch_size"]
        model = changed(self._job.model, {name: settings[name] for name in settings.keys() - {"micro_batch_size"}})
        tp = model.tensor_model_parallel_size
        try:
            parts = self._parts(as_built(model, Layout(tp=tp)), size)
        except ConfigError as error:  # A module may refuse a layout only as it is built.
            self._choices.refused(error)
            return None
        bound = parts.seconds(self._whole) * self._batch * tp * model.context_parallel_size / (size * self._gpus)
        self._seen += 1
        return _Way(bound, self._seen, settings, parts)

    def _ranks(self, pp: int, schedule: Settings) -> tuple[PipelinePlan, list[_Rank]] | None:
        key = (pp, *schedule.values())
        if key not in self._pipelines:
            try:
                plan = plan_pipeline(changed(self._job.model, schedule), pp, self._length)
            except ConfigError as error:
                self._choices.refused(error)
                self._pipelines[key] = None
                return None
            stages = Stage.all_of(self._job.model, plan.stages)
            alike: dict[tuple[Stage, ...], list[int]] = {}
            for rank in range(pp):
                alike.setdefault(tuple(sorted(stages[stage] for stage in plan.stages_of(rank))), []).append(rank)
            ranks = [_Rank(places[0], len(places), own, Stage.sum_of(own)) for own, places in alike.items()]
            self._pipelines[key] = plan, ranks
        return self._pipelines[key]

    def _try_pipelines(self, settings: Settings, parts: Parts) -> None:
        pp = settings[PP]
        layout = changed(parts.model, {PP: pp}).layout(self._gpus)
        microbatches = self._batch // (settings["micro_batch_size"] * layout.dp)
        message = self._hardware.transfer_seconds("send", parts.shapes.message_bytes, pp, layout.stage_size)
        for schedule in self._choices.schedules(pp):
            if (pipeline := self._ranks(pp, schedule)) is None:
                continue
            plan, ranks = pipeline
            kind = plan.kind
            chunks = len(ranks[0].stages)
            loads = [sum(map(parts.seconds, rank.stages)) for rank in ranks]
            slowest = max(loads) + 2 * chunks * self._hardware.exposed_seconds(message, max(loads) / chunks / 3)
            others = sum(load * rank.copies for load, rank in zip(loads, ranks, strict=True)) - max(loads)
            # Fewer micro-batches than stages leave even a clever schedule waiting.
            share = (kind.bubble or 1) / chunks if microbatches >= pp else 1
            passes = microbatches * slowest + share * others + 2 * (pp - 1) * message
            if not self._could_be_among_the_best(passes):
                continue
            live = [kind.live(rank.place, pp, microbatches, chunks) for rank in ranks]
            activations = [
                count * sum(map(parts.most_saved_bytes, rank.stages)) / chunks
                + max(parts.activations(stage).scratch for stage in rank.stages)
                for count, rank in zip(live, ranks, strict=True)
            ]
            if not self._could_fit_well_enough(max(activations), passes, layout, parts, ranks):
                continue
            if kind.most_deferred is not None:
                deferring = self._deferring(parts, plan.schedule)
                for index, (count, rank) in enumerate(zip(live, ranks, strict=True)):
                    growth = max(deferring.activations(rank.total).deferred - parts.most_saved_bytes(rank.total), 0)
                    activations[index] += min(kind.most_deferred(rank.place + rank.copies - 1), count) * growth / chunks
            trial = _Trial(settings | schedule, layout, parts.model, plan, microbatches, ranks, loads, activations)
            self._try_shardings(trial, passes)

    def _try_shardings(self, trial: _Trial, passes: float) -> None:
        fits = [self._try(trial, passes, optimizer) for optimizer in self._choices.optimizers(trial.layout)]
        if any(fits):
            return
        deeper = self._choices.deeper_shardings(trial.layout)
        if max(trial.activations) > self._hardware.memory_bytes:  # None can fit, and the last misses by least.
            deeper = deeper[-1:]
        for optimizer in deeper:
            self._try(trial, passes, optimizer)

    def _try(self, trial: _Trial, passes: float, optimizer: Settings) -> bool:
        """Keep it if it is among the best. Returns whether it fits."""
        job = self._job
        hardware = self._hardware
        model = trial.model
        states = [self._state(trial.layout, model.sequence_parallel, optimizer, rank.total) for rank in trial.ranks]
        peak = max(
            sum(state[:3]) + state.whole_bytes(model, trial.pipeline) + size
            for state, size in zip(states, trial.activations, strict=True)
        )
        forward = trial.loads[0] / 3
        seconds = passes + exposed_data_parallel(states[0], job, hardware, forward, 2 * forward)
        seconds += max(state.update_seconds for state in states)
        if states[0].pass_reduce_seconds:
            rounds = trial.microbatches + (trial.layout.pp - 1) / len(trial.ranks[0].stages)
            seconds += rounds * sum(exposed_in_passes(states[0], job, hardware, forward, 2 * forward))
        self._seen += 1
        excess = max(peak - hardware.memory_bytes, 0)
        if len(self._best) < self._wanted or (excess, seconds) < self._best[-1][:2]:
            bisect.insort(self._best, _Candidate(excess, seconds, self._seen, trial.settings | optimizer))
            del self._best[self._wanted :]
        return not excess

    def _could_fit_well_enough(
        self, activations: float, seconds: float, layout: Layout, parts: Parts, ranks: list[_Rank]
    ) -> bool:
        """By lower bounds of a candidate's bytes and time, which take no further measurement."""
        if len(self._best) < self._wanted:
            return True
        if activations - self._hardware.memory_bytes > self._best[-1].excess:
            return False
        shardings = self._choices.optimizers(layout) + self._choices.deeper_shardings(layout)
        if not shardings:
            return False
        states = (self._state(layout, parts.model.sequence_parallel, shardings[-1], rank.total) for rank in ranks)
        least = activations + min(sum(state[:3]) for state in states)
        return (max(least - self._hardware.memory_bytes, 0), seconds) < self._best[-1][:2]

    def _deferring(self, parts: Parts, schedule: str) -> Parts:
        """The same, with weight passes deferred. Only then does a measured layer show what it holds for them."""
        if self._last_deferring is None or self._last_deferring[0] is not parts:
            # Overlap changes nothing that is held, so one measurement serves with it and without.
            model = changed(parts.model, {"pipeline_schedule": schedule, "tp_comm_overlap": False})
            self._last_deferring = parts, self._parts(model, parts.shapes.batch)
        return self._last_deferring[1]

    def _state(self, layout: Layout, sequence_parallel: bool, optimizer: Settings, total: Stage) -> State:
        key = (layout, sequence_parallel, *optimizer.values(), total)
        if key not in self._states:
            ends_meet = bool(total.embedding and total.head)
            held = self._inventory.under(layout, sequence_parallel, ends_meet=ends_meet)
            parts = self._inventory.counted(held, total.counts)
            job = replace(self._job, optimizer=changed(self._job.optimizer, optimizer))
            state = rough_state(parts, job, layout, self._hardware)
            second = self._second.mean_weights(job, layout, sequence_parallel=sequence_parallel)
            self._states[key] = state._replace(weights=state.weights + second)
        return self._states[key]

    def _plan(self, settings: Settings) -> Plan | None:
        free = {name: value for name, value in settings.items() if name not in self._given and value is not None}
        try:
            plan = predict(
                with_settings(self._job, free), self._gpus, self._hardware, self._inventory, second=self._second
            )
        except ConfigError as error:
            self._choices.refused(error)
            return None
        if "global_batch_size" not in self._given:
            free["global_batch_size"] = self._batch
        if not self._job.model.num_moe_experts:
            free.pop("expert_model_parallel_size", None)
        return replace(plan, flags=tuple(flags_of(free)))

    def _resplit(self, plan: Plan, settings: Settings) -> Plan:
        """Training balances its stages by FLOPs. Take the split that balances their times, if that is faster."""
        if plan.layout.pp == 1 or SPLITS & self._given:
            return plan
        model = as_built(plan.job.model, plan.layout)
        parts = Parts(model, self._length, plan.job.training.micro_batch_size, self._hardware)
        again = 1 if model.recompute_granularity == "full" else 0
        layers = [round(1e9 * (work.total + again * work.forward)) for work in parts.works[:-2]]
        embedding, head = (round(1e9 * work.total) for work in parts.works[-2:])
        costs = [layers[place] for place in self._costs.spec.layer_types]
        split = tuple(balance_stages(costs, len(plan.pipeline.stages), embedding, head))
        if split == tuple(map(len, plan.pipeline.stages)):
            return plan
        other = self._plan(settings | {"pipeline_split": split, CHUNKS: settings.get(CHUNKS)})
        return min(plan, other or plan, key=_order)


def _order(plan: Plan) -> tuple[float, float]:
    return 0 if plan.fits else plan.peak_memory_bytes, plan.iteration_time


def plan_job(
    config: JobLike, gpus: int, hardware: Hardware | str | os.PathLike[str] = "h100-sxm", *, top: int = 10
) -> list[Plan]:
    """The `top` layouts of a job on `gpus` ranks: the fastest that fit first, then those that miss by least.

        best = plan_job("--preset llama3-8b --global-batch-size 64", 16)[0]
        print(best.flags, best.iteration_time)

    With a plan of phases, the figures and `Plan.job` are those of the phase that needs most memory.

    Args:
        config: A `JobConfig`, or flags. Every setting that it gives is held fixed. So is the global batch, which by
            default is one micro-batch a rank.
        gpus: All are used.
        hardware: A shipped profile's name, a file's path, or a `Hardware`.
        top: The most plans to return.
    """
    parsed = as_parsed(config)
    job = parsed.job
    training = parsed.job.training
    if not 1 <= gpus <= MAX_GPUS or top < 1:
        raise ConfigError(f"--gpus must be from 1 to {MAX_GPUS:,} and --top at least 1, but they are {gpus} and {top}.")
    if not (training.seq_length and job.model.vocab_size):
        raise ConfigError("A plan needs --seq-length and --vocab-size. Give both, or a --preset that has them.")
    check_ranges(training)
    job.model.layout()  # Refuses sizes below 1.
    if training.rampup_batch_size and not training.global_batch_size:
        raise ConfigError("--rampup-batch-size needs --global-batch-size, the size that it ends at.")
    job.model.max_position_embeddings = job.model.max_position_embeddings or training.seq_length
    training.global_batch_size = training.global_batch_size or BatchSchedule(training, gpus).full_size
    check_phases(job)
    given = parsed.given.union(*(phase.settings for phase in training.phases))
    if training.step_batch_size_schedule:
        given |= {"global_batch_size"}
    sized = sized_for_all_phases(job)
    sized.training.global_batch_size = BatchSchedule(sized.training, gpus).full_size
    return _Search(sized, given, gpus, load_hardware(hardware), top + _SPARE).plans()[:top]


def gpus_that_would_do(config: JobLike, gpus: int, hardware: Hardware) -> int | None:
    """The first doubling of `gpus` on which a layout fits, if there is one."""
    count = gpus
    while (count := 2 * count) <= min(_MOST_GROWTH * gpus, MAX_GPUS):
        try:
            if plan_job(config, count, hardware, top=1)[0].fits:
                return count
        except ConfigError:
            return None  # The batch does not divide among so many.
    return None
