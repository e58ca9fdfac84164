"""The keys of config.json that a family's rows do not read: which may be passed over, and which may not."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from megatron_lite.config import TransformerConfig
from megatron_lite.convert.allow_list import Names, is_off
from megatron_lite.convert.huggingface.families import all_families
from megatron_lite.convert.huggingface.family import Family

_HARMLESS = (
    # Where the files came from, and notes of the tools that wrote them.
    Names("""
    _* *_version version name *model_name *_path author license description comment comments note notes created_by
    base_model datasets language tags revision dtype torch_dtype transformers_weights transformers.js_config
    tokenizer_class processor_class custom_pipelines unsloth_* is_llama_config finetuning_task task_specific_params
    organization library_name pipeline_tag total_params mergekit_config cache_dir trust_remote_code low_cpu_mem_usage
    """),
    # How it is trained.
    Names("""
    *dropout *dropout_prob *dropout_rate *_pdrop *_loss_coef initializer_range init_std gradient_checkpointing
    router_jitter_noise loss_type neftune_noise_alpha pretraining_tp ignore_index
    """),
    # How it is run, and what a call returns.
    Names("""
    use_cache attn_implementation experts_implementation use_flash_attn use_flash_attention use_flash_attention_2
    flash_attention use_memory_efficient_attention reorder_and_upcast_attn chunk_size_feed_forward torchscript
    use_bfloat16 bf16 fp16 tf_legacy_loss return_dict output_attentions output_hidden_states output_past
    output_router_logits is_decoder tie_encoder_decoder cross_attention_hidden_size device_map
    base_model_tp_plan base_model_pp_plan keys_to_ignore_at_inference flash_attn use_xformers use_liger_kernel
    use_return_dict output_logits
    """),
    # Heads for other tasks, whose tensors are refused.
    Names("id2label label2id num_labels problem_type summary_*"),
    # Tokens and lengths. `Rope` reads the original length where it counts.
    Names("""
    *_token_id *_token_ids bos_token eos_token pad_token unk_token n_ctx n_special predict_special_tokens
    max_sequence_length max_seq_len seq_length model_max_length original_max_position_embeddings max_context_length
    sep_token padding_side tokenizer_padding_side tokenizer_model_max_length pad_vocab_size_multiple
    make_vocab_size_divisible_by
    """),
    # Generation, which older files keep here.
    Names("""
    prefix max_length min_length max_new_tokens do_sample early_stopping num_beams num_beam_groups diversity_penalty
    temperature top_k top_p typical_p repetition_penalty length_penalty no_repeat_ngram_size
    encoder_no_repeat_ngram_size bad_words_ids num_return_sequences output_scores return_dict_in_generate
    remove_invalid_values exponential_decay_length_penalty suppress_tokens begin_suppress_tokens cache_implementation
    """),
)

# Settings of related models, at the value that makes those the plain model.
_NEUTRAL = {
    **dict.fromkeys(("is_encoder_decoder", "rope_interleaved", "use_mrope"), False),
    "shared_expert_intermediate_size": 0,
    **dict.fromkeys(("partial_rotary_factor", "rope_ratio", "logit_scale", "logits_scaling", "scale_emb"), 1),
    **dict.fromkeys(("embedding_multiplier", "residual_multiplier"), 1),
    "rope_is_neox_style": True,
}
# Qwen's models for a million tokens have this for their own engine, and run as plain ones in `transformers`.
_FOR_OTHER_ENGINES = {"dual_chunk_attention_config"}
# `Window` reads these where they count.
_LAYER_TYPES = ("full_attention", "sliding_attention")


@dataclass
class Keys:
    """Those that need a word.

    Attributes:
        of_other_families: A common family's, which this family's class in `transformers` ignores, as it does a
            Llama's window.
        guessed: Unknown, and false, zero or empty.
        unknown: The rest, which might shape the model.
    """

    of_other_families: list[str] = field(default_factory=list)
    guessed: list[str] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)


def sort_keys(values: Mapping[str, Any], family: Family, config: TransformerConfig) -> Keys:
    """`config` is what `family` read from `values`."""
    own = family.keys(config)
    of_any_family = {key for other in all_families().values() if other.common for key in other.keys(config)}
    of_any_family |= {*_FOR_OTHER_ENGINES, *family.ignored}
    # Some files repeat, under another name, what their family has anyway.
    neutral = _NEUTRAL | dict.fromkeys(("use_qk_norm", "qk_norm"), config.qk_layernorm)
    neutral |= dict.fromkeys(("bias", "qkv_bias"), config.add_qkv_bias or config.add_bias_linear)
    keys = Keys()
    for key, value in sorted(values.items()):
        if value is None or key in own or _is_harmless(key, value, neutral):
            continue
        if key in of_any_family:
            if not is_off(value):
                keys.of_other_families.append(key)
        elif is_off(value) and key not in neutral:
            keys.guessed.append(key)
        else:
            keys.unknown.append(key)
    return keys


def _is_harmless(key: str, value: Any, neutral: Mapping[str, Any]) -> bool:
    if key == "layer_types":
        return isinstance(value, list) and all(kind in _LAYER_TYPES for kind in value)
    if key in neutral:
        return bool(value == neutral[key])
    return any(key in names for names in _HARMLESS)
