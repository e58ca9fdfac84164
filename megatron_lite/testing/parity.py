"""The parity assertion: a layout's gradients against those of one process."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch

from megatron_lite.comm import Group
from megatron_lite.config import JobLike, as_parsed
from megatron_lite.engine.batch import GlobalBatch
from megatron_lite.engine.objective import Objective
from megatron_lite.engine.passes import HeadBuilder, Loss
from megatron_lite.resolution.resolve import resolve_job
from megatron_lite.sizing.auto_parallel import choose_layout
from megatron_lite.testing.ranks import run_ranks
from megatron_lite.testing.trace import Trace, random_batches, single_process_job, trace_steps
from megatron_lite.training import Engine

_FAILURES_SHOWN = 12


def assert_matches_single_process(
    config: JobLike,
    world_size: int | None = None,
    *,
    steps: int = 3,
    batches: Sequence[GlobalBatch] | None = None,
    loss: Loss | None = None,
    head: HeadBuilder | None = None,
    objective: Objective | None = None,
    dtype: torch.dtype = torch.float64,
    tolerance: float = 1e-9,
    device: torch.device | str = "cpu",
) -> float:
    """Train `config` on strict threaded ranks and in one process, and compare.

        assert_matches_single_process("--preset llama-tiny --vocab-size 64 --tensor-model-parallel-size 2")

    Every rank's copy of the loss, the gradient norm and each gradient is compared at every step, and of
    each weight at the end. Errors are relative to a tensor's largest value. Returns the largest one.

    Args:
        config: A `JobConfig`, flags, or a `TransformerConfig`, with the layout in it.
        world_size: Ranks beyond those that the layout needs are data-parallel.
        steps, batches: One global batch per step. Default: `steps` batches of random tokens.
        loss, head, objective: As for `Engine`.
        dtype: Of the weights, in place of the config's. Only in float64 is a small mistake clear of rounding.
        tolerance: A larger error raises an `AssertionError` that names the tensors.
        device: All ranks share it.
    """
    parsed = as_parsed(config)
    model = parsed.job.model
    training = parsed.job.training
    optimizer = parsed.job.optimizer
    model.params_dtype = dtype
    optimizer.lr = 1e-2 if optimizer.lr is None else optimizer.lr
    training.seq_length = training.seq_length or 4 * model.tensor_model_parallel_size * model.context_parallel_size
    model.deterministic_mode |= torch.device(device).type == "cuda" and model.attention_dropout > 0
    setup = resolve_job(parsed, world_size, choose_layout=choose_layout)
    job = setup.job
    layout = setup.layout
    size = setup.job.training.global_batch_size or 0
    data = random_batches(job, size, steps) if batches is None else batches

    def parallel(_: Group) -> tuple[Trace, Counter[str]]:
        engine = Engine(setup, loss=loss, head=head, objective=objective)
        trace = trace_steps(engine, data)
        owned = Counter[str]()
        for shard in engine.state.weights(unique=True):
            owned[shard.name] += shard.box.numel
        return trace, owned

    def alone(_: Group) -> Trace:
        unsplit = replace(setup, job=single_process_job(job))
        return trace_steps(Engine(unsplit, loss=loss, head=head, objective=objective), data)

    (reference,) = run_ranks(alone, 1, device=device)
    traces, owned = zip(*run_ranks(parallel, layout.world_size, device=device), strict=True)

    sizes = Counter(
        {shard.name: math.prod(shard.shape) for shards in reference.groups.values() for shard in shards if shard.name}
    )
    held = sum(owned, Counter[str]())
    if wrong := sorted((sizes - held) + (held - sizes)):
        raise AssertionError(f"Under {layout}, the ranks do not hold exactly one copy of: {', '.join(wrong)}.")
    found = [(difference, rank) for rank, trace in enumerate(traces) for difference in trace.differences(reference)]
    failed = {difference.what: (difference.error, rank) for difference, rank in found if difference.error > tolerance}
    if failed:
        lines = [f"  {what} is off by {error:.1e} on rank {rank}" for what, (error, rank) in failed.items()]
        if len(lines) > _FAILURES_SHOWN:
            lines[_FAILURES_SHOWN:] = [f"  and {len(lines) - _FAILURES_SHOWN} more"]
        shown = "\n".join(lines)
        raise AssertionError(f"{layout} differs from one process by more than {tolerance:g}:\n{shown}")
    return max(difference.error for difference, _ in found)
