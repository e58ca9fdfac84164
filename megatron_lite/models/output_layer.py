"""The head of a language model: hidden states to logits, or to their loss."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from megatron_lite.architecture.model import HeadSpec
from megatron_lite.comm import autograd
from megatron_lite.config import TransformerConfig
from megatron_lite.models.embedding import Embedding, vocabulary_padding
from megatron_lite.tensor_parallel import Scope, ShardedModule
from megatron_lite.tensor_parallel.cross_entropy import ChunkLoss, CrossEntropy, VocabularyShard, fused_head_loss
from megatron_lite.tensor_parallel.distillation import TeacherLogits
from megatron_lite.tensor_parallel.embedding import vocabulary_spec
from megatron_lite.tensor_parallel.log_probs import linear_log_probs
from megatron_lite.tensor_parallel.matmul import parallel_matmul
from megatron_lite.tensor_parallel.module import init_rule


class OutputLayer(ShardedModule):
    """`[s, b, h] -> [s, b, V/tp]`, a column-parallel layer over the padded vocabulary.

    A tied head takes the embedding's parameter if it is on this rank, even one `borrowed` from another chunk. Otherwise
    it holds a copy under the embedding's name, so that both start equal and share one gradient and checkpoint entry.
    """

    def __init__(
        self, config: TransformerConfig, embedding: Embedding | None, root: Scope, *, borrowed: bool = False
    ) -> None:
        super().__init__(config, root.child("output_layer"))
        self.tp_group = root.context.group("tp")
        self.vocab_size = config.vocab_size
        self.sequence_parallel = config.sequence_parallel and self.tp_group.size() > 1
        self.label_smoothing = config.label_smoothing
        self.adapter: nn.Module | None = None
        self.spec = HeadSpec.of(config)
        tied = self.spec.tied
        if tied and embedding is not None and borrowed:
            # Unregistered, so that only the embedding's chunk lists it among its parameters.
            object.__setattr__(self, "weight", embedding.word_embeddings.weight)
            return
        if tied and embedding is not None:
            self.weight = embedding.word_embeddings.weight
            return
        name = root.qualify("embedding.word_embeddings.weight") if tied else self.scope.qualify("weight")
        init = init_rule(config.init_method, config.init_method_std)
        spec = vocabulary_spec(name, (config.vocab_size, config.hidden_size), init, vocabulary_padding(config), tied)
        self.weight = self.add_parameter("weight", spec)

    def _adapted_weight(self) -> Tensor:
        return self.weight if self.adapter is None else self.adapter(self.weight)

    def _multiplied(self, hidden: Tensor) -> Tensor:
        """The logits' multiplier costs far less here than on the logits."""
        return hidden if self.spec.multiplier == 1 else hidden * self.spec.multiplier

    def forward(self, hidden: Tensor, gather: bool) -> Tensor:
        """Gathered logits have no padding. In a shard, the padding is -inf."""
        weight = self._adapted_weight()
        logits = parallel_matmul(self._multiplied(hidden), weight, None, self.tp_group, self.sequence_parallel)
        if cap := self.spec.softcap:
            logits = (logits / cap).tanh() * cap
        if gather or self.tp_group.size() == 1:
            return autograd.gather_from(logits, self.tp_group, dim=-1)[..., : self.vocab_size]
        width = len(self.weight)
        real = self.vocab_size - self.tp_group.rank() * len(self.weight)
        if real >= width:
            return logits
        return logits.masked_fill(torch.arange(width, device=logits.device) >= real, -torch.inf)

    def loss(self, hidden: Tensor, labels: Tensor, token_weights: Tensor) -> tuple[Tensor, Tensor]:
        """The fused projection and cross-entropy; see `linear_cross_entropy`."""
        return self.fused_loss(hidden, token_weights, self.cross_entropy(labels))

    def cross_entropy(self, labels: Tensor, *, z_loss_coeff: float = 0.0) -> CrossEntropy:
        """The usual `loss` for `fused_loss`, of the labels `[s, b]`."""
        smoothing = self.label_smoothing if self.training else 0.0
        vocabulary = VocabularyShard(self.tp_group, self.vocab_size, len(self.weight), smoothing, self.spec.softcap)
        return CrossEntropy(vocabulary, labels.reshape(-1), z_loss_coeff)

    def fused_loss(self, hidden: Tensor, token_weights: Tensor, loss: ChunkLoss) -> tuple[Tensor, Tensor]:
        """The weighted sum of the tokens' losses, and each token's; see `fused_head_loss`."""
        return fused_head_loss(
            self._multiplied(hidden),
            self._adapted_weight(),
            token_weights,
            loss,
            group=self.tp_group,
            sequence_parallel=self.sequence_parallel,
        )

    def as_teacher(self, hidden: Tensor) -> TeacherLogits:
        """What another model's head needs to make these logits, a chunk at a time."""
        hidden = self._multiplied(hidden)
        if self.sequence_parallel:
            hidden = autograd.gathered(hidden, self.tp_group)
        return TeacherLogits(hidden.reshape(-1, hidden.shape[-1]), self._adapted_weight(), self.spec.softcap)

    def log_probs(
        self, hidden: Tensor, labels: Tensor, scored: Tensor, *, temperature: float, with_entropy: bool
    ) -> dict[str, Tensor]:
        """Under the softmax of the logits over `temperature`; see `linear_log_probs`."""
        hidden = self._multiplied(hidden)
        softcap = self.spec.softcap
        if temperature != 1:  # Dividing capped logits is the same as dividing both the logits and the cap.
            hidden = hidden / temperature
            softcap = softcap and softcap / temperature
        return linear_log_probs(
            hidden,
            self._adapted_weight(),
            labels,
            scored,
            VocabularyShard(self.tp_group, self.vocab_size, len(self.weight), softcap=softcap),
            sequence_parallel=self.sequence_parallel,
            with_entropy=with_entropy,
        )
