"""Reads `--ckpt-format torch_dist`: an index of global tensors, whose chunks are archives inside .distcp files."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megatron_lite.config import TransformerConfig
from megatron_lite.convert.megatron.archive import Archive, DiskTensor, naturals, reading
from megatron_lite.convert.megatron.folders import COMMON_FILE, INDEX_FILE
from megatron_lite.convert.megatron.names import EXPERT, LAYER, Piece, Pieces, weight_name
from megatron_lite.convert.megatron.pickles import MAX_PICKLE_BYTES, fields_of, read_pickle

# From megatron-core 0.19, this entry replaces the common file.
_COMMON_ENTRY = "common_state/shard_0_1"
# The state of a run, which an import does not carry. Every other tensor must find its place in the model.
_RUN_STATE = re.compile(r"(chained_\d+\.)*(optimizer|opt_param_scheduler|rng_state|rerun_state_machine)")


class DistFormat:
    """`common` is what was saved beside the sharded tensors, such as `args`.

    `packed` tells that it lies among them, as it does from megatron-core 0.19.
    """

    name = "torch_dist"

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._index = folder / INDEX_FILE
        with reading(self._index):
            if self._index.stat().st_size > MAX_PICKLE_BYTES:
                raise ValueError(f"it exceeds the limit of {MAX_PICKLE_BYTES:,} bytes")
            metadata = fields_of(read_pickle(self._index.read_bytes()))
            self._entries = fields_of(metadata["state_dict_metadata"])
            self._places: dict[tuple[str, tuple[int, ...]], dict[str, Any]] = {}
            for index, place in metadata["storage_data"].items():
                key = fields_of(index)["fqn"]
                offset = fields_of(index).get("offset")
                if isinstance(key, str):
                    self._places[key, naturals(offset or ())] = fields_of(place)
            self.packed = _COMMON_ENTRY in self._entries
            archive = self._open(_COMMON_ENTRY, ()) if self.packed else Archive(folder / COMMON_FILE)
        with reading(archive.path):
            self.common = fields_of(archive.content[0] if isinstance(archive.content, list) else archive.content)

    def _open(self, key: str, offset: tuple[int, ...]) -> Archive:
        place = self._places[key, offset]
        file_name = place["relative_path"]
        if Path(file_name).name != file_name or file_name == "..":
            raise ValueError(f"it places {key} in {file_name!r}, outside its folder")
        if place.get("transform_descriptors"):
            raise ValueError(f"{key} is stored compressed")
        return Archive(self._folder / file_name, *naturals([place["offset"], place["length"]]))

    def pieces(self, config: TransformerConfig) -> Pieces:
        pieces: Pieces = {}
        with reading(self._index):
            for key, entry in self._entries.items():
                name = weight_name(key)
                if name is None or _RUN_STATE.match(name) or not entry.name.endswith("TensorStorageMetadata"):
                    continue
                size = naturals(fields_of(entry)["size"])
                for chunk in map(fields_of, fields_of(entry)["chunks"]):
                    start = naturals(chunk["offsets"])
                    shape = naturals(chunk["sizes"])
                    if 0 in shape:
                        continue
                    archive = self._open(key, start)
                    tensor = archive.tensor(archive.content, key)
                    if tensor.shape != shape or not len(shape) == len(start) == len(size):
                        raise ValueError(f"a chunk of {key} is not of the shape that it lists")
                    for weight, piece in _unstack(name, size, start, tensor):
                        pieces.setdefault(weight, {}).setdefault(piece.start, piece)
        return pieces


def _unstack(
    name: str, size: tuple[int, ...], start: tuple[int, ...], tensor: DiskTensor
) -> Iterator[tuple[str, Piece]]:
    """A number that a key lacks is a leading axis: the layer's first, then the expert's."""
    for stem, number in (("decoder.layers.", LAYER), (".mlp.experts.", EXPERT)):
        if stem in name and not number.search(name):
            if len(size) < 2:
                raise ValueError(f"{name} has too few axes")
            for index in range(tensor.shape[0]):
                numbered = name.replace(stem, f"{stem}{start[0] + index}.", 1)
                yield from _unstack(numbered, size[1:], start[1:], tensor.select(index))
            return
    # With singleton_local_shards, the halves of a gated weight have keys of their own.
    if name.endswith("_v"):
        start = (size[0] + start[0], *start[1:])
    yield name.removesuffix("_w").removesuffix("_v"), Piece(start, tensor)
