"""The costs of any kind of sublayer, from a trace of its module."""

from __future__ import annotations

import math
from itertools import accumulate

from megatron_lite.architecture.model import BranchSpec
from megatron_lite.architecture.registry import FEED_FORWARD
from megatron_lite.measuring.sublayer import Point, measure_sublayer
from megatron_lite.measuring.trace import BACKWARD, FORWARD, WEIGHT, Attend, Collective, Launch, SublayerTrace
from megatron_lite.planner.activations import Activations
from megatron_lite.planner.costs import PartCosts, host_us_of_experts
from megatron_lite.planner.meshes import divisors
from megatron_lite.planner.shapes import Shapes
from megatron_lite.planner.timing import PassTimes, Timing

_CAUSES = {"tp": "TP", "cp": "CP", "etp": "EP", "ep": "EP"}
# What a call of attention takes the host, in plain kernels.
_KERNELS_OF_ATTENTION = 3


class Measured:
    """Costs one branch of one model under many layouts.

    Where it is `rough`, it measures few points and scales them to the rest: one sample to any micro-batch, and one
    number of ranks that share out the experts to any other. A feed-forward treats each token on its own, so its whole
    sequence is scaled to a CP rank's share too.
    """

    def __init__(self, branch: BranchSpec, *, rough: bool) -> None:
        self._branch = branch
        self._rough = rough
        self._traces: dict[Point, SublayerTrace] = {}

    def costs(self, timing: Timing) -> PartCosts:
        shapes = timing.shapes
        wanted = Point.of(shapes.model, shapes.seq_length, shapes.batch, shapes.device).seen_by(self._branch)
        point = self._point_near(wanted, shapes)
        trace = self._trace(shapes, point)
        scale = wanted.batch / point.batch * point.cp / wanted.cp
        work, kernels = _time(trace, timing, point, scale=scale, expert_share=point.ep / wanted.ep)
        phases = [call.phase for call in trace.collectives if _ranks(call, shapes) > 1]
        collectives = phases.count(FORWARD), len(phases) - phases.count(FORWARD)

        extra_load = shapes.expert_load - 1
        table = getattr(self._branch.sublayer, "rotary", self._branch.sublayer)
        activations = Activations(
            saved=round(scale * trace.saved),
            surplus=round(scale * extra_load * trace.saved_by_experts),
            deferred=round(scale * (trace.deferred + extra_load * trace.deferred_by_experts)),
            # The layer counts the gradient that comes in.
            scratch=max(round(scale * trace.scratch * self._load(shapes)) - shapes.input_bytes, 0),
            tables=((table, trace.shared),),
        )
        host_us = kernels * timing.hardware.host_kernel_us
        if self._branch.sublayer.has_experts:
            host_us = max(host_us, host_us_of_experts(timing.hardware))
        host_us += _fp8_host_us(trace, timing, expert_share=point.ep / wanted.ep)
        return PartCosts(work, activations, host_us, collectives)

    def _load(self, shapes: Shapes) -> float:
        return shapes.expert_load if self._branch.sublayer.has_experts else 1

    def _point_near(self, point: Point, shapes: Shapes) -> Point:
        if not self._rough:
            return point
        cp = 1 if self._branch.role == FEED_FORWARD else point.cp
        if not self._branch.sublayer.has_experts:
            return point._replace(batch=1, cp=cp)
        fewest_that_exchange = divisors(shapes.model.num_moe_experts or 1)[:2][-1]
        # Overlap would change only a shared expert's time, and that by little.
        return point._replace(batch=1, cp=cp, ep=fewest_that_exchange, tp_comm_overlap=False)

    def _trace(self, shapes: Shapes, point: Point) -> SublayerTrace:
        if point not in self._traces:
            self._traces[point] = measure_sublayer(shapes.model, self._branch, point)
        return self._traces[point]


