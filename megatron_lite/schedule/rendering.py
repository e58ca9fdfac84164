"""A timeline as text."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import fmean

from megatron_lite.schedule.actions import Pass
from megatron_lite.schedule.simulator import Span, Timeline

_LETTERS = {Pass.FORWARD: "F", Pass.BACKWARD: "B", Pass.BACKWARD_INPUT: "I", Pass.BACKWARD_WEIGHT: "W"}
_MEANINGS = {
    Pass.FORWARD: "forward",
    Pass.BACKWARD: "backward",
    Pass.BACKWARD_INPUT: "input gradients",
    Pass.BACKWARD_WEIGHT: "weight gradients",
}
_CUT = " ~ "
_MIN_COLUMNS = 16
_MAX_ZOOM = 4


def render(timeline: Timeline, width: int = 100) -> str:
    """One line of at most `width` characters for each rank, then a legend.

    A step too long to give each forward a column loses its middle, which only repeats: the bubbles
    are at the ends.
    """
    pp = len(timeline.spans)
    makespan = timeline.makespan
    spans = [span for row in timeline.spans for span in row]
    peaks = timeline.peak_activations
    heads = [f"rank {rank:>{len(str(pp - 1))}} |" for rank in range(pp)]
    tails = [
        f"| idle {idle / makespan:>z3.0%}, live {peak:>{len(str(max(peaks)))}}"
        for idle, peak in zip(timeline.idle, peaks, strict=True)
    ]
    columns = max(_MIN_COLUMNS, width - len(heads[0]) - max(map(len, tails)))

    forward = fmean(end - start for action, start, end in spans if action.kind is Pass.FORWARD)
    # A whole number of columns for each forward keeps equal passes equally wide.
    zoom = min(_MAX_ZOOM, int(columns * forward / makespan))
    scale = max(1, zoom) / forward
    # Numbers on some passes and not on others would be harder to read than none.
    numbered = zoom > len(str(max(span.action.microbatch for span in spans)))
    rows = [_draw(row, pp, scale, numbered=numbered).ljust(round(makespan * scale), ".") for row in timeline.spans]

    kinds = {span.action.kind for span in spans}
    legend = [", ".join(f"{_LETTERS[kind]} {_MEANINGS[kind]}" for kind in Pass if kind in kinds) + ", . idle"]
    if any(span.action.stage >= pp for span in spans):
        legend.append("lower case: odd chunks")
    if len(rows[0]) > columns:
        kept = (columns - len(_CUT)) // 2
        legend.append(f"~ {1 - 2 * kept / len(rows[0]):.0%} of the step left out")
        rows = [row[:kept] + _CUT + row[-kept:] for row in rows]
    legend.append("live: most activations held at once")
    lines = [head + row + tail for head, row, tail in zip(heads, rows, tails, strict=True)]
    joined = "; ".join(legend)
    return "\n".join(lines + ([joined] if len(joined) <= width else legend))


def _draw(spans: Sequence[Span], pp: int, scale: float, *, numbered: bool) -> str:
    cells: list[str] = []
    for (kind, stage, microbatch), start, end in spans:
        cells += "." * (round(start * scale) - len(cells))
        room = round(end * scale) - len(cells)
        letter = _LETTERS[kind].lower() if stage // pp % 2 else _LETTERS[kind]
        label = f"{letter}{microbatch}"
        cells += (label if numbered and len(label) <= room else letter).ljust(room, "-")[:room]
    return "".join(cells)
