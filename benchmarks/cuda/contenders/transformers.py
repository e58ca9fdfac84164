"""A `transformers` model with SDPA, compiled by block or with Liger's kernels; under PEFT or FSDP2 if the job asks."""

from __future__ import annotations

from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM, initialization, masking_utils

from benchmarks.cuda.contenders import Step
from benchmarks.peers.update import Update
from megatron_lite import parallel_state
from megatron_lite.config import JobConfig
from megatron_lite.convert.huggingface.families import all_families


def build(job: JobConfig, *, liger: bool, family: str | None = None) -> Step:
    """`family` is a model type. Default: Llama or GPT-2, by the job's activation."""
    sharded = dist.get_world_size() > 1
    family = family or ("llama" if job.model.gated_linear_unit else "gpt2")
    if liger:
        from liger_kernel import transformers as liger_models

        getattr(liger_models, f"apply_liger_kernel_to_{family}")()
    # Frozen weights need no fp32 copy.
    dtype = torch.bfloat16 if job.model.lora_rank else torch.float32
    model = build_model(job, family, dtype=dtype, device="meta" if sharded else "cuda")
    if job.model.lora_rank:
        _add_adapters(job, model)
    root = _LigerLoss(model) if liger else _CompiledLoss(model)
    if sharded:
        shard(root, blocks_of(model))
    return training_step(job, root, (job.training.micro_batch_size, job.training.seq_length or 0))


def training_step(job: JobConfig, model: Any, shape: tuple[int, int]) -> Step:
    """`model(tokens, labels)` gives the loss of a micro-batch of this `shape`. On several ranks it is sharded."""
    sharded = dist.get_world_size() > 1
    trained = nn.ParameterList(parameter for parameter in model.parameters() if parameter.requires_grad)
    update = Update(job, trained, parallel_state.get_world())
    ids = torch.zeros(shape, dtype=torch.int64).pin_memory()

    def step(micro_batches: int) -> None:
        for index in range(micro_batches):
            tokens = ids.to("cuda", non_blocking=True)
            labels = ids.to("cuda", non_blocking=True)
            if sharded:
                last = index == micro_batches - 1
                model.set_reshard_after_backward(last)
                model.set_is_last_backward(last)
            # FSDP2 gathers the weights in bf16 itself.
            with nullcontext() if sharded else torch.autocast("cuda", torch.bfloat16):
                loss = model(tokens, labels) / micro_batches
            loss.backward()
        update()

    return step


@cache
def _answer_that_sequences_are_not_packed() -> None:
    """The model asks the device. A wrong answer would give it a dense mask, and a slower attention kernel."""
    ask = masking_utils.find_packed_sequence_indices

    def answer(position_ids: Tensor) -> None:
        ask(position_ids)

    masking_utils.find_packed_sequence_indices = answer


def build_model(job: JobConfig, family: str, *, dtype: torch.dtype, device: str) -> Any:
    _answer_that_sequences_are_not_packed()
    biases = {"qkv"} if job.model.add_qkv_bias else set()
    keys = all_families()[family].write(job.model, biases)
    keys |= {"use_cache": False, "bos_token_id": None, "eos_token_id": None}
    if family == "gpt2":
        keys |= {"activation_function": "gelu_pytorch_tanh", "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    options = {"attn_implementation": "sdpa", "dtype": dtype}
    if job.model.window_size:
        AttentionInterface.register("windowed", _windowed_attention)
        options["attn_implementation"] = "windowed"
    if job.model.num_moe_experts:
        options["experts_implementation"] = "grouped_mm"
    with torch.device(device), initialization.no_init_weights():
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**keys), **options)
    model.tie_weights()
    return model.train()


def blocks_of(model: Any) -> list[nn.Module]:
    return [module for module in model.modules() if type(module).__name__ in model._no_split_modules]


def _windowed_attention(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: None,
    *,
    scaling: float,
    sliding_window: int | None,
    **_: Any,
) -> tuple[Tensor, None]:
    """What the flash-attn package would give it. Its SDPA would make a dense mask of a window, and skip nothing."""
    if sliding_window is None:
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scaling, enable_gqa=True)
        return out.transpose(1, 2), None
    samples, _, length, _ = q.shape
    bounds = torch.arange(0, samples * length + 1, length, dtype=torch.int32, device=q.device)
    packed = [x.transpose(1, 2).flatten(0, 1) for x in (q, k, v)]
    window = (sliding_window - 1, 0)
    out = varlen_attn(*packed, bounds, bounds, length, length, scale=scaling, window_size=window, enable_gqa=True)
    return out.unflatten(0, (samples, length)), None


def _add_adapters(job: JobConfig, model: nn.Module) -> None:
    from peft import LoraConfig, get_peft_model

    rank = job.model.lora_rank
    get_peft_model(model, LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear"))
    for module in model.modules():
        # Otherwise each input is cast to its adapter's fp32, and then back again by autocast.
        if hasattr(module, "cast_input_dtype_enabled"):
            module.cast_input_dtype_enabled = False


def shard(model: nn.Module, blocks: list[nn.Module]) -> None:
    """Gathers each weight once in a step. Whole fp32 gradients would not fit, so each micro-batch reduces its own."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for module in (*blocks, model):
        fully_shard(module, mp_policy=policy, reshard_after_forward=False)
    model.to_empty(device="cuda")


class _LigerLoss(nn.Module):
    """Given labels, the patched model fuses its head with the loss."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        return self.model(input_ids=tokens, labels=labels, shift_labels=labels).loss


class _CompiledLoss(nn.Module):
    """Compiles each block, and the head together with the loss."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        for block in blocks_of(model):
            block.compile(fullgraph=True)

    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        return self._head_loss(self.model.base_model(input_ids=tokens).last_hidden_state, labels)

    @torch.compile(fullgraph=True)
    def _head_loss(self, hidden: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.model.lm_head(hidden).flatten(0, 1).float(), labels.flatten())
