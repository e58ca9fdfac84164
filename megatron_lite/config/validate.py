"""The one validator. Each error names the flags, their values and a way out."""

from __future__ import annotations

import math
import sys

from megatron_lite.architecture.config import ACTIVATIONS, DTYPES, TransformerConfig
from megatron_lite.architecture.option import check_ranges
from megatron_lite.config.batches import BatchSchedule
from megatron_lite.config.job import JobConfig
from megatron_lite.config.pipeline import plan_pipeline
from megatron_lite.config.python_values import settle_values
from megatron_lite.errors import ConfigError
from megatron_lite.layout import Layout
from megatron_lite.paths import local_path

_TP = "--tensor-model-parallel-size"


def _require(holds: object, message: str) -> None:
    if not holds:
        raise ConfigError(message)


def _divisors(number: int) -> str:
    small = [n for n in range(1, min(math.isqrt(number), 10_000) + 1) if number % n == 0]
    found = sorted({*small, *(number // n for n in small)})
    return ", ".join(map(str, found[:10])) + ", ..." * (len(found) > 10)


def _require_divides(size_flag: str, size: int, flag: str, value: int) -> None:
    if value % size:
        raise ConfigError(
            f"{flag} {value} is not divisible by {size_flag} {size}. Set {size_flag} to one of "
            f"{_divisors(value)}, or make {flag} a multiple of {size}."
        )


def validate_model(model: TransformerConfig, layout: Layout) -> None:
    """Whether transformer layers can be built from `model` under `layout`."""
    settle_values(model, "model")
    for name in ("num_layers", "hidden_size", "num_attention_heads"):
        _require(
            (getattr(model, name) or 0) > 0,
            f"--{name.replace('_', '-')} must be given, and be positive. Or start from a --preset.",
        )
    heads = model.num_attention_heads
    if vars(model)["kv_channels"] is None:
        _require_divides("--num-attention-heads", heads, "--hidden-size", model.hidden_size)
    check_ranges(model)
    _require(
        model.activation in ACTIVATIONS,
        f"--activation-func is {model.activation!r}, but it must be one of {', '.join(ACTIVATIONS)}.",
    )
    _require(
        _is_known_activation(model.activation_func),
        f"activation_func is a function of your own named {model.activation}, which would never be called: the kernels "
        f"are chosen by name. Give torch's own function, or one of the names {', '.join(ACTIVATIONS)}.",
    )
    _require(not (model.fp16 and model.bf16), "--fp16 and --bf16 are both set. Keep one of them.")
    _require(model.dtype_name in DTYPES, f"params_dtype is {model.params_dtype}. Use one of {', '.join(DTYPES)}.")
    _require_divides("--num-query-groups", model.num_query_groups, "--num-attention-heads", heads)
    _check_positions(model)
    _check_experts(model, layout)
    _check_tensor_parallel(model, layout)
    _check_recompute(model)
    _check_lora(model)
    _check_back_ends(model, layout)
    plan_pipeline(model, layout.pp)


def _is_known_activation(function: object) -> bool:
    if isinstance(function, str):
        return True
    # Whoever passes one of torch's functions has imported it. This package must not.
    modules = (sys.modules.get(name) for name in ("torch", "torch.nn.functional"))
    return any(function is getattr(module, getattr(function, "__name__", ""), None) for module in modules)


def _check_positions(model: TransformerConfig) -> None:
    if model.position_embedding_type == "rope":
        channels = model.rotary_channels
        _require(
            0 < channels <= model.kv_channels and channels % 2 == 0,
            f"RoPE rotates pairs of channels, but a head of {model.kv_channels} with --rotary-percent "
            f"{model.rotary_percent:g} gives {channels}. Make that even, and at most the head's size, with "
            "--kv-channels or --rotary-percent.",
        )
    _require(
        model.rope_low_freq_factor < model.rope_high_freq_factor,
        "--rope-low-freq-factor must be below --rope-high-freq-factor.",
    )
    _require(
        model.window_size is None or (isinstance(model.window_size, tuple | list) and len(model.window_size) == 2),
        f"--window-size is {model.window_size}, but it must be two numbers. Use LEFT,0.",
    )
    _require(
        model.window_size is None or model.window_size[1] == 0,
        f"--window-size {model.window_size} looks ahead, but a window is causal. Use LEFT,0.",
    )


def _check_tensor_parallel(model: TransformerConfig, layout: Layout) -> None:
    tp, groups = layout.tp, model.num_query_groups
    _require_divides(_TP, tp, "--num-attention-heads", model.num_attention_heads)
    _require(
        groups % tp == 0 or (tp % groups == 0 and model.kv_channels % (tp // groups) == 0),
        f"{_TP} {tp} cannot share out --num-query-groups {groups} with heads of {model.kv_channels}. It must "
        f"divide {groups}, or be {groups} times a divisor of {model.kv_channels}.",
    )
    if not all(map(model.is_moe_layer, range(model.num_layers))):
        _require_divides(_TP, tp, "--ffn-hidden-size", model.ffn_hidden_size)


def _pattern_fits(model: TransformerConfig) -> bool:
    pattern = model.moe_layer_freq
    if isinstance(pattern, int):
        return pattern > 0
    return len(pattern) == model.num_layers and set(pattern) <= {0, 1}


def _check_experts(model: TransformerConfig, layout: Layout) -> None:
    if not (experts := model.num_moe_experts):
        _require(layout.ep == 1, f"--expert-model-parallel-size is {layout.ep}. Add --num-experts, or drop it.")
        return
    _require(
        _pattern_fits(model),
        f"--moe-layer-freq is {model.moe_layer_freq}. Give a positive period, or one 0 or 1 for each of "
        f"the {model.num_layers} layers.",
    )
    _require(
        model.moe_router_topk <= experts,
        f"--moe-router-topk {model.moe_router_topk} exceeds --num-experts {experts}. Lower it.",
    )
    _require(
        model.moe_router_topk > 1 or model.moe_router_pre_softmax or model.moe_router_score_function == "sigmoid",
        "With --moe-router-topk 1, a softmax over the one chosen expert is always 1, so the router would "
        "never learn. Add --moe-router-pre-softmax.",
    )
    _require_divides("--expert-model-parallel-size", layout.ep, "--num-experts", experts)
    _require_divides("--expert-tensor-parallel-size", layout.etp, "--moe-ffn-hidden-size", model.moe_ffn_hidden_size)
    if shared := model.moe_shared_expert_intermediate_size:
        _require_divides(_TP, layout.tp, "--moe-shared-expert-intermediate-size", shared)


def _check_recompute(model: TransformerConfig) -> None:
    granularity = model.recompute_granularity
    _require(
        granularity != "selective" or (model.recompute_method is None and model.recompute_num_layers is None),
        "--recompute-method and --recompute-num-layers belong to --recompute-granularity full, but it is "
        "selective. Drop them, or choose what to recompute with --recompute-modules.",
    )
    _require(
        granularity == "selective" or not model.recompute_modules,
        f"--recompute-modules needs --recompute-granularity selective, but it is {granularity or 'not set'}.",
    )
    _require(
        granularity == "full" or not model.distribute_saved_activations,
        "--distribute-saved-activations needs --recompute-granularity full. Add that, or drop it.",
    )


def _check_lora(model: TransformerConfig) -> None:
    if not model.lora_rank:
        _require(
            model.lora_alpha is None and not model.lora_train_embeddings,
            "--lora-alpha and --lora-train-embeddings need --lora-rank. Add it, or drop them.",
        )
        return
    targets = model.lora_target_modules
    _require(targets, "--lora-target-modules is empty, so nothing would train. Name a layer, such as linear_qkv.")
    _require(
        "router" not in targets or model.num_moe_experts,
        "--lora-target-modules names the router, but the model has no experts. Drop it.",
    )
    _require(
        "output_layer" not in targets or not (model.share_embeddings_and_output_weights or model.lora_train_embeddings),
        "--lora-target-modules names output_layer, but the head is tied to the embedding or trained in full. Drop it, "
        "and train both with --lora-train-embeddings.",
    )


def _check_back_ends(model: TransformerConfig, layout: Layout) -> None:
    _require(
        not (model.compile and (model.uses_transformer_engine or model.use_apex)),
        "--compile makes kernels of its own, so it cannot go with --transformer-impl transformer_engine, "
        "--fp8-format or --use-apex. Keep one of them.",
    )
    if not model.fp8:
        return
    _require(model.dtype_name in ("bfloat16", "float16"), "--fp8-format needs 16-bit weights. Add --bf16.")
    heads = model.num_attention_heads
    widths = {
        "--hidden-size": model.hidden_size,
        "attention's output": heads * model.kv_channels // layout.tp,
        "the QKV projection": (heads + 2 * model.num_query_groups) * model.kv_channels // layout.tp,
        "--ffn-hidden-size": model.ffn_hidden_size // layout.tp,
        "--moe-ffn-hidden-size": model.moe_ffn_hidden_size // layout.etp if model.num_moe_experts else 0,
        "--moe-shared-expert-intermediate-size": (model.moe_shared_expert_intermediate_size or 0) // layout.tp,
    }
    for name, width in widths.items():
        _require(
            width % 16 == 0,
            f"--fp8-format needs each rank's widths in multiples of 16, but {name} comes to {width}. Change it, "
            f"lower {_TP}, or drop --fp8-format.",
        )


def validate_sequence(model: TransformerConfig, layout: Layout, seq_length: int) -> None:
    """Whether samples of this length can be split under `layout`."""
    factors = {}
    if layout.tp > 1 and (model.sequence_parallel or model.num_moe_experts or model.distribute_saved_activations):
        factors[f"{_TP} {layout.tp}"] = layout.tp * layout.cp
    if layout.cp > 1:
        factors[f"--context-parallel-size {layout.cp}"] = 2 * layout.cp
    unit = math.lcm(*factors.values())
    _require(
        seq_length % unit == 0,
        f"--seq-length {seq_length} cannot be split along the sequence by {' and '.join(factors)}. Use a "
        f"multiple of {unit}, such as {-(-seq_length // unit) * unit}.",
    )
    longest = model.max_position_embeddings
    _require(
        model.position_embedding_type != "learned_absolute" or longest is None or seq_length <= longest,
        f"--seq-length {seq_length} exceeds --max-position-embeddings {longest}, the length of the position "
        "table. Shorten the samples or lengthen the table.",
    )


def validate_batch(global_batch: int, micro_batch: int, dp: int, name: str = "--global-batch-size") -> None:
    unit = micro_batch * dp
    _require(
        global_batch > 0 and global_batch % unit == 0,
        f"{name} {global_batch} is not a multiple of --micro-batch-size {micro_batch} x {dp} data-parallel "
        f"rank(s). Use {max(-(-global_batch // unit), 1) * unit}, or change the micro-batch or the process count.",
    )


def validate_job(job: JobConfig, world_size: int | None) -> Layout:
    """Whether the engine can run `job` on `world_size` ranks. Returns the layout."""
    for section in (job.optimizer, job.training, job.checkpoint, job.logging):
        check_ranges(section)
    job.data.validate()
    model, training = job.model, job.training
    layout = model.layout(world_size)
    validate_model(model, layout)
    if training.seq_length is not None:
        validate_sequence(model, layout, training.seq_length)
    _require(
        not job.logging.profile or max(job.logging.profile_ranks, default=0) < layout.world_size,
        f"--profile-ranks names a rank beyond the job's {layout.world_size}. Ranks count from 0.",
    )
    _check_batches(job, layout)
    _check_learning_rate(job)
    return layout


def validate_run(job: JobConfig) -> None:
    """What a whole training run needs beyond a valid job."""
    training, saving = job.training, job.checkpoint
    _require(training.seq_length, "Give --seq-length, the number of tokens in a sample.")
    _require(
        (training.train_iters, training.train_samples, training.train_epochs) != (None, None, None),
        "Give the length of the run, as --train-iters, --train-samples or --train-epochs.",
    )
    _require(job.optimizer.lr is not None, "Give the learning rate, such as --lr 3e-4.")
    _require(saving.save or not saving.save_interval, "--save-interval needs --save FOLDER.")
    _require(saving.save or not saving.keep_last, "--keep-last needs --save FOLDER.")


def validate_paths(job: JobConfig) -> None:
    """Call this before anything looks at them."""
    saving = job.checkpoint
    for flag, path in (("--save", saving.save), ("--load", saving.load), ("--metrics-file", job.logging.metrics_file)):
        if path:
            local_path(path, flag)


def _check_batches(job: JobConfig, layout: Layout) -> None:
    training = job.training
    full = BatchSchedule(training, layout.dp).full_size
    validate_batch(full, training.micro_batch_size, layout.dp)
    if training.rampup_batch_size:
        _require(len(training.rampup_batch_size) == 3, "--rampup-batch-size takes three numbers: START STEP SAMPLES.")
        start, increment, samples = training.rampup_batch_size
        if 0 < samples <= training.resumed_samples:
            return
        _require(
            increment > 0 and 0 < start <= full and (full - start) % increment == 0,
            f"--rampup-batch-size cannot reach --global-batch-size {full} from {start} in steps of "
            f"{increment}. Change one of the three.",
        )
        # The sizes that a resumed run has left behind need not suit its ranks.
        now = BatchSchedule(training, layout.dp).size(training.resumed_samples) if samples else start
        name = "--rampup-batch-size's START" if now == start else "--rampup-batch-size's present batch of"
        validate_batch(now, training.micro_batch_size, layout.dp, name)
        validate_batch(increment, training.micro_batch_size, layout.dp, "--rampup-batch-size's STEP")


def _check_learning_rate(job: JobConfig) -> None:
    training, optimizer = job.training, job.optimizer
    lengths = [unit for unit in ("iters", "samples", "epochs") if getattr(training, f"train_{unit}") is not None]
    _require(
        len(lengths) < 2, f"--train-{' and --train-'.join(lengths)} each give the length of the run. Keep one of them."
    )
    unit, other = ("iters", "samples") if training.train_samples is None else ("samples", "iters")
    for name in ("lr_decay", "lr_warmup", "lr_wsd_decay"):
        flag = "--" + name.replace("_", "-")
        _require(
            not getattr(optimizer, f"{name}_{other}"),
            f"{flag}-{other} goes with --train-{other}. Use {flag}-{unit}, or count the run in {other}.",
        )
    _require(
        optimizer.lr_warmup_fraction is None or not getattr(optimizer, f"lr_warmup_{unit}"),
        f"--lr-warmup-fraction and --lr-warmup-{unit} both give the warm-up. Keep one of them.",
    )
    _require(
        optimizer.lr_decay_style != "WSD" or getattr(optimizer, f"lr_wsd_decay_{unit}"),
        f"--lr-decay-style WSD needs --lr-wsd-decay-{unit}, the length of its final decay.",
    )
    _require(
        optimizer.lr is None or optimizer.min_lr <= optimizer.lr,
        f"--min-lr {optimizer.min_lr:g} is above --lr {optimizer.lr}. Lower it.",
    )
    floor = optimizer.min_lr if optimizer.decoupled_min_lr is None else optimizer.decoupled_min_lr
    _require(
        optimizer.decoupled_lr is None or floor <= optimizer.decoupled_lr,
        f"--decoupled-lr {optimizer.decoupled_lr} is below its floor of {floor:g}. Give a lower --decoupled-min-lr.",
    )
