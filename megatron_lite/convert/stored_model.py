"""A checkpoint as the source of an export."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Sequence
from functools import cached_property, reduce
from typing import TypeVar

import torch
from torch import Tensor

from megatron_lite.architecture.model import model_spec
from megatron_lite.checkpoint import Checkpoint
from megatron_lite.config import TransformerConfig
from megatron_lite.data import Tokenizer
from megatron_lite.layout import Box
from megatron_lite.models.lora import factor_names
from megatron_lite.models.mtp import is_mtp_tensor
from megatron_lite.models.omissions import Omissions, describe_names
from megatron_lite.models.stored import Metadata, account_for_tensors, stored_shapes, stored_tokenizer
from megatron_lite.storage import StrLocation

ORIGIN_KEY = "huggingface"
"""Where `Metadata.origin` keeps what a Hugging Face model brought along."""
# What merging accounts for. Any other setting of the adapters stays in `config`, where each format refuses it.
_MERGED = ("lora_rank", "lora_alpha", "lora_target_modules", "lora_train_embeddings")

Value = TypeVar("Value")


def _without_mtp(by_name: dict[str, Value]) -> dict[str, Value]:
    return {name: value for name, value in by_name.items() if not is_mtp_tensor(name)}


def _with_mup_spelled_out(config: TransformerConfig) -> TransformerConfig:
    """A trained muP model is one with two multipliers. Each format can write, fold or refuse those."""
    if not config.use_mup:
        return config
    plain = dataclasses.replace(config, use_mup=False, mup_base_hidden_size=None, mup_base_head_dim=None)
    spec = model_spec(config)
    plain.logit_multiplier = spec.head.multiplier
    plain.softmax_scale = next(filter(None, (getattr(b.sublayer, "scale", None) for b in spec.distinct_branches)), None)
    # With heads of two sizes, no one scale will do. Every format then refuses muP itself.
    return plain if model_spec(plain) == spec else config


def refuse_mtp(model: StoredModel, holder: str) -> None:
    """For a `holder`, such as a format, that has no place for multi-token prediction."""
    names = [name for name in model.stored_shapes if is_mtp_tensor(name)]
    Omissions().allow(
        names,
        lambda names: (
            f"{holder} has no place for this model's multi-token prediction: {describe_names(names)}. The next "
            "token's logits are the same without it."
        ),
    )


class StoredModel:
    """The weights of a checkpoint, one logical tensor at a time. A LoRA model appears merged, as a plain one.

    It refuses stored tensors that the model has no place for, unless they match a glob of `leave_out`. Globs that
    match all the tensors of multi-token prediction give the model without it.

    Attributes:
        config: Its `max_position_embeddings` covers the length that the run trained at.
        shapes: Every weight's shape by name, in forward order.
        stored_config, stored_shapes: As `config` and `shapes`, but as stored: with the adapters.
        adapters: For each weight that has an adapter, the names of its A and B.
        on_read: Is told the number of elements of each read, for a progress bar.
    """

    def __init__(self, path: Checkpoint | StrLocation, *, leave_out: Sequence[str] = ()) -> None:
        self.checkpoint = path if isinstance(path, Checkpoint) else Checkpoint(path)
        self.metadata = Metadata.of(self.checkpoint)
        self.stored_config = self.metadata.model()
        self.stored_shapes = stored_shapes(self.checkpoint, self.stored_config)
        if all(map(Omissions(leave_out).covers, filter(is_mtp_tensor, self.stored_shapes))):
            self.stored_config.mtp_num_layers = None
            self.stored_shapes = _without_mtp(self.stored_shapes)
        self.shapes = self.stored_shapes
        account_for_tensors(self.checkpoint, self.stored_shapes, leave_out)
        self.config = TransformerConfig()
        self.config.adopt_architecture(
            {name: value for name, value in self.metadata.architecture.items() if name not in _MERGED}
        )
        self.config.mtp_num_layers = self.stored_config.mtp_num_layers
        self.config.max_position_embeddings = self.metadata.longest_sequence()
        self.config = _with_mup_spelled_out(self.config)
        self.adapters: dict[str, tuple[str, str]] = {}
        if self.stored_config.lora_rank:
            self.shapes = stored_shapes(self.checkpoint, self.config)
            factors = {name: factor_names(name) for name in self.shapes}
            self.adapters = {name: (a, b) for name, (a, b) in factors.items() if b in self.stored_shapes}
        self.on_read: Callable[[int], object] = lambda _: None

    def without_mtp(self) -> StoredModel:
        """The same model without the layers of multi-token prediction, for a caller who tells the user so."""
        model = copy.copy(self)
        model.config = dataclasses.replace(self.config, mtp_num_layers=None)
        model.stored_config = dataclasses.replace(self.stored_config, mtp_num_layers=None)
        model.shapes = _without_mtp(self.shapes)
        model.stored_shapes = _without_mtp(self.stored_shapes)
        model.adapters = _without_mtp(self.adapters)
        return model

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        return stored_tokenizer(self.checkpoint)

    def dtype_of(self, name: str) -> torch.dtype:
        """The stored dtype. A merged weight has at least float32, since 16 bits would round a small update away."""
        if name not in self.adapters:
            return self.checkpoint.tensors[name].dtype
        dtypes = (self.checkpoint.tensors[part].dtype for part in (name, *self.adapters[name]))
        return reduce(torch.promote_types, dtypes, torch.float32)

    def read(self, name: str, dtype: torch.dtype | None = None, box: Box | None = None) -> Tensor:
        """A weight, or a region of it, with its checksums checked. By default it has `dtype_of(name)`."""
        box = box or Box.whole(self.stored_shapes[name])
        return self.read_into(name, torch.empty(box.shape, dtype=dtype or self.dtype_of(name)), box)

    def read_into(self, name: str, out: Tensor, box: Box | None = None) -> Tensor:
        """`out` may have any dtype and strides."""
        box = box or Box.whole(self.stored_shapes[name])
        if name in self.adapters:
            self._merge(name, box, out)
        else:
            self.checkpoint.read(name, box, out=out)
        self.on_read(box.numel)
        return out

    def _merge(self, name: str, box: Box, out: Tensor) -> None:
        dtype = self.dtype_of(name)
        rows, columns = box.slices
        a, b = (self.checkpoint.read(factor).to(dtype) for factor in self.adapters[name])
        wide = out if out.dtype == dtype else torch.empty(box.shape, dtype=dtype)
        self.checkpoint.read(name, box, out=wide)
        wide.addmm_(b[rows], a[:, columns], alpha=self.stored_config.lora_alpha / len(a))
        out.copy_(wide)
