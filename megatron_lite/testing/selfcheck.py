"""Checks a layout on the user's own ranks: two steps' gradients against one process."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch

from megatron_lite.architecture.option import options_of
from megatron_lite.architecture.shrinking import keep_each_sort_of_layer, narrow
from megatron_lite.comm import Group, ParallelContext
from megatron_lite.config import (
    BatchSchedule,
    JobConfig,
    JobLike,
    OptimizerConfig,
    as_parsed,
    flops_per_token,
    plan_pipeline,
    validate_job,
)
from megatron_lite.config.communicators import communicator_settings
from megatron_lite.config.objective import SecondModel
from megatron_lite.config.param_groups import parse_param_groups
from megatron_lite.config.phases import largest_phase
from megatron_lite.config.second_model import second_job, without_adapters
from megatron_lite.errors import ConfigError
from megatron_lite.layout import Layout
from megatron_lite.models import count_parameters
from megatron_lite.models.freezing import trained_sizes
from megatron_lite.models.inventory import parameter_sizes
from megatron_lite.resolution.job import ResolvedJob
from megatron_lite.resolution.new_weights import matching, without_numbers
from megatron_lite.resolution.resolve import resolve_job
from megatron_lite.sizing.auto_parallel import choose_layout
from megatron_lite.testing.trace import Difference, Trace, random_batches, single_process_job, trace_steps
from megatron_lite.training import Engine

TOLERANCE = 1e-4

# What one process takes on, by device: parameters, FLOPs of the step, and attention scores held at once.
_BUDGETS = {"cpu": (30e6, 1e11, 1e8), "cuda": (500e6, 1e14, 2e9)}
# Rounding can tip a near tie between two experts, which no other batch repeats. A fault shows in all.
_MOE_ATTEMPTS = 3


@dataclass
class Verdict:
    """`failures` are the worst tensors, and `axes` the parts of the layout that fail when used alone."""

    layout: Layout
    parameters: int
    shrunk: bool
    worst: Difference
    failures: list[Difference] = field(default_factory=list)
    axes: list[str] = field(default_factory=list)


def selfcheck(config: JobLike, world: Group, say: Callable[[str], None]) -> Verdict:
    """Every rank calls this, and gets the same verdict. Each runs the one-process steps for itself."""
    parsed = as_parsed(config)
    parsed.job.training.dry_run = True  # So it needs neither the tokenizer's files nor a checkpoint yet.
    resolved = resolve_job(parsed, world.size(), choose_layout=choose_layout)
    layout = resolved.layout
    # The trial is a job of its own, and starts from the seed's weights.
    job = copy.deepcopy(largest_phase(resolved.job))
    job.model.perform_initialization = True
    model = job.model
    training = job.training
    training.seq_length = training.seq_length or model.max_position_embeddings
    if training.seq_length is None:
        raise ConfigError("Give --seq-length, the number of tokens in a sample.")
    job.optimizer = _steady_optimizer(job.optimizer)
    model.fp16 = model.bf16 = False
    model.params_dtype = "float32"
    model.deterministic_mode = True
    if model.fp8:
        say("FP8 is off for this check: its rounding would hide a fault.")
        model.fp8 = None
        model.fp8_recipe = "tensorwise"

    # Enough micro-batches to fill the pipeline twice, in a batch that pure data parallelism can split too.
    microbatches = min(
        BatchSchedule(training, layout.dp).full_size // (training.micro_batch_size * layout.dp), 2 * layout.pp
    )
    replica = layout.world_size // layout.dp
    training.global_batch_size = training.micro_batch_size * layout.dp * replica * -(-microbatches // replica)
    training.rampup_batch_size = ()
    training.step_batch_size_schedule = None
    training.phases = ()
    second = second_job(job)
    shrunk = not _fits(job, world.device) or (second is not None and not _fits(second, world.device))
    if shrunk:
        _shrink(job, layout)
    if shrunk and second is not None:
        say(f"A random model of the shrunk size stands in for the {job.objective.second_role}.")
        record = {"seed": training.seed, "init_method_std": model.init_method_std}
        job.objective.second_model = SecondModel(record=record, architecture=without_adapters(model))
    _fit_globs(job, resolved.job)

    remark = " (shrunk)" if shrunk else ""
    say(f"Comparing two steps of {count_parameters(model):,} parameters{remark} with one process.")
    for _ in range(_MOE_ATTEMPTS if model.num_moe_experts else 1):
        training.seed += 1
        alone = ParallelContext(device=world.device)
        reference = _trace(single_process_job(job), alone)
        differences = _compare(job, world, reference)
        if differences[0].error <= TOLERANCE:
            return Verdict(layout, count_parameters(model), shrunk, differences[0])

    verdict = Verdict(layout, count_parameters(model), shrunk, differences[0])
    verdict.failures = [difference for difference in differences if difference.error > TOLERANCE]
    for axis, variant in _one_axis_at_a_time(job):
        try:
            validate_job(variant, world.size())
        except ConfigError:  # A layer may refuse the data parallelism that fills the other ranks.
            continue
        say(f"They differ. Trying {axis} alone.")
        if _compare(variant, world, reference)[0].error > TOLERANCE:
            verdict.axes.append(axis)
            if axis == "data parallelism":  # It fills the ranks in every other trial, which would all fail.
                break
    return verdict


def _steady_optimizer(settings: OptimizerConfig) -> OptimizerConfig:
    """The second step runs on updated weights. This optimizer has the job's traffic, but magnifies no rounding."""
    kept = {name: getattr(settings, name) for name, details in options_of(settings).items() if details.kind == "layout"}
    steady = OptimizerConfig(optimizer="sgd", sgd_momentum=0, lr=0.1, lr_decay_style="constant", **kept)
    steady.freeze = settings.freeze
    steady.param_group = settings.param_group
    if settings.has_matrix_rule or any(
        "optimizer" in group.settings for group in parse_param_groups(steady.param_group)
    ):
        # One Newton-Schulz step mixes a whole matrix as five do. With such an epsilon, Adam is nearly linear.
        steady.optimizer = "muon"
        steady.muon_num_ns_steps = 1
        steady.muon_fp32_matmul_prec = "highest"
        steady.muon_scale_mode = "shape_scaling"
        steady.adam_eps = 1.0
        steady.moe_router_skip_muon = settings.moe_router_skip_muon
    return steady


