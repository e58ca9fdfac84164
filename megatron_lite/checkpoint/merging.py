"""Turns the ranks' receipts into the index, in rounds that pass through the store and need no collective.

With n ranks there are about sqrt(n) groups of consecutive ranks, and as many parts of the index. No step reads more
than about sqrt(n) files, and the steps of a round can run at once:

1. Each rank leaves a receipt, which lists its chunks.
2. For each group: its receipts are merged, and sorted by the part that each tensor belongs to.
3. For each part: its share of every group is merged, checked and written.
4. Once: the parts' pages are joined into the catalog.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import struct
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict

from megatron_lite import storage
from megatron_lite.checkpoint import index, manifest
from megatron_lite.checkpoint.chunks import DTYPES
from megatron_lite.checkpoint.folders import side_by_side, tensor_file_name, write_error
from megatron_lite.checkpoint.index import BOUNDS, IndexPart
from megatron_lite.checkpoint.manifest import JSON, FormatError
from megatron_lite.errors import CheckpointError
from megatron_lite.layout import Box
from megatron_lite.storage import Location

NOT_SHARED = "Save to a folder on a file system that every node shares, or to an object store."

# A tensor's "order" is the first rank that wrote it, times this, plus its place among that rank's tensors.
_PLACES = 1 << 32
# Whoever waits for receipts lists their folder, which therefore stays small.
_RECEIPTS_IN_A_FOLDER = 128


def group_size(ranks: int) -> int:
    return math.isqrt(max(ranks, 1) - 1) + 1


def groups_of(ranks: Sequence[int]) -> list[Sequence[int]]:
    size = group_size(len(ranks))
    return [ranks[start : start + size] for start in range(0, len(ranks), size)]


def entry_for(tensors: dict[str, JSON], name: str, shape: list[int], dtype: str, order: int) -> JSON:
    entry = tensors.setdefault(name, {"shape": shape, "dtype": dtype, "order": order, "rows": []})
    if (entry["shape"], entry["dtype"]) != (shape, dtype):
        raise FormatError(
            f"shards of {name} disagree: {entry['dtype']}{entry['shape']}, then {dtype}{shape} "
            f"on rank {order // _PLACES}"
        )
    return entry


def order_of(rank: int, place: int) -> int:
    return rank * _PLACES + place


@contextlib.contextmanager
def reporting(path: Location) -> Iterator[None]:
    """Turn a failure to write `path` into an error that names it."""
    try:
        yield
    except OSError as error:
        raise write_error(path, error) from error
    except FormatError as error:
        raise CheckpointError(
            f"Cannot write {path}: {error}. Correct what is passed to the save, and save again."
        ) from None


class Rounds:
    """One save's rounds.

    Args:
        scratch: A folder for what passes from one round to the next.
        folder: Where the checkpoint's files go.
        final: The checkpoint's name, for errors.
    """

    def __init__(self, scratch: Location, folder: Location, final: Location) -> None:
        self.scratch = scratch
        self._folder = folder
        self._final = final
        self._has_begun = False

    def receipt(self, rank: int) -> Location:
        return self.scratch / f"receipts_{rank // _RECEIPTS_IN_A_FOLDER:05d}" / f"{rank:05d}.receipt"

    def merged_group(self, number: int) -> Location:
        return self.scratch / "groups" / f"{number:05d}.group"

    def page(self, number: int) -> Location:
        return self.scratch / "pages" / f"{number:05d}.page"

    def leave_receipt(self, rank: int, files: Mapping[str, JSON], tensors: Mapping[str, JSON]) -> None:
        self._leave(self.receipt(rank), index.pack({"files": files, "tensors": tensors}))

    def count_receipts(self) -> int:
        folders = [self.scratch / name for name in storage.names(self.scratch) if name.startswith("receipts_")]
        return sum(name.endswith(".receipt") for folder in folders for name in storage.names(folder))

    def merge_group(self, number: int, ranks: Sequence[int], parts: int) -> None:
        """Round 2. It leaves `parts + 1` offsets and then each part's share, so that a share is one ranged read."""
        self._has_begun = True
        with reporting(self._final):
            files, tensors = _merge(side_by_side(self._checked_receipt, ranks))
            shares: list[JSON] = [{"files": {}, "tensors": {}} for _ in range(parts)]
            shares[number]["files"] = files
            for name, tensor in tensors.items():
                shares[index.name_key(name) % parts]["tensors"][name] = tensor
            packed = [index.pack(share) for share in shares]
            offsets = itertools.accumulate(map(len, packed), initial=8 * (parts + 1))
            self._leave(self.merged_group(number), b"".join([struct.pack(f"<{parts + 1}Q", *offsets), *packed]))
            storage.delete(*map(self.receipt, ranks))  # Otherwise rank 0 would have to delete every rank's.

    def write_part(self, number: int, parts: int) -> None:
        """Round 3."""

        def share_of(group: int) -> JSON:
            path = self.merged_group(group)
            start, stop = struct.unpack("<2Q", _fetch(path, 8 * number, 16))
            return _unpack(_fetch(path, start, stop - start))

        with reporting(self._final):
            files, tensors = _merge(side_by_side(share_of, range(parts)))
            _check_tilings(tensors)
            contents, page, part = index.encode_part(tensors, files)
            # The reader's own checks, so that whatever is committed can be loaded.
            names = index.decode_page(index.inflate(page)).names
            if len(set(map(index.name_key, names))) < len(names):
                raise FormatError("the names of two tensors have the same hash")
            with storage.create(self._folder / index.part_file_name(number)) as file:
                file.write(contents)
            self._leave(self.page(number), json.dumps(asdict(part)).encode() + b"\n" + page)

    def finish(self, ranks: Sequence[int]) -> list[IndexPart]:
        """Round 4. A process that has had no share in the rounds before is alone, and does them all first."""
        groups = groups_of(ranks)
        if not self._has_begun:
            for number, group in enumerate(groups):
                self.merge_group(number, group, len(groups))
            for number in range(len(groups)):
                self.write_part(number, len(groups))
        parts = []
        room = index.MAX_CATALOG_BYTES
        with storage.create(self._folder / index.CATALOG) as file:
            for data in side_by_side(_fetch, [self.page(number) for number in range(len(groups))]):
                entry, _, page = data.partition(b"\n")
                room -= len(index.inflate(page, room))
                parts.append(IndexPart(**json.loads(entry)))
                file.write(page)
        return parts

    def _checked_receipt(self, rank: int) -> JSON:
        receipt = _unpack(_fetch(self.receipt(rank)))
        for name, file in receipt["files"].items():
            if (size := storage.size(self._folder / name)) != file["size"]:
                raise FormatError(f"{name} has {size:,} bytes, but {file['size']:,} were written")
        return receipt

    def _leave(self, path: Location, data: bytes) -> None:
        if not isinstance(path, storage.Url):
            path.parent.mkdir(exist_ok=True)  # Not its parents: a save that was aborted must stay so.
        storage.put(path, data, durable=False)


