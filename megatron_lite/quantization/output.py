"""Where a quantised model goes."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from torch import Tensor

from megatron_lite.checkpoint.folders import write_error
from megatron_lite.comm import ParallelContext, together
from megatron_lite.convert.compressed.schemes import Quantized
from megatron_lite.convert.compressed.writer import CompressedWriter
from megatron_lite.convert.destination import new_destination
from megatron_lite.convert.huggingface.config_file import json_bytes
from megatron_lite.errors import CheckpointError, ConfigError
from megatron_lite.quantization.report import PLOT_FILE, REPORT_FILE, Report
from megatron_lite.storage import StrLocation, locate


class Output(ExitStack):
    """The folder that rank 0 writes. If that fails, every rank raises."""

    _folder: Path

    def __init__(self, dest: StrLocation, writer: CompressedWriter, context: ParallelContext) -> None:
        super().__init__()
        self._dest = locate(dest)
        self._writer = writer
        self._world = context.world
        self._on_rank_0(self._make_folder)

    def _make_folder(self) -> None:
        self._folder = self.enter_context(new_destination(self._dest))

    def _on_rank_0(self, step: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                if self._world.rank() == 0:
                    step()
            except OSError as error:
                raise write_error(self._dest, error) from error

        together(self._world, guarded, "", CheckpointError)

    def add(self, tensors: dict[str, Tensor | Quantized]) -> None:
        def write() -> None:
            for name, tensor in tensors.items():
                self._writer.add(self._folder, name, tensor)

        self._on_rank_0(write)

    def commit(self, report: Report) -> None:
        def write() -> None:
            self._writer.finish(self._folder)
            try:
                report.draw(self._folder / PLOT_FILE)
            except ConfigError as error:  # The model is worth more than its plot.
                report.notes.append(str(error))
            (self._folder / REPORT_FILE).write_bytes(json_bytes(report.as_json()))
            self.close()

        self._on_rank_0(write)
