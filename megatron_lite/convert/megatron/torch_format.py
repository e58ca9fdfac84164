"""Reads `--ckpt-format torch`: one archive for each model-parallel rank, numbered from its own first layer."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from megatron_lite.config import TransformerConfig
from megatron_lite.convert.megatron.archive import Archive, DiskTensor, reading
from megatron_lite.convert.megatron.names import EMBEDDING, EXPERT, HEAD, LAYER, Piece, Pieces, weight_name
from megatron_lite.convert.megatron.pickles import fields_of
from megatron_lite.errors import CheckpointError

MAX_NESTING = 8
_RANK_FOLDER = re.compile(r"mp_rank_\d{2,9}(_\d{3,9}){0,2}")
# Some releases put the model in the second file when the optimizer is distributed.
_FILES = ("model_optim_rng.pt", "model_rng.pt")


class _Rank(NamedTuple):
    tp: int
    pp: int
    ep: int


class TorchFormat:
    """`common` is what every rank saved beside its weights, such as `args`."""

    name = "torch"

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._ranks = sorted(path for path in folder.glob("mp_rank_*") if _RANK_FOLDER.fullmatch(path.name))
        if not self._ranks:
            raise CheckpointError(f"{folder} has no folder such as mp_rank_00. Copy the whole checkpoint.")
        first = _open(self._ranks[0])
        with reading(first.path):
            self.common = fields_of(first.content)
            args = fields_of(self.common.get("args") or {})
            self._sizes = {
                axis: args.get(f"{axis}_parallel_size")
                for axis in ("tensor_model", "pipeline_model", "expert_model", "expert_tensor")
            }
            if not all(size is None or (type(size) is int and size > 0) for size in self._sizes.values()):
                raise ValueError("a parallel size in its args is not a positive integer")

    def pieces(self, config: TransformerConfig) -> Pieces:
        ranks = {self._rank_of(folder, config): folder for folder in self._ranks}
        tp, pp, ep = (
            self._sizes[f"{axis}_model"] or 1 + max(rank[index] for rank in ranks)
            for index, axis in enumerate(("tensor", "pipeline", "expert"))
        )
        self._check_present(set(ranks), tp, pp, ep)
        etp = self._sizes["expert_tensor"] or tp
        local_experts = (config.num_moe_experts or 0) // ep
        stages: dict[tuple[int, int], list[tuple[_Rank, str, DiskTensor]]] = {}
        for rank, folder in ranks.items():
            archive = _open(folder)
            with reading(archive.path):
                for chunk, name, tensor in _tensors(archive, local_experts):
                    stages.setdefault((chunk, rank.pp), []).append((rank, name, tensor))

        # Counting each stage's layers serves uneven and custom splits alike.
        pieces: Pieces = {}
        first_layer = 0
        for _, entries in sorted(stages.items()):
            for rank, name, tensor in entries:
                index, ways = (rank.tp % etp, etp) if EXPERT.search(name) else (rank.tp, tp)
                name = _shifted(EXPERT, _shifted(LAYER, name, first_layer), rank.ep * local_experts)
                for piece in _place(name, tensor, index, ways, config.gated_linear_unit):
                    pieces.setdefault(name, {}).setdefault(piece.start, piece)
            first_layer += max((int(found[0]) + 1 for _, key, _ in entries if (found := LAYER.search(key))), default=0)
        return pieces

    def _rank_of(self, folder: Path, config: TransformerConfig) -> _Rank:
        tp, *rest = map(int, folder.name.split("_")[2:])
        # A lone suffix is the pipeline rank if there is a pipeline, and otherwise the expert rank.
        stages = self._sizes["pipeline_model"]
        if len(rest) == 1 and (stages == 1 or (stages is None and config.expert_model_parallel_size > 1)):
            rest.insert(0, 0)
        return _Rank(tp, *[*rest, 0, 0][:2])

    def _check_present(self, ranks: set[_Rank], tp: int, pp: int, ep: int) -> None:
        for kind, size, index in (("tensor", tp, 0), ("expert", ep, 2)):
            present = {(rank.pp, rank[index]) for rank in ranks}
            for stage, other in ((stage, other) for stage in range(pp) for other in range(size)):
                if (stage, other) not in present:
                    raise CheckpointError(
                        f"{self._folder} was saved at TP {tp}, PP {pp} and EP {ep}, but has no mp_rank folder for "
                        f"{kind} rank {other} of pipeline rank {stage}. Copy every rank's folder."
                    )


def _open(folder: Path) -> Archive:
    return Archive(next((folder / name for name in _FILES if (folder / name).exists()), folder / _FILES[0]))


def _shifted(number: re.Pattern[str], name: str, by: int) -> str:
    return number.sub(lambda found: str(int(found[0]) + by), name)


def _flatten(state: Any, prefix: str, seen: set[int], depth: int = 0) -> Iterator[tuple[str, Any]]:
    if depth > MAX_NESTING or id(state) in seen:
        raise ValueError(f"its model repeats itself, or is nested more than {MAX_NESTING} deep")
    seen.add(id(state))
    for key, value in state.items():
        if isinstance(value, dict):
            yield from _flatten(value, prefix + key + ".", seen, depth + 1)
        elif value is not None:
            yield prefix + key, value


def _tensors(archive: Archive, local_experts: int) -> Iterator[tuple[int, str, DiskTensor]]:
    """Each weight's virtual stage, local name and shard."""
    content = fields_of(archive.content)
    keys = list(itertools.takewhile(content.__contains__, map("model{}".format, itertools.count()))) or ["model"]
    for chunk, model in enumerate(keys):
        for key, value in _flatten(content[model], "", set()):
            if (name := weight_name(key)) is None:
                continue
            tensor = archive.tensor(value, key)
            if not name.endswith((".experts.weight1", ".experts.weight2")) or not local_experts:
                yield chunk, name, tensor
                continue
            # The older grouped GEMM holds its experts' [in, out] matrices back to back, whatever its shape says.
            rows, columns = tensor.shape
            if tensor.strides != (columns, 1):
                raise ValueError(f"{key} is not contiguous")
            first = name.endswith("1")
            inputs, outputs = (rows, columns // local_experts) if first else (rows // local_experts, columns)
            stack = replace(tensor, shape=(local_experts, outputs, inputs), strides=(inputs * outputs, 1, outputs))
            for expert in range(local_experts):
                yield chunk, f"{name.rpartition('.')[0]}.{expert}.linear_fc{name[-1]}.weight", stack.select(expert)


def _place(name: str, tensor: DiskTensor, index: int, ways: int, gated: bool) -> list[Piece]:
    """Where shard `index` of `ways` lies in its weight."""
    rows, *others = tensor.shape
    rest = (0,) * len(others)
    if gated and ".linear_fc1." in name:  # A shard is [its gate; its up], and the weight is [all gate; all up].
        half = rows // 2
        return [
            Piece((index * half, *rest), tensor.rows(0, half)),
            Piece(((ways + index) * half, *rest), tensor.rows(half, rows)),
        ]
    if name in (EMBEDDING, HEAD) or ".linear_qkv." in name or ".linear_fc1." in name:
        return [Piece((index * rows, *rest), tensor)]
    if name.endswith((".linear_proj.weight", ".linear_fc2.weight")) and len(others) == 1:
        return [Piece((0, index * others[0]), tensor)]
    return [Piece((0, *rest), tensor)]
