"""The encoding of format version 2's index, and of the manifest that lists its parts.

Each tensor belongs to one part, by the hash of its name. A part's file holds a table of chunks for each of its tensors,
and then a list of tensor files. A part's page of the catalog names its tensors, and has each table's checksum.
"""

from __future__ import annotations

import json
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import NamedTuple

import numpy as np
import torch
import xxhash

from megatron_lite.checkpoint import manifest
from megatron_lite.checkpoint.chunks import checksum
from megatron_lite.checkpoint.manifest import JSON, FileInfo, FormatError, check_checksum, check_integer, check_type

CATALOG = "catalog.bin"
# Both as stored and once inflated. It is about two million tensors.
MAX_CATALOG_BYTES = 256 << 20
MAX_TABLE_ROWS = 1 << 24
MAX_PARTS = 1 << 12

# A row of a table: these, then the box's start, then its stop.
RANK, HEADER_SIZE, OFFSET, CHECKSUM, BOUNDS = range(5)
WORD = np.dtype("<u8")


@dataclass(frozen=True, kw_only=True)
class IndexPart:
    """The manifest's entry for one part of the index.

    Attributes:
        tables_size, list_size: The bytes of its file: first the tables, then the list of tensor files.
        page_size: The bytes of its page in the catalog, where the pages lie end to end.
        files, file_bytes: How many tensor files it lists, and their total size.
    """

    tables_size: int
    list_size: int
    list_checksum: str
    page_size: int
    page_checksum: str
    files: int
    file_bytes: int

    @property
    def size(self) -> int:
        return self.tables_size + self.list_size


@dataclass(frozen=True, kw_only=True)
class Root:
    """A manifest of version 2. `folder` is the subfolder that holds every other file, or "" if they lie beside it."""

    iteration: int
    folder: str
    metadata: dict[str, JSON]
    extras: dict[str, FileInfo]
    parts: list[IndexPart]


class Page(NamedTuple):
    """A page of the catalog. After `kinds`, the distinct shapes and dtypes, each field has a value for each tensor."""

    kinds: list[tuple[tuple[int, ...], torch.dtype]]
    names: list[str]
    kind: np.ndarray
    rows: np.ndarray
    order: np.ndarray
    checksums: np.ndarray


def part_file_name(number: int) -> str:
    return f"index_{number:05d}.bin"


def is_reserved(name: str) -> bool:
    """Whether the format has its own use for a file of this name."""
    return name in (manifest.MANIFEST, CATALOG) or bool(re.fullmatch(r"index_\d+\.bin|rank_\d+\.safetensors", name))


def name_key(name: str) -> int:
    """63 bits, which suit a signed array."""
    return xxhash.xxh3_64_intdigest(name.encode(errors="surrogatepass")) >> 1


def row_bytes(shape: Sequence[int]) -> int:
    return (BOUNDS + 2 * len(shape)) * WORD.itemsize


def pack(value: JSON) -> bytes:
    return zlib.compress(json.dumps(value, separators=(",", ":")).encode(), 3)


def inflate(data: bytes, limit: int = MAX_CATALOG_BYTES) -> bytes:
    inflater = zlib.decompressobj()
    try:
        text = inflater.decompress(data, limit + 1)
    except zlib.error as error:
        raise FormatError(f"it cannot be inflated ({error})") from None
    if len(text) > limit:
        raise FormatError(f"it inflates to more than the limit of {MAX_CATALOG_BYTES:,} bytes")
    if not inflater.eof or inflater.unused_data:
        raise FormatError("its compressed data ends in the wrong place")
    return text


