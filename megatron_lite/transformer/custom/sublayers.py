"""A mixer or a feed-forward written from nothing, as if for one process."""

from __future__ import annotations

from itertools import pairwise
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.architecture.registry import FEED_FORWARD, MIXER
from megatron_lite.architecture.sublayer import SublayerSpec
from megatron_lite.errors import ConfigError
from megatron_lite.tensor_parallel.matmul import Recompute
from megatron_lite.transformer.context_parallel import gather_sequence
from megatron_lite.transformer.custom.weights import CustomSublayer
from megatron_lite.transformer.frame import Frame, GenerationCache
from megatron_lite.transformer.recompute import maybe_recompute
from megatron_lite.transformer.sublayer import Slot


class _OwnForward(CustomSublayer):
    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "__init__" in vars(cls):
            raise ConfigError(f"{cls.__name__} must leave __init__ alone. Make its weights in setup().")

    @classmethod
    def build(cls, spec: SublayerSpec, slot: Slot) -> Self:
        module = cls(slot.config, slot.scope)
        module.spec = spec
        return module._finish_building(slot)

    def _call(self, x: Tensor) -> Tensor:
        output = self(x)
        if not isinstance(output, Tensor) or output.shape != x.shape:
            found = f"the shape {list(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
            raise ConfigError(
                f"{type(self).__name__}.forward must return a tensor of its input's shape, {list(x.shape)}, but it "
                f"returned {found}. After add_column, end with add_row."
            )
        return output.to(x.dtype)


class FeedForward(_OwnForward):
    """Extend this for a sublayer that treats each token on its own.

    Override `setup`, and `forward(x)`, which maps `[s, b, h]` to `[s, b, h]`. Every TP rank gets the same x, and must
    return the same whole result.
    """

    role = FEED_FORWARD
    recompute_name = "mlp"

    def run(self, x: Tensor, inputs: Any, recompute: Recompute | None) -> tuple[Tensor, None]:
        return self._leave(self._call(self._enter(x))), None


class Mixer(_OwnForward):
    """Extend this for any causal way to mix tokens.

    Override `setup`, and `forward(x)`, which maps `[s, b, h]` to `[s, b, h]`. x is always whole documents, in order
    and from their first token. Every TP rank gets the same x, and must return the same whole result.

    That holds in every layout at a price. Each CP rank runs the whole sequence, packed documents run one at a time, and
    generation runs the whole text for each new token. `Attention` has none of these costs.
    """

    role = MIXER

    @classmethod
    def build(cls, spec: SublayerSpec, slot: Slot) -> Self:
        if not slot.causal:
            raise ConfigError(f"The mixer {spec.kind} is causal. Pass self_attn_mask_type='causal'.")
        return super().build(spec, slot)

    def run(self, x: Tensor, inputs: Frame, recompute: Recompute | None) -> tuple[Tensor, None]:
        if inputs.mask is not None:
            raise ConfigError(f"The mixer {self.spec.kind} cannot apply an attention mask. Pass none.")
        if inputs.cache is not None:
            return self._continue_text(x, inputs.cache), None
        return maybe_recompute(self.config.recomputes("core_attn"), self._mix, x, inputs), None

    def _mix(self, x: Tensor, frame: Frame) -> Tensor:
        context = self.scope.context
        x = gather_sequence(self._enter(x), context.group("cp"))
        if frame.documents is None:
            output = self._call(x)
        else:
            samples = zip(x.split(1, dim=1), frame.documents, strict=True)
            output = torch.cat([self._document_by_document(sample, bounds) for sample, bounds in samples], dim=1)
        if context.layout.cp > 1:
            output = torch.cat([output[start:stop] for start, stop in frame.spans])
        return self._leave(output)

    def _document_by_document(self, sample: Tensor, boundaries: tuple[int, ...]) -> Tensor:
        lengths = [stop - start for start, stop in pairwise(boundaries) if stop > start]
        return torch.cat([self._call(document.contiguous()) for document in sample.split(lengths)])

    def _continue_text(self, x: Tensor, cache: GenerationCache) -> Tensor:
        new = cache.positions
        past = cache.state(self.scope.name, lambda: x.new_empty(cache.capacity, *x.shape[1:]))
        past[new.start : new.stop] = x[: len(new)]
        output = self._call(past[: new.stop].clone())[new.start :]
        return F.pad(output, (0, 0, 0, 0, 0, len(x) - len(new)))
