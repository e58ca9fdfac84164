"""What DPO's reference or a teacher adds to a plan: its weights, its forward passes, and a teacher's logits."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import NamedTuple

from megatron_lite.config import JobConfig, TransformerConfig, plan_pipeline
from megatron_lite.config.second_model import second_job, second_model
from megatron_lite.layout import Layout
from megatron_lite.planner.hardware import Hardware
from megatron_lite.planner.layers import CostModel, loss_costs
from megatron_lite.planner.parameters import Inventory, rough_state
from megatron_lite.planner.stages import Parts, Stage
from megatron_lite.planner.timing import Timing


class SecondCosts(NamedTuple):
    """On one pipeline rank.

    Attributes:
        seconds: For each micro-batch.
        scratch: The most that its own passes need, when the trained model holds no activations.
        beside_activations: What it holds while the trained model runs.
    """

    weights: int = 0
    seconds: float = 0.0
    scratch: int = 0
    beside_activations: int = 0


class SecondModelCosts:
    """Costs one job's second model, under any layout. Under LoRA that may be the first, and then adds only time."""

    def __init__(self, job: JobConfig, hardware: Hardware) -> None:
        self._job = job
        self._hardware = hardware
        self._second = second_job(job)
        if self._second is not None:
            self._second.optimizer.freeze = ("*",)
            self._inventory = Inventory(self._second.model, self._second.optimizer)

    def by_rank(self, job: JobConfig, first: Parts, layout: Layout, microbatches: int) -> list[SecondCosts]:
        """`job` is the one that it was made with, but in `layout`. `first` has the trained model's costs."""
        role = job.objective.second_role
        if role is None:
            return [SecondCosts()] * layout.pp
        model = self._model_beside(job.model)
        model.sequence_parallel = first.model.sequence_parallel
        shapes = first.shapes
        parts = Parts(model, shapes.seq_length, shapes.batch, self._hardware, costs=CostModel(model, rough=True))
        pipeline = plan_pipeline(model, layout.pp, shapes.seq_length)
        stages = Stage.all_of(model, pipeline.stages)
        # The fused head's three GEMMs count as its forward pass. A frozen head has one, and DPO's own has a fourth.
        head = loss_costs(Timing(parts.shapes, self._hardware))
        head_seconds = head.work.forward / 3
        if role == "reference":
            head_seconds += loss_costs(Timing(shapes, self._hardware)).work.forward / 3

        found = []
        for rank in range(layout.pp):
            total = Stage.sum_of([stages[stage] for stage in pipeline.stages_of(rank)])
            seconds = parts.work(total._replace(head=0)).forward + total.head * head_seconds
            if self._second is None:
                found.append(SecondCosts(seconds=seconds))
                continue
            held = self._inventory.under(layout, model.sequence_parallel, ends_meet=pipeline.ends_meet)
            counted = self._inventory.counted(held, total.counts)
            state = rough_state(counted, replace(job, model=model), layout, self._hardware)
            one_of_each = total._replace(layers=tuple(min(count, 1) for count in total.layers))
            activations = parts.activations(one_of_each)
            beside = 0
            if role == "teacher" and total.head:
                waiting = microbatches if layout.pp > 1 else 1
                beside = waiting * parts.shapes.input_bytes + head.activations.scratch
                if state.whole_weights:
                    beside += parts.shapes.vocabulary * model.hidden_size * parts.shapes.size
            scratch = activations.saved + activations.scratch + state.whole_weights
            seconds += self._hardware.exposed_seconds(state.pass_gather_seconds, seconds)
            found.append(SecondCosts(state.weights, seconds, scratch, beside))
        return found

    def mean_weights(self, job: JobConfig, layout: Layout, *, sequence_parallel: bool) -> int:
        """Over the pipeline's ranks, and so quick enough for the search. `job` gives the sharding."""
        if self._second is None:
            return 0
        model = self._second.model
        (whole,) = Stage.all_of(model, [range(model.num_layers)])
        held = self._inventory.under(layout, sequence_parallel)
        counted = self._inventory.counted(held, whole.counts)
        return rough_state(counted, replace(job, model=model), layout, self._hardware).weights // layout.pp

    def _model_beside(self, first: TransformerConfig) -> TransformerConfig:
        if self._second is None:
            return copy.copy(first)
        return second_model(first, self._second.model.architecture())
