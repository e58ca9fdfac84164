"""The rows that DeepSeek-V3 and its relatives share: its experts, and its latent attention."""

from __future__ import annotations

from dataclasses import dataclass

from megatron_lite.architecture.kinds.latent_attention import yarn_gain
from megatron_lite.config import TransformerConfig
from megatron_lite.convert.huggingface import decoder
from megatron_lite.convert.huggingface.config_file import ConfigFile
from megatron_lite.convert.huggingface.decoder import OURS, THEIRS
from megatron_lite.convert.huggingface.family import Only, Same, Setting, Values, Weight, with_bias
from megatron_lite.convert.huggingface.rope import Rope, rope_key

EXPERTS_FIXED = {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}
# `transformers` gives the latents' norms this epsilon, whatever rms_norm_eps says.
LATENT_FIXED = {"multi_latent_attention": True, "qk_layernorm": True, "attention_latent_norm_epsilon": 1e-6}
# `transformers` scores a group by its best two experts. Megatron-LM's number follows from the other settings.
_GROUP_SCORED_BY = 2


@dataclass(frozen=True, kw_only=True)
class _Routing:
    topk: int
    groups: int
    kept_groups: int

    def read(self, file: ConfigFile, ours: Values) -> Values:
        topk = file.get("num_experts_per_tok", int, self.topk)
        # Null is false to `transformers`.
        if bool(file.get("norm_topk_prob", bool, True, nullable=True)) != (topk > 1):
            file.refuse("norm_topk_prob", "Here several experts' sigmoids are always normalised, and a lone one never.")
        values: Values = {"moe_router_topk": topk}
        groups = file.get("n_group", int, self.groups)
        kept = file.get("topk_group", int, self.kept_groups)
        if not 1 <= kept <= groups:
            file.refuse("topk_group", f"It must be from 1 to n_group, which is {groups}.")
        if kept < groups:
            values["moe_router_num_groups"] = groups
            values["moe_router_group_topk"] = kept
            values["moe_router_group_score_topk"] = _GROUP_SCORED_BY
        return values

    def write(self, config: TransformerConfig) -> Values:
        is_limited = config.moe_router_group_topk != config.moe_router_num_groups
        return {
            "num_experts_per_tok": config.moe_router_topk,
            "norm_topk_prob": config.moe_router_topk > 1,
            "n_group": config.moe_router_num_groups if is_limited else 1,
            "topk_group": config.moe_router_group_topk if is_limited else 1,
            # `transformers` ignores these two, but vLLM and SGLang choose their router by them.
            "scoring_func": "sigmoid",
            "topk_method": "noaux_tc",
        }


@dataclass(frozen=True)
class _WeightsScale:
    default: float

    def read(self, file: ConfigFile, ours: Values) -> Values:
        scale = file.get("routed_scaling_factor", float, self.default)
        if scale == 0:
            file.refuse("routed_scaling_factor", "No routed expert would count.")
        return {"moe_router_topk_scaling_factor": scale}

    def write(self, config: TransformerConfig) -> Values:
        return {"routed_scaling_factor": float(config.moe_router_topk_scaling_factor or 1)}


