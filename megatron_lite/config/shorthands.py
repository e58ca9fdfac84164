"""Turns the flags whose meaning depends on other flags into the settings that they stand for."""

from __future__ import annotations

from typing import Any

from megatron_lite.architecture.kinds.latent_attention import yarn_gain
from megatron_lite.architecture.option import flag_of
from megatron_lite.architecture.requirements import require
from megatron_lite.config.pipeline_layout import PipelineLayout


def settle_shorthands(values: dict[str, Any], notices: list[str]) -> None:
    """Change `values`, the given settings by field name, and add to `notices`."""
    if values.get("group_query_attention"):
        values["num_query_groups"] = values.get("num_query_groups") or 1
    elif values.pop("num_query_groups", None) and "group_query_attention" not in values:
        notices.append("As in Megatron-LM, --num-query-groups has no effect without --group-query-attention.")
    if values.get("multi_latent_attention") and values.get("kv_channels") and not values.get("mixer"):
        notices.append("As in Megatron-LM, --kv-channels has no effect with --multi-latent-attention.")
    settle_rope(values, notices)
    if values.get("position_embedding") is False and values.get("position_embedding_type") != "rope":
        values["position_embedding_type"] = "none"
    if values.get("moe_layer_recompute") and values.get("recompute_granularity") != "full":
        values["recompute_granularity"] = "selective"
        values["recompute_modules"] = tuple(dict.fromkeys([*(values.get("recompute_modules") or ["core_attn"]), "moe"]))
    if values.get("recompute_granularity") is None and (
        values.get("recompute_method") or values.get("recompute_num_layers")
    ):
        notices.append("Nothing is recomputed without --recompute-granularity.")
    if layout := values.get("pipeline_model_parallel_layout"):
        _settle_pipeline_layout(layout, values, notices)
    if values.get("null_tokenizer_eod_id") is not None:
        _settle_null_tokenizer(values)


def settle_rope(values: dict[str, Any], notices: list[str]) -> None:
    """Megatron-LM's two ways to stretch RoPE. Its MLA reads neither."""
    is_latent = values.get("multi_latent_attention")
    is_yarn = values.get("position_embedding_type") == "yarn"
    length = values.pop("yarn_original_max_position_embeddings", None)
    interpolation = values.pop("rotary_seq_len_interpolation_factor", None)
    if is_yarn:
        values["position_embedding_type"] = "rope"
    if is_yarn and not is_latent:
        # These three are MLA's own settings here, so they stay only where some layer has it.
        take = values.get if "latent_attention" in values.get("mixer", ()) else values.pop
        factor = take("rotary_scaling_factor", 1.0)
        gain = yarn_gain(factor, take("mscale", 1.0)) / yarn_gain(factor, max(take("mscale_all_dim", 0.0), 0.0))
        _stretch(values, "--position-embedding-type yarn", "yarn", factor)
        values["rope_original_max_position_embeddings"] = 4096 if length is None else length
        if gain != yarn_gain(factor):
            values["yarn_attention_factor"] = gain
    elif length is not None:
        notices.append(
            "As in Megatron-LM, --yarn-original-max-position-embeddings has no effect with MLA, or without "
            "--position-embedding-type yarn."
        )
    if interpolation in (None, 1):
        return
    if is_latent or is_yarn:
        notices.append("As in Megatron-LM, --rotary-seq-len-interpolation-factor has no effect with MLA or YaRN.")
    else:
        _stretch(values, "--rotary-seq-len-interpolation-factor", "linear", interpolation)


def _stretch(values: dict[str, Any], flag: str, kind: str, factor: float) -> None:
    require(factor >= 1, f"{flag} would stretch RoPE by {factor:g}. Give a factor of at least 1.")
    other = values.get("rope_scaling_type", "none")
    require(
        other == "none",
        f"{flag} stretches RoPE, and so does --rope-scaling-type {other}, which --use-rope-scaling or a preset may "
        "give. Keep one: --rope-scaling-type none turns the latter off.",
    )
    values["rope_scaling_type"] = kind
    values["rope_scaling_factor"] = float(factor)


def _settle_pipeline_layout(layout: PipelineLayout, values: dict[str, Any], notices: list[str]) -> None:
    flag = "--pipeline-model-parallel-layout"
    for rival in ("pipeline_split", "decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers"):
        require(values.get(rival) in (None, ()), f"{flag} gives every stage. Drop {flag_of(rival)}.")
    pp = values.get("pipeline_model_parallel_size")
    require(
        not pp or len(layout.layers) % pp == 0,
        f"{flag} has {len(layout.layers)} stages, but needs a multiple of --pipeline-model-parallel-size {pp}.",
    )
    # Without --num-layers the model comes from a checkpoint, and the split is checked against that.
    if layers := values.get("num_layers"):
        require(
            sum(layout.layers) == layers,
            f"{flag} has {sum(layout.layers)} layers (t), but --num-layers is {layers}. Make them equal.",
        )
        depths = values.get("mtp_num_layers") or 0
        require(
            layout.mtp_layers == depths,
            f"{flag} has {layout.mtp_layers} MTP layer(s) (m), but --mtp-num-layers is {depths}. Make them equal.",
        )
    if layout.mtp_is_apart:
        notices.append(f"Multi-token prediction runs on the last stage, with the head, wherever {flag} puts it.")
    values["pipeline_split"] = layout.layers


def _settle_null_tokenizer(values: dict[str, Any]) -> None:
    """Our NullTokenizer adds its eod to --vocab-size. Megatron-LM's has counted it in since it got this flag."""
    eod = values["null_tokenizer_eod_id"]
    require(
        values.get("tokenizer_type") == "NullTokenizer",
        "--null-tokenizer-eod-id needs --tokenizer-type NullTokenizer. Add that, or drop it.",
    )
    require(
        eod == (values.get("vocab_size") or 0) - 1,
        f"--null-tokenizer-eod-id is {eod}, but only the last id can end a document here. Give --vocab-size {eod + 1}.",
    )
    values["vocab_size"] = eod
