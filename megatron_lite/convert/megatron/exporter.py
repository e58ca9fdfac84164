"""A `torch_dist` checkpoint for Megatron-LM and megatron-core, which load it at any layout."""

from __future__ import annotations

import argparse
import json
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_lite.convert.engine_weights import require_finite
from megatron_lite.convert.export_options import FLOAT_DTYPES, ExportOptions
from megatron_lite.convert.megatron import folders
from megatron_lite.convert.megatron.arguments import arguments_of, inexpressible, padded_vocabulary
from megatron_lite.convert.megatron.dist_writer import DATA_FILE, DistWriter
from megatron_lite.convert.megatron.names import (
    EMBEDDING,
    EXPERT,
    FUSED_NORMS,
    HEAD,
    LAYER,
    SHARED_GATE,
    THEIR_SHARED_GATE,
    Weight,
    weights_of,
)
from megatron_lite.convert.readers import Exported, reader_notices
from megatron_lite.convert.stored_model import StoredModel
from megatron_lite.data import NullTokenizer
from megatron_lite.errors import CheckpointError

OPTIONS = ("dtype", "tensor_model_parallel_size")
DTYPES = FLOAT_DTYPES
SETTINGS = ("window_attn_skip_freq", "no_rope_freq", "softmax_scale", "moe_shared_expert_gate")

_BACKENDS = {
    "sharded_backend": "torch_dist",
    "sharded_backend_version": 1,
    "common_backend": "torch",
    "common_backend_version": 1,
}


def check(model: StoredModel, options: ExportOptions) -> None:
    if setting := inexpressible(model.config):
        raise CheckpointError(
            f"The model in {model.checkpoint.path} has {setting}, which --format megatron does not write. "
            "Try --format hf."
        )


def write(model: StoredModel, target: Path, options: ExportOptions) -> None:
    if options.tensor_model_parallel_size not in (None, 1):
        warnings.warn(
            "--tensor-model-parallel-size changes nothing in this export: Megatron loads it at any layout.",
            stacklevel=2,
        )
    for notice in reader_notices("megatron", Exported(model.config)):
        warnings.warn(notice, stacklevel=2)
    # From a release, Megatron-LM starts at iteration 0, and asks for no optimizer or random state.
    folder = target / folders.RELEASE
    folder.mkdir()
    dtype_name = options.dtype or model.metadata.params_dtype
    dtype = getattr(torch, dtype_name if dtype_name in DTYPES else "float32")
    args = _arguments(model, dtype)
    with open(folder / DATA_FILE, "wb") as file:
        writer = DistWriter(file)
        for name, weight in weights_of(model.config).items():
            _write_weight(writer, model, name, weight, dtype, args)
    writer.write_index(folder / folders.INDEX_FILE)
    common = {"args": argparse.Namespace(**args), "checkpoint_version": 3.0, "iteration": 0}
    torch.save(common | {"content_metadata": {"singleton_local_shards": False}}, folder / folders.COMMON_FILE)
    (folder / folders.BACKENDS_FILE).write_text(json.dumps(_BACKENDS))
    if model.tokenizer is not None:
        model.tokenizer.save(folder / folders.TOKENIZER_FOLDER)
    (target / folders.TRACKER_FILE).write_text(folders.RELEASE)


def _arguments(model: StoredModel, dtype: torch.dtype) -> dict[str, Any]:
    args = arguments_of(model.config) | {
        "params_dtype": dtype,
        "bf16": dtype == torch.bfloat16,
        "fp16": dtype == torch.float16,
        "ckpt_format": "torch_dist",
        "tensor_model_parallel_size": 1,
        "pipeline_model_parallel_size": 1,
        "expert_model_parallel_size": 1,
        "data_parallel_random_init": False,
        "no_save_optim": True,
        "no_save_rng": True,
        "consumed_train_samples": 0,
        "tokenizer_type": None,
    }
    if isinstance(model.tokenizer, NullTokenizer) and model.tokenizer.vocab_size == model.config.vocab_size:
        args |= {"tokenizer_type": "NullTokenizer", "vocab_size": model.config.vocab_size - 1}
    return args


def _write_weight(
    writer: DistWriter, model: StoredModel, name: str, weight: Weight, dtype: torch.dtype, args: dict[str, Any]
) -> None:
    key, index, counts = _stacked(name, args)
    keys = [key.replace(SHARED_GATE, THEIR_SHARED_GATE)]
    for plain, fused in FUSED_NORMS.items():
        if plain in key:
            keys = [key.replace(plain, fused)]
    # Before experts, the local spec asks for the fused name, and Transformer Engine's for the plain one.
    if ".pre_mlp_layernorm." in name and model.config.is_moe_layer(int(LAYER.findall(name)[0])):
        keys.append(key)

    rows = padded_vocabulary(model.config) if name in (EMBEDDING, HEAD) else weight.shape[0]
    # Balancing moves the bias in steps that 16 bits would round away.
    dtype = torch.float32 if name.endswith(".expert_bias") else dtype
    row = 0
    for block in _blocks(model, weight, rows, dtype):
        if dtype == torch.float16:
            require_finite(name, block)
        start = (*index, row, *(0 for _ in block.shape[1:]))
        for stored_key in keys:
            writer.add_chunk(stored_key, (*counts, rows, *block.shape[1:]), start, block[(None,) * len(index)])
        row += len(block)
    if name.endswith(".router.weight") and model.config.add_bias_linear:  # Megatron's router has one; ours has not.
        zeros = torch.zeros(*(1 for _ in index), rows, dtype=dtype)
        writer.add_chunk(key.removesuffix("weight") + "bias", (*counts, rows), (*index, 0), zeros)

    # Loading asks for the FP8 state of each linear, and with Transformer Engine of norms and attention too.
    module = key.rpartition(".")[0]
    shard = f"shard_{'.'.join(map(str, index or [0]))}_{'.'.join(map(str, counts or [1]))}"
    if key.startswith("decoder.") and not module.endswith((".router", ".input_layernorm", ".shared_expert_gate")):
        writer.add_none(f"{module}._extra_state/{shard}")
    if module.endswith(".linear_qkv"):
        writer.add_none(f"{module.removesuffix('linear_qkv')}core_attention._extra_state/{shard}")


def _stacked(name: str, args: dict[str, Any]) -> tuple[str, tuple[int, ...], tuple[int, ...]]:
    """A weight's key, and its index among the counts of the axes that stand for its layer and its expert."""
    axes = []
    # Layers are stacked only if the pattern says that they are all alike.
    if (layer := LAYER.search(name)) and args["moe_layer_freq"] == 1:
        axes.append((int(layer[0]), args["num_layers"]))
        name = name[: layer.start()] + name[layer.end() + 1 :]
    if expert := EXPERT.search(name):
        axes.append((int(expert[0]), args["num_experts"]))
        name = EXPERT.sub("experts", name)
    return name, tuple(index for index, _ in axes), tuple(count for _, count in axes)


def _blocks(model: StoredModel, weight: Weight, rows: int, dtype: torch.dtype) -> Iterator[Tensor]:
    """The weight as consecutive blocks of rows, with zeros up to `rows`."""
    if weight.groups == 1:
        yield from (model.read(part, dtype) for part in weight.parts)
    else:
        fused = torch.empty(weight.shape, dtype=dtype)
        for part in weight.parts:
            tensor = model.read(part, dtype)
            for source, target, count in weight.runs(part):
                fused[target : target + count] = tensor[source : source + count]
        yield fused
    if rows > weight.shape[0]:
        yield torch.zeros(rows - weight.shape[0], *weight.shape[1:], dtype=dtype)
