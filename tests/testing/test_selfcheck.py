import pytest

from megatron_lite.testing import run_ranks
from megatron_lite.testing.selfcheck import selfcheck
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
