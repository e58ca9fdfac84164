"""Megatron-LM's indexed datasets: `PREFIX.bin` holds the tokens back to back, and `PREFIX.idx` holds

    header      magic, version, token type, S (sequences), C (documents + 1)
    int32[S]    the length of each sequence, in tokens
    int64[S]    where each sequence starts in the .bin, in bytes
    int64[C]    the first sequence of each document, then S

Everything is little-endian, with no padding.
"""

from __future__ import annotations

import functools
import operator
import os
import shutil
import struct
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Self

import numpy as np
from numpy.typing import DTypeLike

from megatron_lite import storage
from megatron_lite.data.mapped import MappedFile
from megatron_lite.data.ranges import RemoteFile
from megatron_lite.errors import DataError
from megatron_lite.paths import is_url
from megatron_lite.storage import remote

_MAGIC = b"MMIDIDX\0\0"
_VERSION = 1
_UPLOAD_BYTES = 16 << 20
_HEADER = struct.Struct("<9sQBQQ")
# Codes 6 and 7 are floating-point types, which cannot be token ids.
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_CODES = {np.dtype(name): code for code, name in _DTYPES.items()}
_UINT16_VOCABULARY_LIMIT = 65500
_INT32_MAX = 2**31 - 1

# Opening checks this many runs of index entries, spread from the first entry to the last.
_CHECKED_RUNS = 8
_CHECKED_RUN_LENGTH = 512
_COPY_BYTES = 2**20

_MAKE_AGAIN = "Copy or preprocess the dataset again."


class IndexedDataset:
    """A memory-mapped reader. Opening takes the same time and memory whatever the size.

    `dataset[i]` is sequence `i`. The prefix may also be the path of either file. It may be a URL, and then ranges
    are fetched as they are read.
    """

    def __init__(self, prefix: str | os.PathLike[str]) -> None:
        try:
            self.prefix = _find_prefix(prefix)
        except OSError as error:
            raise DataError(f"Cannot read {prefix}: {error.strerror}. {storage.CHECK_THE_STORE}") from error
        self.idx_path = storage.locate(f"{self.prefix}.idx")
        self.bin_path = storage.locate(f"{self.prefix}.bin")
        index = _open(self.idx_path)
        self.dtype, sequences, entries = _read_header(index)
        self.sequence_lengths = index.view("<i4", _HEADER.size, sequences)
        self.sequence_pointers = index.view("<i8", _HEADER.size + 4 * sequences, sequences)
        self.document_indices = index.view("<i8", _HEADER.size + 12 * sequences, entries)
        self._check_index()

        self._tokens = _open(self.bin_path)
        expected = self._end_byte(sequences - 1) if sequences else 0
        if self._tokens.size != expected:
            cause = "is truncated" if self._tokens.size < expected else "has been added to"
            raise DataError(
                f"{self.bin_path} has {self._tokens.size:,} bytes, but {self.idx_path} describes "
                f"{expected:,}: it {cause}, or the two files do not belong together. {_MAKE_AGAIN}"
            )
        self.num_tokens = expected // self.dtype.itemsize
        self.num_documents = entries - 1

    def __len__(self) -> int:
        return len(self.sequence_lengths)

    def __getitem__(self, sequence: int) -> np.ndarray:
        sequence = range(len(self))[operator.index(sequence)]
        return self.read(self.token_range(range(sequence, sequence + 1)))

    def __reduce__(self) -> tuple[type[Self], tuple[str]]:
        # A worker process maps the files itself, in place of receiving a copy of the index.
        prefix = self.prefix if is_url(self.prefix) else os.path.abspath(self.prefix)
        return type(self), (prefix,)

    def token_range(self, sequences: range) -> range:
        """Where consecutive sequences lie in the token stream."""
        start, stop = self._first_token(sequences.start), self._first_token(sequences.stop)
        if start > stop:
            raise self._damaged("its sequences are out of order")
        return range(start, stop)

    def read(self, tokens: range) -> np.ndarray:
        """A copy of consecutive tokens of the stream, in the file's own type."""
        if not 0 <= tokens.start <= tokens.stop <= self.num_tokens:
            raise IndexError(f"{tokens} is outside the {self.num_tokens} tokens of {self.bin_path}")
        return self._tokens.read(self.dtype, tokens.start * self.dtype.itemsize, len(tokens))

    def _end_byte(self, sequence: int) -> int:
        length = int(self.sequence_lengths[sequence])
        return int(self.sequence_pointers[sequence]) + length * self.dtype.itemsize

    def _first_token(self, sequence: int) -> int:
        if sequence == len(self):
            return self.num_tokens
        byte = int(self.sequence_pointers[sequence])
        token, remainder = divmod(byte, self.dtype.itemsize)
        follows = sequence == 0 or byte == self._end_byte(sequence - 1)
        if remainder or not follows or not 0 <= token <= self.num_tokens:
            raise self._damaged(f"sequence {sequence:,} does not start where the one before it ends")
        return token

    def _check_index(self) -> None:
        documents = self.document_indices
        if len(documents) == 0 or documents[0] != 0 or documents[-1] != len(self):
            raise self._damaged("its documents do not cover its sequences")
        # In a store each run costs requests, on every node and for every dataset of a blend.
        runs = 2 if is_url(self.prefix) else _CHECKED_RUNS
        if any(np.any(documents[run][1:] < documents[run][:-1]) for run in _checked_runs(len(documents), runs)):
            raise self._damaged("its documents are out of order")
        if len(self) and self.sequence_pointers[0] != 0:
            raise self._damaged("its first sequence does not start at byte 0")
        for run in _checked_runs(len(self), runs):
            sizes = self.sequence_lengths[run].astype(np.int64) * self.dtype.itemsize
            if np.any(sizes < 0) or np.any(np.diff(self.sequence_pointers[run]) != sizes[:-1]):
                raise self._damaged("its sequence lengths and positions disagree")

    def _damaged(self, cause: str) -> DataError:
        return DataError(f"{self.idx_path} is damaged: {cause}. {_MAKE_AGAIN}")


