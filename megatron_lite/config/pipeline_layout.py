"""Reads Megatron-LM's notation for the stages of a pipeline, as in "Et*3|(tt|)*6mL"."""

from __future__ import annotations

import re
from typing import NamedTuple

from megatron_lite.architecture.syntax import MAX_LAYERS

_ITEM = re.compile(r"(?:\(((?:[EtmL|](?:\*\d{1,6})?)+)\)|([EtmL|]))(?:\*(\d{1,6}))?")
_NOTATION = (
    "write E for the embedding, t for each layer, m for each MTP layer and L for the loss, in that order. | ends a "
    'stage, and * repeats a letter or a bracket, as in "Et*3|(tt|)*6mL"'
)


class PipelineLayout(NamedTuple):
    """`layers` counts those of each virtual stage. `mtp_is_apart` says that MTP is not on the last one."""

    layers: tuple[int, ...]
    mtp_layers: int
    mtp_is_apart: bool


def parse_pipeline_layout(text: str) -> PipelineLayout:
    # Commas only help the eye. Scripts escape the rest for a shell, once or twice.
    letters = _unroll(re.sub(r"""[,\\"'\s]""", "", text))
    if not re.fullmatch("Et*m*L", letters.replace("|", "")):
        raise ValueError(_NOTATION)
    stages = letters.split("|")
    if "E" not in stages[0] or "L" not in stages[-1]:
        raise ValueError("E belongs in the first stage, and L in the last")
    mtp_layers = letters.count("m")
    return PipelineLayout(tuple(stage.count("t") for stage in stages), mtp_layers, stages[-1].count("m") < mtp_layers)


def _unroll(text: str) -> str:
    letters = ""
    position = 0
    while position < len(text):
        item = _ITEM.match(text, position)
        if not item:
            raise ValueError(_NOTATION)
        unit = item[2] or _unroll(item[1])
        count = int(item[3] or 1)
        if len(letters) + len(unit) * count > 2 * MAX_LAYERS:
            raise ValueError(f"a model has fewer than {MAX_LAYERS:,} layers and stages")
        letters += unit * count
        position = item.end()
    return letters
