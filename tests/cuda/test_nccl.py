"""What reaches NCCL: streams, communicators and their options, the warm-up, and failures."""

import shlex
import weakref
from pathlib import Path

import pytest
import torch

from benchmarks import gpu_check, nccl_calls, nccl_settings
from megatron_lite import parallel_state
from megatron_lite.comm.activity import ACTIVITY
from megatron_lite.errors import JobError
from megatron_lite.training import train
from null_gpu.engine import batch_for, build_engine
from null_gpu.events import CommunicatorInit, EventRecord, NcclCall, StreamWait, of_type
from null_gpu.processes import run_as
from null_gpu.role import Role
from null_gpu.tracing import trace

MODEL = """--preset llama-tiny --vocab-size 256 --bf16 --lr 1e-4 --train-iters 2 --global-batch-size 8 --mock-data
    --peak-tflops 1"""
TP_PP = "--tensor-model-parallel-size 2 --sequence-parallel --pipeline-model-parallel-size 2"
THREE_AXES = f"{MODEL} {TP_PP} --use-distributed-optimizer"


def gather(async_op):
    world = parallel_state.get_world()
    whole, shard = torch.empty(2, 8, device="cuda"), torch.empty(8, device="cuda")
    world.all_gather(whole, shard)
    return trace(lambda: world.all_gather(whole, shard, async_op=async_op).wait()), whole._version


@pytest.mark.parametrize("async_op", [False, True])
def test_only_a_call_that_runs_beside_compute_leaves_the_current_stream(async_op):
    events, version = run_as(Role(world_size=2), gather, async_op)
    (call,) = of_type(events, NcclCall)
    assert (call.stream.number != 0) == async_op
    assert len(of_type(events, StreamWait)) == (2 if async_op else 0)
    assert version == 0


def watched_calls():
    world = parallel_state.get_world()
    ACTIVITY.watched = True

    def events_of_a_call():
        tensor = torch.empty(3, 5, device="cuda")
        events = trace(lambda: world.all_reduce(tensor, async_op=True).wait())
        return [record.event for record in of_type(events, EventRecord)], weakref.ref(tensor)

    events_of_a_call()
    ACTIVITY.oldest_unfinished()
    first, tensor = events_of_a_call()
    freed = tensor() is None
    ACTIVITY.oldest_unfinished()
    second, _ = events_of_a_call()
    return first[-2:], second[-2:], freed, str(ACTIVITY.last)


def test_the_watchdog_reuses_its_events_and_keeps_no_tensor():
    first, second, freed, last = run_as(Role(world_size=2), watched_calls)
    assert first == second
    assert freed
    assert last == "all_reduce of [3, 5] in the group 'world'"


def report_of_failure(flags):
    with pytest.raises(JobError) as failure:
        train(flags)
    return str(failure.value)


def test_the_report_quotes_nccl_and_does_not_blame_the_timeout():
    report = run_as(Role(world_size=2, fail_communicator=2), report_of_failure, MODEL)
    assert "Rank 0's back end said: NCCL error" in report
    assert "out of memory" in report
    assert "--distributed-timeout-minutes" not in report


def calls_through(door, flags, arguments):
    def step(engine):
        batch = batch_for(engine)
        return trace(lambda: engine.train_step(batch))

    if door == "train":
        return of_type(trace(lambda: train(f"{THREE_AXES} {flags}")), NcclCall)
    if door == "parallel_state":
        parallel_state.initialize_model_parallel(2, 2, **arguments)
        flags = ""
    return of_type(step(build_engine(f"{THREE_AXES} {flags}")), NcclCall)


def priorities_and_caps(door, flags="", **arguments):
    """Whether pipeline messages and other background calls have priority, and the caps of the two."""
    calls = run_as(Role(world_size=8), calls_through, door, flags, arguments)
    background = [call for call in calls if call.stream.number]
    messages = [call for call in background if call.peer is not None]
    others = [call for call in background if call.peer is None]
    priorities = [{call.stream.priority < 0 for call in kind} for kind in (messages, others)]
    return priorities, [{call.communicator.max_ctas for call in kind} for kind in (messages, others)]


