"""Exports a checkpoint: what every format shares.

A format is a folder of `convert`, and has that folder's name. It is found by its `exporter.py`, which has:

    OPTIONS                         the fields of `ExportOptions` that it accepts
    DTYPES                          the values of `dtype` that it accepts
    check(model, options)           refuses what it cannot express, before there is any output
    write(model, target, options)   fills the empty folder `target`
    SINGLE_FILE = True              optional: `target` is a file, which `write` creates
    TAKES_INT4 = True               optional: `model` may be a `QuantizedModel`
    TAKES_MTP = True                optional: `model` may have multi-token prediction
    SETTINGS                        optional: the model's settings that it accounts for, beyond `COMMON_SETTINGS`.
                                    Any other is refused if it changes the model. None leaves all that to `check`
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import asdict
from importlib import import_module
from numbers import Real
from pathlib import Path

from megatron_lite.convert.compressed.reader import QuantizedModel, is_quantized_folder
from megatron_lite.convert.destination import check_destination, new_destination
from megatron_lite.convert.export_options import ExportOptions
from megatron_lite.convert.limits import Limits
from megatron_lite.convert.progress import progress_bar
from megatron_lite.convert.stored_model import StoredModel, refuse_mtp
from megatron_lite.errors import ConfigError
from megatron_lite.storage import Location, StrLocation, locate

_SHORT_NAMES = {"huggingface": "hf"}
_FLAGS = {"max_shard_bytes": "--max-shard-size"}
_COUNTS = ("tensor_model_parallel_size", "max_shard_bytes")


def export_formats() -> list[str]:
    """The values of --format."""
    return sorted(_exporters())


def _exporters() -> dict[str, str]:
    """The name of each format's module. None is imported, since some need an optional library."""
    folders = [path.parent.name for path in Path(__file__).parent.glob("*/exporter.py")]
    return {_SHORT_NAMES.get(folder, folder): f"{__package__}.{folder}.exporter" for folder in folders}


def export_checkpoint(
    source: StrLocation,
    dest: StrLocation,
    format: str,
    options: ExportOptions | None = None,
    *,
    progress: bool = False,
    leave_out: Sequence[str] = (),
) -> Location:
    """Write a checkpoint's model in another program's format. What the user must know about the result is a warning.

    Args:
        source: A --save folder (its newest checkpoint) or one iter_* folder, as a path or a URL.
        dest: A new or empty folder, or for GGUF a new file. It appears whole, or not at all.
        format: "hf", "peft", "turbomind", "gguf" or "megatron".
        options: The dtype and other choices. A format refuses those that it has no use for.
        progress: Show a bar.
        leave_out: Globs such as "head.*". A stored tensor that the model has no place for must match one.

    Example:
        export_checkpoint("runs/first", "exported", "hf", ExportOptions(dtype="bfloat16"))
    """
    options = options or ExportOptions()
    if not isinstance(options, ExportOptions):
        raise ConfigError(f"`options` is a {type(options).__name__}. Give an ExportOptions.")
    if format not in export_formats():
        raise ConfigError(f"There is no --format {format!r}. The formats are {', '.join(export_formats())}.")
    module = import_module(_exporters()[format])
    for name, value in asdict(options).items():
        flag = _FLAGS.get(name, "--" + name.replace("_", "-"))
        unsplit = name == "tensor_model_parallel_size" and value == 1
        if value is not None and name not in module.OPTIONS and not unsplit:
            raise ConfigError(f"--format {format} has no use for {flag}. Leave it out.")
        if value is not None and name in _COUNTS and not isinstance(value, Real):
            raise ConfigError(f"{flag} is {value!r}, but {name} must be a number.")
        if value is not None and name in _COUNTS and value < 1:
            raise ConfigError(f"{flag} must be at least 1, but is {value}.")
    if options.dtype not in (None, *module.DTYPES):
        choices = " or ".join(module.DTYPES)
        raise ConfigError(f"--format {format} has no --dtype {options.dtype}. Use --dtype {choices}.")
    is_file = getattr(module, "SINGLE_FILE", False)
    check_destination(dest, is_file=is_file)
    model = _open(source, format, getattr(module, "TAKES_INT4", False), leave_out)
    if not getattr(module, "TAKES_MTP", False):
        refuse_mtp(model, f"The export for --format {format}")
    if (settings := getattr(module, "SETTINGS", ())) is not None:
        Limits(f"--format {format}", model.config).require_known(settings)
    module.check(model, options)
    total = sum(map(math.prod, model.shapes.values()))
    with new_destination(dest, is_file=is_file) as target, progress_bar(total, "Exporting", show=progress) as bar:
        # A format may read a weight twice, as it does a tied head, or not at all.
        model.on_read = lambda count: bar.update(min(count, total - bar.n))
        module.write(model, target, options)
        model.on_read(total)
    return locate(dest)


def _open(source: StrLocation, format: str, takes_int4: bool, leave_out: Sequence[str]) -> StoredModel:
    if not is_quantized_folder(source):
        return StoredModel(source, leave_out=leave_out)
    if not takes_int4:
        raise ConfigError(
            f"{source} is a quantised folder, which --format {format} cannot hold. transformers and vLLM load it as it "
            "is; for another format, export the checkpoint that it was made from."
        )
    return QuantizedModel(source, leave_out=leave_out)
