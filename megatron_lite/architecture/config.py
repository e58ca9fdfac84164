"""The model's settings, under megatron-core's names and defaults."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, Field, dataclass, field
from functools import partial
from importlib.util import find_spec
from typing import Any

from megatron_lite.architecture.derived import derive_fields
from megatron_lite.architecture.layer_patterns import LayerPatterns
from megatron_lite.architecture.option import Option, option, options_of
from megatron_lite.architecture.registry import FEED_FORWARD, MIXER, all_kinds, find_kind
from megatron_lite.architecture.syntax import MAX_LAYERS, parse_layer_pattern, parse_window
from megatron_lite.errors import ConfigError
from megatron_lite.layout import Layout
from megatron_lite.schedule import SCHEDULES

ACTIVATIONS = ("gelu", "gelu_tanh", "silu", "relu", "squared_relu", "quick_gelu")
DTYPES = ("float32", "bfloat16", "float16", "float64")
RECOMPUTE_MODULES = (
    "core_attn",
    "layernorm",
    "mlp",
    "mlp_act",
    "moe",
    "moe_act",
    "shared_experts",
    "gdn",
    "gdn_norm_out",
    "mla_up_proj",
)
CP_COMM_TYPES = ("all_gather", "a2a", "p2p")
LORA_TARGETS = ("linear_qkv", "linear_proj", "linear_fc1", "linear_fc2", "router", "output_layer")

_architecture = partial(option, kind="architecture")
_added = partial(option, kind="architecture", added=True)
_layout = partial(option, kind="layout")


@dataclass
class TransformerConfig(LayerPatterns):
    """What a model is, and how it is run and split. docs/flags.md describes each field, under its flag.

        config = TransformerConfig(num_layers=2, hidden_size=64, num_attention_heads=4, vocab_size=256)

    It may be changed after it is made: it is validated when a module is built from it. A size left at None follows
    the others, also after they change.
    """

    # Size
    num_layers: int = _architecture(0, "Transformer layers.", below=MAX_LAYERS)
    hidden_size: int = _architecture(0, "Width of the residual stream.")
    num_attention_heads: int = _architecture(0, "Query heads.")
    padded_vocab_size: int | None = field(default=None)
    """The vocabulary, for a caller who wants no padding beyond what tensor parallelism needs."""
    vocab_size: int = _architecture(None, "Token ids. Default: the tokenizer's or the checkpoint's.", minimum=0)
    ffn_hidden_size: int = _architecture(
        None, "MLP width. Default: 4 x hidden; with --swiglu, 8/3 x hidden rounded down to 64.", minimum=1
    )
    kv_channels: int = _architecture(None, "Size of one head. Default: hidden / heads.", minimum=1)
    num_query_groups: int = _architecture(None, "Key-value heads, with --group-query-attention.", minimum=1)

    # Block
    normalization: str = _architecture("LayerNorm", "The kind of norm.", choices=("LayerNorm", "RMSNorm"))
    layernorm_epsilon: float = _architecture(1e-5, "Added to the variance.", flag="norm-epsilon", minimum=0)
    layernorm_zero_centered_gamma: bool = _architecture(
        False, "Store each norm's scale minus one.", flag="apply-layernorm-1p"
    )
    activation_func: str | Callable[..., Any] = _architecture(  # noqa: RUF009
        "gelu", f"The MLP's activation: {', '.join(ACTIVATIONS)}."
    )
    gated_linear_unit: bool = _architecture(False, "Multiply the activation by a second projection.")
    add_bias_linear: bool = _architecture(
        True, "Give the linear layers no biases.", flag="disable-bias-linear", inverted=True
    )
    add_qkv_bias: bool = _architecture(False, "Give the QKV projection a bias in any case.")
    qk_layernorm: bool = _architecture(False, "Normalise each head's query and key.")
    share_embeddings_and_output_weights: bool = _architecture(
        True, "Give the head its own weight.", flag="untie-embeddings-and-output-weights", inverted=True
    )
    apply_residual_connection_post_layernorm: bool = _architecture(False, "Take the residual from each norm's output.")
    window_size: tuple[int, int] | None = _architecture(
        None, "LEFT,0: a token attends to itself and LEFT earlier ones.", parse=parse_window, minimum=0
    )
    hidden_dropout: float = option(0.1, "Dropout on embeddings and sublayer outputs.", minimum=0, below=1)
    attention_dropout: float = option(0.1, "Dropout on attention probabilities.", minimum=0, below=1)
    label_smoothing: float = option(0.0, "Label smoothing of the training loss.", minimum=0, below=1)

    # Positions
    position_embedding_type: str = _architecture(
        "learned_absolute", "How positions are encoded.", choices=("learned_absolute", "rope", "none")
    )
    max_position_embeddings: int | None = _architecture(None, "The longest sequence. Default: --seq-length.", minimum=1)
    rotary_base: float = _architecture(10000.0, "RoPE's base.", minimum=2)
    rotary_percent: float = _architecture(1.0, "The share of each head that RoPE rotates.", minimum=0)
    rotary_interleaved: bool = _architecture(False, "Rotate neighbouring channels instead of halves.")
    rope_scaling_type: str = _architecture(
        "none", "How RoPE stretches to long sequences.", choices=("none", "linear", "llama3", "yarn", "longrope")
    )
    rope_scaling_factor: float = _architecture(8.0, "How far RoPE is stretched.", minimum=1)
    rope_original_max_position_embeddings: int = _architecture(
        8192, "llama3, yarn and longrope: the length before stretching.", minimum=1
    )
    rope_low_freq_factor: float = _architecture(
        1.0, "llama3 scaling: channels with fewer turns in the original length are stretched.", minimum=0
    )
    rope_high_freq_factor: float = _architecture(
        4.0, "llama3 scaling: channels with more turns are left alone.", minimum=0
    )
    yarn_beta_slow: float = _architecture(1.0, "yarn: channels with fewer turns are stretched.", minimum=1e-9)
    yarn_beta_fast: float = _architecture(32.0, "yarn: channels with more turns are left alone.", minimum=1e-9)
    yarn_attention_factor: float | None = _architecture(
        None, "yarn: scales queries and keys. Default: 1 + 0.1 ln(factor).", minimum=0
    )

    # Mixture of experts
    num_moe_experts: int | None = _architecture(None, "Experts per MoE layer.", flag="num-experts", minimum=1)
    moe_layer_freq: int | tuple[int, ...] = _architecture(
        1, 'Every N-th layer is MoE; or one 0 or 1 per layer, as in "[0]*3+[1]*5".', parse=parse_layer_pattern
    )
    moe_ffn_hidden_size: int = _architecture(None, "Width of an expert. Default: the MLP's.", minimum=1)
    moe_shared_expert_intermediate_size: int | None = _architecture(
        None, "Width of an MLP that every token passes, beside its experts.", minimum=1
    )
    moe_router_topk: int = _architecture(2, "Experts per token.", minimum=1)
    moe_router_score_function: str = _architecture("softmax", "Router scores.", choices=("softmax", "sigmoid"))
    moe_router_pre_softmax: bool = _architecture(False, "Softmax over all experts, before the choice.")
    moe_router_topk_scaling_factor: float | None = _architecture(None, "Multiplies the routing weights.")
    moe_router_enable_expert_bias: bool = _architecture(
        False, "Balance experts with a bias on the choice, instead of a loss."
    )
    moe_router_bias_update_rate: float = option(1e-3, "How far that bias moves in a step.", minimum=0)
    moe_router_load_balancing_type: str = option(
        "seq_aux_loss",
        "The balancing loss: per sequence, per micro-batch (aux_loss), or over the global batch.",
        choices=("seq_aux_loss", "aux_loss", "global_aux_loss", "none"),
    )
    moe_aux_loss_coeff: float = option(0.0, "Weight of the balancing loss.", minimum=0)
    moe_z_loss_coeff: float | None = option(None, "Weight of the router's z-loss.", minimum=0)

    # LoRA
    lora_rank: int | None = _architecture(None, "Freeze the model, and train adapters of this rank.", minimum=1)
    lora_alpha: float = _architecture(None, "An adapter is scaled by alpha / rank. Default: 2 x rank.", minimum=0)
    lora_target_modules: tuple[str, ...] = _architecture(
        LORA_TARGETS[:4], "The layers that get adapters; fc1 and fc2 include the experts'.", choices=LORA_TARGETS
    )
    lora_train_embeddings: bool = _architecture(False, "Train the embedding and the head too, in full.")

    # Initialisation
    init_method_std: float = option(
        0.02, "Standard deviation of initial weights; output projections divide it by sqrt(2L).", minimum=0
    )
    init_method: Callable[[Any], Any] | None = None
    output_layer_init_method: Callable[[Any], Any] | None = None
    perform_initialization: bool = True
    use_cpu_initialization: bool = option(False, "Build the weights on the CPU. They are the same either way.")

    # Precision
    fp16: bool = option(False, "Compute in fp16, with fp32 master weights and loss scaling.")
    bf16: bool = option(False, "Compute in bf16, with fp32 master weights.")
    params_dtype: Any = None
    """A torch dtype or its name. Default: as `fp16` and `bf16` say, otherwise float32."""
    fp32_residual_connection: bool = option(False, "Keep the residual stream in fp32.")
    attention_backend: str = option(
        "auto",
        "On GPUs, flash asks for FlashAttention and fused for cuDNN. unfused and local store the scores.",
        choices=("auto", "flash", "fused", "unfused", "local"),
    )
    transformer_impl: str = option(
        "local", "Whose GEMMs, norms and attention the layers use.", choices=("local", "transformer_engine")
    )
    fp8: str | None = option(
        None,
        "Multiply in FP8, with Transformer Engine if it is installed. hybrid has E5M2 gradients.",
        flag="fp8-format",
        choices=("e4m3", "hybrid"),
    )
    fp8_recipe: str = option(
        "tensorwise",
        "A scale for each rank's tensor, or for each tile of 128, which the layout does not change.",
        choices=("tensorwise", "blockwise"),
    )
    use_apex: bool = option(False, "Use apex's fused Adam, norms and weight-gradient accumulation.")
    compile: bool = option(False, "Run each layer's stretches between collectives through torch.compile.")
    deterministic_mode: bool = option(
        False, "Make GPU runs repeatable and layout-free. With attention dropout, it stores the scores."
    )

    # Layout
    tensor_model_parallel_size: int = _layout(1, "Ranks that split each layer (TP).", minimum=1)
    sequence_parallel: bool = _layout(False, "Also split norms and dropout along the sequence (SP).")
    tp_comm_overlap: bool = _layout(False, "With SP: gather and scatter in four pieces, each behind another's GEMM.")
    pipeline_model_parallel_size: int = _layout(1, "Pipeline stages (PP).", minimum=1)
    context_parallel_size: int = _layout(1, "Ranks that split each sequence (CP).", minimum=1)
    expert_model_parallel_size: int = _layout(1, "Ranks that share out the experts (EP).", minimum=1)
    expert_tensor_parallel_size: int = _layout(None, "Ranks that split each expert. Default: TP.", minimum=1)
    pipeline_schedule: str | None = _layout(
        None,
        "Default: interleaved if there are virtual stages, otherwise 1f1b.",
        choices=tuple(SCHEDULES),
    )
    virtual_pipeline_model_parallel_size: int | None = _layout(
        None, "Model chunks on each pipeline rank.", flag="num-virtual-stages-per-pipeline-rank", minimum=1
    )
    num_layers_per_virtual_pipeline_stage: int | None = _layout(None, "Layers in each chunk.", minimum=1)
    pipeline_split: tuple[int, ...] = _layout(
        (), "Layers in each (virtual) stage. Default: balanced by cost, head included.", minimum=0
    )
    decoder_first_pipeline_num_layers: int | None = _layout(None, "Layers on the first rank.", minimum=0)
    decoder_last_pipeline_num_layers: int | None = _layout(None, "Layers on the last rank.", minimum=0)
    make_vocab_size_divisible_by: int = _layout(
        128, "Pad each rank's vocabulary to a multiple of this. It never changes a result.", minimum=1
    )

    # Recompute
    recompute_granularity: str | None = _layout(
        None, "Recompute whole layers in backward, or only some modules.", choices=("full", "selective")
    )
    recompute_method: str | None = _layout(
        None,
        "Full recompute: uniform keeps one input per N layers; block recomputes a stage's first N.",
        choices=("uniform", "block"),
    )
    recompute_num_layers: int | None = _layout(None, "That N. Default: 1.", minimum=1)
    recompute_modules: tuple[str, ...] | None = _layout(
        None, "What selective recompute covers. Default: core_attn.", choices=RECOMPUTE_MODULES
    )
    distribute_saved_activations: bool | None = _layout(None, "Full recompute: split the kept inputs over TP.")

    # megatron-core's switches for what is always on here, or makes no difference to the result.
    apply_query_key_layer_scaling: bool = False
    attention_softmax_in_fp32: bool = True
    async_tensor_model_parallel_allreduce: bool = True
    gradient_accumulation_fusion: bool = False
    bias_activation_fusion: bool = False
    bias_gelu_fusion: bool = False
    bias_dropout_fusion: bool = False
    masked_softmax_fusion: bool = False
    apply_rope_fusion: bool = False
    persist_layer_norm: bool = False
    moe_grouped_gemm: bool = False
    pipeline_dtype: Any = None

    sequence_parallel_enabled: bool | None = field(default=None, repr=False, compare=False)
    """An older name of `sequence_parallel`."""
    _derived: dict[str, Any] | None = field(default=None, repr=False, compare=False)

    _: KW_ONLY
    # Kinds of layer
    mixer: tuple[str, ...] = _added(
        (), "What mixes the tokens: one registered name, or one for each layer. Default: attention."
    )
    feed_forward: tuple[str, ...] = _added(
        (), "One registered name, or one for each layer. Default: mlp, or moe with --num-experts."
    )
    multi_latent_attention: bool = _added(False, "Multi-head latent attention (MLA) in place of attention.")
    rope_type: str | None = _added(
        None, "MLA: plain RoPE, or YaRN by --rotary-scaling-factor. Default: yarn.", choices=("rope", "yarn")
    )
    kind_settings: dict[str, Any] = field(default_factory=dict)
    """The settings that those kinds declare, by field name. One that is absent has its default."""

    # Structure of a layer
    norm_placement: str = _added(
        "pre",
        "A norm before each sublayer, after it (inside the residual), or both.",
        choices=("pre", "post", "sandwich"),
    )
    qk_norm_across_heads: bool = _added(False, "With --qk-layernorm: one norm spans all heads, not each.")
    window_attn_skip_freq: int | tuple[int, ...] | None = _added(
        None, "Every N-th layer has no window; or one value per layer, 1 for a window.", parse=parse_layer_pattern
    )
    no_rope_freq: int | tuple[int, ...] | None = _added(
        None, "Every N-th layer has no RoPE; or one value per layer, 1 for none.", parse=parse_layer_pattern
    )
    window_rotary_base: float | None = _added(
        None, "RoPE's base in layers with a window. Default: --rotary-base.", minimum=2
    )
    window_rope_scaling: bool = _added(True, "Apply --rope-scaling-type in layers with a window too.")
    attention_output_gate: bool = _added(False, "Multiply attention's heads by a learned sigmoid of each token.")
    experimental_attention_variant: str | None = _added(
        None,
        "Put gated delta nets in the layers that --linear-attention-freq gives.",
        choices=("gdn", "gated_delta_net"),
    )
    linear_attention_freq: int | tuple[int, ...] | None = _added(
        None, "Every N-th layer keeps attention; or one value per layer, 1 for a delta net.", parse=parse_layer_pattern
    )
    moe_shared_expert_gate: bool = _added(False, "Weigh the shared expert by a learned sigmoid of each token.")
    cp_comm_type: tuple[str, ...] = _layout(
        (),
        "How attention works under CP: gather the keys, exchange heads (a2a), or pass the keys round a ring (p2p). "
        "One value, or one for each layer. Default: all_gather.",
        choices=(*CP_COMM_TYPES, "allgather"),
        added=True,
    )
    linear_cp_mode: str = _layout(
        "headwise",
        "How CP splits a delta net: by heads, exchanging tokens; or by tokens, exchanging states.",
        choices=("headwise", "chunkwise"),
        added=True,
    )
    cpu_offloading_num_layers: int = _layout(
        0,
        "Keep the activations of each stage's first N layers in the host's memory, but never those of its last.",
        minimum=0,
        added=True,
    )

    # What gpt-oss adds
    softmax_type: str = _added(
        "vanilla",
        "Give attention's softmax a sink, a logit with no value: 0 (off-by-one), or learned for each head.",
        choices=("vanilla", "off-by-one", "learnable"),
    )
    activation_func_clamp_value: float | None = _added(
        None, "In a gated MLP, limit the gate from above and the other half on both sides.", minimum=1e-9
    )
    glu_linear_offset: float = _added(0.0, "In a gated MLP, add this to the half that has no activation.")
    add_router_bias: bool = _added(False, "Give each router's logits a trained bias.")
    yarn_correction_range_round_to_int: bool = _added(True, "yarn: begin and end the ramp at whole channels.")

    # LongRoPE
    longrope_short_factors: tuple[float, ...] = _added(
        (), "longrope: slows each pair of channels, in a sequence of up to the original length.", minimum=1e-9
    )
    longrope_long_factors: tuple[float, ...] = _added((), "longrope: the same, in a longer sequence.", minimum=1e-9)
    longrope_attention_factor: float | None = _added(
        None, "longrope: scales queries and keys. Default: sqrt(1 + ln(factor) / ln(original length)).", minimum=1e-9
    )

    # Post-training
    moe_enable_routing_replay: bool = option(
        False, "For RL scripts: a batch's routed_experts take the place of the routers' choices.", added=True
    )
    reward_head: bool = _added(False, "A reward model: the head gives each token one score, in place of logits.")

    # Multi-token prediction
    mtp_num_layers: int | None = _added(
        None, "Also train to predict this many further tokens, each with one more layer.", minimum=0, below=MAX_LAYERS
    )
    mtp_loss_scaling_factor: float = option(0.1, "Weight of the mean of those layers' losses.", minimum=0)

    # Group-limited routing
    moe_router_num_groups: int | None = _added(None, "Cut the experts into this many equal groups.", minimum=1)
    moe_router_group_topk: int | None = _added(None, "A token's experts come from its N best groups.", minimum=1)
    moe_router_group_score_topk: int | None = _added(
        None,
        "A group's score is the sum of its N best experts'. Default: topk / group topk. Hugging Face has 2.",
        minimum=1,
    )
    moe_router_dtype: str | None = option(
        None, "The router's logits have at least this precision in any case.", choices=("fp32",), added=True
    )
    moe_router_force_load_balancing: bool = option(
        False, "For benchmarks only: train with random router logits, which load the experts evenly.", added=True
    )

    # Multipliers and caps
    softmax_scale: float | None = _added(
        None, "Multiplies attention's scores. Default: 1 / sqrt(head size).", minimum=1e-9
    )
    scale_embeddings: bool = _added(False, "Multiply the embeddings by sqrt(hidden), as Gemma does.")
    embedding_multiplier: float = _added(1.0, "Multiplies the embeddings.", minimum=1e-9)
    residual_multiplier: float = _added(1.0, "Multiplies what each sublayer adds to the stream.", minimum=1e-9)
    logit_multiplier: float = _added(1.0, "Multiplies the logits.", minimum=1e-9)
    final_logit_softcapping: float | None = _added(None, "Logits become X tanh(logit / X).", minimum=1e-9)
    attn_logit_softcapping: float | None = _added(None, "Attention's scores become X tanh(score / X).", minimum=1e-9)

    # Maximal-update parametrisation
    use_mup: bool = _added(False, "muP: scale initial weights, rates, scores and logits so that --lr suits any width.")
    mup_base_hidden_size: int | None = _added(None, "muP: the width that was tuned. Default: this one.", minimum=1)
    mup_base_head_dim: float | None = _added(
        None, "muP: attention's scores are multiplied by its root over the head size. Default: 1.", minimum=1
    )

    @property
    def dtype_name(self) -> str:
        return str(self.params_dtype).removeprefix("torch.")

    @property
    def activation(self) -> str:
        """The name of `activation_func`, which may be a function of torch.nn.functional."""
        return getattr(self.activation_func, "__name__", str(self.activation_func))

    @property
    def rotary_channels(self) -> int:
        return int(self.kv_channels * self.rotary_percent) if self.position_embedding_type == "rope" else 0

    @property
    def fused_attention(self) -> bool:
        """Whether attention may use kernels that store no scores. On a GPU their dropout depends on the layout."""
        if self.deterministic_mode and self.attention_dropout > 0:
            return False
        return self.attention_backend in ("auto", "flash", "fused")

    @property
    def uses_transformer_engine(self) -> bool:
        if self.transformer_impl == "transformer_engine":
            return True
        return self.fp8 is not None and self.fp8_recipe == "tensorwise" and find_spec("transformer_engine") is not None

    def setting(self, name: str) -> Any:
        """The value of a field, or of a setting that a kind of layer declares."""
        if hasattr(self, name):
            return getattr(self, name)
        return self.kind_settings.get(name, _kind_fields()[name].default)

    def set_setting(self, name: str, value: Any) -> None:
        if hasattr(self, name):
            setattr(self, name, value)
        else:  # A new dictionary, since a shallow copy of the config shares the old one.
            self.kind_settings = self.kind_settings | {name: value}

    def details(self, name: str) -> Option:
        """The flag, help and range of a setting."""
        return options_of(self).get(name) or _kind_fields()[name].metadata["option"]

    def recomputes(self, module: str) -> bool:
        """Whether selective recompute covers one of `RECOMPUTE_MODULES`."""
        return self.recompute_granularity == "selective" and module in (self.recompute_modules or ["core_attn"])

    @property
    def recomputes_mtp(self) -> bool:
        """Whether each depth of multi-token prediction is recomputed whole. `block` covers only the model's layers."""
        return self.recompute_granularity == "full" and self.recompute_method != "block"

    def layout(self, world_size: int | None = None) -> Layout:
        """These parallel sizes on `world_size` ranks. Default: as few ranks as will do."""
        tp = self.tensor_model_parallel_size
        cp = self.context_parallel_size
        pp = self.pipeline_model_parallel_size
        ep = self.expert_model_parallel_size
        etp = self.expert_tensor_parallel_size
        return Layout.fit(world_size or math.lcm(tp * cp, ep * etp) * pp, tp=tp, cp=cp, pp=pp, ep=ep, etp=etp)

    def set_layout(self, layout: Layout) -> None:
        self.tensor_model_parallel_size = layout.tp
        self.pipeline_model_parallel_size = layout.pp
        self.expert_model_parallel_size = layout.ep
        self.expert_tensor_parallel_size = layout.etp
        self.context_parallel_size = layout.cp

    def architecture(self) -> dict[str, Any]:
        """The settings that fix what the weights mean, as JSON values. Those of its kinds of layer are among them."""
        values = self.core_architecture()
        for kind in self.kinds():
            values |= {name: self.setting(name) for name in kind.settings}
        return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}

    def core_architecture(self) -> dict[str, Any]:
        """Those of them that are fields."""
        values = {name: getattr(self, name) for name, entry in options_of(self).items() if entry.kind == "architecture"}
        values["activation_func"] = self.activation
        values["mtp_num_layers"] = self.mtp_num_layers or None
        return values

    def adopt_architecture(self, architecture: dict[str, Any]) -> None:
        """Take over values that `architecture()` gave."""
        # Without its plug-in, a kind's settings are unknown too. The kind is the one to name.
        for role, field_name in ((MIXER, "mixer"), (FEED_FORWARD, "feed_forward")):
            for name in architecture.get(field_name, ()):
                find_kind(role, name)
        if unknown := sorted(architecture.keys() - self.core_architecture().keys() - _kind_fields().keys()):
            if architecture.get("mixer") or architecture.get("feed_forward"):
                raise ConfigError(
                    f"Neither this release nor a plug-in has the model setting {unknown[0]!r}. Use the versions that "
                    "the model was made with."
                )
            raise ConfigError(f"This release has no model setting {unknown[0]!r}. Upgrade megatron_lite.")
        for name, value in architecture.items():
            self.set_setting(name, tuple(value) if isinstance(value, list) else value)


def _kind_fields() -> dict[str, Field[Any]]:
    return {name: entry for kind in all_kinds() for name, entry in kind.settings.items()}


derive_fields(
    TransformerConfig,
    {
        "vocab_size": lambda c: c.padded_vocab_size or 0,
        "ffn_hidden_size": lambda c: 4 * c.hidden_size,
        "kv_channels": lambda c: c.hidden_size // max(c.num_attention_heads, 1),
        "num_query_groups": lambda c: c.num_attention_heads,
        "moe_ffn_hidden_size": lambda c: c.ffn_hidden_size,
        "expert_tensor_parallel_size": lambda c: c.tensor_model_parallel_size,
        "lora_alpha": lambda c: 2.0 * c.lora_rank if c.lora_rank else None,
        "params_dtype": lambda c: "bfloat16" if c.bf16 else "float16" if c.fp16 else "float32",
    },
    aliases={"sequence_parallel_enabled": "sequence_parallel"},
)
