"""Builds one mixer or feed-forward on the meta device, and runs a micro-batch through it, forward and backward."""

from __future__ import annotations

import copy
import os
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from megatron_lite import rng
from megatron_lite.architecture.config import TransformerConfig
from megatron_lite.architecture.model import BranchSpec, model_spec
from megatron_lite.architecture.option import options_of
from megatron_lite.comm import ParallelContext
from megatron_lite.errors import ConfigError
from megatron_lite.kernels.meter import metered_by
from megatron_lite.layout import Layout
from megatron_lite.measuring.estimate import estimate_from_weights
from megatron_lite.measuring.recorder import Recorder
from megatron_lite.measuring.stand_ins import META, FusedAttentionOnMeta, KernelMeter, RecordingContext, RecordingSink
from megatron_lite.measuring.trace import BACKWARD, SublayerTrace
from megatron_lite.models.lora import add_adapters
from megatron_lite.notices import notify
from megatron_lite.schedule.kinds import defers_weights
from megatron_lite.tensor_parallel import Scope
from megatron_lite.transformer.frame import Frame
from megatron_lite.transformer.sublayer import Slot, Sublayer

_TRACES_KEPT = 4096
# Stages are also balanced where no sequence length is known.
_SHORT_SEQUENCE = 64


class Point(NamedTuple):
    """Everything about a micro-batch and its layout that a sublayer can tell.

    Attributes:
        recomputed: The modules that selective recompute covers.
        defers: Whether the schedule runs the weights' backward pass later than the inputs'.
        device: The type of device whose kernels to count.
    """

    seq_length: int
    batch: int = 1
    tp: int = 1
    cp: int = 1
    ep: int = 1
    etp: int = 1
    sequence_parallel: bool = False
    tp_comm_overlap: bool = False
    recomputed: tuple[str, ...] = ()
    defers: bool = False
    device: str = "cuda"
    cp_comm_type: str = "all_gather"

    @classmethod
    def of(cls, model: TransformerConfig, seq_length: int, batch: int, device: str) -> Point:
        """With the model's own parallel sizes and switches, and its first layer's --cp-comm-type."""
        tp = model.tensor_model_parallel_size
        sequence_parallel = bool(model.sequence_parallel) and tp > 1
        recomputed: tuple[str, ...] = ()
        if model.recompute_granularity == "selective":
            recomputed = tuple(model.recompute_modules or ["core_attn"])
        return cls(
            seq_length=seq_length,
            batch=batch,
            tp=tp,
            cp=model.context_parallel_size,
            ep=model.expert_model_parallel_size,
            etp=model.expert_tensor_parallel_size,
            sequence_parallel=sequence_parallel,
            tp_comm_overlap=sequence_parallel and bool(model.tp_comm_overlap),
            recomputed=recomputed,
            defers=defers_weights(model.pipeline_schedule),
            device=device,
            cp_comm_type=model.cp_comm_type_of(0),
        )

    def seen_by(self, branch: BranchSpec) -> Point:
        """Without what this branch cannot tell, so that it is measured less often."""
        point = self if branch.sublayer.has_experts else self._replace(ep=1, etp=1)
        if self.cp_comm_type != "all_gather" and (self.cp == 1 or not branch.sublayer.follows_cp_comm_type):
            return point._replace(cp_comm_type="all_gather")
        return point

    def applied_to(self, model: TransformerConfig) -> TransformerConfig:
        model = copy.copy(model)
        model.pipeline_model_parallel_size = 1
        model.tensor_model_parallel_size = self.tp
        model.context_parallel_size = self.cp
        model.cp_comm_type = (self.cp_comm_type,)
        model.expert_model_parallel_size = self.ep
        model.expert_tensor_parallel_size = self.etp
        model.sequence_parallel = self.sequence_parallel
        model.tp_comm_overlap = self.tp_comm_overlap
        model.recompute_granularity = "selective" if self.recomputed else None
        model.recompute_modules = self.recomputed or None
        return model


# Threaded ranks ask at the same time, and all but the first find the answer here.
_LOCK = threading.RLock()
_traces: dict[object, SublayerTrace] = {}
_announced: set[object] = set()


def measure_sublayer(model: TransformerConfig, branch: BranchSpec, point: Point) -> SublayerTrace:
    """The trace of a branch's sublayer alone, without its norms, on the first rank of a layout.

    A module that cannot run on the meta device at all gets an estimate, and a notice. One that fails only under this
    layout raises a `ConfigError`.

    Args:
        model: Gives the precision, dropout and adapters. Its own layout is not read.
        branch: One of the model's.
        point: The micro-batch and the layout.
    """
    point = point.seen_by(branch)
    key = branch.kind, branch, point, _settings_apart_from_layout(model)
    with _LOCK:
        if key not in _traces:
            trace = _measure_or_estimate(model, branch, point)
            if len(_traces) >= _TRACES_KEPT:
                _traces.clear()
            _traces[key] = trace
        return _traces[key]


def measure_flops(model: TransformerConfig, branch: BranchSpec, seq_length: int) -> int:
    """For one token, forward and backward."""
    length = seq_length or _SHORT_SEQUENCE
    return round(measure_sublayer(model, branch, Point(length)).flops / length)


