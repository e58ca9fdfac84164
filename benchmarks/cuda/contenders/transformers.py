"""A `transformers` model with SDPA, compiled by block or with Liger's kernels; under PEFT or FSDP2 if the job asks."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, initialization, masking_utils

from benchmarks.cuda.contenders import Step
from benchmarks.peers.update import Update
from megatron_lite import parallel_state
from megatron_lite.config import JobConfig
from megatron_lite.convert.huggingface.families import all_families


def build(job: JobConfig, *, liger: bool) -> Step:
    _answer_that_sequences_are_not_packed()
    sharded = dist.get_world_size() > 1
    model = _model(job, liger=liger, device="meta" if sharded else "cuda")
    blocks = [module for module in model.modules() if type(module).__name__ in model._no_split_modules]
    if job.model.lora_rank:
        _add_adapters(job, model)
    if sharded:
        _shard(model, blocks)
    loss_of = _liger_loss(model) if liger else _compile(model, blocks)
    trained = nn.ParameterList(parameter for parameter in model.parameters() if parameter.requires_grad)
    update = Update(job, trained, parallel_state.get_world())
    shape = (job.training.micro_batch_size, job.training.seq_length or 0)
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
                loss = loss_of(tokens, labels) / micro_batches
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


def _model(job: JobConfig, *, liger: bool, device: str) -> Any:
    family = all_families()["llama" if job.model.gated_linear_unit else "gpt2"]
    keys = family.write(job.model, set()) | {"use_cache": False, "bos_token_id": None, "eos_token_id": None}
    if family.model_type == "gpt2":
        keys |= {"activation_function": "gelu_pytorch_tanh", "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    if liger:
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama()
    # Frozen weights need no fp32 copy.
    dtype = torch.bfloat16 if job.model.lora_rank else torch.float32
    with torch.device(device), initialization.no_init_weights():
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**keys), attn_implementation="sdpa", dtype=dtype)
    model.tie_weights()
    return model.train()


def _add_adapters(job: JobConfig, model: nn.Module) -> None:
    from peft import LoraConfig, get_peft_model

    rank = job.model.lora_rank
    get_peft_model(model, LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear"))
    for module in model.modules():
        # Otherwise each input is cast to its adapter's fp32, and then back again by autocast.
        if hasattr(module, "cast_input_dtype_enabled"):
            module.cast_input_dtype_enabled = False


def _shard(model: nn.Module, blocks: list[nn.Module]) -> None:
    """Gathers each weight once in a step. Whole fp32 gradients would not fit, so each micro-batch reduces its own."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for module in (*blocks, model):
        fully_shard(module, mp_policy=policy, reshard_after_forward=False)
    model.to_empty(device="cuda")


def _liger_loss(model: nn.Module) -> Callable[[Tensor, Tensor], Tensor]:
    """Given labels, the patched model fuses its head with the loss."""
    return lambda tokens, labels: model(input_ids=tokens, labels=labels, shift_labels=labels).loss


def _compile(model: Any, blocks: list[nn.Module]) -> Callable[[Tensor, Tensor], Tensor]:
    """Each block, and the head together with the loss."""
    for block in blocks:
        block.compile(fullgraph=True)

    @torch.compile(fullgraph=True)
    def head_loss(hidden: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(model.lm_head(hidden).flatten(0, 1).float(), labels.flatten())

    return lambda tokens, labels: head_loss(model.base_model(input_ids=tokens).last_hidden_state, labels)
