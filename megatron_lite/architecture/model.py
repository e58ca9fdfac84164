"""A model as a tree of small, frozen specs, and how the settings make it.

Two sets of settings are the same model exactly when their trees are equal.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from megatron_lite.architecture.config import TransformerConfig
from megatron_lite.architecture.mup import width_ratio
from megatron_lite.architecture.registry import FEED_FORWARD, MIXER, Kind, all_kinds, find_kind
from megatron_lite.architecture.sublayer import NormSpec, SublayerSpec

_TREES_KEPT = 32


@dataclass(frozen=True, kw_only=True)
class BranchSpec:
    """`x + multiplier x norm_after(sublayer(norm_before(x)))`, where either norm may be absent."""

    role: str
    sublayer: SublayerSpec
    norm_before: NormSpec | None
    norm_after: NormSpec | None
    multiplier: float

    @property
    def kind(self) -> Kind:
        return find_kind(self.role, self.sublayer.kind)


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """With `residual_after_norm`, each branch is added to its normalised input, not to x."""

    mixer: BranchSpec
    feed_forward: BranchSpec
    residual_after_norm: bool

    @property
    def branches(self) -> tuple[BranchSpec, BranchSpec]:
        return self.mixer, self.feed_forward


@dataclass(frozen=True, kw_only=True)
class EmbeddingSpec:
    """The table of tokens.

    Attributes:
        learned_positions: Whether a table of positions is added, and `positions` its length.
        multiplier: Of the tokens' vectors. With `times_sqrt_width` they are multiplied by sqrt(hidden_size) too, which
            is first rounded to the weights' dtype, as Gemma does.
    """

    vocab_size: int
    hidden_size: int
    learned_positions: bool
    positions: int | None
    multiplier: float
    times_sqrt_width: bool

    @classmethod
    def of(cls, model: TransformerConfig) -> EmbeddingSpec:
        learned = model.position_embedding_type == "learned_absolute"
        return cls(
            vocab_size=model.vocab_size,
            hidden_size=model.hidden_size,
            learned_positions=learned,
            positions=model.max_position_embeddings if learned else None,
            multiplier=model.embedding_multiplier,
            times_sqrt_width=bool(model.scale_embeddings),
        )


@dataclass(frozen=True, kw_only=True)
class HeadSpec:
    """The final norm, and logits that are multiplied and then capped. A `tied` head has the embedding's weight.

    A `scalar` head is a reward model's, with one output in place of the vocabulary's.
    """

    norm: NormSpec
    tied: bool
    multiplier: float
    softcap: float | None
    scalar: bool = False

    @classmethod
    def of(cls, model: TransformerConfig) -> HeadSpec:
        if model.reward_head:
            return cls(
                norm=NormSpec.of(model), tied=False, multiplier=1 / width_ratio(model), softcap=None, scalar=True
            )
        return cls(
            norm=NormSpec.of(model),
            tied=bool(model.share_embeddings_and_output_weights),
            multiplier=model.logit_multiplier / width_ratio(model),
            softcap=model.final_logit_softcapping,
        )


@dataclass(frozen=True, kw_only=True)
class MTPSpec:
    """Multi-token prediction: a chain of `depths` more heads, each with a `layer` and three norms of its own.

    The layer is like the model's last, as in Megatron-LM, DeepSeek-V3, GLM-4.5 and Qwen3-Next.
    """

    depths: int
    layer: LayerSpec
    norm: NormSpec

    @classmethod
    def of(cls, model: TransformerConfig) -> MTPSpec | None:
        if not model.mtp_num_layers:
            return None
        return cls(depths=model.mtp_num_layers, layer=layer_spec(model, model.num_layers), norm=NormSpec.of(model))


@dataclass(frozen=True, kw_only=True)
class AdapterSpec:
    """LoRA: the model is frozen, and its linear layers among `targets` get factors of this rank."""

    rank: int
    alpha: float
    targets: frozenset[str]
    trains_embeddings: bool

    @classmethod
    def of(cls, model: TransformerConfig) -> AdapterSpec | None:
        if not model.lora_rank:
            return None
        return cls(
            rank=model.lora_rank,
            alpha=model.lora_alpha,
            targets=frozenset(model.lora_target_modules),
            trains_embeddings=bool(model.lora_train_embeddings),
        )


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    embedding: EmbeddingSpec
    layers: tuple[LayerSpec, ...]
    head: HeadSpec
    adapters: AdapterSpec | None
    mtp: MTPSpec | None = None

    @cached_property
    def moe_layers(self) -> tuple[int, ...]:
        """The global, 0-based layers that have experts. Those of multi-token prediction count on from the last."""
        layers = list(self.layers)
        if self.mtp:
            layers += [self.mtp.layer] * self.mtp.depths
        return tuple(index for index, layer in enumerate(layers) if layer.feed_forward.sublayer.has_experts)

    @cached_property
    def distinct_layers(self) -> tuple[LayerSpec, ...]:
        """Whatever is worked out or measured for a layer need be done only for these."""
        return tuple(dict.fromkeys(self.layers))

    @cached_property
    def layer_types(self) -> tuple[int, ...]:
        """For each layer, its place in `distinct_layers`."""
        places = {layer: place for place, layer in enumerate(self.distinct_layers)}
        return tuple(places[layer] for layer in self.layers)

    @cached_property
    def distinct_branches(self) -> tuple[BranchSpec, ...]:
        return tuple(dict.fromkeys(branch for layer in self.distinct_layers for branch in layer.branches))

    @cached_property
    def has_experts(self) -> bool:
        return any(branch.sublayer.has_experts for branch in self.distinct_branches)


def layer_spec(model: TransformerConfig, layer: int) -> LayerSpec:
    """Of the global, 0-based `layer`. Those of multi-token prediction count on from the last, and are like it."""
    if model.num_layers <= layer < model.num_layers + (model.mtp_num_layers or 0):
        layer = model.num_layers - 1
    norm = NormSpec.of(model)

    def branch(role: str) -> BranchSpec:
        kind = model.kind_of(role, layer)
        return BranchSpec(
            role=role,
            sublayer=kind.spec.of(model, layer, kind.name),
            norm_before=None if model.norm_placement == "post" else norm,
            norm_after=None if model.norm_placement == "pre" else norm,
            multiplier=model.residual_multiplier,
        )

    return LayerSpec(
        mixer=branch(MIXER),
        feed_forward=branch(FEED_FORWARD),
        residual_after_norm=bool(model.apply_residual_connection_post_layernorm),
    )


_trees: dict[object, ModelSpec] = {}


def model_spec(model: TransformerConfig) -> ModelSpec:
    """The tree of settings that `validate_model` accepts. The planner asks for each layout, so trees are kept."""
    key = repr((model.core_architecture(), model.kind_settings)), all_kinds()
    spec = _trees.get(key)
    if spec is None:
        if len(_trees) >= _TREES_KEPT:
            _trees.clear()
        _trees[key] = spec = ModelSpec(
            embedding=EmbeddingSpec.of(model),
            layers=tuple(layer_spec(model, layer) for layer in range(model.num_layers)),
            head=HeadSpec.of(model),
            adapters=AdapterSpec.of(model),
            mtp=MTPSpec.of(model),
        )
    return spec
