"""Attention over whole sequences, by torch's own differentiable operators."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.kernels.attention.cuda import (
    HEAD_SIZE_MULTIPLE,
    cudnn_can_run,
    cudnn_hides_padding,
    cudnn_keeps,
    has_cuda_flash,
    torch_prefers_cudnn,
    warn_once,
)
from megatron_lite.kernels.attention.flash import TORCH_FLASH, flash_for
from megatron_lite.kernels.attention.products import heads_first, sequence_first

aten = torch.ops.aten

NOT_CUDNN = (
    "--attention-backend fused asks for cuDNN, but another kernel runs. cuDNN needs 16 bits and a head size that it "
    "supports, and takes no packed documents, window, soft cap or deterministic mode. Its dropout must be a multiple "
    "of 1/16, without context parallelism. The length must be a multiple of 256 x --context-parallel-size if that is "
    "above 1, and of 128 if attention is not causal. Use --attention-backend auto."
)


def sdpa(q: Tensor, k: Tensor, v: Tensor, scale: float, probability: float = 0.0, *, causal: bool) -> Tensor:
    """Torch's choice of kernel: `[b, heads, s, d]` -> `[s, b, heads * d]`.

    Flash kernels lay their output out like q, so it flattens to a view of the tensor that they save.
    """
    out = F.scaled_dot_product_attention(q, k, v, None, probability, causal, scale=scale, enable_gqa=True)
    return out.permute(2, 0, 1, 3).flatten(2)


def whole_attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float, probability: float, backend: str, *, causal: bool
) -> Tensor | None:
    """`[s, b, heads, d]` -> `[s, b, heads * d]`, or None if torch has no operator for it that spares the scores."""
    if k.shape != v.shape and (not q.is_cuda or has_cuda_flash(q) or v.shape[-1] % HEAD_SIZE_MULTIPLE):
        # Of the kernels below, only CUDA's memory-efficient one always takes narrower values.
        return None
    if has_cuda_flash(q):
        return _in_16_bits(q, k, v, scale, probability, backend, causal=causal)
    if q.is_cpu:
        return sdpa(heads_first(q), heads_first(k), heads_first(v), scale, causal=causal)
    if q.is_meta:
        # The public function picks the math kernel on meta, which would misstate the memory.
        out, _ = aten._scaled_dot_product_flash_attention_for_cpu(*map(heads_first, (q, k, v)), 0, causal, scale=scale)
        return sequence_first(out).flatten(2)
    if q.is_cuda and q.dtype in (torch.float32, torch.float16) and q.shape[-1] % HEAD_SIZE_MULTIPLE == 0:
        length, batch = q.shape[:2]
        q, k, v = map(heads_first, as_one_ungrouped_sample(q, k, v))
        return sdpa(q, k, v, scale, probability, causal=causal).reshape(length, batch, -1)
    return None


def _in_16_bits(
    q: Tensor, k: Tensor, v: Tensor, scale: float, probability: float, backend: str, *, causal: bool
) -> Tensor | None:
    """One kernel is named by its operator: `sdpa_kernel` would change the choice for every thread."""
    inputs = heads_first(q), heads_first(k), heads_first(v)
    if backend == "fused":
        if cudnn_can_run(*inputs, probability, causal=causal):
            results = aten._scaled_dot_product_cudnn_attention(*inputs, None, True, probability, causal, scale=scale)
            return sequence_first(results[0]).flatten(2)
        warn_once(NOT_CUDNN)
    if probability and flash_for(q, k, drops=True) is None:
        return None
    avoid_cudnn = backend == "flash"
    cudnn_is_right = cudnn_keeps(probability) and cudnn_hides_padding(k.shape[0], causal=causal)
    if not avoid_cudnn and not cudnn_is_right:
        avoid_cudnn = torch_prefers_cudnn(*inputs, probability, causal=causal)
    if not avoid_cudnn:
        return sdpa(*inputs, scale, probability, causal=causal)
    if q.shape[-1] % HEAD_SIZE_MULTIPLE or flash_for(q, k, drops=probability > 0) is not TORCH_FLASH:
        return None
    results = aten._scaled_dot_product_flash_attention(*inputs, probability, causal, scale=scale)
    return sequence_first(results[0]).flatten(2)


def as_one_ungrouped_sample(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The same problem as `[s, 1, b * heads, d]`, for CUDA's memory-efficient kernel.

    That kernel refuses grouped queries, and its output is batch-major: with one sample, that is our order.
    """
    group = q.shape[2] // k.shape[2]
    k, v = (x.unsqueeze(3).expand(-1, -1, -1, group, -1) for x in (k, v))
    q, k, v = (x.reshape(x.shape[0], 1, -1, x.shape[-1]) for x in (q, k, v))
    return q, k, v
