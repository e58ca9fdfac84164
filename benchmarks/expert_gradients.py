"""Times the experts' weight gradient on a GPU: Triton's one launch against one cuBLAS GEMM for each expert.

    python -m benchmarks.expert_gradients

`kernels/grouped_gemm.py` chooses between them by the experts' number and size. The last column shows its choice, so
that a wrong one stands out. Times include the host's launches wherever the GPU has to wait for them.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from megatron_lite.kernels import RowGroups, grouped_gemm, torch_backend
from megatron_lite.kernels.backend import backend_for


class Case(NamedTuple):
    """One rank's first expert matrix, for a micro-batch of 4,096 tokens."""

    name: str
    experts: int
    rows: int
    outputs: int
    inputs: int


CASES = (
    Case("Qwen3-30B-A3B, EP 1", 128, 32768, 1536, 2048),
    Case("Qwen3-30B-A3B, EP 8", 16, 32768, 1536, 2048),
    Case("Qwen3-30B-A3B, EP 32", 4, 32768, 1536, 2048),
    Case("the same at EP 8, LoRA 16", 16, 32768, 16, 2048),
    Case("Mixtral 8x7B, EP 1, ETP 4", 8, 32768, 7168, 4096),
)
# Relative to the largest gradient. Tensor cores truncate an fp32 sum by up to 1e-7 at each of some 800 steps, and the
# two sum in different orders. Rounding to bf16 would give 2e-3 or more.
TOLERANCE = 3e-4
REPEATS = 10


def uneven_groups(case: Case) -> RowGroups:
    """Loads from about half the mean to one and a half times it."""
    shares = torch.linspace(0.5, 1.5, case.experts)
    sizes = (shares / shares.sum() * case.rows).long()
    sizes[-1] += case.rows - sizes.sum()
    return RowGroups(sizes.tolist(), sizes.cuda())


def milliseconds(work: Callable[[], None]) -> float:
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    work()
    start.record()
    for _ in range(REPEATS):
        work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / REPEATS


def compare(case: Case) -> float:
    """Print the case's row, and return the difference between the two results."""
    groups = uneven_groups(case)
    grad = torch.randn(case.rows, case.outputs, dtype=torch.bfloat16, device="cuda")
    x = torch.randn(case.rows, case.inputs, dtype=torch.bfloat16, device="cuda")
    targets = torch.zeros(2, case.experts, case.outputs, case.inputs, device="cuda")
    columns = []
    for backend, target in zip((backend_for(x), torch_backend), targets, strict=True):
        time = milliseconds(partial(backend.accumulate_grouped_weight_grad, target, grad, x, groups))
        teraflops = 2 * case.rows * case.outputs * case.inputs / max(time, 1e-6) / 1e9
        columns.append(f"{time:.3f} ms, {teraflops:.0f} TFLOP/s")
    largest = targets[1].max()
    difference = (targets[0].sub_(targets[1]).abs_().max() / largest).item()
    chosen = "cuBLAS" if grouped_gemm._backend(grad, targets[0]) is torch_backend else "Triton"
    print(f"| {case.name} | {case.experts} | {' | '.join(columns)} | {difference:.1e} | {chosen} |", flush=True)
    return difference


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.parse_args()
    if not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] < 8:
        parser.error("this needs a GPU, of the Ampere generation or later")
    if backend_for(torch.ones(1, device="cuda")) is torch_backend:
        parser.error("this needs Triton, and a C compiler for it")
    print(f"{torch.cuda.get_device_name()}, bf16 into fp32\n")
    print("| Case | Local experts | Triton | cuBLAS loop | Difference | Chosen |\n|---|---|---|---|---|---|")
    wrong = [case.name for case in CASES if not compare(case) <= TOLERANCE]
    if wrong:
        raise SystemExit(f"Triton and cuBLAS differ by more than {TOLERANCE:g} in: {'; '.join(wrong)}")


if __name__ == "__main__":
    main()
