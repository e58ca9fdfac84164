"""The rows that Llama and its relatives share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

from megatron_lite.config import TransformerConfig
from megatron_lite.convert.huggingface.config_file import ConfigFile
from megatron_lite.convert.huggingface.family import Activation, Same, Setting, Values, Weight, with_bias
from megatron_lite.convert.huggingface.rope import Rope

SLIDING = "sliding_attention"
FULL = "full_attention"
FIXED = {"normalization": "RMSNorm", "gated_linear_unit": True, "position_embedding_type": "rope"}


def settings(
    *,
    vocabulary: int,
    ffn: int,
    positions: int,
    hidden: int = 4096,
    layers: int = 32,
    kv_heads: int | None = None,
    head_size: int | None = None,
    epsilon: float = 1e-6,
    rope_base: float = 10000.0,
    ffn_field: str = "ffn_hidden_size",
    heads: int = 32,
    tied: bool = False,
    activation: Setting | None = None,
    rope: Setting | None = None,
) -> tuple[Setting, ...]:
    """The arguments are the defaults of the family's class in `transformers`, which apply to absent keys."""
    return (
        Same("vocab_size", "vocab_size", int, vocabulary),
        Same("hidden_size", "hidden_size", int, hidden),
        Same("intermediate_size", ffn_field, int, ffn),
        Same("num_hidden_layers", "num_layers", int, layers),
        Same("num_attention_heads", "num_attention_heads", int, heads),
        Same("num_key_value_heads", "num_query_groups", int, kv_heads, nullable=True),
        Same("head_dim", "kv_channels", int, head_size, nullable=True),
        Same("max_position_embeddings", "max_position_embeddings", int, positions),
        Same("rms_norm_eps", "layernorm_epsilon", float, epsilon),
        Same("tie_word_embeddings", "share_embeddings_and_output_weights", bool, tied),
        activation or Activation("hidden_act", "silu"),
        rope or Rope(rope_base),
    )


@dataclass(frozen=True)
class Window:
    """`sliding_window` counts the token itself, and `window_size` only the earlier ones.

    Attributes:
        switched: It applies only with `use_sliding_window`.
        first_layer: The default of `max_window_layers`, in a family that can leave layers without the window.
    """

    default: int | None
    switched: bool = False
    first_layer: int | None = None

    def read(self, file: ConfigFile, ours: Values) -> Values:
        size = file.get("sliding_window", int, self.default, nullable=True)
        if size is None or (self.switched and not file.get("use_sliding_window", bool, False)):
            return {}
        layers = ours["num_layers"]
        if file.get("layer_types", list):
            pattern = file.marked_layers("layer_types", layers, marked=SLIDING, other=FULL)
        else:
            first = 0 if self.first_layer is None else file.get("max_window_layers", int, self.first_layer)
            pattern = [layer >= first for layer in range(layers)]
        if self.first_layer is None and len(set(pattern)) > 1:
            file.refuse("layer_types", "In this family either every layer has the sliding window, or none has.")
        return _window_settings(file, size, pattern)

    def write(self, config: TransformerConfig) -> Values:
        size = config.window_size[0] + 1 if config.window_size else None
        theirs: Values = {"sliding_window": size}
        if self.switched:
            theirs["use_sliding_window"] = size is not None
        if self.first_layer is not None:
            kinds = _layer_types(config)
            theirs["max_window_layers"] = kinds.index(SLIDING) if SLIDING in kinds else config.num_layers
            if len(set(kinds)) > 1:
                theirs["layer_types"] = kinds
        return theirs