def encode_part(tensors: Mapping[str, JSON], files: Mapping[str, JSON]) -> tuple[bytes, bytes, IndexPart]:
    """A part's file, its page and its entry. Each tensor has a "shape", a "dtype", an "order" and "rows"."""
    tables = [np.array(tensor["rows"], dtype=WORD).tobytes() for tensor in tensors.values()]
    kinds: dict[tuple[tuple[int, ...], str], int] = {}
    kind = [kinds.setdefault((tuple(tensor["shape"]), tensor["dtype"]), len(kinds)) for tensor in tensors.values()]
    page = pack(
        {
            "kinds": [{"shape": shape, "dtype": dtype} for shape, dtype in kinds],
            "names": list(tensors),
            "kind": kind,
            "rows": [len(tensor["rows"]) for tensor in tensors.values()],
            "order": [tensor["order"] for tensor in tensors.values()],
            "checksums": "".join(map(checksum, tables)),
        }
    )
    file_list = json.dumps(files, separators=(",", ":")).encode()
    part = IndexPart(
        tables_size=sum(map(len, tables)),
        list_size=len(file_list),
        list_checksum=checksum(file_list),
        page_size=len(page),
        page_checksum=checksum(page),
        files=len(files),
        file_bytes=sum(file["size"] for file in files.values()),
    )
    return b"".join([*tables, file_list]), page, part


def decode_page(text: bytes) -> Page:
    """`text` has been inflated. Every rank does this for every tensor, so each check takes a whole column at once."""
    page = check_type(manifest.load_json(text), dict, "a page")
    kinds = check_type(page.get("kinds"), list, '"kinds"')
    names = check_type(page.get("names"), list, '"names"')
    for name in names:
        manifest.check_name(name)

    def column(title: str, limit: int) -> np.ndarray:
        values = check_type(page.get(title), list, f'"{title}"')
        are_integers = len(values) == len(names) and set(map(type, values)) <= {int}
        if not are_integers or (values and not 0 <= min(values) <= max(values) <= limit):
            raise FormatError(f'"{title}" does not give each tensor an integer from 0 to {limit}')
        return np.array(values, dtype=np.int64)

    checksums = check_type(page.get("checksums"), str, '"checksums"')
    if len(checksums) != 16 * len(names) or not re.fullmatch("[0-9a-f]*", checksums):
        raise FormatError('"checksums" does not give each tensor 16 hexadecimal digits')
    return Page(
        kinds=[manifest.decode_shape_and_dtype("a tensor", entry) for entry in kinds],
        names=names,
        kind=column("kind", len(kinds) - 1),
        rows=column("rows", MAX_TABLE_ROWS),
        order=column("order", manifest.MAX_INTEGER),
        checksums=np.frombuffer(bytes.fromhex(checksums), dtype=">u8"),
    )


def encode_root(iteration: int, folder: str, metadata: JSON, extras: JSON, parts: Sequence[IndexPart]) -> bytes:
    entries = {part_file_name(number): asdict(part) for number, part in enumerate(parts)}
    fields = {"format_version": 2, "iteration": iteration, "folder": folder}
    return manifest.dump(fields, {"metadata": metadata, "extras": extras, "index": entries})


def decode_root(data: bytes, document: Mapping[str, JSON]) -> Root:
    """`document` is what `manifest.parse` made of `data`."""
    if (folder := document.get("folder")) != "":
        manifest.check_path(folder)
    root = Root(
        iteration=check_integer(document.get("iteration"), "the iteration"),
        folder=str(folder),
        metadata=manifest.plain_metadata(manifest.section(document, "metadata")),
        extras=manifest.decode_files(manifest.section(document, "extras"), "size"),
        parts=list(_parts(manifest.section(document, "index"))),
    )
    if (size := sum(part.page_size for part in root.parts)) > MAX_CATALOG_BYTES:
        raise FormatError(f"the catalog has {size:,} bytes, over the limit of {MAX_CATALOG_BYTES:,}")
    manifest.check_own_checksum(data, document)
    return root


def _parts(entries: Mapping[str, JSON]) -> Iterator[IndexPart]:
    if len(entries) > MAX_PARTS:
        raise FormatError(f"the index has {len(entries):,} parts, over the limit of {MAX_PARTS:,}")
    for name in map(part_file_name, range(len(entries))):
        entry = check_type(entries.get(name), dict, f"the entry for {name}")
        counts = ("tables_size", "list_size", "page_size", "files", "file_bytes")
        values: dict[str, JSON] = {key: check_integer(entry.get(key), f"the {key} of {name}") for key in counts}
        values |= {key: check_checksum(entry.get(key), name) for key in ("list_checksum", "page_checksum")}
        if values["list_size"] > MAX_CATALOG_BYTES:
            raise FormatError(f"the list of files in {name} is over the limit of {MAX_CATALOG_BYTES:,} bytes")
        yield IndexPart(**values)
