"""What a measured module runs against, in place of a GPU's kernels, its peers and the engine's gradient buffers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from megatron_lite.comm import FakeProcessGroup, Group, ParallelContext, Work
from megatron_lite.comm.group import Call
from megatron_lite.kernels import RowGroups, torch_backend
from megatron_lite.kernels.attention import Pattern
from megatron_lite.kernels.attention.function import KernelAttention, KeyValueExpansion, RingExpansion
from megatron_lite.kernels.precision import compute_dtype
from megatron_lite.kernels.weight_gradient import Accumulate
from megatron_lite.layout import Layout
from megatron_lite.measuring.recorder import Recorder
from megatron_lite.measuring.trace import (
    UNFUSED,
    WEIGHT,
    Attend,
    AttentionShape,
    Collective,
    Product,
    attention_kernel,
)
from megatron_lite.torch_private import cpu_flash_attention

META = torch.device("meta")


class RecordingContext(ParallelContext):
    """The first rank of a layout. Its groups only tell the recorder of their calls."""

    def __init__(self, layout: Layout, recorder: Recorder) -> None:
        self._recorder = recorder
        super().__init__(layout, FakeProcessGroup(0, layout.world_size), META)

    def _create_groups(self) -> None:
        """They are made when they are asked for."""

    def group(self, *axes: str, channel: str = "compute") -> Group:
        return _RecordingGroup(axes, math.prod(map(self.layout.size, axes)), self._recorder)


class _RecordingGroup(FakeProcessGroup):
    device = META

    def __init__(self, axes: tuple[str, ...], size: int, recorder: Recorder) -> None:
        super().__init__(0, size)
        self._axes = axes
        self._recorder = recorder

    def launch(self, call: Call) -> Work:
        steps = self._recorder.steps
        place = len(steps)
        nbytes = max(tensor.nbytes for tensor in call.inputs + call.outputs)
        collective = Collective(self._recorder.phase, call.op, self._axes, nbytes)
        steps.append(collective)

        def finish() -> None:
            if not call.blocking:  # Naming the call also keeps its buffers alive until now, as a real group does.
                steps[place] = collective._replace(hidden_by=len(steps) - place - 1)

        return Work(finish)


class RecordingSink:
    """A parameter's gradient buffer. With `deferred`, it leaves the weight's pass in that list."""

    stand_in = None

    def __init__(self, parameter: Tensor, recorder: Recorder, deferred: list[Callable[[], None]] | None) -> None:
        self.target = torch.empty(parameter.shape, dtype=compute_dtype(parameter.dtype), device=META)
        self.deferring = deferred is not None
        self._recorder = recorder
        self._deferred = deferred

    def submit(self, accumulate: Accumulate) -> None:
        if self._deferred is None:
            self._run(accumulate)
        else:
            self._deferred.append(partial(self._run, accumulate))

    def _run(self, accumulate: Accumulate) -> None:
        phase = self._recorder.phase
        self._recorder.phase = WEIGHT
        accumulate(self.target)
        self._recorder.phase = phase


class KernelMeter:
    """The `kernels.meter.Meter` of a recorder, for a `device` of the type "cuda" or "cpu"."""

    def __init__(self, recorder: Recorder, device: str) -> None:
        self.backend = _FusedBackend(recorder)
        self._recorder = recorder
        self._device = device

    def add_product(self, target: Tensor, left: Tensor, right: Tensor) -> None:
        self._recorder.add_launch([target, left, right, target], [Product(len(left), *right.shape)])

    def attention(self, q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, **options: Any) -> Tensor:
        drops = options["dropout"] is not None
        fused = options["fused"] and options["mask"] is None
        ring = isinstance(options["expand"], RingExpansion) and options["mask"] is None
        capped = options["softcap"] is not None
        shape = AttentionShape(
            seq_length=pattern.seq_length,
            batch=q.shape[1],
            cp=pattern.seq_length // len(q),
            heads=q.shape[2],
            kv_heads=k.shape[2],
            head_size=q.shape[3],
            value_size=v.shape[3],
            size=q.itemsize,
            window=pattern.window,
            kernel=attention_kernel(self._device, fused=fused, drops=drops, capped=capped, ring=ring),
            drops=drops,
            ring=ring,
            gathers=options["expand"] is not None,
        )
        kernel = _Attention(self._recorder, shape, shape.scratch_bytes(self._device), options["expand"])
        return KernelAttention.apply(q, k, v, kernel, None, options["sinks"], options["rebuild"]).flatten(2)


class _FusedBackend:
    """`torch_backend`, with each call as one kernel. It would loop over experts, so their products are only counted."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return partial(self._recorder.as_one_kernel, getattr(torch_backend, name))

    def grouped_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, groups: RowGroups) -> Tensor:
        output = x.new_empty(len(x), weight.shape[1])
        self._count([x, weight, output], Product(len(x), x.shape[1], output.shape[1]), groups)
        return output

    def grouped_linear_input_grad(self, grad: Tensor, weight: Tensor, groups: RowGroups) -> Tensor:
        return self.grouped_linear(grad, weight.mT, None, groups)

    def accumulate_grouped_weight_grad(self, target: Tensor, grad: Tensor, x: Tensor, groups: RowGroups) -> None:
        self._count([target, grad, x, target], Product(grad.shape[1], len(x), x.shape[1]), groups)

    def accumulate_grouped_bias_grad(self, target: Tensor, grad: Tensor, groups: RowGroups) -> None:
        self._recorder.add_launch([target, grad], [])

    def _count(self, touched: list[Tensor], product: Product, groups: RowGroups) -> None:
        self._recorder.add_launch(touched, [product], experts=len(groups.sizes))


