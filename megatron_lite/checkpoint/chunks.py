"""Shards, and how they become checksummed runs of bytes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

import torch
import xxhash
from torch import Tensor

from megatron_lite.layout import Box

# A reader hashes a whole chunk to use any of it, which argues for small ones. Each takes a row
# of the index and, on an object store, a request, which argues for large ones.
CHUNK_BYTES = 16 << 20

# The manifest's name for each dtype, and the safetensors header's.
SAFETENSORS_CODES = {
    "float64": "F64",
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "int64": "I64",
    "int32": "I32",
    "int16": "I16",
    "int8": "I8",
    "uint64": "U64",
    "uint32": "U32",
    "uint16": "U16",
    "uint8": "U8",
    "bool": "BOOL",
}
DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in SAFETENSORS_CODES}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


@dataclass(frozen=True)
class Shard:
    """The region `box` of the logical tensor `name`, whose whole shape is `shape`.

    `tensor` has the box's shape, and may be a view with any strides, on any device.
    """

    name: str
    shape: tuple[int, ...]
    box: Box
    tensor: Tensor


def cut_box(box: Box, limit: int) -> Iterator[Box]:
    """Cut a box, in row-major order, into boxes of at most `limit` elements."""
    if box.numel <= limit:
        if box.numel:
            yield box
        return
    dim = next(dim for dim, length in enumerate(box.shape) if length > 1)
    step = max(1, limit // (box.numel // box.shape[dim]))
    for start in range(box.start[dim], box.stop[dim], step):
        yield from cut_box(box.along(dim, start, min(start + step, box.stop[dim])), limit)


def memory_of(tensor: Tensor) -> memoryview:
    """The bytes of a contiguous CPU tensor, not copied."""
    # A contiguous tensor may have any stride along a dimension of length 1, which `view` refuses.
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data


def checksum(data: bytes | memoryview) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def stream_checksum(file: BinaryIO, size: int) -> str:
    """The checksum of a file's next `size` bytes, or of as many as are left."""
    digest = xxhash.xxh3_64()
    while block := file.read(min(size, 1 << 20)):
        digest.update(block)
        size -= len(block)
    return digest.hexdigest()
