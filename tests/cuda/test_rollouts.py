"""What RL asks of an engine, on the CUDA path. The values are tested on CPUs."""

import pytest
import torch

from megatron_lite.training import Engine
from null_gpu.engine import batch_for, build_engine
from null_gpu.events import Copy, of_type
from null_gpu.processes import run_as
from null_gpu.role import Role
from null_gpu.tracing import trace
from tests.cuda.commands import waits
from tests.jobs import ZERO_3, layout

MIB = 2**20
LLAMA = "--preset llama3-8b --num-layers 2 --seq-length 1024 --bf16 --lr 1e-5"
MIXTRAL = "--preset mixtral-8x7b --num-layers 2 --seq-length 1024 --bf16 --lr 1e-5 --moe-enable-routing-replay"


def one_round_of_rl(flags):
    engine = build_engine(flags)
    prompts = [list(range(1, length)) for length in (40, 41, 42)]
    replies = engine.generate(prompts, 3, temperature=1.0, top_p=0.9)
    syncs = waits(trace(lambda: engine.generate(prompts, 3, temperature=1.0, top_p=0.9)))
    texts = [prompt + reply for prompt, reply in zip(prompts, replies, strict=True)]
    batch = engine.pack([{"tokens": ids[:-1], "labels": ids[1:]} for ids in texts])
    if engine.job.model.moe_enable_routing_replay:
        _, experts = engine.record_routing(batch)
        batch["routed_experts"] = torch.arange(2).expand(experts.shape)  # The device's values are garbage.
    engine.train_step(batch)
    return [sync for sync in syncs if sync != "expert counts"]


@pytest.mark.parametrize(
    ("flags", "ranks"), [(f"{LLAMA} {layout(tp=2, cp=2, sp=True)} {ZERO_3}", 4), (f"{MIXTRAL} {layout(ep=8)}", 8)]
)
def test_generation_waits_once_for_each_position(flags, ranks):
    assert run_as(Role(world_size=ranks), one_round_of_rl, flags) == ["chosen tokens"] * 5


def memory_of_streaming(flags):
    engine = build_engine(flags)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    sizes = list(map(lambda pair: pair[1].nbytes, engine.huggingface_weights()))  # noqa: C417 (A loop keeps the last.)
    return torch.cuda.max_memory_allocated() - before, sizes


def test_streaming_takes_the_memory_of_the_largest_tensor():
    extra, sizes = run_as(Role(), memory_of_streaming, f"{LLAMA} --lora-rank 16")
    assert len(sizes) == 3 + 2 * 9
    assert extra <= 1.05 * max(sizes)


def memory_on_a_visit_to_the_host(flags):
    engine = build_engine(flags)
    batch = batch_for(engine)
    engine.train_step(batch)
    weights, _, optimizer = engine.state.bytes_held()
    copies = of_type(trace(engine.to_host), Copy)
    left = torch.cuda.memory_allocated()
    engine.to_device()
    engine.train_step(batch)
    return left, copies, weights + optimizer


def test_a_visit_to_the_host_frees_the_device_and_copies_no_gradient():
    left, copies, needed = run_as(Role(world_size=8), memory_on_a_visit_to_the_host, f"{LLAMA} {ZERO_3}")
    assert left < 100 * MIB  # cuBLAS's workspace.
    assert sum(copy.bytes for copy in copies) == needed
    assert not any(copy.pageable for copy in copies)


def memory_of_a_frozen_engine(flags):
    engine = Engine(flags, trainable=False)
    held = torch.cuda.memory_allocated()
    engine.log_probs(batch_for(engine))
    return held


def test_a_frozen_llama_3_8b_holds_an_eighth_of_its_weights_on_eight_ranks():
    held = run_as(Role(world_size=8), memory_of_a_frozen_engine, f"--preset llama3-8b --bf16 {ZERO_3}")
    assert held == pytest.approx(2 * 8.03e9 / 8, rel=0.05)
