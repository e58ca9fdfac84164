"""The costs of the mixer `attention`."""

from __future__ import annotations

import math

from megatron_lite.architecture.kinds.attention import AttentionSpec
from megatron_lite.measuring.trace import UNFUSED, AttentionShape, attention_kernel
from megatron_lite.planner.activations import Activations
from megatron_lite.planner.costs import HOST_SHARE_OF_ATTENTION, PartCosts
from megatron_lite.planner.shapes import Shapes
from megatron_lite.planner.timing import Timing

ANY_VALUE: dict[type, set[str]] = {
    AttentionSpec: {"heads", "kv_heads", "head_size", "qkv_bias", "output_bias", "scale", "window", "rotary"}
}
SOME_VALUES = {"qk_norm": ("head",), "softmax_type": ("vanilla",)}


def costs(spec: AttentionSpec, timing: Timing, kept_input: int) -> PartCosts:
    shapes = timing.shapes
    shape = _shape_of(spec, shapes)
    query = shape.heads * spec.head_size
    width = query + 2 * shape.kv_heads * spec.head_size
    # With more ranks than KV heads, each projects a slice of one, and an all-to-all completes it.
    projected = (spec.heads + 2 * spec.kv_heads) * spec.head_size // shapes.tp

    work = timing.column_then_row(projected, query)
    copies = 0 if spec.rotary is None else 1
    if spec.qk_norm:
        copies += 2
    kernels = max(copies, 1)
    work.include(timing.passes(shapes.tokens * width, forward=2 * copies, backward=2 * kernels, kernels=kernels))
    recomputed = shapes.model.recomputes("core_attn")
    by_heads = _split_by_heads(shape, shapes)
    work.include(timing.attention(by_heads or shape), recomputed=recomputed)
    if by_heads is not None:
        work.include(timing.head_exchange(_exchanged_elements(by_heads)), recomputed=recomputed)
        work.include(timing.head_exchange(shapes.tokens * query))

    forward, backward = timing.collectives_of_column_then_row()
    if projected < width:
        nbytes = shapes.tokens * (width - query) * shapes.size
        exchange = timing.hardware.transfer_seconds("all_to_all", nbytes, shapes.tp)
        work.add("TP", exchange, exchange)
        work.include(timing.passes(shapes.tokens * width, forward=2, backward=2, kernels=2))
        forward += 1
        backward += 1
    if by_heads is not None:
        forward += 2
        backward += 3 if recomputed else 2
    elif shape.cp > 1:
        calls = shape.cp - 1 if shape.ring else 1
        forward += calls
        backward += calls * (3 if recomputed else 2)
    host_us = HOST_SHARE_OF_ATTENTION * timing.hardware.host_dense_layer_us + timing.fp8_host_us_of_column_then_row()
    return PartCosts(work, _activations(spec, shapes, shape, kept_input), host_us, (forward, backward))


def _shape_of(spec: AttentionSpec, shapes: Shapes) -> AttentionShape:
    model = shapes.model
    drops = model.attention_dropout > 0
    ring = model.context_parallel_size > 1 and model.cp_comm_type_of(0) == "p2p"
    return AttentionShape(
        seq_length=shapes.seq_length,
        batch=shapes.batch,
        cp=model.context_parallel_size,
        heads=spec.heads // shapes.tp,
        kv_heads=max(spec.kv_heads // shapes.tp, 1),
        head_size=spec.head_size,
        value_size=spec.head_size,
        size=shapes.size,
        window=spec.window,
        kernel=attention_kernel(shapes.device, fused=model.fused_attention, drops=drops, capped=False, ring=ring),
        drops=drops,
        ring=ring,
    )


def _split_by_heads(shape: AttentionShape, shapes: Shapes) -> AttentionShape | None:
    """Under a2a, what the kernel gets: whole sequences of some heads."""
    if shape.cp == 1 or shapes.model.cp_comm_type_of(0) != "a2a":
        return None
    kv_heads = math.lcm(shape.kv_heads, shape.cp) // shape.cp
    return shape._replace(cp=1, heads=shape.heads // shape.cp, kv_heads=kv_heads)


def _exchanged_elements(by_heads: AttentionShape) -> int:
    """Of the queries, keys and values."""
    return by_heads.tokens * by_heads.heads * by_heads.head_size + by_heads.shard_elements


def _activations(spec: AttentionSpec, shapes: Shapes, shape: AttentionShape, kept_input: int) -> Activations:
    of_one_head = shapes.tokens * spec.head_size * shapes.size
    rotated_heads = shape.heads + shape.kv_heads
    vectors = 2 * rotated_heads * of_one_head  # Q, K, V and the result.
    saved = kept_input + vectors
    if spec.qk_norm:
        saved += rotated_heads * of_one_head + shapes.statistics_bytes(spec.norm, shapes.tokens * rotated_heads)
    if not shapes.model.recomputes("core_attn"):
        for_each_query = shapes.seq_length * shapes.size if shape.kernel == UNFUSED else shapes.precise_size
        saved += shapes.tokens * shape.heads * for_each_query
    scratch = shape.scratch_bytes(shapes.device)
    if by_heads := _split_by_heads(shape, shapes):
        exchanged = _exchanged_elements(by_heads) * shapes.size
        scratch = by_heads.scratch_bytes(shapes.device) + exchanged
        # The kernel keeps the repeated KV heads, and its result before that goes back to its tokens' ranks.
        more = exchanged - 2 * shape.kv_heads * of_one_head
        if shapes.model.recomputes("core_attn"):
            scratch += exchanged + shape.heads * of_one_head
        else:
            saved += more
    tables = []
    if spec.rotary is not None:
        tables.append((spec.rotary, shapes.tokens // shapes.batch * spec.rotary.channels * shapes.precise_size))
    return Activations(
        saved=saved,
        # A deferred weight pass holds each linear's input and its output's gradient.
        deferred=shapes.input_bytes + shapes.whole_bytes + vectors,
        scratch=3 * shape.heads * of_one_head + scratch,
        tables=tuple(tables),
    )