def _time(
    trace: SublayerTrace, timing: Timing, point: Point, *, scale: float, expert_share: float
) -> tuple[PassTimes, int]:
    """Also how many kernels the host launches. The rank has `scale` times the trace's tokens."""
    hardware = timing.hardware
    work = PassTimes()
    kernels = 0
    compute = []
    for step in trace.steps:
        seconds = 0.0
        if isinstance(step, Launch):
            kernels += 1
            weight_bytes = step.weight_bytes * expert_share if step.experts else step.weight_bytes
            seconds = hardware.memory_seconds(scale * step.nbytes + weight_bytes, max(step.experts * expert_share, 1))
            if step.products:
                flops = scale * sum(product.flops for product in step.products)
                seconds += flops / (hardware.peak_flops(step.itemsize) * hardware.gemm_efficiency)
            _add(work, step.phase, "GEMMs" if step.products else "elementwise", seconds)
        elif isinstance(step, Attend):
            kernels += _KERNELS_OF_ATTENTION
            seconds = _add_attention(work, step, timing, batch=step.shape.batch * timing.shapes.batch // point.batch)
        compute.append(seconds)

    _add_collectives(work, trace, timing, list(accumulate(compute)), scale=scale)
    return work, kernels


def _fp8_host_us(trace: SublayerTrace, timing: Timing, *, expert_share: float) -> float:
    """The trace is of 16-bit products. Each one with a weight is taken to run in FP8."""
    total = 0.0
    for step in trace.steps if timing.shapes.model.fp8 else ():
        if isinstance(step, Launch) and step.products and step.weight_bytes:
            total += timing.fp8_host_us(
                forward=step.phase == FORWARD, backward=step.phase == BACKWARD, experts=step.experts * expert_share
            )
    return total


def _add_collectives(
    work: PassTimes, trace: SublayerTrace, timing: Timing, elapsed: list[float], *, scale: float
) -> None:
    """`elapsed` is the compute time up to each step. A group runs its calls in turn, so a kernel hides only one."""
    busy_until: dict[tuple[str, ...], float] = {}
    for place, call in enumerate(trace.steps):
        if not isinstance(call, Collective) or call.in_attention:
            continue
        seconds = _transfer_seconds(call, timing, scale)
        start = max(elapsed[place], busy_until.get(call.axes, 0))
        beside = max(elapsed[place + call.hidden_by] - start, 0)
        busy_until[call.axes] = start + min(seconds, beside)
        _add(work, call.phase, _CAUSES.get(call.axes[0], "DP"), timing.hardware.exposed_seconds(seconds, beside))


def _add(work: PassTimes, phase: str, cause: str, seconds: float) -> None:
    if phase == FORWARD:
        work.add(cause, forward=seconds)
    elif phase == WEIGHT:
        work.add(cause, weight=seconds)
    else:
        work.add(cause, backward=seconds)


def _add_attention(work: PassTimes, step: Attend, timing: Timing, *, batch: int) -> float:
    both = timing.attention(step.shape._replace(batch=batch))
    seconds = both.backward if step.is_gradient else both.forward
    for cause, total in both.causes.items():
        _add(work, step.phase, cause, seconds * total / both.total)
    return seconds


def _ranks(call: Collective, shapes: Shapes) -> int:
    model = shapes.model
    sizes = {
        "tp": shapes.tp,
        "cp": model.context_parallel_size,
        "etp": model.expert_tensor_parallel_size,
        "ep": model.expert_model_parallel_size,
    }
    return math.prod(sizes.get(axis, 1) for axis in call.axes)


def _transfer_seconds(call: Collective, timing: Timing, scale: float) -> float:
    shapes = timing.shapes
    stride = {"cp": shapes.tp, "ep": shapes.model.expert_tensor_parallel_size}.get(call.axes[0], 1)
    op = "send" if call.op == "exchange" else call.op
    return timing.hardware.transfer_seconds(op, scale * call.nbytes, _ranks(call, shapes), stride)
