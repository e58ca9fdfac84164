"""The costs of the feed-forward `moe`."""

from __future__ import annotations

import math

from megatron_lite.architecture.kinds.moe import MoESpec, RouterSpec
from megatron_lite.planner.activations import Activations
from megatron_lite.planner.costs import PartCosts, host_us_of_experts
from megatron_lite.planner.formulas import mlp
from megatron_lite.planner.shapes import Shapes
from megatron_lite.planner.timing import PassTimes, Timing

ANY_VALUE: dict[type, set[str]] = {
    MoESpec: {"router", "expert", "shared"},
    RouterSpec: {"experts", "topk", "sigmoid", "pre_softmax", "scale", "balancing_bias"},
}

_INDEX_BYTES = 8
_ROUTING_KERNELS = 16


def costs(spec: MoESpec, timing: Timing, kept_input: int) -> PartCosts:
    shapes = timing.shapes
    model = shapes.model
    hardware = timing.hardware
    # What the rank sends to the experts, and what its own experts get when loads are even.
    rows = shapes.tokens // shapes.tp * spec.router.topk * model.expert_tensor_parallel_size
    ranks = model.expert_model_parallel_size * model.expert_tensor_parallel_size

    work = _experts_work(spec, timing, rows)
    even = _routed_activations(spec, shapes, rows, received=rows)
    most = _routed_activations(spec, shapes, rows, received=math.ceil(shapes.expert_load * rows))
    activations = most._replace(saved=even.saved, surplus=most.saved - even.saved)
    forward = 0
    backward = 0
    shared_work = PassTimes()
    if spec.shared:
        # Under SP, or without TP, the router keeps the same input already.
        is_kept = model.sequence_parallel or shapes.tp == 1
        shared_work, shared, _, (forward, backward) = mlp.costs(spec.shared, timing, 0 if is_kept else kept_input)
        recomputed = model.recomputes("shared_experts")
        work.include(shared_work, recomputed=recomputed)
        if recomputed:
            backward += forward
            shared = shared._replace(saved=0 if is_kept else kept_input)
        activations = activations.then(shared)

    if ranks > 1:  # The counts, and the rows there and back. The shared expert runs beside the way back.
        exchange = hardware.transfer_seconds("all_to_all", rows * spec.hidden_size * shapes.size, ranks)
        work.add("EP", hardware.transfer_seconds("all_to_all", 0, ranks) + exchange, exchange)
        exposed = hardware.exposed_seconds
        work.add("EP", exposed(exchange, shared_work.forward), exposed(exchange, shared_work.backward))
        forward += 3
        backward += 2
    if shapes.tp > 1 and not model.sequence_parallel:
        gather = hardware.transfer_seconds("all_gather", shapes.whole_bytes, shapes.tp)
        work.add("TP", gather, gather)
        forward += 1
        backward += 1
    balances = model.moe_aux_loss_coeff and model.moe_router_load_balancing_type != "none"
    if balances and shapes.tp * model.context_parallel_size > 1:
        forward += 1
    local_experts = spec.router.experts // model.expert_model_parallel_size
    host_us = host_us_of_experts(hardware) + timing.fp8_host_us(forward=2, backward=2, experts=local_experts)
    if spec.shared:
        host_us += timing.fp8_host_us_of_column_then_row()
    return PartCosts(work, activations, host_us, (forward, backward))


def _experts_work(spec: MoESpec, timing: Timing, rows: int) -> PassTimes:
    model = timing.shapes.model
    hidden = spec.hidden_size
    width = spec.expert.width // model.expert_tensor_parallel_size
    experts = spec.router.experts // model.expert_model_parallel_size
    work = PassTimes()
    work.include(mlp.activation_work(spec.expert, timing, rows * width), recomputed=model.recomputes("moe_act"))
    for inputs, outputs in ((hidden, len(spec.expert.input_parts) * width), (width, hidden)):
        work.add("GEMMs", *(experts * seconds for seconds in timing.linear(rows / experts, inputs, outputs)))
    # Rows that come from several ranks to several experts are sorted again.
    sorts = 2 if model.expert_model_parallel_size * model.expert_tensor_parallel_size > 1 and experts > 1 else 1
    work.include(timing.passes(rows * hidden, forward=4 * sorts, backward=4 * sorts + 1, kernels=_ROUTING_KERNELS))
    return work


def _routed_activations(spec: MoESpec, shapes: Shapes, sent: int, *, received: int) -> Activations:
    routed = shapes.tokens // shapes.tp
    row_bytes = spec.hidden_size * shapes.size
    width = spec.expert.width // shapes.model.expert_tensor_parallel_size
    recomputed = shapes.model.recomputes("moe_act")
    inner = mlp.between_linears(spec.expert, received * width * shapes.size, recomputed=recomputed)
    # Where each row goes, and the router's scores.
    routing = sent * (2 * _INDEX_BYTES + shapes.precise_size) + routed * spec.router.experts * shapes.precise_size
    return Activations(
        # The router's input, and the rows before and after the experts.
        saved=(routed + received + sent) * row_bytes + inner.saved + routing,
        deferred=(routed + 2 * received) * row_bytes + inner.deferred,
        scratch=2 * received * row_bytes + inner.scratch,
    )
