"""A Hugging Face model, read by our tensors' names."""

from __future__ import annotations

import re
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from megatron_lite.architecture.config import DTYPES
from megatron_lite.checkpoint import Shard
from megatron_lite.checkpoint.chunks import CHUNK_BYTES, DTYPE_NAMES, cut_box
from megatron_lite.checkpoint.tiling import is_inside
from megatron_lite.config import validate_model
from megatron_lite.config.data import DataConfig
from megatron_lite.convert.allow_list import describe_settings, warn_of_guesses
from megatron_lite.convert.engine_weights import EMBEDDING, HEAD
from megatron_lite.convert.huggingface.base_model import record_base
from megatron_lite.convert.huggingface.config_file import CONFIG_FILE, GENERATION_FILE, ConfigFile, read_json
from megatron_lite.convert.huggingface.families import all_families
from megatron_lite.convert.huggingface.family import bias_group
from megatron_lite.convert.huggingface.hub import VOCABULARY_FILES, ModelFolder
from megatron_lite.convert.huggingface.keys import sort_keys
from megatron_lite.convert.huggingface.location import Location
from megatron_lite.convert.huggingface.quantized import split_quantization
from megatron_lite.convert.huggingface.weight_files import FileTensor, find_tensors
from megatron_lite.convert.huggingface.wrapper import find_wrapped_text
from megatron_lite.convert.stored_model import ORIGIN_KEY
from megatron_lite.data import Tokenizer, build_tokenizer
from megatron_lite.errors import CheckpointError, ConfigError, DataError
from megatron_lite.layout import Box, Layout
from megatron_lite.models import logical_tensors
from megatron_lite.models.omissions import Omissions, describe_names
from megatron_lite.storage import StrLocation

_MISMATCH = f"Check that the weights and the {CONFIG_FILE} belong to the same causal language model."


