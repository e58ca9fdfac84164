"""The result of resolution."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

from megatron_lite.config import JobConfig
from megatron_lite.data import Splits, Tokenizer
from megatron_lite.data.digests import Digest
from megatron_lite.layout import Layout
from megatron_lite.resolution.course import Course
from megatron_lite.resolution.read_only import read_only
from megatron_lite.resolution.weight_source import WeightSource


@dataclass(frozen=True)
class ResolvedJob:
    """A job with nothing left to look up, and nothing that can change.

    Attributes:
        job: A read-only copy of the settings that it was made from.
        source: Where the first weights come from. Without one they are drawn from the seed.
        resume: Whether the source gives the progress too.
        splits: The datasets, if they were opened, as a run would have them that starts with the present phase.
        course: With those: the steps and the data of all phases.
        digests: Of those datasets' files, for checkpoints to record.
        notices: For one rank to give.
    """

    job: JobConfig
    _: KW_ONLY
    tokenizer: Tokenizer | None = None
    source: WeightSource | None = None
    resume: bool = False
    splits: Splits | None = None
    course: Course | None = None
    digests: tuple[Digest, ...] = ()
    notices: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "job", read_only(self.job))

    @property
    def layout(self) -> Layout:
        return self.job.model.layout(self.job.training.world_size)

    @property
    def resumed(self) -> WeightSource | None:
        return self.source if self.resume else None

    @property
    def under_way(self) -> bool:
        """An imported model is "resumed" by --load, but no run has shaped it yet."""
        return bool(self.resumed and self.resumed.iteration)