class _SharedExperts:
    """They are one MLP, as wide as so many experts."""

    def read(self, file: ConfigFile, ours: Values) -> Values:
        count = file.get("n_shared_experts", int, 1, nullable=True)
        if not count:
            file.refuse("n_shared_experts", "In this family it must be at least 1.")
        return {"moe_shared_expert_intermediate_size": count * ours["moe_ffn_hidden_size"]}

    def write(self, config: TransformerConfig) -> Values:
        width = config.moe_shared_expert_intermediate_size or 0
        return {"n_shared_experts": max(width // config.moe_ffn_hidden_size, 1)}


class _Training:
    """Keys for the publishers' own training code and engines, which change no logit."""

    also_reads = ("aux_loss_alpha", "seq_aux", "ep_size", "num_mtp_layers")

    def read(self, file: ConfigFile, ours: Values) -> Values:
        return {}

    def write(self, config: TransformerConfig) -> Values:
        return {}


def expert_settings(*, experts: int, width: int, topk: int, scale: float, groups: tuple[int, int]) -> list[Setting]:
    """The arguments are the defaults of the family's class in `transformers`. `groups` is (all, kept)."""
    return [
        Same("n_routed_experts", "num_moe_experts", int, experts, alias="num_local_experts"),
        Same("moe_intermediate_size", "moe_ffn_hidden_size", int, width),
        _SharedExperts(),
        _Routing(topk=topk, groups=groups[0], kept_groups=groups[1]),
        _WeightsScale(scale),
        Only("scoring_func", "sigmoid"),
        Only("topk_method", "noaux_tc"),
        Only("moe_layer_freq", 1),
        _Training(),
    ]


@dataclass(frozen=True)
class FirstDenseLayers:
    default: int

    def read(self, file: ConfigFile, ours: Values) -> Values:
        dense = file.get("first_k_dense_replace", int, self.default)
        return {"moe_layer_freq": tuple(int(layer >= dense) for layer in range(ours["num_layers"])) if dense else 1}

    def write(self, config: TransformerConfig) -> Values:
        with_experts = filter(config.is_moe_layer, range(config.num_layers))
        return {"first_k_dense_replace": next(with_experts, config.num_layers)}


class LatentRope:
    """Their keys are those of any RoPE, but our settings are latent attention's own."""

    def read(self, file: ConfigFile, ours: Values) -> Values:
        usual = Rope().read(file, ours)
        key = rope_key(file)
        kind = usual.pop("rope_scaling_type")
        if kind == "none":
            return usual
        if kind != "yarn":
            file.refuse(key, "Latent attention takes plain RoPE or yarn.")
        rope = file.inside(key)
        factor = usual.pop("rope_scaling_factor")
        mscale = rope.get("mscale", float, 0.0)
        all_dim = rope.get("mscale_all_dim", float, 0.0)
        gain = rope.get("attention_factor", float)
        if not (mscale and all_dim):  # `transformers` then takes neither for the gain.
            mscale = 1.0
            if gain is None and all_dim:
                gain = yarn_gain(factor)
        length = usual.pop("rope_original_max_position_embeddings")
        own = {"rotary_scaling_factor": factor, "original_max_position_embeddings": length}
        return usual | own | {"mscale": mscale, "mscale_all_dim": all_dim, "yarn_attention_factor": gain}

    def write(self, config: TransformerConfig) -> Values:
        factor = config.setting("rotary_scaling_factor")
        mscale = float(config.setting("mscale"))
        all_dim = float(config.setting("mscale_all_dim"))
        is_stretched = config.rope_type != "rope" and (factor > 1 or config.yarn_attention_factor is not None)
        usual = TransformerConfig(
            rotary_base=config.rotary_base,
            rope_scaling_type="yarn" if is_stretched else "none",
            rope_scaling_factor=factor,
            rope_original_max_position_embeddings=config.setting("original_max_position_embeddings"),
            yarn_beta_fast=config.yarn_beta_fast,
            yarn_beta_slow=config.yarn_beta_slow,
            yarn_attention_factor=config.yarn_attention_factor,
            yarn_correction_range_round_to_int=config.yarn_correction_range_round_to_int,
        )
        gain = yarn_gain(factor, mscale) / yarn_gain(factor, all_dim)
        if usual.yarn_attention_factor is None and not (mscale and all_dim) and gain != yarn_gain(factor):
            usual.yarn_attention_factor = gain
        theirs = Rope().write(usual)
        if is_stretched:
            for key in ("rope_scaling", "rope_parameters"):
                # DeepSeek's own code, which some engines follow, reads `type`.
                theirs[key] |= {"type": "yarn", "mscale": mscale, "mscale_all_dim": all_dim}
        return theirs


class _LatentSizes:
    """Keys that must follow from the others, since `transformers` would crash or rotate other channels."""

    def read(self, file: ConfigFile, ours: Values) -> Values:
        for key, value in self._implied(ours).items():
            Only(key, value, f"With this file's other keys it must be {value}.").read(file, ours)
        # The ordinary rows read these two keys in another sense.
        values: Values = {"num_query_groups": None, "kv_channels": None}
        values["add_qkv_bias"] = file.get("attention_bias", bool, False)
        values["latent_rope_interleave"] = bool(file.get("rope_interleave", bool, True, nullable=True))
        return values

    def write(self, config: TransformerConfig) -> Values:
        ours = {name: config.setting(name) for name in ("num_attention_heads", "qk_head_dim", "qk_pos_emb_head_dim")}
        return self._implied(ours) | {"rope_interleave": config.setting("latent_rope_interleave")}

    @staticmethod
    def _implied(ours: Values) -> Values:
        return {
            "num_key_value_heads": ours["num_attention_heads"],
            "head_dim": ours["qk_pos_emb_head_dim"],
            "qk_head_dim": ours["qk_head_dim"] + ours["qk_pos_emb_head_dim"],
        }


def latent_settings(*, query_rank: int, content: int, value: int) -> list[Setting]:
    """They follow the rows of `decoder.settings`, which must have `LatentRope`."""
    return [
        Same("q_lora_rank", "q_lora_rank", int, query_rank, nullable=True),
        Same("kv_lora_rank", "kv_lora_rank", int, 512),
        Same("qk_nope_head_dim", "qk_head_dim", int, content),
        Same("qk_rope_head_dim", "qk_pos_emb_head_dim", int, 64),
        Same("v_head_dim", "v_head_dim", int, value),
        _LatentSizes(),
    ]


_SHARED = f"{OURS}.mlp.shared_experts"
_THEIR_SHARED = f"{THEIRS}.mlp.shared_experts"
EXPERT_WEIGHTS = (
    *decoder.expert_weights("mlp", gate="gate_proj", up="up_proj", down="down_proj"),
    Weight(f"{OURS}.mlp.router.expert_bias", f"{THEIRS}.mlp.gate.e_score_correction_bias"),
    Weight(f"{_SHARED}.linear_fc1.gate.weight", f"{_THEIR_SHARED}.gate_proj.weight"),
    Weight(f"{_SHARED}.linear_fc1.up.weight", f"{_THEIR_SHARED}.up_proj.weight"),
    Weight(f"{_SHARED}.linear_fc2.weight", f"{_THEIR_SHARED}.down_proj.weight"),
)

_MIXER = f"{OURS}.self_attention"
_THEIR_MIXER = f"{THEIRS}.self_attn"
LATENT_WEIGHTS = decoder.weights_with(
    *with_bias(f"{_MIXER}.linear_qkv_down_proj.query", f"{_THEIR_MIXER}.q_a_proj"),
    *with_bias(f"{_MIXER}.linear_qkv_down_proj.key_value", f"{_THEIR_MIXER}.kv_a_proj_with_mqa"),
    Weight(f"{_MIXER}.q_layernorm.weight", f"{_THEIR_MIXER}.q_a_layernorm.weight"),
    Weight(f"{_MIXER}.kv_layernorm.weight", f"{_THEIR_MIXER}.kv_a_layernorm.weight"),
    Weight(f"{_MIXER}.linear_q_proj.weight", f"{_THEIR_MIXER}.q_proj.weight"),
    Weight(f"{_MIXER}.linear_q_up_proj.weight", f"{_THEIR_MIXER}.q_b_proj.weight"),
    Weight(f"{_MIXER}.linear_kv_up_proj.weight", f"{_THEIR_MIXER}.kv_b_proj.weight"),
)
