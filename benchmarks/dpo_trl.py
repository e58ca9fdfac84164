"""TRL's DPOTrainer, with our maths and our batches. It needs `pip install --no-deps trl==1.20.0`."""

from __future__ import annotations

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from torch.utils.data import DataLoader
from trl import DPOConfig, DPOTrainer

from benchmarks.contenders import Step
from megatron_lite.comm import Group
from megatron_lite.config import JobConfig


class TrainerOnGivenBatches(DPOTrainer):
    """Only the order of the data is ours. TRL tokenizes and collates the pairs itself."""

    batches: list[list[int]]

    def get_train_dataloader(self) -> DataLoader:
        return DataLoader(self.train_dataset, batch_sampler=self.batches, collate_fn=self.data_collator)


def trainer_for(job: JobConfig, model: str, batches: list[list[int]], folder: Path, **settings: Any) -> DPOTrainer:
    """In fp32, with fused AdamW and a constant rate. TRL's default of recomputing activations is off, as ours is.

    Args:
        job: Gives the pairs' file, beta and the optimizer's settings.
        model: A Hugging Face name or folder.
        batches: For each step, its pairs' numbers in the file.
        folder: For whatever the trainer writes.
        settings: Further arguments of `DPOConfig`.
    """
    optimizer = job.optimizer
    config = DPOConfig(
        output_dir=str(folder),
        model_init_kwargs={"dtype": torch.float32},
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        max_length=None,
        beta=job.objective.dpo_beta,
        optim="adamw_torch_fused",
        learning_rate=optimizer.lr,
        lr_scheduler_type="constant",
        adam_beta1=optimizer.adam_beta1,
        adam_beta2=optimizer.adam_beta2,
        adam_epsilon=optimizer.adam_eps,
        weight_decay=optimizer.weight_decay,
        max_grad_norm=optimizer.clip_grad,
        max_steps=len(batches),
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **settings,
    )
    (path,) = job.data.preference_data_path
    pairs = [json.loads(line) for line in Path(path).read_text().splitlines()]
    trainer = TrainerOnGivenBatches(model, args=config, train_dataset=Dataset.from_list(pairs))
    trainer.batches = batches
    return trainer


def build(job: JobConfig, world: Group, *, model: str, batches: list[list[int]], precompute: bool = False) -> Step:
    """A step of `DPOTrainer.train`, without its logging and callbacks."""
    with tempfile.TemporaryDirectory() as folder:
        trainer = trainer_for(
            job, model, batches, Path(folder), precompute_ref_log_probs=precompute, precompute_ref_batch_size=1
        )
    optimizer = trainer.create_optimizer()
    trainer.current_gradient_accumulation_steps = 1
    collated = iter(list(trainer.get_train_dataloader()))

    def step(_: object) -> tuple[float, float]:
        loss = trainer.training_step(trainer.model, next(collated))
        norm = torch.nn.utils.clip_grad_norm_(trainer.model.parameters(), job.optimizer.clip_grad)
        optimizer.step()
        trainer.model.zero_grad()
        return loss.item(), norm.item()

    return step
