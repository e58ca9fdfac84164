"""A job's model as a `transformers` model, with our initial weights."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.peers.inputs import initial_value
from megatron_lite.config import JobConfig
from megatron_lite.convert.huggingface.families import all_families
from megatron_lite.models import logical_tensors


def build_model(job: JobConfig, device: torch.device, experts: str | None = None) -> Any:
    ours = job.model
    family = all_families()["mixtral" if ours.num_moe_experts else "llama" if ours.gated_linear_unit else "gpt2"]
    keys = family.write(ours, set()) | {"use_cache": False, "bos_token_id": None, "eos_token_id": None}
    if family.model_type == "gpt2":
        # The default, gelu_new, is the same function written out in eight operations.
        keys |= {"activation_function": "gelu_pytorch_tanh", "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    options = {"attn_implementation": "sdpa"} | ({"experts_implementation": experts} if experts else {})
    with device:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**keys), **options)
    parameters = dict(model.named_parameters())
    shapes = {part.name: tuple(part.shape) for part in logical_tensors(ours)}
    for part in logical_tensors(ours):
        places = family.locations(part.name, shapes, ours)
        place = next(place for place in places if place.name in parameters)
        place.fill(parameters[place.name].data, partial(torch.Tensor.copy_, other=initial_value(job, part, device)))
    return model.train()
