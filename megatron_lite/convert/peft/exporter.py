"""A PEFT folder: a LoRA run's adapter, with the generation settings and the tokenizer."""

from __future__ import annotations

import warnings
from pathlib import Path

from megatron_lite.checkpoint.container import TensorFile
from megatron_lite.convert.export_options import FLOAT_DTYPES, ExportOptions
from megatron_lite.convert.huggingface.config_file import GENERATION_FILE, json_bytes
from megatron_lite.convert.huggingface.tokenizer import write_tokenizer_files
from megatron_lite.convert.peft.adapter import PeftAdapter
from megatron_lite.convert.stored_model import StoredModel

OPTIONS = ("dtype",)
DTYPES = FLOAT_DTYPES
SETTINGS = None  # As for `hf`: the adapter's base must belong to a family.


def check(model: StoredModel, options: ExportOptions) -> None:
    PeftAdapter(model, options.dtype)


def write(model: StoredModel, target: Path, options: ExportOptions) -> None:
    adapter = PeftAdapter(model, options.dtype)
    write_tokenizer_files(model, target)
    (target / "adapter_config.json").write_bytes(json_bytes(adapter.config()))
    (target / GENERATION_FILE).write_bytes(json_bytes(adapter.merged.generation_config()))
    with (target / "adapter_model.safetensors").open("x+b") as file:
        container = TensorFile(file)
        for name, tensor in adapter.tensors():
            container.append(name, tensor)
            # Otherwise the embedding would stay alive while the head is read.
            del tensor
        container.finish()
    for notice in adapter.notices():
        warnings.warn(notice, stacklevel=2)
