"""Finds each tensor in a model's files, and reads regions of it.

Reads are plain, not mapped: mapped pages would count as resident until the whole file had been read.
"""

from __future__ import annotations

import json
import math
import pickle
import struct
import zipfile
from dataclasses import dataclass
from pathlib import Path

import safetensors
import torch
from torch import Tensor

from megatron_lite.checkpoint.chunks import DTYPES, SAFETENSORS_CODES, memory_of
from megatron_lite.convert.huggingface.config_file import json_bytes, read_json
from megatron_lite.data.tokenizer.base import first_line
from megatron_lite.errors import CheckpointError
from megatron_lite.layout import Box

SAFETENSORS_FILE = "model.safetensors"
# In order of preference. Each may instead be several files, which an index lists.
WEIGHT_FILES = (SAFETENSORS_FILE, "pytorch_model.bin")
INDEX_SUFFIX = ".index.json"

_DTYPES = {code: DTYPES[name] for name, code in SAFETENSORS_CODES.items()}
_AGAIN = "Download or copy it again."


@dataclass(frozen=True)
class FileTensor:
    """`layout` has the shape, strides and dtype. If it is on the meta device, the values start at byte `offset`."""

    path: Path
    layout: Tensor
    offset: int = 0

    def read(self, box: Box) -> Tensor:
        region = self.layout[box.slices]
        if not region.is_meta:
            return region
        last = sum((length - 1) * stride for length, stride in zip(region.shape, region.stride(), strict=True))
        span = torch.empty(last + 1 if box.numel else 0, dtype=region.dtype, device="cpu")
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset + int(region.storage_offset()) * region.itemsize)
                if file.readinto(memory_of(span)) != span.nbytes:
                    raise CheckpointError(f"{self.path} is truncated. {_AGAIN}")
        except OSError as error:
            raise _unreadable(self.path, error) from error
        return span.as_strided(region.shape, region.stride())


def shard_names(count: int) -> list[str]:
    """What `transformers` calls the files of a model that has so many."""
    if count == 1:
        return [SAFETENSORS_FILE]
    return [f"model-{number:05d}-of-{count:05d}.safetensors" for number in range(1, count + 1)]


def write_index(folder: Path, files: dict[str, list[str]], total_bytes: int) -> None:
    """`files` has the names of each one's tensors. A single file needs no index."""
    if len(files) > 1:
        weight_map = {name: file_name for file_name, names in files.items() for name in names}
        index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
        (folder / (SAFETENSORS_FILE + INDEX_SUFFIX)).write_bytes(json_bytes(index))


def files_in_index(index: Path) -> list[str]:
    listing = read_json(index).get("weight_map")
    if not isinstance(listing, dict) or not listing or not all(isinstance(name, str) for name in listing.values()):
        raise CheckpointError(f"{index} has no weight_map from tensors to files. {_AGAIN}")
    names = sorted(set(listing.values()))
    for name in names:
        if Path(name).is_absolute() or ".." in Path(name).parts or "\0" in name:
            raise CheckpointError(f"{index} lists {name!r}, which is outside its folder. Correct the index.")
    return names


def find_tensors(folder: Path) -> dict[str, FileTensor]:
    tensors: dict[str, FileTensor] = {}
    for path in _weight_files(folder):
        try:
            _check_present(path)
            found = _in_safetensors(path) if path.suffix == ".safetensors" else _in_pickle(path)
        except OSError as error:
            raise _unreadable(path, error) from error
        if twice := min(found.keys() & tensors.keys(), default=None):
            raise CheckpointError(f"Both {tensors[twice].path} and {path} hold {twice}. Keep the files of one save.")
        tensors |= found
    return tensors


def _weight_files(folder: Path) -> list[Path]:
    for name in WEIGHT_FILES:
        if (folder / name).exists():
            return [folder / name]
        if (index := folder / (name + INDEX_SUFFIX)).exists():
            return [folder / listed for listed in files_in_index(index)]
    raise CheckpointError(
        f"{folder} has no weights: neither {' nor '.join(WEIGHT_FILES)}, nor the {INDEX_SUFFIX} file of either. "
        "Give a folder that save_pretrained wrote, with all of its files."
    )


def _check_present(path: Path) -> None:
    if not path.is_file():
        raise CheckpointError(f"{path} is missing, or is not a regular file. {_AGAIN}")
    with path.open("rb") as file:
        if file.read(32).startswith(b"version https://git-lfs"):
            raise CheckpointError(f"{path} is only a Git LFS pointer. Run `git lfs pull` in its folder.")


def _in_safetensors(path: Path) -> dict[str, FileTensor]:
    try:
        # The library checks the header against itself and the file's size, but does not tell offsets.
        with safetensors.safe_open(path, "np"), path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
    except safetensors.SafetensorError as error:
        raise CheckpointError(f"{path} is truncated or damaged ({first_line(error)}). {_AGAIN}") from None
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        if entry["dtype"] not in _DTYPES:
            raise CheckpointError(f"{path} holds {name} as {entry['dtype']}. Import a model that is not quantized.")
        layout = torch.empty(entry["shape"], dtype=_DTYPES[entry["dtype"]], device="meta")
        tensors[name] = FileTensor(path, layout, 8 + length + entry["data_offsets"][0])
    return tensors


def _in_pickle(path: Path) -> dict[str, FileTensor]:
    try:
        offsets = _record_offsets(path)
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=bool(offsets))
    except pickle.UnpicklingError:
        raise CheckpointError(
            f"{path} is damaged, or holds objects other than tensors, whose code is never run here. "
            "Use the model's safetensors files."
        ) from None
    except Exception as error:  # A damaged archive raises many kinds.
        raise CheckpointError(f"{path} is truncated or damaged ({first_line(error)}). {_AGAIN}") from None
    if not isinstance(state, dict) or not all(
        isinstance(name, str) and isinstance(tensor, Tensor) and tensor.layout == torch.strided and tensor.is_cpu
        for name, tensor in state.items()
    ):
        raise CheckpointError(f"{path} is not a plain table of tensors. Give a folder that save_pretrained wrote.")

    # The storages lie in one mapping of the file, so their addresses differ as their offsets do.
    addresses = {tensor.untyped_storage().data_ptr() for tensor in state.values() if tensor.numel()}
    base = min(addresses, default=0) - min(offsets, default=0)
    if not {address - base for address in addresses} <= offsets:
        return {name: FileTensor(path, tensor.detach()) for name, tensor in state.items()}
    return {
        name: FileTensor(
            path,
            torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta"),
            tensor.data_ptr() - base if math.prod(tensor.shape) else 0,
        )
        for name, tensor in state.items()
    }


def _record_offsets(path: Path) -> set[int]:
    """Where the storages of a torch archive begin. Empty if they cannot be read in place, as before torch 1.6."""
    offsets = set()
    with path.open("rb") as file:
        if file.read(4) != b"PK\x03\x04":
            return set()
        with zipfile.ZipFile(file) as archive:
            for record in archive.infolist():
                if Path(record.filename).parent.name != "data" or not record.file_size:
                    continue
                if record.compress_type != zipfile.ZIP_STORED:
                    return set()
                # A local header has 30 bytes, and ends with the lengths of the two fields that follow it.
                file.seek(record.header_offset + 26)
                offsets.add(record.header_offset + 30 + sum(struct.unpack("<HH", file.read(4))))
    return offsets


def _unreadable(path: Path, error: OSError) -> CheckpointError:
    return CheckpointError(f"Cannot read {path}: {error.strerror or error}. Check its permissions and its disk.")
