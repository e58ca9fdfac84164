"""Smaller models that have everything of a large one that a layout could get wrong."""

from __future__ import annotations

import math

from megatron_lite.architecture import mup
from megatron_lite.architecture.config import TransformerConfig
from megatron_lite.architecture.registry import FEED_FORWARD, MIXER, all_kinds
from megatron_lite.layout import Layout


def keep_each_sort_of_layer(model: TransformerConfig, least: int) -> None:
    """Drop layers, in place, but keep `least` of them, and one of each mix of kinds, window, RoPE and CP's traffic."""

    def sort_of(layer: int) -> tuple[str, str, bool, bool, str]:
        kinds = model.kind_of(MIXER, layer).name, model.kind_of(FEED_FORWARD, layer).name
        return *kinds, model.window_of(layer) is not None, model.has_rope(layer), model.cp_comm_type_of(layer)

    sorts = [sort_of(layer) for layer in range(model.num_layers)]
    kept = {sorts.index(sort) for sort in sorts}
    if model.mtp_num_layers:  # Its layers are like the last, which therefore stands for its sort.
        kept.remove(sorts.index(sorts[-1]))
        kept.add(model.num_layers - 1)
    for layer in range(model.num_layers):
        if len(kept) < least:
            kept.add(layer)
    mixers, feed_forwards, windows, ropes, comm_types = zip(*(sorts[layer] for layer in sorted(kept)), strict=True)
    model.num_layers = len(kept)
    model.mixer = mixers
    for kind in all_kinds():
        for name in kind.spec.pattern_settings:
            model.set_setting(name, None)
    if model.cp_comm_type:
        model.cp_comm_type = comm_types
    if model.feed_forward:
        model.feed_forward = feed_forwards
    else:
        model.moe_layer_freq = tuple(int(name == "moe") for name in feed_forwards)
    if model.window_size:
        model.window_attn_skip_freq = tuple(int(has_window) for has_window in windows)
    if model.position_embedding_type == "rope":
        model.no_rope_freq = tuple(int(not has_rope) for has_rope in ropes)


def narrow(model: TransformerConfig, layout: Layout, seq_length: int) -> None:
    """Cut the widths, in place. Heads, experts and switches stay, since the layout depends on them."""
    # A plug-in's layer may split the stream's width over the ranks, or into heads.
    model.hidden_size = math.lcm(64, math.gcd(model.hidden_size, layout.tp * model.num_attention_heads))
    mup.rebase(model, ratio=2)
    model.ffn_hidden_size = 16 * layout.tp
    model.vocab_size = min(model.vocab_size, 1009)
    model.max_position_embeddings = seq_length
    model.kv_channels = 8
    if model.window_size:
        model.window_size = (min(model.window_size[0], seq_length // 3), 0)
    for kind in model.kinds():
        for name, value in kind.spec.small_settings(model, layout).items():
            model.set_setting(name, value)
