"""What the tests of the verl back end share. As a script, it is a rank that verl's own `TrainingWorker` drives."""

import json
import os
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
from verl.plugin.platform import set_platform
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.utils import tensordict_utils
from verl.workers.config import ActorConfig, HFModelConfig, OptimizerConfig, TrainingWorkerConfig
from verl.workers.utils.losses import ppo_loss

from examples.plugins.verl_engine import MegatronLiteConfig

LENGTHS = [(3, 9), (5, 2), (1, 1), (2, 4), (6, 11), (4, 8), (2, 13), (7, 3)]  # Of the prompt, and of the response.
TEMPERATURE = 0.7


def rollouts(numbers):
    """Some of eight samples, as verl's trainer hands them to a rank."""
    columns = {}
    for number in numbers:
        prompt, response = LENGTHS[number]
        generator = torch.Generator().manual_seed(number)
        ids = torch.randint(101, (prompt + response,), generator=generator)
        noise = torch.randn(3, response, generator=generator, dtype=torch.float64)
        mask = (torch.arange(response) != 2).long()
        sample = {"input_ids": ids, "prompts": ids[:prompt], "responses": ids[prompt:]}
        sample |= {"position_ids": torch.arange(len(ids)), "response_mask": mask, "loss_mask": mask}
        sample |= {"old_log_probs": noise[0] / 4 - 4.6, "ref_log_prob": noise[1] / 4 - 4.6, "advantages": noise[2]}
        for key, values in sample.items():
            columns.setdefault(key, []).append(values)
    nested = {key: torch.nested.as_nested_tensor(rows, layout=torch.jagged) for key, rows in columns.items()}
    settings = {"temperature": TEMPERATURE, "calculate_entropy": True, "global_batch_size": len(LENGTHS)}
    return tensordict_utils.get_tensordict(nested, settings | {"max_token_len_per_gpu": 20})


def share_of(engine):
    size = len(LENGTHS) // engine.get_data_parallel_size()
    first = size * engine.get_data_parallel_rank()
    return range(first, first + size)


def verl_loss(mode="token-mean"):
    terms = {"entropy_coeff": 0.1, "use_kl_loss": True, "kl_loss_coef": 0.2, "loss_agg_mode": mode}
    return partial(ppo_loss, ActorConfig(strategy="megatron_lite", rollout_n=1, use_dynamic_bsz=True, **terms))


def configs(folder, flags="", **options):
    return {
        "model_config": HFModelConfig(path=str(folder), load_tokenizer=False),
        "engine_config": MegatronLiteConfig(flags=flags, dtype="float64", **options),
        "optimizer_config": OptimizerConfig(lr=1e-2, lr_warmup_steps=2),
    }


class CpuPlatform(PlatformCUDA):
    """verl ships no platform for CPUs, and without one its worker asks for NCCL and for CUDA's memory."""

    device_name = "cpu"
    device_module = SimpleNamespace(
        max_memory_allocated=lambda: 0, max_memory_reserved=lambda: 0, get_device_name=lambda: "CPU"
    )


def main(folder, results):
    set_platform(CpuPlatform())
    torch.distributed.init_process_group("gloo")
    from verl.workers.engine_workers import TrainingWorker

    worker = TrainingWorker(TrainingWorkerConfig(model_type="language_model", **configs(folder)))
    worker.reset()
    worker.set_loss_fn(verl_loss())
    found = []
    for _ in range(3):
        data = rollouts(share_of(worker.engine))
        tensordict_utils.assign_non_tensor(data, mini_batch_size=len(LENGTHS))
        metrics = tensordict_utils.get(worker.train_mini_batch(data), "metrics")
        found.append({name: float(metrics[name][0]) for name in ("loss", "grad_norm", "lr")})
    data = rollouts(share_of(worker.engine))
    tensordict_utils.assign_non_tensor(data, compute_loss=False)
    log_probs = worker.infer_batch(data)["log_probs"].values().tolist()
    Path(results, f"{os.environ['RANK']}.json").write_text(json.dumps({"steps": found, "log_probs": log_probs}))
    worker.engine.engine.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