class HuggingFaceSource:
    """Opening checks the settings, and every tensor's name, shape and dtype. No file stays open.

    Unknown keys and tensors are refused, unless they match a glob of `leave_out`.

    Attributes:
        shapes: Every logical tensor's shape by name, in forward order.
        dtype: The name of the dtype that most weights have.
        used_globs: Those of `leave_out` that matched something.
    """

    def __init__(self, source: StrLocation, *, leave_out: Sequence[str] = (), warn_of_idle_globs: bool = True) -> None:
        self._omissions = Omissions(leave_out)
        folder = ModelFolder(source)
        self.name = folder.name
        self.path = folder.path
        file = ConfigFile(read_json(self.path / CONFIG_FILE), f"The {CONFIG_FILE} of {self.name}")
        families = all_families()
        wrapped = find_wrapped_text(file, families)
        file, dequantize = split_quantization(self.settings(wrapped.file if wrapped else file))
        for family in families.values():
            if file.values.get("model_type") in family.aliases:
                file = ConfigFile({**file.values, "model_type": family.model_type}, file.name)
        if (model_type := file.get("model_type", str)) not in families:
            file.refuse("model_type", f"The families are {', '.join(families)}. A --plugin can add another.")
        self._family = families[model_type]
        if self._omissions.covers("score.weight"):  # Without its head, a tied classifier is a language model.
            file = file.without("architectures")
        self.config = self._family.read(file)
        try:
            validate_model(self.config, Layout())
        except ConfigError as error:
            raise ConfigError(f"{file.name} describes a model that cannot be built. In our flags: {error}") from None
        kept = self._account_for_keys(file)
        generation = read_json(self.path / GENERATION_FILE) if (self.path / GENERATION_FILE).exists() else None

        folder.fetch_weights()
        found = dequantize(self.files())
        if wrapped:
            found = wrapped.text_tensors(found, self._family.prefix)
            self._untie_a_distinct_head(found)
        self._settle_mtp(file, found)
        self.shapes = {part.name: tuple(part.shape) for part in logical_tensors(self.config)}
        absent = set(map(bias_group, self.shapes)) - self._family.bias_groups(file) - {None}
        self._places = self._match(found, [n for n in self.shapes if bias_group(n) not in absent])
        self._omissions.report(used_elsewhere=() if warn_of_idle_globs else leave_out)
        self.used_globs = self._omissions.used_globs()
        sizes: Counter[torch.dtype] = Counter()
        for name, (tensor, _) in self._places.items():
            sizes[tensor.layout.dtype] += Box.whole(self.shapes[name]).numel
        self._dtype = sizes.most_common(1)[0][0]
        self.dtype = self.config.params_dtype = DTYPE_NAMES[self._dtype]
        # An adapter of the text model does not fit the names inside a wrapper.
        base = {} if wrapped else self.identify(folder.address)
        brought = {"config": kept, "generation_config": generation, "absent_biases": sorted(map(str, absent))}
        self.origin: dict[str, Any] = {ORIGIN_KEY: {**brought, "base": base}}

    def settings(self, file: ConfigFile) -> ConfigFile:
        """The keys to read the model from. A subclass may leave out those that it handles itself."""
        return file

    def identify(self, address: Any) -> Any:
        """What lets an adapter's export name this model as its base."""
        return record_base(address, self.read, self.shapes)

    def files(self) -> dict[str, FileTensor]:
        return find_tensors(self.path)

    def their_name(self, name: str) -> str:
        """Empty for a bias that the files lack."""
        return self._places[name][1].name if name in self._places else ""

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        if not any((self.path / name).exists() for name in VOCABULARY_FILES):
            return None
        try:
            return build_tokenizer(DataConfig(tokenizer_model=str(self.path)), None)
        except DataError as error:
            cause = str(error).replace(f"--tokenizer-model {self.path}", f"The tokenizer of {self.name}")
            raise DataError(f"{cause} Or give another as --tokenizer-model.") from error

    def read(self, name: str, box: Box | None = None, *, out: Tensor | None = None) -> Tensor:
        """A region of a logical tensor (by default all of it), as `Checkpoint.read` gives it."""
        shape = self.shapes.get(name, ())
        box = box or Box.whole(shape)
        if not (shape and is_inside(box, shape)):
            raise CheckpointError(f"{self.name} has no tensor {name} that holds {box}. Check that it is this model.")
        if name in self._places:
            tensor, location = self._places[name]
            region = location.read(tensor.read, box)
        else:
            region = torch.zeros(box.shape, dtype=self._dtype, device="cpu")
        if out is None:
            return region
        out.detach().copy_(region)
        return out

    def tensors(self) -> Iterator[Shard]:
        for name, shape in self.shapes.items():
            whole = Box.whole(shape)
            # A few rows of a transposed tensor lie all over its file.
            scattered = name in self._places and self._places[name][1].transposed
            for box in [whole] if scattered else cut_box(whole, CHUNK_BYTES // self._dtype.itemsize):
                yield Shard(name, shape, box, self.read(name, box))

    def _account_for_keys(self, file: ConfigFile) -> dict[str, Any]:
        """Returns those to keep for an export."""
        keys = sort_keys(file.values, self._family, self.config)
        self._omissions.allow(
            keys.unknown,
            lambda names: (
                f"{file.name} has settings that a {self._family.model_type} model here does not know, and that may "
                f"change what it computes: {describe_settings(names, file.values)}. `megatron-lite import` can drop "
                "them."
            ),
        )
        warn_of_guesses(file.name, keys.guessed)
        if keys.of_other_families:
            warnings.warn(
                f"{file.name} has {describe_settings(keys.of_other_families, file.values)}, which transformers does "
                f"not apply to a {self._family.model_type} model. Nor does this one.",
                stacklevel=2,
            )
        if file.values.get("auto_map"):
            warnings.warn(
                f"{file.name} names the model's own code, which is never run. It is read as transformers reads a "
                f"{self._family.model_type} model without trust_remote_code.",
                stacklevel=2,
            )
        dropped = {*keys.unknown, *keys.of_other_families}
        return {key: value for key, value in file.values.items() if key not in dropped}

    def _settle_mtp(self, file: ConfigFile, found: dict[str, FileTensor]) -> None:
        """`transformers` saves a model's key for multi-token prediction, but not its tensors."""
        table = self._family.mtp
        if table is None:
            return
        announced = file.get(table.key, int)
        stored = table.count_depths(self.config, found.__contains__, announced)
        if announced and stored < announced:
            warnings.warn(
                f"{file.name} has {table.key} = {announced}, but the files hold {stored} such layer(s) of multi-token "
                f"prediction, so the model gets {stored}. The next token's logits do not depend on them.",
                stacklevel=2,
            )
        kept = table.count_depths(self.config, lambda name: not self._omissions.covers(name), stored)
        self.config.mtp_num_layers = kept or None

    def _equal_copies(self, found: dict[str, FileTensor], places: dict[str, tuple[FileTensor, Location]]) -> set[str]:
        """Those of the embedding and the head that multi-token prediction has. Ours uses the model's own."""
        copied = self._family.mtp.copied(self.config) if self._family.mtp else {}
        copies = found.keys() & copied.keys()
        self._omissions.allow(
            [name for name in copies if not _same_values(found[name], places[copied[name]][0])],
            lambda names: (
                f"{self.name} has {describe_names(names)}, which should be a copy of the model's embedding or head, "
                "but differs from it. Here multi-token prediction can only use the model's own."
            ),
        )
        return copies

    def _match(self, found: dict[str, FileTensor], wanted: list[str]) -> dict[str, tuple[FileTensor, Location]]:
        family = self._family
        places = {}
        found = {name: tensor for name, tensor in found.items() if not re.search(family.buffers, name)}
        head = self._table_location(HEAD)
        if not any(name.startswith(family.prefix) for name in found):
            found = {name if name == head.name else family.prefix + name: tensor for name, tensor in found.items()}
        tied = self.config.share_embeddings_and_output_weights
        for name in wanted:
            options = list(family.locations(name, self.shapes, self.config))
            if not options:
                raise ConfigError(f"The table of the family {family.model_type} has no row for {name}. Add a Weight.")
            # Of two names for one tensor, a file may hold either or both.
            options += [head] if tied and name == EMBEDDING else []
            location = next((option for option in options if option.name in found), None)
            if location is None:
                raise CheckpointError(f"{self.name} lacks the tensor {options[0].name}. {_MISMATCH}")
            self._check(found[location.name], location)
            places[name] = (found[location.name], location)

        unused = found.keys() - {location.name for _, location in places.values()}
        unused -= self._equal_copies(found, places)
        if tied and head.name in unused:
            unused.remove(head.name)
            self._check(found[head.name], head)
            if not _same_values(places[EMBEDDING][0], found[head.name]):
                raise CheckpointError(
                    f"{self.name} has tie_word_embeddings, but its {head.name} differs from its embedding. "
                    f"To keep both, set that key to false in its {CONFIG_FILE}."
                )
        self._omissions.allow(
            unused, lambda names: f"{self.name} has the unknown tensor {describe_names(names)}. {_MISMATCH}"
        )
        return places

    def _check(self, tensor: FileTensor, location: Location) -> None:
        if tensor.layout.shape != location.shape:
            raise CheckpointError(
                f"{self.name} has {location.name} of shape {list(tensor.layout.shape)}, but its {CONFIG_FILE} calls "
                f"for {list(location.shape)}. {_MISMATCH}"
            )
        if DTYPE_NAMES.get(tensor.layout.dtype) not in DTYPES:
            raise CheckpointError(
                f"{self.name} holds {location.name} as {tensor.layout.dtype}. Import a model that is not quantized."
            )

    def _table_location(self, name: str) -> Location:
        """Of the embedding or the head, even if they are tied."""
        shapes = {name: (self.config.vocab_size, self.config.hidden_size)}
        return next(self._family.locations(name, shapes, self.config))

    def _untie_a_distinct_head(self, found: dict[str, FileTensor]) -> None:
        """As `transformers` does. Some published wrappers have their own head, yet leave tying at its default."""
        embedding, head = (found.get(self._table_location(name).name) for name in (EMBEDDING, HEAD))
        if embedding and head and not _same_values(embedding, head):
            self.config.share_embeddings_and_output_weights = False


def _same_values(first: FileTensor, second: FileTensor) -> bool:
    if first.layout.shape != second.layout.shape:
        return False
    boxes = cut_box(Box.whole(first.layout.shape), CHUNK_BYTES // 4)
    return all(torch.equal(first.read(box), second.read(box)) for box in boxes)


def open_source(name_or_folder: StrLocation, *, leave_out: Sequence[str] = ()) -> HuggingFaceSource:
    """Only a string is ever taken for a name on the hub, and only if there is no such folder."""
    return HuggingFaceSource(name_or_folder, leave_out=leave_out)
