"""Choose the attention kernel for a device, dtype and pattern."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from megatron_lite.kernels.attention.blockwise import CpuFlashBlocks, MatmulBlocks
from megatron_lite.kernels.attention.cuda import (
    HEAD_SIZE_MULTIPLE,
    cudnn_can_run,
    cudnn_hides_padding,
    cudnn_takes_blocks,
    fused_kernels_repeat,
    has_cuda_flash,
    torch_prefers_cudnn,
    warn_once,
)
from megatron_lite.kernels.attention.dense import CpuDense, CudnnDense, DenseKernel, FlashDense, OneBlock
from megatron_lite.kernels.attention.flash import flash_for
from megatron_lite.kernels.attention.function import (
    AsyncExpansion,
    Kernel,
    KernelAttention,
    KeyValueExpansion,
    Rebuild,
    RingExpansion,
)
from megatron_lite.kernels.attention.matmul_dense import MatmulDense
from megatron_lite.kernels.attention.packed_zigzag import PackedZigzag, plan_runs
from megatron_lite.kernels.attention.padded_values import PaddedValues
from megatron_lite.kernels.attention.pattern import Pattern
from megatron_lite.kernels.attention.products import heads_first, pad_channels
from megatron_lite.kernels.attention.ring import Ring
from megatron_lite.kernels.attention.ring_plan import RingPlan, Tile, plan_ring
from megatron_lite.kernels.attention.unfused import Unfused
from megatron_lite.kernels.attention.varlen import VarlenFlash
from megatron_lite.kernels.attention.whole import NOT_CUDNN, whole_attention
from megatron_lite.kernels.attention.whole import as_one_ungrouped_sample as as_one_ungrouped_sample  # Released here.
from megatron_lite.kernels.attention.zigzag import Zigzag
from megatron_lite.kernels.backend import runs_triton
from megatron_lite.kernels.meter import meter_for
from megatron_lite.kernels.softcap import check_softcap
from megatron_lite.layout import context_spans
from megatron_lite.rng import Dropout, seeded_generator

_BACKENDS = ("auto", "flash", "fused")
_CAP_IS_SLOW = (
    "The kernel that caps attention's scores needs Triton and 16 bits, and takes neither dropout nor --cp-comm-type "
    "p2p. So slower matrix products run."
)
_DETERMINISM_IS_SLOW = (
    "deterministic_mode runs attention as matrix products, which is slow. "
    "Call torch.use_deterministic_algorithms(True), and the fused kernels repeat too."
)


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
    softcap: float | None = None,
    sinks: Tensor | None = None,
    rebuild: Rebuild | None = None,
) -> Tensor:
    """softmax(scale * q k^T) v over the keys that `pattern` shows, as `[s_q, b, heads * d_v]`.

    The scores are held in memory if `fused` is false, if there is a `mask`, or if there is `dropout`
    anywhere but on CUDA. Otherwise memory is linear in the sequence length.

    Args:
        q: `[s_q, b, heads, d]`, the queries of `pattern.spans`.
        k, v: `[s_k, b, kv_heads, d]` and `[s_k, b, kv_heads, d_v]`; with `expand`, this rank's shards. Views need
            no copy if their last dimension is contiguous.
        mask: Bool, broadcastable to `[b, heads, s_q, s_k]`. Scores where it is True become -10000.
        dropout: Its `rows` are `[b, heads, s_q]`.
        expand: Its `gather` runs once in forward and once in backward, and then its `reduce` once. A
            `RingExpansion` passes the shards round instead, and then no scores are held unless there is a `mask`.
        backend: On CUDA, "flash" asks for FlashAttention and "fused" for cuDNN. Where that one cannot run,
            another does, with a warning.
        deterministic: Whether CUDA must give the same gradients in every run. Its fused kernels do only under
            `torch.use_deterministic_algorithms(True)`. Otherwise slower blocks of matrix products run.
        softcap: Scaled scores become softcap * tanh(scores / softcap), before any mask. None of torch's fused
            kernels has a cap, so ours in Triton runs, or else blocks of matrix products.
        sinks: `[heads]`. Each is one more logit in its head's softmax, which is not scaled, capped or dropped, and has
            no value. Their gradient is that of these queries: under context parallelism, one term of a sum.
        rebuild: If given, q, k and v are not saved. Their last dimension must be contiguous.
    """
    check_softcap(softcap)
    if sinks is not None and sinks.shape != q.shape[2:3]:
        raise ValueError(f"attention needs one sink for each head of q {list(q.shape)}, not {list(sinks.shape)}")
    _check_shapes(q, k, v, pattern, sharded=expand is not None)
    if backend not in _BACKENDS:
        raise ValueError(f"the attention backend is {backend!r}; use one of {list(_BACKENDS)}")
    if q.stride(3) != 1 or k.stride(3) != 1 or v.stride(3) != 1:
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    if dropout is not None and dropout.probability == 0:
        dropout = None

    if v.shape[3] > q.shape[3]:
        # No fused kernel takes wider values. Zeros change no score.
        q, k, v = _as_wide_as_values(q, k, v)
        if rebuild is not None:
            rebuild = rebuild._replace(function=partial(_rebuild_as_wide_as_values, rebuild.function))

    if meter := meter_for(q):
        return meter.attention(
            q,
            k,
            v,
            pattern,
            mask=mask,
            dropout=dropout,
            fused=fused,
            expand=expand,
            softcap=softcap,
            sinks=sinks,
            rebuild=rebuild,
        )

    kernel: Kernel
    if isinstance(expand, RingExpansion) and mask is None:
        plan = pattern.cached(("ring", expand.ranks), lambda: plan_ring(pattern, expand.rank, expand.ranks))
        dense = None
        if fused and _flash_gives_the_same(q, dropout, softcap, deterministic=deterministic):
            dense = _dense_kernel_of_ring(q, k, v, pattern, scale, dropout, backend)
        if dense is None:
            kernel = _ring_of_products(plan, expand, scale, dropout, softcap)
        else:
            kernel = _fused_ring(q, k, v, plan, expand, scale, dropout, dense)
        with nullcontext() if dropout is None or dense is None else seeded_generator(dropout.key, q.device):
            return KernelAttention.apply(q, k, v, kernel, None, sinks, rebuild).flatten(2)

    if not fused or mask is not None or (dropout is not None and dropout_is_hashed(q.device)):
        kernel = Unfused(pattern, scale, mask, dropout, softcap=softcap, for_sinks=sinks is not None)
    elif softcap is not None:
        if backend == "fused" and q.is_cuda:
            warn_once(NOT_CUDNN)
        kernel = _fit_values(_capped_kernel(q, pattern, scale, dropout, softcap), k, v)
    elif deterministic and q.is_cuda and not fused_kernels_repeat():
        warn_once(_DETERMINISM_IS_SLOW)
        kernel = MatmulBlocks(pattern, scale, dropout=dropout)
    elif dropout is None:
        return _fused(
            q, k, v, pattern, scale=scale, dropout=None, expand=expand, backend=backend, sinks=sinks, rebuild=rebuild
        )
    else:
        with seeded_generator(dropout.key, q.device):
            return _fused(
                q,
                k,
                v,
                pattern,
                scale=scale,
                dropout=dropout,
                expand=expand,
                backend=backend,
                sinks=sinks,
                rebuild=rebuild,
            )
    return KernelAttention.apply(q, k, v, kernel, expand, sinks, rebuild).flatten(2)


def _as_wide_as_values(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return pad_channels(q, v.shape[3]), pad_channels(k, v.shape[3]), v


def _rebuild_as_wide_as_values(function: Callable[..., tuple[Tensor, ...]], *tensors: Tensor) -> tuple[Tensor, ...]:
    return _as_wide_as_values(*function(*tensors))


def _fused(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pattern: Pattern,
    *,
    scale: float,
    dropout: Dropout | None,
    expand: KeyValueExpansion | None,
    backend: str,
    sinks: Tensor | None,
    rebuild: Rebuild | None,
) -> Tensor:
    if backend != "auto" and q.is_cuda and not has_cuda_flash(q):
        warn_once(
            f"--attention-backend {backend} has no kernel for {q.dtype} heads of size {q.shape[3]} on this GPU, "
            "so another runs. Use --bf16 or --fp16, or --attention-backend auto."
        )
        backend = "auto"
    is_whole = expand is None and pattern.is_plain
    needs_own_backward = sinks is not None or rebuild is not None
    if is_whole and not needs_own_backward:
        probability = 0.0 if dropout is None else dropout.probability
        out = whole_attention(q, k, v, scale, probability, backend, causal=pattern.causal)
        if out is not None:
            return out

    kernel = None
    if dropout is None and isinstance(expand, AsyncExpansion):
        kernel = _overlapping_kernel(q, k, v, pattern, scale, expand, backend)
    elif dropout is None and is_whole and (needs_own_backward or k.shape != v.shape):
        kernel = _one_block_kernel(q, k, v, scale, backend, causal=pattern.causal)
    if kernel is not None:
        return KernelAttention.apply(q, k, v, kernel, None, sinks, rebuild).flatten(2)

    if backend == "fused" and q.is_cuda:
        warn_once(NOT_CUDNN)
    if sinks is not None and q.is_cuda and torch.version.hip is not None:
        # On ROCm, a packed batch's logsumexp has another layout.
        kernel = MatmulBlocks(pattern, scale, dropout=dropout)
    else:
        kernel = _fit_values(_kernel_for(q, k, pattern, scale, dropout), k, v)
    return KernelAttention.apply(q, k, v, kernel, expand, sinks, rebuild).flatten(2)


def _kernel_for(q: Tensor, k: Tensor, pattern: Pattern, scale: float, dropout: Dropout | None) -> Kernel:
    """A kernel for any pattern. cuDNN's is none: it would build a plan for each new shape, and documents vary."""
    if q.is_cpu or q.is_meta:
        return CpuFlashBlocks(pattern, scale)
    flash = flash_for(q, k, windowed=pattern.window is not None, drops=dropout is not None)
    if flash is None:
        return MatmulBlocks(pattern, scale, dropout=dropout)
    return VarlenFlash(pattern, scale, 0.0 if dropout is None else dropout.probability, flash)


