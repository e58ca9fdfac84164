"""The jobs, each stated in our flags, and who trains them."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.workloads import WORKLOADS


@dataclass(frozen=True, kw_only=True)
class Contender:
    """
    Attributes:
        module: Its module in `contenders`, whose `build` gets the job and `options`.
        flags: Added to the job's.
        packages: What must be installed. Their versions are reported.
        unequal: What it does differently from the others, or lacks here.
        checkout: Where to take `megatron_lite` from, if not from beside this file.
    """

    name: str
    module: str
    flags: str = ""
    options: dict[str, Any] = field(default_factory=dict)
    packages: tuple[str, ...] = ()
    unequal: str = ""
    checkout: Path | None = None


@dataclass(frozen=True, kw_only=True)
class Job:
    """
    Attributes:
        ranks: The world size. Rank 0 is measured.
        per_layer: Whether to find one layer's figures, by comparison with a shallow model.
        shallow_layers: That model's depth. Where layers differ, both depths are whole periods of their pattern.
    """

    title: str
    flags: str
    ranks: int
    contenders: tuple[Contender, ...]
    per_layer: bool = True
    shallow_layers: int = 2


def _ours(name: str = "ours", flags: str = "", unequal: str = "") -> Contender:
    return Contender(name=name, module="ours", flags=flags, unequal=unequal)


def _torchtitan(unequal: str, *, experts: bool = False, **options: Any) -> Contender:
    shared = "Its CUDA graphs, which would hide most of its host time, are off: the null GPU has none."
    if experts:
        shared = "It cannot use CUDA graphs with this dispatcher. DeepEP is not installed."
    return Contender(
        name="torchtitan", module="torchtitan", options=options, packages=("torchtitan",), unequal=f"{unequal} {shared}"
    )


def _transformers(
    name: str, unequal: str, *, liger: bool = False, lora: bool = False, family: str | None = None
) -> Contender:
    packages = ["transformers"]
    if liger:
        packages.append("liger-kernel")
    if lora:
        packages.append("peft")
    options = {"liger": liger, "family": family}
    return Contender(name=name, module="transformers", options=options, packages=tuple(packages), unequal=unequal)


def _post_training(unequal: str = "", *, liger: bool = False) -> Contender:
    return Contender(
        name="transformers-liger" if liger else "transformers-compiled",
        module="post_training",
        options={"liger": liger},
        packages=("transformers", "liger-kernel"),
        unequal=f"{_FSDP} {unequal}".strip(),
    )


_TRAINING = "--bf16 --lr 1e-4 --train-iters 100000 --hidden-dropout 0 --attention-dropout 0 --micro-batch-size 1"
_LLAMA_8B = f"--preset llama3-8b {_TRAINING}"
_LLAMA_1B = f"{WORKLOADS['llama-1b']} {_TRAINING}"
_QWEN3_30B = f"""{_TRAINING} --num-layers 8 --hidden-size 2048 --num-attention-heads 32 --kv-channels 128
    --group-query-attention --num-query-groups 4 --qk-layernorm --swiglu --normalization RMSNorm --disable-bias-linear
    --position-embedding-type rope --rotary-base 1000000 --untie-embeddings-and-output-weights --vocab-size 151936
    --ffn-hidden-size 6144 --num-experts 128 --moe-router-topk 8 --moe-ffn-hidden-size 768 --seq-length 4096"""
# No peer here predicts further tokens or adds a balancing loss.
_FAMILY = f"{_TRAINING} --mtp-num-layers 0 --moe-aux-loss-coeff 0"
_LIKE_LLAMA = f"""{_TRAINING} --normalization RMSNorm --disable-bias-linear --position-embedding-type rope
    --seq-length 8192 --qk-layernorm"""
_GEMMA_4B = f"""{_LIKE_LLAMA} --hidden-size 2560 --ffn-hidden-size 10240 --num-attention-heads 8 --kv-channels 256
    --group-query-attention --num-query-groups 4 --vocab-size 262208 --gated-linear-unit --activation-func gelu_tanh
    --norm-placement sandwich --apply-layernorm-1p --scale-embeddings --rotary-base 1000000 --window-size 1023,0
    --window-attn-skip-freq 6 --window-rotary-base 10000"""
_OLMO_7B = f"""{_LIKE_LLAMA} --hidden-size 4096 --ffn-hidden-size 11008 --num-attention-heads 32 --vocab-size 100352
    --swiglu --untie-embeddings-and-output-weights --norm-placement post --qk-norm-across-heads --rotary-base 500000
    --window-size 4095,0 --window-attn-skip-freq 4"""
_DP_8 = "--global-batch-size 16"
_EP_8 = f"--expert-model-parallel-size 8 {_DP_8}"
_POST_TRAINING = f"{_LLAMA_8B} --num-layers 8 --seq-length 4096 {_DP_8}"
_ZERO_1 = "--use-distributed-optimizer"
_ZERO_2 = "--data-parallel-sharding-strategy optim_grads"
_ZERO_3 = "--data-parallel-sharding-strategy optim_grads_params"
_TP_8 = "--tensor-model-parallel-size 8 --sequence-parallel"

_FSDP = "FSDP2 shards weights and gradients too, and reduces the gradients of each micro-batch."
_AUTOCAST = "fp32 weights under autocast, so it casts them in each micro-batch and its residual stream is fp32."
_ADAPTERS = "It has 7 adapters a layer to our 4, since ours share one among Q, K and V and one between gate and up."
_WINDOWS = "Its layers with a window call torch's FlashAttention-2, as ours do, in place of a dense mask."
_PAIRS = "Its two texts are rows of one batch, equally long, so they need no padding and run on cuDNN. Ours are packed."

JOBS = {
    "dp8": Job(
        title="Llama-3 8B, length 8,192, DP 8",
        flags=f"{_LLAMA_8B} --global-batch-size 16",
        ranks=8,
        contenders=(
            _ours(flags=_ZERO_1, unequal="ZeRO-1 shards only the optimizer's state."),
            _ours("ours-zero2", _ZERO_2),
            _ours("ours-zero3", _ZERO_3),
            _torchtitan(_FSDP),
            _transformers("transformers-liger", _FSDP, liger=True),
        ),
    ),
    "tp8": Job(
        title="Llama-3 8B, length 8,192, TP 8 with SP",
        flags=f"{_LLAMA_8B} {_TP_8} --global-batch-size 2",
        ranks=8,
        contenders=(
            _ours(),
            _ours("ours-overlap", "--tp-comm-overlap"),
            _torchtitan("Its asynchronous TP needs symmetric memory, which the null GPU lacks."),
            Contender(
                name="megatron-core",
                module="megatron_core",
                packages=("megatron-core",),
                unequal="Without Transformer Engine and Apex, so not its production form: it has torch's attention, "
                "RMSNorm and fused AdamW, and neither fused RoPE, nor fused gradient accumulation, nor TP overlap. "
                "Its gradient norm waits for the device at each tensor, which lengthens its step but not its layer.",
            ),
        ),
    ),
    "llama-1b": Job(
        title="1B Llama, length 4,096, one GPU",
        flags=f"{_LLAMA_1B} --global-batch-size 2",
        ranks=1,
        contenders=(
            _ours(),
            _ours("ours-compiled", "--compile"),
            _transformers("transformers-compiled", _AUTOCAST),
            _transformers("transformers-liger", _AUTOCAST, liger=True),
        ),
    ),
    "gpt2": Job(
        title="GPT-2 124M, micro-batches of 32 x 1,024, one GPU",
        flags=f"{WORKLOADS['gpt2']} --train-iters 100000 --global-batch-size 64",
        ranks=1,
        contenders=(_ours(), _ours("ours-compiled", "--compile"), _transformers("transformers-compiled", _AUTOCAST)),
    ),
    "lora": Job(
        title="Llama-3 8B, LoRA 16, length 4,096, one GPU",
        flags=f"{_LLAMA_8B} --lora-rank 16 --seq-length 4096 --global-batch-size 2",
        ranks=1,
        contenders=(
            _ours(),
            _transformers("peft-liger", _ADAPTERS, liger=True, lora=True),
            _transformers("peft-compiled", _ADAPTERS, lora=True),
        ),
    ),
    "moe": Job(
        title="Qwen3-30B-A3B, 8 layers, length 4,096, EP 8, even loads",
        flags=f"{_QWEN3_30B} --expert-model-parallel-size 8 --global-batch-size 16",
        ranks=8,
        contenders=(
            _ours(flags=_ZERO_1, unequal="Its loads are drawn at random, so they are even only to a few percent."),
            _torchtitan(_FSDP, experts=True),
        ),
    ),
    "cp8": Job(
        title="1B Llama, length 32,768, CP 8",
        flags=f"{_LLAMA_1B} --seq-length 32768 --context-parallel-size 8 --global-batch-size 2",
        ranks=8,
        contenders=(_ours(flags=_ZERO_1), _torchtitan(f"{_FSDP} Its attention is torch's ring.")),
    ),
    "llama-70b": Job(
        title="Llama-3 70B, length 8,192, 32 GPUs, full recompute, 64 sequences",
        flags=f"--preset llama3-70b {_TRAINING} --global-batch-size 64 --recompute-granularity full "
        "--recompute-method uniform",
        ranks=32,
        contenders=(
            _ours(
                flags=f"{_TP_8} --pipeline-model-parallel-size 4",
                unequal="TP 8 x PP 4. The first stage is measured, and the modelled times add 1F1B's bubble to it.",
            ),
            _ours("ours-overlap", f"{_TP_8} --pipeline-model-parallel-size 4 --tp-comm-overlap"),
            _ours("ours-zero3", _ZERO_3),
            _torchtitan("FSDP2 over all 32 GPUs.", reshard=True),
        ),
        per_layer=False,
    ),
    "deepseek-v3": Job(
        title="DeepSeek-V3, 4 MoE layers of 64 experts, length 4,096, EP 8",
        flags=f"--preset deepseek-v3 {_FAMILY} {_EP_8} --num-layers 4 --moe-layer-freq 1 --num-experts 64",
        ranks=8,
        contenders=(_ours(flags=_ZERO_2), _torchtitan(_FSDP, experts=True, family="deepseek_v3")),
    ),
    "glm-4.5": Job(
        title="GLM-4.5-Air, 4 MoE layers of 16 experts, length 4,096, DP 8",
        flags=f"--preset glm-4.5-air {_FAMILY} {_DP_8} --num-layers 4 --moe-layer-freq 1 --num-experts 16",
        ranks=8,
        contenders=(_ours(flags=_ZERO_2), _transformers("transformers-compiled", _FSDP, family="glm4_moe")),
    ),
    "gpt-oss": Job(
        title="gpt-oss-20b, 4 layers, length 4,096, EP 8",
        flags=f"--preset gpt-oss-20b {_FAMILY} {_EP_8} --num-layers 4",
        ranks=8,
        contenders=(
            _ours(flags=_ZERO_2),
            _torchtitan(
                f"{_FSDP} All its attention is FlashAttention-2, since version 3 is not installed. Ours is cuDNN's "
                "in the layers without a window.",
                experts=True,
                family="gpt_oss",
            ),
        ),
    ),
    "qwen3-next": Job(
        title="Qwen3-Next, 8 layers, length 4,096, EP 8",
        flags=f"--preset qwen3-next-80b {_FAMILY} {_EP_8} --num-layers 8",
        ranks=8,
        contenders=(
            Contender(name="ours", module="ours", flags=_ZERO_2, packages=("fla-core",)),
            Contender(name="ours-without-fla", module="ours", flags=_ZERO_2, options={"fla": False}),
            _torchtitan(f"{_FSDP} This is its Qwen3.5, with a tiny vision encoder.", experts=True, family="qwen3_5"),
        ),
        shallow_layers=4,
    ),
    "gemma-3": Job(
        title="Gemma 3 4B, 12 layers, length 8,192, DP 8",
        flags=f"{_GEMMA_4B} {_DP_8} --num-layers 12",
        ranks=8,
        contenders=(
            _ours(flags=_ZERO_2),
            _transformers("transformers-compiled", f"{_FSDP} {_WINDOWS}", family="gemma3_text"),
            _transformers("transformers-liger", f"{_FSDP} {_WINDOWS}", liger=True, family="gemma3_text"),
        ),
        shallow_layers=6,
    ),
    "olmo-3": Job(
        title="OLMo 3 7B, 8 layers, length 8,192, DP 8",
        flags=f"{_OLMO_7B} {_DP_8} --num-layers 8",
        ranks=8,
        contenders=(
            _ours(flags=_ZERO_2),
            _transformers("transformers-compiled", f"{_FSDP} {_WINDOWS}", family="olmo3"),
            _transformers("transformers-liger", f"{_FSDP} {_WINDOWS}", liger=True, family="olmo3"),
        ),
        shallow_layers=4,
    ),
    "dpo": Job(
        title="DPO of Llama-3 8B, 8 layers, pairs of 2 x 2,048, DP 8",
        flags=f"{_POST_TRAINING} --objective dpo",
        ranks=8,
        contenders=(_ours(flags=_ZERO_2), _post_training(_PAIRS), _post_training(_PAIRS, liger=True)),
    ),
    "reward": Job(
        title="A reward model of Llama-3 8B, 8 layers, pairs of 2 x 2,048, DP 8",
        flags=f"{_POST_TRAINING} --objective reward",
        ranks=8,
        contenders=(_ours(flags=_ZERO_2), _post_training(_PAIRS)),
    ),
    "distill": Job(
        title="Distillation of Llama-3 8B from a teacher of its size, 8 layers, length 4,096, DP 8",
        flags=f"{_POST_TRAINING} --objective distill --teacher-checkpoint random",
        ranks=8,
        contenders=(_ours(flags=_ZERO_2), _post_training(), _post_training(liger=True)),
    ),
}
