"""A rough trace, for a module that cannot run without values."""

from __future__ import annotations

import torch
from torch import nn

from megatron_lite.architecture.config import TransformerConfig
from megatron_lite.measuring.trace import (
    BACKWARD,
    FORWARD,
    WEIGHT,
    Collective,
    Launch,
    Product,
    SublayerTrace,
    TraceStep,
)


def estimate_from_weights(
    module: nn.Module | None, config: TransformerConfig, seq_length: int, batch: int, failure: str
) -> SublayerTrace:
    """As if each of the module's matrices multiplied every token, and backward needed its input and its output.

    Without a `module`, there is one square matrix.
    """
    size = getattr(torch, config.dtype_name).itemsize
    hidden = config.hidden_size
    tokens = seq_length * batch // config.context_parallel_size
    matrices: list[torch.Tensor] = []
    if module is not None:
        matrices += [weight for weight in module.parameters() if weight.dim() > 1]
    stream_bytes = tokens * hidden * size

    steps: list[TraceStep] = []
    saved = 0
    for weight in matrices or [torch.empty(hidden, hidden, device="meta")]:
        outputs = len(weight)
        inputs = weight.numel() // outputs
        nbytes = tokens * (inputs + outputs) * size
        saved += nbytes
        phases = (FORWARD, BACKWARD, WEIGHT) if weight.requires_grad else (FORWARD, BACKWARD)
        steps += [Launch(phase, nbytes, weight.nbytes, (Product(tokens, inputs, outputs),), size) for phase in phases]
    if config.tensor_model_parallel_size > 1:
        steps += [Collective(phase, "all_reduce", ("tp",), stream_bytes) for phase in (FORWARD, BACKWARD)]
    if config.context_parallel_size > 1:
        whole = stream_bytes * config.context_parallel_size
        steps.append(Collective(FORWARD, "all_gather", ("cp",), whole))
        steps.append(Collective(BACKWARD, "reduce_scatter", ("cp",), whole))
    return SublayerTrace(steps=tuple(steps), saved=saved, deferred=saved, scratch=saved, failure=failure)
