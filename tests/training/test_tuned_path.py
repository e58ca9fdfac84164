"""What makes a step fast on a GPU, checked from the operations that it issues."""

from collections import Counter

import pytest
import torch
from torch.autograd.graph import get_gradient_edge
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megatron_lite.comm import FakeProcessGroup, ParallelContext, Work
from megatron_lite.training import Engine
from megatron_lite.transformer.moe import dispatch
from tests import jobs
from tests.jobs import GPT, LLAMA, MOE, NO_DROPOUT, ZERO, layout

GEMMS = ("mm", "addmm", "addmm_", "bmm")


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.events, self.mixed = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        self.events.append(name)
        if len({t.device.type for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor) and t.dim()}) > 1:
            self.mixed.append(name)
        return func(*args, **(kwargs or {}))


class RecordingGroup(FakeProcessGroup):
    def __init__(self, rank, size, recorder, name="world"):
        super().__init__(rank, size)
        self.recorder, self.name = recorder, name

    def split(self, partition, name):
        group = super().split(partition, name)
        return RecordingGroup(group.rank(), group.size(), self.recorder, name)

    def launch(self, call):
        super().launch(call)
        label = f"{self.name} {call.op if call.outputs else 'send'}"
        ticket = len(self.recorder.events)
        self.recorder.events.append(("launch", label, ticket))
        return Work(lambda: self.recorder.events.append(("wait", label, ticket)))


def record(*flags, world_size=None, rank=0, device="cpu", steps=1):
    job, recorder = jobs.job(*flags, dtype=None), Recorder()
    grid = job.model.layout(world_size)
    engine = Engine(
        job, context=ParallelContext(grid, RecordingGroup(rank, grid.world_size, recorder), torch.device(device))
    )
    batch = engine.load_batch(jobs.batch())
    recorder.events.clear()
    with recorder:
        for _ in range(steps):
            engine.train_step(batch)
    return recorder


def gemms_behind(events, label):
    """For each finished call with this label, the GEMMs issued between its launch and its wait."""
    spans = [(event[2], n) for n, event in enumerate(events) if event[:2] == ("wait", label)]
    return [sum(event in GEMMS for event in events[start:stop]) for start, stop in spans]


@pytest.mark.parametrize("rank", [0, 15])
@pytest.mark.parametrize(
    "model", [f"{GPT} --fp16", f"{LLAMA} --bf16 {NO_DROPOUT} --recompute-granularity full"], ids=["gpt", "llama"]
)
def test_a_dense_step_reads_nothing_on_the_host_and_has_no_stray_cpu_tensor(model, rank):
    # The meta device holds no values, so any read of one raises.
    recorder = record(model, layout(tp=2, pp=2, cp=2, sp=True), ZERO, world_size=16, rank=rank, device="meta")
    assert "_fused_adamw_" in recorder.events
    assert recorder.mixed == []


def test_an_moe_layer_reads_on_the_host_once_per_forward(monkeypatch):
    reads, read_counts = [], dispatch._start_reading
    monkeypatch.setattr(dispatch, "_start_reading", lambda *args: reads.append(1) or read_counts(*args))
    flags = "--moe-aux-loss-coeff 0.1 --moe-router-enable-expert-bias --micro-batch-size 2"
    assert record(MOE, flags, layout(tp=2, ep=2, sp=True), device="meta").mixed == []
    assert len(reads) == 3


def test_a_layer_is_four_fused_gemms_whose_weight_gradients_accumulate_in_place():
    counts = Counter(record(LLAMA, NO_DROPOUT, "--micro-batch-size 4").events)
    linears = 3 * 4 + 2  # The head runs in two chunks.
    assert (counts["mm"], counts["addmm_"]) == (2 * linears, linears)
    assert counts["_scaled_dot_product_flash_attention_for_cpu"] == 3


def test_zero_bubble_repeats_no_work_and_defers_the_weight_gradients():
    plain, split = (
        [event for event in record(LLAMA, layout(pp=3), f"--pipeline-schedule {name}", rank=1).events if event in GEMMS]
        for name in ("1f1b", "zero-bubble")
    )
    assert Counter(plain) == Counter(split)
    assert split.index("addmm_") > plain.index("addmm_")


def test_gradient_buckets_are_reduced_once_and_behind_backward():
    events = record(LLAMA, ZERO, world_size=2).events
    hidden = gemms_behind(events, "cp+dp gradients reduce_scatter")
    assert sum(count > 0 for count in hidden) >= len(hidden) - 3 > 0
    assert not any(
        gemms_behind(
            record(LLAMA, ZERO, "--no-overlap-grad-reduce", world_size=2).events, "cp+dp gradients reduce_scatter"
        )
    )


def test_weights_are_gathered_behind_the_next_forward():
    hidden = gemms_behind(record(LLAMA, ZERO, world_size=2, steps=2).events, "cp+dp gradients all_gather")
    assert hidden == sorted(hidden)
    assert hidden[-1] >= 2 * 4


def test_a_column_layers_backward_hides_its_gather_and_its_reduction():
    events = record(LLAMA, layout(tp=2, sp=True), "--micro-batch-size 4").events
    for collective in ("all_gather", "reduce_scatter"):
        assert gemms_behind(events, f"tp compute {collective}").count(1) == 3 * 2


def test_the_overlap_hides_the_layers_other_tp_traffic_too():
    events = record(LLAMA, layout(tp=4, sp=True), "--num-query-groups 4 --micro-batch-size 4 --tp-comm-overlap").events
    gathers, reductions = (gemms_behind(events, f"tp compute {op}") for op in ("all_gather", "reduce_scatter"))
    # Only the first piece of a gather, and the last of a reduction, has no GEMM beside it. A layer has two gathers
    # and two reductions forward, and two gathers backward.
    assert "".join(map(str, gathers)).count("0123") == 3 * 4
    assert "".join(map(str, reductions)).count("3210") == 3 * 2


def test_shared_experts_and_a_weight_gradient_hide_three_of_the_four_token_exchanges():
    flags = "--num-layers 1 --micro-batch-size 2 --moe-shared-expert-intermediate-size 8"
    events = record(MOE, flags, layout(ep=2), device="meta").events
    # The counts, the tokens out and back, and their gradients out and back.
    assert gemms_behind(events, "dp compute all_to_all") == [0, 0, 2, 4, 2]


def test_every_pipeline_send_but_the_last_travels_behind_compute():
    hidden = gemms_behind(record(LLAMA, layout(pp=3), "--pipeline-split 1 1 1", rank=1).events, "pp pipeline send")
    assert [count > 0 for count in hidden] == [True] * 7 + [False]


def test_autograd_visits_a_layers_weights_only_in_the_last_micro_batch():
    engine, visits = Engine(jobs.job(LLAMA, "--micro-batch-size 1")), Counter()
    nodes = {name: get_gradient_edge(param).node for name, param in engine.model.named_parameters()}
    for name, node in nodes.items():
        node.register_hook(lambda *_, name=name: visits.update([name]))
    engine.compute_gradients(jobs.batch())
    assert {visits[name] for name in nodes if ".layers." in name} == {1}
