"""Small `transformers` models with random weights, and their logits here and there."""

import json

import torch
import transformers
from safetensors.torch import load_file

from megatron_lite.convert.export import export_checkpoint
from megatron_lite.convert.export_options import ExportOptions
from megatron_lite.testing import run_ranks
from megatron_lite.training import Engine
from tests import jobs

LENGTH = 96
BATCH = jobs.batch(size=2, length=LENGTH)
RUN = f"--seq-length {LENGTH} --micro-batch-size 2 --global-batch-size 2 --make-vocab-size-divisible-by 2 --lr 1e-2"

_DECODER = {
    "vocab_size": 101,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 128,
    "rms_norm_eps": 3e-2,
    "rope_theta": 300.0,
}
_GPT2 = {"vocab_size": 101, "n_embd": 16, "n_head": 4, "n_layer": 3, "n_inner": 24, "n_positions": 100}
_GPT2 |= {"layer_norm_epsilon": 3e-2, "bos_token_id": 100, "eos_token_id": 100}
_STRETCH = {"factor": 4.0, "original_max_position_embeddings": 32}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
_WINDOW = {"use_sliding_window": True, "sliding_window": 7}
_SLIDING, _FULL = "sliding_attention", "full_attention"
# `transformers` gives the padding token's row of the embedding no gradient.
_NO_SPECIAL_TOKENS = {"pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
_GEMMA = {**_NO_SPECIAL_TOKENS, "hidden_size": 20, "sliding_window": 6, "query_pre_attn_scalar": 3}
_GEMMA |= {"final_logit_softcapping": 2.5}
_HYBRID = {
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 12,
    "linear_key_head_dim": 5,
    "linear_value_head_dim": 3,
}
_HYBRID |= {"linear_conv_kernel_dim": 3, "partial_rotary_factor": 0.5}
_HYBRID_EXPERTS = {**_HYBRID, **_EXPERTS, "shared_expert_intermediate_size": 20}
_DEEPSEEK = {**_NO_SPECIAL_TOKENS, "n_routed_experts": 12, "moe_intermediate_size": 4, "n_shared_experts": 2}
# Megatron-LM would score a group by its best one here, and transformers takes two.
_DEEPSEEK |= {"num_experts_per_tok": 3, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.7}
_DEEPSEEK |= {"num_nextn_predict_layers": 0}
_LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 7, "qk_nope_head_dim": 5, "qk_rope_head_dim": 8, "v_head_dim": 6}

