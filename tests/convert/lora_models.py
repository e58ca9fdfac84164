"""LoRA checkpoints, and their adapters in PEFT."""

import peft
import torch
from safetensors.torch import load_file

from megatron_lite.resolution.resume import with_architecture
from megatron_lite.resolution.weight_source import WeightSource
from megatron_lite.training import Engine
from tests import jobs
from tests.convert.huggingface import hf_models as hf

DENSE = "linear_qkv linear_proj linear_fc1 linear_fc2"


def tuned(base, folder, flags="", vocabulary=None):
    """Adds adapters to `base`, and moves every weight that trains."""
    source, job = (
        WeightSource.of_model(base),
        jobs.job(hf.RUN, "--lora-rank 3 --lora-alpha 7.5", flags, dtype="float32"),
    )
    job = with_architecture(job, source.metadata, [name for name in job.model.architecture() if "lora_" in name])
    job.model.vocab_size = vocabulary or job.model.vocab_size
    engine, generator = Engine(job), torch.Generator().manual_seed(0)
    engine.load(source, progress=False, optimizer=False)
    with torch.no_grad():
        for parameter in engine.model.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn(parameter.shape, generator=generator), alpha=0.1)
    return engine.save(folder, optimizer=False)


def assert_loads_whole(base, folder):
    """Returns PEFT's model, which would itself save just the tensors that the folder has."""
    adapted = peft.PeftModel.from_pretrained(base, folder)
    expected = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
    torch.testing.assert_close(load_file(folder / "adapter_model.safetensors"), expected, rtol=0, atol=0)
    return adapted
