"""Which layers each pipeline stage holds."""

import itertools
from collections.abc import Sequence


def balance_stages(costs: Sequence[int], stages: int, first_extra: int = 0, last_extra: int = 0) -> list[int]:
    """Layer counts for `stages` consecutive runs that make the dearest stage as cheap as possible.

    `first_extra` and `last_extra` are the costs of the embedding and the head. A stage may get no
    layer. Among the best splits this prefers the one that shares the work most evenly.
    """
    extras = [0] * stages
    extras[0] += first_extra
    extras[-1] += last_extra

    def fits(first_layer: int, first_stage: int, limit: int) -> bool:
        layer = first_layer
        for extra in extras[first_stage:]:
            load = extra
            while layer < len(costs) and load + costs[layer] <= limit:
                load += costs[layer]
                layer += 1
        return layer == len(costs)

    low = max(extras)
    limit = sum(costs) + max(extras)
    while low < limit:
        middle = (low + limit) // 2
        low, limit = (low, middle) if fits(0, 0, middle) else (middle + 1, limit)

    counts = []
    start = 0
    for stage, extra in enumerate(extras):
        fair = (sum(costs[start:]) + sum(extras[stage:])) / (stages - stage)
        if extras[-1] > fair and stage < stages - 1:  # The head alone is more than a share.
            fair = (sum(costs[start:]) + sum(extras[stage:-1])) / (stages - stage - 1)
        loads = list(itertools.accumulate(costs[start:], initial=extra))
        nearest_first = sorted(range(len(loads)), key=lambda n: (abs(loads[n] - fair), -n))
        count = next(n for n in nearest_first if loads[n] <= limit and fits(start + n, stage + 1, limit))
        counts.append(count)
        start += count
    return counts


def stage_ranges(counts: Sequence[int]) -> list[range]:
    """The global, 0-based layer numbers of each stage."""
    return [range(a, b) for a, b in itertools.pairwise(itertools.accumulate(counts, initial=0))]