def _fit_globs(job: JobConfig, whole: JobConfig) -> None:
    """A shrunk model has fewer layers, so a glob may now match nothing, or all the layers that are left.

    Each sort of tensor that trains in the `whole` job must train here too, or its backward pass would go unchecked.
    """
    settings = job.optimizer
    if not settings.freeze and not settings.param_group:
        return
    names = list(parameter_sizes(job.model))
    settings.freeze = tuple(glob for glob in settings.freeze if matching(names, [glob]))
    wanted = set(without_numbers(trained_sizes(whole.model, whole.optimizer.freeze)))
    lost = wanted - set(without_numbers(trained_sizes(job.model, settings.freeze)))
    thawed = [name for name in names if without_numbers([name])[0] in lost]
    settings.freeze = tuple(glob for glob in settings.freeze if not matching(thawed, [glob]))
    if not trained_sizes(job.model, settings.freeze):
        settings.freeze = ()
    settings.param_group = tuple(
        f"{group.glob} {key}={value}"
        for group in parse_param_groups(settings.param_group)
        for key, value in group.settings.items()
        if matching(names, [group.glob])
    )


def _trace(job: JobConfig, context: ParallelContext) -> Trace:
    batches = random_batches(job, job.training.global_batch_size or 0, 2)
    return trace_steps(Engine(ResolvedJob(job), context=context), batches)


