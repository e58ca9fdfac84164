"""Checks a model's settings, and asks each kind of layer about the layout. Each error names flags and a way out."""

from __future__ import annotations

import sys

from megatron_lite.architecture.config import ACTIVATIONS, DTYPES, TransformerConfig
from megatron_lite.architecture.model import BranchSpec, ModelSpec, model_spec
from megatron_lite.architecture.option import check_range, check_ranges, flag_of
from megatron_lite.architecture.registry import all_kinds
from megatron_lite.architecture.requirements import TP_FLAG, require, require_divides
from megatron_lite.architecture.sublayer import AXES
from megatron_lite.config.layer_runs import layer_runs
from megatron_lite.config.pipeline import PipelinePlan, plan_pipeline
from megatron_lite.config.python_values import settle_values
from megatron_lite.errors import ConfigError
from megatron_lite.layout import Layout


def validate_model(model: TransformerConfig, layout: Layout) -> None:
    """Whether transformer layers can be built from `model` under `layout`."""
    settle_values(model, "model")
    for name in ("num_layers", "hidden_size", "num_attention_heads"):
        require(
            (getattr(model, name) or 0) > 0,
            f"{flag_of(name)} must be given, and be positive. Or start from a --preset.",
        )
    heads = model.num_attention_heads
    if vars(model)["kv_channels"] is None and not model.multi_latent_attention:
        require_divides("--num-attention-heads", heads, "--hidden-size", model.hidden_size)
    check_ranges(model)
    require(
        model.activation in ACTIVATIONS,
        f"--activation-func is {model.activation!r}, but it must be one of {', '.join(ACTIVATIONS)}.",
    )
    require(
        _is_known_activation(model.activation_func),
        f"activation_func is a function of your own named {model.activation}, which would never be called: the kernels "
        f"are chosen by name. Give torch's own function, or one of the names {', '.join(ACTIVATIONS)}.",
    )
    require(not (model.fp16 and model.bf16), "--fp16 and --bf16 are both set. Keep one of them.")
    require(model.dtype_name in DTYPES, f"params_dtype is {model.params_dtype}. Use one of {', '.join(DTYPES)}.")
    _check_positions(model)
    _check_patterns(model)
    _check_reward_head(model)
    require(
        model.num_moe_experts or not model.moe_enable_routing_replay,
        "--moe-enable-routing-replay is set, but the model has no experts. Drop it.",
    )
    _check_nothing_is_idle(model)
    _check_kind_settings(model)
    require(  # A dense model may share the ranks of an MoE, as its teacher does.
        model.num_moe_experts or 1 in (layout.ep, model.expert_model_parallel_size),
        f"--expert-model-parallel-size is {layout.ep}. Add --num-experts, or drop it.",
    )
    spec = model_spec(model)
    for branch in spec.distinct_branches:
        _check_axes(branch, model, layout)
        branch.sublayer.check(layout)
        branch.sublayer.check_run(model, layout)
    require(
        model.softmax_type == "vanilla" or any(hasattr(one.sublayer, "softmax_type") for one in spec.distinct_branches),
        f"--softmax-type {model.softmax_type} is a setting of the mixer attention, which no layer has. Drop it.",
    )
    if spec.mtp:  # Its projection's outputs are split.
        require_divides(TP_FLAG, layout.tp, "--hidden-size", model.hidden_size)
    _check_cp_comm_type(model, spec, layout)
    _check_recompute(model)
    _check_lora(model)
    _check_back_ends(model, spec, layout)
    _check_offloaded_layers(model, plan_pipeline(model, layout.pp))


def _check_offloaded_layers(model: TransformerConfig, plan: PipelinePlan) -> None:
    if wanted := model.cpu_offloading_num_layers:
        longest = max(map(len, plan.stages))
        require(
            any(run.offloaded for run in layer_runs(model, longest)),
            f"--cpu-offloading-num-layers {wanted} would offload nothing. A stage has at most {longest} layer(s), and "
            "keeps its last, with any that are recomputed together with it. Drop the flag, or use fewer stages.",
        )


