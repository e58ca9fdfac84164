"""The two ends of a language model: tokens to hidden states, and hidden states to logits."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from megatron_lite import kernels
from megatron_lite.comm import autograd
from megatron_lite.config import TransformerConfig
from megatron_lite.errors import ConfigError
from megatron_lite.layout import ParamSpec, Part
from megatron_lite.tensor_parallel import Scope, ShardedModule, VocabParallelEmbedding, linear_cross_entropy
from megatron_lite.tensor_parallel.embedding import lookup, vocabulary_spec
from megatron_lite.tensor_parallel.matmul import parallel_matmul
from megatron_lite.tensor_parallel.module import init_rule
from megatron_lite.transformer import Frame


def _padding(config: TransformerConfig) -> int:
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
    """Ids `[b, s] -> [s, b, h]`, or `[s/tp, b, h]` under SP: words, learned positions and dropout."""

    def __init__(self, config: TransformerConfig, tied_across_stages: bool, scope: Scope) -> None:
        super().__init__(config, scope)
        self.sequence_parallel = config.sequence_parallel and scope.context.layout.tp > 1
        self.dropout, self.dtype = config.hidden_dropout, residual_dtype(config)
        self.word_embeddings = VocabParallelEmbedding(
            config.vocab_size,
            config.hidden_size,
            config=config,
            reduce_scatter_embeddings=self.sequence_parallel,
            pad_to=_padding(config),
            tied=tied_across_stages,
            scope=scope.child("word_embeddings"),
        )
        self.position_embeddings = None
        if config.position_embedding_type == "learned_absolute":
            self.position_embeddings = PositionTable(config, self.sequence_parallel, scope.child("position_embeddings"))

    def forward(self, input_ids: Tensor, frame: Frame) -> Tensor:
        x = self.word_embeddings(input_ids if self.sequence_parallel else input_ids.t()).to(self.dtype)
        if self.position_embeddings is not None:
            length = len(self.position_embeddings.weight)
            if frame.position_ids is None and frame.seq_length > length:
                raise ConfigError(f"{frame.seq_length} tokens exceed --max-position-embeddings {length}. Use fewer.")
            x = x + self.position_embeddings(frame.shard(frame.positions, self.sequence_parallel), x.shape)
        dropout = frame.dropout(self.dropout if self.training else 0.0, self.scope.name, self.sequence_parallel)
        return x if dropout is None else kernels.bias_dropout_add(x, None, None, dropout)


class OutputLayer(ShardedModule):
    """`[s, b, h] -> [s, b, V/tp]`, a column-parallel layer over the padded vocabulary.

    A tied head takes the embedding's parameter if it is on this stage. Otherwise it holds a copy under
    the embedding's name, so that both start equal and share one gradient and one checkpoint entry.
    """

    def __init__(self, config: TransformerConfig, embedding: Embedding | None, root: Scope) -> None:
        super().__init__(config, root.child("output_layer"))
        self.tp_group, self.vocab_size = root.context.group("tp"), config.vocab_size
        self.sequence_parallel = config.sequence_parallel and self.tp_group.size() > 1
        self.label_smoothing = config.label_smoothing
        self.adapter: nn.Module | None = None
        tied = config.share_embeddings_and_output_weights
        if tied and embedding is not None:
            self.weight = embedding.word_embeddings.weight
            return
        name = root.qualify("embedding.word_embeddings.weight") if tied else self.scope.qualify("weight")
        init = init_rule(config.init_method, config.init_method_std)
        spec = vocabulary_spec(name, (config.vocab_size, config.hidden_size), init, _padding(config), tied)
        self.weight = self.add_parameter("weight", spec)

    def _adapted_weight(self) -> Tensor:
        return self.weight if self.adapter is None else self.adapter(self.weight)

    def forward(self, hidden: Tensor, gather: bool) -> Tensor:
        """Gathered logits have no padding. In a shard, the padding is -inf."""
        logits = parallel_matmul(hidden, self._adapted_weight(), None, self.tp_group, self.sequence_parallel)
        if gather or self.tp_group.size() == 1:
            return autograd.gather_from(logits, self.tp_group, dim=-1)[..., : self.vocab_size]
        width, real = len(self.weight), self.vocab_size - self.tp_group.rank() * len(self.weight)
        if real >= width:
            return logits
        return logits.masked_fill(torch.arange(width, device=logits.device) >= real, -torch.inf)

    def loss(self, hidden: Tensor, labels: Tensor, token_weights: Tensor) -> tuple[Tensor, Tensor]:
        """The fused projection and cross-entropy; see `linear_cross_entropy`."""
        return linear_cross_entropy(
            hidden,
            self._adapted_weight(),
            labels,
            token_weights,
            group=self.tp_group,
            vocab_size=self.vocab_size,
            sequence_parallel=self.sequence_parallel,
            label_smoothing=self.label_smoothing if self.training else 0.0,
        )
