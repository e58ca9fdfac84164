"""What one step of a run reads, for the command `samples`: from a checkpoint's record, or from a job's flags."""

from __future__ import annotations

import copy
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from megatron_lite.architecture.option import flag_of, options_of
from megatron_lite.config import JobConfig, ParsedJob
from megatron_lite.config.validate import check_batches
from megatron_lite.data import Dataset, IndexedDataset, Tokenizer
from megatron_lite.data.build import OpenFiles
from megatron_lite.data.preview import preview_sample, text_of
from megatron_lite.errors import CheckpointError, ConfigError, DataError
from megatron_lite.layout import Layout
from megatron_lite.resolution.course import plan_course
from megatron_lite.resolution.datasets import open_named_data
from megatron_lite.resolution.history import History, checksum_of, stored_history
from megatron_lite.resolution.resolve import resolve_model
from megatron_lite.resolution.weight_source import WeightSource

_ANY_VOCABULARY = 2**31


class Passage(NamedTuple):
    """What a sample holds of one document. The last id of an unbroken stretch is only a label.

    Attributes:
        document: Its number in an indexed dataset, from 0, or a record's file and line.
        first_token: Its place in an indexed dataset's tokens.
    """

    document: int | str | None
    first_token: int | None
    ids: list[int]
    text: str


@dataclass(frozen=True)
class StepSample:
    """`index` counts the run's samples from 0. Data that is not from indexed files has no `dataset` and no `epoch`."""

    index: int
    dataset: str | None
    prefix: str | None
    epoch: int | None
    documents: list[Passage]


@dataclass(frozen=True, kw_only=True)
class RunReader:
    """`job` serves for data that is not from indexed files, of which a history says nothing.

    Attributes:
        iteration, samples: How far the run has come.
    """

    history: History
    job: JobConfig
    files: OpenFiles
    tokenizer: Tokenizer | None
    iteration: int
    samples: int
    notices: list[str] = field(default_factory=list)

    @classmethod
    def of_checkpoint(cls, path: str, tokenizer: Tokenizer | None = None) -> RunReader:
        """The run's future is the one that its last command planned."""
        notices: list[str] = []
        source = WeightSource.of_run(path, notices.append)
        files = OpenFiles()
        history = stored_history(source, files, notices)
        if history is None or not source.iteration:
            raise CheckpointError(f"{source.path} has no record of a run's steps. Give a checkpoint that train saved.")
        job = JobConfig(model=source.metadata.model())
        for name, details in options_of(job.data).items():
            value = source.metadata.settings.get(flag_of(name, details), getattr(job.data, name))
            setattr(job.data, name, tuple(value) if isinstance(value, list) else value)
        job.training.seed = source.metadata.settings.get("--seed", job.training.seed)
        return cls(
            history=history,
            job=job,
            files=files,
            tokenizer=tokenizer or source.tokenizer(),
            iteration=source.iteration,
            samples=source.metadata.consumed_samples,
            notices=notices,
        )

    @classmethod
    def of_flags(cls, parsed: ParsedJob) -> RunReader:
        """The run that these flags would start or resume. It needs no model and no layout."""
        resolved = resolve_model(parsed)
        job = copy.deepcopy(resolved.job)
        training = job.training
        resumed = resolved.resumed
        if resumed and not training.step_batch_size_schedule:
            training.global_batch_size = training.global_batch_size or resumed.metadata.settings.get(
                "--global-batch-size"
            )
        if not training.seq_length or not (training.global_batch_size or training.step_batch_size_schedule):
            raise ConfigError("A step's samples depend on the run's --seq-length and --global-batch-size. Give both.")
        training.world_size = None
        training.micro_batch_size = 1
        check_batches(job, Layout())
        if not job.data.mock_data:
            job.model.vocab_size = job.model.vocab_size or _ANY_VOCABULARY
        notices = list(resolved.notices)
        tokenizer = resolved.tokenizer
        splits = open_named_data(job, tokenizer, notices)
        course = plan_course(job, splits, resumed, notices, eod=tokenizer.eod if tokenizer else None)
        return cls(
            history=course.history,
            job=job,
            files=course.files,
            tokenizer=tokenizer,
            iteration=resumed.iteration if resumed else 0,
            samples=training.resumed_samples,
            notices=notices,
        )

    def step(self, iteration: int) -> list[StepSample]:
        """The global batch of the step that the log calls `iteration`."""
        indices = self.history.timeline.samples_after(iteration - 1)
        if not indices:
            raise CheckpointError(
                f"The samples of iteration {iteration:,} are unknown: the batch size changed before an older release "
                "saved this run. Use a checkpoint from before that change."
            )
        if self.history.order.mix_of(indices.start):
            return [self._indexed_sample(index) for index in indices]
        dataset = self._other_data(iteration)
        return [StepSample(index, None, None, None, self._records(dataset, index)) for index in indices]

    def _indexed_sample(self, index: int) -> StepSample:
        number, epoch, pieces = self.history.order.locate(index)
        member = self.history.order.members[number]
        way_out = "If it has moved, add the run's flags, with the new path."
        try:
            source = self.files.open(member.prefix)
        except DataError as error:
            raise DataError(f"{error} {way_out}") from None
        if source.num_tokens < member.tokens.stop or checksum_of(source) != member.checksum:
            raise DataError(f"{member.prefix} no longer holds the tokens that the run read there. {way_out}")
        passages = [passage for piece in pieces for passage in self._passages(source, piece)]
        return StepSample(index, member.name, member.prefix, epoch, passages)

    def _passages(self, source: IndexedDataset, inputs: range) -> Iterator[Passage]:
        def first_token(document: int) -> int:
            return source.token_range(range(int(source.document_indices[document]))).stop

        start = inputs.start
        while start <= inputs.stop:
            document = bisect_right(range(source.num_documents), start, key=first_token) - 1
            stop = min(first_token(document + 1), inputs.stop + 1)
            ids = source.read(range(start, stop)).tolist()
            yield Passage(document, start, ids, text_of(ids, self.tokenizer))
            start = stop

    def _other_data(self, iteration: int) -> Dataset:
        data = self.job.data
        if not (data.mock_data or data.has_records):
            raise CheckpointError(
                f"The run has no record of the data of iteration {iteration:,}. It was a script's own, or of another "
                "kind than the run reads now. In the second case, use a checkpoint from that time."
            )
        if data.has_records:
            self.notices.append("Records are packed by the run's latest flags, and the files as they are today.")
        self.job.training.seq_length = self.history.timeline.stride_after(iteration - 1).seq_length
        return open_named_data(self.job, self.tokenizer, []).train

    def _records(self, dataset: Dataset, index: int) -> list[Passage]:
        return [
            Passage(source, None, [token for run in runs for token in run.ids], "".join(run.text for run in runs))
            for source, runs in preview_sample(dataset, index, self.tokenizer).documents
        ]
