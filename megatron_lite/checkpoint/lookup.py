"""Finds a checkpoint's tensors, and the chunks that a box touches, in either version of the format."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import TypeVar

import numpy as np
import torch

from megatron_lite import storage
from megatron_lite.checkpoint import index, manifest
from megatron_lite.checkpoint.chunks import checksum
from megatron_lite.checkpoint.damage import blaming, check_size, read_checked
from megatron_lite.checkpoint.folders import side_by_side, tensor_file_name
from megatron_lite.checkpoint.index import BOUNDS, CATALOG, IndexPart, Page, part_file_name
from megatron_lite.checkpoint.manifest import Chunk, FileInfo, FormatError, Manifest, TensorInfo
from megatron_lite.checkpoint.tiling import find_tiling_fault
from megatron_lite.layout import Box
from megatron_lite.storage import Location

# Up to this many chunks, a loop finds those that a box touches sooner than numpy does.
_FEW_CHUNKS = 8
# Up to this many tensor files, opening checks the size of each.
FEW_FILES = 16

_ENTRY = np.dtype([("kind", "i4"), ("rows", "i4"), ("part", "i2"), ("offset", "i8"), ("checksum", "u8")])
Value = TypeVar("Value")


class WholeIndex:
    """Version 1: the manifest lists every chunk."""

    def __init__(self, contents: Manifest) -> None:
        self.tensors: Mapping[str, TensorInfo] = contents.tensors
        self.shapes: Mapping[str, tuple[int, ...]] = {name: info.shape for name, info in contents.tensors.items()}
        self.files = contents.files
        self.file_bytes = sum(info.size for info in self.files.values())
        self.index_bytes = 0
        self._bounds: dict[str, np.ndarray] = {}

    def sizes_to_check(self) -> dict[str, int]:
        """The files whose sizes opening checks."""
        return {name: info.size for name, info in self.files.items()}

    def touched(self, name: str, box: Box) -> list[tuple[Chunk, int]]:
        """Each chunk that shares elements with `box`, and where in its file it starts."""
        chunks = self.tensors[name].chunks
        if len(chunks) > _FEW_CHUNKS:
            if name not in self._bounds:
                self._bounds[name] = np.array([(chunk.box.start, chunk.box.stop) for chunk in chunks])
            bounds = self._bounds[name]
            near = ((bounds[:, 0] < box.stop) & (bounds[:, 1] > box.start)).all(axis=1)
            chunks = tuple(chunks[position] for position in np.flatnonzero(near))
        return [(chunk, self.files[chunk.file].checked + chunk.offset) for chunk in chunks if chunk.box.intersect(box)]

    def verified_tensors(self) -> Mapping[str, TensorInfo]:
        """Every tensor with its chunks, after a check of all the index."""
        return self.tensors


class PartedIndex:
    """Version 2: the catalog is read at once, and a tensor's table of chunks only when it is needed.

    A large MoE has over 100,000 tensors, whose names alone would take 20 MiB as strings. So they stay compressed, and a
    tensor is found by the hash of its name.
    """

    def __init__(self, folder: Location, parts: Sequence[IndexPart]) -> None:
        self._folder = folder
        self._parts = parts
        self._read_ahead = storage.ReadAhead()
        self._kinds: list[tuple[tuple[int, ...], torch.dtype]] = []
        self._last_table: tuple[str, np.ndarray] | None = None
        catalog_bytes = sum(part.page_size for part in parts)
        self.file_bytes = sum(part.file_bytes for part in parts)
        self.index_bytes = catalog_bytes + sum(part.size for part in parts)
        check_size(folder / CATALOG, catalog_bytes)
        with blaming(folder / CATALOG):
            self._catalog = storage.read(folder / CATALOG, 0, catalog_bytes) if parts else b""
            self._keys, self._entries = self._read_catalog()

    @property
    def tensors(self) -> Mapping[str, TensorInfo]:
        return _ByName(self, self._tensor)

    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]:
        return _ByName(self, self._shape)

    @cached_property
    def files(self) -> dict[str, FileInfo]:
        numbers = [number for number, part in enumerate(self._parts) if part.files]
        return {name: info for files in side_by_side(self._files_in, numbers) for name, info in files.items()}

    def __len__(self) -> int:
        return len(self._keys)

    def names(self) -> Iterator[str]:
        """In the order in which they were first written, by rank."""
        pages = list(self._pages())
        names = [name for page in pages for name in page.names]
        order = np.concatenate([np.empty(0, np.int64), *(page.order for page in pages)])
        return map(names.__getitem__, order.argsort(kind="stable").tolist())

    def sizes_to_check(self) -> dict[str, int]:
        if sum(part.files for part in self._parts) > FEW_FILES:
            return {}
        sizes = {part_file_name(number): part.size for number, part in enumerate(self._parts[:FEW_FILES])}
        return sizes | {name: info.size for name, info in self.files.items()}

    def touched(self, name: str, box: Box) -> list[tuple[Chunk, int]]:
        shape, dtype = self._kinds[self._entry(name)["kind"]]
        table = self._table(name)
        starts = table[:, BOUNDS : BOUNDS + len(shape)]
        stops = table[:, BOUNDS + len(shape) :]
        near = (starts < np.array(box.stop, index.WORD)) & (stops > np.array(box.start, index.WORD))
        found = [_chunk(row, len(shape)) for row in table[near.all(axis=1)].tolist()]
        with blaming(self._file_of(name)):
            for chunk, _ in found:
                manifest.check_chunk_box(name, shape, dtype, chunk.box)
            shared = [overlap.relative_to(box) for chunk, _ in found if (overlap := chunk.box.intersect(box))]
            if find_tiling_fault(box.shape, shared):
                raise FormatError(f"the chunks of {name} do not cover {box} exactly once")
        return found if box.numel else []

    def verified_tensors(self) -> Mapping[str, TensorInfo]:
        self._read_ahead = storage.ReadAhead()  # What was fetched before says nothing of the files as they are.
        for number, part in enumerate(self._parts):
            check_size(self._folder / part_file_name(number), part.size)
            self._files_in(number)
        tensors = {}
        for name in self.names():
            info = self._tensor(name)
            tensors[name] = TensorInfo(info.shape, info.dtype, info.chunks)
            with blaming(self._file_of(name)):
                for rank, header_size in self._table(name)[:, [index.RANK, index.HEADER_SIZE]].tolist():
                    file = self.files.get(tensor_file_name(rank))
                    if file is None or file.checked != header_size:
                        raise FormatError(f"a chunk of {name} is in no file that the index lists")
        with blaming(self._folder / CATALOG):
            manifest.check_offsets(self.files, tensors)
        return tensors

    def _pages(self) -> Iterator[Page]:
        start = 0
        room = index.MAX_CATALOG_BYTES
        for number, part in enumerate(self._parts):
            data = self._catalog[start : start + part.page_size]
            if checksum(data) != part.page_checksum:
                raise FormatError(f"its page {number} fails its checksum")
            text = index.inflate(data, room)
            start += part.page_size
            room -= len(text)
            yield index.decode_page(text)

    def _read_catalog(self) -> tuple[np.ndarray, np.ndarray]:
        """The sorted hashes of the names, and an entry for each."""
        all_keys = [np.empty(0, np.int64)]
        all_entries = [np.empty(0, _ENTRY)]
        kinds: dict[tuple[tuple[int, ...], torch.dtype], int] = {}
        tensor_bytes = 0
        for number, page in enumerate(self._pages()):
            sizes = np.array([index.row_bytes(shape) for shape, _ in page.kinds], np.int64)[page.kind] * page.rows
            if sizes.sum() != self._parts[number].tables_size:
                raise FormatError(f"the tables of its page {number} do not fill {part_file_name(number)}")
            entries = np.empty(len(page.names), _ENTRY)
            entries["kind"] = np.array([kinds.setdefault(kind, len(kinds)) for kind in page.kinds])[page.kind]
            entries["rows"] = page.rows
            entries["part"] = number
            entries["offset"] = sizes.cumsum() - sizes
            entries["checksum"] = page.checksums
            all_entries.append(entries)
            all_keys.append(np.fromiter(map(index.name_key, page.names), np.int64, len(page.names)))
            for (shape, dtype), count in zip(page.kinds, np.bincount(page.kind).tolist(), strict=False):
                tensor_bytes += count * math.prod(shape) * dtype.itemsize
        if tensor_bytes > self.file_bytes:
            raise FormatError(f"its tensors take {tensor_bytes:,} bytes, but their files have {self.file_bytes:,}")
        self._kinds = list(kinds)
        keys = np.concatenate(all_keys)
        order = keys.argsort()
        keys = keys[order]
        if (keys[1:] == keys[:-1]).any():
            raise FormatError("it lists a tensor twice")
        return keys, np.concatenate(all_entries)[order]

    def _entry(self, name: str) -> np.void:
        key = index.name_key(name) if isinstance(name, str) else -1
        position = self._keys.searchsorted(key)
        if position == len(self._keys) or self._keys[position] != key:
            raise KeyError(name)
        return self._entries[position]

    def _shape(self, name: str) -> tuple[int, ...]:
        return self._kinds[self._entry(name)["kind"]][0]

    def _tensor(self, name: str) -> TensorInfo:
        shape, dtype = self._kinds[self._entry(name)["kind"]]
        return _ListedTensor(shape, dtype, partial(self._chunks, name, shape, dtype))

    def _file_of(self, name: str) -> Location:
        return self._folder / part_file_name(int(self._entry(name)["part"]))

    def _table(self, name: str) -> np.ndarray:
        """The last one is kept, since the reads of one tensor tend to follow one another."""
        last = self._last_table
        if last is not None and last[0] == name:
            return last[1]
        kind, rows, _, offset, expected = self._entry(name).item()
        width = index.row_bytes(self._kinds[kind][0])
        what = f"the table of {name}"
        data = read_checked(self._file_of(name), offset, rows * width, f"{expected:016x}", what, self._read_ahead)
        table = np.frombuffer(data, index.WORD).reshape(rows, width // index.WORD.itemsize)
        if (table[:, [index.HEADER_SIZE, index.OFFSET]] >= 1 << 61).any():
            with blaming(self._file_of(name)):
                raise FormatError(f"a chunk of {name} lies beyond the end of any file")
        self._last_table = (name, table)
        return table

    def _chunks(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> tuple[Chunk, ...]:
        chunks = tuple(_chunk(row, len(shape))[0] for row in self._table(name).tolist())
        with blaming(self._file_of(name)):
            manifest.check_tiling(name, shape, dtype, [chunk.box for chunk in chunks], [chunk.file for chunk in chunks])
        return chunks

    def _files_in(self, number: int) -> dict[str, FileInfo]:
        part = self._parts[number]
        path = self._folder / part_file_name(number)
        what = "the list of files"
        data = read_checked(path, part.tables_size, part.list_size, part.list_checksum, what, self._read_ahead)
        with blaming(path):
            entries = manifest.check_type(manifest.load_json(data), dict, what)
            files = manifest.decode_files(entries, "header_size")
            if (len(files), sum(info.size for info in files.values())) != (part.files, part.file_bytes):
                raise FormatError("its list of files is not the one that the manifest describes")
        return files


def _chunk(row: list[int], dimensions: int) -> tuple[Chunk, int]:
    rank, header_size, offset, digest, *bounds = row
    box = Box(tuple(bounds[:dimensions]), tuple(bounds[dimensions:]))
    return Chunk(tensor_file_name(rank), offset, box, f"{digest:016x}"), header_size + offset


class _ListedTensor(TensorInfo):
    """Reads its chunks from the index when they are first asked for."""

    _load: Callable[[], tuple[Chunk, ...]]

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, load: Callable[[], tuple[Chunk, ...]]) -> None:
        vars(self).update(shape=shape, dtype=dtype, _load=load)  # The class is frozen.

    @cached_property
    def chunks(self) -> tuple[Chunk, ...]:
        return self._load()


class _ByName(Mapping[str, Value]):
    def __init__(self, catalog: PartedIndex, value_of: Callable[[str], Value]) -> None:
        self._catalog = catalog
        self._value_of = value_of

    def __getitem__(self, name: str) -> Value:
        return self._value_of(name)

    def __iter__(self) -> Iterator[str]:
        return self._catalog.names()

    def __len__(self) -> int:
        return len(self._catalog)