def _open(path: storage.Location) -> MappedFile | RemoteFile:
    return RemoteFile(path) if isinstance(path, storage.Url) else MappedFile(path)


def _checked_runs(count: int, runs: int) -> list[slice]:
    spare = count - _CHECKED_RUN_LENGTH
    if count <= _CHECKED_RUNS * _CHECKED_RUN_LENGTH:
        return [slice(count)]
    starts = (spare * number // (runs - 1) for number in range(runs))
    return [slice(start, start + _CHECKED_RUN_LENGTH) for start in starts]


def _without_extension(path: str) -> str:
    return path[:-4] if path.endswith((".bin", ".idx")) else path


def _as_text(given: str | os.PathLike[str]) -> str:
    return str(storage.locate(given)) if is_url(given) else os.path.expanduser(given)


def _find_prefix(given: str | os.PathLike[str]) -> str:
    @functools.cache
    def is_file(name: str) -> bool:
        return storage.exists(storage.locate(name))

    path = _as_text(given)
    is_folder_only = is_url(path) and path.count("/") == 2  # A bucket's name with ".idx" is another bucket's.
    prefix = path if is_folder_only or is_file(f"{path}.idx") else _without_extension(path)
    missing = [name for name in (f"{prefix}.idx", f"{prefix}.bin") if is_folder_only or not is_file(name)]
    if not missing:
        return prefix
    if len(missing) == 1:
        raise DataError(
            f"{missing[0]} is missing. A dataset is a .bin and an .idx file with the same prefix: put "
            "both in one folder, or preprocess the text again."
        )
    if is_file(path):
        raise DataError(
            f"{path} is not an indexed dataset. Tokenize it with `megatron-lite preprocess`, and give the prefix "
            "of the .bin and .idx files. Conversations need no such step: give them as --sft-data-path."
        )
    folder, stem = (path, "") if storage.is_folder(storage.locate(path)) else os.path.split(prefix)
    found = []
    with suppress(OSError):
        found = sorted(name[:-4] for name in storage.names(storage.locate(folder or ".")) if name.endswith(".idx"))
    found = [name for name in found if name.startswith(stem)] or found
    advice = "Give the path of a dataset's .bin and .idx files, without the extension."
    if found:
        advice = f"Did you mean {' or '.join(os.path.join(folder, name) for name in found[:3])}?"
    raise DataError(f"There is no dataset at {path}: {prefix}.idx and {prefix}.bin are missing. {advice}")


def _read_header(index: MappedFile | RemoteFile) -> tuple[np.dtype, int, int]:
    """The token type, the number of sequences and the length of the document index."""
    header = index.read(np.dtype("u1"), 0, min(index.size, _HEADER.size)).tobytes()
    if header.startswith(b"version https://git-lfs"):
        raise DataError(f"{index.path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    if not _MAGIC.startswith(header[: len(_MAGIC)]):
        raise DataError(f"{index.path} is not a Megatron-LM index: it does not start with MMIDIDX. {_MAKE_AGAIN}")
    if len(header) < _HEADER.size:
        raise DataError(f"{index.path} is truncated: it has only {index.size} bytes. {_MAKE_AGAIN}")
    _, version, code, sequences, entries = _HEADER.unpack(header)
    if version != _VERSION:
        raise DataError(f"{index.path} has format version {version}; only {_VERSION} is known. {_MAKE_AGAIN}")
    if code not in _DTYPES:
        raise DataError(f"{index.path} has type code {code}, which is not for integer tokens. {_MAKE_AGAIN}")
    expected = _HEADER.size + 12 * sequences + 8 * entries
    if sequences and index.size == expected + sequences:
        raise DataError(f"{index.path} indexes a multimodal dataset. Use a dataset of text alone.")
    if index.size != expected:
        cause = "truncated" if index.size < expected else "damaged"
        raise DataError(
            f"{index.path} is {cause}: it has {index.size:,} bytes, but its header describes "
            f"{expected:,}. {_MAKE_AGAIN}"
        )
    return np.dtype(_DTYPES[code]), sequences, entries


class IndexedDatasetWriter:
    """Streams documents to `PREFIX.bin` and `PREFIX.idx`, in constant memory.

        with IndexedDatasetWriter("corpus_text_document", vocab_size=257) as writer:
            writer.add_document([104, 105, 256])

    The files appear, in place of any older ones, only when the block ends without an error.

    Args:
        prefix: A path or a URL. For a URL the files are written to a temporary folder, and uploaded at the end.
        vocab_size: A token beyond it is refused.
        dtype: Default: 16 bits if the vocabulary is below 65,500 and otherwise 32, as in Megatron-LM.
    """

    def __init__(self, prefix: str | os.PathLike[str], vocab_size: int, dtype: DTypeLike | None = None) -> None:
        self.prefix = _without_extension(_as_text(prefix))
        self.idx_path = storage.locate(f"{self.prefix}.idx")
        self.bin_path = storage.locate(f"{self.prefix}.bin")
        if dtype is None:
            dtype = "<u2" if vocab_size < _UINT16_VOCABULARY_LIMIT else "<i4"
        self.dtype = np.dtype(dtype)
        if self.dtype not in _CODES or not 0 < vocab_size <= np.iinfo(self.dtype.name).max + 1:
            raise DataError(
                f"Cannot write {self.bin_path} as {self.dtype} for a vocabulary of {vocab_size:,} ids. Give "
                "a positive size, and a type that holds it: uint8, uint16, int32 or int64."
            )
        self.vocab_size = vocab_size
        self.num_tokens = self.num_sequences = self.num_documents = 0

    def __enter__(self) -> Self:
        with self._writing(), ExitStack() as stack:
            for path in (self.bin_path, self.idx_path):
                if storage.is_folder(path):
                    raise DataError(f"Cannot write {path}: it is a folder. Choose another prefix.")
            folder = self.bin_path.parent
            if isinstance(folder, storage.Url):
                storage.check_writable(folder)
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            folder.mkdir(parents=True, exist_ok=True)
            self._bin, self._idx = (stack.enter_context(_draft(folder)) for _ in range(2))
            # The index stores its arrays one after the other, so each waits on disk until the end.
            self._lengths = stack.enter_context(tempfile.TemporaryFile(dir=folder))
            self._documents = stack.enter_context(tempfile.TemporaryFile(dir=folder))
            self._documents.write(struct.pack("<q", 0))
            self._files = stack.pop_all()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with self._writing(), self._files:
            if error_type is None:
                self._write_index()
                self._commit()

    def add_document(self, tokens: Sequence[int] | np.ndarray, lengths: Sequence[int] | None = None) -> None:
        """Append a document: one sequence, or sequences of the given `lengths`. An empty one has none."""
        ids = np.asarray(tokens)
        if lengths is None:
            lengths = [ids.size] if ids.size else []
        self.add_sequences(ids, lengths, [len(lengths)])

    def add_sequences(self, ids: np.ndarray, lengths: Sequence[int], document_ends: Sequence[int]) -> None:
        """Append many sequences at once. A document ends after each of the given counts of them.

        Sequences after the last end belong to a document that a later call must end.
        """
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise self._unfit(f"is not a flat list of integer ids below {self.vocab_size}")
        if sum(lengths) != ids.size or min(lengths, default=0) < 0:
            raise self._unfit(f"has {ids.size:,} tokens, which its sequence lengths do not divide up")
        if max(lengths, default=0) > _INT32_MAX:
            raise self._unfit(f"has a sequence of more than {_INT32_MAX:,} tokens. Cut it into several")
        if ids.size and (ids.min() < 0 or ids.max() >= self.vocab_size):
            raise self._unfit(
                f"has token {ids.min() if ids.min() < 0 else ids.max()}, but the vocabulary has ids 0 to "
                f"{self.vocab_size - 1}. Give the size of the tokenizer that made the ids"
            )
        with self._writing():
            self._bin.write(np.ascontiguousarray(ids, self.dtype).data)
            self._lengths.write(struct.pack(f"<{len(lengths)}i", *lengths))
            self._documents.write((np.array(document_ends, "<i8") + self.num_sequences).tobytes())
        self.num_tokens += ids.size
        self.num_sequences += len(lengths)
        self.num_documents += len(document_ends)

    def _write_index(self) -> None:
        self._idx.write(_HEADER.pack(_MAGIC, _VERSION, _CODES[self.dtype], self.num_sequences, self.num_documents + 1))
        self._lengths.seek(0)
        shutil.copyfileobj(self._lengths, self._idx)
        self._lengths.seek(0)
        position = 0
        while chunk := self._lengths.read(_COPY_BYTES):
            sizes = np.frombuffer(chunk, "<i4").astype(np.int64) * self.dtype.itemsize
            ends = position + np.cumsum(sizes)
            self._idx.write((ends - sizes).astype("<i8").tobytes())
            position = int(ends[-1])
        self._documents.seek(0)
        shutil.copyfileobj(self._documents, self._idx)

    def _commit(self) -> None:
        for file in (self._bin, self._idx):
            file.flush()
            os.fsync(file.fileno())
        # Two renames are not one step. Without an index in between, old and new never pass for a pair.
        if isinstance(self.bin_path, Path):
            storage.delete(self.idx_path)
            os.replace(self._bin.name, self.bin_path)
            os.replace(self._idx.name, str(self.idx_path))
            return
        if storage.exists(self.idx_path):
            # The upload is long and may fail, so the old dataset stays whole until its last part.
            size = os.path.getsize(self._bin.name)
            with open(self._bin.name, "rb") as tokens, remote.create(self.bin_path, expected_bytes=size) as upload:
                shutil.copyfileobj(tokens, upload, _UPLOAD_BYTES)
                storage.delete(self.idx_path)
        else:
            storage.copy(Path(self._bin.name), self.bin_path)
        storage.copy(Path(self._idx.name), self.idx_path)

    def _unfit(self, problem: str) -> DataError:
        return DataError(f"Document {self.num_documents + 1:,} for {self.bin_path} {problem}.")

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise DataError(
                f"Cannot write {self.bin_path} and its index: {error.strerror}. Choose a folder that is "
                "writable and has room."
            ) from error


@contextmanager
def _draft(folder: Path) -> Iterator[IO[bytes]]:
    """A new file that is deleted unless it is renamed. `tempfile` would make it private to its owner."""
    path = folder / f".{uuid.uuid4().hex}.partial"
    try:
        with path.open("xb") as file:
            yield file
    finally:
        path.unlink(missing_ok=True)
