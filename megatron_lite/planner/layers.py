"""The costs of the parts that stages are made of: each distinct layer, the embedding and the head."""

from __future__ import annotations

import copy
from collections import Counter
from dataclasses import replace

from megatron_lite.architecture.model import BranchSpec, LayerSpec, MTPSpec, model_spec
from megatron_lite.architecture.registry import FEED_FORWARD
from megatron_lite.config import TransformerConfig
from megatron_lite.measuring.sublayer import Point
from megatron_lite.planner.activations import Activations
from megatron_lite.planner.costs import HOST_SHARE_OF_STREAM, PartCosts
from megatron_lite.planner.formulas import Formula, formula_for
from megatron_lite.planner.hardware import Hardware
from megatron_lite.planner.measured import Measured
from megatron_lite.planner.shapes import Shapes
from megatron_lite.planner.timing import PassTimes, Timing
from megatron_lite.tensor_parallel.cross_entropy import chunk_tokens

_LOGIT_PASSES = {"cuda": 3, "cpu": 6}
# Of the host's time to launch a layer's kernels.
_HOST_FORWARD_SHARE = 0.4


class CostModel:
    """Costs one model's parts, under any layout. A `rough` one scales a few measurements, which a search can afford."""

    def __init__(self, model: TransformerConfig, *, rough: bool = False) -> None:
        self.spec = model_spec(model)
        self._rough = rough
        self._branches: dict[BranchSpec, _Branch] = {}
        self._layers = [self._branches_of(layer) for layer in self.spec.distinct_layers]

    def parts(self, timing: Timing) -> list[PartCosts]:
        """Of each of the spec's `distinct_layers`, then of the embedding, and last of the head with any MTP."""
        if len(timing.shapes.model.cp_comm_types()) > 1:
            return self._parts_of_several_comm_types(timing)
        point = _point_of(timing.shapes)
        branches = {branch: branch.known_costs(timing, point) for branch in self._branches.values()}
        layers = [_layer(branches[mixer], branches[feed_forward], timing) for mixer, feed_forward in self._layers]
        head = self._head(timing)
        if mtp := self.spec.mtp:
            depth = self._mtp_depth(mtp, timing).then(head)
            for _ in range(mtp.depths):
                head = head.then(depth)
        return [*layers, self._embedding(timing), head]

    def _parts_of_several_comm_types(self, timing: Timing) -> list[PartCosts]:
        """Layers that differ only in their --cp-comm-type are one part, which costs their mean."""
        model = timing.shapes.model
        by_type = {}
        for comm_type in model.cp_comm_types():
            uniform = copy.copy(model)
            uniform.cp_comm_type = (comm_type,)
            by_type[comm_type] = self.parts(replace(timing, shapes=replace(timing.shapes, model=uniform)))
        counts: list[Counter[str]] = [Counter() for _ in self.spec.distinct_layers]
        for layer, place in enumerate(self.spec.layer_types):
            counts[place][model.cp_comm_type_of(layer)] += 1
        layers = [
            _mean([(by_type[name][place], count / counted.total()) for name, count in counted.items()])
            for place, counted in enumerate(counts)
        ]
        return [*layers, *by_type[model.cp_comm_type_of(model.num_layers - 1)][-2:]]

    def layer(self, layer: LayerSpec, timing: Timing) -> PartCosts:
        """Of any layer, also one outside the stack. To count a block beside the head, join it to that with `then`."""
        mixer, feed_forward = self._branches_of(layer)
        point = _point_of(timing.shapes)
        return _layer(mixer.known_costs(timing, point), feed_forward.known_costs(timing, point), timing)

    def _branches_of(self, layer: LayerSpec) -> tuple[_Branch, _Branch]:
        for branch in layer.branches:
            if branch not in self._branches:
                formula = None if self.spec.adapters else formula_for(branch)  # No formula knows LoRA.
                self._branches[branch] = _Branch(branch, formula, rough=self._rough)
        return self._branches[layer.mixer], self._branches[layer.feed_forward]

    def _embedding(self, timing: Timing) -> PartCosts:
        shapes = timing.shapes
        spec = self.spec.embedding
        work = timing.passes(shapes.tokens * spec.hidden_size, forward=2, backward=3, kernels=4)
        if spec.multiplier != 1 or spec.times_sqrt_width:
            work.include(_multiplying(timing))
        work.include(timing.dropout(shapes.stream * spec.hidden_size))
        work.add("TP", *timing.row_collectives())
        return PartCosts(work, Activations(scratch=3 * shapes.whole_bytes))

    def _mtp_depth(self, spec: MTPSpec, timing: Timing) -> PartCosts:
        """One depth of multi-token prediction, up to its final norm. From there on it costs what the head does."""
        shapes = timing.shapes
        model = shapes.model
        costs = self._embedding(timing).then(_mtp_projection(spec, timing)).then(self.layer(spec.layer, timing))
        if not model.recomputes_mtp:
            return costs
        work = PassTimes()
        work.include(costs.work, recomputed=1)
        whole = costs.activations
        split = shapes.tp if model.distribute_saved_activations and not model.sequence_parallel else 1
        scratch = whole.scratch + whole.saved + whole.surplus
        activations = whole._replace(saved=shapes.input_bytes // split, surplus=0, scratch=scratch)
        return costs._replace(work=work, activations=activations)

    def _head(self, timing: Timing) -> PartCosts:
        """The final norm, and the projection with its loss."""
        shapes = timing.shapes
        spec = self.spec.head
        work = timing.passes(shapes.stream * shapes.model.hidden_size, forward=2, backward=5, kernels=2)
        if spec.multiplier != 1:
            work.include(_multiplying(timing))
        saved = shapes.message_bytes + shapes.statistics_bytes(spec.norm, shapes.stream)
        if spec.scalar:  # One more pass over the stream, which it keeps.
            work.include(_multiplying(timing))
            return PartCosts(work, Activations(saved=saved + shapes.message_bytes))
        return PartCosts(work, Activations(saved=saved)).then(loss_costs(timing))


def loss_costs(timing: Timing) -> PartCosts:
    """The fused projection and cross-entropy. It finds both its gradients in forward, a chunk of tokens at a time."""
    shapes = timing.shapes
    hardware = timing.hardware
    most_rows = chunk_tokens(shapes.tokens, shapes.vocabulary, hardware.device)
    chunks = -(-shapes.tokens // most_rows)
    rows = shapes.tokens / chunks
    row_bytes = shapes.vocabulary * shapes.size
    work = PassTimes()
    work.add("GEMMs", chunks * sum(timing.linear(rows, shapes.model.hidden_size, shapes.vocabulary, is_head=True)))
    work.add("elementwise", chunks * hardware.memory_seconds(_LOGIT_PASSES[hardware.device] * rows * row_bytes, 4))
    statistics = hardware.transfer_seconds("all_gather", 12 * rows * shapes.tp, shapes.tp)
    work.add("TP", chunks * statistics + sum(timing.row_collectives()))
    scratch = 2 * shapes.whole_bytes + most_rows * row_bytes
    return PartCosts(work, Activations(saved=shapes.input_bytes, scratch=scratch))


def _mtp_projection(spec: MTPSpec, timing: Timing) -> PartCosts:
    """Two norms, and a column-parallel layer from their joined results, whose output is gathered."""
    shapes = timing.shapes
    width = shapes.model.hidden_size
    work = timing.passes(2 * shapes.stream * width, forward=4, backward=5, kernels=3)
    work.add("GEMMs", *timing.linear(shapes.tokens, 2 * width, width // shapes.tp))
    gather = timing.hardware.transfer_seconds("all_gather", shapes.whole_bytes, shapes.tp)
    if shapes.model.sequence_parallel:
        work.add("TP", 3 * gather, 3 * gather, 2 * gather)
    else:
        work.add("TP", gather, 4 * gather)
    joined = 2 * shapes.input_bytes
    saved = shapes.message_bytes + shapes.input_bytes + 2 * shapes.statistics_bytes(spec.norm, shapes.stream) + joined
    # The embedding's gradient waits for the weight pass too.
    deferred = joined + shapes.whole_bytes // shapes.tp + shapes.whole_bytes
    return PartCosts(work, Activations(saved=saved, deferred=deferred, scratch=4 * shapes.whole_bytes))


def _mean(shares: list[tuple[PartCosts, float]]) -> PartCosts:
    """Of one layer's costs, by shares that sum to 1. The scratch is the largest."""
    work = PassTimes()
    for costs, share in shares:
        work.include(costs.work, share)
    first = shares[0][0]
    activations = first.activations._replace(
        saved=round(sum(share * costs.activations.saved for costs, share in shares)),
        scratch=max(costs.activations.scratch for costs, _ in shares),
    )
    return first._replace(work=work, activations=activations)


def _point_of(shapes: Shapes) -> Point:
    return Point.of(shapes.model, shapes.seq_length, shapes.batch, shapes.device)


def _multiplying(timing: Timing) -> PassTimes:
    return timing.passes(timing.shapes.stream * timing.shapes.model.hidden_size, forward=2, backward=2, kernels=1)


def _layer(mixer: PartCosts, feed_forward: PartCosts, timing: Timing) -> PartCosts:
    work, activations, host_us, collectives = mixer.then(feed_forward)
    hardware = timing.hardware
    if hardware.device == "cuda":  # A pass is no faster than the host can launch it.
        forward = 1e-6 * (_HOST_FORWARD_SHARE * host_us + collectives[0] * hardware.host_collective_us)
        backward = 1e-6 * ((1 - _HOST_FORWARD_SHARE) * host_us + collectives[1] * hardware.host_collective_us)
        work.add("host", max(forward - work.forward, 0), max(backward - work.backward - work.weight, 0))
    # The stream's gradient, and a sublayer's before and after its collective.
    scratch = activations.scratch + 3 * timing.shapes.whole_bytes
    return PartCosts(work, activations._replace(scratch=scratch), host_us, collectives)


class _Branch:
    """A sublayer with its norms and its sum into the stream."""

    def __init__(self, spec: BranchSpec, formula: Formula | None, *, rough: bool) -> None:
        self._spec = spec
        self._formula = formula
        self._measured = Measured(spec, rough=rough)
        self._recompute_name = spec.kind.module.recompute_name or ""
        self._known: dict[tuple[Point, Hardware], PartCosts] = {}

    def known_costs(self, timing: Timing, point: Point) -> PartCosts:
        """Many layouts look the same to a branch: a mixer, for one, cannot tell how the experts are shared out."""
        key = point.seen_by(self._spec), timing.hardware
        if key not in self._known:
            self._known[key] = self.costs(timing)
        return self._known[key]

    def costs(self, timing: Timing) -> PartCosts:
        shapes = timing.shapes
        is_made_again = self._spec.norm_before is not None and shapes.model.recomputes("layernorm")
        kept_input = 0 if is_made_again else shapes.input_bytes
        if self._formula is None:
            inner = self._measured.costs(timing)
        else:
            inner = self._formula(self._spec.sublayer, timing, kept_input)

        work, host_us = self._around(timing)
        activations = inner.activations
        recomputed = shapes.model.recomputes(self._recompute_name)
        work.include(inner.work, recomputed=recomputed)
        forward, backward = inner.collectives
        if recomputed:
            backward += forward
            scratch = activations.scratch + activations.saved + activations.surplus
            activations = activations._replace(saved=kept_input, surplus=0, scratch=scratch)
        activations = activations._replace(saved=activations.saved + self._saved_by_norms(shapes))
        return PartCosts(work, activations, host_us + inner.host_us, (forward, backward))

    def _around(self, timing: Timing) -> tuple[PassTimes, float]:
        """The time of all but the sublayer, and the host's."""
        spec = self._spec
        model = timing.shapes.model
        elements = timing.shapes.stream * model.hidden_size
        work = timing.dropout(elements)
        # The first sum is a part of the second norm's kernel, unless there is a bias or a mask to apply.
        if model.add_bias_linear or model.hidden_dropout:
            work.include(timing.passes(elements, forward=3, backward=2, kernels=1))
        elif spec.role == FEED_FORWARD or spec.norm_before is None:
            work.include(timing.passes(elements, forward=3, backward=0, kernels=1))
        more_kernels = 0
        if spec.norm_before is None:
            more_kernels -= 2
        else:
            norm = timing.passes(elements, forward=3, backward=4, kernels=1)
            work.include(norm, recomputed=model.recomputes("layernorm"))
        if spec.norm_after is not None:
            work.include(timing.passes(elements, forward=2, backward=3, kernels=1))
            more_kernels += 2
        if spec.multiplier != 1:
            work.include(_multiplying(timing))
            more_kernels += 2
        hardware = timing.hardware
        return work, HOST_SHARE_OF_STREAM / 2 * hardware.host_dense_layer_us + more_kernels * hardware.host_kernel_us

    def _saved_by_norms(self, shapes: Shapes) -> int:
        before = self._spec.norm_before
        after = self._spec.norm_after
        total = 0
        if before is not None:
            total += shapes.message_bytes + shapes.statistics_bytes(before, shapes.stream)
        if after is not None:
            total += shapes.input_bytes + shapes.statistics_bytes(after, shapes.stream)
        return total