@pytest.mark.parametrize("door", ["Engine", "train", "parallel_state"])
def test_the_settings_reach_the_groups(door, tmp_path):
    assert priorities_and_caps(door) == ([{True}, {True}], [{4}, {None}])

    path = tmp_path / "nccl.yaml"
    path.write_text("tp: {max_ctas: 16}")
    flags = f"--high-priority-stream-groups pp --pipeline-max-ctas 2 --nccl-communicator-config-path {path}"
    arguments = {"high_priority_stream_groups": ["pp"], "pipeline_max_ctas": 2, "nccl_communicator_config_path": path}
    assert priorities_and_caps(door, flags, **arguments) == ([{True}, {False}], [{2}, {16, None}])


def test_the_defaults_can_be_turned_off():
    found = priorities_and_caps("Engine", "--no-high-priority-streams --pipeline-max-ctas 0")
    assert found == ([{False}, {False}], [{None}, {None}])


def test_late_receives_reorder_the_same_calls():
    early, late = (
        [(call.op, call.bytes) for call in run_as(Role(rank=4, world_size=8), calls_through, "Engine", flags, {})]
        for flags in ("", "--pipeline-late-receives")
    )
    assert early != late
    assert sorted(early) == sorted(late)


def start_up_and_step(flags):
    engines = []
    start_up = trace(lambda: engines.append(build_engine(flags)))
    batch = batch_for(engines[0])
    return start_up, trace(lambda: engines[0].train_step(batch))


def largest_by_kind(events):
    largest = {}
    for call in of_type(events, NcclCall):
        kind = call.communicator.number, call.op, call.peer
        largest[kind] = max(largest.get(kind, 0), call.bytes)
    return largest


@pytest.mark.parametrize(
    ("flags", "rank"),
    [
        (f"{TP_PP} --use-distributed-optimizer --tp-comm-overlap --grad-reduce-in-bf16", 5),
        ("--tensor-model-parallel-size 4 --context-parallel-size 2", 0),
        ("--pipeline-model-parallel-size 4 --pipeline-schedule interleaved --num-layers 8", 0),
        ("--pipeline-model-parallel-size 4 --no-untie-embeddings-and-output-weights", 7),
        ("--tensor-model-parallel-size 2 --expert-model-parallel-size 2 --num-experts 4 --moe-aux-loss-coeff 0.1", 3),
    ],
    ids=["tp pp zero", "tp cp", "interleaved", "tied", "moe"],
)
def test_start_up_makes_every_kind_of_call_that_a_step_makes_at_about_its_size(flags, rank):
    start_up, step = run_as(Role(rank=rank, world_size=8), start_up_and_step, f"{MODEL} {flags}")
    assert not of_type(step, CommunicatorInit)
    warmed, needed = largest_by_kind(start_up), largest_by_kind(step)
    assert needed.keys() <= warmed.keys()
    small = 1024  # NCCL treats all such calls alike.
    assert not {kind: size for kind, size in needed.items() if size > max(2 * warmed[kind], small)}


def calls_of_the_check():
    groups = nccl_calls.groups_of_all_ranks()
    work = [nccl_calls.make_calls(group, blocking) for group in groups for blocking in (True, False)]
    return of_type(trace(lambda: [list(calls) for calls in work]), NcclCall)


def test_gpu_check_reaches_nccl_on_one_gpu():
    calls = run_as(Role(world_size=1), calls_of_the_check)
    # For one rank, torch 2.14 turns a reduce-scatter into a copy.
    assert {call.op for call in calls} >= {"all_reduce", "all_gather", "broadcast", "send", "recv"}
    assert {call.communicator.max_ctas for call in calls} == {None, 4}


def steps_taken(flags):
    """Of a job of gpu-check's, cut down to two layers."""
    return train([*shlex.split(flags), "--num-layers", "2", "--peak-tflops", "1"]).iteration


@pytest.mark.parametrize("number", range(3))
def test_gpu_check_times_jobs_that_run(number, tmp_path):
    part = [part for part in gpu_check.parts_for(1, Path(tmp_path)) if part.figures][number]
    assert run_as(Role(), steps_taken, part.arguments.removeprefix("pretrain.py")) == 12
    assert "tokens/s. The aim on an H100 is" in part.figures()


def measure_settings():
    world = parallel_state.get_world()
    jobs = nccl_settings.jobs_to_compare("llama-1b", world.size())
    return [nccl_settings._measure(f"{flags} --num-layers 2", world, steps=1) for _, _, flags in jobs]


def test_gpu_check_compares_settings_that_run():
    assert len(run_as(Role(world_size=2), measure_settings)) == 10
