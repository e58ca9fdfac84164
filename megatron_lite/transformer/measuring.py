"""Measures a sublayer by running it on the meta device."""

from __future__ import annotations

import copy

import torch
from torch.utils.flop_counter import FlopCounterMode

from megatron_lite.architecture.sublayer import SublayerSpec
from megatron_lite.comm import ParallelContext
from megatron_lite.config import TransformerConfig
from megatron_lite.layout import Layout
from megatron_lite.tensor_parallel import Scope
from megatron_lite.transformer.sublayer import Slot, Sublayer

_counted: dict[object, int] = {}


def measure_flops(module: type[Sublayer], spec: SublayerSpec, config: TransformerConfig, seq_length: int) -> int:
    """For one token, forward and backward."""
    length = seq_length or 2
    if (module, spec, length) not in _counted:
        config = copy.copy(config)
        config.set_layout(Layout())
        config.recompute_granularity = None
        meta = torch.device("meta")
        with torch.random.fork_rng(devices=[]), torch.enable_grad(), FlopCounterMode(display=False) as counter:
            sublayer = module.build(spec, Slot(config, Scope(ParallelContext(device=meta), seed=0, name="x")))
            x = torch.zeros(length, 1, spec.hidden_size, dtype=getattr(torch, config.dtype_name), device=meta)
            output, _ = sublayer.run(x.requires_grad_(), sublayer.inputs(sublayer.frame_for(x)), None)
            output.sum().backward()
        _counted[module, spec, length] = counter.get_total_flops() // length
    return _counted[module, spec, length]
