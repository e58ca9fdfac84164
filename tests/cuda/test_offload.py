"""Offloading's memory and copies. Its values are tested on CPUs, and its budgets with the other jobs."""

import pytest

from megatron_lite.planner import predict
from null_gpu.events import Copy, Gemm, of_type
from tests.cuda.commands import waits
from tests.cuda.jobs import FULL, JOBS, Job

MIB = 2**20


def large_copies(step, direction):
    return [copy for copy in of_type(step, Copy) if copy.direction == direction and copy.bytes > MIB]


def assert_beside_compute(step, nbytes):
    """So many bytes go each way, from pinned memory, on a stream of their own."""
    streams = {gemm.stream for gemm in of_type(step, Gemm)}
    for direction in ("to_host", "to_device"):
        copies = large_copies(step, direction)
        assert sum(copy.bytes for copy in copies) == pytest.approx(nbytes, rel=0.02)
        assert not any(copy.pageable for copy in copies)
        (stream,) = {copy.stream for copy in copies}
        assert stream not in streams
        streams.add(stream)
    assert waits(step) == ["step result"]


def test_all_of_llama_3_8b_trains_on_one_gpu():
    run_flags = "--lr 1e-5 --train-iters 9 --global-batch-size 1"
    job = Job(f"--preset llama3-8b --bf16 --seq-length 8192 {run_flags} --optimizer-cpu-offload {FULL} uniform")
    run = job.run()  # The null GPU fails a run that exceeds its memory.
    plan = predict(job.config, 1, "h100-sxm")
    assert plan.fits
    assert plan.peak_memory_bytes == pytest.approx(run.peak_reserved_bytes, rel=0.05)
    assert_beside_compute(run.third_step, plan.offloaded_bytes)


def test_activations_travel_beside_compute():
    job = JOBS["activation-offload"]
    microbatches = job.config.training.global_batch_size
    assert_beside_compute(job.run().third_step, microbatches * predict(job.config, 1, "h100-sxm").offloaded_bytes)
