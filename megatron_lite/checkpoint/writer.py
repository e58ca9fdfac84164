"""The steps of a save, with no communication: open a temporary folder, write files, commit."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from megatron_lite import storage
from megatron_lite.checkpoint import folders, index, manifest
from megatron_lite.checkpoint.chunks import CHUNK_BYTES, DTYPE_NAMES, Shard, cut_box, stream_checksum
from megatron_lite.checkpoint.container import StreamedTensorFile, TensorFile
from megatron_lite.checkpoint.lock import confirm
from megatron_lite.checkpoint.manifest import JSON, MANIFEST, FormatError
from megatron_lite.checkpoint.merging import NOT_SHARED as NOT_SHARED
from megatron_lite.checkpoint.merging import Rounds, entry_for, order_of, reporting
from megatron_lite.checkpoint.tiling import is_inside
from megatron_lite.errors import CheckpointError
from megatron_lite.layout import Box
from megatron_lite.storage import Location, StrLocation, Url

_MAX_RANK = (1 << 31) - 1


class CheckpointWriter:
    """Writes one checkpoint. Nothing is visible until `commit`, and leaving the block without it aborts.

        with CheckpointWriter(root, iteration) as writer:
            for rank in range(world_size):
                writer.write_file(rank, shards_of(rank))
            path = writer.commit(metadata)

    Args:
        root: A folder or a URL.
        iteration: Names the checkpoint, as `root/iter_NNNNNNN`.
        token: Another process joins a save by passing the first writer's `token`, and calls only `write_file`.
        chunk_bytes: The most that one checksum covers. A reader fetches a whole chunk to use any of it.
    """

    def __init__(
        self, root: StrLocation, iteration: int, *, token: str | None = None, chunk_bytes: int = CHUNK_BYTES
    ) -> None:
        root = storage.locate(root)
        with reporting(root):
            self.iteration = manifest.check_integer(iteration, "the iteration")
        self.path: Location = folders.iteration_folder(root, iteration)
        self.token = token or secrets.token_hex(8)
        self.committed = False
        self._temporary = folders.temporary_folder(self.path, self.token)
        self._subfolder = folders.data_folder_name(self.token) if isinstance(root, Url) else ""
        self._folder = self.path / self._subfolder if self._subfolder else self._temporary
        self._chunk_bytes = chunk_bytes
        self._ranks: set[int] = set()
        self._created: list[Path] = []
        self._manifest_was_sent = False
        self.rounds = Rounds(self._temporary / ".scratch", self._folder, self.path)
        with reporting(self.path):
            if token is None:
                self._begin()
            elif not self._is_under_way():
                raise CheckpointError(f"{self._temporary}, which rank 0 made, is not visible here. {NOT_SHARED}")

    def __enter__(self) -> CheckpointWriter:
        return self

    def __exit__(self, *exception: object) -> None:
        self.abort()

    def write_file(self, rank: int, shards: Iterable[Shard]) -> None:
        """Write one rank's shards, each before the next is asked for. Without data there is no file.

        A list streams to a store. Any other iterable goes through a temporary file, since the header comes first.
        """
        with reporting(self.path):
            if not 0 <= rank <= _MAX_RANK:
                raise FormatError(f"the rank is {rank}, not from 0 to {_MAX_RANK}")
            if rank in self._ranks:
                raise FormatError(f"the file of rank {rank} is written twice")
            self._ranks.add(rank)
        path = self._folder / folders.tensor_file_name(rank)
        tensors: dict[str, JSON] = {}
        with contextlib.ExitStack() as stack:
            container = None
            # The caller's generator runs outside `reporting`: its errors are not about this file.
            for shard in shards:
                with reporting(path):
                    _check_shard(shard)
                    dtype = DTYPE_NAMES[shard.tensor.dtype]
                    entry = entry_for(tensors, shard.name, list(shard.shape), dtype, order_of(rank, len(tensors)))
                    if shard.box.numel:
                        container = container or self._open(path, shards, stack)
                        entry["rows"] += self._write_shard(container, shard)
                # Otherwise this tensor would stay alive while a generator makes the next.
                del shard
            with reporting(path):
                files = {path.name: container.finish()} if container else {}
                stack.close()
        for entry in tensors.values():
            entry["rows"] = [[rank, files[path.name]["header_size"], *row] for row in entry["rows"]]
        with reporting(path):
            if isinstance(path, Url) and not self._is_under_way():
                # No marker accounts for a file that arrives after its save was cleared away.
                storage.delete(path)
                raise self._cleared_away()
            self.rounds.leave_receipt(rank, files, tensors)

    def files_written(self) -> int:
        """How many ranks have finished `write_file`, in whichever process. Ask before the commit."""
        with reporting(self.path):
            return self.rounds.count_receipts()

    def commit(
        self,
        metadata: Mapping[str, JSON],
        *,
        extras: Callable[[Path], None] | None = None,
        ranks: Iterable[int] | None = None,
    ) -> Location:
        """Check the files of `ranks` (by default, those written through this writer) and publish them.

        `extras` is given an empty local folder, whose files join the checkpoint.
        """
        with reporting(self.path):
            if self.committed:
                raise FormatError("it has been committed already")
            metadata = manifest.plain_metadata(metadata)
            parts = self.rounds.finish(sorted(self._ranks if ranks is None else ranks))
            extra_files = {} if extras is None else self._add_extras(extras)
            data = index.encode_root(self.iteration, self._subfolder, metadata, extra_files, parts)
            # The reader's own checks, so that whatever is committed can be loaded.
            index.decode_root(data, manifest.parse(data))
            self._publish(data)
        self.committed = True
        if isinstance(self.path, Url):
            with contextlib.suppress(OSError, CheckpointError):  # Then the next start does it.
                folders.clear_temporary(self.path, self._temporary)
        return self.path

    def abort(self) -> None:
        """Remove whatever has not been committed, and the root too if it was made for this save alone."""
        # A manifest whose upload failed may yet arrive, so only the next start can tell what is left over.
        if not self._manifest_was_sent:
            with contextlib.suppress(OSError, CheckpointError):
                folders.clear_temporary(self.path, self._temporary)
        with contextlib.suppress(OSError):
            for folder in self._created:
                folder.rmdir()

    def _begin(self) -> None:
        confirm(self.path.parent)  # Or the leftovers below could be a successor's save.
        folders.check_replaceable(self.path)
        self._created = storage.make_folder(self.path.parent)
        folders.clear_leftovers(self.path)
        if isinstance(self._temporary, Url):
            storage.put(self._temporary / folders.SAVING, b"")
        elif isinstance(self.rounds.scratch, Path):
            self.rounds.scratch.mkdir(parents=True)

    def _is_under_way(self) -> bool:
        if isinstance(self._temporary, Url):
            return storage.exists(self._temporary / folders.SAVING)
        return storage.is_folder(self._temporary)

    def _cleared_away(self) -> CheckpointError:
        return CheckpointError(
            f"The save to {self.path} was cleared away while it ran. Check that no other job saves there."
        )

    def _open(self, path: Location, shards: Iterable[Shard], stack: contextlib.ExitStack) -> TensorFile:
        if not isinstance(path, Url) or not isinstance(shards, Sequence):
            return TensorFile(stack.enter_context(storage.create(path, seekable=True)))
        for shard in shards:
            _check_shard(shard)
        planned = [(key, shard.tensor.dtype, box.shape) for shard in shards for key, box in self._chunks_of(shard)]
        return StreamedTensorFile(stack.enter_context(storage.create(path)), planned)

    def _chunks_of(self, shard: Shard) -> Iterator[tuple[str, Box]]:
        """Each one's key in the safetensors header, and its box."""
        for box in cut_box(shard.box, max(1, self._chunk_bytes // shard.tensor.itemsize)):
            bounds = ",".join(f"{start}:{stop}" for start, stop in zip(box.start, box.stop, strict=True))
            yield f"{shard.name}[{bounds}]", box

    def _write_shard(self, container: TensorFile, shard: Shard) -> list[list[int]]:
        """Returns rows of the index, without the rank and the header's size that they begin with."""
        tensor = shard.tensor.detach()
        rows = []
        for key, box in self._chunks_of(shard):
            offset, checksum = container.append(key, tensor[box.relative_to(shard.box).slices])
            rows.append([offset, int(checksum, 16), *box.start, *box.stop])
        return rows

    def _add_extras(self, extras: Callable[[Path], None]) -> dict[str, JSON]:
        """Returns their entries for the manifest."""
        entries = {}
        scratch = self.rounds.scratch
        with tempfile.TemporaryDirectory(dir=scratch if isinstance(scratch, Path) else None) as made:
            extras(Path(made))
            for path in sorted(Path(made).rglob("*")):
                name = path.relative_to(made).as_posix()
                if index.is_reserved(name) or name == scratch.name:
                    raise FormatError(f"an extra file takes the name {name}")
                if path.is_symlink() or not (path.is_dir() or path.is_file()):
                    raise FormatError(f"the extra file {name} is a link or a special file, not a copy")
                if path.is_file():
                    with path.open("rb") as file:
                        size = os.fstat(file.fileno()).st_size
                        entries[name] = {"size": size, "checksum": stream_checksum(file, size)}
                    storage.copy(path, self._folder / name)
                    storage.sync_folder((self._folder / name).parent)
        return entries

    def _publish(self, data: bytes) -> None:
        if isinstance(self.path, Path) and isinstance(self._temporary, Path):
            # A network file system may still show a file that another rank has deleted. That must not fail the save.
            shutil.rmtree(str(self.rounds.scratch), ignore_errors=True)
            with storage.create(self._temporary / MANIFEST) as file:
                file.write(data)
            storage.sync_folder(self._temporary)
            folders.publish(self._temporary, self.path)
            return
        confirm(self.path.parent)
        if not self._is_under_way():
            storage.delete_tree(self._folder)
            raise self._cleared_away()
        self._manifest_was_sent = True
        storage.put(self.path / MANIFEST, data)


def _check_shard(shard: Shard) -> None:
    name = shard.name
    box = shard.box
    tensor = shard.tensor
    manifest.check_name(name)
    manifest.check_shape(name, shard.shape)
    if not is_inside(box, shard.shape):
        raise FormatError(f"the shard {box} of {name} is outside its shape {list(shard.shape)}")
    if tensor.shape != box.shape:
        raise FormatError(f"a shard of {name} has shape {list(tensor.shape)}, but its box {list(box.shape)}")
    if tensor.dtype not in DTYPE_NAMES:
        raise FormatError(f"{name} has dtype {tensor.dtype}, which the format cannot hold")
    if tensor.is_meta:
        raise FormatError(f"{name} is on the meta device, and has no values")
