"""Reads any box of any tensor, whatever boxes it was written as."""

from __future__ import annotations

import atexit
import itertools
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import torch
import xxhash
from torch import Tensor

from megatron_lite import storage
from megatron_lite.checkpoint import index, manifest
from megatron_lite.checkpoint.chunks import CHUNK_BYTES, checksum, memory_of
from megatron_lite.checkpoint.damage import DamagedCheckpointError as DamagedCheckpointError
from megatron_lite.checkpoint.damage import blaming, check_size, size_of
from megatron_lite.checkpoint.folders import explain_absence, find_checkpoint, is_committed_iteration, side_by_side
from megatron_lite.checkpoint.lookup import PartedIndex, WholeIndex
from megatron_lite.checkpoint.manifest import JSON, MANIFEST, Chunk, FileInfo, FormatError, TensorInfo
from megatron_lite.checkpoint.tiling import is_inside
from megatron_lite.errors import CheckpointError
from megatron_lite.layout import Box
from megatron_lite.storage import Location, StrLocation, Url

ReadInto = Callable[[int, memoryview], int]


class Checkpoint:
    """A committed checkpoint, given as a `--save` folder (its newest one) or as its own folder. Either may be a URL.

    Opening checks the manifest and the catalog of tensors, and the files' sizes if there are few. Every read checks
    what it uses. No file stays open between calls, so there is nothing to close, and threads may share a `Checkpoint`.

    Attributes:
        tensors: Each tensor's shape and dtype, by name. Asking for its `chunks` reads them from the index.
        shapes: The shapes alone.
        extras: The files that hold no tensors. `local_extras` says where to find them.
    """

    def __init__(self, path: StrLocation) -> None:
        path = storage.locate(path)
        folder = path if is_committed_iteration(path) else find_checkpoint(path)
        if folder is None:
            raise CheckpointError(explain_absence(path))
        contents = _load_manifest(folder / MANIFEST)
        self._index: WholeIndex | PartedIndex
        if isinstance(contents, index.Root):
            self._folder = folder / contents.folder
            self._index = PartedIndex(self._folder, contents.parts)
        else:
            self._folder = folder
            self._index = WholeIndex(contents)
        self._describe(
            folder,
            contents.iteration,
            contents.metadata,
            tensors=self._index.tensors,
            shapes=self._index.shapes,
            extras=contents.extras,
        )
        self._files = storage.ReadAhead()
        self._local_extras: Path | None = None
        sizes = self._index.sizes_to_check() | {name: info.size for name, info in self.extras.items()}
        side_by_side(lambda name: check_size(self._folder / name, sizes[name]), list(sizes))
        self._known_sizes = sizes

    def _describe(
        self,
        path: Location,
        iteration: int,
        metadata: dict[str, JSON],
        *,
        tensors: Mapping[str, TensorInfo],
        shapes: Mapping[str, tuple[int, ...]],
        extras: Mapping[str, FileInfo],
    ) -> None:
        """Set every public attribute. A subclass that has no files calls this in place of the constructor."""
        self.path = path
        self.iteration = iteration
        self.metadata = metadata
        self.tensors = tensors
        self.shapes = shapes
        self.extras = extras

    def __repr__(self) -> str:
        return f"Checkpoint({str(self.path)!r})"

    @property
    def files(self) -> Mapping[str, FileInfo]:
        """The tensor files. The first use reads their list from every part of the index."""
        return self._index.files

    @property
    def nbytes(self) -> int:
        """The size of every file but the manifest."""
        return self._index.file_bytes + self._index.index_bytes + sum(info.size for info in self.extras.values())

    def require(self, name: str, shape: tuple[int, ...]) -> None:
        """Raise unless it holds this tensor of the model that its own metadata describes."""
        if self.shapes.get(name) != shape:
            raise CheckpointError(
                f"{self.path} lacks {name} of shape {list(shape)}, which its model has. "
                "Check that megatron_lite wrote it, and that its manifest was not edited."
            )

    def read(self, name: str, box: Box | None = None, *, out: Tensor | None = None) -> Tensor:
        """A region of a tensor, with the checksum of each chunk in it checked.

        Args:
            name: One of `tensors`.
            box: The region. Default: all of it.
            out: Has the box's shape, and any dtype, device and strides. After an error its contents are undefined.
                Default: a new CPU tensor of the stored dtype.

        Example:
            Checkpoint("runs/first").read("embedding.word_embeddings.weight")
        """
        if (info := self.tensors.get(name)) is None:
            raise CheckpointError(f"{self.path} has no tensor {name}. Check that it is for this model.")
        box = Box.whole(info.shape) if box is None else box
        if not is_inside(box, info.shape) or (out is not None and out.shape != box.shape):
            target = "" if out is None else f" into shape {list(out.shape)}"
            raise CheckpointError(
                f"{name} has shape {list(info.shape)} in {self.path}, so {box} cannot be read{target}. "
                f"Check that the checkpoint is for this model."
            )
        touched = self._index.touched(name, box)
        if out is None:
            self._check_room(name, info.dtype, (chunk for chunk, _ in touched))
            out = torch.empty(box.shape, dtype=info.dtype, device="cpu")
        destination = out.detach()
        alike = out.is_cpu and out.dtype == info.dtype
        scratch = torch.empty(0, dtype=info.dtype, device="cpu")
        for file_name, in_file in itertools.groupby(touched, lambda found: found[0].file):
            with blaming(self._folder / file_name), self._files.reading(self._folder / file_name) as file:
                for chunk, position in in_file:
                    shared = chunk.box.intersect(box)
                    assert shared is not None
                    target_view = destination[shared.relative_to(box).slices]
                    if alike and shared == chunk.box and target_view.is_contiguous():
                        _read_chunk(file.read_into, position, name, chunk, memory_of(target_view))
                        continue
                    if len(scratch) < chunk.box.numel:
                        scratch = scratch.new_empty(chunk.box.numel)
                    whole = scratch[: chunk.box.numel].view(chunk.box.shape)
                    _read_chunk(file.read_into, position, name, chunk, memory_of(whole))
                    target_view.copy_(whole[shared.relative_to(chunk.box).slices])
        # Autograd cannot see a write straight into memory.
        torch.autograd.graph.increment_version(out)
        return out

    def verify(self, progress: Callable[[int], object] | None = None) -> None:
        """Check every byte. `progress` is given the size of each step, and the steps add up to `nbytes`."""
        report = progress or (lambda _: None)
        by_file: dict[str, list[tuple[int, int, str, Chunk]]] = {name: [] for name in self.files}
        for name, tensor in self._index.verified_tensors().items():
            for chunk in tensor.chunks:
                by_file[chunk.file].append((chunk.offset, chunk.box.numel * tensor.dtype.itemsize, name, chunk))
        report(self._index.index_bytes)
        largest = max((size for spans in by_file.values() for _, size, _, _ in spans), default=0)
        scratch = memoryview(bytearray(largest))
        for file_name, info in self.files.items():
            path = self._folder / file_name
            _verify_start(path, info, "its header")
            report(info.checked)
            with blaming(path), storage.ReadAhead().reading(path) as file:
                for offset, size, name, chunk in sorted(by_file[file_name]):
                    _read_chunk(file.read_into, info.checked + offset, name, chunk, scratch[:size])
                    report(size)
        self.verify_extras()
        report(sum(info.size for info in self.extras.values()))

    def verify_extras(self) -> None:
        """Check the files that hold no tensors. Call this before loading one, such as the tokenizer."""
        for name, info in self.extras.items():
            _verify_start(self._folder / name, info, "it")

    def local_extras(self) -> Path:
        """A folder on this machine that holds the `extras`, checked. A store's are copied, until the process ends."""
        if not isinstance(self._folder, Url):
            self.verify_extras()
            return self._folder
        if self._local_extras is None:
            copy = Path(tempfile.mkdtemp(prefix="megatron-lite-extras-"))
            atexit.register(shutil.rmtree, copy, ignore_errors=True)
            for name, info in self.extras.items():
                with blaming(self._folder / name):
                    storage.copy(self._folder / name, copy / name)
                _verify_start(copy / name, info, "it", original=self._folder / name)
            self._local_extras = copy
        return self._local_extras

    def _check_room(self, name: str, dtype: torch.dtype, chunks: Iterable[Chunk]) -> None:
        """The files' real sizes bound an allocation, whatever the index claims."""
        needed: Counter[str] = Counter()
        for chunk in chunks:
            needed[chunk.file] += chunk.box.numel * dtype.itemsize
        for file_name, size in needed.items():
            if file_name not in self._known_sizes:
                self._known_sizes[file_name] = size_of(self._folder / file_name)
            if size > self._known_sizes[file_name]:
                raise DamagedCheckpointError.at(self._folder / file_name, f"it is truncated before the end of {name}")


def _read_chunk(read_into: ReadInto, position: int, name: str, chunk: Chunk, memory: memoryview) -> None:
    if read_into(position, memory) != len(memory):
        raise FormatError(f"it is truncated before the end of {name}")
    if checksum(memory) != chunk.checksum:
        where = f"{name} from {list(chunk.box.start)} to {list(chunk.box.stop)}"
        raise FormatError(f"the chunk of {where} fails its checksum")


def _verify_start(path: Location, info: FileInfo, what: str, *, original: Location | None = None) -> None:
    """An error names the `original`, if `path` is a copy."""
    check_size(path, info.size)
    digest = xxhash.xxh3_64()
    with blaming(original or path):
        for start in range(0, min(info.checked, info.size), CHUNK_BYTES):
            digest.update(storage.read(path, start, min(CHUNK_BYTES, info.checked - start)))
        if digest.hexdigest() != info.checksum:
            raise FormatError(f"{what} fails its checksum")


def _load_manifest(path: Location) -> manifest.Manifest | index.Root:
    with blaming(path):
        manifest.check_manifest_size(storage.size(path))
        data = storage.read(path)
        document = manifest.parse(data)
        if document["format_version"] == 1:
            return manifest.decode(data, document=document)
        return index.decode_root(data, document)
