"""A Hugging Face folder: sharded safetensors, config.json, generation settings and the tokenizer."""

from __future__ import annotations

import warnings
from pathlib import Path

import torch

from megatron_lite.checkpoint.container import TensorFile
from megatron_lite.convert.export_options import FLOAT_DTYPES, ExportOptions
from megatron_lite.convert.huggingface.config_file import CONFIG_FILE, GENERATION_FILE, json_bytes
from megatron_lite.convert.huggingface.target import HuggingFaceTarget
from megatron_lite.convert.huggingface.tokenizer import write_tokenizer_files
from megatron_lite.convert.huggingface.weight_files import shard_names, write_index
from megatron_lite.convert.stored_model import StoredModel

OPTIONS = ("dtype", "max_shard_bytes")
DTYPES = FLOAT_DTYPES
SETTINGS = None  # `check` reads the family's keys back, and refuses every setting that did not survive.
TAKES_MTP = True  # `check` refuses it for a family that has none.
MAX_SHARD_BYTES = 5 * 10**9


def check(model: StoredModel, options: ExportOptions) -> None:
    HuggingFaceTarget(model, options.dtype, may_rewrite=True)


def write(model: StoredModel, target: Path, options: ExportOptions) -> None:
    converted = HuggingFaceTarget(model, options.dtype, may_rewrite=True)
    for notice in converted.notices():
        warnings.warn(notice, stacklevel=2)
    write_tokenizer_files(model, target)
    (target / CONFIG_FILE).write_bytes(json_bytes(converted.config()))
    if not model.config.reward_head:
        (target / GENERATION_FILE).write_bytes(json_bytes(converted.generation_config()))

    layouts = {name: converted.layout(name) for name in converted.tensors}
    sizes = {name: layout.nbytes for name, layout in layouts.items()}
    files = _share_out(sizes, options.max_shard_bytes or MAX_SHARD_BYTES)
    # One buffer serves every tensor: new ones would fragment the heap, and fault their pages in anew.
    buffer = torch.empty(max(sizes.values()), dtype=torch.uint8, device="cpu")
    for file_name, names in files.items():
        with (target / file_name).open("x+b") as file:
            container = TensorFile(file)
            # With the widest dtype first, every tensor is aligned for readers that map the file.
            for name in sorted(names, key=lambda name: -layouts[name].itemsize):
                out = buffer[: sizes[name]].view(layouts[name].dtype).view(layouts[name].shape)
                container.append(name, converted.fill(name, out))
            container.finish()
    write_index(target, files, sum(sizes.values()))


def _share_out(sizes: dict[str, int], limit: int) -> dict[str, list[str]]:
    """The tensors of each file. One that is larger than the limit gets a file of its own."""
    groups: list[list[str]] = []
    room = 0
    for name, size in sizes.items():
        if size > room:
            groups.append([])
            room = limit
        groups[-1].append(name)
        room -= size
    return dict(zip(shard_names(len(groups)), groups, strict=True))
