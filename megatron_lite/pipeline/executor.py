"""The one executor: it runs any lowered schedule, evaluation and a single stage included."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.profiler import record_function

from megatron_lite.comm import Group, Work
from megatron_lite.schedule import Compute, Exchange, Pass

# A send's buffer is held until its wait. Waiting this many sends later almost never stalls.
_SENDS_IN_FLIGHT = 2


class Stages(Protocol):
    """This rank's model chunks, over one step's micro-batches."""

    num_stages: int
    num_microbatches: int

    def forward(self, stage: int, microbatch: int, received: Tensor | None) -> Tensor:
        """Hidden states for the next stage; on the last, the scalar that backward starts from."""

    def new_buffer(self) -> Tensor:
        """An empty tensor like those that pass between stages."""

    def backward_pass(self, last: bool, deferred: list[Callable[[], object]] | None) -> AbstractContextManager[None]:
        """Surrounds one backward. Given `deferred`, the work on weight gradients is put there instead."""


class _Executor:
    def __init__(self, stages: Stages, group: Group) -> None:
        self._stages = stages
        self._group = group
        # Messages are keyed by (is a gradient, consuming stage, micro-batch).
        self._outbox: dict[tuple[bool, int, int], Tensor] = {}
        self._inbox: dict[tuple[bool, int, int], tuple[Tensor, Work]] = {}
        self._sending: deque[tuple[Work, list[tuple[Tensor, int]]]] = deque()
        self._graphs: dict[tuple[int, int], tuple[Tensor | None, GradientEdge | Tensor | None]] = {}
        self._weight_work: dict[tuple[int, int], list[Callable[[], object]]] = {}

    def run(self, program: Sequence[Compute | Exchange]) -> None:
        for action in program:
            if isinstance(action, Exchange):
                self._exchange(action)
                continue
            kind, stage, microbatch = action
            with record_function(f"{kind.name.lower()}: stage {stage}, micro-batch {microbatch}"):
                if kind is Pass.FORWARD:
                    self._forward(stage, microbatch)
                elif kind is Pass.BACKWARD_WEIGHT:
                    self._weight_pass(self._weight_work.pop((stage, microbatch)))
                else:
                    self._backward(stage, microbatch, inputs_only=kind is Pass.BACKWARD_INPUT)
        self._retire_sends(0)

    def _exchange(self, exchange: Exchange) -> None:
        sends = [(self._outbox.pop(message[:3]), message.peer) for message in exchange.sends]
        receives = [(self._stages.new_buffer(), message.peer) for message in exchange.receives]
        work = self._group.exchange(sends, receives, async_op=True)
        for message, (buffer, _) in zip(exchange.receives, receives, strict=True):
            self._inbox[message[:3]] = buffer, work
        if sends:
            self._sending.append((work, sends))
            self._retire_sends(_SENDS_IN_FLIGHT)

    def _retire_sends(self, keep: int) -> None:
        while len(self._sending) > keep:
            self._sending[0][0].wait()
            self._sending.popleft()

    def _receive(self, stage: int, microbatch: int, *, backward: bool) -> Tensor:
        key = (backward, stage, microbatch)
        if key in self._outbox:  # The stage that made it is on this rank.
            return self._outbox.pop(key)
        buffer, work = self._inbox.pop(key)
        work.wait()
        return buffer

    def _forward(self, stage: int, microbatch: int) -> None:
        training = torch.is_grad_enabled()
        is_last = stage == self._stages.num_stages - 1
        received = self._receive(stage, microbatch, backward=False).requires_grad_(training) if stage else None
        output = self._stages.forward(stage, microbatch, received)
        if not is_last:
            self._outbox[False, stage + 1, microbatch] = output.detach().contiguous()
        if training:
            # Backward needs only the edge into the graph, so the output's memory goes once it is sent.
            root: GradientEdge | Tensor | None = None
            if output.requires_grad:
                root = output if is_last else get_gradient_edge(output)
            self._graphs[stage, microbatch] = received, root

    def _backward(self, stage: int, microbatch: int, *, inputs_only: bool) -> None:
        received, root = self._graphs.pop((stage, microbatch))
        grad = None if stage == self._stages.num_stages - 1 else self._receive(stage, microbatch, backward=True)
        deferred = self._weight_work.setdefault((stage, microbatch), []) if inputs_only else None
        if root is not None:
            with self._stages.backward_pass(microbatch == self._stages.num_microbatches - 1, deferred):
                torch.autograd.backward(root, grad)
        if received is not None:
            assert received.grad is not None, "a stage's output depends on its input"
            self._outbox[True, stage - 1, microbatch] = received.grad.contiguous()

    @torch.no_grad()
    def _weight_pass(self, work: list[Callable[[], object]]) -> None:
        work.reverse()
        while work:  # Popping frees each layer's tensors as soon as they are used.
            work.pop()()


def run_program(program: Sequence[Compute | Exchange], stages: Stages, group: Group) -> None:
    """Run this rank's actions. For a forward-only program, call it under `torch.no_grad()`."""
    # A rank has one device, so a thread of autograd's own would only add hand-overs and cold caches.
    with torch.autograd.set_multithreading_enabled(False):
        _Executor(stages, group).run(program)
