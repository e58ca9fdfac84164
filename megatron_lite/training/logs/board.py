"""`--tensorboard-dir`: scalars, worked out and written by a thread of their own."""

from __future__ import annotations

import io
import os
import socket
import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from tensorboard.compat import tf
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter

from megatron_lite.training.logs.writer_thread import WriterThread

Points = Iterable[tuple[int, Mapping[str, float]]]
"""Places on the horizontal axis, each with its values by tag."""

# Holds the last iteration that was plotted, so that a resumed run need not read the events to find it.
_PROGRESS_FILE = "last_iteration.txt"


class Board:
    """torch's `SummaryWriter` would block training once its queue is full, and end it when a write fails."""

    def __init__(self, folder: str, warn: Callable[[str], None]) -> None:
        self._folder = folder
        self._warn = warn
        tf.io.gfile.makedirs(folder)
        self._file = self._new_file()
        self._thread = WriterThread("tensorboard", self._warn_of_failure)

    def start_after(self, iteration: int) -> None:
        """Tell readers to drop what an earlier start plotted after `iteration`."""
        self._thread.submit(partial(self._drop_after, iteration))

    def plot(self, points: Points, iteration: int) -> None:
        """Returns at once. `points` is read on the other thread, so a generator does its work there."""
        self._thread.submit(partial(self._write_points, points, iteration))

    def close(self) -> None:
        self._thread.close()

    def _warn_of_failure(self, cause: str) -> None:
        self._warn(f"Warning: cannot write to {self._folder}: {cause}. TensorBoard loses points while that lasts.")

    def _new_file(self) -> Any:
        name = f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}.{os.getpid()}"
        file = tf.io.gfile.GFile(os.path.join(self._folder, name), "wb")
        _append(file, [Event(wall_time=time.time(), file_version="brain.Event:2")])
        return file

    def _write(self, events: Iterable[Any]) -> None:
        file = self._file or self._new_file()
        self._file = None  # If this fails, it may end in half a record, after which readers read nothing.
        _append(file, events)
        self._file = file

    def _drop_after(self, iteration: int) -> None:
        # Some readers then drop the earlier points of the "vs samples" tags too, so say it only when it is needed.
        path = os.path.join(self._folder, _PROGRESS_FILE)
        if tf.io.gfile.exists(path):
            with tf.io.gfile.GFile(path, "r") as file:
                if file.read() == str(iteration):
                    return
        restart = SessionLog(status=SessionLog.START)
        self._write([Event(wall_time=time.time(), step=iteration + 1, session_log=restart)])

    def _write_points(self, points: Points, iteration: int) -> None:
        self._write(_event(place, values) for place, values in points)
        with tf.io.gfile.GFile(os.path.join(self._folder, _PROGRESS_FILE), "w") as file:
            file.write(str(iteration))


def _event(place: int, values: Mapping[str, float]) -> Any:
    event = Event(wall_time=time.time(), step=place)
    for tag, value in values.items():
        event.summary.value.add(tag=tag, simple_value=value)
    return event


def _append(file: Any, events: Iterable[Any]) -> None:
    buffer = io.BytesIO()
    records = RecordWriter(buffer)
    for event in events:
        records.write(event.SerializeToString())
    file.write(buffer.getvalue())
    file.flush()
