"""A training back end for verl 0.9.1. Importing this file registers it as the strategy "megatron_lite".

verl gives each data-parallel rank its own samples. Its losses are multiplied by the number of those ranks, since they
expect gradients to be summed over micro-batches and averaged over the ranks.
"""

import shlex
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from verl.utils import tensordict_utils
from verl.utils.py_functional import append_to_dict
from verl.workers.config import EngineConfig
from verl.workers.engine.base import BaseEngine, BaseEngineCtx, EngineRegistry

from megatron_lite.comm.distributed import unwrap_group
from megatron_lite.config import parse_job
from megatron_lite.engine.token_budget import pack_samples
from megatron_lite.errors import ConfigError
from megatron_lite.training import Engine, Objective

_ASKS_FOR_MORE = ("calculate_sum_pi_squared", "distillation_use_topk", "enable_routing_replay")


@dataclass
class MegatronLiteConfig(EngineConfig):
    """`flags` are ours: the layout, ZeRO, recomputation and so on. They win over what verl's settings say."""

    strategy: str = "megatron_lite"
    flags: str = ""


class VerlLoss(Objective):
    """Hands each packed row to verl's loss function as one of its micro-batches, and collects what comes back."""

    token_fields = ("sample_number",)  # From 1, since padding has 0.

    def begin(self, data, loss_function, *, rows, dp_group):
        temperatures = torch.as_tensor(tensordict_utils.get(data, "temperature", 1.0), dtype=torch.float64).unique()
        if len(temperatures) > 1:
            raise ConfigError("The batch has several temperatures. Give all its samples the same.")
        self.temperature = temperatures.item()
        self.needs_entropy = bool(tensordict_utils.get(data, "calculate_entropy", False))
        self._data = data
        self._loss_function = loss_function
        self._rows = rows
        self._dp_group = dp_group
        self.losses = []
        self.verl_metrics = {}
        self.outputs = {}

    def count(self, batch):
        """A rank's rows add up to 1, so the step's divisor is the number of data-parallel ranks."""
        return 1 / self._rows

    def sums(self, outputs, batch):
        (numbers,) = batch["sample_number"]
        found, lengths = numbers[numbers > 0].unique_consecutive(return_counts=True)
        if not len(found):
            return {"loss": outputs["log_probs"].sum()}
        samples = (found - 1).tolist()
        offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
        model_output = {}
        for name, (row,) in outputs.items():
            values = row[numbers > 0]
            model_output[name] = torch.nested.nested_tensor_from_jagged(values, offsets)
            by_sample = zip(samples, values.detach().split(lengths.tolist()), strict=True)
            self.outputs.setdefault(name, {}).update(by_sample)
        if self._loss_function is None:
            return {"loss": outputs["log_probs"].new_zeros(())}
        micro_batch = tensordict_utils.index_select_tensor_dict(self._data, samples).to(numbers.device)
        loss, metrics = self._loss_function(model_output=model_output, data=micro_batch, dp_group=self._dp_group)
        self.losses.append(loss.item())
        append_to_dict(self.verl_metrics, metrics)
        return {"loss": loss}


