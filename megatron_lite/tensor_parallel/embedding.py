"""Embedding tables."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from megatron_lite.comm import autograd
from megatron_lite.config import TransformerConfig
from megatron_lite.kernels.weight_gradient import sink_of, weight_gradient
from megatron_lite.layout import Init, ParamSpec, Part
from megatron_lite.tensor_parallel.module import InitMethod, Scope, ShardedModule, init_rule


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor, absent: Tensor | None, shape: torch.Size | None) -> Tensor:
        ctx.sink = sink_of(weight)
        ctx.save_for_backward(weight, ids, absent)
        rows = torch.nn.functional.embedding(ids, weight)
        if absent is not None:
            rows.masked_fill_(absent.unsqueeze(-1), 0)
        return rows if shape is None else rows.expand(shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, None, None]:
        weight, ids, absent = ctx.saved_tensors

        def accumulate(target: Tensor) -> None:
            rows = grad if absent is None else grad.masked_fill(absent.unsqueeze(-1), 0)
            if rows.shape[:-1] != ids.shape:  # In 16 bits, this sum would overflow sooner in a larger micro-batch.
                rows = rows.sum(1, dtype=target.dtype)
            rows, index = rows.reshape(-1, rows.shape[-1]).to(target.dtype), ids.reshape(-1)
            # Each device has one of these that adds in a fixed order, which exact resume relies on.
            if target.is_cuda:
                target.index_put_((index,), rows, accumulate=True)
            else:
                target.index_add_(0, index, rows)

        return weight_gradient(weight, ctx.sink, accumulate), None, None, None


def lookup(weight: Tensor, ids: Tensor, absent: Tensor | None = None, *, shape: torch.Size | None = None) -> Tensor:
    """`weight[ids]`, with zeros where `absent`. Backward touches only the rows that were read.

    Given a `shape` `[s, b, h]`, ids of `[s, 1]` serve all its samples.
    """
    return _Lookup.apply(weight, ids, absent, shape)


def vocabulary_spec(name: str, shape: tuple[int, int], init: Init, pad_to: int, tied: bool) -> ParamSpec:
    return ParamSpec((Part(name, shape, init),), split_dim=0, pad_to=pad_to, tied=tied, vocabulary=True)


class VocabParallelEmbedding(ShardedModule):
    """The weight is `[V/tp, h]`, with zero rows of padding where that does not divide.

    Forward: ids `[b, s] -> all-reduce -> [b, s, h]`, with no collective in backward. With
    `reduce_scatter_embeddings`: `[b, s] -> reduce-scatter -> [s/tp, b, h]`, and backward all-gathers.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        config: TransformerConfig,
        init_method: InitMethod = None,
        reduce_scatter_embeddings: bool = False,
        tp_group: object = None,
        pad_to: int = 1,
        tied: bool = False,
        scope: Scope | None = None,
    ) -> None:
        super().__init__(config, scope or Scope.default(config, tp_group))
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.reduce_scatter_embeddings = reduce_scatter_embeddings
        self.tp_group = self.scope.context.group("tp")
        init = init_rule(init_method or config.init_method, config.init_method_std)
        spec = vocabulary_spec(self.scope.qualify("weight"), (num_embeddings, embedding_dim), init, pad_to, tied)
        self.weight = self.add_parameter("weight", spec)
        self.num_embeddings_per_partition = len(self.weight)
        self.vocab_start_index = self.tp_group.rank() * len(self.weight)
        self.vocab_end_index = self.vocab_start_index + len(self.weight)

    def forward(self, input_: Tensor) -> Tensor:
        check_ids(input_, self.num_embeddings, "token")
        ids, absent = input_.t() if self.reduce_scatter_embeddings else input_, None
        if self.tp_group.size() > 1:
            absent = (ids < self.vocab_start_index) | (ids >= self.vocab_end_index)
            # Absent ids are spread over the rows, since CUDA adds to one row serially in backward.
            ids = ids % self.num_embeddings_per_partition
        reduce = autograd.reduce_scatter if self.reduce_scatter_embeddings else autograd.reduce_from
        return reduce(lookup(self.weight, ids, absent), self.tp_group)


def check_ids(ids: Tensor, size: int, kind: str) -> None:
    """An id that no rank holds would silently read as zeros. This asserts on the device, with no host sync."""
    message = f"A {kind} id is outside the vocabulary of {size}. Use the model's own tokenizer."
    torch._assert_async(((ids >= 0) & (ids < size)).all(), message)