def _is_known_activation(function: object) -> bool:
    if isinstance(function, str):
        return True
    # Whoever passes one of torch's functions has imported it. This package must not.
    modules = (sys.modules.get(name) for name in ("torch", "torch.nn.functional"))
    return any(function is getattr(module, getattr(function, "__name__", ""), None) for module in modules)


def _check_positions(model: TransformerConfig) -> None:
    require(
        model.rope_low_freq_factor < model.rope_high_freq_factor,
        "--rope-low-freq-factor must be below --rope-high-freq-factor.",
    )
    require(
        model.window_size is None or (isinstance(model.window_size, tuple | list) and len(model.window_size) == 2),
        f"--window-size is {model.window_size}, but it must be two numbers. Use LEFT,0.",
    )
    require(
        model.window_size is None or model.window_size[1] == 0,
        f"--window-size {model.window_size} looks ahead, but a window is causal. Use LEFT,0.",
    )


def _check_patterns(model: TransformerConfig) -> None:
    layers = model.num_layers
    for flag, names in (
        ("--mixer", model.mixer),
        ("--feed-forward", model.feed_forward),
        ("--cp-comm-type", model.cp_comm_type or ()),
    ):
        require(
            len(names) in (0, 1, layers),
            f"{flag} has {len(names)} names. Give one, or one for each of the {layers} layers.",
        )
    patterns = {
        "--moe-layer-freq": model.moe_layer_freq if model.num_moe_experts else None,
        "--window-attn-skip-freq": model.window_attn_skip_freq,
        "--no-rope-freq": model.no_rope_freq,
        "--linear-attention-freq": model.linear_attention_freq,
    }
    for flag, pattern in patterns.items():
        if pattern is None:
            continue
        fits = pattern > 0 if isinstance(pattern, int) else len(pattern) == layers and set(pattern) <= {0, 1}
        require(fits, f"{flag} is {pattern}. Give a positive period, or one 0 or 1 for each of the {layers} layers.")


