"""`--log-norms-interval`: by layer, the norms of the trained weights, of their gradients and of a step's update."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_lite import readback
from megatron_lite.engine.batch import LocalBatch
from megatron_lite.engine.rank import RankEngine
from megatron_lite.engine.result import StepResult
from megatron_lite.optim.groups import FROZEN
from megatron_lite.optim.optimizer import sum_of_squares

# The start of a tensor's name: "decoder.layers.3", "mtp.layers.0", "decoder.final_layernorm", "embedding" or "head".
_LAYER = re.compile(r".*?layers\.\d+|(decoder\.)?[^.]+")
# Elements. It bounds what the measuring takes of the device's memory.
_PIECE_SIZE = 1 << 22


class Norms(NamedTuple):
    """L2 norms: of the weights after the step, of the gradient before clipping, and of what the step changed."""

    weight: float
    gradient: float
    update: float


class _Slice(NamedTuple):
    layer: str
    master: Tensor
    gradient: Tensor


def step_with_norms(engine: RankEngine, batch: LocalBatch) -> tuple[StepResult, dict[str, Norms]]:
    """`engine.train_step`, and each layer's norms. All ranks call this together, and it waits for the device.

    The update is the difference to a copy of the weights, so it is right for every rule. The copy is on the host.
    """
    world = engine.context.world
    device = engine.context.device
    pieces = list(_own_pieces(engine))
    everyones = world.all_gather_json(sorted({piece.layer for piece in pieces}))
    layers = sorted({layer for names in everyones for layer in names}, key=_in_order)
    squares = torch.zeros(len(layers), len(Norms._fields), dtype=torch.float64, device=device)
    weights, gradients, updates = (dict(zip(layers, column, strict=True)) for column in squares.T)

    result = engine.compute_gradients(batch)
    for piece in pieces:  # Now, since the update writes over the gradients.
        gradients[piece.layer] += sum_of_squares(piece.gradient) / result.on_device("loss_scale").square()
    engine.optimizer.offload.settle()
    copies = [piece.master.to("cpu", copy=True) for piece in pieces]
    engine.apply_gradients(result)
    engine.synchronize()  # A master in the parameters' dtype lies in the buffer that is being gathered.
    engine.optimizer.offload.settle()
    for piece, before in zip(pieces, copies, strict=True):
        after = piece.master.to(device)
        weights[piece.layer] += sum_of_squares(after)
        updates[piece.layer] += sum_of_squares(after - before.to(device))

    world.all_reduce(squares)
    rows = readback.read(squares.sqrt(), "norms by layer")
    return result, {layer: Norms(*row) for layer, row in zip(layers, rows, strict=True)}


def _own_pieces(engine: RankEngine) -> Iterator[_Slice]:
    """Flat views. Between them, the ranks yield each trained element once."""
    for segment in engine.optimizer.segments:
        if segment.treatment == FROZEN:
            continue
        masters = segment.regions(segment.master, unique=True)
        gradients = segment.regions(segment.gradient, unique=True)
        for (part, _, master), (_, _, gradient) in zip(masters, gradients, strict=True):
            match = _LAYER.match(part.name)
            layer = match[0] if match else part.name
            for pair in zip(master.view(-1).split(_PIECE_SIZE), gradient.view(-1).split(_PIECE_SIZE), strict=True):
                yield _Slice(layer, *pair)


def _in_order(layer: str) -> tuple[bool, str, int]:
    """The embedding, the numbered layers, and then the rest."""
    stem, _, number = layer.rpartition(".")
    if number.isdecimal():
        return True, stem, int(number)
    return layer != "embedding", f"~{layer}", 0
