"""megatron-core's own model, gradient buffer, schedule and optimizer, with sequence parallelism."""

from __future__ import annotations

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from torch import nn

from benchmarks.cuda.contenders import Step
from benchmarks.peers import megatron_core as peer
from megatron_lite.config import JobConfig


class _Norm(nn.RMSNorm):
    """torch's fused kernel. megatron-core's own wrapper of it refuses sequence parallelism."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float = 1e-5, **_: Any) -> None:
        super().__init__(hidden_size, eps, device="cuda", dtype=config.params_dtype)
        # Makes `finalize_model_grads` sum the gradient over the ranks.
        self.weight.sequence_parallel = config.sequence_parallel


def build(job: JobConfig) -> Step:
    training = job.training
    if not parallel_state.model_parallel_is_initialized():
        parallel_state.initialize_model_parallel(job.model.tensor_model_parallel_size, create_gloo_process_groups=False)
        tensor_parallel.model_parallel_cuda_manual_seed(training.seed)
    gpt = _model(job)
    model = DistributedDataParallel(gpt.config, DistributedDataParallelConfig(grad_reduce_in_fp32=True), gpt)
    gpt.config.finalize_model_grads_func = finalize_model_grads
    optimizer = _optimizer(job, model)
    ids = torch.zeros((training.micro_batch_size, training.seq_length or 0), dtype=torch.int64).pin_memory()
    pairs = ((ids.to("cuda", non_blocking=True), ids.to("cuda", non_blocking=True)) for _ in itertools.count())

    def step(micro_batches: int) -> None:
        model.zero_grad_buffer()
        optimizer.zero_grad()
        get_forward_backward_func()(
            forward_step_func=peer._forward,
            data_iterator=pairs,
            model=[model],
            num_microbatches=micro_batches,
            seq_length=training.seq_length,
            micro_batch_size=training.micro_batch_size,
        )
        optimizer.step()

    return step


def _model(job: JobConfig) -> GPTModel:
    config = TransformerConfig(
        **{name: getattr(job.model, name) for name in peer._SAME_NAMES},
        activation_func=F.silu,
        params_dtype=torch.bfloat16,
        sequence_parallel=job.model.sequence_parallel,
        perform_initialization=False,
        bias_activation_fusion=True,
        bias_dropout_fusion=True,
        cross_entropy_loss_fusion=True,
    )
    spec = get_gpt_decoder_block_spec(config, use_transformer_engine=False, normalization=config.normalization)
    spec.layer_norm = _Norm
    for layer in spec.layer_specs:
        layer.submodules.input_layernorm = _Norm
        layer.submodules.pre_mlp_layernorm = _Norm
        layer.submodules.self_attention.submodules.core_attention = peer._FusedAttention
    return GPTModel(
        config,
        spec,
        vocab_size=job.model.vocab_size,
        max_sequence_length=job.training.seq_length,
        position_embedding_type="rope",
        rotary_base=job.model.rotary_base,
    )


def _optimizer(job: JobConfig, model: DistributedDataParallel) -> Any:
    config = OptimizerConfig(lr=job.optimizer.lr, bf16=True, params_dtype=torch.bfloat16)
    optimizer = get_megatron_optimizer(config, [model], use_gloo_process_groups=False)
    for group in optimizer.param_groups:
        # Without Apex it falls back on torch's AdamW, which is only fused if asked.
        group["fused"] = True
    return optimizer
