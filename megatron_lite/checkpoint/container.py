"""Writes a safetensors file one tensor at a time, which the `safetensors` library cannot do."""

import json
import math
import os
from collections.abc import Iterable, Sequence
from typing import BinaryIO

import torch
from torch import Tensor

from megatron_lite.checkpoint.chunks import DTYPE_NAMES, SAFETENSORS_CODES, checksum, memory_of
from megatron_lite.checkpoint.manifest import JSON, FormatError

# The `safetensors` library opens no file with a longer header.
MAX_HEADER_BYTES = 100_000_000
# Room for about 7,000 chunks.
HEADER_ROOM = 1 << 20
# In a file up to this size, unused room would be a large share, and closing it up is cheap.
SMALL_FILE_BYTES = 16 << 20

_LENGTH_BYTES = 8
_BLOCK_BYTES = 1 << 20


class TensorFile:
    """Fills an empty file that is open for both writing and reading.

    The header comes first but is known last. So the data starts after some room for it, and what
    the header leaves of that room is filled with spaces, as the format allows.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._header = bytearray(b'{"__metadata__":{"format":"pt"}')
        self._data_start = HEADER_ROOM
        self._data_bytes = 0
        self._staging = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._begin()

    def append(self, key: str, tensor: Tensor) -> tuple[int, str]:
        """Write a tensor. Returns its offset from the end of the header, and its checksum."""
        data = memory_of(self._on_host(tensor))
        offset = self._data_bytes
        self._announce(key, tensor)
        self._file.write(data)
        self._data_bytes += len(data)
        return offset, checksum(data)

    def finish(self) -> JSON:
        """Write the header and make the file durable. Returns its entry for the manifest."""
        if self._data_bytes <= SMALL_FILE_BYTES:
            self._move_data(self._room_needed())
        header = self._padded_header()
        size = len(header) + self._data_bytes
        self._file.seek(0)
        self._file.write(header)
        self._file.flush()
        self._file.truncate(size)
        os.fsync(self._file.fileno())
        return {"size": size, "header_size": len(header), "checksum": checksum(header)}

    def _begin(self) -> None:
        self._file.seek(self._data_start)

    def _announce(self, key: str, tensor: Tensor) -> None:
        self._add_to_header(key, tensor.dtype, tensor.shape, self._data_bytes)
        if (needed := self._room_needed()) > self._data_start:
            self._move_data(min(16 * needed, MAX_HEADER_BYTES))

    def _add_to_header(self, key: str, dtype: torch.dtype, shape: Sequence[int], offset: int) -> int:
        """Returns the offset of the next tensor."""
        end = offset + math.prod(shape) * dtype.itemsize
        entry = {"dtype": SAFETENSORS_CODES[DTYPE_NAMES[dtype]], "shape": list(shape), "data_offsets": [offset, end]}
        self._header += f",{json.dumps(key)}:{json.dumps(entry, separators=(',', ':'))}".encode()
        if self._room_needed() > MAX_HEADER_BYTES:
            raise FormatError(f"one rank has more chunks than fit a header of {MAX_HEADER_BYTES:,} bytes")
        return end

    def _padded_header(self) -> bytes:
        length = self._data_start - _LENGTH_BYTES
        return length.to_bytes(_LENGTH_BYTES, "little") + (self._header + b"}").ljust(length)

    def _on_host(self, tensor: Tensor) -> Tensor:
        if tensor.is_cpu and tensor.is_contiguous():
            return tensor
        # One buffer serves every chunk: new ones would fragment the heap, and fault their pages in anew.
        if len(self._staging) < tensor.nbytes:
            self._staging = self._staging.new_empty(tensor.nbytes)
        return self._staging[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)

    def _room_needed(self) -> int:
        return -(-(_LENGTH_BYTES + len(self._header) + len(b"}")) // 8) * 8

    def _move_data(self, start: int) -> None:
        offsets = range(0, self._data_bytes, _BLOCK_BYTES)
        for offset in reversed(offsets) if start > self._data_start else offsets:
            self._file.seek(self._data_start + offset)
            block = self._file.read(min(_BLOCK_BYTES, self._data_bytes - offset))
            self._file.seek(start + offset)
            self._file.write(block)
        self._data_start = start
        self._file.seek(start + self._data_bytes)


class StreamedTensorFile(TensorFile):
    """For an upload, which cannot seek. It is told each tensor's key, dtype and shape beforehand, in order."""

    def __init__(self, file: BinaryIO, planned: Iterable[tuple[str, torch.dtype, Sequence[int]]]) -> None:
        self._planned = planned
        super().__init__(file)

    def finish(self) -> JSON:
        header = self._padded_header()
        return {"size": len(header) + self._data_bytes, "header_size": len(header), "checksum": checksum(header)}

    def _begin(self) -> None:
        offset = 0
        for key, dtype, shape in self._planned:
            offset = self._add_to_header(key, dtype, shape, offset)
        self._data_start = self._room_needed()
        self._file.write(self._padded_header())

    def _announce(self, key: str, tensor: Tensor) -> None:
        """The header has been sent."""
