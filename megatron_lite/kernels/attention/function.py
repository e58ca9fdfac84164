"""The autograd function around every kernel that has a backward of its own."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_lite.kernels.attention.products import pad_channels
from megatron_lite.kernels.attention.sinks import add_sinks_, sinks_gradient


class KeyValueExpansion(Protocol):
    """How context parallelism turns a rank's keys and values into the whole sequence's."""

    def gather(self, k: Tensor, v: Tensor, /) -> tuple[Tensor, Tensor]:
        """Local shards (perhaps strided views) to `[seq_length, b, kv_heads, d]`, in global order."""

    def reduce(self, grad_k: Tensor, grad_v: Tensor, /) -> tuple[Tensor, Tensor]:
        """Contiguous gradients of the gathered tensors to the local shards', summed over ranks."""


class AsyncExpansion(ABC):
    """A `KeyValueExpansion` over the shards of `context_spans`, whose traffic can run behind attention.

    Each `start_` method launches one collective, and returns the function that waits for its result.
    """

    @property
    @abstractmethod
    def rank(self) -> int: ...

    @property
    @abstractmethod
    def ranks(self) -> int: ...

    @abstractmethod
    def start_all_gather(self, shard: Tensor) -> Callable[[], Tensor]:
        """Any tensor, to a new one that holds every rank's along dimension 0."""

    @abstractmethod
    def start_reduce_scatter(self, by_rank: Tensor) -> Callable[[], Tensor]:
        """The transpose of `start_all_gather`."""

    @abstractmethod
    def start_gather(self, k: Tensor, v: Tensor) -> Callable[[], tuple[Tensor, Tensor]]:
        """As `gather`, which puts the tokens in global order."""

    @abstractmethod
    def start_reduce(self, grads: Tensor) -> Callable[[], tuple[Tensor, Tensor]]:
        """As `reduce`, of gradients that are stacked as `[seq_length, K|V, b, kv_heads, d]`."""

    def gather(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        # Keys and values travel stacked, so narrower values are padded on the way.
        all_k, all_v = self.start_gather(k, pad_channels(v, k.shape[3]))()
        return all_k, all_v[..., : v.shape[3]]

    def reduce(self, grad_k: Tensor, grad_v: Tensor) -> tuple[Tensor, Tensor]:
        stacked = torch.stack([grad_k, pad_channels(grad_v, grad_k.shape[3])], dim=1)
        local_k, local_v = self.start_reduce(stacked)()
        return local_k, local_v[..., : grad_v.shape[3]]


class RingExpansion(AsyncExpansion):
    """An expansion whose shards go round a ring, so that no rank holds them all. Only an explicit mask gathers."""

    @abstractmethod
    def start_pass(self, sent: Tensor, received: Tensor) -> Callable[[], None]:
        """Send a contiguous tensor to the next rank, and receive one like it from the previous rank."""


class Kernel(Protocol):
    """Attention for one pattern. Inputs, output and gradients are all `[s, b, heads, d]`."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        """The contiguous output, and what `backward` needs besides the inputs."""

    def logsumexps(self, saved: tuple[Tensor, ...]) -> list[Tensor]:
        """Views of the saved logsumexps as `[rows, b, heads]`, which together hold the queries in order.

        Only sinks need them. A kernel that offers them saves its output first, and its backward follows changes to
        the two.
        """

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, saved: tuple[Tensor, ...]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The gradients of q, k and v."""


class Rebuild(NamedTuple):
    """Backward keeps `tensors` in place of q, k and v, and `function(*tensors)` gives it those three again."""

    function: Callable[..., tuple[Tensor, ...]]
    tensors: tuple[Tensor, ...]


class KernelAttention(torch.autograd.Function):
    """Saves only the local keys and values, so that activation memory falls as 1/CP.

    Forward: gather. Backward: gather again, then reduce. A kernel that does these itself comes with no `expand`.
    Sinks join after the kernel has merged all its keys, so each query meets its sink once.
    """

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        kernel: Kernel,
        expand: KeyValueExpansion | None,
        sinks: Tensor | None = None,
        rebuild: Rebuild | None = None,
    ) -> Tensor:
        all_k, all_v = (k, v) if expand is None else expand.gather(k, v)
        out, saved = kernel.forward(q, all_k, all_v)
        if sinks is not None:
            add_sinks_(out, kernel.logsumexps(saved), sinks)
        kept = (q, k, v) if rebuild is None else tuple(tensor.detach() for tensor in rebuild.tensors)
        ctx.save_for_backward(*kept, sinks, *saved)
        ctx.kept = len(kept)
        ctx.rebuild = None if rebuild is None else rebuild.function
        ctx.kernel = kernel
        ctx.expand = expand
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        sinks, *saved = tensors[ctx.kept :]
        q, k, v = tensors[:3] if ctx.rebuild is None else ctx.rebuild(*tensors[: ctx.kept])
        grad = grad.contiguous()
        grad_sinks = None
        if sinks is not None and ctx.needs_input_grad[5]:
            grad_sinks = sinks_gradient(grad, saved[0], ctx.kernel.logsumexps(tuple(saved)), sinks)
        if ctx.expand is not None:
            k, v = ctx.expand.gather(k, v)
        grad_q, grad_k, grad_v = ctx.kernel.backward(grad, q, k, v, tuple(saved))
        if ctx.expand is not None:
            grad_k, grad_v = ctx.expand.reduce(grad_k.contiguous(), grad_v.contiguous())
        return grad_q, grad_k, grad_v, None, None, grad_sinks, None
