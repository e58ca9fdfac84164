"""The costs of a pipeline's stages, from those of their parts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from megatron_lite.architecture.model import model_spec
from megatron_lite.config import TransformerConfig
from megatron_lite.config.layer_runs import layer_runs
from megatron_lite.planner.activations import Activations
from megatron_lite.planner.hardware import Hardware
from megatron_lite.planner.layers import CostModel
from megatron_lite.planner.shapes import Shapes
from megatron_lite.planner.timing import PassTimes, Timing


class Stage(NamedTuple):
    """What a virtual stage holds, or some of them together. `layers` counts each of the model's distinct layers."""

    layers: tuple[int, ...]
    embedding: int
    head: int

    @classmethod
    def all_of(cls, model: TransformerConfig, stages: Sequence[range]) -> list[Stage]:
        spec = model_spec(model)
        found = []
        for index, layers in enumerate(stages):
            types = spec.layer_types[layers.start : layers.stop]
            counts = tuple(map(types.count, range(len(spec.distinct_layers))))
            found.append(cls(counts, embedding=index == 0, head=index == len(stages) - 1))
        return found

    @classmethod
    def sum_of(cls, stages: Sequence[Stage]) -> Stage:
        *layers, embedding, head = map(sum, zip(*(stage.counts for stage in stages), strict=True))
        return cls(tuple(layers), embedding, head)

    @property
    def counts(self) -> tuple[int, ...]:
        """In the order of `CostModel.parts`."""
        return *self.layers, self.embedding, self.head


class _Recomputed(NamedTuple):
    """Under full recompute: the share of a stage's layers that run twice, the runs of them, and the longest."""

    share: float = 0.0
    runs: int = 0
    longest: int = 0


class Parts:
    """The costs of one micro-batch in each part of a model, and so in any stage."""

    def __init__(
        self,
        model: TransformerConfig,
        seq_length: int,
        batch: int,
        hardware: Hardware,
        *,
        costs: CostModel | None = None,
    ) -> None:
        self.model = model
        self._hardware = hardware
        self.shapes = Shapes.of(model, seq_length, batch, hardware.device)
        parts = (costs or CostModel(model)).parts(Timing(self.shapes, hardware))
        self.works = [part.work for part in parts]
        self._bytes = [part.activations for part in parts]
        # The search asks about the same few stages again and again.
        self._seconds: dict[Stage, float] = {}
        self._activations: dict[Stage, Activations] = {}

    def _recomputed(self, stage: Stage) -> _Recomputed:
        model = self.model
        layers = sum(stage.layers)
        count = model.recompute_num_layers or 1
        if model.recompute_granularity != "full" or not layers:
            return _Recomputed()
        if model.recompute_method == "block":
            return _Recomputed(share=min(count / layers, 1), runs=min(count, layers), longest=1)
        return _Recomputed(share=1.0, runs=-(-layers // count), longest=min(count, layers))

    def seconds(self, stage: Stage) -> float:
        """The total of `work`, without its details."""
        if stage not in self._seconds:
            share = self._recomputed(stage).share
            total = stage.embedding * self.works[-2].total + stage.head * self.works[-1].total
            for count, work in zip(stage.layers, self.works, strict=False):
                total += count * (work.total + share * work.forward)
            self._seconds[stage] = total + sum(self._exposed_offload(stage))
        return self._seconds[stage]

    def work(self, stage: Stage) -> PassTimes:
        share = self._recomputed(stage).share
        total = PassTimes()
        for count, work in zip(stage.layers, self.works, strict=False):
            total.include(work, count, count * share)
        total.include(self.works[-2], stage.embedding)
        total.include(self.works[-1], stage.head)
        if self.model.cpu_offloading_num_layers:
            total.add("offload", *self._exposed_offload(stage))
        return total

    def _exposed_offload(self, stage: Stage) -> tuple[float, float]:
        """In forward and in backward. The copies of each offloaded layer have one layer's pass to hide behind."""
        layers = sum(stage.layers)
        if not (self.model.cpu_offloading_num_layers and layers):
            return 0.0, 0.0
        share = sum(len(run.layers) for run in layer_runs(self.model, layers) if run.offloaded) / layers
        copies = self._hardware.offload_seconds(self.activations(stage).offloaded)
        works = list(zip(stage.layers, self.works, strict=False))
        forward = share * sum(count * work.forward for count, work in works)
        backward = share * sum(count * (work.backward + work.weight) for count, work in works)
        return max(copies - forward, 0), max(copies - backward, 0)

    def activations(self, stage: Stage) -> Activations:
        """Its `saved` bytes include the tables."""
        if stage not in self._activations:
            self._activations[stage] = self._find_activations(stage)
        return self._activations[stage]

    def most_saved_bytes(self, stage: Stage) -> int:
        """On a rank whose experts are favoured."""
        activations = self.activations(stage)
        return activations.saved + activations.surplus

    def _find_activations(self, stage: Stage) -> Activations:
        share, runs, longest = self._recomputed(stage)
        model = self.model
        split = self.shapes.tp if model.distribute_saved_activations and not model.sequence_parallel else 1
        input_bytes = self.shapes.message_bytes // split
        saved: float = runs * input_bytes
        surplus = 0.0
        deferred = 0
        largest = 0
        scratch = 0
        tables: dict[object, int] = {}
        for count, layer in zip(stage.layers, self._bytes, strict=False):
            if count:
                saved += (1 - share) * count * layer.saved
                surplus += (1 - share) * count * layer.surplus
                deferred += count * layer.deferred
                largest = max(largest, layer.saved + layer.surplus)
                scratch = max(scratch, layer.scratch)
                tables.update(layer.tables)
        saved += sum(tables.values())
        total = Activations(round(saved), round(surplus), deferred, longest * largest + scratch)
        if model.cpu_offloading_num_layers:
            total = self._offload(stage, total, input_bytes, largest)
        if stage.embedding:
            total = total.then(self._bytes[-2])
        if stage.head:
            total = total.then(self._bytes[-1])
        return total

    def _offload(self, stage: Stage, layers: Activations, input_bytes: int, largest: int) -> Activations:
        """What is left on the device of the `layers`' activations. Offloaded layers count as the stage's mean."""
        runs = layer_runs(self.model, sum(stage.layers))
        away = [run for run in runs if run.offloaded]
        if not away:
            return layers
        recomputed = sum(run.recomputed for run in away)
        share = (len(away) - recomputed) / sum(stage.layers)
        counted = list(zip(stage.layers, self._bytes, strict=False))
        offloaded = round(recomputed * input_bytes + share * sum(count * layer.saved for count, layer in counted))
        saved = layers.saved - offloaded
        if not stage.embedding and (input_bytes == self.shapes.message_bytes or not away[0].recomputed):
            saved += self.shapes.message_bytes  # The pipeline keeps a stage's input, for its gradient.
        surplus = layers.surplus - round(share * sum(count * layer.surplus for count, layer in counted))
        scratch = layers.scratch
        if len(runs) - len(away) == 1:  # While a run computes, its neighbour's tensors are on their way.
            scratch += input_bytes if away[-1].recomputed else largest
        return layers._replace(saved=saved, surplus=surplus, scratch=scratch, offloaded=offloaded)
