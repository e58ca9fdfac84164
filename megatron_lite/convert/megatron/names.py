"""Megatron's names for weights, and how its fused weights divide into our logical tensors.

A *weight* here is one of Megatron's fused matrices or vectors, whole, for one layer and one expert.
Its name is that of our logical tensor without the part: `decoder.layers.3.mlp.experts.5.linear_fc1.weight`.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from megatron_lite.config import TransformerConfig
from megatron_lite.convert.megatron.archive import DiskTensor
from megatron_lite.layout import Box
from megatron_lite.models import logical_tensors

EMBEDDING = "embedding.word_embeddings.weight"
HEAD = "output_layer.weight"

SHARED_GATE = ".shared_expert_gate.weight"
THEIR_SHARED_GATE = ".shared_experts.gate_weight"

# Transformer Engine fuses each norm into the next linear. torch_dist uses these names for every spec.
FUSED_NORMS = {
    "input_layernorm.": "self_attention.linear_qkv.layer_norm_",
    "pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_",
}

# Applied in order.
_RENAMES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"^((module|model)\.)+", ""),
        # Models from before megatron-core
        (r"^language_model\.(encoder|transformer)\.", "decoder."),
        (r"^language_model\.", ""),
        (r"^word_embeddings_for_head\.", "output_layer."),
        (r"\.final_norm\.", ".final_layernorm."),
        (r"\.input_norm\.", ".input_layernorm."),
        (r"\.post_attention_(layer)?norm\.", ".pre_mlp_layernorm."),
        (r"\.attention\.", ".self_attention."),
        (r"\.(query_key_value|layernorm_qkv)\.", ".linear_qkv."),
        (r"\.self_attention\.(dense|proj)\.", ".self_attention.linear_proj."),
        (r"\.dense_h_to_4h\.", ".linear_fc1."),
        (r"\.dense_4h_to_h\.", ".linear_fc2."),
        (r"\.layernorm_mlp\.layer_norm_", ".pre_mlp_layernorm."),
        (r"\.layernorm_mlp\.(fc[12])_", r".mlp.linear_\1."),
        # Transformer Engine
        *((re.escape(fused), plain) for plain, fused in FUSED_NORMS.items()),
        (r"\.experts\.(linear_fc[12]\.(?:weight|bias))(\d+)$", r".experts.\2.\1"),
        (re.escape(THEIR_SHARED_GATE), SHARED_GATE),
        # Experts, numbered or stacked
        (r"\.experts\.(local_)?experts\.", ".experts."),
    )
]
_NOT_WEIGHTS = re.compile(r"_extra_state|\.inv_freq$|\.local_tokens_per_expert$")
_PART = re.compile(r"\.(query|key|value|gate|up)(?=\.(weight|bias)$)")
LAYER = re.compile(r"(?<=^decoder\.layers\.)\d{1,9}(?=\.)")
EXPERT = re.compile(r"(?<=\.mlp\.experts\.)\d{1,9}(?=\.)")


def weight_name(key: str) -> str | None:
    """Our spelling of one of Megatron's keys, its numbers unchanged. None if it is not a weight."""
    if _NOT_WEIGHTS.search(key):
        return None
    for pattern, replacement in _RENAMES:
        key = pattern.sub(replacement, key)
    return key


@dataclass(frozen=True)
class Piece:
    """The part of a weight that begins at `start`."""

    start: tuple[int, ...]
    tensor: DiskTensor

    @property
    def box(self) -> Box:
        return Box.whole(self.tensor.shape).at(self.start)


Pieces = dict[str, dict[tuple[int, ...], Piece]]
"""By weight and by start, so that replicas count once."""


@dataclass
class Weight:
    """Its rows are `groups` equal runs, and each run holds an equal share of every part, in order.

    Attributes:
        parts: The shapes of its logical tensors, by name.
    """

    groups: int
    parts: dict[str, tuple[int, ...]] = field(default_factory=dict)

    @property
    def shape(self) -> tuple[int, ...]:
        shapes = list(self.parts.values())
        return (sum(shape[0] for shape in shapes), *shapes[0][1:])

    def runs(self, part: str) -> list[tuple[int, int, int]]:
        """Where a part's rows lie: (first row in the part, first row in the weight, count)."""
        shares = [shape[0] // self.groups for shape in self.parts.values()]
        index = list(self.parts).index(part)
        before = sum(shares[:index])
        count = shares[index]
        return [(group * count, group * sum(shares) + before, count) for group in range(self.groups)]


def weights_of(config: TransformerConfig) -> dict[str, Weight]:
    """Every weight of a model, in forward order and without vocabulary padding."""
    weights: dict[str, Weight] = {}
    for part in logical_tensors(config):
        groups = config.num_query_groups if ".linear_qkv." in part.name else 1
        weights.setdefault(_PART.sub("", part.name), Weight(groups)).parts[part.name] = part.shape
    return weights
