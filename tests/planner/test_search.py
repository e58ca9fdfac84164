import json
import math
from dataclasses import asdict, replace

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.cli import main
from megatron_lite.config import parse_job, validate_job
from megatron_lite.errors import ConfigError
from megatron_lite.planner import enumerate_meshes, load_hardware, plan_job, predict
from megatron_lite.testing import assert_matches_single_process, run_ranks
from megatron_lite.training import train
from tests.jobs import GPT, MOE
from tests.processes import launch

LLAMA_8B = "--preset llama3-8b --bf16 --global-batch-size 32"


def test_the_meshes_of_small_counts():
    assert enumerate_meshes(4) == [(4,), (2, 2)]
    assert enumerate_meshes(8) == [(8,), (2, 4), (4, 2), (2, 2, 2)]


@given(st.integers(2, 200))
def test_meshes_are_all_the_ordered_factorisations_once(n):
    triples = [(a, b, n // a // b) for a in range(1, n + 1) for b in range(1, n + 1) if n % (a * b) == 0]
    assert sorted(enumerate_meshes(n)) == sorted({tuple(size for size in mesh if size > 1) for mesh in triples})


def plan_json(capsys, flags):
    assert main(["plan", *flags.split(), "--json"]) == 0
    printed = capsys.readouterr()
    return json.loads(printed.out), printed.err


def test_plans_are_ranked_hold_what_is_given_and_pass_the_validator(capsys):
    plans, _ = plan_json(capsys, f"{LLAMA_8B} --gpus 16 --hardware h100-sxm --pipeline-model-parallel-size 2")
    assert [plan["iteration_time"] for plan in plans] == sorted(plan["iteration_time"] for plan in plans)
    assert len({tuple(plan["flags"]) for plan in plans}) == 10
    for plan in plans:
        job = parse_job(plan["flags"]).job
        assert validate_job(job, 16).pp == 2
        assert plan == replace(predict(job, 16, "h100-sxm"), flags=plan["flags"]).as_json()


def test_the_search_finds_what_trying_everything_finds():
    flags, best = f"{LLAMA_8B} --no-tp-comm-overlap --use-distributed-optimizer", math.inf
    for tp, pp, micro in ((t, p, m) for t in (1, 2, 4) for p in (1, 2) for m in (1, 2)):
        for extra in ("", "--recompute-granularity full", "--pipeline-schedule interleaved"):
            layout = f"--tensor-model-parallel-size {tp} --pipeline-model-parallel-size {pp} --micro-batch-size {micro}"
            plan = predict(parse_job(f"{flags} {layout} {extra} --sequence-parallel".split()).job, 8, "a100-80gb")
            best = min(best, plan.iteration_time if plan.fits else math.inf)
    assert plan_job(flags, 8, "a100-80gb", top=1)[0].iteration_time <= best < math.inf


def test_every_plan_of_a_small_moe_model_gives_the_same_run():
    tight = replace(load_hardware("h100-sxm"), device="cpu", kernel_latency_us=0, intra_node_latency_us=0)
    plans = plan_job(f"{MOE} --seq-length 32", 4, tight, top=40)
    for plan in {plan.layout: plan for plan in plans}.values():
        assert_matches_single_process(plan.job, 4, steps=1)


def test_sharding_goes_deeper_only_where_that_makes_a_layout_fit():
    flags = f"{LLAMA_8B} --tensor-model-parallel-size 1 --pipeline-model-parallel-size 1 --context-parallel-size 1"
    flags += " --micro-batch-size 1 --recompute-granularity selective"
    h100 = load_hardware("h100-sxm")

    def choice(gib):
        (plan,) = plan_job(flags, 32, replace(h100, memory_gib=gib), top=1)
        assert plan.fits
        assert parse_job(plan.flags).job.optimizer == plan.job.optimizer
        return plan.job.optimizer.zero_level

    assert [choice(gib) for gib in (100, 65, 50)] == [1, 2, 3]


def test_cp_leaves_the_gather_only_where_that_loses_or_does_not_fit():
    def best(flags, gpus):
        return plan_job(f"{flags} --bf16 --tensor-model-parallel-size 1 --pipeline-model-parallel-size 1", gpus)[0]

    assert "--cp-comm-type" not in best(f"{LLAMA_8B} --context-parallel-size 2", 8).flags
    # As many KV heads as query heads make the gather large.
    long = "--preset llama2-7b --global-batch-size 1 --seq-length"
    assert best(f"{long} 32768", 8).job.model.cp_comm_type == ("a2a",)
    assert not best(f"{long} 4194304 --cp-comm-type all_gather", 256).fits
    ring = best(f"{long} 4194304", 256)
    assert ring.fits and "--cp-comm-type p2p" in " ".join(ring.flags)


def test_layers_of_several_comm_types_cost_what_each_does():
    def plan(comm_types):
        flags = f"{LLAMA_8B} --num-layers 4 --context-parallel-size 8 --cp-comm-type {comm_types}"
        return predict(parse_job(flags.split()).job, 8, "h100-sxm")

    a2a, ring, mixed = map(plan, ("a2a", "p2p", "p2p a2a p2p p2p"))
    assert ring.activation_bytes[0] < a2a.activation_bytes[0]
    assert 4 * mixed.activation_bytes[0] == pytest.approx(a2a.activation_bytes[0] + 3 * ring.activation_bytes[0])
    assert 4 * mixed.seconds_by_cause["CP"] == pytest.approx(
        a2a.seconds_by_cause["CP"] + 3 * ring.seconds_by_cause["CP"]
    )


def test_a_loss_that_is_defined_on_a_micro_batch_keeps_its_size():
    flags = "--preset mixtral-8x7b --num-layers 2 --seq-length 512 --bf16 --global-batch-size 256"
    assert max(plan.job.training.micro_batch_size for plan in plan_job(flags, 8)) > 1
    held = plan_job(f"{flags} --moe-router-load-balancing-type aux_loss", 8)
    assert {plan.job.training.micro_batch_size for plan in held} == {1}
    free = plan_job(f"{flags} --moe-router-load-balancing-type global_aux_loss --moe-aux-loss-coeff 0.01", 8)
    assert max(plan.job.training.micro_batch_size for plan in free) > 1


def test_when_nothing_fits_it_says_what_is_over_and_what_would_do(capsys):
    plans, notes = plan_json(capsys, "--preset llama3-70b --bf16 --global-batch-size 32 --gpus 8 --hardware a100-80gb")
    assert not any(plan["fits"] for plan in plans)
    assert "optimizer" in notes
    assert "16 GPUs would do" in notes
    assert plan_job("--preset llama3-70b --bf16 --global-batch-size 32", 16, "a100-80gb", top=1)[0].fits


def test_the_table_the_command_and_the_picture(tmp_path, capsys):
    assert main(["plan", *f"{LLAMA_8B} --gpus 16 --hardware a100-80gb --picture {tmp_path}/plan.png".split()]) == 0
    printed = capsys.readouterr().out
    assert "MFU" in printed
    assert "torchrun --nnodes 2 " in printed
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"overlap": 2}, "overlap is '2'"),
        ({"peak_tflop": 1}, "Did you mean peak_tflops"),
        ({"memory_gib": "much"}, "must be a number above 0"),
        ({"ranks_per_node": 2.5}, "whole number"),
    ],
)
def test_a_wrong_hardware_file_is_one_message(tmp_path, edit, message):
    (tmp_path / "h.yaml").write_text(yaml.safe_dump(asdict(load_hardware("h100-sxm")) | edit))
    with pytest.raises(ConfigError, match=message):
        load_hardware(tmp_path / "h.yaml")


