"""The first release's way to resolve a job: in steps, each of which changes it. `resolution` has today's."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field

from megatron_lite.comm import ParallelContext
from megatron_lite.config import JobConfig, ParsedJob
from megatron_lite.data import Splits, Tokenizer
from megatron_lite.data.digests import Digest
from megatron_lite.layout import Layout
from megatron_lite.resolution.course import Course
from megatron_lite.resolution.datasets import open_named_data, settle_data
from megatron_lite.resolution.job import ResolvedJob
from megatron_lite.resolution.resolve import resolve_job, resolve_model
from megatron_lite.resolution.weight_source import WeightSource
from megatron_lite.sizing.auto_parallel import choose_layout


@dataclass
class Setup:
    """An editable `ResolvedJob`, which `Engine` takes too."""

    job: JobConfig
    tokenizer: Tokenizer | None = None
    source: WeightSource | None = None
    resume: bool = False
    notices: list[str] = field(default_factory=list)
    digests: list[Digest] = field(default_factory=list, kw_only=True)
    course: Course | None = field(default=None, kw_only=True)

    @classmethod
    def of(cls, resolved: ResolvedJob) -> Setup:
        job = copy.deepcopy(resolved.job)
        notices = list(resolved.notices)
        return cls(job, resolved.tokenizer, resolved.source, resolved.resume, notices, digests=list(resolved.digests))

    @property
    def layout(self) -> Layout:
        return self.frozen().layout

    @property
    def resumed(self) -> WeightSource | None:
        return self.frozen().resumed

    @property
    def under_way(self) -> bool:
        return self.frozen().under_way

    def open_data(self) -> Splits:
        """This also turns a length in epochs into iterations."""
        splits = open_named_data(self.job, self.tokenizer, self.notices)
        self.course, self.digests = settle_data(self.job, splits, self.resumed, self.notices, tokenizer=self.tokenizer)
        return self.course.in_order(splits) if len(self.course.history.order.mixes) > 1 else splits

    def frozen(self, context: ParallelContext | None = None) -> ResolvedJob:
        """Parallel sizes follow the `context`, if there is one."""
        job = copy.deepcopy(self.job)
        if context is not None:
            job.model.set_layout(context.layout)
        return ResolvedJob(
            job,
            tokenizer=self.tokenizer,
            source=self.source,
            resume=self.resume,
            course=self.course,
            digests=tuple(self.digests),
        )


def settle_model(parsed: ParsedJob) -> Setup:
    """The source, the architecture and the vocabulary, but no layout."""
    return _editable(resolve_model(parsed), parsed)


def set_up(parsed: ParsedJob, world_size: int | None) -> Setup:
    """All but the data. Without `world_size`, take as few ranks as will do."""
    return _editable(resolve_job(parsed, world_size, choose_layout=choose_layout), parsed)


def _editable(resolved: ResolvedJob, parsed: ParsedJob) -> Setup:
    setup = Setup.of(resolved)
    setup.job.model.perform_initialization = parsed.job.model.perform_initialization  # The caller may drop the source.
    return setup
