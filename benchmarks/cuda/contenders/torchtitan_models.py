"""torchtitan's own models, resized to a job's."""

from __future__ import annotations

import dataclasses
import sys
from importlib import import_module

import torch
from torch import Tensor
from torchtitan.models import deepseek_v3, gpt_oss, llama3, qwen3
from torchtitan.models.common import CosSinRoPE
from torchtitan.models.common.attention import ScaledDotProductAttention, VarlenMetadata
from torchtitan.protocols.model_spec import ModelSpec
from torchtitan.tools import utils

from megatron_lite.config import JobConfig


def _llama(job: JobConfig) -> ModelSpec:
    """Or, if the job has experts, Qwen3."""
    model = job.model
    # Inductor cannot fuse its Llama's usual RoPE, which multiplies complex numbers.
    rope = CosSinRoPE.Config(dim=model.kv_channels, max_seq_len=job.training.seq_length, theta=model.rotary_base)
    sizes = {
        "n_layers": model.num_layers,
        "dim": model.hidden_size,
        "n_heads": model.num_attention_heads,
        "n_kv_heads": model.num_query_groups,
        "rope": rope,
        "attn_backend": "flex",
    }
    if model.num_moe_experts:
        spec = qwen3.model_registry("30B-A3B")
        layers = qwen3._build_qwen3_moe_layers(
            **sizes,
            head_dim=model.kv_channels,
            moe_hidden_dim=model.moe_ffn_hidden_size,
            num_experts=model.num_moe_experts,
            top_k=model.moe_router_topk,
            moe_comm_backend="standard",
        )
        for layer in layers:
            # The job balances its experts neither by a bias nor by a loss.
            layer.moe.load_balance_coeff = None
    else:
        spec = llama3.model_registry("8B")
        layers = llama3._build_llama3_layers(**sizes, hidden_dim=model.ffn_hidden_size)
    for layer in layers:
        # The job packs no documents, so cuDNN's causal kernel can replace FlexAttention.
        layer.attention.inner_attention = ScaledDotProductAttention.Config()
    spec.model = dataclasses.replace(
        spec.model,
        dim=model.hidden_size,
        vocab_size=model.vocab_size,
        layers=layers,
        tok_embeddings=dataclasses.replace(
            spec.model.tok_embeddings, num_embeddings=model.vocab_size, embedding_dim=model.hidden_size
        ),
        norm=dataclasses.replace(spec.model.norm, normalized_shape=model.hidden_size),
        lm_head=dataclasses.replace(spec.model.lm_head, in_features=model.hidden_size, out_features=model.vocab_size),
    )
    return spec


def _deepseek_v3(job: JobConfig) -> ModelSpec:
    spec = deepseek_v3.model_registry("671B")
    layers = [layer for layer in spec.model.layers if layer.moe is not None][: job.model.num_layers]
    experts = job.model.num_moe_experts
    for layer in layers:
        layer.attention.inner_attention = ScaledDotProductAttention.Config()
        layer.moe.num_experts = experts
        layer.moe.router.num_experts = experts
        layer.moe.router.gate.out_features = experts
        layer.moe.routed_experts.inner_experts.num_experts = experts
        layer.moe.routed_experts.token_dispatcher.num_experts = experts
    spec.model.layers = layers
    return spec


def _gpt_oss(job: JobConfig) -> ModelSpec:
    # On an H100 it would demand FlashAttention-3.
    utils.get_cuda_flash_attention_impl = lambda: None
    # It would read the documents' bounds from the device.
    gpt_oss.model.create_varlen_metadata_for_document = _whole_samples
    spec = gpt_oss.model_registry("20b")
    spec.model.layers = spec.model.layers[: job.model.num_layers]
    for layer in spec.model.layers:
        layer.moe.load_balance_coeff = None
    return spec


def _whole_samples(positions: Tensor) -> VarlenMetadata:
    length = positions.shape[1]
    bounds = torch.arange(0, positions.numel() + 1, length, dtype=torch.int32, device=positions.device)
    return VarlenMetadata(bounds, bounds, length, length)


def _qwen3_5(job: JobConfig) -> ModelSpec:
    """Its MoE has the layers of Qwen3-Next."""
    # It imports one class of flash-linear-attention from where earlier releases had it.
    sys.modules["fla.modules.conv.triton.ops"] = import_module("fla.modules.causal_conv1d.ops")
    qwen3_5 = import_module("torchtitan.models.qwen3_5")
    model = job.model
    spec = qwen3_5.model_registry("35B-A3B", moe_comm_backend="standard")
    attention = spec.model.first_attention
    layers = qwen3_5._build_qwen35_moe_layers(
        n_layers=model.num_layers,
        dim=model.hidden_size,
        n_heads=model.num_attention_heads,
        n_kv_heads=model.num_query_groups,
        head_dim=model.kv_channels,
        rotary_dim=attention.rotary_dim,
        rope=dataclasses.replace(attention.rope, max_seq_len=job.training.seq_length),
        moe_hidden_dim=model.moe_ffn_hidden_size,
        num_experts=model.num_moe_experts,
        top_k=model.moe_router_topk,
        shared_expert_hidden_dim=model.moe_shared_expert_intermediate_size,
        n_key_heads=16,
        n_value_heads=32,
        key_head_dim=128,
        value_head_dim=128,
        attn_backend="flex",
    )
    for layer in layers:
        layer.moe.load_balance_coeff = None
        if layer.attention is not None:
            layer.attention.inner_attention = ScaledDotProductAttention.Config()
    spec.model = dataclasses.replace(
        spec.model,
        vocab_size=model.vocab_size,
        layers=layers,
        tok_embeddings=dataclasses.replace(spec.model.tok_embeddings, num_embeddings=model.vocab_size),
        lm_head=dataclasses.replace(spec.model.lm_head, out_features=model.vocab_size),
        vision_encoder=qwen3_5.model_registry("debugmodel").model.vision_encoder,
    )
    return spec


MODELS = {"llama": _llama, "deepseek_v3": _deepseek_v3, "gpt_oss": _gpt_oss, "qwen3_5": _qwen3_5}