def test_a_hardware_file_without_host_times_gets_the_defaults(tmp_path):
    h100 = load_hardware("h100-sxm")
    older = {name: value for name, value in asdict(h100).items() if not name.startswith("host_")}
    (tmp_path / "h.yaml").write_text(yaml.safe_dump(older))
    assert load_hardware(tmp_path / "h.yaml") == h100


def test_flags_that_allow_no_layout_get_the_validators_message():
    with pytest.raises(ConfigError, match=r"No layout runs on 8.*--tensor-model-parallel-size 3"):
        plan_job(f"{LLAMA_8B} --tensor-model-parallel-size 3", 8)


def test_measure_writes_a_file_that_auto_parallel_trains_by(tmp_path, capsys):
    launch(2, "-m megatron_lite measure", tmp_path / "here.yaml")
    assert load_hardware(tmp_path / "here.yaml").ranks_per_node == 2
    flags = f"{GPT} --mock-data --train-iters 1 --peak-tflops 1 --auto-parallel --hardware {tmp_path}/here.yaml"
    assert run_ranks(lambda _: train(flags).consumed_samples, 2) == [4, 4]
    assert "--auto-parallel chose --" in capsys.readouterr().err


@pytest.mark.parametrize("flag", ["--micro-batch-size 0", "--pipeline-model-parallel-size 0", "--global-batch-size -8"])
def test_a_size_below_one_is_refused(flag):
    with pytest.raises(ConfigError, match="at least 1"):
        plan_job(f"--preset llama3-8b {flag}", 8)


@pytest.mark.parametrize(("glob", "message"), [("*", "no parameter to train"), ("head.*", "matches no parameter")])
def test_globs_that_train_refuses_get_no_plan(capsys, glob, message):
    assert main(["plan", *f"{LLAMA_8B} --gpus 8 --hardware h100-sxm --freeze {glob}".split()]) != 0
    printed = capsys.readouterr()
    assert message in printed.err
    assert not printed.out
