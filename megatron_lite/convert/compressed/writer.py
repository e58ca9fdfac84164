"""Writes a compressed-tensors folder, a tensor at a time."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save
from torch import Tensor

from megatron_lite.convert.compressed.opt import POSITION_OFFSET, POSITIONS, opt_config, opt_name
from megatron_lite.convert.compressed.schemes import Quantized, Scheme, pack
from megatron_lite.convert.engine_weights import require_finite
from megatron_lite.convert.huggingface.config_file import CONFIG_FILE, GENERATION_FILE, json_bytes
from megatron_lite.convert.huggingface.location import Location
from megatron_lite.convert.huggingface.target import HuggingFaceTarget
from megatron_lite.convert.huggingface.tokenizer import write_tokenizer_files
from megatron_lite.convert.huggingface.weight_files import shard_names, write_index
from megatron_lite.convert.readers import reader_notices
from megatron_lite.convert.stored_model import StoredModel
from megatron_lite.errors import ConfigError

# What is held in memory before it becomes a file.
_FILE_BYTES = 1 << 30


class CompressedWriter:
    """Refuses a model that the format cannot express. Tensors come by our names, and in our conventions.

    Attributes:
        names: Their name for each of our tensors that the format holds.
        as_opt: Whether the model is a GPT-2, which is written as an OPT.
        dtype: Of scales, and of all that is not quantised.
    """

    def __init__(self, model: StoredModel, scheme: Scheme, dtype: str | None) -> None:
        self._model = model
        self._scheme = scheme
        self._target = HuggingFaceTarget(model, dtype)
        self._config = self._target.config()
        self.as_opt = self._target.family.model_type == "gpt2"
        self.dtype: torch.dtype = getattr(torch, self._config["dtype"])
        self.names = {ours: theirs for theirs, parts in self._target.tensors.items() for ours in parts}
        if self.as_opt:
            self._config = opt_config(self._config, model.config)
            self.names = {n: opt_name(n) for n in self.names}
        else:
            self._refuse_rearranged_tensors()
        self._missing = dict.fromkeys(self.names)
        self._waiting: dict[str, Quantized] = {}
        self._pending: dict[str, Tensor] = {}
        self._files: list[list[str]] = []
        self._bytes = 0

    def _refuse_rearranged_tensors(self) -> None:
        """Codes and scales belong to a linear layer's rows. So those may be joined, and nothing else."""
        for theirs, parts in self._target.tensors.items():
            for name, location in parts.items():
                is_linear = ".linear_" in name and name.endswith(".weight")
                is_rearranged = location.transposed or location.unit_dim or location.expert is not None
                if is_rearranged or (len(parts) > 1 and not is_linear):
                    raise ConfigError(
                        f"A quantised folder cannot hold this {self._target.family.model_type} model, whose {theirs} "
                        "is not a plain linear layer's. Export it with --format hf, and quantise that elsewhere."
                    )

    def notices(self) -> list[str]:
        """What a user of the folder must be told."""
        notices = []
        if self._model.config.num_moe_experts and self._scheme.activations and not self._scheme.weights.floating:
            notices.append("The experts' activations stay in floating point.")
        if self.as_opt:
            notices.append("This GPT-2 model is written as an OPT, which computes the same.")
        exported = replace(
            self._target.exported(), family=self._config["model_type"], fp8=self._scheme.weights.floating
        )
        return notices + reader_notices("quantize", exported)

    def add(self, folder: Path, name: str, tensor: Tensor | Quantized) -> None:
        if name not in self.names:  # A bias of zeros, which an import made up.
            return
        theirs = self.names[name]
        if isinstance(tensor, Tensor):
            if shift := self._target.norm_shift(name):
                tensor = tensor + shift
            self._store(folder, name, {theirs: self._target.in_their_order(name, tensor.to(self.dtype))})
            return
        scheme = self._scheme.for_experts() if ".experts." in name else self._scheme
        codes, scales = (self._target.in_their_order(name, part) for part in tensor[:2])
        tensor = Quantized(codes, scales, tensor.input_scale)
        siblings = self._target.tensors.get(theirs, {})
        if len(siblings) > 1:
            self._waiting[name] = tensor
            if not self._waiting.keys() >= siblings.keys():
                del self._missing[name]
                return
            tensor = _joined([(location, self._waiting.pop(part)) for part, location in siblings.items()])
        codes, scales, _ = tensor
        parts = {f"{theirs}_scale": scales.to(self.dtype)}
        bits = scheme.weights.bits
        if scheme.format == "pack-quantized":
            parts[f"{theirs}_packed"] = pack(codes + 2 ** (bits - 1), bits)
            parts[f"{theirs}_shape"] = torch.tensor(codes.shape)
        else:
            parts[theirs] = codes.to(torch.float8_e4m3fn if scheme.weights.floating else torch.int8)
        if tensor.input_scale is not None:
            parts[theirs.removesuffix("weight") + "input_scale"] = tensor.input_scale.to(self.dtype, copy=True).view(1)
        self._store(folder, name, parts)

    def finish(self, folder: Path) -> None:
        """Whatever was not added is copied from the checkpoint."""
        assert not self._waiting, "the parts of a fused linear layer are quantised together"
        for name in list(self._missing):
            tensor = torch.empty(self._target.shapes[name], dtype=self.dtype, device="cpu")
            self._target.read(name, tensor)
            if self.as_opt and name == POSITIONS:
                tensor = F.pad(tensor, (0, 0, POSITION_OFFSET, 0))
            self._store(folder, name, {self.names[name]: tensor})
        self._flush(folder)
        files = dict(zip(shard_names(len(self._files)), self._files, strict=True))
        for number, file_name in enumerate(files, 1):
            (folder / str(number)).rename(folder / file_name)
        write_index(folder, files, self._bytes)
        write_tokenizer_files(self._model, folder)
        (folder / CONFIG_FILE).write_bytes(json_bytes(self._config | {"quantization_config": self._quantization()}))
        (folder / GENERATION_FILE).write_bytes(json_bytes(self._target.generation_config()))

    def _quantization(self) -> dict[str, Any]:
        groups = {"group_0": self._scheme.as_json(["Linear"])}
        ignored = ["lm_head"]
        if self._model.config.num_moe_experts:
            ignored.append(r"re:.*\.gate$")  # The routers.
            if self._model.config.moe_shared_expert_gate:
                ignored.append(r"re:.*\.shared_expert_gate$")
            # vLLM has no kernel for FP8 experts of weights alone, so those stay in the first group.
            if self._scheme.activations and not self._scheme.weights.floating:
                groups["group_1"] = self._scheme.for_experts().as_json([r"re:.*\.experts\..*"])
        formats = {group["format"] for group in groups.values()}
        return {
            "quant_method": "compressed-tensors",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            "ignore": ignored,
            "config_groups": groups,
        }

    def _store(self, folder: Path, name: str, tensors: dict[str, Tensor]) -> None:
        del self._missing[name]
        for theirs, tensor in tensors.items():
            if tensor.dtype == self.dtype:
                require_finite(name, tensor)
            self._pending[theirs] = tensor.cpu().contiguous()
            self._bytes += tensor.nbytes
        if sum(tensor.nbytes for tensor in self._pending.values()) >= _FILE_BYTES:
            self._flush(folder)

    def _flush(self, folder: Path) -> None:
        if self._pending:
            self._files.append(list(self._pending))
            path = folder / str(len(self._files))
            path.write_bytes(save(self._pending, {"format": "pt"}))
            self._pending = {}


def _joined(parts: list[tuple[Location, Quantized]]) -> Quantized:
    """One linear layer from several that read the same input, and so have the same input scale."""
    location, first = parts[0]
    rows = location.shape[0]
    codes = first.codes.new_empty(rows, first.codes.shape[1])
    scales = first.scales.new_empty(rows, first.scales.shape[1])
    for location, part in parts:
        for whole, values in ((codes, part.codes), (scales, part.scales)):
            replace(location, our_shape=tuple(values.shape)).fill(whole, partial(Tensor.copy_, other=values))
    return Quantized(codes, scales, first.input_scale)
