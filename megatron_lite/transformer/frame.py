"""Where one micro-batch's tokens sit in the run, which is all that layers need to be layout-free."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from megatron_lite import rng
from megatron_lite.comm import ParallelContext
from megatron_lite.config import TransformerConfig
from megatron_lite.layout import context_spans
from megatron_lite.tensor_parallel import Scope, ShardedModule

Value = TypeVar("Value")

_REPLAYABLE_FORWARDS = 4096


class RouterReport(NamedTuple):
    """This rank's share of a layer's routing: its tokens per expert, and its losses before their weights."""

    load: Tensor
    balancing_loss: Tensor
    z_loss: Tensor


class GenerationCache(Protocol):
    """Remembers each mixer's past, so that generation need not compute it again.

    Attributes:
        capacity: The most tokens that the text will have.
        positions: Of this pass's tokens: the prompt, or one new token. Any further rows of a pass are padding.
    """

    capacity: int
    positions: range

    def state(self, layer: str, make: Callable[[], Value]) -> Value:
        """What the mixer `layer` keeps between passes. The first call makes it."""

    def attend(
        self, layer: str, q: Tensor, k: Tensor, v: Tensor, scale: float, *, window: int | None = None, **changes: Any
    ) -> Tensor:
        """Causal attention of new tokens over the earlier ones and themselves, as `[s, b, heads * d]`."""


AttentionCache = GenerationCache


@dataclass(eq=False)
class Frame:
    """One micro-batch, on one rank. Recompute sees the same frame, so it repeats the forward exactly.

    Attributes:
        seq_length: Of the whole sequence, before context or sequence parallelism splits it.
        key: Digests the seed and the step; each dropout site derives its own from it.
        first_sample: The micro-batch's offset in the step's global batch.
        step_samples: The number of samples that the router's losses are averaged over.
        loss_scale: Multiplies the gradient of those losses, as it does the main loss's under fp16.
        position_ids: `[s/cp, b]`, where they differ from the places in the sequence.
        documents: For each sample, the boundaries (0, ..., seq_length) that attention never crosses.
        mask: An explicit attention mask; True is hidden.
        cache: In generation, the tokens that came before these.
        routing: Filled by the routers, by layer. Recompute overwrites an entry, so none counts twice.
        lengths: `[b]`: where each sample's padding starts, if any has some.
        tokens_so_far: In inference, the number of real tokens up to this pass's last.
        balancing_costs: For `global_aux_loss`, by layer, `[1, E]`: the loss for each unit of a real token's score.
        replayed_experts: By layer, `[s/cp, b, k]`: the experts to use. Where they are -1, the router chooses.
        recorded_experts: If it is there, the routers put their choices in it by layer, as `[s/cp/tp, b, k]`.
    """

    context: ParallelContext
    device: torch.device
    seq_length: int
    batch_size: int
    key: int
    first_sample: int
    step_samples: int
    loss_scale: Tensor | None = None
    position_ids: Tensor | None = None
    documents: tuple[tuple[int, ...], ...] | None = None
    mask: Tensor | None = None
    cache: GenerationCache | None = None
    routing: dict[int, RouterReport] = field(default_factory=dict)
    _shared: dict[Hashable, Any] = field(default_factory=dict)
    lengths: Tensor | None = field(default=None, kw_only=True)
    tokens_so_far: int | None = field(default=None, kw_only=True)
    balancing_costs: Mapping[int, Tensor] | None = field(default=None, kw_only=True)
    replayed_experts: Mapping[int, Tensor] = field(default_factory=dict, kw_only=True)
    recorded_experts: dict[int, Tensor] | None = field(default=None, kw_only=True)

    @property
    def text_length(self) -> int:
        """Of the whole text, on every rank: with its cached tokens, and without the padding that inference adds."""
        return self.tokens_so_far or self.seq_length

    @cached_property
    def spans(self) -> tuple[tuple[int, int], ...]:
        return context_spans(self.seq_length, self.context.layout.cp, self.context.coordinates.cp)

    @cached_property
    def places(self) -> Tensor:
        """`[s/cp, 1]`: where in the sequence each of this rank's tokens is."""
        return torch.cat([torch.arange(*span, device=self.device) for span in self.spans]).unsqueeze(1)

    @property
    def positions(self) -> Tensor:
        """`[s/cp, b or 1]`: what the position encoding sees."""
        return self.places if self.position_ids is None else self.position_ids

    @cached_property
    def rows(self) -> Tensor:
        """`[s/cp, b]`: each token's number in the step's global batch."""
        samples = torch.arange(self.first_sample, self.first_sample + self.batch_size, device=self.device)
        return samples * self.seq_length + self.places

    def shard(self, per_token: Tensor, sequence_parallel: bool) -> Tensor:
        """The part of a `[s/cp, ...]` tensor that lies beside this rank's residual stream."""
        if not sequence_parallel:
            return per_token
        return per_token.chunk(self.context.layout.tp)[self.context.coordinates.tp]

    def dropout(self, probability: float, site: str, sequence_parallel: bool) -> rng.Dropout | None:
        """The mask of a site on the residual stream."""
        if not probability:
            return None
        return rng.Dropout(probability, rng.derive_key(self.key, site), self.shard(self.rows, sequence_parallel))

    def once(self, name: Hashable, compute: Callable[[], Value]) -> Value:
        """Share a value between the layers."""
        if name not in self._shared:
            self._shared[name] = compute()
        return self._shared[name]