def _capped_kernel(q: Tensor, pattern: Pattern, scale: float, dropout: Dropout | None, softcap: float) -> Kernel:
    if dropout is None and runs_triton(q) and (q.is_cpu or has_cuda_flash(q)):
        from megatron_lite.kernels.attention.triton_capped import CappedFlash

        return CappedFlash(pattern, scale, softcap)
    if q.is_cuda:
        warn_once(_CAP_IS_SLOW)
    return MatmulBlocks(pattern, scale, dropout=dropout, softcap=softcap)


def _fit_values(kernel: Kernel, k: Tensor, v: Tensor) -> Kernel:
    """`kernel`, with padding around it if the values are narrower than it can take."""
    on_cudnn = isinstance(kernel, OneBlock | Zigzag) and isinstance(kernel.dense, CudnnDense)
    if k.shape == v.shape or on_cudnn or isinstance(kernel, MatmulBlocks):
        return kernel
    return PaddedValues(kernel)


def _one_block_kernel(q: Tensor, k: Tensor, v: Tensor, scale: float, backend: str, *, causal: bool) -> Kernel | None:
    dense = _dense_kernel(q, k, v, scale, backend, cudnn_is_safe=cudnn_hides_padding(len(k), causal=causal))
    return None if dense is None else _fit_values(OneBlock(dense, causal), k, v)


