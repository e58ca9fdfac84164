"""The start of a language model: tokens to hidden states."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from megatron_lite import kernels
from megatron_lite.architecture.model import EmbeddingSpec
from megatron_lite.config import TransformerConfig
from megatron_lite.errors import ConfigError
from megatron_lite.layout import ParamSpec, Part
from megatron_lite.tensor_parallel import Scope, ShardedModule, VocabParallelEmbedding
from megatron_lite.tensor_parallel.embedding import lookup
from megatron_lite.tensor_parallel.module import init_rule
from megatron_lite.transformer import Frame


def vocabulary_padding(config: TransformerConfig) -> int:
    return 1 if config.padded_vocab_size else config.make_vocab_size_divisible_by


def residual_dtype(config: TransformerConfig) -> torch.dtype:
    dtype = getattr(torch, config.dtype_name)
    return torch.promote_types(dtype, torch.float32) if config.fp32_residual_connection else dtype


class PositionTable(ShardedModule):
    def __init__(self, config: TransformerConfig, partial: bool, scope: Scope) -> None:
        super().__init__(config, scope)
        if not config.max_position_embeddings:
            raise ConfigError(
                "Learned positions need --max-position-embeddings, the length of their table. Give it, or "
                "use --position-embedding-type rope."
            )
        shape = (config.max_position_embeddings, config.hidden_size)
        part = Part(scope.qualify("weight"), shape, init_rule(config.init_method, config.init_method_std))
        self.weight = self.add_parameter("weight", ParamSpec((part,), partial=partial))

    def forward(self, positions: Tensor, shape: torch.Size | None = None) -> Tensor:
        return lookup(self.use("weight"), positions, shape=shape)


class Embedding(ShardedModule):
    """Ids `[b, s] -> [s, b, h]`, or `[s/tp, b, h]` under SP: words, learned positions and dropout.

    With `words_only` it has no table of positions, as the last stage's copy for multi-token prediction needs none.
    """

    def __init__(
        self, config: TransformerConfig, tied_across_stages: bool, scope: Scope, *, words_only: bool = False
    ) -> None:
        super().__init__(config, scope)
        self.sequence_parallel = config.sequence_parallel and scope.context.layout.tp > 1
        self.spec = spec = EmbeddingSpec.of(config)
        self.dropout = config.hidden_dropout
        self.dtype = residual_dtype(config)
        self.multiplier = spec.multiplier
        if spec.times_sqrt_width:
            root = torch.tensor(spec.hidden_size**0.5, dtype=getattr(torch, config.dtype_name), device="cpu")
            self.multiplier *= float(root)
        self.word_embeddings = VocabParallelEmbedding(
            spec.vocab_size,
            spec.hidden_size,
            config=config,
            reduce_scatter_embeddings=self.sequence_parallel,
            pad_to=vocabulary_padding(config),
            tied=tied_across_stages,
            scope=scope.child("word_embeddings"),
        )
        self.position_embeddings = None
        if spec.learned_positions and not words_only:
            self.position_embeddings = PositionTable(config, self.sequence_parallel, scope.child("position_embeddings"))

    def lend_to_another_chunk(self) -> None:
        specs = self.word_embeddings.specs
        specs["weight"] = replace(specs["weight"], shared=True)

    def forward(self, input_ids: Tensor, frame: Frame) -> Tensor:
        x = self._words(input_ids)
        if self.position_embeddings is not None:
            length = len(self.position_embeddings.weight)
            if frame.position_ids is None and frame.seq_length > length:
                raise ConfigError(f"{frame.seq_length} tokens exceed --max-position-embeddings {length}. Use fewer.")
            x = x + self.position_embeddings(frame.shard(frame.positions, self.sequence_parallel), x.shape)
        return self._dropped(x, frame, self.scope.name)

    def without_positions(self, input_ids: Tensor, frame: Frame, *, dropout_site: str) -> Tensor:
        """For a use beside hidden states, which know their positions already. Each use has a mask of its own."""
        return self._dropped(self._words(input_ids), frame, dropout_site)

    def _words(self, input_ids: Tensor) -> Tensor:
        x = self.word_embeddings(input_ids if self.sequence_parallel else input_ids.t()).to(self.dtype)
        return x if self.multiplier == 1 else x * self.multiplier

    def _dropped(self, x: Tensor, frame: Frame, site: str) -> Tensor:
        dropout = frame.dropout(self.dropout if self.training else 0.0, site, self.sequence_parallel)
        return x if dropout is None else kernels.bias_dropout_add(x, None, None, dropout)
