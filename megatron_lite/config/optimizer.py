"""Settings of the optimizer, the learning rate and gradient traffic."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, field

from megatron_lite.architecture.option import Option, option
from megatron_lite.config.update_rules import PLUGIN_RULES, RuleNames

SHARDING_STRATEGIES = ("no_shard", "optim", "optim_grads", "optim_grads_params")
"""By ZeRO level."""


@dataclass
class OptimizerConfig:
    optimizer: str = field(
        default="adam",
        metadata={
            "option": Option("adam is AdamW: its weight decay is decoupled. A plug-in may add rules.", RuleNames())
        },
    )
    adam_beta1: float = option(0.9, "Decay of Adam's first moment.", minimum=0, below=1)
    adam_beta2: float = option(0.999, "Decay of Adam's second moment.", minimum=0, below=1)
    adam_eps: float = option(1e-8, "Added to Adam's denominator.", minimum=1e-37)
    sgd_momentum: float = option(0.9, "SGD's momentum.", minimum=0, below=1)
    weight_decay: float = option(0.01, "Never applied to biases or norms.", minimum=0)
    clip_grad: float = option(1.0, "Largest global gradient norm; 0 turns clipping off.", minimum=0)

    lr: float | None = option(None, "Peak learning rate.", minimum=0)
    min_lr: float = option(0.0, "Where the decay ends.", minimum=0)
    decoupled_lr: float | None = option(
        None, "A peak rate of their own for the word embedding and the head.", minimum=0
    )
    decoupled_min_lr: float | None = option(None, "Where that rate's decay ends. Default: --min-lr.", minimum=0)
    lr_decay_style: str = option(
        "linear", "The shape after warm-up.", choices=("constant", "linear", "cosine", "inverse-square-root", "WSD")
    )
    lr_decay_iters: int | None = option(None, "The iteration at which decay ends. Default: the last.", minimum=1)
    lr_decay_samples: int | None = option(None, "The same in samples, with --train-samples.", minimum=1)
    lr_warmup_iters: int = option(0, "Length of the linear warm-up.", minimum=0)
    lr_warmup_samples: int = option(0, "The same in samples, with --train-samples.", minimum=0)
    lr_warmup_fraction: float | None = option(None, "The same as a share of the decay length.", minimum=0, below=1)
    lr_warmup_init: float = option(0.0, "The rate at which warm-up starts.", minimum=0)
    lr_wsd_decay_iters: int | None = option(None, "WSD: length of the final decay.", minimum=0)
    lr_wsd_decay_samples: int | None = option(None, "The same in samples, with --train-samples.", minimum=0)
    lr_wsd_decay_style: str = option(
        "exponential", "WSD: shape of the final decay.", choices=("exponential", "linear", "cosine", "minus_sqrt")
    )

    loss_scale: float | None = option(None, "fp16: a fixed loss scale. Default: dynamic.", minimum=1e-30)
    initial_loss_scale: float = option(2.0**32, "fp16: the first dynamic scale.", minimum=1e-30)
    min_loss_scale: float = option(1.0, "fp16: the smallest dynamic scale.", minimum=1e-30)
    loss_scale_window: int = option(1000, "fp16: good steps before the scale doubles.", minimum=1)
    hysteresis: int = option(2, "fp16: overflows before the scale halves.", minimum=1)

    use_distributed_optimizer: bool = option(
        False, "Shard master weights and optimizer state over data-parallel ranks (ZeRO-1).", kind="layout"
    )
    overlap_grad_reduce: bool = option(True, "Reduce gradient buckets during backward.", kind="layout")
    overlap_param_gather: bool | None = option(
        None, "ZeRO: gather weights behind compute. Default: on GPUs, and under ZeRO-3.", kind="layout"
    )
    grad_reduce_in_bf16: bool = option(False, "Send gradients in bf16. They still accumulate in fp32.")
    ddp_bucket_size: int | None = option(
        None, "Elements per bucket. Default: 40M, or 1M per rank if more; 4M on CPUs.", kind="layout", minimum=1
    )
    _: KW_ONLY
    data_parallel_sharding_strategy: str | None = option(
        None,
        "What the data-parallel ranks share out: nothing, the optimizer's state (ZeRO-1), gradients too (ZeRO-2), "
        "or weights too (ZeRO-3).",
        choices=SHARDING_STRATEGIES,
        kind="layout",
    )
    use_megatron_fsdp: bool = option(False, "ZeRO-3, unless a sharding strategy is given.", kind="layout")
    use_torch_fsdp2: bool = option(False, "The same as --use-megatron-fsdp.", kind="layout")
    num_distributed_optimizer_instances: int = option(
        1,
        "Hybrid sharding: cut the data-parallel ranks into this many groups, and shard only within each.",
        kind="layout",
        minimum=1,
    )
    optimizer_cpu_offload: bool = option(
        False, "Keep master weights and optimizer state in the host's memory, between updates.", kind="layout"
    )
    optimizer_offload_fraction: float = option(
        1.0, "The share of them to keep there, rounded up to whole buckets.", kind="layout", minimum=0
    )

    freeze: tuple[str, ...] = option(
        (), "Globs of tensors not to train, such as 'embedding.*'. They get no optimizer state.", repeatable=True
    )
    param_group: tuple[str, ...] = option(
        (),
        "GLOB lr_scale=X weight_decay=Y optimizer=adam: any of these, for the tensors that match. Repeatable.",
        repeatable=True,
    )

    spike_factor: float | None = option(
        None, "Skip a step whose gradient norm is over this many times the usual one, such as 5.", minimum=1
    )
    spike_window: int = option(50, "The usual norm is the 90th percentile of this many last steps.", minimum=1)
    apply_wd_to_qk_layernorm: bool = option(False, "Decay the norms of queries and keys too.", added=True)
    lr_schedule_start: int = option(
        0, "The schedule, warm-up included, begins after this iteration; with --train-samples, this sample.", minimum=0
    )

    muon_momentum: float = option(0.9, "Decay of Muon's momentum.", minimum=0, below=1)
    muon_nesterov: bool = option(False, "Muon looks one step of momentum ahead.")
    muon_coefficient_type: str = option("quintic", "Muon's Newton-Schulz polynomials.", choices=("quintic", "simple"))
    muon_num_ns_steps: int = option(5, "Muon's Newton-Schulz steps.", minimum=1)
    muon_scale_mode: str = option(
        "spectral",
        "Muon's update is scaled by the root of: max(out, in); max(1, out / in); or out / in.",
        choices=("spectral", "shape_scaling", "unit_rms_norm"),
    )
    muon_extra_scale_factor: float = option(1.0, "A further factor; 0.2 makes spectral as large as AdamW.", minimum=0)
    muon_fp32_matmul_prec: str = option(
        "medium", "Newton-Schulz runs in bf16 under medium, and else in fp32.", choices=("medium", "high", "highest")
    )
    muon_tp_mode: str = option(
        "duplicated", "Either way, Muon takes whole matrices.", choices=("duplicated", "distributed"), kind="tuning"
    )
    moe_router_skip_muon: bool = option(False, "Under Muon, leave the routers to AdamW.")

    @property
    def zero_level(self) -> int:
        """From 0 to 3, by whichever flag gives it."""
        if self.data_parallel_sharding_strategy is not None:
            return SHARDING_STRATEGIES.index(self.data_parallel_sharding_strategy)
        if self.use_megatron_fsdp or self.use_torch_fsdp2:
            return 3
        return 1 if self.use_distributed_optimizer else 0

    def gathers_behind_forward(self, device_type: str) -> bool:
        """Whether ZeRO's gather of the updated weights runs on into the next step."""
        return device_type == "cuda" if self.overlap_param_gather is None else self.overlap_param_gather

    @property
    def has_matrix_rule(self) -> bool:
        """Whether the rule takes whole matrices, as Muon does, and leaves the other weights to AdamW."""
        plugin = PLUGIN_RULES.get(self.optimizer)
        return self.optimizer == "muon" or bool(plugin and plugin.whole_matrices)

    @property
    def offloaded_fraction(self) -> float:
        return self.optimizer_offload_fraction if self.optimizer_cpu_offload else 0.0

    @property
    def state_names(self) -> tuple[str, ...]:
        """The tensors that the optimizer keeps. Where it has two rules, a weight has those of its own."""
        adam = ("exp_avg", "exp_avg_sq")
        if self.optimizer == "adam":
            return adam
        if self.optimizer == "sgd":
            return ("momentum",) if self.sgd_momentum else ()
        if self.optimizer == "muon":
            return ("muon_momentum", *adam)
        rule = PLUGIN_RULES[self.optimizer](self)
        own = tuple(rule.state_shapes((2, 2)))
        return tuple(dict.fromkeys(own + adam)) if rule.whole_matrices else own
