"""Which attention kernel runs on an H100, what is launched around it, and what hides behind it."""

import logging.handlers
import re
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from torch.nn.attention import SDPBackend, activate_flash_attention_impl, register_flash_attention_impl, sdpa_kernel

from megatron_lite.kernels.attention import Pattern, attention
from megatron_lite.rng import Dropout
from megatron_lite.transformer import SelfAttention
from megatron_lite.transformer.frame import Frame
from null_gpu import events as ev
from null_gpu.engine import batch_for, build_engine
from null_gpu.processes import run_as
from null_gpu.role import Role
from null_gpu.tracing import measure, trace

LENGTH = 4096
LAYER = f"""--preset llama3-8b --bf16 --lr 1e-4 --train-iters 9 --num-layers 1 --vocab-size 1024 --seq-length {LENGTH}
    --micro-batch-size 1"""
PLAIN = Pattern(LENGTH)
DOCUMENTS = ((0, 100, 701, LENGTH),)
KERNELS = {"cudnn": "cudnnBackendExecute", "flash": "flash_(fwd|bwd)", "efficient": "fmha_cutlass"}


def kernel_of(event):
    if isinstance(event, ev.Kernel):
        return next((kind for kind, name in KERNELS.items() if re.search(name, event.name)), None)
    return None


def kernels_in(events):
    return {kernel_of(event) for event in events} - {None}


def warnings_of_the_product():
    handler = logging.handlers.BufferingHandler(capacity=100)
    logging.getLogger("megatron_lite").addHandler(handler)
    return handler.buffer


# One call of `attention`


def trace_call(pattern=PLAIN, probability=0.0, dtype=torch.bfloat16, sizes=(128, 128), sinks=False, **options):
    length = pattern.seq_length
    heads = (8, sizes[0]), (2, sizes[0]), (2, sizes[1])
    q, k, v = leaves = [torch.empty(length, 1, *head, dtype=dtype, device="cuda", requires_grad=True) for head in heads]
    if sinks:
        options["sinks"] = torch.empty(8, dtype=dtype, device="cuda", requires_grad=True)
        leaves.append(options["sinks"])
    dropout = Dropout(probability, 1, torch.zeros(1, 8, length, dtype=torch.int64, device="cuda"))

    def work():
        out = attention(q, k, v, pattern, scale=0.1, dropout=dropout, **options)
        torch.autograd.grad(out, leaves, out)

    work()
    return trace(work)


def kernels_and_warnings(cases, torch_is_deterministic=False):
    torch.use_deterministic_algorithms(torch_is_deterministic)
    warnings = warnings_of_the_product()
    results = []
    for options in cases:
        warnings.clear()
        results.append((kernels_in(trace_call(**options)), " ".join(record.getMessage() for record in warnings)))
    return results


def assert_kernels(table, torch_is_deterministic=False):
    """A row is the arguments, the kernels that run, and some words of the warning, if there is one."""
    results = run_as(Role(), kernels_and_warnings, [case for case, _, _ in table], torch_is_deterministic)
    for (case, kernels, words), (actual, warning) in zip(table, results, strict=True):
        assert actual == kernels, case
        assert words in warning if words else not warning, case


def test_each_call_gets_the_fastest_kernel_that_computes_it_exactly():
    assert_kernels(
        [
            ({}, {"cudnn"}, None),
            ({"probability": 0.125}, {"cudnn"}, None),
            ({"probability": 0.1}, {"flash"}, None),
            ({"pattern": Pattern(LENGTH, window=300)}, {"flash"}, None),
            ({"pattern": Pattern(LENGTH, documents=DOCUMENTS)}, {"flash"}, None),
            ({"pattern": Pattern(704)}, {"cudnn"}, None),
            ({"pattern": Pattern(768, causal=False)}, {"cudnn"}, None),
            ({"pattern": Pattern(704, causal=False)}, {"flash"}, None),
            ({"dtype": torch.float32}, {"efficient"}, None),
            ({"backend": "flash"}, {"flash"}, None),
            ({"backend": "fused"}, {"cudnn"}, None),
            ({"backend": "fused", "probability": 0.1}, {"flash"}, "asks for cuDNN"),
            ({"backend": "flash", "dtype": torch.float32}, {"efficient"}, "no kernel for torch.float32"),
            ({"deterministic": True}, set(), "use_deterministic_algorithms(True)"),
        ]
    )


def test_sinks_and_narrow_values_stay_on_the_fused_kernels():
    window, packed = Pattern(LENGTH, window=127), Pattern(LENGTH, documents=DOCUMENTS)
    table = []
    for case in ({"sinks": True, "sizes": (64, 64)}, {"sizes": (192, 128)}):
        table += [
            (case, {"cudnn"}, None),
            ({**case, "backend": "flash"}, {"flash"}, None),
            ({**case, "probability": 0.1}, {"flash"}, None),
            ({**case, "pattern": window}, {"flash"}, None),
            ({**case, "pattern": packed}, {"flash"}, None),
        ]
    table.append(({"sizes": (192, 128), "dtype": torch.float32}, {"efficient"}, None))
    table.append(({"softcap": 50.0, "probability": 0.1}, set(), "caps attention's scores"))
    table.append(({"softcap": 50.0, "backend": "fused"}, set(), "asks for cuDNN"))
    assert_kernels(table)


