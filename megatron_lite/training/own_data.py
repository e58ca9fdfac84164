"""A user's own datasets, in place of those that the flags name."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import xxhash
from torch.utils.data import DataLoader, IterableDataset

from megatron_lite.architecture.option import flag_of, options_of
from megatron_lite.config import JobConfig
from megatron_lite.data import Dataset, Splits, Tokenizer
from megatron_lite.engine.batch import SampleSequence, stack_samples
from megatron_lite.errors import ConfigError, DataError
from megatron_lite.resolution.datasets import open_named_data
from megatron_lite.rng import derive_key
from megatron_lite.rng.permutation import permute

OwnDataset = SampleSequence | Dataset

TOKENIZER_SETTINGS = ("tokenizer_type", "tokenizer_model", "vocab_file", "merge_file")


@dataclass(frozen=True)
class _Epochs:
    """A finite dataset, made endless. With a `key`, each epoch has an order of its own."""

    samples: SampleSequence
    samples_per_epoch: int
    key: int | None

    def __getitem__(self, index: int, /) -> Any:
        epoch, place = divmod(index, self.samples_per_epoch)
        if self.key is not None:
            place = permute(place, self.samples_per_epoch, derive_key(self.key, epoch))
        return self.samples[place]


@dataclass(frozen=True, kw_only=True)
class OwnData:
    """The datasets that `train` was given. Each that is None comes from the flags, unless `train` is the user's."""

    train: OwnDataset | None = None
    valid: OwnDataset | None = None
    test: OwnDataset | None = None
    sample_fields: tuple[str, ...] = ()

    def _given(self) -> dict[str, Any]:
        datasets = {"train": self.train, "valid": self.valid, "test": self.test}
        return {name: dataset for name, dataset in datasets.items() if dataset is not None}

    @property
    def names(self) -> list[str]:
        return list(self._given())

    def check(self, job: JobConfig) -> None:
        """Refuse what is wrong whatever the samples hold."""
        for name, dataset in self._given().items():
            _check_kind(f"{name}_dataset", dataset)
            if name != "train" and not (job.training.eval_interval and job.training.eval_iters):
                raise ConfigError(
                    f"Nothing would read `{name}_dataset`. Give --eval-interval, and --eval-iters over 0."
                )
        if self.valid is not None and job.training.multiple_validation_sets:
            raise ConfigError("--multiple-validation-sets scores the flags' datasets, not `valid_dataset`. Drop one.")
        if self.train is None:
            return
        defaults = type(job.data)()
        for name, details in options_of(job.data).items():
            if name not in TOKENIZER_SETTINGS and getattr(job.data, name) != getattr(defaults, name):
                raise ConfigError(
                    f"{flag_of(name, details)} has no effect on `train_dataset`, whose samples are used as they are. "
                    "Drop one of the two."
                )
        if job.training.train_epochs is not None and getattr(self.train, "samples_per_epoch", 0) is None:
            raise ConfigError("`train_dataset` has no end, so --train-epochs has no meaning. Use --train-iters.")

    def open(self, job: JobConfig, tokenizer: Tokenizer | None, notices: list[str]) -> Splits:
        own: dict[str, Any] = {}
        for name, dataset in self._given().items():
            _check_first_sample(f"{name}_dataset", dataset, job.training.seq_length, self.sample_fields)
            if hasattr(dataset, "samples_per_epoch"):
                own[name] = dataset
            else:
                key = derive_key(job.training.seed, "data", name) if name == "train" else None
                own[name] = _Epochs(dataset, len(dataset), key)
        if self.train is not None:
            return Splits(own["train"], own.get("valid"), own.get("test"))
        named = open_named_data(job, tokenizer, notices)
        for name in own:
            if getattr(named, name) is not None:
                notices.append(f"`{name}_dataset` is used in place of that split of the flags' data.")
        return named._replace(**own)

    def describe(self) -> dict[str, str]:
        """Enough to notice that the ranks have each made other samples, which would split a layer over two inputs."""
        found = {}
        for name, dataset in self._given().items():
            size = dataset.samples_per_epoch if hasattr(dataset, "samples_per_epoch") else len(dataset)
            tokens = stack_samples([dataset[0]], sample_fields=self.sample_fields)["tokens"]
            checksum = xxhash.xxh32_hexdigest(tokens.tobytes())
            found[f"`{name}_dataset`"] = f"{size} sample(s), the first with checksum {checksum},"
        return found


def _check_kind(name: str, dataset: Any) -> None:
    kind = type(dataset).__name__
    if isinstance(dataset, DataLoader):
        raise DataError(f"`{name}` is a DataLoader, but `train` makes the batches itself. Give its `.dataset`.")
    if isinstance(dataset, str):
        raise DataError(f"`{name}` must hold samples. To name files, give --data-path {dataset}.")
    indexed = hasattr(dataset, "__getitem__") and not isinstance(dataset, Mapping | IterableDataset)
    if not indexed or not (hasattr(dataset, "__len__") or hasattr(dataset, "samples_per_epoch")):
        raise DataError(
            f"`{name}` is a {kind}, but each rank must be able to read sample i, also after a resume. Give a list of "
            "samples, or anything else with `__len__` and `__getitem__`."
        )
    if hasattr(dataset, "__len__") and not len(dataset):
        raise DataError(f"`{name}` is empty. Give it at least one sample.")


def _check_first_sample(name: str, dataset: OwnDataset, seq_length: int | None, sample_fields: tuple[str, ...]) -> None:
    try:
        length = stack_samples([dataset[0]], sample_fields=sample_fields)["tokens"].shape[1]
    except DataError as error:
        raise DataError(f"The first sample of `{name}` cannot be used. {error}") from None
    if length != seq_length:
        raise DataError(
            f"The first sample of `{name}` has {length} tokens, but --seq-length is {seq_length}. Pad or cut the "
            f"samples, or give --seq-length {length}."
        )