@EngineRegistry.register(model_type="language_model", backend="megatron_lite", device=["cuda", "cpu"])
class MegatronLiteEngine(BaseEngine):
    """An actor or a reference. The `Engine` behind it is `engine`."""

    def __init__(self, model_config, engine_config, optimizer_config, checkpoint_config=None):
        if not engine_config.forward_only and engine_config.param_offload != engine_config.optimizer_offload:
            raise ConfigError("Weights and optimizer move together. Give param_offload and optimizer_offload alike.")
        if not engine_config.use_dynamic_bsz:
            raise ConfigError("Samples are packed under a budget. Give use_dynamic_bsz and max_token_len_per_gpu.")
        if model_config.lora_rank or model_config.lora.get("rank") or model_config.lora_adapter_path:
            raise ConfigError("Adapters are merged into the streamed weights. Ask for them in `flags`: --lora-rank.")
        self.model_config = model_config
        self.engine_config = engine_config
        self.optimizer_config = optimizer_config
        self._loss = VerlLoss()
        self._build(context=None)  # verl asks for the ranks before it calls `initialize`.

    def _build(self, context):
        flags = f"--seed {self.engine_config.seed} --hidden-dropout 0 --attention-dropout 0 --lr-decay-style constant"
        if not self.engine_config.forward_only:
            settings = self.optimizer_config
            flags += f" --lr {settings.lr} --weight-decay {settings.weight_decay} --clip-grad {settings.clip_grad}"
            flags += f" --adam-beta1 {settings.betas[0]} --adam-beta2 {settings.betas[1]}"
        job = parse_job(shlex.split(f"{flags} {self.engine_config.flags}")).job
        if job.training.micro_batch_size != 1:
            raise ConfigError("max_token_len_per_gpu sets the size of a micro-batch. Remove --micro-batch-size.")
        job.model.params_dtype = self.engine_config.dtype
        trainable = not self.engine_config.forward_only
        path = self.model_config.local_path
        self.engine = Engine.from_checkpoint(path, job, context=context, objective=self._loss, trainable=trainable)
        self._peak_rate = job.optimizer.lr
        self._scheduler_steps = 0
        self._result = None

    def initialize(self):
        if self.engine.iteration:
            previous = self.engine
            self._build(previous.context)
            previous.close()
        if self.is_param_offload_enabled:
            self.engine.to_host()

    def forward_backward_batch(self, data, loss_function, forward_only=False):
        for name in _ASKS_FOR_MORE:
            if tensordict_utils.get(data, name, False):
                raise ConfigError(f"This back end gives log-probabilities and entropy only. Turn {name} off.")
        if any(tensordict_utils.get(data, "multi_modal_inputs", ())):
            raise ConfigError("This back end takes text only. Remove the batch's multi_modal_inputs.")
        if not forward_only and self._result is not None:
            raise ConfigError("Gradients do not add up over calls. Call optimizer_step or optimizer_zero_grad first.")
        dp = self.engine.context.group("dp")
        targets = sum(dp.all_gather_json(data["loss_mask"].sum().item()))
        tensordict_utils.assign_non_tensor(data, batch_num_tokens=targets, dp_size=dp.size())
        rows = self._pack(data)
        self._loss.begin(data, loss_function, rows=len(rows["tokens"]), dp_group=self.get_data_parallel_group())
        # Rows go round the ranks, and each reads only its own. So copies can stand in for the other ranks' rows.
        batch = {key: np.repeat(values, dp.size(), axis=0) for key, values in rows.items()}
        if forward_only:
            self.engine.eval_step(batch)
        else:
            self._result = self.engine.compute_gradients(batch)
        model_output = {
            name: torch.nested.as_nested_tensor([by_sample[n] for n in range(len(data))], layout=torch.jagged)
            for name, by_sample in self._loss.outputs.items()
        }
        return {"model_output": model_output, "loss": self._loss.losses, "metrics": self._loss.verl_metrics}

    def _pack(self, data):
        """This rank's samples, in as many rows, and as long ones, as every other rank has."""
        samples = [
            {"tokens": ids, "labels": [*ids[1:], -100], "sample_number": number}
            for number, ids in enumerate((row.tolist() for row in data["input_ids"].unbind()), start=1)
        ]
        context = self.engine.context
        budget = data["max_token_len_per_gpu"] * context.layout.cp
        unit = 16 * context.layout.cp * context.layout.tp
        own = pack_samples(samples, budget, rows_unit=1, length_unit=unit)["tokens"].shape
        count, length = np.max(context.group("dp").all_gather_json(own), axis=0).tolist()
        return pack_samples(samples, -(-length // unit) * unit, rows_unit=count)

    def optimizer_zero_grad(self):
        self._result = None

    def optimizer_step(self):
        result = self._result
        self._result = None
        self.engine.job.optimizer.lr = self._rate()
        self.engine.apply_gradients(result)
        return result.grad_norm

    def lr_scheduler_step(self):
        self._scheduler_steps += 1
        return self._rate()

    def _rate(self):
        """Constant after a warm-up. verl's schedule counts rounds of rollouts, each of several optimizer steps."""
        settings = self.optimizer_config
        warm_up = settings.lr_warmup_steps
        if warm_up is None or warm_up <= 0:
            warm_up = int(settings.lr_warmup_steps_ratio * settings.total_training_steps)
        if self._scheduler_steps < warm_up:
            return self._peak_rate * self._scheduler_steps / warm_up
        return self._peak_rate

    def get_per_tensor_param(self, *, layered_summon=False, base_sync_done=False):
        """Both arguments are about separate adapters, and ours are merged. verl offloads again afterwards."""
        self.engine.to_device()
        return self.engine.huggingface_weights(), None

    def disable_adapter(self):
        return self.engine.adapters_off()

    def get_data_parallel_size(self):
        return self.engine.context.layout.dp

    def get_data_parallel_rank(self):
        return self.engine.context.coordinates.dp

    def get_data_parallel_group(self):
        return unwrap_group(self.engine.context.group("dp"))

    def is_mp_src_rank_with_outputs(self):
        place = self.engine.context.coordinates
        plan = self.engine.plan
        return place.tp == 0 and place.cp == 0 and len(plan.stages) - 1 in plan.stages_of(place.pp)

    @property
    def is_param_offload_enabled(self):
        return self.engine_config.param_offload

    @property
    def is_optimizer_offload_enabled(self):
        return self.engine_config.optimizer_offload

    def train_mode(self, **options):
        return BaseEngineCtx(self, "train", **options)

    def eval_mode(self, **options):
        return BaseEngineCtx(self, "eval", **options)

    def to(self, device, model=True, optimizer=True, grad=True):
        """The optimizer's state and the gradients go where the weights go."""
        if not model:
            return
        if device == "cpu":
            self.engine.to_host()
        else:
            self.engine.to_device()

    def save_checkpoint(self, local_path, hdfs_path=None, global_step=0, max_ckpt_to_keep=None):
        if hdfs_path or max_ckpt_to_keep:
            raise ConfigError("This back end neither copies nor deletes checkpoints. Unset HDFS and max_ckpt_to_keep.")
        self.engine.run_record = {"verl_scheduler_steps": self._scheduler_steps}
        with self._on_device():
            self.engine.save(local_path)

    def load_checkpoint(self, local_path, hdfs_path=None, del_local_after_load=False):
        if hdfs_path or del_local_after_load:
            raise ConfigError("This back end neither copies nor deletes checkpoints. Give local_path alone.")
        with self._on_device():
            self.engine.load(local_path)
        self._scheduler_steps = self.engine.source.metadata.run.get("verl_scheduler_steps", 0)

    @contextmanager
    def _on_device(self):
        self.engine.job.optimizer.lr = self._peak_rate  # A checkpoint records the job's setting, not a step's rate.
        self.engine.to_device()
        yield
        if self.is_param_offload_enabled:
            self.engine.to_host()
