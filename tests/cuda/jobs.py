"""The jobs that `pretrain.py` runs on the null GPU: each recipe of examples/, and a job for each feature."""

from dataclasses import dataclass
from functools import cached_property

from megatron_lite.architecture.config import RECOMPUTE_MODULES
from megatron_lite.config import as_parsed
from megatron_lite.schedule import SCHEDULES
from null_gpu.role import Role
from tests.cuda.commands import pretrain
from tests.jobs import PLUGINS
from tests.processes import ROOT

# For the CUDA context and NCCL's buffers.
SET_ASIDE_MIB = 3072


@dataclass(frozen=True)
class Job:
    """One rank's part in a job."""

    flags: str
    world_size: int | None = None
    rank: int = 0

    @cached_property
    def config(self):
        return as_parsed(self.flags).job

    def run(self):
        role = Role(rank=self.rank, world_size=self.world_size, others_mib=SET_ASIDE_MIB)
        return pretrain(role, f"{self.flags} --mock-data --exit-interval 3")


def first_and_last(name, flags, world_size):
    """The first rank is in the first stage of a pipeline. The last is in the last stage, and prints the log."""
    return {f"{name}/first": Job(flags, world_size), f"{name}/last": Job(flags, world_size, world_size - 1)}


def recipes():
    jobs = {}
    for path in sorted((ROOT / "examples").glob("*.yaml")):
        flags = f"--config '{path}'"
        training = as_parsed(flags).job.training
        if training.rampup_batch_size:
            flags += f" --rampup-batch-size {training.global_batch_size} {training.rampup_batch_size[1]} 1"
        jobs |= first_and_last(path.stem, flags, training.world_size)
    return jobs


# Real widths, so that torch chooses the kernels that it would for a real model; but few layers.
_RUN = "--num-layers 4 --lr 1e-4 --train-iters 100 --global-batch-size 4"
LLAMA = f"--preset llama3-8b --seq-length 4096 --bf16 {_RUN}"
MIXTRAL = f"--preset mixtral-8x7b --seq-length 4096 --bf16 {_RUN} --num-layers 2"
QWEN3_NEXT = f"--preset qwen3-next-80b --bf16 {_RUN} --num-experts 32"
GPT_OSS = f"--preset gpt-oss-20b --bf16 {_RUN} --num-layers 2"
DEEPSEEK = f"--preset deepseek-v3 --bf16 {_RUN} --num-layers 2 --moe-layer-freq [0,1] --num-experts 16"
DEEPSEEK += " --mtp-num-layers 0"
GPT2 = f"--preset gpt2 {_RUN} --micro-batch-size 2"
GEMMA_LIKE = f"""{LLAMA} --norm-placement sandwich --qk-layernorm --apply-layernorm-1p --scale-embeddings
    --window-size 1023,0 --window-attn-skip-freq 2 --window-rotary-base 10000 --final-logit-softcapping 30"""
OLMO_LIKE = f"{LLAMA} --norm-placement post --qk-layernorm --qk-norm-across-heads"
EVERY_TEST_KIND = "--mixer convolution value_norm convolution attention --feed-forward bilinear mlp mlp bilinear"
TP = "--tensor-model-parallel-size 2"
SP = f"{TP} --sequence-parallel"
PP = "--pipeline-model-parallel-size 2"
CP = "--context-parallel-size 2"
A2A = "--context-parallel-size 4 --cp-comm-type a2a"
RING = "--context-parallel-size 4 --cp-comm-type p2p"
EP = "--expert-model-parallel-size 2"
ZERO = "--use-distributed-optimizer"
ZERO_2 = "--data-parallel-sharding-strategy optim_grads"
ZERO_3 = "--data-parallel-sharding-strategy optim_grads_params"
FULL = "--recompute-granularity full --recompute-num-layers 1 --recompute-method"
SELECTIVE = "--recompute-granularity selective --recompute-modules"
BLOCKWISE_FP8 = "--fp8-format e4m3 --fp8-recipe blockwise"
PACKED = "--reset-attention-mask --reset-position-ids --eod-mask-loss --tokenizer-model bytes"


