"""From the data flags to the training, validation and test datasets."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

from megatron_lite.config.blend import DEFAULT_SPLIT, parse_blend, parse_number, parse_split, split_ranges
from megatron_lite.config.data import DataConfig
from megatron_lite.config.python_values import settle_values
from megatron_lite.data.blend_files import with_blends_read
from megatron_lite.data.blended import BlendedDataset
from megatron_lite.data.chat import build_chat_datasets
from megatron_lite.data.chat.packing import PackedDataset
from megatron_lite.data.indexed import IndexedDataset
from megatron_lite.data.mock import MockDataset
from megatron_lite.data.preference.build import build_preference_datasets
from megatron_lite.data.sample import Dataset, SampleFormat
from megatron_lite.data.tokenizer import Tokenizer
from megatron_lite.data.vocabulary import scan_vocabulary
from megatron_lite.data.windows import WindowDataset, count_windows
from megatron_lite.errors import ConfigError, DataError
from megatron_lite.rng import derive_key


class Splits(NamedTuple):
    """`valid` and `test` are None when they are not asked for, or are too short for one sample."""

    train: Dataset
    valid: Dataset | None
    test: Dataset | None

    @property
    def fingerprint(self) -> str | None:
        """Tells training data from other data at the same path. For indexed files, `digests` tells more."""
        # Checkpoints hold this text, so its count must keep its meaning.
        samples = getattr(self.train, "samples_before_repeat", self.train.samples_per_epoch)
        if samples is None:
            return None
        checksum = f", checksum {self.train.checksum:08x}" if isinstance(self.train, PackedDataset) else ""
        return f"{samples:,} sample(s) an epoch{checksum}"


class Part(NamedTuple):
    """What one file gives to one split. Without a weight it counts by its size."""

    source: IndexedDataset
    tokens: range
    weight: Fraction | None


class OpenFiles:
    """Opens each indexed dataset, and cuts it by --split, once for all the phases that name it."""

    def __init__(self, sources: Iterable[IndexedDataset] = ()) -> None:
        self.sources = {source.prefix: source for source in sources}
        self._cuts: dict[tuple[str, str | None], list[range]] = {}

    def open(self, prefix: str) -> IndexedDataset:
        if prefix not in self.sources:
            self.sources[prefix] = IndexedDataset(prefix)
        return self.sources[prefix]

    def cut(self, source: IndexedDataset, split: str | None) -> list[range]:
        """Its tokens for training, validation and test."""
        key = source.prefix, split
        if key not in self._cuts:
            self._cuts[key] = [source.token_range(share) for share in split_ranges(parse_split(split), len(source))]
        return self._cuts[key]


def build_datasets(
    config: DataConfig,
    *,
    seq_length: int,
    vocab_size: int,
    eod: int | None,
    seed: int,
    tokenizer: Tokenizer | None = None,
    notify: Callable[[str], None] | None = None,
    scores_last_token: bool = False,
    mock_pairs: bool = False,
) -> Splits:
    """Open and check the data. Every rank gets the same datasets, or the same error, with no traffic.

    Args:
        config: The data flags.
        seq_length: The tokens in a sample.
        vocab_size: The model's. A token beyond it is refused.
        eod: The id that ends a document, if there is one.
        seed: Sets the order of the samples.
        tokenizer: Conversations and pairs need one.
        notify: Is told what was used, dropped or cut. Without it, records that are left out give a warning.
        scores_last_token: Mark pairs for a reward model.
        mock_pairs: Each sample of mock data is a pair.

    Example:
        splits = build_datasets(DataConfig(mock_data=True), seq_length=128, vocab_size=257, eod=256, seed=1)
        splits.train[0]["tokens"]
    """
    settle_values(config, "data")
    config.validate()
    config = with_blends_read(config)
    if not (config.mock_data or config.data_path or config.train_data_path or config.has_records):
        raise ConfigError(
            "There is no training data. Give --data-path PREFIX or --train-data-path PREFIX, or "
            "--sft-data-path FILE to fine-tune on conversations, or --preference-data-path FILE for pairs, or "
            "--mock-data to run without files."
        )
    form = sample_format(config, seq_length, vocab_size, eod)
    keys = [derive_key(seed, "data", name) for name in Splits._fields]
    if config.mock_data:
        return Splits(*(MockDataset(replace(form, as_pair=mock_pairs), key) for key in keys))
    if config.sft_data_path:
        packed, *held_out = build_chat_datasets(config, tokenizer, form, keys, notify)
        assert packed is not None
        return Splits(packed, *held_out)
    if config.preference_data_path:
        packed, *held_out = build_preference_datasets(
            config, tokenizer, form, keys, notify, scores_last_token=scores_last_token
        )
        assert packed is not None
        return Splits(packed, *held_out)

    parts = open_parts(config, OpenFiles())
    check_training_length(parts[0], config, seq_length)
    scan_vocabulary({part.source.prefix: part.source for split in parts for part in split}.values(), vocab_size)
    return blend_parts(parts, form, seed, notify)


def blend_parts(parts: list[list[Part]], form: SampleFormat, seed: int, notify: Callable[[str], None] | None) -> Splits:
    """The datasets that `open_parts` has opened, as a run has them that starts with this blend."""
    keys = [derive_key(seed, "data", name) for name in Splits._fields]
    train, valid, test = (_blend(split, form, key) for split, key in zip(parts, keys, strict=True))
    assert train is not None
    for name, split, dataset in zip(("training", "validation", "test"), parts, (train, valid, test), strict=True):
        short = [part.source.prefix for part in split if not count_windows(len(part.tokens), form.seq_length)]
        if short and dataset is not None and notify:
            notify(
                f"{len(short)} dataset(s), such as {short[0]}, give the {name} split less than one sample, so it "
                "leaves them out. Lower --seq-length, or give that split more text."
            )
    return Splits(train, valid, test)


def sample_format(config: DataConfig, seq_length: int, vocab_size: int, eod: int | None) -> SampleFormat:
    if seq_length < 1:
        raise ConfigError(f"--seq-length is {seq_length}, but it must be at least 1.")
    if eod is None and config.mock_data:
        # NullTokenizer's choice, so that naming that tokenizer does not change the samples.
        eod = vocab_size - 1
    if eod is None and config.flags_that_need_eod:
        raise ConfigError(
            f"{config.flags_that_need_eod[0]} needs the id of the end-of-document token. Give a tokenizer "
            "that has one (--tokenizer-type, --tokenizer-model), or drop the flag."
        )
    if eod is not None and not 0 <= eod < vocab_size:
        raise ConfigError(
            f"The end-of-document token is {eod}, but the vocabulary size is {vocab_size}. Give the "
            "model's own tokenizer (--tokenizer-model), or a larger --vocab-size."
        )
    return SampleFormat(
        seq_length,
        vocab_size,
        eod,
        eod_mask_loss=config.eod_mask_loss,
        reset_position_ids=config.reset_position_ids,
        reset_attention_mask=config.reset_attention_mask,
    )


def open_parts(config: DataConfig, files: OpenFiles) -> list[list[Part]]:
    """The parts of the training, validation and test splits."""
    if not config.data_path:
        paths = (config.train_data_path, config.valid_data_path, config.test_data_path)
        return [
            _open_blend(items, f"--{name}-data-path", files) if items else []
            for name, items in zip(Splits._fields, paths, strict=True)
        ]
    splits: list[list[Part]] = [[], [], []]
    for part in _open_blend(config.data_path, "--data-path", files):
        for split, tokens in zip(splits, files.cut(part.source, config.split), strict=True):
            split.append(Part(part.source, tokens, part.weight))
    return splits


def _open_blend(items: Sequence[str], flag: str, files: OpenFiles) -> list[Part]:
    prefixes, weights = parse_blend(items, flag)
    parts = []
    for prefix, weight in zip(prefixes, weights or [None] * len(prefixes), strict=True):
        if weight == 0:
            continue
        try:
            source = files.open(prefix)
        except DataError as error:
            hint = ""
            if weights is None and parse_number(prefix.split()[0]) is not None:
                hint = " If this is a weight, write WEIGHT PREFIX for every dataset, as separate arguments."
            raise DataError(f"{flag}: {error}{hint}") from error
        parts.append(Part(source, range(source.num_tokens), weight))
    return parts


def check_training_length(parts: list[Part], config: DataConfig, seq_length: int) -> None:
    """A weight is a promise of samples. Without weights, a file that is too short just has no share."""
    short = [part for part in parts if count_windows(len(part.tokens), seq_length) == 0]
    if not short or (len(short) < len(parts) and short[0].weight is None):
        return
    source, tokens, _ = short[0]
    origin = ""
    advice = "Add text, or lower --seq-length."
    if len(tokens) < source.num_tokens:
        origin = f" (of {source.num_tokens:,}, under --split {config.split or DEFAULT_SPLIT})"
        advice = "Add text, lower --seq-length, or give training more of --split."
    raise DataError(
        f"{source.bin_path} has {len(tokens):,} tokens for training{origin}, but one sample of "
        f"--seq-length {seq_length} needs {seq_length + 1}. {advice}"
    )


def _blend(parts: list[Part], form: SampleFormat, key: int) -> Dataset | None:
    datasets: list[Dataset] = []
    weights = []
    for position, (source, tokens, weight) in enumerate(parts):
        if windows := count_windows(len(tokens), form.seq_length):
            # Keyed by position and not by path, so that moving the files does not reshuffle them.
            datasets.append(WindowDataset(source, tokens, form, derive_key(key, position)))
            weights.append(weight or Fraction(windows))
    if len(datasets) > 1:
        return BlendedDataset(datasets, weights)
    return datasets[0] if datasets else None
