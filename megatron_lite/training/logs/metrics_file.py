"""`--metrics-file`: one JSON object a line."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path


class MetricsFile:
    """Appends to `path`. If that already holds records, the first new one says which of them still count."""

    def __init__(self, path: Path, warn: Callable[[str], None]) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path = path
        self._warn = warn
        self._file = path.open("ab", buffering=0)
        self._marker: dict[str, float] = {}
        self._failing = False

    def start_after(self, iteration: int) -> None:
        if self._size():
            self._marker = {"resumed_from": iteration}

    def record(self, **values: float) -> None:
        # JSON has no NaN or infinity.
        record = {key: value if math.isfinite(value) else None for key, value in (values | self._marker).items()}
        try:
            self._append(json.dumps(record).encode() + b"\n")
        except OSError as error:
            if not self._failing:
                self._warn(f"Warning: cannot write {self._path}: {error.strerror}. Records are lost until it can be.")
            self._failing = True
        else:
            self._marker = {}
            self._failing = False

    def close(self) -> None:
        with suppress(OSError):
            self._file.close()

    def _size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def _append(self, line: bytes) -> None:
        size = self._size()
        try:
            while line:
                line = line[self._file.write(line) :]
        except OSError:
            with suppress(OSError):  # Half a line would spoil the next one too.
                self._file.truncate(size)
            raise