def _check_nothing_is_idle(model: TransformerConfig) -> None:
    rope = model.position_embedding_type == "rope"
    variant = model.experimental_attention_variant
    has_linear_layers = model.linear_attention_freq is not None
    gates = "a gated MLP (--quick-geglu or --swiglu)"
    longrope = rope and model.rope_scaling_type == "longrope"
    groups = model.moe_router_num_groups
    has_latents = any(kind.name == "latent_attention" for kind in model.kinds())
    for flag, is_set, needed, is_there in (
        ("--qk-norm-across-heads", model.qk_norm_across_heads, "--qk-layernorm", model.qk_layernorm),
        ("--window-attn-skip-freq", model.window_attn_skip_freq, "--window-size", model.window_size),
        ("--experimental-attention-variant", variant, "--linear-attention-freq", has_linear_layers),
        ("--linear-attention-freq", has_linear_layers, "--experimental-attention-variant gdn", variant),
        ("--multi-latent-attention", model.multi_latent_attention, "a layer of latent_attention", has_latents),
        ("--rope-type yarn", model.rope_type == "yarn", "--multi-latent-attention", has_latents),
        ("--moe-router-num-groups", groups, "--num-experts", model.num_moe_experts),
        ("--moe-router-num-groups", groups, "--moe-router-group-topk", model.moe_router_group_topk),
        ("--moe-router-group-topk", model.moe_router_group_topk, "--moe-router-num-groups", groups),
        ("--moe-router-group-score-topk", model.moe_router_group_score_topk, "--moe-router-num-groups", groups),
        ("--no-rope-freq", model.no_rope_freq, "--position-embedding-type rope", rope),
        ("--window-rotary-base", model.window_rotary_base, "--window-size and RoPE", model.window_size and rope),
        (
            "--no-window-rope-scaling",
            not model.window_rope_scaling,
            "--window-size and RoPE",
            model.window_size and rope,
        ),
        ("--activation-func-clamp-value", model.activation_func_clamp_value, gates, model.gated_linear_unit),
        ("--glu-linear-offset", model.glu_linear_offset, gates, model.gated_linear_unit),
        ("--add-router-bias", model.add_router_bias, "--num-experts", model.num_moe_experts),
        (
            "--no-yarn-correction-range-round-to-int",
            not model.yarn_correction_range_round_to_int,
            "RoPE with --rope-scaling-type yarn",
            rope and model.rope_scaling_type == "yarn",
        ),
        ("--longrope-short-factors", model.longrope_short_factors, "--rope-scaling-type longrope", longrope),
        ("--longrope-long-factors", model.longrope_long_factors, "--rope-scaling-type longrope", longrope),
        ("--longrope-attention-factor", model.longrope_attention_factor, "--rope-scaling-type longrope", longrope),
        (
            "--moe-shared-expert-gate",
            model.moe_shared_expert_gate,
            "--num-experts and --moe-shared-expert-intermediate-size",
            model.num_moe_experts and model.moe_shared_expert_intermediate_size,
        ),
    ):
        if is_set and not is_there:
            raise ConfigError(f"{flag} has no effect without {needed}. Add that, or drop it.")
    require(
        not (model.apply_residual_connection_post_layernorm and model.norm_placement == "post"),
        "--apply-residual-connection-post-layernorm takes the residual from the norm before a sublayer, but "
        "--norm-placement post has none there. Keep one of them.",
    )
    require(
        not (model.mixer and variant),
        "--mixer and --experimental-attention-variant each say which layers are delta nets. Keep one of them.",
    )
    if model.feed_forward and model.num_moe_experts:
        require(
            model.moe_layer_freq == 1,
            "--feed-forward and --moe-layer-freq each say which layers have experts. Keep one of them.",
        )
        require(
            any(kind.spec.has_experts for kind in model.kinds()),
            "--num-experts is given, but --feed-forward names no layer with experts. Name one kind for each layer, "
            "with moe among them, or drop --num-experts.",
        )


def _check_kind_settings(model: TransformerConfig) -> None:
    if not model.kind_settings:
        return
    for name, value in model.kind_settings.items():
        check_range(name, model.details(name), value)
    read = {name for kind in model.kinds() for name in kind.settings}
    for kind in all_kinds():
        for name, entry in kind.settings.items():
            if name not in read and model.setting(name) != entry.default:
                raise ConfigError(
                    f"{flag_of(name, model.details(name))} is a setting of the {kind.role} {kind.name}, which no layer "
                    f"has. Add --{kind.role} {kind.name}, or drop it."
                )


def _check_axes(branch: BranchSpec, model: TransformerConfig, layout: Layout) -> None:
    for axis in branch.sublayer.cannot_split:
        if axis == "sp":
            in_use = model.sequence_parallel and layout.tp > 1
            how = f"{AXES[axis]} is set"
        else:
            in_use = layout.size(axis) > 1
            how = f"{AXES[axis]} is {layout.size(axis)}"
        if in_use:
            raise ConfigError(
                f"The {branch.role} {branch.sublayer.kind} cannot be split over {axis.upper()}, but {how}. "
                "Use the ranks for another axis."
            )


def _check_cp_comm_type(model: TransformerConfig, spec: ModelSpec, layout: Layout) -> None:
    comm_types = model.cp_comm_types()
    if layout.cp == 1 or comm_types == ["all_gather"]:
        return
    require(
        any(branch.sublayer.follows_cp_comm_type for branch in spec.distinct_branches),
        "--cp-comm-type is a setting of attention and latent attention, which no layer has. Drop it.",
    )
    ranks = layout.tp * layout.cp
    require(
        "a2a" not in comm_types or model.num_attention_heads % ranks == 0,
        f"--cp-comm-type a2a shares out --num-attention-heads {model.num_attention_heads} among TP x CP = {ranks} "
        "ranks, which do not divide it. Use --cp-comm-type p2p, or a smaller TP or CP.",
    )


