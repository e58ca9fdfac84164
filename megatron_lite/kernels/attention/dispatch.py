"""Choose the attention kernel for a device, dtype and pattern."""

from __future__ import annotations

import torch
from torch import Tensor

from megatron_lite.kernels.attention.blockwise import CpuFlashBlocks, MatmulBlocks
from megatron_lite.kernels.attention.cuda import (
    HEAD_SIZE_MULTIPLE,
    cudnn_can_run,
    cudnn_takes_blocks,
    fused_kernels_repeat,
    has_cuda_flash,
    torch_prefers_cudnn,
    warn_once,
)
from megatron_lite.kernels.attention.dense import CpuDense, CudnnDense, DenseKernel, FlashDense
from megatron_lite.kernels.attention.flash import flash_for
from megatron_lite.kernels.attention.function import AsyncExpansion, Kernel, KernelAttention, KeyValueExpansion
from megatron_lite.kernels.attention.packed_zigzag import PackedZigzag, plan_runs
from megatron_lite.kernels.attention.pattern import Pattern
from megatron_lite.kernels.attention.products import heads_first
from megatron_lite.kernels.attention.unfused import Unfused
from megatron_lite.kernels.attention.varlen import VarlenFlash
from megatron_lite.kernels.attention.whole import NOT_CUDNN, whole_attention
from megatron_lite.kernels.attention.zigzag import Zigzag
from megatron_lite.layout import context_spans
from megatron_lite.rng import Dropout, seeded_generator

_BACKENDS = ("auto", "flash", "fused")


def dropout_is_hashed(device: torch.device, fused: bool = True, has_mask: bool = False) -> bool:
    """Whether `attention` drops exactly what `Dropout.keep` says, so that no layout changes the mask.

    If not, a kernel may draw from a generator seeded with the key alone. Ranks then need keys of
    their own, or they would all drop the same local positions.
    """
    return not fused or has_mask or device.type != "cuda"


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pattern: Pattern,
    *,
    scale: float,
    mask: Tensor | None = None,
    dropout: Dropout | None = None,
    fused: bool = True,
    expand: KeyValueExpansion | None = None,
    backend: str = "auto",
    deterministic: bool = False,
) -> Tensor:
    """softmax(scale * q k^T) v over the keys that `pattern` shows, as `[s_q, b, heads * d]`.

    The scores are held in memory if `fused` is false, if there is a `mask`, or if there is `dropout`
    anywhere but on CUDA. Otherwise memory is linear in the sequence length.

    Args:
        q: `[s_q, b, heads, d]`, the queries of `pattern.spans`.
        k, v: `[s_k, b, kv_heads, d]`; with `expand`, this rank's shards. Views need no copy if their
            last dimension is contiguous.
        mask: Bool, broadcastable to `[b, heads, s_q, s_k]`. Scores where it is True become -10000.
        dropout: Its `rows` are `[b, heads, s_q]`.
        expand: Its `gather` runs once in forward and once in backward, and then its `reduce` once.
        backend: On CUDA, "flash" asks for FlashAttention and "fused" for cuDNN. Where that one cannot run,
            another does, with a warning.
        deterministic: Whether CUDA must give the same gradients in every run. Its fused kernels do only under
            `torch.use_deterministic_algorithms(True)`. Otherwise slower blocks of matrix products run.
    """
    _check_shapes(q, k, v, pattern, sharded=expand is not None)
    if backend not in _BACKENDS:
        raise ValueError(f"the attention backend is {backend!r}; use one of {list(_BACKENDS)}")
    if q.stride(3) != 1 or k.stride(3) != 1 or v.stride(3) != 1:
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    if dropout is not None and dropout.probability == 0:
        dropout = None

    if not fused or mask is not None or (dropout is not None and dropout_is_hashed(q.device)):
        return KernelAttention.apply(q, k, v, Unfused(pattern, scale, mask, dropout), expand).flatten(2)
    if deterministic and q.is_cuda and not fused_kernels_repeat():
        warn_once(
            "deterministic_mode runs attention as matrix products, which is slow. "
            "Call torch.use_deterministic_algorithms(True), and the fused kernels repeat too."
        )
        return KernelAttention.apply(q, k, v, MatmulBlocks(pattern, scale, dropout=dropout), expand).flatten(2)
    if dropout is None:
        return _fused(q, k, v, pattern, scale, None, expand, backend)
    with seeded_generator(dropout.key, q.device):
        return _fused(q, k, v, pattern, scale, dropout, expand, backend)


