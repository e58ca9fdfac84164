"""When each pass of a schedule runs, if it starts as soon as its rank is free and its input is there."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from megatron_lite.schedule.actions import Compute, Pass, Schedule, count_stages, ranks_of_stages


@dataclass(frozen=True)
class Costs:
    """How long one virtual stage takes over one micro-batch. A whole backward takes both its halves."""

    forward: float = 1
    backward_input: float = 1
    backward_weight: float = 1


EQUAL_COSTS = Costs()


class Span(NamedTuple):
    action: Compute
    start: float
    end: float


@dataclass(frozen=True)
class Timeline:
    """One simulated step. Every tuple is indexed by pipeline rank."""

    spans: tuple[tuple[Span, ...], ...]

    @property
    def makespan(self) -> float:
        return max(spans[-1].end for spans in self.spans)

    @property
    def idle(self) -> tuple[float, ...]:
        """The time within the makespan that each rank does not compute: its bubble."""
        makespan = self.makespan
        return tuple(makespan - sum(end - start for _, start, end in spans) for spans in self.spans)

    @property
    def peak_activations(self) -> tuple[float, ...]:
        """The most (chunk, micro-batch) pairs whose activations each rank holds at once."""
        return self.peak_memory([1] * count_stages([[span.action for span in row] for row in self.spans]))

    def peak_memory(self, sizes: Sequence[float], *, deferred: Sequence[float] | None = None) -> tuple[float, ...]:
        """Each rank's peak, when a micro-batch's activations take `sizes[s]` in virtual stage s.

        Between a backward pass for the inputs and that for the weights they take `deferred[s]`, by default as much.
        """
        return tuple(_peak([span.action for span in spans], sizes, deferred or sizes) for spans in self.spans)


def simulate(schedule: Schedule, costs: Costs | Sequence[Costs] = EQUAL_COSTS, latency: float = 0) -> Timeline:
    """Time a schedule. `costs` may differ by virtual stage; every message takes `latency`, beside compute."""
    rows: list[list[Span]] = [[] for _ in schedule]
    for rank, action, start, end in timed_passes(schedule, costs, latency):
        rows[rank].append(Span(action, start, end))
    return Timeline(tuple(tuple(row) for row in rows))


def timed_passes(
    schedule: Schedule, costs: Costs | Sequence[Costs], latency: float
) -> Iterator[tuple[int, Compute, float, float]]:
    """(rank, pass, start, end) for every pass, each rank's in order. It remembers only the inputs that are waiting."""
    rank_of = ranks_of_stages(schedule)
    stages = 1 + max(rank_of)
    if isinstance(costs, Costs):
        costs = [costs] * stages
    if len(costs) != stages:
        raise ValueError(f"The schedule has {stages} virtual stages, but costs are given for {len(costs)}.")

    # When each stage may start a pass, by micro-batch.
    activations: list[dict[int, float]] = [{} for _ in range(stages)]
    gradients: list[dict[int, float]] = [{} for _ in range(stages)]
    deferred: list[dict[int, float]] = [{} for _ in range(stages)]
    activations[0] = {action.microbatch: 0 for action in schedule[0]}
    done = [0] * len(schedule)
    clocks: list[float] = [0] * len(schedule)

    runnable = set(range(len(schedule)))
    while runnable:
        rank = runnable.pop()
        actions = schedule[rank]
        while done[rank] < len(actions):  # Until the rank lacks an input.
            kind, stage, microbatch = action = actions[done[rank]]
            cost = costs[stage]
            if kind is Pass.FORWARD:
                inputs = activations
                duration = cost.forward
            elif kind is Pass.BACKWARD:
                inputs = gradients
                duration = cost.backward_input + cost.backward_weight
            elif kind is Pass.BACKWARD_INPUT:
                inputs = gradients
                duration = cost.backward_input
            else:
                inputs = deferred
                duration = cost.backward_weight
            arrival = inputs[stage].pop(microbatch, None)
            if arrival is None:
                break
            start = max(clocks[rank], arrival)
            end = clocks[rank] = start + duration
            done[rank] += 1
            yield rank, action, start, end

            if kind is Pass.BACKWARD_INPUT:
                deferred[stage][microbatch] = end
            consumer = stage + 1 if kind is Pass.FORWARD else stage - 1
            if consumer == stages:
                gradients[stage][microbatch] = end
            elif consumer >= 0 and kind is not Pass.BACKWARD_WEIGHT:
                inputs[consumer][microbatch] = end if rank_of[consumer] == rank else end + latency
                runnable.add(rank_of[consumer])

    stuck = [f"rank {rank} at {actions[done[rank]]}" for rank, actions in enumerate(schedule) if actions[done[rank] :]]
    if stuck:
        raise ValueError(f"The schedule waits for inputs that never come: {'; '.join(stuck)}.")


def _peak(actions: Sequence[Compute], sizes: Sequence[float], deferred: Sequence[float]) -> float:
    """Activations live from the forward until the weights have their gradient, if they ever get one."""
    if all(action.kind is Pass.FORWARD for action in actions):
        return max(sizes[action.stage] for action in actions)
    live: float = 0
    peak: float = 0
    for kind, stage, _ in actions:
        if kind is Pass.FORWARD:
            live += sizes[stage]
        elif kind is Pass.BACKWARD_INPUT:
            live += deferred[stage] - sizes[stage]
        elif kind is Pass.BACKWARD_WEIGHT:
            live -= deferred[stage]
        else:
            live -= sizes[stage]
        peak = max(peak, live)
    return peak