@dataclass(frozen=True)
class LayerWindows:
    """A window in the layers that `layer_types` calls sliding.

    Attributes:
        implied: Whether a layer has the window, in a file without `layer_types`. `also_reads` has the keys for that.
        switched: It applies only with `use_sliding_window`.
    """

    default: int | None
    implied: Callable[[ConfigFile, int], bool]
    _: KW_ONLY
    switched: bool = False
    also_reads: tuple[str, ...] = ()

    def read(self, file: ConfigFile, ours: Values) -> Values:
        size = file.get("sliding_window", int, self.default, nullable=True)
        if self.switched and not file.get("use_sliding_window", bool, False):
            size = None
        if file.get("layer_types", list):
            pattern = file.marked_layers("layer_types", ours["num_layers"], marked=SLIDING, other=FULL)
            if any(pattern) and size is None:
                file.refuse("layer_types", "It has sliding layers, so give sliding_window and switch it on.")
        else:
            pattern = [size is not None and self.implied(file, layer) for layer in range(ours["num_layers"])]
        return _window_settings(file, size, pattern)

    def write(self, config: TransformerConfig) -> Values:
        size = config.window_size[0] + 1 if config.window_size else None
        # These classes build the window's mask even if no layer uses it.
        theirs: Values = {"sliding_window": size or self.default, "layer_types": _layer_types(config)}
        if self.switched:
            theirs["use_sliding_window"] = size is not None
        return theirs


def _layer_types(config: TransformerConfig) -> list[str]:
    return [FULL if config.window_of(layer) is None else SLIDING for layer in range(config.num_layers)]


def _window_settings(file: ConfigFile, size: int | None, pattern: list[bool]) -> Values:
    if size is None or not any(pattern):  # Nor then has any layer the RoPE that a file gives to those with one.
        return {"window_rotary_base": None, "window_rope_scaling": True}
    if size == 0:
        file.refuse("sliding_window", "For no window, set it to null.")
    if all(pattern):
        return {"window_size": (size - 1, 0)}
    skip = period_of([not has_window for has_window in pattern])
    return {"window_size": (size - 1, 0), "window_attn_skip_freq": skip or tuple(map(int, pattern))}


def period_of(marked: list[bool]) -> int | None:
    """N, if just every N-th layer is marked. Unlike a list, a period still holds when layers are added."""
    period = marked.index(True) + 1
    if marked == [(layer + 1) % period == 0 for layer in range(len(marked))]:
        return period
    return None


@dataclass(frozen=True)
class Routing:
    """`switch` is the key that makes the chosen experts' weights sum to 1, and `switched_on` its default.

    Without a switch, they always do.
    """

    default_topk: int
    switch: str | None = None
    _: KW_ONLY
    switched_on: bool = False

    def read(self, file: ConfigFile, ours: Values) -> Values:
        topk = file.get("num_experts_per_tok", int, self.default_topk)
        normalized = self.switch is None or file.get(self.switch, bool, self.switched_on)
        if topk == 1 and normalized:
            file.refuse("num_experts_per_tok", "A lone expert's weight would always be 1, so no router could learn.")
        return {"moe_router_topk": topk, "moe_router_pre_softmax": not normalized}

    def write(self, config: TransformerConfig) -> Values:
        normalized = config.moe_router_topk > 1 and not config.moe_router_pre_softmax
        switch = {self.switch: normalized} if self.switch else {}
        return {"num_experts_per_tok": config.moe_router_topk, **switch}


class HeadsDivideWidth:
    """`transformers` demands this of some families, even with a `head_dim`."""

    def read(self, file: ConfigFile, ours: Values) -> Values:
        if ours["hidden_size"] % ours["num_attention_heads"]:
            file.refuse("num_attention_heads", "In this family it must divide hidden_size.")
        return {}

    def write(self, config: TransformerConfig) -> Values:
        return {}


class ExpertLayers:
    """Their period counts layers from 1, and ours from 0, so both sides list the layers instead."""

    def read(self, file: ConfigFile, ours: Values) -> Values:
        step = file.count("decoder_sparse_step", 1)
        dense = file.get("mlp_only_layers", list, [])
        pattern = tuple(int(layer not in dense and (layer + 1) % step == 0) for layer in range(ours["num_layers"]))
        return {"moe_layer_freq": 1 if all(pattern) else pattern}

    def write(self, config: TransformerConfig) -> Values:
        dense = [layer for layer in range(config.num_layers) if not config.is_moe_layer(layer)]
        return {"decoder_sparse_step": 1, "mlp_only_layers": dense}