def features():
    jobs = {
        "one-gpu": Job(LLAMA),
        "gpt2": Job(f"{GPT2} --bf16"),
        "fp32": Job(GPT2),
        "fp16": Job(f"{GPT2} --fp16 {SP}", 4, 1),
        "dp": Job(LLAMA, 2, 1),
        "dp-zero": Job(f"{LLAMA} {ZERO}", 2, 1),
        "dp-bf16-reduce": Job(f"{LLAMA} {ZERO} --grad-reduce-in-bf16", 2, 1),
        "zero-2": Job(f"{LLAMA} {ZERO_2}", 2, 1),
        "zero-3-hybrid": Job(f"{LLAMA} {ZERO_3} --num-distributed-optimizer-instances 2 --global-batch-size 8", 4, 3),
        "zero-3-every-axis": Job(f"{MIXTRAL} {SP} {CP} {PP} {EP} {ZERO_3} --pipeline-schedule zero-bubble", 16, 13),
        "zero-3-lora": Job(f"{LLAMA} {ZERO_3} --lora-rank 16", 2, 1),
        "zero-3-compile": Job(f"{LLAMA} {ZERO_3} --compile", 2, 1),
        "tp": Job(f"{LLAMA} {TP}", 2, 1),
        "sp": Job(f"{LLAMA} {SP}", 2, 1),
        "tp-comm-overlap": Job(f"{LLAMA} {SP} --tp-comm-overlap", 2, 1),
        "cp": Job(f"{LLAMA} {CP}", 2, 1),
        "cp-a2a": Job(f"{LLAMA} {A2A}", 4, 1),
        "cp-ring": Job(f"{LLAMA} {RING}", 4, 1),
        "cp-ring-dropout": Job(f"{GPT2} --bf16 {RING}", 4, 2),
        "sinks-packed-a2a": Job(f"{GPT_OSS} {PACKED} {A2A} {EP}", 4, 1),
        "sinks-packed-ring": Job(f"{GPT_OSS} {PACKED} {RING} {EP}", 4, 1),
        "moe": Job(f"{MIXTRAL}"),
        "moe-forced-balance": Job(f"{MIXTRAL} {EP} --moe-router-force-load-balancing", 2, 1),
        "ep": Job(f"{MIXTRAL} {EP}", 2, 1),
        "etp": Job(f"{MIXTRAL} {EP} {SP} --expert-tensor-parallel-size 2", 4, 3),
        "every-axis": Job(f"{MIXTRAL} {SP} {CP} {PP} {EP} {ZERO}", 16, 13),
        "tied-ends": Job(f"{GPT2} --bf16 {PP}", 2, 0),
        "tied-ends-v": Job(f"{GPT2} --bf16 {PP} {ZERO} --pipeline-schedule zero-bubble-v", 4, 0),
        "recompute-uniform": Job(f"{LLAMA} {FULL} uniform"),
        "recompute-block": Job(f"{LLAMA} {FULL} block"),
        "recompute-distributed": Job(f"{LLAMA} {TP} {FULL} uniform --distribute-saved-activations", 2, 1),
        "recompute-ep": Job(f"{MIXTRAL} {EP} {FULL} uniform", 2, 1),
        "muon": Job(f"{LLAMA} --optimizer muon"),
        "muon-experts": Job(f"{MIXTRAL} {SP} {EP} {ZERO} --optimizer muon --use-mup --mup-base-hidden-size 256", 8, 0),
        "groups": Job(f"{LLAMA} {ZERO} --freeze *.key.* output_layer.* --param-group *.up.* lr_scale=0.5", 2, 1),
        "optimizer-offload": Job(f"{LLAMA} --optimizer-cpu-offload"),
        "optimizer-offload-zero-3": Job(f"{LLAMA} --optimizer-cpu-offload --use-megatron-fsdp", 2, 1),
        "activation-offload": Job(f"{LLAMA} --cpu-offloading-num-layers 3"),
        "activation-offload-pp": Job(f"{LLAMA} {PP} --num-layers 8 --cpu-offloading-num-layers 2", 2, 0),
        "lora": Job(f"{LLAMA} --lora-rank 16"),
        "lora-sp": Job(f"{LLAMA} --lora-rank 16 {SP}", 4, 1),
        "packed": Job(f"{LLAMA} {PACKED}"),
        "packed-cp": Job(f"{LLAMA} {PACKED} {CP}", 2, 1),
        "delta-net": Job(QWEN3_NEXT),
        "delta-net-headwise": Job(f"{QWEN3_NEXT} {SP} {CP} {PACKED}", 4, 1),
        "delta-net-chunkwise": Job(f"{QWEN3_NEXT} {CP} {PACKED} --linear-cp-mode chunkwise", 2, 1),
        "soft-caps": Job(f"{LLAMA} --num-layers 2 --attn-logit-softcapping 50 --final-logit-softcapping 30"),
        "sinks-cp": Job(f"{GPT_OSS} {SP} {CP} {EP} --expert-tensor-parallel-size 2", 4, 3),
        "sinks-packed-cp": Job(f"{GPT_OSS} {PACKED} {CP} {EP}", 2, 1),
        "mtp": Job(f"{LLAMA} --mtp-num-layers 2"),
        "mtp-every-axis": Job(f"{MIXTRAL} {SP} {CP} {PP} {EP} {ZERO} {PACKED} --mtp-num-layers 1", 16, 13),
        "plug-in-sp": Job(f"{LLAMA} {PLUGINS} --mixer gated_attention {SP}", 2, 1),
        "plug-ins-cp": Job(f"{LLAMA} {PLUGINS} {EVERY_TEST_KIND} {CP}", 2, 1),
        "gemma-like": Job(GEMMA_LIKE),
        "olmo-like": Job(OLMO_LIKE),
        "olmo-like-tp": Job(f"{OLMO_LIKE} {TP}", 2, 1),
        "mla": Job(DEEPSEEK),
        "mla-packed-cp": Job(f"{DEEPSEEK} {TP} {CP} {PACKED} --attention-dropout 0.1", 4, 1),
        "mla-lora-compile": Job(f"{DEEPSEEK} --lora-rank 16 --compile"),
        "fp8": Job(f"{LLAMA} --fp8-format hybrid"),
        "fp8-fp16-biases": Job(f"{GPT2} --fp16 {BLOCKWISE_FP8} {SP} --tp-comm-overlap {FULL} uniform", 2, 1),
        "fp8-every-axis": Job(f"{MIXTRAL} {BLOCKWISE_FP8} {SP} {CP} {PP} {EP} {ZERO_3}", 16, 13),
        "z-loss": Job(f"{LLAMA} --z-loss-coeff 1e-4"),
        "dpo-lora": Job(f"{LLAMA} --objective dpo --lora-rank 16"),
        "dpo-every-axis": Job(f"{LLAMA} --objective dpo {SP} {CP} {PP} {ZERO}", 8, 7),
        "compile": Job(f"{LLAMA} --compile"),
        "compile-sp": Job(f"{LLAMA} --compile {SP}", 2, 1),
    }
    for schedule in SCHEDULES:
        flags = f"{LLAMA} {PP} --pipeline-schedule {schedule}"
        if schedule == "interleaved":
            flags += " --num-virtual-stages-per-pipeline-rank 2"
        jobs |= first_and_last(schedule, flags, 2)
    for module in RECOMPUTE_MODULES:
        model = LLAMA
        if module in ("moe", "moe_act", "shared_experts"):
            model = f"{MIXTRAL} {EP} --moe-shared-expert-intermediate-size 4096"
        if module.startswith("gdn"):
            model = QWEN3_NEXT
        if module == "mla_up_proj":
            model = DEEPSEEK
        jobs[f"recompute-{module}"] = Job(f"{model} {SELECTIVE} {module}", 2, 1)
    return jobs


JOBS = recipes() | features()