class _Attention:
    """An attention kernel that saves what the real one does, and makes the same collectives."""

    def __init__(
        self, recorder: Recorder, shape: AttentionShape, scratch_bytes: int, expand: KeyValueExpansion | None
    ) -> None:
        self._recorder = recorder
        self._shape = shape
        self._scratch_bytes = scratch_bytes
        self._expand = expand

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        with self._one_step(is_gradient=False):
            if self._shape.ring:
                self._go_round(k.dtype)
            elif self._expand is not None:
                self._expand.gather(k, v)
        output = q.new_empty(*q.shape[:3], v.shape[3])
        if self._shape.kernel == UNFUSED:
            return output, (output, q.new_empty(*q.shape[:3], self._shape.seq_length))
        return output, (output, q.new_empty(*q.shape[:3], 1, dtype=compute_dtype(q.dtype)))

    def logsumexps(self, saved: tuple[Tensor, ...]) -> list[Tensor]:
        return [saved[1][..., 0]]

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, saved: tuple[Tensor, ...]
    ) -> tuple[Tensor, Tensor, Tensor]:
        with self._one_step(is_gradient=True):
            if self._shape.ring:
                self._go_round(k.dtype)
                self._go_round(compute_dtype(k.dtype))
            elif self._expand is not None:
                self._expand.reduce(*self._expand.gather(k, v))
        gradients = q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)
        q.new_empty(self._scratch_bytes, dtype=torch.uint8)  # This raises the recorder's peak.
        return gradients

    def _go_round(self, dtype: torch.dtype) -> None:
        assert isinstance(self._expand, RingExpansion)
        message = torch.empty(self._shape.shard_elements, dtype=dtype, device=META)
        for _ in range(self._expand.ranks - 1):
            self._expand.start_pass(message, message)()

    @contextmanager
    def _one_step(self, *, is_gradient: bool) -> Iterator[None]:
        steps = self._recorder.steps
        start = len(steps)
        with self._recorder.unrecorded():
            yield
        steps[start:] = [step._replace(in_attention=True) for step in steps[start:] if isinstance(step, Collective)]
        steps.append(Attend(self._recorder.phase, self._shape, is_gradient))


class FusedAttentionOnMeta(TorchFunctionMode):
    """On the meta device torch's own attention would store its scores, which on a GPU it does not."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func is F.scaled_dot_product_attention:
            func = _scaled_dot_product_attention
        return func(*args, **(kwargs or {}))


def _scaled_dot_product_attention(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if not (query.is_meta and query.dim() == 4 and key.shape == value.shape):
        return F.scaled_dot_product_attention(query, key, value, *args, **kwargs)
    output, _ = cpu_flash_attention(query, key, value, is_causal=True)
    return output
