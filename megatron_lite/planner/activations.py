"""The bytes that a micro-batch's forward pass keeps for backward, term by term as the layers save them."""

from __future__ import annotations

import math
from typing import NamedTuple

from megatron_lite.planner.shapes import Shapes
from megatron_lite.tensor_parallel.cross_entropy import chunk_tokens

_INDEX_BYTES = 8
# Routing is never even. A rank's experts may get this many times their share of the tokens, in every layer at once.
EXPERT_LOAD_ALLOWED = 1.25


class Activations(NamedTuple):
    """`dense` and `moe` are a layer's, before full recompute. `scratch` is the most that is needed for a moment.

    `moe_surplus` is what an MoE layer keeps beyond `moe` on a rank whose experts are favoured. `dense_deferred` and
    `moe_deferred` are what a layer keeps for a deferred weight pass, on such a rank and whatever is recomputed.
    """

    dense: int
    moe: int
    kept_input: int
    rotary: int
    head: int
    scratch: int
    head_scratch: int
    moe_surplus: int
    dense_deferred: int
    moe_deferred: int

    @classmethod
    def of(cls, shapes: Shapes, device: str) -> Activations:
        model, size = shapes.model, shapes.size
        shared = 2 * _norm(shapes) + _normed(shapes) + _attention(shapes)
        dense = shared + _mlp(shapes)
        moe = moe_surplus = most_rows = 0
        if model.num_moe_experts:
            load = EXPERT_LOAD_ALLOWED if model.expert_model_parallel_size > 1 else 1
            most_rows = math.ceil(load * shapes.expert_rows)
            moe = shared + _moe(shapes, shapes.expert_rows)
            moe_surplus = shared + _moe(shapes, most_rows) - moe
        split = shapes.tp if model.distribute_saved_activations and not model.sequence_parallel else 1
        whole = shapes.tokens * model.hidden_size * size
        widest = max(shapes.tokens * model.ffn_hidden_size // shapes.tp, shapes.tokens * shapes.query) * size
        scores = shapes.tokens * shapes.heads * shapes.seq_length * shapes.unfused
        keys = 4 * shapes.batch * shapes.seq_length * shapes.key * size * (model.context_parallel_size > 1)
        rows = most_rows * model.hidden_size * size
        expert_width = most_rows * model.moe_ffn_hidden_size // model.expert_tensor_parallel_size * size
        if keys and device == "cuda" and shapes.query > shapes.key:
            # FlashAttention's backward holds dK and dV for each query head.
            keys += 2 * shapes.batch * shapes.seq_length * shapes.query * size
        logits = chunk_tokens(shapes.tokens, shapes.vocabulary, device) * shapes.vocabulary * size
        return cls(
            dense,
            moe,
            kept_input=shapes.message_bytes // split,
            rotary=shapes.tokens // shapes.batch * model.rotary_channels * shapes.precise_size,
            head=_norm(shapes) + shapes.stream * model.hidden_size * size,
            scratch=3 * whole + max(3 * widest, 2 * rows + 3 * expert_width, 2 * scores * shapes.precise_size + keys),
            head_scratch=2 * whole + logits,
            moe_surplus=moe_surplus,
            dense_deferred=_deferred_attention(shapes) + _deferred_mlp(shapes, model.ffn_hidden_size),
            moe_deferred=_deferred_attention(shapes) + _deferred_moe(shapes, most_rows),
        )


def _norm(shapes: Shapes) -> int:
    statistics = 1 if shapes.model.normalization == "RMSNorm" else 2
    return shapes.message_bytes + shapes.stream * statistics * shapes.precise_size


def _normed(shapes: Shapes) -> int:
    """A column-parallel layer's input. Under SP it keeps only the shard."""
    return 0 if shapes.model.recomputes("layernorm") else shapes.stream * shapes.model.hidden_size * shapes.size


def _attention(shapes: Shapes) -> int:
    model, tokens = shapes.model, shapes.tokens
    total = tokens * (2 * shapes.query + 2 * shapes.key) * shapes.size
    if model.qk_layernorm:
        rotated = shapes.query + shapes.key
        statistics = rotated // model.kv_channels * (1 if model.normalization == "RMSNorm" else 2)
        total += tokens * (rotated * shapes.size + statistics * shapes.precise_size)
    if not model.recomputes("core_attn"):
        total += tokens * shapes.heads * (shapes.seq_length * shapes.size if shapes.unfused else shapes.precise_size)
    return total


def _feed_forward(shapes: Shapes, rows: int, width: int, recomputed: str) -> int:
    """The activation's input, and unless it is `recomputed`, its output."""
    return rows * width * shapes.size * (1 + shapes.model.gated_linear_unit + (not shapes.model.recomputes(recomputed)))


def _mlp(shapes: Shapes) -> int:
    model = shapes.model
    if model.recomputes("mlp"):
        return _normed(shapes)
    return _normed(shapes) + _feed_forward(shapes, shapes.tokens, model.ffn_hidden_size // shapes.tp, "mlp_act")


def _moe(shapes: Shapes, received: int) -> int:
    """The rank sends `shapes.expert_rows` rows to the experts, and its own experts get `received`."""
    model, rows, routed = shapes.model, shapes.expert_rows, shapes.tokens // shapes.tp
    if model.recomputes("moe"):
        return _normed(shapes)
    width, experts = model.moe_ffn_hidden_size // model.expert_tensor_parallel_size, model.num_moe_experts or 0
    # The router's input, the rows before and after the experts, and where each row goes.
    total = (routed + rows + received) * model.hidden_size * shapes.size + _feed_forward(
        shapes, received, width, "moe_act"
    )
    total += rows * (2 * _INDEX_BYTES + shapes.precise_size) + routed * experts * shapes.precise_size
    if shared := model.moe_shared_expert_intermediate_size:
        total += _normed(shapes) * (routed != shapes.stream)
        if not model.recomputes("shared_experts"):
            total += _feed_forward(shapes, shapes.tokens, shared // shapes.tp, "mlp_act")
    return total


# A deferred weight pass holds each linear's input and its output's gradient.


def _deferred_attention(shapes: Shapes) -> int:
    stream = (shapes.stream + shapes.tokens) * shapes.model.hidden_size
    return (stream + shapes.tokens * 2 * (shapes.query + shapes.key)) * shapes.size


def _deferred_between_linears(shapes: Shapes, rows: int, width: int, recomputed: str) -> int:
    """A recomputed activation leaves its input in its output's place, and under a gate that is twice as wide."""
    wide = 2 * width if shapes.model.gated_linear_unit else width
    kept = wide if shapes.model.recomputes(recomputed) else width
    return rows * (wide + kept) * shapes.size


def _deferred_mlp(shapes: Shapes, width: int) -> int:
    stream = (shapes.stream + shapes.tokens) * shapes.model.hidden_size * shapes.size
    return stream + _deferred_between_linears(shapes, shapes.tokens, width // shapes.tp, "mlp_act")


def _deferred_moe(shapes: Shapes, received: int) -> int:
    model, routed = shapes.model, shapes.tokens // shapes.tp
    width = model.moe_ffn_hidden_size // model.expert_tensor_parallel_size
    total = (routed + 2 * received) * model.hidden_size * shapes.size
    total += _deferred_between_linears(shapes, received, width, "moe_act")
    if model.moe_shared_expert_intermediate_size:
        total += _deferred_mlp(shapes, model.moe_shared_expert_intermediate_size)
    return total
