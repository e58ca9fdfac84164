"""GGUF, the single file that llama.cpp runs."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import numpy as np
import torch
from torch import Tensor

from megatron_lite.convert.engine_weights import read_weight, require_finite, row_blocks, write_values
from megatron_lite.convert.export_options import ExportOptions
from megatron_lite.convert.gguf.architecture import (
    INTERLEAVED_ROPE,
    OWN_SETTINGS,
    add_settings,
    architecture_of,
    check_architecture,
    rope_divisors,
    tensor_sources,
)
from megatron_lite.convert.gguf.tokenizer import add_tokenizer, text_steps
from megatron_lite.convert.readers import Exported, reader_notices
from megatron_lite.convert.stored_model import StoredModel
from megatron_lite.extras import import_extra

if TYPE_CHECKING:
    from gguf import GGUFWriter

SINGLE_FILE = True
OPTIONS = ("dtype",)
SETTINGS = tuple(name for names in OWN_SETTINGS.values() for name in names)

_TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "q8_0": "Q8_0"}
DTYPES = tuple(_TYPES)
_READ_AS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "Q8_0": torch.float32}
_Q8_BLOCK = 32
# llama.cpp adds or multiplies these in float32, and rounding a router would change its choices.
_ALWAYS_F32 = ("position_embd.weight", "ffn_gate_inp.weight")


@dataclass(frozen=True)
class _Entry:
    """A tensor of the file. Its parts are read one at a time, so that stacked experts never meet in memory."""

    name: str
    shape: tuple[int, ...]
    type: str
    parts: Sequence[Callable[[], Tensor]]


def check(model: StoredModel, options: ExportOptions) -> None:
    import_extra("gguf", "--format gguf", "gguf")
    check_architecture(model)
    _header(model, _file_type(model, options))


def write(model: StoredModel, target: Path, options: ExportOptions) -> None:
    from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

    for notice in reader_notices("gguf", Exported(model.config, text_steps=text_steps(model.tokenizer))):
        warnings.warn(notice, stacklevel=2)
    file_type = _file_type(model, options)
    writer = _header(model, file_type)
    entries = _entries(model, file_type)
    for entry in entries:
        raw = GGMLQuantizationType[entry.type]
        block, block_bytes = GGML_QUANT_SIZES[raw]
        size = math.prod(entry.shape) // block * block_bytes
        writer.add_tensor_info(entry.name, entry.shape, np.dtype(np.float32), size, raw_dtype=raw)
    try:
        writer.write_header_to_file(target)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    # GGUFWriter takes only whole tensors, and one layer's stacked experts may be gigabytes.
    with open(target, "ab") as file:
        writer.write_padding(file, file.tell())
        for entry in entries:
            for read in entry.parts:
                _write_part(file, entry, read())
            writer.write_padding(file, file.tell())


def _file_type(model: StoredModel, options: ExportOptions) -> str:
    return _TYPES.get(options.dtype or model.metadata.params_dtype, "F32")


def _header(model: StoredModel, file_type: str) -> GGUFWriter:
    """All the metadata, still in memory."""
    from gguf import GGML_QUANT_VERSION, GGUFWriter, LlamaFileType

    writer = GGUFWriter(None, architecture_of(model.config))
    writer.add_file_type(LlamaFileType["ALL_F32" if file_type == "F32" else f"MOSTLY_{file_type}"])
    writer.add_quantization_version(GGML_QUANT_VERSION)
    add_settings(writer, model.config)
    add_tokenizer(writer, model)
    return writer


def _entries(model: StoredModel, file_type: str) -> list[_Entry]:
    config = model.config
    architecture = architecture_of(model.config)
    entries = []
    if config.rotary_channels and config.rope_scaling_type == "llama3":
        divisors = torch.tensor(rope_divisors(config), dtype=torch.float32)
        entries.append(_Entry("rope_freqs.weight", (len(divisors),), "F32", [lambda: divisors]))
    read = partial(read_weight, model, interleaved_rope=architecture in INTERLEAVED_ROPE)
    for name, sources in tensor_sources(model.shapes, architecture).items():
        first = model.shapes[sources[0]]
        shape = (len(sources), *first) if "_exps." in name else (len(sources) * first[0], *first[1:])
        kind = "F32" if len(shape) == 1 or name.endswith(_ALWAYS_F32) else file_type
        if kind == "Q8_0" and shape[-1] % _Q8_BLOCK:  # A block cannot span rows.
            kind = "F16"
        entries.append(_Entry(name, shape, kind, [partial(read, source, _READ_AS[kind]) for source in sources]))
    return entries


def _write_part(file: BinaryIO, entry: _Entry, weight: Tensor) -> None:
    from gguf import GGMLQuantizationType, quantize

    if entry.type != "Q8_0":
        write_values(file, weight)
        return
    for rows in row_blocks(weight):
        require_finite(f"The Q8_0 scale of {entry.name}", (rows.abs().amax() / 127).half())
        file.write(quantize(rows.numpy(), GGMLQuantizationType.Q8_0).data)
