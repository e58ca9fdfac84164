"""Cuts a bucket into runs of elements that are trained alike. Without groups, a bucket is one run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from torch import Tensor

from megatron_lite.layout import Box, Part, place_flat_range
from megatron_lite.optim.buckets import Bucket, Member
from megatron_lite.optim.groups import ParamGroups, Treatment


@dataclass(eq=False)
class Segment:
    """A run within the `owned` range of a bucket. Its tensors are flat, and cover `span` of that bucket."""

    bucket: Bucket
    span: slice
    treatment: Treatment
    master: Tensor
    gradient: Tensor
    state: dict[str, Tensor]

    @property
    def weights(self) -> Tensor:
        """The same elements of the parameters, in their own dtype."""
        first = self.bucket.owned.start
        return self.bucket.owned_weights[self.span.start - first : self.span.stop - first]

    def part(self, piece: slice) -> Segment:
        """Some of its elements, counted from its start."""
        span = slice(self.span.start + piece.start, self.span.start + piece.stop)
        state = {name: tensor[piece] for name, tensor in self.state.items()}
        return Segment(self.bucket, span, self.treatment, self.master[piece], self.gradient[piece], state)

    def regions(self, flat: Tensor, *, unique: bool) -> Iterator[tuple[Part, Box, Tensor]]:
        """The logical regions of one of its tensors. With `unique`, only those that no other rank yields."""
        bucket = self.bucket
        if unique and not bucket.primary:
            return
        span = overlap(self.span, bucket.share) if unique else self.span
        for member in bucket.members:
            for part, box, offset in member_regions(bucket, member, bucket.context.rank, span):
                first = offset - self.span.start
                yield part, box, flat[first : first + box.numel].view(box.shape)

    def split(self, first_steps: Mapping[str, int]) -> Iterator[Segment]:
        """Views of this segment, cut wherever the weights' first steps differ."""
        if not first_steps or self.treatment.rule is None:
            yield self
            return
        offsets = [self.span.start]
        steps = [0]
        for member in self.bucket.members:
            for part, _, offset in member_regions(self.bucket, member, self.bucket.context.rank, self.span):
                if first_steps.get(part.name, 0) != steps[-1]:
                    offsets.append(offset)
                    steps.append(first_steps.get(part.name, 0))
        for start, stop, step in zip(offsets, [*offsets[1:], self.span.stop], steps, strict=True):
            if start < stop:
                piece = self.part(slice(start - self.span.start, stop - self.span.start))
                piece.treatment = self.treatment._replace(first_step=step)
                yield piece


def overlap(one: slice, other: slice) -> slice:
    start = max(one.start, other.start)
    return slice(start, max(start, min(one.stop, other.stop)))


def member_regions(bucket: Bucket, member: Member, rank: int, span: slice) -> Iterator[tuple[Part, Box, int]]:
    """What `rank` has of `member` in `span` of its own such bucket, with each region's offset in the bucket."""
    start = span.start - member.offset
    stop = span.stop - member.offset
    if stop > 0 and start < member.param.numel():
        for part, box, offset in place_flat_range(member.spec, bucket.context.layout, rank, start, stop):
            yield part, box, member.offset + offset


def owned_runs(bucket: Bucket, groups: ParamGroups) -> list[tuple[slice, Treatment]]:
    """They cover the bucket's `owned` range. Padding goes with what comes before it."""
    starts: list[int] = []
    treatments: list[Treatment] = []
    for member in bucket.members:
        for part, _, offset in member_regions(bucket, member, bucket.context.rank, slice(0, bucket.length)):
            treatment = groups.treatment(member.spec, part)
            if not treatments or treatment != treatments[-1]:
                starts.append(offset if treatments else 0)
                treatments.append(treatment)
    stops = [*starts[1:], bucket.length]
    spans = [overlap(slice(start, stop), bucket.owned) for start, stop in zip(starts, stops, strict=False)]
    return [(span, treatment) for span, treatment in zip(spans, treatments, strict=True) if span.start < span.stop]
