"""What the pipeline settings come to: a schedule, and the layers of each stage."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from megatron_lite.architecture.config import TransformerConfig
from megatron_lite.architecture.flops import embedding_flops, flops_by_layer, head_flops, mtp_flops
from megatron_lite.errors import ConfigError
from megatron_lite.layout import balance_stages, stage_ranges
from megatron_lite.schedule.kinds import ScheduleKind, check_chunks, default_schedule, schedule_kind


@dataclass(frozen=True)
class PipelinePlan:
    """Virtual stage s holds `stages[s]`, on the pipeline rank where the schedule places it."""

    schedule: str
    pp: int
    stages: tuple[range, ...]

    @property
    def chunks(self) -> int:
        return len(self.stages) // self.pp

    @property
    def kind(self) -> ScheduleKind:
        return schedule_kind(self.schedule)

    def stages_of(self, pp_rank: int) -> Sequence[int]:
        return self.kind.placement.stages_of(pp_rank, self.pp, self.chunks)

    @property
    def ends_meet(self) -> bool:
        """The embedding and the head are on one rank, where tied weights need no copy."""
        return len(self.stages) - 1 in self.stages_of(0)

    @property
    def wraps_round(self) -> bool:
        """The last rank hands activations to the first."""
        return any(stage + 1 in self.stages_of(0) for stage in self.stages_of(self.pp - 1))


def plan_pipeline(model: TransformerConfig, pp: int, seq_length: int = 0, with_ends: bool = True) -> PipelinePlan:
    """`with_ends` counts the embedding, the head and multi-token prediction when it balances the stages."""
    chunks = _chunks(model, pp)
    schedule = model.pipeline_schedule or default_schedule(chunks)
    check_chunks(schedule, pp, chunks)
    _check_end_flags(model, schedule, pp, chunks)
    counts = _given_counts(model, pp, chunks)
    if counts is None:
        costs = flops_by_layer(model, seq_length)
        ends = (embedding_flops(model), head_flops(model) + mtp_flops(model, seq_length)) if with_ends else (0, 0)
        counts = balance_stages(costs, pp * chunks, *ends)
    return PipelinePlan(schedule, pp, tuple(stage_ranges(counts)))


def _chunks(model: TransformerConfig, pp: int) -> int:
    if pp == 1:
        return 1
    asked = {}
    if model.virtual_pipeline_model_parallel_size:
        asked["--num-virtual-stages-per-pipeline-rank"] = model.virtual_pipeline_model_parallel_size
    if per_stage := model.num_layers_per_virtual_pipeline_stage:
        asked["--num-layers-per-virtual-pipeline-stage"] = -(-model.num_layers // (pp * per_stage))
    if model.pipeline_split:
        asked["--pipeline-split"] = -(-len(model.pipeline_split) // pp)
    if len(set(asked.values())) > 1:
        listed = " and ".join(f"{flag} gives {count}" for flag, count in asked.items())
        raise ConfigError(f"The model chunks per pipeline rank disagree: {listed}. Keep one of these flags.")
    implied = schedule_kind(model.pipeline_schedule).chunks if model.pipeline_schedule else 1
    return next(iter(asked.values()), implied)


def _check_end_flags(model: TransformerConfig, schedule: str, pp: int, chunks: int) -> None:
    """They make room for the embedding on the first rank, and for the head on the last."""
    if model.decoder_first_pipeline_num_layers is None and model.decoder_last_pipeline_num_layers is None:
        return
    if pp * chunks - 1 not in schedule_kind(schedule).placement.stages_of(pp - 1, pp, chunks):
        raise ConfigError(
            f"The --decoder-*-pipeline-num-layers flags expect the head on the last rank, where --pipeline-schedule "
            f"{schedule} does not put it. Give the layers of its {pp * chunks} stages with --pipeline-split."
        )


def _given_counts(model: TransformerConfig, pp: int, chunks: int) -> list[int] | None:
    layers = model.num_layers
    stages = pp * chunks
    first = model.decoder_first_pipeline_num_layers
    last = model.decoder_last_pipeline_num_layers
    if pp == 1:
        return [layers]
    if split := list(model.pipeline_split):
        if first is not None or last is not None:
            raise ConfigError("--pipeline-split gives every stage. Drop the --decoder-*-pipeline-num-layers flags.")
        if len(split) != stages or sum(split) != layers:
            raise ConfigError(
                f"--pipeline-split puts {sum(split)} layers on {len(split)} stage(s), but --num-layers is "
                f"{layers} and --pipeline-model-parallel-size is {pp}. Give {stages} numbers that sum to {layers}."
            )
        return split
    if first is None and last is None:
        per_stage = model.num_layers_per_virtual_pipeline_stage
        return _even(layers, stages) if per_stage else None
    free_ranks = pp - (first is not None) - (last is not None)
    left = layers - (first or 0) - (last or 0)
    if left < 0 or (left and not free_ranks):
        raise ConfigError(
            f"--decoder-first-pipeline-num-layers {first} and --decoder-last-pipeline-num-layers {last} leave "
            f"{left} of {layers} layers for {free_ranks} other stage(s). Change them, or drop both."
        )
    per_rank = [count for count in (first, *_even(left, free_ranks), last) if count is not None]
    return [_even(count, chunks)[chunk] for chunk in range(chunks) for count in per_rank]


def _even(layers: int, stages: int) -> list[int]:
    return [layers // stages + (stage < layers % stages) for stage in range(stages)]