def _compare(job: JobConfig, world: Group, reference: Trace) -> list[Difference]:
    """The worst differences on any rank, worst first."""
    layout = validate_job(job, world.size())
    trace = _trace(job, ParallelContext(layout, world, communicators=communicator_settings(job.training)))
    worst: dict[str, float] = {}
    for found in world.all_gather_json(sorted(trace.differences(reference), reverse=True)[:8]):
        for error, what in found:
            worst[what] = max(error, worst.get(what, 0.0))
    return sorted((Difference(error, what) for what, error in worst.items()), reverse=True)


def _fits(job: JobConfig, device: torch.device) -> bool:
    model = job.model
    length = job.training.seq_length or 0
    needs = (
        count_parameters(model),
        flops_per_token(model, length) * length * (job.training.global_batch_size or 0),
        model.num_layers * model.num_attention_heads * job.training.micro_batch_size * length**2,
    )
    return all(need <= budget for need, budget in zip(needs, _BUDGETS[device.type], strict=True))


def _shrink(job: JobConfig, layout: Layout) -> None:
    """Keep what the layout depends on: heads, experts, stages and every switch. Cut the widths."""
    model = job.model
    plan = plan_pipeline(model, layout.pp)
    job.training.seq_length = math.lcm(32, 2 * layout.tp * layout.cp)
    # A stage never offloads its last run of layers, so it needs one more.
    per_stage = 1 + (model.recompute_num_layers or 1) if model.cpu_offloading_num_layers else 1
    keep_each_sort_of_layer(model, least=max(per_stage * len(plan.stages), 2))
    narrow(model, layout, job.training.seq_length)
    model.pipeline_split = ()
    model.num_layers_per_virtual_pipeline_stage = None
    model.decoder_first_pipeline_num_layers = None
    model.decoder_last_pipeline_num_layers = None
    model.virtual_pipeline_model_parallel_size = plan.chunks


_AXES = {
    "data parallelism": (),
    "the distributed optimizer": ("use_distributed_optimizer", "num_distributed_optimizer_instances"),
    "the sharding strategy": ("data_parallel_sharding_strategy", "num_distributed_optimizer_instances"),
    "--use-megatron-fsdp": ("use_megatron_fsdp", "num_distributed_optimizer_instances"),
    "--use-torch-fsdp2": ("use_torch_fsdp2", "num_distributed_optimizer_instances"),
    "tensor parallelism": ("tensor_model_parallel_size",),
    "sequence parallelism": ("sequence_parallel", "tensor_model_parallel_size", "tp_comm_overlap"),
    "context parallelism": ("context_parallel_size", "cp_comm_type", "linear_cp_mode"),
    "pipeline parallelism": (
        "pipeline_model_parallel_size",
        "pipeline_schedule",
        "virtual_pipeline_model_parallel_size",
    ),
    "expert parallelism": ("expert_model_parallel_size",),
    "expert tensor parallelism": ("expert_tensor_parallel_size",),
    "optimizer offload": ("optimizer_cpu_offload", "optimizer_offload_fraction"),
    "activation offload": ("cpu_offloading_num_layers",),
    "recompute": ("recompute_granularity", "recompute_method", "recompute_num_layers", "recompute_modules"),
}


def _one_axis_at_a_time(job: JobConfig) -> Iterator[tuple[str, JobConfig]]:
    """For each axis that the job uses: the job with that axis only, and data parallelism on the other ranks."""
    for axis, names in _AXES.items():
        variant = single_process_job(job)
        variant.model.expert_tensor_parallel_size = 1
        changed = []
        for name in names:
            section = "model" if hasattr(job.model, name) else "optimizer"
            value = getattr(getattr(job, section), name)
            changed.append(value != getattr(getattr(variant, section), name))
            setattr(getattr(variant, section), name, value)
        if (not names or changed[0]) and (job.model.num_moe_experts or "expert" not in axis):
            yield axis, variant