def _overlapping_kernel(
    q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, scale: float, expand: AsyncExpansion, backend: str
) -> Kernel | None:
    """A kernel that hides context parallelism's traffic, if one fits. Every rank comes to the same answer."""
    if not pattern.causal or pattern.is_windowed or expand.ranks == 1 or k.shape[0] != q.shape[0]:
        return None
    if pattern.spans != context_spans(pattern.seq_length, expand.ranks, expand.rank):
        return None
    # Each packed sample would need calls of its own. On ROCm, a packed batch's logsumexp has another layout.
    if pattern.is_packed and (q.shape[1] > 1 or torch.version.hip is not None):
        return None
    cudnn_is_safe = q.is_cuda and not pattern.is_packed and cudnn_takes_blocks(q.shape[0] // 2, q.shape[3])
    dense = _dense_kernel(q, k, v, scale, backend, cudnn_is_safe=cudnn_is_safe)
    if dense is None:
        return None
    if not pattern.is_packed:
        return _fit_values(Zigzag(dense, expand), k, v)
    runs = pattern.cached("runs", lambda: plan_runs(pattern))
    kernels = tuple(_kernel_for(q, k, run.own, scale, None) for run in runs)
    return _fit_values(PackedZigzag(runs, kernels, dense, expand), k, v)


def _dense_kernel(
    q: Tensor, k: Tensor, v: Tensor, scale: float, backend: str, *, cudnn_is_safe: bool
) -> DenseKernel | None:
    if q.is_cpu or q.is_meta:
        return CpuDense(scale)
    if not has_cuda_flash(q) or q.shape[3] % HEAD_SIZE_MULTIPLE:
        return None
    if cudnn_is_safe and backend != "flash":
        wants_cudnn = cudnn_can_run if backend == "fused" else torch_prefers_cudnn
        if wants_cudnn(heads_first(q), heads_first(k), heads_first(v), 0.0, causal=True):
            return CudnnDense(scale)
    if backend == "fused":
        warn_once(NOT_CUDNN)
    flash = flash_for(q, k)
    return None if flash is None else FlashDense(scale, flash)


def _flash_gives_the_same(q: Tensor, dropout: Dropout | None, softcap: float | None, *, deterministic: bool) -> bool:
    """Whether a flash kernel computes what is asked for. On a GPU, it warns if not."""
    if not q.is_cuda:
        return dropout is None and softcap is None
    if softcap is not None:
        warn_once(_CAP_IS_SLOW)
        return False
    if deterministic and not fused_kernels_repeat():
        warn_once(_DETERMINISM_IS_SLOW)
        return False
    return True


def _dense_kernel_of_ring(
    q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, scale: float, dropout: Dropout | None, backend: str
) -> DenseKernel | None:
    # Without documents or a window every tile is one run by one run, so cuDNN builds few plans.
    is_regular = not pattern.is_packed and not pattern.is_windowed
    if q.is_cuda and not is_regular and torch.version.hip is not None:
        return None  # On ROCm, a packed batch's logsumexp has another layout.
    if dropout is None:
        cudnn_is_safe = q.is_cuda and is_regular and cudnn_takes_blocks(q.shape[0] // 2, q.shape[3])
        return _dense_kernel(q, k, v, scale, backend, cudnn_is_safe=cudnn_is_safe)
    if backend == "fused":
        warn_once(NOT_CUDNN)
    flash = flash_for(q, k, drops=True)
    if flash is None or q.shape[3] % HEAD_SIZE_MULTIPLE:
        return None
    return FlashDense(scale, flash, dropout.probability)


def _fused_ring(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    plan: RingPlan,
    ring: RingExpansion,
    scale: float,
    dropout: Dropout | None,
    dense: DenseKernel,
) -> Kernel:
    own_kernels = [
        OneBlock(dense, own.causal) if own.is_plain else _kernel_for(q, k, own, scale, dropout)
        for _, _, own in plan.runs
    ]
    kernel = Ring(plan, ring, own_kernels, lambda _: dense)
    return kernel if k.shape == v.shape or isinstance(dense, CudnnDense) else PaddedValues(kernel)


def _ring_of_products(
    plan: RingPlan, ring: RingExpansion, scale: float, dropout: Dropout | None, softcap: float | None
) -> Kernel:
    """Each block hashes its own part of the whole sequence's dropout mask."""

    def tile_kernel(tile: Tile) -> DenseKernel:
        part = None
        if dropout is not None:
            rows = dropout.rows[tile.samples, :, tile.rows].flatten(0, 1).unsqueeze(0)
            part = replace(dropout, rows=rows.flip(2) if tile.is_edge else rows)
        return MatmulDense(scale=scale, softcap=softcap, dropout=part, key_positions=tile.positions)

    own_kernels = []
    for rows, positions, own in plan.runs:
        part = None if dropout is None else replace(dropout, rows=dropout.rows[:, :, rows])
        own_kernels.append(MatmulBlocks(own, scale, dropout=part, softcap=softcap, key_positions=positions))
    return Ring(plan, ring, own_kernels, tile_kernel)


def _check_shapes(q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, *, sharded: bool) -> None:
    queries = q.shape
    keys = k.shape
    if (
        not len(queries) == len(keys) == 4
        or keys[:3] != v.shape[:-1]
        or (queries[1], queries[3]) != (keys[1], keys[3])
        or queries[2] % keys[2]
    ):
        raise ValueError(
            "attention needs q [s_q, b, heads, d], k [s_k, b, kv_heads, d] and v [s_k, b, kv_heads, d_v], where "
            f"kv_heads divides heads; got {list(q.shape)}, {list(k.shape)} and {list(v.shape)}"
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