MODELS = {
    "gpt2": ("gpt2", {}),
    "gpt2 untied": ("gpt2", {"tie_word_embeddings": False, "activation_function": "relu"}),
    "llama": ("llama", {"tie_word_embeddings": True}),
    "llama3": (
        "llama",
        {"rope_scaling": {"rope_type": "llama3", "low_freq_factor": 1.5, "high_freq_factor": 3.0, **_STRETCH}},
    ),
    "llama linear": ("llama", {"rope_scaling": {"type": "linear", "factor": 3.0}, "attention_bias": True}),
    "llama yarn": (
        "llama",
        {"rope_scaling": {"rope_type": "yarn", "beta_fast": 4.0, "beta_slow": 0.5, **_STRETCH}, "mlp_bias": True},
    ),
    "mistral": ("mistral", {"sliding_window": 5, "hidden_act": "gelu_pytorch_tanh"}),
    "qwen2": ("qwen2", {**_WINDOW, "max_window_layers": 0, "tie_word_embeddings": True}),
    "qwen2 idle window": ("qwen2", {**_WINDOW, "max_window_layers": 3}),
    "qwen3": (
        "qwen3",
        {
            "rope_scaling": {"rope_type": "yarn", "mscale": 2.0, "mscale_all_dim": 0.5, **_STRETCH},
            "attention_bias": True,
        },
    ),
    "mixtral": ("mixtral", {"num_local_experts": 4, "num_experts_per_tok": 3, "sliding_window": 9}),
    "qwen3_moe": ("qwen3_moe", {**_EXPERTS, **_WINDOW, "norm_topk_prob": True, "mlp_only_layers": [1]}),
    "qwen3_moe sparse": ("qwen3_moe", {**_EXPERTS, "decoder_sparse_step": 2}),
    "qwen2 later windows": ("qwen2", {**_WINDOW, "max_window_layers": 1}),
    "qwen3 listed windows": ("qwen3", {**_WINDOW, "layer_types": [_SLIDING, _FULL, _SLIDING]}),
    "gemma2": ("gemma2", {**_GEMMA, "attn_logit_softcapping": 1.5}),
    "gemma3_text": (
        "gemma3_text",
        {
            **_GEMMA,
            "sliding_window_pattern": 2,
            "rope_local_base_freq": 40.0,
            "rope_scaling": {"rope_type": "linear", "factor": 3.0},
        },
    ),
    "olmo3": (
        "olmo3",
        {
            **_NO_SPECIAL_TOKENS,
            "sliding_window": 6,
            "layer_types": [_FULL, _SLIDING, _SLIDING],
            "rope_scaling": {"rope_type": "yarn", "attention_factor": 1.3, **_STRETCH},
            "attention_bias": True,
        },
    ),
    "phi3": ("phi3", {**_NO_SPECIAL_TOKENS, "partial_rotary_factor": 0.75, "sliding_window": 11}),
    "phi3 longrope": (
        "phi3",
        {
            **_NO_SPECIAL_TOKENS,
            "hidden_size": 32,
            "partial_rotary_factor": 0.75,
            "original_max_position_embeddings": 14,
            "rope_scaling": {"type": "longrope", "short_factor": [1.1, 1.5, 2], "long_factor": [1.7, 4.0, 9.5]},
        },
    ),
    "smollm3": ("smollm3", {**_NO_SPECIAL_TOKENS, **_WINDOW, "no_rope_layers": [0, 1, 1], "mlp_bias": True}),
    "gpt_oss": (
        "gpt_oss",
        {
            "num_local_experts": 4,
            "num_experts_per_tok": 3,
            "sliding_window": 6,
            "swiglu_limit": 0.9,
            "rope_scaling": {"rope_type": "yarn", "beta_fast": 4.0, "beta_slow": 0.5, "truncate": False, **_STRETCH},
        },
    ),
    "deepseek_v3": (
        "deepseek_v3",
        {
            **_DEEPSEEK,
            **_LATENT,
            "q_lora_rank": 9,
            "first_k_dense_replace": 1,
            "attention_bias": True,
            "rope_scaling": {"rope_type": "yarn", "beta_fast": 4.0, "mscale": 2.0, "mscale_all_dim": 0.5, **_STRETCH},
        },
    ),
    "glm4_moe": (
        "glm4_moe",
        {**_DEEPSEEK, "first_k_dense_replace": 2, "attention_bias": True, "use_qk_norm": True, "n_group": 2},
    ),
    "glm4_moe_lite": (
        "glm4_moe_lite",
        {
            **_DEEPSEEK,
            **_LATENT,
            "num_attention_heads": 6,
            "num_key_value_heads": 6,
            "q_lora_rank": None,
            "v_head_dim": 15,
            "rope_interleave": False,
            "mlp_layer_types": ["sparse", "dense", "sparse"],
            "rope_scaling": {"rope_type": "yarn", "mscale_all_dim": 0.5, **_STRETCH},
        },
    ),
    "granite": (
        "granite",
        {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.7, "logits_scaling": 0.9},
    ),
    "qwen3_next": (
        "qwen3_next",
        {
            **_HYBRID_EXPERTS,
            "full_attention_interval": 2,
            "norm_topk_prob": False,
            "mlp_only_layers": [1],
            "attention_bias": True,
            "rope_scaling": {"rope_type": "yarn", **_STRETCH},
        },
    ),
    "qwen3_5_text": (
        "qwen3_5_text",
        {
            **_HYBRID,
            "layer_types": [_FULL, "linear_attention", "linear_attention"],
            "tie_word_embeddings": True,
            "rope_scaling": {"rope_type": "default", "mrope_section": [1, 1, 0], "mrope_interleaved": True},
        },
    ),
    "qwen3_5_moe_text": ("qwen3_5_moe_text", {**_HYBRID_EXPERTS, "full_attention_interval": 3}),
    "qwen2_moe": (
        "qwen2_moe",
        {**_EXPERTS, **_WINDOW, "max_window_layers": 2, "shared_expert_intermediate_size": 20, "mlp_only_layers": [1]},
    ),
}


def config_of(name, **changes):
    family, settings = MODELS[name]
    settings = json.loads(json.dumps({**(_GPT2 if family == "gpt2" else _DECODER), **settings, **changes}))
    return transformers.AutoConfig.for_model(family, **settings)


def random_model(name, **changes):
    """Norms and biases are random too, since ones and zeros hide a wrong mapping."""
    model = transformers.AutoModelForCausalLM.from_config(config_of(name, **changes))
    randomize(model)
    return model.eval()


def randomize(model):
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(0, 0.3 if parameter.ndim > 1 else 0.7, generator=generator)
        for name, buffer in model.named_buffers():
            if name.endswith(("e_score_correction_bias", "expert_bias")):
                buffer.normal_(0, 0.2, generator=generator)


def their_logits(model):
    with torch.no_grad():
        return model(torch.as_tensor(BATCH["tokens"])).logits


def load(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def on_checkpoint(path, function=None, *, resume=False, **sizes):
    """The logits of a checkpoint under a layout, taken after `function(engine)`."""
    job, seen = jobs.job(RUN, jobs.NO_DROPOUT, jobs.layout(**sizes), dtype="float32"), []

    def loss(logits, batch):
        seen.append(logits.detach())
        return torch.nn.functional.cross_entropy(logits.transpose(1, 2), batch["labels"], reduction="none")

    def rank(_):
        engine = Engine.from_checkpoint(path, job, resume=resume, loss=loss)
        if function:
            function(engine)
        engine.eval_step(BATCH)

    run_ranks(rank, job.model.layout().world_size)
    return seen[-1]


def assert_same_logits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


def export(source, dest, **options):
    return export_checkpoint(source, dest, "hf", ExportOptions(**options))


def edit_config(folder, drop=(), **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: value for key, value in config.items() if key not in drop}))


def saved_from_scratch(folder, *flags, tokenizer=None):
    engine = Engine(jobs.job(*flags, RUN, dtype="float32"), tokenizer=tokenizer)
    randomize(engine.model)
    engine.save(folder, optimizer=False)
    return folder


def tensors_in(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def assert_same_bits(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert actual[name].dtype == tensor.dtype, name
        assert torch.equal(actual[name].view(torch.uint8), tensor.view(torch.uint8)), name