OURS = "decoder.layers.{}"
THEIRS = "model.layers.{}"
WEIGHTS = (
    Weight("embedding.word_embeddings.weight", "model.embed_tokens.weight"),
    Weight(f"{OURS}.input_layernorm.weight", f"{THEIRS}.input_layernorm.weight"),
    *with_bias(f"{OURS}.self_attention.linear_qkv.query", f"{THEIRS}.self_attn.q_proj"),
    *with_bias(f"{OURS}.self_attention.linear_qkv.key", f"{THEIRS}.self_attn.k_proj"),
    *with_bias(f"{OURS}.self_attention.linear_qkv.value", f"{THEIRS}.self_attn.v_proj"),
    Weight(f"{OURS}.self_attention.q_layernorm.weight", f"{THEIRS}.self_attn.q_norm.weight"),
    Weight(f"{OURS}.self_attention.k_layernorm.weight", f"{THEIRS}.self_attn.k_norm.weight"),
    *with_bias(f"{OURS}.self_attention.linear_proj", f"{THEIRS}.self_attn.o_proj"),
    Weight(f"{OURS}.pre_mlp_layernorm.weight", f"{THEIRS}.post_attention_layernorm.weight"),
    *with_bias(f"{OURS}.mlp.linear_fc1.gate", f"{THEIRS}.mlp.gate_proj"),
    *with_bias(f"{OURS}.mlp.linear_fc1.up", f"{THEIRS}.mlp.up_proj"),
    *with_bias(f"{OURS}.mlp.linear_fc2", f"{THEIRS}.mlp.down_proj"),
    Weight("decoder.final_layernorm.weight", "model.norm.weight"),
    Weight("output_layer.weight", "lm_head.weight"),
)


SHARED_EXPERT_WEIGHTS = (
    Weight(f"{OURS}.mlp.shared_experts.linear_fc1.gate.weight", f"{THEIRS}.mlp.shared_expert.gate_proj.weight"),
    Weight(f"{OURS}.mlp.shared_experts.linear_fc1.up.weight", f"{THEIRS}.mlp.shared_expert.up_proj.weight"),
    Weight(f"{OURS}.mlp.shared_experts.linear_fc2.weight", f"{THEIRS}.mlp.shared_expert.down_proj.weight"),
    Weight(f"{OURS}.mlp.shared_expert_gate.weight", f"{THEIRS}.mlp.shared_expert_gate.weight"),
)


def weights_with(*rows: Weight) -> tuple[Weight, ...]:
    """Llama's rows, with these in place of any for the same tensors."""
    replaced = {row.ours for row in rows}
    return (*(row for row in WEIGHTS if row.ours not in replaced), *rows)


def expert_weights(block: str, gate: str, up: str, down: str) -> tuple[Weight, ...]:
    """One tensor for each expert, as published; or the stacked ones that transformers 5 holds in memory."""
    ours = f"{OURS}.mlp.experts.{{}}"
    theirs = f"{THEIRS}.{block}.experts.{{}}"
    stacked = f"{THEIRS}.mlp.experts"
    return (
        Weight(f"{OURS}.mlp.router.weight", f"{THEIRS}.{block}.gate.weight"),
        Weight(f"{ours}.linear_fc1.gate.weight", f"{theirs}.{gate}.weight"),
        Weight(f"{ours}.linear_fc1.up.weight", f"{theirs}.{up}.weight"),
        Weight(f"{ours}.linear_fc2.weight", f"{theirs}.{down}.weight"),
        Weight(f"{OURS}.mlp.router.weight", f"{THEIRS}.mlp.gate.weight"),
        Weight(f"{ours}.linear_fc1.gate.weight", f"{stacked}.gate_up_proj", part=(0, 2), stacked=True),
        Weight(f"{ours}.linear_fc1.up.weight", f"{stacked}.gate_up_proj", part=(1, 2), stacked=True),
        Weight(f"{ours}.linear_fc2.weight", f"{stacked}.down_proj", stacked=True),
    )
