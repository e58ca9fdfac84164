"""The manifest's encoding, and the limits and checks that hold in every version of the format."""

from __future__ import annotations

import itertools
import json
import math
import re
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch

from megatron_lite.checkpoint.chunks import DTYPES, checksum
from megatron_lite.checkpoint.tiling import find_tiling_fault, is_inside
from megatron_lite.layout import Box

MANIFEST = "manifest.json"
FORMAT = "megatron-lite"
FORMAT_VERSION = 2

MAX_MANIFEST_BYTES = 1 << 30
MAX_METADATA_BYTES = 16 << 20
MAX_METADATA_DEPTH = 32
MAX_CHUNK_BYTES = 256 << 20
MAX_DIMENSIONS = 8
MAX_ELEMENTS = 1 << 48
MAX_NAME_LENGTH = 1024
MAX_INTEGER = (1 << 63) - 1

# Strings, numbers, booleans, None, and lists and string-keyed mappings of these.
JSON: TypeAlias = Any

_CHECKSUM = re.compile("[0-9a-f]{16}")
_KINDS: dict[type, str] = {dict: "an object", list: "a list", str: "a string"}


class FormatError(Exception):
    """A breach of the format, as a clause. Whoever catches it adds the file and a way out."""


class NewerFormatError(FormatError):
    """A manifest from a later release."""


class Chunk(NamedTuple):
    """A box's elements, in row-major order, `offset` bytes after the header of `file`."""

    file: str
    offset: int
    box: Box
    checksum: str


