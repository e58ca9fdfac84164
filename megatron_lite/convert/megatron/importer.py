"""A Megatron-LM checkpoint as the source of an import."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from megatron_lite.checkpoint import Shard
from megatron_lite.checkpoint.tiling import find_tiling_fault
from megatron_lite.config import DataConfig, ParsedJob, TransformerConfig, parse_job, validate_model
from megatron_lite.convert.megatron.arguments import Arguments
from megatron_lite.convert.megatron.bridge import RUN_CONFIG_FILE, read_run_config
from megatron_lite.convert.megatron.dist_format import DistFormat
from megatron_lite.convert.megatron.folders import INDEX_FILE, TOKENIZER_FOLDER, find_iteration
from megatron_lite.convert.megatron.names import EMBEDDING, HEAD, weights_of
from megatron_lite.convert.megatron.pickles import fields_of
from megatron_lite.convert.megatron.torch_format import TorchFormat
from megatron_lite.data import NullTokenizer, Tokenizer, build_tokenizer
from megatron_lite.data.tokenizer.base import DESCRIPTION_FILE
from megatron_lite.data.tokenizer.huggingface import PIPELINE_FILE
from megatron_lite.errors import CheckpointError, ConfigError
from megatron_lite.layout import Box, Layout
from megatron_lite.models.omissions import Omissions, describe_names

_MISMATCH = "Check that the checkpoint is whole and holds a GPT model, and that its args, or --config, describe it."
_COMPARED_ROWS = 4096


class MegatronSource:
    """Opening checks the settings, and that the stored shards make up every weight exactly.

    `settings` is a YAML file of our flags. It overrides `args`, and replaces them if it gives the number of layers.
    Tensors and `args` that the model has no place for are refused, unless they match a glob of `leave_out`.
    """

    def __init__(
        self,
        path: Path,
        settings: Path | None = None,
        tokenizer: Tokenizer | None = None,
        *,
        leave_out: Sequence[str] = (),
    ) -> None:
        self._omissions = Omissions(leave_out)
        self._folder = folder = find_iteration(path)
        given = parse_job(["--config", str(settings)] if settings else [])
        stored = DistFormat(folder) if (folder / INDEX_FILE).exists() else TorchFormat(folder)
        version = stored.common.get("checkpoint_version", 3.0)
        if not isinstance(version, int | float) or version < 2:
            raise CheckpointError(
                f"{folder} is older than checkpoint version 2.0, and orders its QKV rows differently. "
                "Load it in Megatron-LM, and save it again."
            )
        saved = stored.common.get("args")
        values = fields_of(saved) if isinstance(getattr(saved, "state", saved), dict) else {}
        if not values and (folder / RUN_CONFIG_FILE).exists():
            values = self._run_config(given)
        args = Arguments(values, folder)
        self.config = self._model(args if values else None, given)
        self._pieces = stored.pieces(self.config)
        rows = self._shape(EMBEDDING)[0]
        if self.config.share_embeddings_and_output_weights and self._head_is_a_copy():
            del self._pieces[HEAD]
        # From megatron-core 0.18, which added this arg, NullTokenizer's --vocab-size counts the end of document too.
        counts_eod = "null_tokenizer_eod_id" in args or (isinstance(stored, DistFormat) and stored.packed)
        self.tokenizer = tokenizer or self._tokenizer(args, given, rows, counts_eod=counts_eod)
        self.config.vocab_size = self._vocabulary(args, given, rows)
        self._check_count()
        self._weights = weights_of(self.config)
        self._drop_router_biases()
        self._check_weights(rows)
        self._omissions.report()
        self.dtype = str(self._dtype(EMBEDDING)).removeprefix("torch.")
        self.origin: dict[str, Any] = {"format": "megatron", "ckpt_format": stored.name}

    def tensors(self) -> Iterator[Shard]:
        """Each logical tensor, whole and in its stored dtype."""
        for name, weight in self._weights.items():
            for part, shape in weight.parts.items():
                yield Shard(part, shape, Box.whole(shape), self._read(name, shape, weight.runs(part)))

    def _read(self, name: str, shape: tuple[int, ...], runs: list[tuple[int, int, int]]) -> torch.Tensor:
        out = torch.empty(shape, dtype=self._dtype(name))
        for target_row, source_row, count in runs:
            wanted = Box.whole(shape).along(0, source_row, source_row + count)
            for piece in self._pieces[name].values():
                if shared := piece.box.intersect(wanted):
                    local = shared.relative_to(piece.box)
                    target = out[target_row : target_row + count][shared.relative_to(wanted).slices]
                    piece.tensor.rows(local.start[0], local.stop[0]).read_into(target)
        return out

    def _run_config(self, given: ParsedJob) -> dict[str, Any]:
        try:
            return read_run_config(self._folder / RUN_CONFIG_FILE)
        except CheckpointError:
            if "num_layers" not in given.given:
                raise
            warnings.warn(f"{RUN_CONFIG_FILE} is not usable, so nothing checks --config against it.", stacklevel=2)
            return {}

    def _head_is_a_copy(self) -> bool:
        """With tied weights, the last stage may save its own copy of the embedding."""
        shape = self._shape(EMBEDDING)
        if HEAD not in self._pieces or self._shape(HEAD) != shape:
            return False
        for start in range(0, shape[0], _COMPARED_ROWS):
            count = min(_COMPARED_ROWS, shape[0] - start)
            head, embedding = (self._read(name, (count, *shape[1:]), [(0, start, count)]) for name in (HEAD, EMBEDDING))
            if not torch.equal(head, embedding):
                return False
        return True

    def _report_replaced(self, args: Arguments, config: TransformerConfig) -> None:
        """A --config that describes the whole model may leave out what the checkpoint knew."""
        lost = [args.describe(names)] if (names := args.unsupported()) else []
        try:
            recorded = args.model().architecture()
        except CheckpointError as error:
            lost.append(str(error).partition(". ")[0])
        else:
            now = config.architecture()
            # Megatron sets the QKV bias whenever the other biases are on.
            idle = {"vocab_size", "add_qkv_bias"} if config.add_bias_linear else {"vocab_size"}
            if changed := [name for name in now if now[name] != recorded.get(name) and name not in idle]:
                lost.append(describe_names(f"{name} = {recorded.get(name)}" for name in changed))
        if lost:
            warnings.warn(f"--config replaces what the checkpoint records: {'; '.join(lost)}.", stacklevel=2)

    def _model(self, args: Arguments | None, given: ParsedJob) -> TransformerConfig:
        config = given.job.model
        if any(name.startswith("lora_") for name in given.given):
            raise ConfigError(
                "--config has LoRA settings, but an import has no adapters. Give them to the training run."
            )
        if "num_layers" not in given.given:
            if args is None:
                raise CheckpointError(
                    f"{self._folder} has no args, as when megatron-core saves a bare model, and weights do not tell "
                    "the heads, the activation or the positions. Write the model's training flags in a YAML file "
                    "(num-layers: 32, hidden-size: 4096, num-attention-heads: 32, swiglu: true, ...), and add "
                    "--config FILE.yaml."
                )
            changes = {name: value for name, value in config.architecture().items() if name in given.given}
            args.account_for_the_rest(self._omissions)
            config = args.model()
            config.adopt_architecture(changes)
        if config.max_position_embeddings is None:
            config.max_position_embeddings = given.job.training.seq_length
        try:
            if config.position_embedding_type == "learned_absolute" and not config.max_position_embeddings:
                raise ConfigError("Learned positions need --max-position-embeddings.")
            alone = TransformerConfig()
            alone.adopt_architecture(config.architecture())
            validate_model(alone, Layout())
        except ConfigError as error:
            raise CheckpointError(
                f"The model of {self._folder} cannot be built: {error} Settings go in --config FILE.yaml."
            ) from None
        if args is not None and "num_layers" in given.given:
            self._report_replaced(args, config)
        return config

    def _tokenizer(self, args: Arguments, given: ParsedJob, rows: int, *, counts_eod: bool) -> Tokenizer | None:
        """Paths in `args` belong to the machine that trained the model, and are not followed."""
        if tokenizer := build_tokenizer(given.job.data, given.job.model.vocab_size):
            return tokenizer
        folder = self._folder / TOKENIZER_FOLDER
        if (folder / DESCRIPTION_FILE).is_file() or (folder / PIPELINE_FILE).is_file():
            return build_tokenizer(DataConfig(tokenizer_model=str(folder)), None)
        if args.get("tokenizer_type", str) != "NullTokenizer" or args.get("vocab_size", int, 0) <= 0:
            return None
        size = args.get("vocab_size", int) if counts_eod else args.get("vocab_size", int) + 1
        last = min(size, rows) - 1
        if (eod := args.get("null_tokenizer_eod_id", int, last)) != last:
            warnings.warn(
                f"The checkpoint's null_tokenizer_eod_id is {eod}, but NullTokenizer here ends a document with its "
                f"last id, {last}. The import has no tokenizer: give one with --tokenizer-model.",
                stacklevel=2,
            )
            return None
        return NullTokenizer(last)

    def _vocabulary(self, args: Arguments, given: ParsedJob, rows: int) -> int:
        """The true size if it is known, and otherwise every stored row."""
        size = given.job.model.vocab_size
        if not size:
            # Most tokenizers ignore --vocab-size, so it counts only if padding it gives the stored rows.
            claimed = args.get("vocab_size", int, 0)
            multiple = args.get("make_vocab_size_divisible_by", int, 128)
            multiple *= args.get("tensor_model_parallel_size", int, 1)
            size = claimed if claimed > 0 and 0 <= rows - claimed < multiple else 0
        size = max(size, self.tokenizer.vocab_size if self.tokenizer else 0) or rows
        if size > rows:
            raise CheckpointError(
                f"{self._folder} has an embedding of {rows} rows, too few for a vocabulary of {size}. "
                "Give the tokenizer and the vocab-size that the model was trained with."
            )
        return size

    def _dtype(self, name: str) -> torch.dtype:
        return next(iter(self._pieces[name].values())).tensor.dtype

    def _shape(self, name: str) -> tuple[int, ...]:
        if name not in self._pieces:
            raise CheckpointError(f"{self._folder} lacks {name}. {_MISMATCH}")
        boxes = [piece.box for piece in self._pieces[name].values()]
        shape = tuple(map(max, zip(*(box.stop for box in boxes), strict=False)))
        if any(len(box.stop) != len(shape) for box in boxes) or find_tiling_fault(shape, boxes):
            raise CheckpointError(f"In {self._folder}, the shards of {name} overlap or leave a gap. {_MISMATCH}")
        return shape

    def _check_count(self) -> None:
        """Before the model is laid out, which for absurd sizes would take hours."""
        config = self.config
        needed = sum(config.num_moe_experts or 1 if config.is_moe_layer(n) else 1 for n in range(config.num_layers))
        if needed > len(self._pieces):
            raise CheckpointError(f"{self._folder} has too few weights for its layers and experts. {_MISMATCH}")

    def _drop_router_biases(self) -> None:
        """With biases on, Megatron's router has one too, which ours can match only while it is zero."""
        for name in [name for name in self._pieces if name.endswith(".router.bias")]:
            shape = self._shape(name)
            if self._read(name, shape, [(0, 0, shape[0])]).any():
                raise CheckpointError(
                    f"{self._folder} has a trained {name}, and megatron_lite's router has no bias. "
                    "Import a mixture of experts that was trained with --disable-bias-linear."
                )
            del self._pieces[name]

    def _check_weights(self, vocabulary_rows: int) -> None:
        for name, weight in self._weights.items():
            expected = (vocabulary_rows, *weight.shape[1:]) if name in (EMBEDDING, HEAD) else weight.shape
            if (shape := self._shape(name)) != expected:
                raise CheckpointError(
                    f"In {self._folder}, {name} has shape {list(shape)}, but the model needs {list(expected)}. "
                    f"{_MISMATCH}"
                )
        self._omissions.allow(
            self._pieces.keys() - self._weights.keys(),
            lambda names: (
                f"{self._folder} holds {describe_names(names)}, for which the model has no place. {_MISMATCH}"
            ),
        )
