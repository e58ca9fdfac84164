"""The null GPU itself: its events say what was asked, and it refuses what an H100 would."""

import contextlib
import os
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist

from null_gpu import events as ev
from null_gpu.peers import join
from null_gpu.processes import RankError, run_as
from null_gpu.role import Role
from null_gpu.tracing import mark, trace

GIB = 2**30


def products_on_a_side_stream():
    x, weight = (torch.empty(shape, device="cuda", dtype=torch.bfloat16) for shape in ((32, 64), (128, 64)))
    heads = torch.empty(1, 2, 128, 64, device="cuda", dtype=torch.bfloat16)

    def work():
        x @ weight.t()
        torch.nn.functional.linear(x, weight, weight[:2].view(-1))  # With a bias, torch takes cuBLASLt.
        torch.bmm(x.float().view(4, 8, 64), weight.float().view(4, 64, 32))
        x.new_empty(32, 127).addmm_(x, weight[:127].t())
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.CUDNN_ATTENTION):
            torch.nn.functional.scaled_dot_product_attention(heads, heads, heads)
        mark('the "end"')

    with torch.cuda.stream(torch.cuda.Stream(priority=-1)):
        return trace(work)


def test_products_are_traced_with_their_shapes_and_stream():
    events = run_as(Role(), products_on_a_side_stream)
    assert [(g.m, g.n, g.k, g.batch, g.input_dtype, g.accumulates, g.aligned) for g in ev.of_type(events, ev.Gemm)] == [
        (128, 32, 64, 1, "bfloat16", False, True),
        (128, 32, 64, 1, "bfloat16", False, True),
        (32, 8, 64, 4, "float32", False, True),
        (127, 32, 64, 1, "bfloat16", True, False),
    ]
    assert "cudnnBackendExecute" in [kernel.name for kernel in ev.of_type(events, ev.Kernel)]
    (stream,) = {launch.stream for launch in ev.of_type(events, ev.Launch)}
    assert stream.priority == -1
    assert events[-1] == ev.Mark('the "end"')


def calls_in_a_capped_group():
    join(rank=5, world_size=16)
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options.config.max_ctas = 4
    group = dist.new_group([1, 5, 9], pg_options=options)
    x = torch.empty(100, device="cuda")

    def work():
        dist.all_reduce(x, group=group, async_op=True).wait()
        dist.batch_isend_irecv([dist.P2POp(dist.isend, x, 9, group), dist.P2POp(dist.irecv, x, 1, group)])
        dist.recv(x, 1)

    return trace(work)


def test_nccl_calls_are_traced_with_their_communicator():
    events = run_as(Role(), calls_in_a_capped_group)
    calls = ev.of_type(events, ev.NcclCall)
    assert [(call.op, call.bytes, call.peer) for call in calls[:3]] == [
        ("all_reduce", 400, None),
        ("send", 400, 2),
        ("recv", 400, 0),
    ]
    assert calls[0].communicator == ev.Communicator(number=1, rank=1, size=3, min_ctas=None, max_ctas=4)
    assert calls[0].stream.priority < 0
    assert (ev.count(events).nccl_calls, ev.count(events).nccl_launches) == (4, 3)


def test_a_communicator_can_be_made_to_fail():
    with pytest.raises(RankError, match=r"out of memory\) \[injected\]"):
        run_as(Role(fail_communicator=1), calls_in_a_capped_group)


def gib_that_fit(expandable):
    torch._C._accelerator_setAllocatorSettings(f"expandable_segments:{expandable}")
    held = []
    with contextlib.suppress(torch.OutOfMemoryError):
        while len(held) < 85:
            held.append(torch.empty(GIB, dtype=torch.uint8, device="cuda"))
    assert torch.cuda.memory_snapshot()[0]["is_expandable"] == expandable
    fitted = len(held)
    held.clear()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    return fitted, (total - free) / GIB


@pytest.mark.parametrize("expandable", [False, True])
def test_memory_runs_out_where_an_h100s_would(expandable):
    assert run_as(Role(), gib_that_fit, expandable) == (79, 0)
    assert run_as(Role(others_mib=3072), gib_that_fit, expandable) == (76, 3)
    assert run_as(Role(others_mib=3072, no_oom=True), gib_that_fit, expandable) == (85, 3)


def launch_triton(grid, device):
    from tests.cuda.triton_kernel import store_one

    x = torch.empty(1, device=device)
    return ev.of_type(trace(lambda: store_one[grid](x)), ev.Kernel)


def test_launches_that_a_gpu_would_refuse_are_refused():
    (kernel,) = run_as(Role(), launch_triton, (2, 65535), "cuda")
    assert (kernel.name, kernel.grid) == ("store_one", (2, 65535, 1))
    with pytest.raises(RankError, match="refused by the null GPU"):
        run_as(Role(), launch_triton, (2, 65536), "cuda")
    with pytest.raises(RankError, match="cpu tensor"):
        run_as(Role(), launch_triton, (1,), "cpu")


def fill_host_memory():
    held = torch.ones(GIB, dtype=torch.uint8)
    time.sleep(30)
    return len(held)


def test_the_guard_ends_a_process_that_takes_too_much_ram():
    with pytest.raises(RankError, match="exit code 9"):
        run_as(Role(resident_gib=1), fill_host_memory)


def null_gpu(*arguments, **variables):
    command = [sys.executable, "-m", "null_gpu", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, env=os.environ | variables)


def test_the_command_runs_pretrain_to_a_clean_exit(tmp_path):
    flags = "--preset llama-tiny --bf16 --mock-data --vocab-size 256 --train-iters 2 --lr 1e-3"
    done = null_gpu("--rank", 9, "--world-size", 10, "--trace", tmp_path / "trace", "pretrain.py", *flags.split())
    assert done.returncode == 0, done.stderr
    assert "on 10 GPU rank(s)" in done.stdout + done.stderr
    events = ev.read_trace(tmp_path / "trace")
    assert ev.Readback("step result") in events
    assert len(ev.of_type(events, ev.CommunicatorDestroy)) == len(ev.of_type(events, ev.CommunicatorInit)) > 0


def test_the_command_says_what_it_lacks(tmp_path):
    done = null_gpu("pretrain.py", CXX="no-such-compiler", TMPDIR=str(tmp_path))
    assert (done.returncode, "Install g++" in done.stderr) == (2, True)
    done = null_gpu("--rank", 8, "--world-size", 8, "pretrain.py")
    assert (done.returncode, "There is no rank 8" in done.stderr) == (2, True)