@dataclass(frozen=True)
class TensorInfo:
    shape: tuple[int, ...]
    dtype: torch.dtype
    chunks: tuple[Chunk, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class FileInfo:
    """`checksum` covers the first `checked` bytes: a tensor file's header, or all of an extra file."""

    size: int
    checked: int
    checksum: str


@dataclass(frozen=True)
class Manifest:
    """All that a checkpoint lists. In version 1 the manifest holds it; in version 2 most of it is in the index."""

    iteration: int
    metadata: dict[str, JSON]
    files: dict[str, FileInfo]
    extras: dict[str, FileInfo]
    tensors: dict[str, TensorInfo]


def encode(iteration: int, metadata: JSON, files: JSON, extras: JSON, tensors: JSON) -> bytes:
    """A manifest of version 1."""
    sections = {"metadata": metadata, "files": files, "extras": extras, "tensors": tensors}
    return dump({"format_version": 1, "iteration": iteration}, sections)


def dump(fields: Mapping[str, JSON], sections: Mapping[str, JSON]) -> bytes:
    """A manifest's bytes, with one line for each field and each entry of a section, so that `grep` finds it."""
    compact = json.JSONEncoder(separators=(",", ":")).encode
    members = [f'"{title}":{compact(value)}' for title, value in {"format": FORMAT, **fields}.items()]
    for title, entries in sections.items():
        lines = ",".join(f"\n {compact(key)}:{compact(value)}" for key, value in entries.items())
        members.append(f'"{title}":{{{lines}\n}}')
    body = (",\n".join(members) + "}\n").encode()
    return f'{{"checksum":"{checksum(body)}",\n'.encode() + body


def parse(data: bytes) -> dict[str, JSON]:
    """The JSON object of a manifest whose version this release reads."""
    check_manifest_size(len(data))
    document = load_json(data)
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise FormatError(f"it is not a {FORMAT} manifest")
    version = check_integer(document.get("format_version"), "the format version", least=1)
    if version > FORMAT_VERSION:
        raise NewerFormatError(f"it has format version {version}, and this release reads up to {FORMAT_VERSION}")
    return document


def decode(data: bytes, *, document: dict[str, JSON] | None = None) -> Manifest:
    """A manifest of version 1. Give its `document` if that has been parsed."""
    document = document or parse(data)
    files = decode_files(section(document, "files"), "header_size")
    tilings: dict[object, list[Box]] = {}
    manifest = Manifest(
        iteration=check_integer(document.get("iteration"), "the iteration"),
        metadata=plain_metadata(section(document, "metadata")),
        files=files,
        extras=decode_files(section(document, "extras"), "size"),
        tensors={name: _tensor(name, entry, files, tilings) for name, entry in section(document, "tensors").items()},
    )
    check_offsets(files, manifest.tensors)
    check_own_checksum(data, document)
    return manifest


def check_own_checksum(data: bytes, document: Mapping[str, JSON]) -> None:
    """Call this last, because the other checks can say what is wrong, and it cannot."""
    if document.get("checksum", "") not in (None, checksum(memoryview(data)[data.find(b"\n") + 1 :])):
        raise FormatError('it fails its own checksum (after a deliberate edit, set "checksum" to null)')


def load_json(data: bytes) -> JSON:
    try:
        return json.loads(data.decode())
    except RecursionError:
        raise FormatError(f"it nests deeper than the limit of {MAX_METADATA_DEPTH} levels") from None
    except ValueError as error:
        raise FormatError(f"it is not valid JSON ({error})") from None


def section(document: Mapping[str, JSON], title: str) -> dict[str, JSON]:
    return check_type(document.get(title), dict, f'"{title}"')


def check_manifest_size(size: int) -> None:
    if size > MAX_MANIFEST_BYTES:
        raise FormatError(f"the manifest has {size:,} bytes, over the limit of {MAX_MANIFEST_BYTES:,}")


def check_integer(value: Any, what: str, least: int = 0) -> int:
    if type(value) is not int or not least <= value <= MAX_INTEGER:
        raise FormatError(f"{what} is {reprlib.repr(value)}, not an integer from {least} to 2^63 - 1")
    return value


def check_name(name: Any) -> None:
    if not (isinstance(name, str) and 0 < len(name) <= MAX_NAME_LENGTH and name.isprintable()):
        raise FormatError(f"the name {reprlib.repr(name)} is not 1 to {MAX_NAME_LENGTH} printable characters")


def check_shape(name: str, shape: Sequence[Any]) -> None:
    if len(shape) > MAX_DIMENSIONS:
        raise FormatError(f"{name} has {len(shape)} dimensions, over the limit of {MAX_DIMENSIONS}")
    if math.prod(check_integer(length, f"a length of {name}") or 1 for length in shape) > MAX_ELEMENTS:
        raise FormatError(f"{name} has shape {list(shape)}, over the limit of 2^48 elements")


def plain_metadata(metadata: Mapping[str, JSON]) -> dict[str, JSON]:
    """A copy made of dicts and lists. Whatever would not come back from JSON as it went in is refused."""
    # Each value takes at least a byte, so counting them refuses an absurd input before it is all copied.
    values = itertools.count()
    too_large = f"the metadata is larger than the limit of {MAX_METADATA_BYTES:,} bytes"

    def copy(value: JSON, trail: tuple[str | int, ...]) -> JSON:
        if next(values) > MAX_METADATA_BYTES:
            raise FormatError(too_large)
        if len(trail) > MAX_METADATA_DEPTH:
            raise FormatError(f"the metadata nests deeper than the limit of {MAX_METADATA_DEPTH} levels")
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, list | tuple):
            return [copy(item, (*trail, index)) for index, item in enumerate(value)]
        if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
            return {key: copy(item, (*trail, key)) for key, item in value.items()}
        where = "metadata" + "".join(f"[{step!r}]" for step in trail)
        cause = "has a key that is not a string" if isinstance(value, Mapping) else f"is a {type(value)}"
        raise FormatError(f"{where} {cause}, which JSON cannot hold")

    plain = copy(dict(metadata), ())
    if len(json.dumps(plain)) > MAX_METADATA_BYTES:
        raise FormatError(too_large)
    return plain


def check_type(value: Any, kind: type, what: str) -> Any:
    if type(value) is not kind:
        raise FormatError(f"{what} is {reprlib.repr(value)}, not {_KINDS[kind]}")
    return value


def check_checksum(value: Any, owner: str) -> str:
    if type(value) is not str or not _CHECKSUM.fullmatch(value):
        raise FormatError(f"a checksum of {owner} is {reprlib.repr(value)}, not 16 hexadecimal digits")
    return value


def check_path(name: Any) -> None:
    check_name(name)
    if "\\" in name or {"", ".", ".."} & set(name.split("/")):
        raise FormatError(f"the path {name!r} is not a plain path inside the checkpoint's folder")


def decode_files(entries: Mapping[str, JSON], checked: str) -> dict[str, FileInfo]:
    """`checked` names the field that says how many bytes a file's checksum covers."""
    return {name: _file(name, entry, checked) for name, entry in entries.items()}


def _file(name: str, entry: Any, checked: str) -> FileInfo:
    check_path(name)
    check_type(entry, dict, f"the entry for {name}")
    return FileInfo(
        size=check_integer(entry.get("size"), f"the size of {name}"),
        checked=check_integer(entry.get(checked), f"the {checked} of {name}"),
        checksum=check_checksum(entry.get("checksum"), name),
    )


