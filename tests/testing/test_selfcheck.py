import pytest

from megatron_lite.testing import run_ranks
from megatron_lite.testing.selfcheck import selfcheck
from megatron_lite.training import Engine
from megatron_lite.transformer.context_parallel import KeyValueGather
from tests import jobs


def check(*flags, world_size):
    job = jobs.job(*flags, dtype=None)
    return run_ranks(lambda world: selfcheck(job, world, print), world_size)


@pytest.mark.parametrize(
    "flags",
    [
        f"{jobs.GPT} --fp16 {jobs.PACKED} {jobs.layout(tp=2, cp=2)} --optimizer-cpu-offload",
        f"--preset llama3-8b --window-size 4096,0 {jobs.layout(pp=4)} --num-layers-per-virtual-pipeline-stage 4",
    ],
    ids=["as it is", "shrunk"],
)
def test_a_sound_layout_passes(flags):
    verdict, *others = check(flags, world_size=4)
    assert (verdict.failures, verdict.shrunk) == ([], "preset" in flags)
    assert others == [verdict] * 3


def test_a_fault_is_traced_to_its_tensor_and_its_axis(monkeypatch):
    reduce = KeyValueGather.reduce
    monkeypatch.setattr(KeyValueGather, "reduce", lambda self, dk, dv: reduce(self, dk * 2, dv))
    verdict = check(jobs.LLAMA, jobs.ZERO, jobs.layout(tp=2, cp=2, sp=True), world_size=4)[0]
    assert "linear_qkv.key.weight" in verdict.failures[0].what
    assert verdict.axes == ["context parallelism"]


def test_an_fp8_job_is_checked_without_fp8(capsys):
    (verdict,) = check(jobs.GPT, "--num-layers 1 --bf16 --fp8-format e4m3 --fp8-recipe blockwise", world_size=1)
    assert not verdict.failures
    assert "FP8 is off" in capsys.readouterr().out


@pytest.mark.parametrize("objective", ["dpo", "distill --teacher-checkpoint {}"])
def test_a_second_model_shrinks_with_the_first(objective, tmp_path, monkeypatch):
    model = f"{jobs.LLAMA} --num-layers 1 --vocab-size 1100"
    Engine(model).save(tmp_path)
    monkeypatch.setattr("megatron_lite.testing.selfcheck._BUDGETS", {"cpu": (0, 0, 0)})
    vocabularies = set()
    compute_gradients = Engine.compute_gradients

    def record(engine, batch):
        vocabularies.update((engine.job.model.vocab_size, engine.second.job.model.vocab_size))
        return compute_gradients(engine, batch)

    monkeypatch.setattr(Engine, "compute_gradients", record)
    (verdict,) = check(model, f"--objective {objective.format(tmp_path)}", world_size=1)
    assert (verdict.failures, verdict.shrunk, vocabularies) == ([], True, {1009})
