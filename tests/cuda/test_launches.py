"""What a dense layer asks of the host and the device, and how Triton's kernels start."""

import logging
import os
import tempfile
from collections import Counter

import pytest
import torch

from null_gpu.engine import batch_for, build_engine
from null_gpu.events import Gemm, Kernel, NcclCall, StreamWait, of_type
from null_gpu.processes import run_as
from null_gpu.role import Role
from null_gpu.tracing import measure, trace

LLAMA = "--preset llama3-8b --bf16 --lr 1e-4 --train-iters 9 --seq-length 4096"
TP_8 = "--tensor-model-parallel-size 8 --sequence-parallel"


def added_by_a_layer(flags):
    """To one micro-batch: the difference of two depths, and of two numbers of micro-batches."""

    def counts(layers, microbatches):
        engine = build_engine(f"{flags} --num-layers {layers} --global-batch-size {microbatches}")
        batch = batch_for(engine)
        return Counter(vars(measure(lambda: engine.train_step(batch), warm_up=1).counts))

    return (counts(3, 2) - counts(3, 1)) - (counts(2, 2) - counts(2, 1))


@pytest.mark.parametrize(
    ("flags", "ranks", "launches", "nccl_calls"),
    [("", 1, 25, 0), ("--lora-rank 16", 1, 43, 0), (TP_8, 8, 25, 10), (f"{TP_8} --tp-comm-overlap", 8, 45, 28)],
    ids=["dense", "lora", "tp", "overlap"],
)
def test_a_layer_keeps_to_its_budget(flags, ranks, launches, nccl_calls):
    added = run_as(Role(world_size=ranks), added_by_a_layer, f"{LLAMA} {flags}")
    assert 12 <= added["launches"] <= launches
    assert added["nccl_calls"] == nccl_calls


def events_of_a_step(flags):
    engine = build_engine(f"{flags} --num-layers 1 --global-batch-size 1")
    batch = batch_for(engine)
    return measure(lambda: engine.train_step(batch), warm_up=1).events


def test_the_overlap_queues_all_pieces_of_a_gather_and_multiplies_each_in_place():
    events = run_as(Role(world_size=8), events_of_a_step, f"{LLAMA} {TP_8} --tp-comm-overlap")
    letters = ""
    for event in events:
        if isinstance(event, NcclCall):
            letters += {"all_gather": "g", "reduce_scatter": "r"}.get(event.op, "n")
        elif isinstance(event, Gemm):
            letters += "M" if event.batch == 8 and event.aligned else "m"
        elif isinstance(event, Kernel):
            letters += "k"
        elif isinstance(event, StreamWait) and event.stream.number == 0:
            letters += "w"
    assert letters.count("gggg" + "wM" * 4) == 4
    assert letters.count("Mr" * 4 + "wwww") == 2


def arguments_of_both_ways():
    import triton
    from triton.backends.nvidia.driver import CudaLauncher

    from megatron_lite import kernels

    x, weight = (torch.empty(shape, device="cuda", dtype=torch.bfloat16) for shape in [(9, 2, 512), 512])
    views = [x, x[1:], x.flatten()[1:513], x[:1]]  # Alignment and sizes choose between binaries.
    calls, call = [], CudaLauncher.__call__

    def spy(launcher, *arguments):
        without_hooks = (*arguments[:6], *arguments[9:])
        calls.append((id(launcher), *((a.shape, a.dtype) if torch.is_tensor(a) else a for a in without_hooks)))
        call(launcher, *arguments)

    def launch_all():
        calls.clear()
        with torch.cuda.stream(stream):
            for view in views:
                kernels.norm(view, weight, None, eps=1e-5, rms=True)
        return list(calls)

    CudaLauncher.__call__, stream, hooked = spy, torch.cuda.Stream(), []
    launch_all()
    direct = launch_all()
    triton.knobs.runtime.launch_enter_hook.add(hooked.append)
    return direct == launch_all(), len({launcher for launcher, *_ in direct}), len(hooked)


def test_a_direct_launch_is_the_one_that_triton_would_make():
    assert run_as(Role(), arguments_of_both_ways) == (True, 2, 4)


def step_without_a_c_compiler():
    warnings = []
    handler = logging.Handler()
    handler.emit = lambda record: warnings.append(record.getMessage())
    logging.getLogger("megatron_lite").addHandler(handler)
    with tempfile.TemporaryDirectory() as empty:
        os.environ.pop("CC", None)
        os.environ.update(PATH=empty, TRITON_CACHE_DIR=empty)
        engine = build_engine("--preset llama-tiny --vocab-size 256 --bf16 --lr 1e-4 --train-iters 9")
        events = trace(lambda: engine.train_step(batch_for(engine)))
    return warnings, [kernel.name for kernel in of_type(events, Kernel)]


def test_without_a_c_compiler_torchs_kernels_run_and_one_warning_says_so():
    (warning,), kernels = run_as(Role(), step_without_a_c_compiler)
    assert "C compiler" in warning
    assert kernels and "_norm_forward_kernel" not in kernels