class FramedModule(ShardedModule):
    """A module that can run outside the engine, where it makes its own frames."""

    def __init__(self, config: TransformerConfig, scope: Scope) -> None:
        super().__init__(config, scope)
        self.sequence_parallel = config.sequence_parallel and scope.context.layout.tp > 1
        self._drops = bool(config.hidden_dropout or config.attention_dropout)
        self._training_forwards = 0
        self._forward_of_ticket: dict[int, int] = {}

    def _forward_number(self) -> int:
        """Counts training forwards, but gives a replay by `torch.utils.checkpoint` its original's number.

        A replay restores torch's generator, so it draws the same ticket.
        """
        if not (self.training and self._drops):
            return 0
        ticket = rng.draw_seed()
        known = self._forward_of_ticket
        if torch._C._current_graph_task_id() == -1:  # Not inside a backward pass.
            self._training_forwards += 1
            known[ticket] = self._training_forwards
            if len(known) > _REPLAYABLE_FORWARDS:
                del known[next(iter(known))]
        elif ticket not in known:
            raise RuntimeError(
                "This module's dropout cannot be replayed without torch's generator state. Checkpoint it with "
                "preserve_rng_state=True, or use recompute_granularity='full' instead."
            )
        return known[ticket]

    def new_frame(self, local_length: int, batch_size: int, device: torch.device, **details: Any) -> Frame:
        """`local_length` is s/cp. Each training forward gets new dropout masks."""
        context = self.scope.context
        seq_length = local_length * context.layout.cp
        if context.layout.cp > 1 and local_length % 2:
            raise ValueError(f"Under context parallelism a rank holds two equal runs, but got {local_length} tokens.")
        key = rng.derive_key(self.scope.seed, "step", self._forward_number())
        first_sample = context.coordinates.dp * batch_size
        return Frame(context, device, seq_length, batch_size, key, first_sample, batch_size, **details)

    def frame_for(self, hidden_states: Tensor, mask: Tensor | None = None) -> Frame:
        if hidden_states.dim() != 3:
            raise ValueError(f"Expected hidden states of shape [s, b, h], but got {list(hidden_states.shape)}.")
        length = len(hidden_states) * (self.scope.context.layout.tp if self.sequence_parallel else 1)
        return self.new_frame(length, hidden_states.shape[1], hidden_states.device, mask=mask)