def have_arrived(paths: Iterable[Location]) -> bool:
    """By listing: a network file system remembers for a while that it was asked for a name and had none."""
    for folder, wanted in itertools.groupby(paths, lambda path: path.parent):
        if not isinstance(folder, storage.Url) and folder.name not in storage.names(folder.parent):
            return False
        if not {path.name for path in wanted} <= set(storage.names(folder)):
            return False
    return True


def _fetch(path: Location, start: int = 0, size: int | None = None) -> bytes:
    try:
        return storage.read(path, start, size)
    except FileNotFoundError:
        raise CheckpointError(f"{path}, which another rank wrote, is not visible here. {NOT_SHARED}") from None


def _unpack(data: bytes) -> JSON:
    return json.loads(zlib.decompress(data))


def _merge(lists: Iterable[JSON]) -> tuple[dict[str, JSON], dict[str, JSON]]:
    files: dict[str, JSON] = {}
    tensors: dict[str, JSON] = {}
    for listed in lists:
        files |= listed["files"]
        for name, tensor in listed["tensors"].items():
            entry_for(tensors, name, tensor["shape"], tensor["dtype"], tensor["order"])["rows"] += tensor["rows"]
    return files, tensors


def _check_tilings(tensors: Mapping[str, JSON]) -> None:
    # Layers and optimizer states repeat a few tilings, so each is checked once.
    checked = set()
    for name, tensor in tensors.items():
        shape = tuple(tensor["shape"])
        corners = tuple(tuple(row[BOUNDS:]) for row in tensor["rows"])
        if (key := (shape, tensor["dtype"], corners)) not in checked:
            boxes = [Box(bounds[: len(shape)], bounds[len(shape) :]) for bounds in corners]
            homes = [tensor_file_name(row[index.RANK]) for row in tensor["rows"]]
            manifest.check_tiling(name, shape, DTYPES[tensor["dtype"]], boxes, homes)
            checked.add(key)