def decode_shape_and_dtype(name: str, entry: Any) -> tuple[tuple[int, ...], torch.dtype]:
    check_type(entry, dict, f"the entry for {name}")
    shape = tuple(check_type(entry.get("shape"), list, f"the shape of {name}"))
    check_shape(name, shape)
    dtype = DTYPES.get(check_type(entry.get("dtype"), str, f"the dtype of {name}"))
    if dtype is None:
        raise FormatError(f"{name} has the unknown dtype {reprlib.repr(entry['dtype'])}")
    return shape, dtype


def _tensor(name: str, entry: Any, files: dict[str, FileInfo], tilings: dict[object, list[Box]]) -> TensorInfo:
    check_name(name)
    shape, dtype = decode_shape_and_dtype(name, entry)
    rows = check_type(entry.get("chunks"), list, f"the chunk list of {name}")
    for row in rows:
        if type(row) is not list or list(map(type, row)) != [str, int, list, list, str]:
            raise FormatError(f"a chunk of {name} is {reprlib.repr(row)}, not [file, offset, start, stop, checksum]")
        if row[0] not in files:
            raise FormatError(f'a chunk of {name} is in {reprlib.repr(row[0])}, which "files" does not list')
    corners = tuple((tuple(row[2]), tuple(row[3])) for row in rows)
    if set(map(type, itertools.chain.from_iterable(itertools.chain.from_iterable(corners)))) - {int}:
        raise FormatError(f"a box of {name} has a bound that is not an integer")

    # Layers and optimizer states repeat a few tilings, so each is checked, and held in memory, once.
    key = (shape, dtype, corners)
    if (boxes := tilings.get(key)) is None:
        boxes = tilings[key] = list(itertools.starmap(Box, corners))
        check_tiling(name, shape, dtype, boxes, [row[0] for row in rows])
    chunks = (Chunk(row[0], row[1], box, check_checksum(row[4], name)) for row, box in zip(rows, boxes, strict=True))
    return TensorInfo(shape, dtype, tuple(chunks))


def check_chunk_box(name: str, shape: tuple[int, ...], dtype: torch.dtype, box: Box) -> None:
    if not is_inside(box, shape) or not (nbytes := box.numel * dtype.itemsize):
        raise FormatError(
            f"the box of {name} from {reprlib.repr(box.start)} to {reprlib.repr(box.stop)} is empty, "
            f"or outside its shape {list(shape)}"
        )
    if nbytes > MAX_CHUNK_BYTES:
        raise FormatError(f"a chunk of {name} has {nbytes:,} bytes, over the limit of {MAX_CHUNK_BYTES:,}")


def check_tiling(name: str, shape: tuple[int, ...], dtype: torch.dtype, boxes: list[Box], homes: list[str]) -> None:
    """`homes` names the file of each box."""
    for box in boxes:
        check_chunk_box(name, shape, dtype, box)
    if (fault := find_tiling_fault(shape, boxes)) is None:
        return
    index, count = fault
    if count == 0:
        raise FormatError(f"{name}, of shape {list(shape)}, has a gap: no chunk holds element {list(index)}")
    element = Box(index, tuple(position + 1 for position in index))
    first, second, *_ = (home for box, home in zip(boxes, homes, strict=True) if box.intersect(element))
    raise FormatError(f"chunks of {name} overlap: element {list(index)} is in {first} and again in {second}")


def check_offsets(files: Mapping[str, FileInfo], tensors: Mapping[str, TensorInfo]) -> None:
    """Chunks must fill each file. Then every byte has a checksum, and file sizes bound every allocation."""
    spans: dict[str, list[tuple[int, int]]] = {name: [] for name in files}
    elements: dict[int, int] = {}
    for tensor in tensors.values():
        for chunk in tensor.chunks:
            # By identity, since tensors share boxes and hashing one costs as much as measuring it.
            if (numel := elements.get(id(chunk.box))) is None:
                numel = elements[id(chunk.box)] = chunk.box.numel
            if chunk.file not in spans:
                raise FormatError(f"the chunks in {chunk.file} do not fill a listed file")
            spans[chunk.file].append((chunk.offset, chunk.offset + numel * tensor.dtype.itemsize))
    for name, file in files.items():
        ordered = sorted(spans[name])
        if [0, *(stop for _, stop in ordered)] != [*(start for start, _ in ordered), file.size - file.checked]:
            raise FormatError(f"the chunks in {name} do not fill its {file.size:,} bytes end to end")
