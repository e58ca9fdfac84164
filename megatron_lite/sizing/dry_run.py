"""Describes a job at any world size, from one process that allocates nothing."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field

import numpy as np
import torch

from megatron_lite.architecture.flops import embedding_flops, flops_by_layer, head_flops, mtp_flops
from megatron_lite.architecture.model import model_spec
from megatron_lite.comm import ParallelContext
from megatron_lite.config import BatchSchedule, JobConfig, ParsedJob, PipelinePlan, plan_pipeline, validate_run
from megatron_lite.config.objective import ObjectiveConfig
from megatron_lite.config.phases import largest_phase
from megatron_lite.config.second_model import second_job
from megatron_lite.data import SampleFormat, Splits, Tokenizer
from megatron_lite.display import format_bytes, format_table
from megatron_lite.engine.rank import RankEngine
from megatron_lite.errors import ConfigError, UserError
from megatron_lite.layout import Layout
from megatron_lite.measuring.stand_ins import FusedAttentionOnMeta
from megatron_lite.measuring.sublayer import Point, measure_sublayer
from megatron_lite.models import count_parameters
from megatron_lite.planner import predict
from megatron_lite.resolution.datasets import open_named_data
from megatron_lite.resolution.job import ResolvedJob
from megatron_lite.resolution.resolve import resolve_job
from megatron_lite.schedule import Costs, generate, render, simulate
from megatron_lite.sizing.auto_parallel import choose_layout
from megatron_lite.sizing.memory import LiveBytes


@dataclass(frozen=True)
class RankMemory:
    """One rank of a pipeline stage. `activations` is one micro-batch's bytes, by virtual stage.

    Under ZeRO-2 and -3, `whole_layers` is the most that layers hold beyond the shares while they run.
    `second_weights` are those of DPO's reference or of a teacher.
    """

    parameters: int
    weights: int
    gradients: int
    optimizer: int
    activations: dict[int, int]
    whole_layers: int = field(default=0, kw_only=True)
    second_weights: int = field(default=0, kw_only=True)


def measure_rank(job: JobConfig, layout: Layout, pp_rank: int) -> RankMemory:
    """Build the real engine on the meta device, run one micro-batch forward, and count."""
    job = copy.deepcopy(job)
    if job.model.fused_attention:
        job.model.attention_dropout = 0.0  # On a GPU it stays inside the fused kernel, and saves nothing.
    context = ParallelContext.fake(layout, layout.rank_at(pp=pp_rank), torch.device("meta"))
    second_weights = 0
    if second := second_job(job):
        second_weights, _, _ = RankEngine(ResolvedJob(second), context=context, trainable=False).state.bytes_held()
    if job.objective.second_role:  # A frozen model saves nothing for backward, so it need not run.
        job.objective = ObjectiveConfig()
    engine = RankEngine(ResolvedJob(job), context=context)
    length = job.training.seq_length or 0
    form = SampleFormat(length, job.model.vocab_size, as_pair=job.objective.reads_pairs)
    passes = engine.passes(engine.load_batch([form.sample(np.zeros(length + 1, dtype=np.int64))]))
    estimates = None if _runs_without_values(job) else _planned_activations(job, layout)
    activations = {}
    for stage in engine.plan.stages_of(pp_rank):
        if estimates is not None:
            activations[stage] = estimates[stage]
            continue
        with LiveBytes() as live, FusedAttentionOnMeta():
            output = passes.forward(stage, 0, passes.new_buffer().requires_grad_() if stage else None)
            activations[stage] = live.current - output.nbytes
    parameters = sum(param.numel() for param in engine.model.parameters())
    whole_layers = 0 if engine.residency is None else engine.residency.most_whole_bytes()
    return RankMemory(
        parameters, *engine.state.bytes_held(), activations, whole_layers=whole_layers, second_weights=second_weights
    )


def _runs_without_values(job: JobConfig) -> bool:
    """A user's module may read one. Measuring it then gives a notice."""
    point = Point(job.training.seq_length or 0)
    users = [branch for branch in model_spec(job.model).distinct_branches if not branch.kind.built_in]
    return all(measure_sublayer(job.model, branch, point).failure is None for branch in users)


def _planned_activations(job: JobConfig, layout: Layout) -> tuple[int, ...]:
    """By virtual stage. They are the same on any GPU."""
    return predict(job, layout.world_size, "h100-sxm").activation_bytes


