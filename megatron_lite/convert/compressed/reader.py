"""An int4 compressed-tensors folder as the source of an export."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from megatron_lite import storage
from megatron_lite.convert.compressed.schemes import Grid, Quantized, unpack_nibbles
from megatron_lite.convert.huggingface.config_file import CONFIG_FILE, ConfigFile, read_json
from megatron_lite.convert.huggingface.importer import HuggingFaceSource
from megatron_lite.convert.huggingface.weight_files import FileTensor, find_tensors
from megatron_lite.convert.stored_model import StoredModel
from megatron_lite.data import Tokenizer
from megatron_lite.data.downloads import local_copy
from megatron_lite.errors import CheckpointError, ConfigError
from megatron_lite.layout import Box
from megatron_lite.models.stored import Metadata
from megatron_lite.storage import CHECK_THE_STORE, StrLocation, locate

_PARTS = ("_packed", "_scale", "_shape")
# The keys of quantization_config that are read, or that say only how the codes were found.
_QUANTIZATION_KEYS = {"quant_method", "format", "config_groups", "ignore", "quantization_status", "version"}
_QUANTIZATION_KEYS |= {"global_compression_ratio"}
_GROUP_KEYS = {"targets", "format", "weights", "input_activations"}
_WEIGHT_KEYS = {*Grid(4, "group").as_json(), "actorder", "observer", "observer_kwargs", "scale_dtype", "zp_dtype"}


def is_quantized_folder(path: StrLocation) -> bool:
    config = locate(path) / CONFIG_FILE
    try:
        return storage.exists(config) and "quantization_config" in read_json(local_copy(config))
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}. {CHECK_THE_STORE}") from error


def _refuse_unknown_keys(file: ConfigFile, known: set[str]) -> None:
    """Such as a rotation of the weights, or a quantised cache."""
    for key, value in file.values.items():
        if value and key not in known:
            file.refuse(key, "Quantise the model again with: megatron-lite quantize CKPT DEST --scheme w4a16")


def _group_size(file: ConfigFile) -> int:
    settings = file.inside("quantization_config")
    groups = settings.inside("config_groups")
    _refuse_unknown_keys(settings, _QUANTIZATION_KEYS)
    if settings.get("quant_method", str) == "compressed-tensors" and len(groups.values) == 1:
        group = groups.inside(next(iter(groups.values)))
        weights = group.inside("weights")
        _refuse_unknown_keys(group, _GROUP_KEYS)
        _refuse_unknown_keys(weights, _WEIGHT_KEYS)
        size = weights.get("group_size", int)
        plain = Grid(4, "group", group_size=size).as_json().items() <= weights.values.items()
        if size and plain and not group.values.get("input_activations") and weights.values.get("actorder") != "group":
            return size
    raise ConfigError(
        f"{file.name} describes a model that is not in symmetric int4 groups, the only quantised kind that can be "
        "exported. Make one with: megatron-lite quantize CKPT DEST --scheme w4a16 --calibration-text FILE"
    )


class _PackedSource(HuggingFaceSource):
    """Shows each packed linear as an ordinary weight, so that the usual checks of names and shapes apply."""

    def settings(self, file: ConfigFile) -> ConfigFile:
        self.group_size = _group_size(file)
        return ConfigFile({key: value for key, value in file.values.items() if key != "quantization_config"}, file.name)

    def identify(self, address: Any) -> None:
        """No adapter is ever trained on it."""

    def own_rows(self, name: str, packed: FileTensor) -> Tensor:
        """Of the codes or the scales of a linear layer, which may hold several of our tensors."""
        shape = (self.shapes[name][0], packed.layout.shape[1])
        return self._places[name][1].read(packed.read, Box.whole(shape))

    def files(self) -> dict[str, FileTensor]:
        found = find_tensors(self.path)
        self.packed: dict[str, list[FileTensor]] = {}
        for name in [name.removesuffix(_PARTS[0]) for name in found if name.endswith(_PARTS[0])]:
            words, scales, _ = (found.pop(name + suffix, None) for suffix in _PARTS)
            rows, columns = (*words.layout.shape, 0, 0)[:2] if words else (0, 0)
            fits = scales and scales.layout.shape == (rows, 8 * columns / self.group_size)
            if not (words and scales and fits and words.layout.dtype == torch.int32):
                raise CheckpointError(f"{self.name} has codes and scales of {name} that do not fit. Quantise it again.")
            self.packed[name] = [words, scales]
            found[name] = FileTensor(
                words.path, torch.empty(rows, 8 * columns, dtype=scales.layout.dtype, device="meta")
            )
        return found


class QuantizedModel(StoredModel):
    def __init__(self, path: StrLocation, *, leave_out: Sequence[str] = ()) -> None:
        self._source = source = _PackedSource(locate(path), leave_out=leave_out)
        self.group_size = source.group_size
        self.config = source.config
        self.shapes = source.shapes
        self.stored_config = self.config
        self.stored_shapes = self.shapes
        self.adapters = {}
        self.metadata = Metadata(self.config.architecture(), params_dtype=source.dtype, origin=source.origin)
        self.on_read = lambda _: None

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        return self._source.tokenizer

    def dtype_of(self, name: str) -> Any:
        return getattr(torch, self._source.dtype)

    def quantized(self, name: str) -> Quantized:
        """A linear's codes, from -8 to 7, and its scales."""
        if (parts := self._source.packed.get(self._source.their_name(name))) is None:
            raise CheckpointError(f"{self._source.name} holds {name} unquantised. Quantise every linear but the head.")
        words, scales = (self._source.own_rows(name, part) for part in parts)
        self.on_read(8 * words.numel())
        return Quantized(unpack_nibbles(words).to(torch.int8) - 8, scales)

    def read_into(self, name: str, out: Tensor, box: Box | None = None) -> Tensor:
        if self._source.their_name(name) in self._source.packed:
            return out.copy_(self.quantized(name).values()[(box or Box.whole(self.shapes[name])).slices])
        self.on_read(out.numel())
        return self._source.read(name, box, out=out)
