"""A `transformers` model with SDPA, alone and under each of PyTorch's own kinds of parallelism."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from transformers import AutoModelForCausalLM
from transformers.utils import logging

from benchmarks.contenders import Batch, Step
from benchmarks.peers.inputs import micro_batches
from benchmarks.peers.transformers_model import build_model
from benchmarks.peers.update import Update
from megatron_lite.comm import Group
from megatron_lite.config import JobConfig, plan_pipeline

# Each contender imports its own part of torch.distributed, so that the others' memory does not include it.


def one_process(job: JobConfig, world: Group, compiled: bool = False, experts: str | None = None) -> Step:
    """The loss is compiled with the model, so that it is fused too."""
    model = build_model(job, world.device, experts)
    loss_of = partial(_loss, model)
    return _accumulate(job, world, model, torch.compile(loss_of) if compiled else loss_of)


def from_folder(job: JobConfig, world: Group, folder: str, compiled: bool = False, experts: str | None = None) -> Step:
    """`one_process` for a saved model, with the fastest attention that its family has."""
    logging.disable_progress_bar()
    options = {"experts_implementation": experts} if experts else {}
    model = AutoModelForCausalLM.from_pretrained(folder, **options).to(world.device).train()
    loss_of = partial(_loss, model)
    return _accumulate(job, world, model, torch.compile(loss_of) if compiled else loss_of)


def ddp(job: JobConfig, world: Group) -> Step:
    """Reduces only in the last micro-batch, in place."""
    model = nn.parallel.DistributedDataParallel(build_model(job, world.device), gradient_as_bucket_view=True)
    return _accumulate(
        job, world, model, partial(_loss, model), lambda last: nullcontext() if last else model.no_sync(), world.size()
    )


def fsdp2(job: JobConfig, world: Group, fully_sharded: bool = False) -> Step:
    """Tuned for speed: one gather and one reduction of each layer in a step.

    With `fully_sharded` it keeps its defaults, which are ZeRO-3: a layer is gathered for each pass, and reduced in each
    micro-batch.
    """
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    model, mesh = build_model(job, world.device), init_device_mesh(world.device.type, (world.size(),))
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32) if job.model.bf16 else MixedPrecisionPolicy()
    layers = [module for module in model.modules() if type(module).__name__ in model._no_split_modules]
    for module in (*layers, model):
        fully_shard(module, mesh=mesh, reshard_after_forward=None if fully_sharded else False, mp_policy=policy)
    if fully_sharded:
        return _accumulate(job, world, model, partial(_loss, model), lambda _: nullcontext(), world.size())

    def around(last: bool) -> AbstractContextManager[None]:
        model.set_requires_gradient_sync(last)
        model.set_reshard_after_backward(last)
        model.set_is_last_backward(last)
        return nullcontext()

    return _accumulate(job, world, model, partial(_loss, model), around, world.size())


def dtensor(job: JobConfig, world: Group) -> Step:
    """Megatron's plan, with the vocabulary and the loss split too, and one all-reduce per block and direction.

    Sequence parallelism is left off: it trades that all-reduce for two collectives that are slower on gloo.
    """
    from torch.distributed.tensor import Replicate, Shard
    from torch.distributed.tensor import parallel as tp

    model, whole = build_model(job, world.device), Replicate()
    # With one DTensor as their common input, the projections add their gradients before the reduction.
    named = {"hidden_states": whole}
    plan = {
        "model.embed_tokens": tp.RowwiseParallel(input_layouts=whole),
        "model.layers.*.self_attn": tp.PrepareModuleInput(input_kwarg_layouts=named, desired_input_kwarg_layouts=named),
        "model.layers.*.self_attn.[qkv]_proj": tp.ColwiseParallel(),
        "model.layers.*.self_attn.o_proj": tp.RowwiseParallel(),
        "model.layers.*.mlp": tp.PrepareModuleInput(input_layouts=whole, desired_input_layouts=whole),
        "model.layers.*.mlp.gate_proj": tp.ColwiseParallel(),
        "model.layers.*.mlp.up_proj": tp.ColwiseParallel(),
        "model.layers.*.mlp.down_proj": tp.RowwiseParallel(),
        "lm_head": tp.ColwiseParallel(output_layouts=Shard(-1), use_local_output=False),
    }
    tp.parallelize_module(model, init_device_mesh(world.device.type, (world.size(),)), plan)
    return _accumulate(job, world, model, lambda *pair: _loss(model, *pair).to_local(), lambda _: tp.loss_parallel())


def pipelining(job: JobConfig, world: Group) -> Step:
    """1F1B, on the split that balances FLOPs with the head counted, which is the one that ours uses."""
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    device, training, rank = world.device, job.training, world.rank()
    layers = plan_pipeline(job.model, world.size(), training.seq_length or 0).stages[rank]
    module = _Stage(build_model(job, device), layers, rank == 0, rank == world.size() - 1, job.model.bf16)
    count = (training.global_batch_size or 0) // training.micro_batch_size
    schedule = Schedule1F1B(PipelineStage(module, rank, world.size(), device), count, loss_fn=_cross_entropy)
    update = Update(job, module, world, stages=True)

    def step(batch: Batch) -> tuple[float, float]:
        losses: list[Tensor] = []
        if module.first:
            schedule.step(torch.tensor(batch["tokens"], device=device))
        else:
            schedule.step(target=torch.tensor(batch["labels"], device=device), losses=losses, return_outputs=False)
        norm = update()
        return float(sum(loss.detach() for loss in losses)) / count, float(norm)

    return step


class _Stage(nn.Module):
    """A Llama with all but one stage's modules removed."""

    def __init__(self, llama: Any, layers: range, first: bool, last: bool, bf16: bool) -> None:
        super().__init__()
        self.first, self.bf16, self.body = first, bf16, llama.model
        self.body.layers = self.body.layers[layers.start : layers.stop]
        self.head = llama.lm_head if last else nn.Identity()
        if not first:
            self.body.embed_tokens = None
        if not last:
            self.body.norm = nn.Identity()

    def forward(self, inputs: Tensor) -> Tensor:
        with torch.autocast(inputs.device.type, torch.bfloat16, enabled=self.bf16):
            return self.head(self.body(**{"input_ids" if self.first else "inputs_embeds": inputs}).last_hidden_state)


def _cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())


def _loss(model: nn.Module, tokens: Tensor, labels: Tensor) -> Any:
    return _cross_entropy(model(input_ids=tokens).logits, labels)


def _accumulate(
    job: JobConfig,
    world: Group,
    model: nn.Module,
    loss_of: Callable[[Tensor, Tensor], Tensor],
    around: Callable[[bool], AbstractContextManager[Any]] = nullcontext,
    replicas: int = 1,
) -> Step:
    """`around` encloses the two passes of a micro-batch, and is told whether it is the last."""
    device, update = world.device, Update(job, model, world)

    def step(batch: Batch) -> tuple[float, float]:
        pairs = micro_batches(job, batch, device, world.rank() % replicas, replicas)
        total = torch.zeros((), device=device)
        for index, pair in enumerate(pairs):
            with around(index == len(pairs) - 1):
                with torch.autocast(device.type, torch.bfloat16, enabled=job.model.bf16):
                    loss = loss_of(*pair) / len(pairs)
                loss.backward()
            total += loss.detach()
        norm = update()
        if replicas > 1:
            world.all_reduce(total)
        return float(total) / replicas, float(norm)

    return step
