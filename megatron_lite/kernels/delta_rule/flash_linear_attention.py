"""The delta rule of flash-linear-attention (`pip install fla-core`), where it is installed."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import find_spec

import torch
from torch import Tensor

from megatron_lite.kernels.backend import runs_triton
from megatron_lite.kernels.delta_rule.documents import Documents

_logger = logging.getLogger(__name__)

# Older releases swallow keywords that they do not know, and may not share key heads between value heads.
_OLDEST = (0, 6)
_CHUNK = 64
_WIDEST_KEY = 256


def accepts(k: Tensor, v: Tensor) -> bool:
    """It is made for 16 bits: its fp32 products are rounded to TF32."""
    if not v.is_cuda or v.element_size() != 2 or k.shape[-1] > _WIDEST_KEY:
        return False
    if torch.are_deterministic_algorithms_enabled():  # It picks its tiles by timing them, so two runs may round apart.
        return False
    return runs_triton(v) and _load() is not None


def gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, documents: Documents | None
) -> Tensor:
    """Takes and returns `[s, b, ...]`. The library wants `[b, s, ...]`, and packed samples as one."""
    function = _load()
    assert function is not None
    length, batch_size = v.shape[:2]
    inputs = [x.transpose(0, 1).contiguous() for x in (q, k, v, log_decay, beta)]
    if documents is None:
        out, _ = function(*inputs, use_qk_l2norm_in_kernel=True)
        return out.transpose(0, 1)
    # Left to list the chunks itself, the library would read the boundaries back from the device.
    boundaries, chunks = documents.end_to_end(_CHUNK)
    out, _ = function(
        *(x.flatten(0, 1).unsqueeze(0) for x in inputs),
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=boundaries,
        chunk_indices=chunks,
        chunk_size=_CHUNK,
    )
    return out.view(batch_size, length, *v.shape[2:]).transpose(0, 1)


@cache
def _load() -> Callable[..., tuple[Tensor, Tensor | None]] | None:
    if find_spec("fla") is None:
        return None
    try:
        version = import_module("fla").__version__
        if tuple(map(int, version.split(".")[:2])) < _OLDEST:
            raise ImportError(f"it is release {version}, and {_OLDEST[0]}.{_OLDEST[1]} or later is needed")
        return import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
    except Exception as error:  # It probes the driver and the compiler while it is imported.
        if os.environ.get("LOCAL_RANK", "0") == "0":
            _logger.warning(
                "Warning: flash-linear-attention does not load (%s), so the delta rule runs on our slower kernels. "
                "Run: pip install --upgrade fla-core",
                error,
            )
        return None
