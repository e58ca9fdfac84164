"""The values that the search may give to each layout setting. One that the user gave has no other."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from megatron_lite.config import JobConfig, TransformerConfig, validate_batch, validate_model, validate_sequence
from megatron_lite.config.batches import BatchSchedule
from megatron_lite.config.optimizer import SHARDING_STRATEGIES
from megatron_lite.config.phases import later_phases
from megatron_lite.config.settings import all_settings
from megatron_lite.config.validate import validate_second_model, validate_sharding
from megatron_lite.errors import ConfigError
from megatron_lite.layout import Layout
from megatron_lite.planner.hardware import Hardware
from megatron_lite.planner.meshes import divisors
from megatron_lite.schedule import SCHEDULES

Settings = dict[str, Any]

TP = "tensor_model_parallel_size"
CP = "context_parallel_size"
PP = "pipeline_model_parallel_size"
EP = "expert_model_parallel_size"
ETP = "expert_tensor_parallel_size"
CHUNKS = "virtual_pipeline_model_parallel_size"
SPLITS = {"pipeline_split", "decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers"}
SPLITS |= {"num_layers_per_virtual_pipeline_stage"}
_RECOMPUTE = {"recompute_granularity", "recompute_method", "recompute_num_layers", "recompute_modules"}
STRATEGY = "data_parallel_sharding_strategy"
INSTANCES = "num_distributed_optimizer_instances"
_SHARDING = {STRATEGY, "use_distributed_optimizer", "use_megatron_fsdp", "use_torch_fsdp2"}
_CHUNK_COUNTS = (2, 3, 4, 6, 8, 12, 16)
# Past these a GEMM gains nothing more, or a rank has too little to do.
_MAX_MICRO_BATCH_TOKENS = 1 << 16
_MIN_CONTEXT_TOKENS = {"cuda": 1024, "cpu": 16}


def changed(config: Any, settings: Mapping[str, Any]) -> Any:
    config = copy.copy(config)
    for name, value in settings.items():
        setattr(config, name, value)
    return config


def with_settings(job: JobConfig, settings: Mapping[str, Any]) -> JobConfig:
    """A copy of a job, with fields of any of its sections changed."""
    sections = job.sections()
    own = {
        name: {key: value for key, value in settings.items() if hasattr(part, key)} for name, part in sections.items()
    }
    return JobConfig(**{name: changed(part, own[name]) for name, part in sections.items()})


def flags_of(settings: Mapping[str, Any]) -> list[str]:
    words = []
    for setting in all_settings():
        if (value := settings.get(setting.name)) is True:
            words.append(setting.flag)
        elif value:
            words += [setting.flag, *map(str, value if isinstance(value, tuple) else [value])]
    return words


def _off_or_on(*, possible: bool) -> list[bool]:
    return [False, True] if possible else [False]


class Choices:
    """`first_error` keeps the validator's word on the plainest layout that it refused."""

    def __init__(self, job: JobConfig, given: frozenset[str], gpus: int, hardware: Hardware) -> None:
        self._job = job
        self._given = given
        self._gpus = gpus
        self._hardware = hardware
        self.first_error: ConfigError | None = None

    def refused(self, error: ConfigError) -> None:
        self.first_error = self.first_error or error

    def _values(self, name: str, free: list[Any]) -> list[Any]:
        section = next(part for part in self._job.sections().values() if hasattr(part, name))
        return [getattr(section, name)] if name in self._given else free

    def grids(self) -> Iterator[Settings]:
        """The axes within a stage, with their switches, as far as the validator accepts them."""
        model = self._job.model
        length = self._job.training.seq_length or 0
        sizes = divisors(self._gpus)
        near = [size for size in sizes if size <= 2 * self._hardware.ranks_per_node]
        long = [size for size in sizes if size == 1 or length // size >= _MIN_CONTEXT_TOKENS[self._hardware.device]]
        experts = [size for size in sizes if (model.num_moe_experts or 1) % size == 0]
        slices = [size for size in near if size <= self._hardware.ranks_per_node] if model.num_moe_experts else [None]
        axes = {TP: near, CP: long, EP: experts, ETP: slices}
        for values in itertools.product(*(self._values(name, free) for name, free in axes.items())):
            grid = dict(zip(axes, values, strict=True))
            for split in self._values("sequence_parallel", _off_or_on(possible=grid[TP] > 1)):
                settings = grid | {"sequence_parallel": split}
                trial = changed(model, settings | {PP: 1})
                try:
                    layout = trial.layout(self._gpus)
                    # The pipeline's size is chosen later, and may yet take the ranks that are now replicas.
                    validate_model(trial, trial.layout())
                    validate_sequence(trial, layout, length)
                    validate_second_model(self._job, trial, trial.layout())
                except ConfigError as error:
                    self.refused(error)
                    continue
                for overlap in self._values("tp_comm_overlap", _off_or_on(possible=split and grid[TP] > 1)):
                    yield settings | {"tp_comm_overlap": overlap}

    def other_comm_types(self, model: TransformerConfig) -> list[Settings]:
        """What could stand in for the gather of CP, under this model's grid."""
        ranks = model.tensor_model_parallel_size * model.context_parallel_size
        if model.context_parallel_size == 1 or "cp_comm_type" in self._given or not self._attends:
            return []
        names = ["a2a", "p2p"] if model.num_attention_heads % ranks == 0 else ["p2p"]
        return [{"cp_comm_type": (name,)} for name in names]

    @cached_property
    def _attends(self) -> bool:
        return any(kind.spec.follows_cp_comm_type for kind in self._job.model.kinds())

    def micro_batches(self) -> list[int]:
        model = self._job.model
        training = self._job.training
        if model.num_moe_experts and model.moe_router_load_balancing_type == "aux_loss":
            return [training.micro_batch_size]  # That loss is defined on a micro-batch.
        most = max(_MAX_MICRO_BATCH_TOKENS // (training.seq_length or 1), 1)
        return self._values("micro_batch_size", [n for n in divisors(training.global_batch_size or 1) if n <= most])

    def recomputes(self) -> list[Settings]:
        if _RECOMPUTE & self._given:
            return [{}]
        model = self._job.model
        stores_scores = not model.fused_attention or (self._hardware.device == "cpu" and model.attention_dropout > 0)
        cheap = ("layernorm", "mlp_act", "moe_act") if model.num_moe_experts else ("layernorm", "mlp_act")
        lists: list[tuple[str, ...]] = [cheap]
        if stores_scores:
            lists += [("core_attn",), ("core_attn", *cheap)]
        selective = [{"recompute_granularity": "selective", "recompute_modules": modules} for modules in lists]
        return [{}, *selective, {"recompute_granularity": "full"}]

    def depths(self, model: TransformerConfig, micro_batch: int) -> Iterator[int]:
        """The pipeline sizes that leave a number of replicas that the batch divides among."""
        replica = model.tensor_model_parallel_size * model.context_parallel_size
        unit = math.lcm(replica, model.expert_model_parallel_size * model.expert_tensor_parallel_size)
        sizes = self._batch_sizes
        for pp in self._values(PP, [n for n in divisors(self._gpus // unit) if n <= model.num_layers]):
            dp = self._gpus // (replica * pp)
            divides = self._gpus % (unit * pp) == 0 and not any(size % (micro_batch * dp) for size in sizes)
            is_forbidden = (pp > 1 and "pp" in self._unsplit_axes) or (dp > 1 and "dp" in self._unsplit_axes)
            if divides and not is_forbidden:
                yield pp
            elif self.first_error is None:
                self._ask_why_not(changed(model, {PP: pp}), sizes, micro_batch)

    @cached_property
    def _batch_sizes(self) -> list[int]:
        """Of all phases that have the micro-batch of this one. The validator checks any others."""
        phases = [self._job.training, *(job.training for _, job in later_phases(self._job))]
        alike = [training for training in phases if training.micro_batch_size == phases[0].micro_batch_size]
        return [size for training in alike for size in BatchSchedule(training, 1).sizes_to_divide()]

    @cached_property
    def _unsplit_axes(self) -> set[str]:
        return {axis for kind in self._job.model.kinds() for axis in kind.spec.cannot_split}

    def _ask_why_not(self, model: TransformerConfig, batch_sizes: list[int], micro_batch: int) -> None:
        try:
            layout = model.layout(self._gpus)
            validate_model(model, layout)
            for size in batch_sizes:
                validate_batch(size, micro_batch, layout.dp)
        except ConfigError as error:
            self.refused(error)

    def schedules(self, pp: int) -> list[Settings]:
        model = self._job.model
        if pp == 1 or {CHUNKS, "num_layers_per_virtual_pipeline_stage"} & self._given or len(model.pipeline_split) > pp:
            return [{}]
        counts = [] if "pipeline_split" in self._given else [n for n in _CHUNK_COUNTS if pp * n <= model.num_layers + 2]
        options: list[Settings] = []
        searched = [name for name, kind in SCHEDULES.items() if kind.bubble is not None]
        for name in self._values("pipeline_schedule", searched):
            kind = SCHEDULES.get(name)
            if kind and "pipeline_schedule" not in self._given and kind.chunks not in (1, *counts):
                continue
            if kind and kind.any_chunks:
                options += [{"pipeline_schedule": name, CHUNKS: count} for count in counts]
            else:
                options.append({"pipeline_schedule": name})
        return options or [{}]

    def optimizers(self, layout: Layout) -> list[Settings]:
        """Up to ZeRO-1, or whatever the user has chosen."""
        replicas = layout.dp * layout.cp
        instances = self._job.optimizer.num_distributed_optimizer_instances
        if replicas % instances:
            try:
                validate_sharding(changed(self._job.optimizer, {"use_distributed_optimizer": True}), layout)
            except ConfigError as error:
                self.refused(error)
            return []
        if _SHARDING & self._given:
            return [{}]
        if instances > 1:
            return [{"use_distributed_optimizer": True}]
        return [{"use_distributed_optimizer": value} for value in _off_or_on(possible=replicas > 1)]

    def deeper_shardings(self, layout: Layout) -> list[Settings]:
        """For a layout that does not fit under `optimizers`. They save memory, and cost traffic in every pass."""
        replicas = layout.dp * layout.cp
        instances = self._job.optimizer.num_distributed_optimizer_instances
        if _SHARDING & self._given or replicas == instances or replicas % instances:
            return []
        hybrids: list[Settings] = [{}]
        # Within a node, the traffic of every micro-batch stays on the fast links.
        within_node = self._hardware.ranks_per_node // layout.tp
        if INSTANCES not in self._given and 1 < within_node < replicas and replicas % within_node == 0:
            hybrids.insert(0, {INSTANCES: replicas // within_node})
        return [{STRATEGY: strategy} | hybrid for hybrid in hybrids for strategy in SHARDING_STRATEGIES[2:]]
