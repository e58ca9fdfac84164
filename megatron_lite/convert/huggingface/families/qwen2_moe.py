"""Qwen1.5-MoE and Qwen2-MoE: a Qwen2 with experts, and a shared one that has a gate."""

from megatron_lite.convert.huggingface import decoder
from megatron_lite.convert.huggingface.config_file import ConfigFile
from megatron_lite.convert.huggingface.family import Family, Same


def _has_window(file: ConfigFile, layer: int) -> bool:
    """Unlike in Qwen2, the window is in the earlier layers, and only in every other one."""
    return bool(layer % 2 == 0 and layer < file.get("max_window_layers", int, 28))


FAMILY = Family(
    "qwen2_moe",
    "Qwen2MoeForCausalLM",
    fixed={**decoder.FIXED, "moe_shared_expert_gate": True},
    settings=(
        *decoder.settings(vocabulary=151936, ffn=5632, positions=32768, hidden=2048, layers=24, heads=16, kv_heads=16),
        decoder.LayerWindows(4096, _has_window, switched=True, also_reads=("max_window_layers",)),
        Same("num_experts", "num_moe_experts", int, 60),
        Same("moe_intermediate_size", "moe_ffn_hidden_size", int, 1408),
        Same("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size", int, 5632),
        decoder.Routing(4, switch="norm_topk_prob"),
        decoder.ExpertLayers(),
    ),
    weights=(
        *decoder.WEIGHTS,
        *decoder.expert_weights("mlp", gate="gate_proj", up="up_proj", down="down_proj"),
        *decoder.SHARED_EXPERT_WEIGHTS,
    ),
    biases={"qkv": "qkv_bias"},
    biased_by_default=True,
    classifier="Qwen2MoeForSequenceClassification",
)