def describe_job(parsed: ParsedJob, world_size: int | None) -> tuple[str, list[str]]:
    """The report, and notices. Missing data is only a notice, since it may be on the cluster."""
    resolved = resolve_job(parsed, world_size, choose_layout=choose_layout, open_data=_try_to_open_data)
    job = largest_phase(resolved.job)
    layout = resolved.layout
    training = job.training
    batch = BatchSchedule(training, layout.dp).full_size
    microbatches = batch // (training.micro_batch_size * layout.dp)
    plan = plan_pipeline(job.model, layout.pp, training.seq_length or 0)
    timeline = simulate(generate(plan.schedule, plan.pp, microbatches, plan.chunks), _stage_costs(job, plan))
    ranks = [measure_rank(job, layout, pp_rank) for pp_rank in range(layout.pp)]
    by_stage = {stage: size for rank in ranks for stage, size in rank.activations.items()}
    peaks = timeline.peak_memory([by_stage[stage] for stage in range(len(plan.stages))])

    rows = [["stage", "layers", "parameters", "weights", "gradients", "optimizer", "activations", "total"]]
    is_sharded = job.optimizer.zero_level >= 2
    if is_sharded:
        rows[0].insert(-1, "whole layers")
    has_second = second_job(job) is not None
    if has_second:
        rows[0].insert(-1, str(job.objective.second_role))
    for pp_rank, (rank, peak) in enumerate(zip(ranks, peaks, strict=True)):
        sizes = [rank.weights, rank.gradients, rank.optimizer, peak]
        if is_sharded:
            sizes.append(rank.whole_layers)
        if has_second:
            sizes.append(rank.second_weights + _teachers_hidden_bytes(job, layout, plan, pp_rank, microbatches))
        layers = ", ".join(_describe_stage(plan, stage) for stage in plan.stages_of(pp_rank))
        if job.model.mtp_num_layers and len(plan.stages) - 1 in plan.stages_of(pp_rank):
            layers += "+MTP"
        rows.append([str(pp_rank), layers, f"{rank.parameters:,}", *map(format_bytes, [*sizes, sum(sizes)])])
    experts = f"; experts: ETP {layout.etp} x EP {layout.ep} x DP {layout.edp}" if job.model.num_moe_experts else ""
    comm_types = f" ({', '.join(job.model.cp_comm_types())})" if layout.cp > 1 and job.model.cp_comm_type else ""
    lines = [
        f"The job is valid on {layout.world_size} rank(s): TP {layout.tp} x CP {layout.cp}{comm_types} x "
        f"DP {layout.dp} x PP {layout.pp}{experts}.",
        f"{count_parameters(job.model):,} parameters in {job.model.dtype_name}. A step is {batch} samples of "
        f"{training.seq_length} tokens: {microbatches} micro-batch(es) of {training.micro_batch_size} per replica.",
        *_describe_phases(resolved.job),
        "",
        "Memory of one GPU rank in each stage, without temporaries and the runtime's own:",
        *format_table(rows),
        *_describe_offload(job, layout),
        "",
        f"Schedule: {plan.schedule}, with pass times in proportion to FLOPs and free messages.",
        render(timeline),
    ]
    return "\n".join(lines), list(resolved.notices)


def _teachers_hidden_bytes(job: JobConfig, layout: Layout, plan: PipelinePlan, pp_rank: int, microbatches: int) -> int:
    """Its final hidden states wait on the last stage: under a pipeline, those of the whole step."""
    second = second_job(job)
    if second is None or job.objective.second_role != "teacher" or len(plan.stages) - 1 not in plan.stages_of(pp_rank):
        return 0
    teacher = second.model
    tokens = job.training.micro_batch_size * (job.training.seq_length or 0) // layout.cp
    if teacher.sequence_parallel:
        tokens //= layout.tp
    waiting = microbatches if len(plan.stages) > 1 else 1
    return waiting * tokens * teacher.hidden_size * getattr(torch, teacher.dtype_name).itemsize


def _describe_phases(job: JobConfig) -> list[str]:
    if not job.training.phases:
        return []
    return [
        f"All {len(job.training.phases) + 1} phases are valid. These figures are for the one that needs most memory."
    ]


def _describe_offload(job: JobConfig, layout: Layout) -> list[str]:
    if not (job.optimizer.offloaded_fraction or job.model.cpu_offloading_num_layers):
        return []
    most = predict(job, layout.world_size, "h100-sxm").offloaded_bytes
    return [f"A rank offloads up to {format_bytes(most)} more, to its host's pinned memory."]


def _try_to_open_data(job: JobConfig, tokenizer: Tokenizer | None, notices: list[str]) -> Splits | None:
    if job.training.seq_length is None:
        raise ConfigError("Give --seq-length, the number of tokens in a sample.")
    try:
        validate_run(job)
    except UserError as error:
        notices.append(f"Before this job can train here, fix this: {error}")
    try:
        return open_named_data(job, tokenizer, notices)
    except UserError as error:
        notices.append(f"Before this job can train here, fix this: {error}")
        return None


def _stage_costs(job: JobConfig, plan: PipelinePlan) -> list[Costs]:
    by_layer = flops_by_layer(job.model, job.training.seq_length or 0)
    flops = [sum(by_layer[layer] for layer in stage) for stage in plan.stages]
    flops[0] += embedding_flops(job.model)
    depths = job.model.mtp_num_layers or 0
    flops[-1] += mtp_flops(job.model, job.training.seq_length or 0) - depths * head_flops(job.model)
    thirds = [max(count, 1) / max(flops) for count in flops]
    costs = [Costs(third, third, third) for third in thirds]
    # The fused head finds its gradients during the forward pass.
    costs[-1] = Costs(thirds[-1] + 3 * (1 + depths) * head_flops(job.model) / max(flops), thirds[-1], thirds[-1])
    return costs


def _describe_stage(plan: PipelinePlan, stage: int) -> str:
    layers = plan.stages[stage]
    parts = []
    if stage == 0:
        parts.append("embedding")
    if layers:
        parts.append(str(layers[0]) if len(layers) == 1 else f"{layers[0]}-{layers[-1]}")
    if stage == len(plan.stages) - 1:
        parts.append("head")
    return "+".join(parts) or "none"
