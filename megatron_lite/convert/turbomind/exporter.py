"""TurboMind's weight directory: one bare array for each weight and tensor-parallel rank.

lmdeploy 0.1.0 to 0.5.3 read layout A, and 0.6.4 to 0.7.3 layout B. Linear weights are stored `[in, out]`.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from megatron_lite.convert.compressed.reader import QuantizedModel
from megatron_lite.convert.engine_weights import (
    EMBEDDING,
    HEAD,
    read_weight,
    reorder_rope,
    require_zero,
    row_blocks,
    write_values,
)
from megatron_lite.convert.export_options import ExportOptions
from megatron_lite.convert.huggingface.config_file import CONFIG_FILE, json_bytes
from megatron_lite.convert.huggingface.target import HuggingFaceTarget
from megatron_lite.convert.huggingface.tokenizer import write_tokenizer_files
from megatron_lite.convert.limits import Limits
from megatron_lite.convert.readers import Exported, reader_notices
from megatron_lite.convert.special_tokens import SpecialTokens, reply_terminator
from megatron_lite.convert.stored_model import StoredModel
from megatron_lite.convert.turbomind.config_files import config_ini, config_yaml, has_attention_bias, padded
from megatron_lite.convert.turbomind.int4 import GROUP_SIZE, TILE, int4_files
from megatron_lite.errors import ConfigError

OPTIONS = ("dtype", "tensor_model_parallel_size", "turbomind_layout")
DTYPES = ("float16", "bfloat16")
TAKES_INT4 = True

_USE_B = "Use --turbomind-layout B, which lmdeploy 0.7.3 reads."


def check(model: StoredModel, options: ExportOptions) -> None:
    layout, ranks, _ = _choices(model, options)
    if layout not in ("A", "B"):
        raise ConfigError(f"--turbomind-layout must be A or B, not {layout}.")
    config = model.config
    limits = Limits(f"TurboMind's layout {layout}", config)
    limits.require_llama_block()
    limits.require(qk_layernorm=(False,))
    if config.kv_channels not in (64, 128):
        limits.refuse("kv_channels", "its heads have 128 channels, or in layout B also 64")
    if layout == "A":
        if config.num_moe_experts:
            limits.refuse("num_moe_experts", "it has no experts", _USE_B)
        if config.kv_channels != 128:
            limits.refuse("kv_channels", "its heads have 128 channels", _USE_B)
        if config.hidden_size != config.num_attention_heads * config.kv_channels:
            limits.refuse("hidden_size", "it takes the hidden size to be heads x 128", _USE_B)
        if config.rope_scaling_type == "yarn":
            limits.refuse("rope_scaling_type", "it has linear and llama3 scaling only", _USE_B)
    _check_ranks(model, layout, ranks)
    if isinstance(model, QuantizedModel):
        _check_int4(model, options, ranks)
    require_zero(model, [name for name in model.shapes if ".mlp." in name and name.endswith(".bias")], limits.engine)


def write(model: StoredModel, target: Path, options: ExportOptions) -> None:
    layout, ranks, dtype = _choices(model, options)
    for notice in reader_notices("turbomind", Exported(model.config, family=f"layout {layout}")):
        warnings.warn(notice, stacklevel=2)
    weights = target / "triton_models" / "weights"
    weights.mkdir(parents=True)
    if layout == "A":
        special = SpecialTokens.of(model)
        if (terminator := reply_terminator(model.tokenizer)) is not None:  # The file has room for one stop token.
            special = replace(special, stops=(terminator,))
        (weights / "config.ini").write_text(config_ini(model.config, special, ranks, dtype))
        companions = target / "triton_models" / "tokenizer"
        companions.mkdir()
    else:
        (weights / "config.yaml").write_text(config_yaml(model.config, ranks, dtype))
        companions = target
    write_tokenizer_files(model, companions)
    (companions / CONFIG_FILE).write_bytes(json_bytes(_model_card(model)))

    writer = _Writer(model, weights, ranks, torch.float16 if dtype == "int4" else getattr(torch, dtype), layout)
    writer.vocabulary(split=layout == "B")
    for layer in range(model.config.num_layers):
        writer.layer(f"decoder.layers.{layer}", f"layers.{layer}", sparse=model.config.is_moe_layer(layer))
    writer.save("norm.weight", writer.read("decoder.final_layernorm.weight"))


def _choices(model: StoredModel, options: ExportOptions) -> tuple[str, int, str]:
    dtype = options.dtype or ("bfloat16" if model.metadata.params_dtype == "bfloat16" else "float16")
    dtype = "int4" if isinstance(model, QuantizedModel) else dtype
    ranks = options.tensor_model_parallel_size
    return options.turbomind_layout or "A", 1 if ranks is None else ranks, dtype


def _check_ranks(model: StoredModel, layout: str, ranks: int) -> None:
    config = model.config
    heads = config.num_attention_heads
    groups = config.num_query_groups
    divisors = [size for size in range(1, heads + 1) if heads % size == 0]
    in_b = [size for size in divisors if 0 in (groups % size, size % groups) and config.hidden_size % size == 0]
    allowed = in_b if layout == "B" else [size for size in divisors if groups % size == 0]
    if ranks not in allowed:
        raise ConfigError(
            f"--tensor-model-parallel-size {ranks} cannot split {heads} heads, {groups} key-value heads and a hidden "
            f"size of {config.hidden_size} in TurboMind's layout {layout}. Use one of {', '.join(map(str, allowed))}"
            + (", or --turbomind-layout B, which repeats key-value heads." if ranks in in_b else ".")
        )


def _check_int4(model: QuantizedModel, options: ExportOptions, ranks: int) -> None:
    if options.dtype == "bfloat16":
        raise ConfigError("TurboMind runs int4 models in float16 only. Drop --dtype.")
    if model.group_size != GROUP_SIZE:
        raise ConfigError(
            f"TurboMind's int4 has groups of {GROUP_SIZE}, but this model's have {model.group_size}. Quantise it "
            f"with --group-size {GROUP_SIZE} if its widths allow, or else export it unquantised."
        )
    for name, shape in model.shapes.items():
        if ".linear_" in name and len(shape) == 2 and ".key." not in name and ".value." not in name:
            by_inputs = ".linear_proj." in name or ".linear_fc2." in name
            width, unit = (shape[1], GROUP_SIZE) if by_inputs else (shape[0], TILE)
            if width % (unit * ranks):
                raise ConfigError(
                    f"In int4 each rank's part of {name} must be a multiple of {unit} wide, but {ranks} rank(s) share "
                    f"{width}. Lower --tensor-model-parallel-size."
                )


def _model_card(model: StoredModel) -> dict[str, object]:
    """The config.json beside the tokenizer, from which lmdeploy learns the kind of model and its length."""
    config = model.config
    try:
        return HuggingFaceTarget(model).config()
    except ConfigError:  # TurboMind runs some models that no Hugging Face family describes.
        family = "Mixtral" if config.num_moe_experts else "Llama"
        length = {"max_position_embeddings": config.max_position_embeddings} if config.max_position_embeddings else {}
        return {"architectures": [f"{family}ForCausalLM"], "model_type": family.lower(), **length}


@dataclass(frozen=True)
class _Writer:
    model: StoredModel
    folder: Path
    ranks: int
    dtype: torch.dtype
    layout: str

    def read(self, name: str) -> Tensor:
        return read_weight(self.model, name, self.dtype, interleaved_rope=True)

    def save(self, name: str, *parts: Tensor) -> None:
        """One file of vectors, or of matrices with equally many rows, side by side."""
        with open(self.folder / name, "wb") as file:
            for block in row_blocks(*map(torch.atleast_2d, parts)):
                write_values(file, block)

    def parts(self, name: str) -> list[Tensor]:
        """A linear's `[out, in]` weight, or its int4 codes and their scales. A bias has one part too."""
        if isinstance(self.model, QuantizedModel) and name.endswith(".weight"):
            codes, scales, _ = self.model.quantized(name)
            return [reorder_rope(self.model.config, name, part, interleaved=True) for part in (codes, scales)]
        return [self.read(name)]

    def save_linear(self, stem: str, kind: str, *linears: Sequence[Tensor]) -> None:
        """One rank's `parts` of some linears, whose outputs go side by side."""
        if len(linears[0]) == 1:
            self.save(f"{stem}.{kind}", *(parts[0].t() for parts in linears))
            return
        codes, scales = (torch.cat(alike).t() for alike in zip(*linears, strict=True))
        for suffix, values in int4_files(codes, scales, self.layout).items():
            with open(self.folder / f"{stem}.{suffix}", "wb") as file:
                write_values(file, values.contiguous())

    def shards(self, weight: Tensor, dim: int) -> Iterator[tuple[int, Tensor]]:
        """Equal runs, filled up with zeros. A zero channel of a gated MLP adds nothing to its output."""
        size = padded(weight.shape[dim], self.ranks) // self.ranks
        for rank in range(self.ranks):
            shard = weight[(slice(None),) * dim + (slice(rank * size, (rank + 1) * size),)]
            if missing := size - shard.shape[dim]:
                shard = torch.nn.functional.pad(shard, (0, missing) if dim else (0, 0, 0, missing))
            yield rank, shard

    def vocabulary(self, *, split: bool) -> None:
        table = self._padded_table(EMBEDDING)
        self._table("tok_embeddings", table, 1 if split else None)
        if HEAD in self.model.shapes:
            del table
            table = self._padded_table(HEAD)
        self._table("output", table, 0 if split else None)

    def layer(self, ours: str, theirs: str, *, sparse: bool) -> None:
        config = self.model.config
        self.save(f"{theirs}.attention_norm.weight", self.read(f"{ours}.input_layernorm.weight"))
        self._qkv(ours, theirs, "weight")
        self._linear(f"{ours}.self_attention.linear_proj", f"{theirs}.attention.wo", dim=1)
        if has_attention_bias(config):
            self._qkv(ours, theirs, "bias")
            name = f"{ours}.self_attention.linear_proj.bias"
            bias = self.read(name) if config.add_bias_linear else torch.zeros(config.hidden_size, dtype=self.dtype)
            for rank in range(self.ranks):  # Whole on every rank: the engine adds it after the all-reduce.
                self.save(f"{theirs}.attention.wo.{rank}.bias", bias)

        self.save(f"{theirs}.ffn_norm.weight", self.read(f"{ours}.pre_mlp_layernorm.weight"))
        if not sparse:
            self._mlp(f"{ours}.mlp", f"{theirs}.feed_forward")
            return
        self.save(f"{theirs}.moe_ffn.gate.weight", self.read(f"{ours}.mlp.router.weight").t())
        for expert in range(config.num_moe_experts or 0):
            self._mlp(f"{ours}.mlp.experts.{expert}", f"{theirs}.moe_ffn.experts.{expert}")

    def _padded_table(self, name: str) -> Tensor:
        table = self.read(name)
        missing = padded(len(table), self.ranks) - len(table)
        return torch.nn.functional.pad(table, (0, 0, 0, missing)) if missing else table

    def _table(self, name: str, table: Tensor, dim: int | None) -> None:
        if dim is None:
            self.save(f"{name}.weight", table)
            return
        for rank, shard in self.shards(table, dim):
            self.save(f"{name}.{rank}.weight", shard)

    def _qkv(self, ours: str, theirs: str, kind: str) -> None:
        """With more ranks than key-value heads, neighbouring ranks get copies of one head."""
        groups = min(self.model.config.num_query_groups, self.ranks)

        def cut(name: str, runs: int) -> list[tuple[Tensor, ...]]:
            parts = self.parts(f"{ours}.self_attention.linear_qkv.{name}.{kind}")
            return list(zip(*(part.chunk(runs) for part in parts), strict=True))

        query = cut("query", self.ranks)
        key = cut("key", groups)
        value = cut("value", groups)
        for rank in range(self.ranks):
            group = rank * groups // self.ranks
            self.save_linear(f"{theirs}.attention.w_qkv.{rank}", kind, query[rank], key[group], value[group])

    def _mlp(self, ours: str, theirs: str) -> None:
        if isinstance(self.model, QuantizedModel) and self.layout == "A":  # Its gate and up alternate in one matrix.
            gate, up = (self.parts(f"{ours}.linear_fc1.{name}.weight") for name in ("gate", "up"))
            self._split([torch.stack(pair, 1).flatten(0, 1) for pair in zip(gate, up, strict=True)], f"{theirs}.w13", 0)
        else:
            self._linear(f"{ours}.linear_fc1.gate", f"{theirs}.w1", dim=0)
            self._linear(f"{ours}.linear_fc1.up", f"{theirs}.w3", dim=0)
        self._linear(f"{ours}.linear_fc2", f"{theirs}.w2", dim=1)

    def _linear(self, ours: str, theirs: str, dim: int) -> None:
        self._split(self.parts(f"{ours}.weight"), theirs, dim)

    def _split(self, parts: list[Tensor], theirs: str, dim: int) -> None:
        for rank, shards in enumerate(zip(*(self.shards(part, dim) for part in parts), strict=True)):
            self.save_linear(f"{theirs}.{rank}", "weight", [shard for _, shard in shards])