def launches_of_calls(cases):
    return [names(trace_call(**options)) for options in cases]


def test_cudnn_needs_no_padding_for_narrow_values_and_four_launches_for_sinks():
    narrow, sinks = run_as(Role(), launches_of_calls, [{"sizes": (192, 128)}, {"sinks": True}])
    cudnn = KERNELS["cudnn"]
    assert narrow == [cudnn, cudnn]
    assert sinks[:3] == [cudnn, "_add_sinks_kernel", "_sinks_gradient_kernel"], sinks
    assert len(sinks) == 6, sinks  # Then a sum over tokens, its cast, and cuDNN.


def launches_and_shared_bytes_with_a_cap():
    from megatron_lite.kernels.triton_backend.launch import _binaries

    launches = [names(trace_call(softcap=50.0, sizes=(size, size))) for size in (128, 256)]
    return launches, max(binary.metadata.shared for binary in _binaries.values())


def test_a_soft_cap_is_three_launches_that_fit_the_shared_memory_of_any_gpu():
    launches, shared_bytes = run_as(Role(), launches_and_shared_bytes_with_a_cap)
    expected = [f"_capped_{part}_kernel" for part in ("forward", "query_gradient", "key_gradient")]
    assert launches == [expected, expected]
    assert shared_bytes <= 99 * 1024


def test_deterministic_calls_are_fused_where_torch_makes_them_repeat():
    assert_kernels(
        [
            ({"deterministic": True}, {"flash"}, None),
            ({"deterministic": True, "dtype": torch.float32}, {"efficient"}, None),
            ({"deterministic": True, "pattern": Pattern(LENGTH, documents=DOCUMENTS)}, {"flash"}, None),
        ],
        torch_is_deterministic=True,
    )


def with_a_broken_flash_3(folder):
    metadata = Path(folder, "flash_attn_3-3.0.0.dist-info")
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: flash_attn_3\nVersion: 3.0.0\n")
    Path(folder, "flash_attn_interface.py").write_text("raise ImportError('built for another torch')")
    sys.path.append(folder)
    return kernels_and_warnings([{"pattern": Pattern(LENGTH, window=300)}])


def test_a_newer_flash_attention_that_cannot_run_is_reported_and_passed_over(tmp_path):
    ((kernels, warning),) = run_as(Role(), with_a_broken_flash_3, str(tmp_path))
    assert kernels == {"flash"}
    assert "flash-attn-3" in warning and "built for another torch" in warning


def dropout_beside_an_activated_flash():
    register_flash_attention_impl("other", register_fn=lambda: torch.library.Library("aten", "IMPL"))
    activate_flash_attention_impl("other")
    return [kernels_in(trace_call(Pattern(LENGTH, window=300), probability)) for probability in (0.0, 0.1)]


def test_dropout_stays_off_a_flash_attention_that_the_user_has_activated():
    assert run_as(Role(), dropout_beside_an_activated_flash) == [{"flash"}, set()]


# A layer's attention, between its two linears


def trace_layer(flags, documents=None, only=None, length=LENGTH):
    """Forward and backward, without the linears' GEMMs."""
    engine = build_engine(f"{LAYER} {flags}")
    (module,) = (module for module in engine.model.modules() if isinstance(module, SelfAttention))
    batch = engine.job.training.micro_batch_size
    frame = Frame(engine.context, engine.context.device, length, batch, 0, 0, batch, documents=documents)
    shape = length // engine.context.layout.cp, batch, engine.job.model.hidden_size
    x = torch.empty(shape, dtype=torch.bfloat16, device="cuda", requires_grad=True)

    def work():
        out, _ = module(x, module.inputs(frame))
        torch.autograd.grad(out, x, out)

    with nullcontext() if only is None else sdpa_kernel(getattr(SDPBackend, only)):
        work()
        return [event for event in trace(work) if not isinstance(event, ev.Gemm)]


def names(events):
    return [getattr(launch, "name", "copy") for launch in ev.of_type(events, ev.Launch)]


@pytest.mark.parametrize("batch", [1, 4])
def test_no_copy_surrounds_cudnn(batch):
    events = run_as(Role(), trace_layer, f"--micro-batch-size {batch}")
    assert names(events) == ["_rotate_kernel", KERNELS["cudnn"], KERNELS["cudnn"], "_rotate_kernel"]


def test_the_norms_of_queries_and_keys_add_one_launch():
    events = run_as(Role(), trace_layer, "--qk-layernorm --micro-batch-size 2")
    assert names(events) == [
        "_qk_norm_forward_kernel",
        KERNELS["cudnn"],
        KERNELS["cudnn"],
        "_qk_norm_backward_kernel",
        "_sum_partials_kernel",
    ]


