"""The bytes and FLOPs of a Triton launch, whether a person or Inductor wrote the kernel.

A tensor counts as read if the kernel loads through its pointer, and as written if it stores through it. It counts
with the elements that its view covers, or with as many as the kernel's loads and stores can reach, if that is fewer.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

from torch import Tensor

from benchmarks.cuda.activities import Work
from benchmarks.cuda.kernel_source import Access, accesses_in_inductor_source, accesses_in_ir
from benchmarks.cuda.operators import tensors_in, touched_bytes

_accesses_in_ir = cache(accesses_in_ir)
_accesses_in_inductor_source = cache(accesses_in_inductor_source)


def written_kernel_work(name: str, ir: str, arguments: Sequence[Any], programs: float) -> Work | None:
    """For a kernel that was written by hand. `arguments` are in the order of its parameters."""
    # A tensor descriptor stands for its base.
    tensors = list(tensors_in([getattr(argument, "base", argument) for argument in arguments]))
    accesses = _accesses_in_ir(ir)
    nbytes = None
    if accesses is not None and len(accesses) == len(tensors):
        nbytes = _bytes(zip(tensors, accesses, strict=True), programs)
    if "gemm" in name:
        return _grouped_gemm_work(tensors, nbytes)
    return None if nbytes is None else Work("memory", nbytes)


def generated_kernel_work(source: str, arguments: dict[str, Any]) -> Work | None:
    """For Inductor's pointwise and reduction kernels. Its templates, which multiply matrices, are not understood."""
    accesses = _accesses_in_inductor_source(source)
    tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
    if "tl.dot(" in source or not accesses.keys() <= tensors.keys():
        return None
    # A kernel that joins several small ones has an iteration space for each, and is not told their sizes.
    sizes = [value for name, value in arguments.items() if name.endswith("numel")]
    points = math.prod(sizes) if sizes else math.inf
    return Work("memory", _bytes(((tensors[name], access) for name, access in accesses.items()), points))


def _bytes(uses: Iterable[tuple[Tensor, Access]], repeats: float) -> float:
    """A tensor that is passed several times, for several of its parts, still counts at most once each way."""
    elements: dict[tuple[Tensor, str], float] = defaultdict(float)
    for tensor, access in uses:
        elements[tensor, "loaded"] += access.loaded
        elements[tensor, "stored"] += access.stored
    return sum(touched_bytes(tensor, count * repeats) for (tensor, _), count in elements.items() if count)


def _grouped_gemm_work(tensors: list[Tensor], nbytes: float | None) -> Work | None:
    """Each row of the `[rows, width]` factors meets one matrix of the `[groups, out, in]` tensor."""
    flat = next((tensor for tensor in tensors if tensor.dim() == 2), None)
    grouped = next((tensor for tensor in tensors if tensor.dim() == 3), None)
    if flat is None or grouped is None:
        return None
    if nbytes is None:
        nbytes = sum(touched_bytes(tensor) for tensor in tensors)
    flops = 2 * flat.shape[0] * grouped.shape[1] * grouped.shape[2]
    return Work("gemm" if flat.element_size() <= 2 else "fp32_gemm", nbytes, flops)
