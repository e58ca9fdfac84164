"""The gated delta rule in chunks of tokens, as batched products with a hand-written backward pass.

In a chunk that starts from the state S, with rows for tokens:

    decay[i, j]   what is left at token i of what token j wrote: 0 if j > i, or across documents
    from_start[i] what is left at token i of S
    to_end[j]     decay[-1, j]

    inverse = (I + strictly_lower(beta K K^T * decay))^-1
    U  = inverse beta (V - from_start K S)              what each token writes
    O  = from_start Q S + (Q K^T * decay) U
    S' = from_start[-1] S + (to_end K)^T U

Only U and S' must wait for the chunk before, in the back end's `scan_chunks`. The rest is done for a whole
segment of chunks at once. Segments bound the temporaries, and backward computes them again, but for `inverse`.

Chunked tensors are `[n, b, key heads, r, chunk, ...]`. A key head serves r value heads, so Q and K have 1 for r.
(Yang, Kautz and Hatamizadeh, "Gated Delta Networks", 2024.)
"""

from __future__ import annotations

from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.kernels.backend import backend_for
from megatron_lite.kernels.precision import compute_dtype

L2_NORM_EPS = 1e-6

# Elements of V in a segment. A CPU is fastest when the temporaries stay in its cache; a GPU with few launches.
_SEGMENT_ON_CPU = 1 << 18
_SEGMENT_ON_GPU = 1 << 24

# exp() is slow where it underflows, and a decay of e^-60 is zero beside the terms that it is added to.
_LEAST_EXPONENT = -60.0


class _Chunks:
    """Cuts a segment's `[s, b, heads, ...]` tensors into chunks, and puts results back."""

    def __init__(self, tokens: slice, size: int, key_heads: int, dtype: torch.dtype) -> None:
        self.tokens = tokens
        self.size = size
        self.key_heads = key_heads
        self.dtype = dtype

    def cut(self, x: Tensor) -> Tensor:
        """A new, contiguous tensor. Tokens of zeros fill the last chunk: they leave the state as it is."""
        x = x[self.tokens]
        if missing := -len(x) % self.size:
            x = torch.cat([x, x.new_zeros(missing, *x.shape[1:])])
        return self._view(x).to(self.dtype, memory_format=torch.contiguous_format, copy=True)

    def put(self, chunked: Tensor, target: Tensor) -> None:
        target = target[self.tokens]
        if len(target) % self.size:
            target.copy_(chunked.movedim(4, 1).flatten(0, 1).flatten(2, 3)[: len(target)])
        else:
            self._view(target).copy_(chunked)

    def cut_places(self, places: Tensor) -> Tensor:
        """`[n, b, 1, 1, chunk]`. No document starts in the filling."""
        places = places[self.tokens]
        places = F.pad(places, (0, 0, 0, -len(places) % self.size), value=self.size)
        return places.unflatten(0, (-1, self.size)).mT[:, :, None, None]

    def _view(self, x: Tensor) -> Tensor:
        return x.unflatten(2, (self.key_heads, -1)).unflatten(0, (-1, self.size)).movedim(1, 4)