def _settings_apart_from_layout(model: TransformerConfig) -> str:
    layout = {name for name, details in options_of(model).items() if details.kind == "layout"}
    return repr([getattr(model, entry.name) for entry in fields(model) if entry.repr and entry.name not in layout])


def _measure_or_estimate(model: TransformerConfig, branch: BranchSpec, point: Point) -> SublayerTrace:
    config = point.applied_to(model)
    name = f"The {branch.role} {branch.sublayer.kind}"
    recorder = Recorder()
    context = RecordingContext(config.layout(), recorder)
    with _apart_from_the_caller():
        module = None
        try:
            module = _build(config, branch, context)
            return _run(module, branch, point, recorder)
        except ConfigError:
            raise
        except Exception as error:  # A user's code may raise anything.
            first_line = str(error).partition("\n")[0]
            failure = f"{type(error).__name__}: {first_line}"
            alone = Point(point.seq_length, device=point.device)
            if config.layout() != Layout() and measure_sublayer(model, branch, alone).failure is None:
                raise ConfigError(
                    f"{name} runs on one rank, but fails under TP {point.tp} and CP {point.cp} with {failure}. Mend "
                    "it, or refuse that layout in its spec's check()."
                ) from error
    if branch.kind not in _announced and os.environ.get("RANK", "0") == "0":
        _announced.add(branch.kind)
        notify(
            f"{name} cannot run on the meta device, where tensors have no values ({failure}). Its FLOPs, time and "
            "memory are estimated from its weights, so MFU, the pipeline's split and plans are rough."
        )
    return estimate_from_weights(module, config, point.seq_length, point.batch, failure)


@contextmanager
def _apart_from_the_caller() -> Iterator[None]:
    """The caller's grad mode changes nothing here, and nothing here changes the caller's random numbers."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        with (
            rng.seeded_generator(0, torch.device("cpu")),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
        ):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _build(config: TransformerConfig, branch: BranchSpec, context: ParallelContext) -> Sublayer:
    layers = model_spec(config).layers
    number = next((number for number, layer in enumerate(layers, 1) if branch in layer.branches), 1)
    module = branch.kind.module.build(branch.sublayer, Slot(config, Scope(context, 0, "measured"), number))
    if config.lora_rank:
        add_adapters(nn.ModuleList([module]), config)
    return module


def _run(module: Sublayer, branch: BranchSpec, point: Point, recorder: Recorder) -> SublayerTrace:
    deferred: list[Callable[[], None]] = []
    _attach_sinks(module, recorder, deferred if point.defers else None)
    config = module.config
    frame = Frame(module.scope.context, META, point.seq_length, point.batch, 0, 0, point.batch)
    length = point.seq_length // point.cp // (point.tp if point.sequence_parallel else 1)
    dtype = getattr(torch, config.dtype_name)
    new_input = partial(torch.empty, length, point.batch, config.hidden_size, dtype=dtype, device=META)
    recompute = new_input if config.recomputes("layernorm") and branch.norm_before else None
    source = torch.empty((), device=META, requires_grad=True)

    with recorder, metered_by(KernelMeter(recorder, point.device)), FusedAttentionOnMeta():
        inputs = module.inputs(frame)
        shared = recorder.live_bytes
        recorder.steps.clear()
        output, bias = module.run(_Input.apply(source, new_input), inputs, recompute)
        # An edge lets backward start from the output without keeping it alive.
        edge = get_gradient_edge(output)
        new_gradient = partial(torch.empty, output.shape, dtype=output.dtype, device=META)
        del output, bias
        saved = recorder.live_bytes - shared
        saved_by_experts = recorder.live_bytes_of_experts

        recorder.phase = BACKWARD
        torch.autograd.backward([edge], [new_gradient()])
        del edge
        held = recorder.live_bytes - shared
        held_by_experts = recorder.live_bytes_of_experts
        with torch.no_grad():
            while deferred:
                deferred.pop(0)()
    return SublayerTrace(
        steps=tuple(recorder.steps),
        saved=saved,
        deferred=held if point.defers else 0,
        scratch=recorder.peak_bytes - shared - saved,
        saved_by_experts=saved_by_experts,
        deferred_by_experts=held_by_experts if point.defers else 0,
        shared=shared,
    )


def _attach_sinks(module: nn.Module, recorder: Recorder, deferred: list[Callable[[], None]] | None) -> None:
    """As the engine does: a gradient goes into a buffer that exists already, and autograd's own is dropped."""
    for parameter in module.parameters():
        recorder.weights.add(id(parameter.untyped_storage()))
        if parameter.requires_grad:
            sink = RecordingSink(parameter, recorder, deferred)
            recorder.weights.add(id(sink.target.untyped_storage()))
            parameter.grad_sink = sink  # type: ignore[attr-defined]
            parameter.register_post_accumulate_grad_hook(_drop_gradient)


def _drop_gradient(parameter: Tensor) -> None:
    parameter.grad = None


class _Input(torch.autograd.Function):
    """An input that needs a gradient but is no leaf, so that it lives only as long as the sublayer keeps it."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, make: Callable[[], Tensor]) -> Tensor:
        return make()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        return None, None