def _check_recompute(model: TransformerConfig) -> None:
    granularity = model.recompute_granularity
    require(
        granularity != "selective" or (model.recompute_method is None and model.recompute_num_layers is None),
        "--recompute-method and --recompute-num-layers belong to --recompute-granularity full, but it is "
        "selective. Drop them, or choose what to recompute with --recompute-modules.",
    )
    require(
        granularity == "selective" or not model.recompute_modules,
        f"--recompute-modules needs --recompute-granularity selective, but it is {granularity or 'not set'}.",
    )
    require(
        granularity == "full" or not model.distribute_saved_activations,
        "--distribute-saved-activations needs --recompute-granularity full. Add that, or drop it.",
    )


def _check_reward_head(model: TransformerConfig) -> None:
    if not model.reward_head:
        return
    require(not model.mtp_num_layers, "A reward model predicts no tokens. Add --mtp-num-layers 0.")
    require(not model.label_smoothing, "A reward model predicts no tokens. Drop --label-smoothing.")
    require(
        not model.lora_rank or "output_layer" not in model.lora_target_modules,
        "--lora-target-modules names output_layer, but a reward model's head is trained in full. Drop it.",
    )


def _check_lora(model: TransformerConfig) -> None:
    if not model.lora_rank:
        require(
            model.lora_alpha is None and not model.lora_train_embeddings,
            "--lora-alpha and --lora-train-embeddings need --lora-rank. Add it, or drop them.",
        )
        return
    targets = model.lora_target_modules
    require(targets, "--lora-target-modules is empty, so nothing would train. Name a layer, such as linear_qkv.")
    require(
        "router" not in targets or model.num_moe_experts,
        "--lora-target-modules names the router, but the model has no experts. Drop it.",
    )
    require(
        "output_layer" not in targets or not (model.share_embeddings_and_output_weights or model.lora_train_embeddings),
        "--lora-target-modules names output_layer, but the head is tied to the embedding or trained in full. Drop it, "
        "and train both with --lora-train-embeddings.",
    )


def _check_back_ends(model: TransformerConfig, spec: ModelSpec, layout: Layout) -> None:
    require(
        not (model.compile and (model.uses_transformer_engine or model.fp8 or model.use_apex)),
        "--compile makes kernels of its own, so it cannot go with --transformer-impl transformer_engine, "
        "--fp8-format or --use-apex. Keep one of them.",
    )
    if not model.fp8:
        require(model.fp8_recipe == "tensorwise", "--fp8-recipe blockwise needs --fp8-format e4m3. Add it.")
        return
    require(
        model.fp8_recipe == "tensorwise" or model.fp8 == "e4m3",
        "--fp8-recipe blockwise has E4M3 gradients too, whose small tiles give them the range. Use --fp8-format e4m3.",
    )
    # Only blockwise FP8 can be compared between layouts, which takes float64.
    dtypes = ("bfloat16", "float16", "float64") if model.fp8_recipe == "blockwise" else ("bfloat16", "float16")
    require(model.dtype_name in dtypes, "--fp8-format needs 16-bit weights. Add --bf16.")
    widths = {"--hidden-size": model.hidden_size}
    for branch in spec.distinct_branches:
        widths |= branch.sublayer.matrix_widths(layout)
    if spec.mtp:
        widths["the projection of multi-token prediction"] = model.hidden_size // layout.tp
    for name, width in widths.items():
        require(
            width % 16 == 0,
            f"--fp8-format needs each rank's widths in multiples of 16, but {name} comes to {width}. Change it, "
            f"lower {TP_FLAG}, or drop --fp8-format.",
        )
