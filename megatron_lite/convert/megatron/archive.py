"""What `torch.save` wrote, opened without torch's loader. Tensors stay on disk until their rows are read.

`torch.load(weights_only=True, mmap=True)` refuses Megatron's enums among `args`, cannot open an archive that lies
inside a .distcp file, and checks no tensor's checksum.
"""

from __future__ import annotations

import contextlib
import io
import math
import stat
import struct
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from megatron_lite.checkpoint.chunks import memory_of
from megatron_lite.convert.megatron.pickles import MAX_PICKLE_BYTES, Placeholder, read_pickle
from megatron_lite.errors import CheckpointError, UserError

_BLOCK_BYTES = 1 << 20
_DTYPES = {
    "torch.DoubleStorage": torch.float64,
    "torch.FloatStorage": torch.float32,
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
}
# A zip entry's local header, up to the lengths of its name and its extra field.
_LOCAL_HEADER = struct.Struct("<4s22xHH")


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns whatever a missing or malformed file causes into one error that names it."""
    try:
        # Reading a pipe or a device might never end.
        if not stat.S_ISREG(path.stat().st_mode):
            raise ValueError("it is not a regular file")
        yield
    except UserError:
        raise
    except OSError as error:
        raise CheckpointError(
            f"Cannot read {path}: {error.strerror or error}. Check that the whole checkpoint was copied, "
            "and its permissions."
        ) from None
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, EOFError, struct.error) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise CheckpointError(
            f"{path} is damaged, or Megatron did not write it: {cause[:300]}. Restore it from a copy, "
            "or import an earlier iter_* folder."
        ) from None


def naturals(values: Any) -> tuple[int, ...]:
    """A shape, strides or offsets from a file, checked."""
    if len(values) > 8 or not all(type(value) is int and 0 <= value < 2**63 for value in values):
        raise ValueError("a size or an offset is malformed")
    return tuple(values)


@dataclass
class _Record:
    """One entry of an archive, which many tensors may share."""

    path: Path
    start: int
    size: int
    crc: int
    checked: bool = False

    def check(self, file: BinaryIO) -> None:
        # torch can be told to skip checksums, and then writes zero.
        if self.checked or not self.crc:
            return
        file.seek(self.start)
        crc = 0
        for done in range(0, self.size, _BLOCK_BYTES):
            crc = zlib.crc32(file.read(min(_BLOCK_BYTES, self.size - done)), crc)
        if crc != self.crc:
            raise ValueError(f"the tensor at byte {self.start:,} fails its checksum")
        self.checked = True


@dataclass(frozen=True)
class DiskTensor:
    """A strided view of a record. `offset` and `strides` count elements."""

    record: _Record
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def span(self) -> int:
        """The elements from its first to its last."""
        return 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))

    def rows(self, start: int, stop: int) -> DiskTensor:
        return replace(self, offset=self.offset + start * self.strides[0], shape=(stop - start, *self.shape[1:]))

    def select(self, index: int) -> DiskTensor:
        offset = self.offset + index * self.strides[0]
        return replace(self, offset=offset, shape=self.shape[1:], strides=self.strides[1:])

    def read_into(self, out: Tensor) -> None:
        """Through a small buffer, and not a mapping, whose pages would stay resident."""
        itemsize = self.dtype.itemsize
        by_column = len(self.shape) == 2 and self.strides[0] < self.strides[1]
        if by_column:
            return replace(self, shape=self.shape[::-1], strides=self.strides[::-1]).read_into(out.t())
        step = max(1, _BLOCK_BYTES // (max(self.strides[0], 1) * itemsize))
        with reading(self.record.path), open(self.record.path, "rb") as file:
            self.record.check(file)
            for start in range(0, self.shape[0], step):
                block = self.rows(start, min(start + step, self.shape[0]))
                buffer = torch.empty(block.span, dtype=self.dtype)
                file.seek(self.record.start + block.offset * itemsize)
                if file.readinto(memory_of(buffer)) != buffer.nbytes:
                    raise ValueError("it is truncated")
                out[start : start + step] = buffer.as_strided(block.shape, block.strides)


class _Window(io.RawIOBase):
    """Part of a file, as a file."""

    def __init__(self, file: BinaryIO, start: int, size: int) -> None:
        self._file = file
        self._start = start
        self._size = size
        self._position = 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        left = max(0, self._size - self._position)
        self._file.seek(self._start + self._position)
        content = self._file.read(left if size is None or size < 0 else min(size, left))
        self._position += len(content)
        return content


class Archive:
    """The archive that fills a file, or `size` bytes of it from `start`.

    Attributes:
        content: What was saved, as `read_pickle` gives it. `tensor` finds the tensors in it.
    """

    def __init__(self, path: Path, start: int = 0, size: int | None = None) -> None:
        self.path = path
        self._records: dict[str, _Record] = {}
        with reading(path), open(path, "rb") as file:
            available = path.stat().st_size - start
            if size is not None and size > available:
                raise ValueError("it is truncated")
            size = available if size is None else size
            window = _Window(file, start, size)
            if window.read(4) == b"\x80\x02\x8a\x0a":
                raise CheckpointError(
                    f"{path} is in the format of torch 1.5 and earlier. If you trust it, load it with torch, "
                    "and save it again."
                )
            try:
                with zipfile.ZipFile(window) as archive:
                    entries = archive.infolist()
            except (zipfile.BadZipFile, NotImplementedError):
                raise ValueError("it is truncated, or is not an archive of torch.save") from None
            for entry in entries:
                window.seek(entry.header_offset)
                signature, name_length, extra_length = _LOCAL_HEADER.unpack(window.read(_LOCAL_HEADER.size))
                first = entry.header_offset + _LOCAL_HEADER.size + name_length + extra_length
                if signature != b"PK\x03\x04" or entry.compress_type or first + entry.file_size > size:
                    raise ValueError("an entry of its archive is compressed or misplaced")
                record = _Record(path, start + first, entry.file_size, entry.CRC)
                self._records[entry.filename.partition("/")[2]] = record
            if "byteorder" in self._records and self._bytes(file, "byteorder") != b"little":
                raise ValueError("its numbers are not little-endian")
            self.content = read_pickle(self._bytes(file, "data.pkl"))

    def _bytes(self, file: BinaryIO, name: str) -> bytes:
        record = self._records[name]
        if record.size > MAX_PICKLE_BYTES:
            raise ValueError(f"its {name} exceeds the limit of {MAX_PICKLE_BYTES:,} bytes")
        file.seek(record.start)
        content = file.read(record.size)
        if record.crc and zlib.crc32(content) != record.crc:
            raise ValueError(f"its {name} fails its checksum")
        return content

    def tensor(self, value: Any, name: str) -> DiskTensor:
        """The tensor that a part of `content` stands for."""
        with reading(self.path):
            if isinstance(value, Placeholder) and value.name.startswith("torch._utils._rebuild_parameter"):
                value = value.args[0]
            plain = isinstance(value, Placeholder) and value.name == "torch._utils._rebuild_tensor_v2"
            if not plain or value.args[0].args[1].name not in _DTYPES:
                raise CheckpointError(
                    f"{self.path} holds {name} as something other than a plain floating-point tensor. "
                    "Save the checkpoint again with weights in bf16, fp16 or fp32."
                )
            storage, offset, shape, strides = value.args[:4]
            _, kind, key = storage.args[:3]
            record = self._records["data/" + key]
            tensor = DiskTensor(record, _DTYPES[kind.name], naturals([offset])[0], naturals(shape), naturals(strides))
            needed = max(tensor.offset + tensor.span, math.prod(tensor.shape))
            if not tensor.shape or 0 in tensor.shape or needed * tensor.dtype.itemsize > record.size:
                raise ValueError(f"{name} is empty, or reaches outside its storage")
            return tensor