class _Segment:
    """The terms of the module's formulas that both passes need. Per-token factors are `[..., chunk, 1]`."""

    def __init__(self, chunks: _Chunks, backend: ModuleType, inputs: tuple[Tensor, ...], places: Tensor | None) -> None:
        self.backend = backend
        q, k, self.v, log_decay, beta = (chunks.cut(x) for x in inputs)
        self.q_factor = _inverse_length(q).mul_(q.shape[-1] ** -0.5)
        self.k_factor = _inverse_length(k)
        self.q = q.mul_(self.q_factor)
        self.k = k.mul_(self.k_factor)
        self.beta = beta.unsqueeze(-1)
        self.decay, self.from_start = _decays(log_decay, None if places is None else chunks.cut_places(places))
        self.to_end = self.decay[..., -1, :].unsqueeze(-1)
        self.kept = self.from_start[..., -1, 0].contiguous()
        self.keys_at_end = self.k * self.to_end
        self.key_products = (self.k @ self.k.mT) * self.decay
        self.scores = (self.q @ self.k.mT) * self.decay

    def invert(self) -> Tensor:
        return self.backend.invert_unit_lower(self.key_products * self.beta)

    def run(self, inverse: Tensor, state: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """W, such that U is a constant plus W S; then U, the state before each chunk, and the last state."""
        weights = inverse * self.beta.mT
        writes = weights @ self.v
        erasers = _times_shared(weights.mul_(-self.from_start.mT), self.k)
        states, state = self.backend.scan_chunks(writes, erasers, self.keys_at_end, self.kept, state, None, False)
        return erasers, writes, states, state

    def forward(self, inverse: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        _, writes, states, state = self.run(inverse, state)
        return _add_product_((self.q * self.from_start) @ states, self.scores, writes), state

    def backward(self, inverse: Tensor, state: Tensor, grad: Tensor, grad_state: Tensor) -> tuple[Tensor, ...]:
        """The gradients of q, k, v, the log of the decay, beta, and the first state."""
        erasers, writes, states, _ = self.run(inverse, state)

        # The recurrence of the states' gradients has the forward one's form, with its two factors exchanged.
        grad_writes = self.scores.mT @ grad
        from_outputs = (self.q * self.from_start).mT @ grad
        grad_next_states, grad_state = self.backend.scan_chunks(
            grad_writes, self.keys_at_end, erasers, self.kept, grad_state, from_outputs, True
        )
        del erasers, from_outputs

        # Through the products with the states. `grad_solved` is the gradient of what `inverse` multiplies.
        grad_solved = inverse.mT @ grad_writes
        del grad_writes
        by_read = grad @ states.mT
        by_erasing = grad_solved @ states.mT
        by_writing = writes @ grad_next_states.mT
        erased = _row_dots(by_erasing, self.k)
        grad_beta = _row_dots(grad_solved, self.v).addcmul_(erased, self.from_start, value=-1)
        grad_from_start = _row_dots(by_read, self.q).addcmul_(erased, self.beta, value=-1)
        grad_from_start[..., -1, 0] += grad_next_states.mul_(states).sum((-2, -1))
        grad_to_end = _row_dots(by_writing, self.k)
        grad_q = _sum_value_heads(by_read.mul_(self.from_start))
        grad_k = _sum_value_heads(
            by_writing.mul_(self.to_end).addcmul_(by_erasing, self.beta * self.from_start, value=-1)
        )
        del states, grad_next_states, by_read, by_erasing, by_writing

        # Through the two chunk x chunk matrices.
        grad_scores = grad @ writes.mT
        grad_system = (grad_solved @ writes.mT).tril_(-1)  # With its sign reversed.
        grad_log_decays = grad_system * self.key_products
        grad_beta -= grad_log_decays.sum(-1, keepdim=True)
        grad_log_decays.mul_(-self.beta).addcmul_(grad_scores, self.scores)
        grad_log_decays[..., -1, :] += (grad_to_end * self.to_end).squeeze(-1)
        grad_qk = _sum_value_heads(grad_scores.mul_(self.decay))
        grad_kk = _sum_value_heads(grad_system.mul_(self.decay).mul_(-self.beta))
        _add_product_(grad_q, grad_qk, self.k)
        _add_product_(grad_k, grad_qk.mT, self.q)
        _add_product_(grad_k, grad_kk + grad_kk.mT, self.k)

        # The diagonal's decay is always 1. Its terms would cancel, but their rounding would drown a fast head's.
        grad_log_decays.tril_(-1)
        grad_totals = grad_log_decays.sum(-1) - grad_log_decays.sum(-2)
        grad_totals += grad_from_start.mul_(self.from_start).squeeze(-1)
        return (
            _through_l2_norm(grad_q, self.q, self.q_factor, squared_length=1 / self.q.shape[-1]),
            _through_l2_norm(grad_k, self.k, self.k_factor, squared_length=1),
            grad_solved.mul_(self.beta),
            grad_totals.flip(-1).cumsum(-1).flip(-1),
            grad_beta.squeeze(-1),
            grad_state,
        )


def _decays(log_decay: Tensor, places: Tensor | None) -> tuple[Tensor, Tensor]:
    """`decay` and `from_start`."""
    totals = log_decay.cumsum(-1).unsqueeze(-1)
    decay = (totals - totals.mT).clamp_(_LEAST_EXPONENT, 0).exp_().tril_()
    from_start = totals.clamp(min=_LEAST_EXPONENT).exp_()
    if places is not None:
        index = torch.arange(log_decay.shape[-1], device=places.device)
        document_start = (index - places).cummax(-1).values.unsqueeze(-1)
        decay *= (index >= document_start).to(decay.dtype)
        from_start *= document_start < 0
    return decay, from_start


def _inverse_length(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().add_(L2_NORM_EPS).rsqrt_()


def _through_l2_norm(grad: Tensor, normed: Tensor, factor: Tensor, *, squared_length: float) -> Tensor:
    return grad.addcmul_(normed, _row_dots(grad, normed), value=-1 / squared_length).mul_(factor)


def _row_dots(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdim=True)


def _sum_value_heads(x: Tensor) -> Tensor:
    return x if x.shape[3] == 1 else x.sum(3, keepdim=True)


def _times_shared(a: Tensor, shared: Tensor) -> Tensor:
    """`a @ shared`, without the copy for each value head that broadcasting would make."""
    return (a.flatten(3, 4) @ shared.squeeze(3)).unflatten(3, a.shape[3:5])


def _add_product_(total: Tensor, a: Tensor, b: Tensor) -> Tensor:
    total.view(-1, *total.shape[-2:]).baddbmm_(a.flatten(0, 3), b.flatten(0, 3))
    return total


def _chunk_size(k: Tensor) -> int:
    """Work within a chunk grows with its size, and the rest with the heads' width. A GPU prefers fewer steps."""
    return 32 if k.is_cpu and k.shape[-1] <= 64 else 64


def _segments(k: Tensor, v: Tensor) -> list[_Chunks]:
    size = _chunk_size(k)
    budget = _SEGMENT_ON_CPU if v.is_cpu else _SEGMENT_ON_GPU
    length = max(budget // (v.shape[1:].numel() * size), 1) * size
    dtype = compute_dtype(v.dtype)
    return [_Chunks(slice(start, start + length), size, k.shape[2], dtype) for start in range(0, len(v), length)]


class ChunkedDeltaRule(torch.autograd.Function):
    """Takes the arguments of `gated_delta_rule`, with the documents' `places`."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        log_decay: Tensor,
        beta: Tensor,
        state: Tensor | None,
        places: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        ctx.backend = backend_for(v)
        inputs = (q, k, v, log_decay, beta)
        out = v.new_empty(v.shape)
        inverses, states = [], []
        for chunks in _segments(k, v):
            segment = _Segment(chunks, ctx.backend, inputs, places)
            inverse = segment.invert()
            if any(ctx.needs_input_grad):
                inverses.append(inverse)
                states.append(state)
            chunked, state = segment.forward(inverse, _zero_state(k, v) if state is None else state)
            chunks.put(chunked, out)
            del segment, chunked
        ctx.save_for_backward(*inputs, places, *inverses, *states)
        assert state is not None
        return out, state

    @staticmethod
    def backward(ctx: Any, grad: Tensor, grad_state: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, log_decay, beta, places, *saved = ctx.saved_tensors
        inputs = (q, k, v, log_decay, beta)
        segments = _segments(k, v)
        inverses = saved[: len(segments)]
        states = saved[len(segments) :]
        grads = [x.new_empty(x.shape) for x in inputs]
        for chunks, inverse, state in reversed(list(zip(segments, inverses, states, strict=True))):
            segment = _Segment(chunks, ctx.backend, inputs, places)
            first = _zero_state(k, v) if state is None else state
            *chunked, grad_state = segment.backward(inverse, first, chunks.cut(grad), grad_state)
            for index, target in enumerate(grads):
                chunks.put(chunked[index], target)
            del segment, chunked
        return *grads, grad_state if ctx.needs_input_grad[5] else None, None


def _zero_state(k: Tensor, v: Tensor) -> Tensor:
    return v.new_zeros(*v.shape[1:3], k.shape[-1], v.shape[-1], dtype=compute_dtype(v.dtype))
