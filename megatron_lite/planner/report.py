"""Plans, as a table and as a picture."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from megatron_lite.config import OptimizerConfig
from megatron_lite.display import format_bytes, format_table
from megatron_lite.extras import new_figure
from megatron_lite.planner.prediction import Memory, Plan
from megatron_lite.schedule import Pass

_COMPUTE = ("GEMMs", "attention", "elementwise")
_CAUSES = ("host", "recompute", "offload", "TP", "CP", "EP", "PP", "bubble", "DP", "optimizer", "second model")
_COLOURS = {
    Pass.FORWARD: "tab:blue",
    Pass.BACKWARD: "tab:green",
    Pass.BACKWARD_INPUT: "tab:olive",
    Pass.BACKWARD_WEIGHT: "tab:orange",
}


def describe_layout(plan: Plan) -> str:
    layout = plan.layout
    model = plan.job.model
    words = []
    if layout.tp > 1:
        tensor = f"TP{layout.tp}"
        if model.sequence_parallel:
            tensor += "+SP+overlap" if model.tp_comm_overlap else "+SP"
        words.append(tensor)
    if layout.cp > 1:
        words.append("+".join([f"CP{layout.cp}", *(name for name in model.cp_comm_types() if name != "all_gather")]))
    if layout.ep > 1:
        words.append(f"EP{layout.ep}")
    if layout.etp > 1 and model.num_moe_experts:
        words.append(f"ETP{layout.etp}")
    if layout.pp > 1:
        pipeline = plan.pipeline
        words += [f"PP{layout.pp}", f"x{pipeline.chunks}" if pipeline.kind.any_chunks else pipeline.schedule]
    if layout.dp > 1:
        words.append(f"DP{layout.dp}")
    if sharding := _describe_sharding(plan.job.optimizer):
        words.append(sharding)
    words.append(f"micro{plan.job.training.micro_batch_size}")
    if model.recompute_granularity:
        words.append(model.recompute_granularity)
    if plan.offloaded_bytes:
        words.append("offload")
    return " ".join(words)


def _describe_sharding(optimizer: OptimizerConfig) -> str:
    name = ("", "ZeRO", "ZeRO-2", "ZeRO-3")[optimizer.zero_level]
    instances = optimizer.num_distributed_optimizer_instances
    return name if instances == 1 else f"{name} x{instances}"


def describe_memory(plan: Plan) -> str:
    stage = max(range(len(plan.memory)), key=lambda rank: sum(plan.memory[rank]))
    sizes = ", ".join(f"{name} {format_bytes(size)}" for name, size in plan.memory[stage]._asdict().items())
    total = format_bytes(plan.peak_memory_bytes)
    room = format_bytes(plan.hardware.memory_bytes)
    host = f"; and {format_bytes(plan.offloaded_bytes)} of its host's memory" if plan.offloaded_bytes else ""
    return f"{total} of {room} on stage {stage}: {sizes}{host}"


def table(plans: Sequence[Plan]) -> list[str]:
    """Memory is the fullest rank's, in GiB, and each cause's time is its share of the step."""
    causes = [cause for cause in _CAUSES if any(cause in plan.seconds_by_cause for plan in plans)]
    rows = [["", "layout", "step (s)", "MFU", "GiB", "state", "activ.", "compute", *causes]]
    for place, plan in enumerate(plans, 1):
        fullest = max(plan.memory, key=sum)
        seconds = plan.seconds_by_cause
        sizes = [f"{size / 2**30:.2f}" for size in (sum(fullest), sum(fullest[:3]), sum(fullest[3:]))]
        spent = [sum(seconds.get(cause, 0) for cause in _COMPUTE), *(seconds.get(cause, 0) for cause in causes)]
        rank = str(place) if plan.fits else "over"
        shares = [f"{value / plan.iteration_time:.0%}" for value in spent]
        rows.append([rank, describe_layout(plan), f"{plan.iteration_time:.4g}", f"{plan.mfu:.1%}", *sizes, *shares])
    return format_table(rows)


def draw(plan: Plan, path: Path) -> None:
    """Each pipeline rank's passes over time, and its memory."""
    ranks = range(plan.layout.pp)
    figure = new_figure("--picture", 13, 2.5 + 0.25 * len(ranks))
    time, memory = figure.subplots(1, 2, sharey=True, width_ratios=[3, 1])
    for kind, colour in _COLOURS.items():
        for rank, spans in enumerate(plan.timeline.spans):
            if bars := [(start, end - start) for action, start, end in spans if action.kind is kind]:
                label = kind.value if rank == ranks[-1] else None
                time.broken_barh(bars, (rank - 0.4, 0.8), color=colour, edgecolor="white", linewidth=0.3, label=label)
    shown = 1 + max(span.action.microbatch for span in plan.timeline.spans[0])
    time.set(xlabel=f"seconds, for {shown} micro-batch(es)", ylabel="pipeline rank", title=describe_layout(plan))
    time.set_yticks(ranks[:: -(-len(ranks) // 32)])
    time.invert_yaxis()
    for index, name in enumerate(Memory._fields):
        before = [sum(sizes[:index]) / 2**30 for sizes in plan.memory]
        memory.barh(
            ranks, [sizes[index] / 2**30 for sizes in plan.memory], left=before, label=name, color=f"C{index + 3}"
        )
    memory.axvline(plan.hardware.memory_gib, color="black", linestyle="--")
    memory.set(xlabel="GiB", title="peak memory")
    figure.legend(loc="outside lower center", ncols=9)
    figure.savefig(path)
