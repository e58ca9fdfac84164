"""A delta net's convolution and rule over a micro-batch: whole, split by context parallelism, or in generation."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.comm import Group, autograd
from megatron_lite.kernels.delta_rule.convolution import causal_convolution
from megatron_lite.kernels.delta_rule.documents import Documents
from megatron_lite.kernels.delta_rule.rule import gated_delta_rule, gated_delta_rule_outputs
from megatron_lite.kernels.precision import widen
from megatron_lite.transformer.context_parallel import reorder_runs
from megatron_lite.transformer.frame import Frame


@dataclass
class Past:
    """What generation keeps: the convolution's last inputs, and the rule's state."""

    history: Tensor | None = None
    state: Tensor | None = None


@dataclass(frozen=True, kw_only=True)
class Recurrence:
    """The weights of some key heads and their value heads.

    Each public method maps `qkv`, `[s, b, Q|K|V]`, and `rates`, `[s, b, beta|decay]`, to `[s, b, value heads, dv]`.

    Attributes:
        widths: Of Q, K and V.
        taps: The convolution's weight, `[Q|K|V, taps]`.
    """

    key_heads: int
    widths: tuple[int, ...]
    taps: Tensor
    a_log: Tensor
    dt_bias: Tensor

    def whole(self, qkv: Tensor, rates: Tensor, frame: Frame) -> Tensor:
        documents = _documents(frame)
        convolved = causal_convolution(qkv, self.taps, documents=documents)
        return gated_delta_rule_outputs(*self._rule_inputs(convolved, rates), documents=documents)

    def after(self, past: Past, qkv: Tensor, rates: Tensor) -> Tensor:
        """Go on from `past`, and bring it up to date."""
        convolved = causal_convolution(qkv, self.taps, history=past.history)
        out, past.state = gated_delta_rule(*self._rule_inputs(convolved, rates), state=past.state)
        seen = qkv if past.history is None else torch.cat([past.history, qkv])
        past.history = self._last_inputs(seen).clone()
        return out

    def headwise(self, qkv: Tensor, rates: Tensor, frame: Frame) -> Tensor:
        """`[s/cp] of all heads -> all-to-all -> [s] of heads/cp -> whole -> all-to-all back`.

        A rank's weights get gradients only for its own heads, and the usual sum over CP puts those together.
        """
        group = frame.context.group("cp")
        ranks = group.size()
        rank = group.rank()
        parts = [*qkv.split(self.widths, dim=-1), *rates.chunk(2, dim=-1)]
        by_rank = torch.cat([part.unflatten(-1, (ranks, -1)).movedim(2, 0) for part in parts], dim=-1)
        tokens = reorder_runs(_exchange(by_rank, group).flatten(0, 1), ranks, to_ranks=False)
        mine = replace(
            self,
            key_heads=self.key_heads // ranks,
            widths=tuple(width // ranks for width in self.widths),
            taps=torch.cat([part.chunk(ranks)[rank] for part in self.taps.split(self.widths)]),
            a_log=self.a_log.chunk(ranks)[rank],
            dt_bias=self.dt_bias.chunk(ranks)[rank],
        )
        qkv, rates = tokens.split([sum(mine.widths), 2 * len(mine.a_log)], dim=-1)
        out = mine.whole(qkv, rates, frame)
        by_rank = reorder_runs(out, ranks, to_ranks=True).unflatten(0, (ranks, -1))
        return _exchange(by_rank, group).movedim(0, 2).flatten(2, 3)

    def chunkwise(self, qkv: Tensor, rates: Tensor, frame: Frame) -> Tensor:
        """Tokens stay where they are. Two all-gathers, whose sizes do not depend on s, pass what crosses runs.

        A run's outputs and last state are affine in its first state S. So the run starts from the wider state `[0|I]`,
        with values `[v|0]`. The left columns then give the constant terms, and the right ones what multiplies S.
        """
        group = frame.context.group("cp")
        own_runs = _own_runs(frame)
        documents = _documents_of_runs(frame)
        # This rank's two runs of each sample become two samples.
        qkv, rates = (torch.cat(x.chunk(2), dim=1) for x in (qkv, rates))

        tails = _gather_runs(self._last_inputs(qkv).unflatten(1, (2, -1)).movedim(1, 0), group)
        tail_length = tails.shape[1]
        reach = self.taps.shape[1] - 1
        earlier = F.pad(tails.flatten(0, 1), (0, 0, 0, 0, reach, 0))
        history = torch.cat([earlier.narrow(0, run * tail_length, reach) for run in own_runs], dim=1)
        convolved = causal_convolution(qkv, self.taps, documents=documents, history=history)

        q, k, v, log_decay, beta = self._rule_inputs(convolved, rates)
        key_width, value_width = k.shape[-1], v.shape[-1]
        identity = torch.eye(key_width, dtype=log_decay.dtype, device=v.device)
        start = F.pad(identity, (value_width, 0)).expand(*v.shape[1:3], -1, -1)
        out, ends = gated_delta_rule(q, k, F.pad(v, (0, key_width)), log_decay, beta, documents=documents, state=start)

        constants, factors = _gather_runs(ends.unflatten(0, (2, -1)), group).split([value_width, key_width], dim=-1)
        states = [torch.zeros_like(constants[0])]
        for constant, factor in list(zip(constants, factors, strict=True))[: own_runs[-1]]:
            states.append(constant + factor @ states[-1])
        first_states = torch.cat([states[run] for run in own_runs]).to(out.dtype)
        out, readers = out.split([value_width, key_width], dim=-1)
        out = out + torch.einsum("sbhk,bhkv->sbhv", readers, first_states)
        return torch.cat(out.chunk(2, dim=1))

    def _rule_inputs(self, convolved: Tensor, rates: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        q, k, v = convolved.split(self.widths, dim=-1)
        beta, decay = widen(rates).chunk(2, dim=-1)
        log_decay = -widen(self.a_log).exp() * F.softplus(decay + self.dt_bias)
        by_key_head = (self.key_heads, -1)
        by_value_head = (len(self.a_log), -1)
        q, k, v = q.unflatten(-1, by_key_head), k.unflatten(-1, by_key_head), v.unflatten(-1, by_value_head)
        return q, k, v, log_decay, beta.sigmoid()

    def _last_inputs(self, qkv: Tensor) -> Tensor:
        """Those that later tokens' convolutions see."""
        return qkv[max(len(qkv) - self.taps.shape[1] + 1, 0) :]


def _documents(frame: Frame) -> Documents | None:
    boundaries = frame.documents
    return None if boundaries is None else frame.once(Documents, lambda: Documents(boundaries, frame.device))


def _documents_of_runs(frame: Frame) -> Documents | None:
    documents = _documents(frame)
    return None if documents is None else frame.once((Documents, "runs"), lambda: documents.within(frame.spans))


def _own_runs(frame: Frame) -> list[int]:
    """The places of this rank's two runs among the sequence's 2 x cp."""
    return [start // (stop - start) for start, stop in frame.spans]


def _exchange(by_rank: Tensor, group: Group) -> Tensor:
    """Rank r's row i becomes rank i's row r."""
    one_each = [1] * group.size()
    return autograd.all_to_all(by_rank, group, one_each, one_each)


def _gather_runs(own: Tensor, group: Group) -> Tensor:
    """`[2, ...] -> all-gather -> [2 x cp, ...]`, in the sequence's order."""
    return reorder_runs(autograd.gather_shared(own, group), group.size(), to_ranks=False)
