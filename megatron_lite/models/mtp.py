"""Multi-token prediction (MTP), as in DeepSeek-V3 (arXiv 2412.19437, section 2.2), under Megatron-LM's tensor names.

At place i the model predicts token i + 1. Depth d is told token i + d, and predicts token i + d + 1:

    h[d] = final_layernorm(transformer_layer(eh_proj([enorm(embedding(token i + d)), hnorm(h[d - 1])])))

h[0] is the model's last hidden state, after its final norm. The embedding and the output layer are the model's own.
"""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor, nn

from megatron_lite import rng
from megatron_lite.architecture.model import MTPSpec
from megatron_lite.comm import autograd
from megatron_lite.config import TransformerConfig
from megatron_lite.models.embedding import Embedding, residual_dtype
from megatron_lite.tensor_parallel import ColumnParallelLinear, Scope, ShardedModule
from megatron_lite.transformer import AttnMaskType, Frame, ParallelTransformerLayer
from megatron_lite.transformer.norm import Norm
from megatron_lite.transformer.recompute import maybe_recompute


def is_mtp_tensor(name: str) -> bool:
    return name.startswith("mtp.")


class MTPLayer(ShardedModule):
    """One depth: `[s, b, h] -> [s, b, h]`, or `[s/tp, b, h]` under SP.

    `index` is global and 0-based. It counts on from the model's last layer, so that a router has a number of its own.
    """

    def __init__(self, config: TransformerConfig, spec: MTPSpec, scope: Scope, *, index: int) -> None:
        super().__init__(config, scope)
        self._tp_group = scope.context.group("tp")
        self._sequence_parallel = config.sequence_parallel and self._tp_group.size() > 1
        self._recompute = config.recomputes_mtp
        distributes = bool(config.distribute_saved_activations) and not self._sequence_parallel
        self._distribute_input = self._recompute and distributes
        self._residual_dtype = residual_dtype(config)
        width = config.hidden_size

        def norm(name: str) -> Norm:
            return Norm(config, width, partial=self._sequence_parallel, scope=scope.child(name), spec=spec.norm)

        self.enorm = norm("enorm")
        self.hnorm = norm("hnorm")
        self.eh_proj = ColumnParallelLinear(
            2 * width, width, config=config, bias=False, gather_output=True, scope=scope.child("eh_proj")
        )
        inner = scope.child("transformer_layer")
        # An ordinary module inside a layer draws from torch's generator, and must start the same on any rank.
        with rng.seeded_generator(rng.derive_key(inner.seed, "init", inner.name), torch.device("cpu")):
            self.transformer_layer = ParallelTransformerLayer(config, index + 1, AttnMaskType.causal, scope=inner)
        self.final_layernorm = norm("final_layernorm")

    def forward(self, hidden: Tensor, tokens: Tensor, embedding: Embedding, frame: Frame) -> Tensor:
        """`hidden` is the previous depth's, and `tokens` `[b, s]` are those that this depth is told."""
        if self._distribute_input:
            hidden = autograd.scatter_to(hidden, self._tp_group)
        hidden = maybe_recompute(self._recompute, partial(self._join_and_run, tokens, embedding, frame), hidden)
        return self.final_layernorm(hidden)

    def _join_and_run(self, tokens: Tensor, embedding: Embedding, frame: Frame, hidden: Tensor) -> Tensor:
        if self._distribute_input:
            hidden = autograd.gather_from(hidden, self._tp_group)
        embedded = embedding.without_positions(tokens, frame, dropout_site=self.scope.qualify("embedding"))
        stream, _ = self.eh_proj(torch.cat([self.enorm(embedded), self.hnorm(hidden)], dim=-1))
        if self._sequence_parallel:
            stream = autograd.scatter_to(stream, self._tp_group)
        return self.transformer_layer(stream.to(self._residual_dtype), frame=frame)


class MTPBlock(ShardedModule):
    """Every depth, on the last pipeline stage."""

    def __init__(self, config: TransformerConfig, spec: MTPSpec, scope: Scope) -> None:
        super().__init__(config, scope)
        self.layers = nn.ModuleList(
            MTPLayer(config, spec, scope.child(f"layers.{place}"), index=config.num_layers + place)
            for place in range(spec.depths)
        )

    def forward(self, hidden: Tensor, later_tokens: Tensor, embedding: Embedding, frame: Frame) -> list[Tensor]:
        """Each depth's hidden states, for the output layer. `later_tokens` is `[depths, b, s]`."""
        by_depth = []
        for layer, tokens in zip(self.layers, later_tokens, strict=True):
            hidden = layer(hidden, tokens, embedding, frame)
            by_depth.append(hidden)
        return by_depth
