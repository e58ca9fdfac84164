"""The order in which each rank computes. Generators know nothing of messages or of time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

from megatron_lite.schedule.actions import Compute, Pass
from megatron_lite.schedule.placement import Ring, V

_SPLIT_PASSES = (Pass.FORWARD, Pass.BACKWARD_INPUT, Pass.BACKWARD_WEIGHT)


def gpipe(rank: int, pp: int, microbatches: int, chunks: int) -> Iterator[Compute]:
    """Every forward, then every backward (arXiv 1811.06965). Idles for (pp-1)(F+B+W)."""
    return _alternate(rank, pp, chunks, [range(microbatches)], warmup=microbatches)


def one_f_one_b(rank: int, pp: int, microbatches: int, chunks: int) -> Iterator[Compute]:
    """GPipe's bubble with only pp - rank micro-batches live (arXiv 2104.04473, section 2.2.1)."""
    return _alternate(rank, pp, chunks, [range(microbatches)], warmup=pp - 1 - rank)


def interleaved(rank: int, pp: int, microbatches: int, chunks: int) -> Iterator[Compute]:
    """1F1B over several chunks a rank, which divide its bubble (arXiv 2104.04473, section 2.2.2)."""
    if chunks == 1:
        return one_f_one_b(rank, pp, microbatches, chunks)
    # A group of fewer than pp micro-batches cannot keep the ring busy until its first comes round again,
    # so a remainder is spread over the groups.
    count = max(1, microbatches // pp)
    size, larger = divmod(microbatches, count)
    sizes = [size + (index < larger) for index in range(count)]
    groups = [range(*ends) for ends in pairwise(accumulate(sizes, initial=0))]
    return _alternate(rank, pp, chunks, groups, warmup=(chunks - 1) * sizes[0] + 2 * (pp - 1 - rank))


def zero_bubble(rank: int, pp: int, microbatches: int, chunks: int) -> Iterator[Compute]:
    """ZB-H1 (arXiv 2401.10241): 1F1B whose weight passes trail. Idles for (pp-1)(F+B-W).

    They trail by `rank` micro-batches, which brings each rank up to the pp that rank 0 holds anyway.
    Rank 0 has nothing to defer and no gradient to send, so it keeps the cheaper whole backward.
    """
    for action in one_f_one_b(rank, pp, microbatches, chunks):
        if action.kind is Pass.FORWARD or rank == 0:
            yield action
            continue
        yield Compute(Pass.BACKWARD_INPUT, rank, action.microbatch)
        if action.microbatch >= rank:
            yield Compute(Pass.BACKWARD_WEIGHT, rank, action.microbatch - rank)
    for microbatch in range(max(0, microbatches - rank), microbatches):
        yield Compute(Pass.BACKWARD_WEIGHT, rank, microbatch)


def zero_bubble_v(rank: int, pp: int, microbatches: int, chunks: int) -> Iterator[Compute]:
    """ZB-V (arXiv 2401.10241, section 6), on stages placed as a V. With F = B = W it idles only for the fill.

    That takes 2 pp - 1 micro-batches. Fewer run in the same order, with the missing ones left out.
    """
    if chunks == 1:
        yield from one_f_one_b(rank, pp, microbatches, chunks)
        return
    taken = Counter[tuple[Pass, int]]()
    for kind, stage in _v_pattern(rank, pp, max(microbatches, 2 * pp - 1)):
        microbatch = taken[kind, stage]
        taken[kind, stage] += 1
        if microbatch >= microbatches:
            continue
        if stage > 0 or kind is Pass.FORWARD:
            yield Compute(kind, stage, microbatch)
        elif kind is Pass.BACKWARD_INPUT:
            # No stage waits for stage 0's gradient, so it keeps the cheaper whole backward.
            yield Compute(Pass.BACKWARD, stage, microbatch)


def _v_pattern(rank: int, pp: int, microbatches: int) -> list[tuple[Pass, int]]:
    """The kinds and stages of a rank's passes. `down` is its stage on the way to the last rank, and `up` back."""
    down, up = V().stages_of(rank, pp, chunks=2)
    forward_down, input_down, weight_down = ((kind, down) for kind in _SPLIT_PASSES)
    forward_up, input_up, weight_up = ((kind, up) for kind in _SPLIT_PASSES)
    whole_up = [forward_up, input_up, weight_up]
    whole_down = [input_down, weight_down]
    ranks_left = pp - rank

    # Forwards fill the time until the first micro-batch is back, and then until its gradient is. Now 2 pp - 1 are live.
    pattern = [forward_down] * (2 * ranks_left - 1)
    pattern += [forward_up, forward_down] * rank
    pattern += whole_up * ranks_left
    # From here on, a forward follows each weight pass, into the memory that it frees.
    pattern += [forward_down, *whole_down, *whole_up] * (microbatches - (pp + ranks_left - 1))
    pattern += [*whole_down, *whole_up] * (ranks_left - 1)
    # The ranks before this one wait for the last gradients. Weight passes fill the time while they finish.
    pattern += [input_down, input_up] * rank
    pattern += whole_down * ranks_left
    pattern += [weight_up] * rank + [weight_down] * rank
    return pattern


def _sweep(kind: Pass, stages: Sequence[int], groups: Sequence[range]) -> list[Compute]:
    """Take one group of micro-batches after another through `stages`."""
    return [Compute(kind, stage, microbatch) for group in groups for stage in stages for microbatch in group]


def _alternate(rank: int, pp: int, chunks: int, groups: Sequence[range], warmup: int) -> Iterator[Compute]:
    """`warmup` forwards, then a forward and a backward in turn, then the backwards that remain."""
    stages = Ring().stages_of(rank, pp, chunks)
    forwards = _sweep(Pass.FORWARD, stages, groups)
    backwards = iter(_sweep(Pass.BACKWARD, stages[::-1], groups))
    yield from forwards[:warmup]
    for forward in forwards[warmup:]:
        yield forward
        yield next(backwards)
    yield from backwards