def _fused(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pattern: Pattern,
    scale: float,
    dropout: Dropout | None,
    expand: KeyValueExpansion | None,
    backend: str,
) -> Tensor:
    if backend != "auto" and q.is_cuda and not has_cuda_flash(q):
        warn_once(
            f"--attention-backend {backend} has no kernel for {q.dtype} heads of size {q.shape[3]} on this GPU, "
            "so another runs. Use --bf16 or --fp16, or --attention-backend auto."
        )
        backend = "auto"
    if expand is None and pattern.is_plain:
        probability = 0.0 if dropout is None else dropout.probability
        out = whole_attention(q, k, v, scale, probability, backend, causal=pattern.causal)
        if out is not None:
            return out
    if dropout is None and isinstance(expand, AsyncExpansion):
        kernel = _overlapping_kernel(q, k, pattern, scale, expand, backend)
        if kernel is not None:
            return KernelAttention.apply(q, k, v, kernel, None).flatten(2)
    if backend == "fused" and q.is_cuda:
        warn_once(NOT_CUDNN)
    return KernelAttention.apply(q, k, v, _kernel_for(q, k, pattern, scale, dropout), expand).flatten(2)


def _kernel_for(q: Tensor, k: Tensor, pattern: Pattern, scale: float, dropout: Dropout | None) -> Kernel:
    """A kernel for any pattern. cuDNN's is none: it would build a plan for each new shape, and documents vary."""
    if q.is_cpu or q.is_meta:
        return CpuFlashBlocks(pattern, scale)
    flash = flash_for(q, k, windowed=pattern.window is not None, drops=dropout is not None)
    if flash is None:
        return MatmulBlocks(pattern, scale, dropout=dropout)
    return VarlenFlash(pattern, scale, 0.0 if dropout is None else dropout.probability, flash)


def _overlapping_kernel(
    q: Tensor, k: Tensor, pattern: Pattern, scale: float, expand: AsyncExpansion, backend: str
) -> Kernel | None:
    """A kernel that hides context parallelism's traffic, if one fits. Every rank comes to the same answer."""
    if not pattern.causal or pattern.is_windowed or expand.ranks == 1 or k.shape[0] != q.shape[0]:
        return None
    if pattern.spans != context_spans(pattern.seq_length, expand.ranks, expand.rank):
        return None
    # Each packed sample would need calls of its own. On ROCm, a packed batch's logsumexp has another layout.
    if pattern.is_packed and (q.shape[1] > 1 or torch.version.hip is not None):
        return None
    dense = _dense_kernel(q, k, scale, backend, shapes_repeat=not pattern.is_packed)
    if dense is None:
        return None
    if not pattern.is_packed:
        return Zigzag(dense, expand)
    runs = pattern.cached("runs", lambda: plan_runs(pattern))
    return PackedZigzag(runs, tuple(_kernel_for(q, k, run.own, scale, None) for run in runs), dense, expand)


def _dense_kernel(q: Tensor, k: Tensor, scale: float, backend: str, *, shapes_repeat: bool) -> DenseKernel | None:
    if q.is_cpu or q.is_meta:
        return CpuDense(scale)
    if not has_cuda_flash(q) or q.shape[3] % HEAD_SIZE_MULTIPLE:
        return None
    if shapes_repeat and backend != "flash" and cudnn_takes_blocks(q.shape[0] // 2, q.shape[3]):
        keys = heads_first(k)
        wants_cudnn = cudnn_can_run if backend == "fused" else torch_prefers_cudnn
        if wants_cudnn(heads_first(q), keys, keys, 0.0, causal=True):
            return CudnnDense(scale)
    if backend == "fused":
        warn_once(NOT_CUDNN)
    flash = flash_for(q, k)
    return None if flash is None else FlashDense(scale, flash)


def _check_shapes(q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, *, sharded: bool) -> None:
    queries, keys = q.shape, k.shape
    if (
        not len(queries) == len(keys) == 4
        or keys != v.shape
        or (queries[1], queries[3]) != (keys[1], keys[3])
        or queries[2] % keys[2]
    ):
        raise ValueError(
            "attention needs q [s_q, b, heads, d] and k, v [s_k, b, kv_heads, d], where kv_heads divides "
            f"heads; got {list(q.shape)}, {list(k.shape)} and {list(v.shape)}"
        )
    if queries[0] != pattern.query_length or (not sharded and keys[0] != pattern.seq_length):
        raise ValueError(
            f"the pattern has {pattern.query_length} queries and {pattern.seq_length} keys, "
            f"but the tensors have {q.shape[0]} and {k.shape[0]}"
        )
    if pattern.documents is not None and len(pattern.documents) != q.shape[1]:
        raise ValueError(
            f"the pattern has documents for {len(pattern.documents)} samples, but the batch has {q.shape[1]}"
        )
