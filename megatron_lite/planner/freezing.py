"""The time that `--freeze` takes out of a stage's passes."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

from megatron_lite.architecture.model import model_spec
from megatron_lite.config import TransformerConfig
from megatron_lite.models.freezing import is_frozen, logical_names
from megatron_lite.models.inventory import trainable_specs
from megatron_lite.planner.timing import PassTimes, Timing


class FrozenWork:
    """A weight that is frozen only in part still has its whole gradient found, so it saves nothing."""

    def __init__(self, model: TransformerConfig, globs: Sequence[str]) -> None:
        self._layer_types = model_spec(model).layer_types
        head = "embedding.word_embeddings" if model.share_embeddings_and_output_weights else "output_layer"
        self._head_is_frozen = is_frozen(f"{head}.weight", globs)
        met = defaultdict[int, float](float)
        frozen = defaultdict[int, float](float)
        for spec in trainable_specs(model) if globs else ():
            first = spec.parts[0]
            if first.name.startswith("decoder.layers.") and len(first.shape) == 2:
                layer = int(first.name.split(".")[2])
                uses = model.moe_router_topk if spec.experts else 1
                size = uses * sum(math.prod(part.shape) for part in spec.parts)
                met[layer] += size
                if all(is_frozen(name, globs) for name in logical_names(spec)):
                    frozen[layer] += size
        # By layer: of the weights that a token meets, the share that gets no gradient.
        self._shares = {layer: size / met[layer] for layer, size in frozen.items() if size}

    def drop_weight_gradients(self, work: PassTimes, layers: range, works: Sequence[PassTimes]) -> None:
        """Take those of these `layers`' frozen weights out of `work`. `works` are by distinct layer."""
        for layer in layers:
            if layer in self._shares:
                whole = works[self._layer_types[layer]]
                # Under sequence parallelism the weight pass has some traffic too, so bound it by the products' part.
                seconds = min(whole.weight, whole.causes["GEMMs"] / 3)
                work.add("GEMMs", weight=-self._shares[layer] * seconds)

    def drop_head_gradient(self, work: PassTimes, timing: Timing) -> None:
        """The fused head finds it in forward, once more for each depth of multi-token prediction."""
        if self._head_is_frozen:
            shapes = timing.shapes
            _, _, seconds = timing.linear(shapes.tokens, shapes.model.hidden_size, shapes.vocabulary)
            work.add("GEMMs", forward=-seconds * (1 + (shapes.model.mtp_num_layers or 0)))

    def add_forward_passes(self, work: PassTimes, layers: range, works: Sequence[PassTimes]) -> None:
        """Add to `work` some `layers` that backward never reaches."""
        for layer in layers:
            whole = works[self._layer_types[layer]]
            for cause, seconds in whole.causes.items():
                work.add(cause, forward=seconds * whole.forward / whole.total)
