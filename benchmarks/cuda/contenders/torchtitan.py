"""torchtitan's own `Trainer` and its `train_step`, with compiled blocks and its chunked loss."""

from __future__ import annotations

import dataclasses
import tempfile
from collections.abc import Iterator
from functools import cache
from typing import Any, ClassVar
from unittest import mock

import torch
from torch import Tensor
from torchtitan.components.loss import ChunkedLossWrapper, CrossEntropyLoss
from torchtitan.components.optimizer import default_adamw
from torchtitan.config import CompileConfig, Configurable, OverrideConfig, ParallelismConfig, TrainingConfig
from torchtitan.distributed import ParallelDims
from torchtitan.distributed.activation_checkpoint import FullAC
from torchtitan.models.common.token_dispatcher import AllToAllTokenDispatcher
from torchtitan.trainer import Trainer

from benchmarks.cuda.contenders import Step, torchtitan_models
from megatron_lite.config import JobConfig


class _Unused(Configurable):
    """In place of the tokenizer and the data loader."""

    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(Configurable.Config):
        pass

    def __init__(self, config: Config, **_: Any) -> None:
        pass


class _Trainer(Trainer):
    """The deep model and the shallow one share their meshes, since torch's caches cannot tell equal meshes apart."""

    _dimensions: ClassVar[ParallelDims | None] = None

    def init_distributed(self) -> ParallelDims:
        # torchtitan does this where it starts the world, which here has been started for it.
        torch.autograd.set_multithreading_enabled(False)
        if _Trainer._dimensions is None:
            _Trainer._dimensions = super().init_distributed()
        return _Trainer._dimensions


def build(job: JobConfig, *, reshard: bool = False, family: str = "llama") -> Step:
    """
    Args:
        reshard: Free each block's gathered weights after its forward, for a model that would not fit otherwise.
        family: A key of `torchtitan_models.MODELS`.
    """
    if job.model.num_moe_experts:
        _answer_with_even_loads(job.training.micro_batch_size * job.training.seq_length * job.model.moe_router_topk)
    # This initialiser draws again until the device says that every value is in range. A `Mock` in its place would
    # keep every tensor that it is given.
    no_drawing = mock.patch("torch.nn.init._no_grad_trunc_normal_", lambda tensor, *_, **__: tensor)
    with tempfile.TemporaryDirectory() as folder, no_drawing:
        trainer = _Trainer(_config(job, folder, family, reshard=reshard))
    if family == "qwen3_5":
        # It would demand whole graphs, which flash-linear-attention breaks.
        for block in trainer.model_parts[0].layers.values():
            block.compile()
    # Not a step on which it logs, and so waits for its loss.
    trainer.step = 2
    batches = _batches(job, family)

    def step(micro_batches: int) -> None:
        trainer.gradient_accumulation_steps = micro_batches
        trainer.train_step(batches)

    return step


def _batches(job: JobConfig, family: str) -> Iterator[tuple[dict[str, Any], Tensor]]:
    positions = torch.arange(job.training.seq_length or 0).repeat(job.training.micro_batch_size, 1)
    ids = torch.zeros_like(positions)
    extras = {"special_tokens": {"image_id": 1, "video_id": 2}} if family == "qwen3_5" else {}
    while True:
        yield {"input": ids, "positions": positions, **extras}, ids


def _config(job: JobConfig, folder: str, family: str, *, reshard: bool) -> Trainer.Config:
    model = job.model
    parallelism = ParallelismConfig(
        tensor_parallel_degree=model.tensor_model_parallel_size,
        context_parallel_degree=model.context_parallel_size,
        expert_parallel_degree=model.expert_model_parallel_size,
        fsdp_reshard_after_forward="default" if reshard else "never",
    )
    if model.context_parallel_size > 1:
        # Only this back end can split SDPA.
        parallelism.spmd_backend = "partial_dtensor"
    return Trainer.Config(
        model_spec=torchtitan_models.MODELS[family](job),
        dump_folder=folder,
        tokenizer=_Unused.Config(),
        dataloader=_Unused.Config(),
        loss=ChunkedLossWrapper.Config(loss_fn=CrossEntropyLoss.Config(global_vocab_size=model.vocab_size)),
        optimizer=default_adamw(lr=job.optimizer.lr),
        training=TrainingConfig(
            local_batch_size=job.training.micro_batch_size, seq_len=job.training.seq_length, disable_cuda_graphs=True
        ),
        parallelism=parallelism,
        activation_checkpoint=FullAC.Config() if model.recompute_granularity == "full" else None,
        compile=CompileConfig(enable=True, components=["loss"] if family == "qwen3_5" else ["model", "loss"]),
        override=OverrideConfig(imports=_fusions(job, family)),
    )


def _fusions(job: JobConfig, family: str) -> list[str]:
    """One GEMM for gate and up saves launches and costs a copy. It is on where that shortens the modelled step."""
    fused_experts = "torchtitan.overrides.fused_swiglu.fused_grouped_experts"
    if family == "deepseek_v3":
        return [fused_experts, "torchtitan.overrides.fused_mla.fused_mla"]
    if family == "gpt_oss":  # Its experts are fused already.
        return []
    if job.model.num_moe_experts:
        return [fused_experts]
    if job.model.tensor_model_parallel_size > 1:
        return ["torchtitan.overrides.fused_swiglu.fused_swiglu"]
    return []


@cache
def _answer_with_even_loads(rows: int) -> None:
    """Its dispatcher reads from the device how many of `rows` go to each rank, and how many come from each.

    The read still happens. Only then does the answer change, where the compiler cannot see it, so that the
    sizes stay as unknown to the compiled block as they are in a real run.
    """

    @torch.library.custom_op("benchmark::even_loads", mutates_args=())
    def even_loads(loads: Tensor) -> Tensor:
        return torch.full_like(loads, rows // len(loads))

    even_loads.register_fake(torch.empty_like)

    def read_loads(self: Any, sent: Tensor, received: Tensor, ranks: int) -> tuple[Tensor, list[int], list[int]]:
        received = torch.ops._c10d_functional.wait_tensor(received).reshape(-1)
        to_each = sent.view(ranks, -1).sum(dim=1).to("cpu", non_blocking=True)
        from_each = received.view(ranks, -1).sum(dim=1).to("cpu")
        return received, even_loads(to_each).tolist(), even_loads(from_each).tolist()

    AllToAllTokenDispatcher._sync_token_count_exchange = read_loads