def kernels_behind_collectives(events):
    """Each collective, and the attention kernels from its launch until the compute stream waits for it."""
    compute = ev.of_type(events, ev.Launch)[0].stream
    found = []
    for start, call in enumerate(events):
        if not isinstance(call, ev.NcclCall):
            continue
        records = set()
        for stop in range(start, len(events)):
            event = events[stop]
            if isinstance(event, ev.EventRecord) and event.stream == call.stream:
                records.add(event.event)
            if isinstance(event, ev.StreamWait) and event.stream == compute and event.event in records:
                found.append((call.op, kernels_in(events[start:stop])))
                break
    return found


def assert_hidden_behind(kernel, events):
    assert kernels_in(events) == {kernel}
    assert kernels_behind_collectives(events) == [
        (op, {kernel}) for op in ("all_gather", "all_gather", "reduce_scatter")
    ]
    assert not ev.of_type(events, ev.Sync)


@pytest.mark.parametrize(("cp", "rank", "batch", "launches"), [(2, 0, 1, 18), (2, 1, 2, 18), (8, 3, 1, 22)])
def test_context_parallelism_hides_its_traffic_behind_cudnn(cp, rank, batch, launches):
    flags = f"--context-parallel-size {cp} --micro-batch-size {batch}"
    events = run_as(Role(rank=rank, world_size=cp), trace_layer, flags)
    assert_hidden_behind("cudnn", events)
    assert ev.count(events).launches <= launches


@pytest.mark.parametrize(
    ("flags", "documents", "only"),
    [("--attention-backend flash", None, None), ("", None, "FLASH_ATTENTION"), ("", DOCUMENTS, None)],
    ids=["by the flag", "by sdpa_kernel", "packed documents"],
)
def test_context_parallelism_hides_its_traffic_behind_flash_attention_too(flags, documents, only):
    events = run_as(Role(rank=1, world_size=4), trace_layer, f"--context-parallel-size 4 {flags}", documents, only)
    assert_hidden_behind("flash", events)


def test_blocks_that_end_inside_a_tile_of_keys_stay_off_cudnn():
    events = run_as(Role(rank=1, world_size=2), trace_layer, "--context-parallel-size 2", None, None, 4 * 192)
    assert_hidden_behind("flash", events)


@pytest.mark.parametrize(("documents", "kernel"), [(None, "cudnn"), (((0, 100, LENGTH),), "flash")])
def test_each_hop_of_a_ring_runs_behind_a_fused_kernel(documents, kernel):
    flags = "--context-parallel-size 4 --cp-comm-type p2p"
    events = run_as(Role(rank=1, world_size=4), trace_layer, flags, documents)
    behind = [kernels for op, kernels in kernels_behind_collectives(events) if op == "send"]
    assert behind == [{kernel}] * 9
    assert not ev.of_type(events, ev.Sync)


def peak_of_a_long_sequence(comm_type):
    """The bytes that a layer's attention allocates and reserves, forward and backward, beyond its input's."""
    length = 2**18
    engine = build_engine(f"{LAYER} --seq-length {length} --context-parallel-size 32 --cp-comm-type {comm_type}")
    layer = next(module for module in engine.model.modules() if isinstance(module, SelfAttention))
    x = torch.empty(length // 32, 1, 4096, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    allocated, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    out, _ = layer(x, layer.inputs(layer.frame_for(x)))
    out.backward(x.detach())
    return torch.cuda.max_memory_allocated() - allocated, torch.cuda.max_memory_reserved() - reserved


def test_no_rank_holds_a_long_sequence_s_keys_under_a2a_or_the_ring():
    role = Role(rank=5, world_size=32)
    peaks = {name: run_as(role, peak_of_a_long_sequence, name) for name in ("all_gather", "a2a", "p2p")}
    whole_keys_and_values = 2**18 * 8 * 2 * 128 * 2
    for name in ("a2a", "p2p"):
        for peak, of_gather in zip(peaks[name], peaks["all_gather"], strict=True):
            assert peak < of_gather - whole_keys_and_values
    assert peaks["p2p"][0] < whole_keys_and_values


# A whole model


def deterministic_step():
    torch.use_deterministic_algorithms(True)
    engine = build_engine(
        """--preset llama3-8b --bf16 --lr 1e-4 --train-iters 9 --micro-batch-size 1 --global-batch-size 4
        --tensor-model-parallel-size 2 --sequence-parallel --use-distributed-optimizer --deterministic-mode"""
    )
    batch = batch_for(engine)
    return kernels_in(measure(lambda: engine.train_step(batch), warm_up=1).events)


def test_llama_3_8b_fits_in_deterministic_mode():
    assert run_as(Role(rank=0, world_size=8, others_mib=3072), deterministic_step) == {"flash"}
