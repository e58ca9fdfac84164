"""Small models with random weights, described by Megatron-LM's `args` and, separately, by our flags."""

import torch

from megatron_lite import GPTModel
from megatron_lite.checkpoint import CheckpointWriter, Shard
from megatron_lite.config import parse_job
from megatron_lite.convert.stored_model import StoredModel
from megatron_lite.layout import Box, place
from megatron_lite.models import logical_tensors
from megatron_lite.models.stored import Metadata
from megatron_lite.tensor_parallel import sharded_tensors

VOCABULARY, PADDED = 101, 128
TOKENS = torch.randint(VOCABULARY, (2, 12), generator=torch.Generator().manual_seed(0))

_GPT = {
    "num_layers": 4,
    "hidden_size": 16,
    "num_attention_heads": 4,
    "ffn_hidden_size": 24,
    "max_position_embeddings": 12,
    "vocab_size": VOCABULARY,
    "norm_epsilon": 1e-3,
}
_LLAMA = _GPT | {
    "kv_channels": 8,
    "group_query_attention": True,
    "num_query_groups": 2,
    "swiglu": True,
    "normalization": "RMSNorm",
    "position_embedding_type": "rope",
    "rotary_base": 500,
    "add_bias_linear": False,
    "add_qkv_bias": True,
    "untie_embeddings_and_output_weights": True,
}
_MOE = _LLAMA | {"num_experts": 4, "moe_ffn_hidden_size": 8, "qk_layernorm": True}
ARGS = {
    "gpt": _GPT | {"bias_gelu_fusion": True},
    "llama": _LLAMA | {"use_rope_scaling": True, "rope_scaling_factor": 4.0, "rotary_base": 500000},
    "one_kv_head": _LLAMA
    | {
        "num_query_groups": 1,
        "add_bias_linear": True,
        "rotary_percent": 0.5,
        "rotary_interleaved": True,
        "rotary_seq_len_interpolation_factor": 2,
    },
    "moe": _MOE,
    "uneven": _MOE
    | {
        "window_size": (3, 0),
        "window_attn_skip_freq": 3,
        "no_rope_freq": [0, 1, 0, 0],
        "softmax_scale": 0.7,
        "moe_shared_expert_intermediate_size": 12,
        "moe_shared_expert_gate": True,
    },
    "biased_moe": _MOE | {"add_bias_linear": True, "moe_router_pre_softmax": True},
    "mixed": _MOE
    | {
        "moe_layer_freq": [0, 1, 1, 0],
        "moe_shared_expert_intermediate_size": 12,
        "moe_router_score_function": "sigmoid",
        "moe_router_enable_expert_bias": True,
        "moe_router_topk_scaling_factor": 1.5,
    },
}
_OUR_FLAGS = {
    "bias_gelu_fusion": "--openai-gelu",
    "rotary_seq_len_interpolation_factor": "--rope-scaling-type linear --rope-scaling-factor 2",
    "window_size": "--window-size 3,0",
    "no_rope_freq": "--no-rope-freq [0,1,0,0]",
    "moe_layer_freq": "--moe-layer-freq [0,1,1,0]",
}


def config_of(model, extra=""):
    def flag(name, value):
        name = name.replace("_", "-")
        return f"--{name}" if value is True else f"--no-{name}" if value is False else f"--{name} {value}"

    flags = [_OUR_FLAGS.get(name) or flag(name, value) for name, value in ARGS[model].items()]
    return parse_job(" ".join([*flags, extra]).split()).job.model


def random_weights(config, dtype=torch.float32):
    generator = torch.Generator().manual_seed(1)
    parts = logical_tensors(config)
    return {part.name: (0.3 * torch.randn(part.shape, generator=generator)).to(dtype) for part in parts}


def save(folder, config, weights, extras=None):
    with CheckpointWriter(folder, 0) as writer:
        writer.write_file(0, [Shard(name, tuple(w.shape), Box.whole(w.shape), w) for name, w in weights.items()])
        writer.commit(Metadata(config.architecture()).to_json(), extras=extras)
    return folder


def stored_weights(folder):
    model = StoredModel(folder)
    return {name: model.read(name) for name in model.shapes}


def assert_same_weights(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        torch.testing.assert_close(found[name], tensor, rtol=0, atol=0, msg=name)


@torch.no_grad()
def logits_of(config, weights):
    model = GPTModel(config, parallel_output=False).eval()
    for spec, tensor in sharded_tensors(model):
        for piece in place(spec, model.scope.context.layout, 0):
            target = tensor[piece.local.slices]
            target.copy_(weights[piece.part.name][piece.box.slices].view_as(target))
    return model(TOKENS)[..., :VOCABULARY]
