"""--cp-comm-type changes what travels, and never a result."""

import pytest
import torch
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from megatron_lite.architecture.shrinking import keep_each_sort_of_layer
from megatron_lite.comm import ParallelContext
from megatron_lite.config import validate_job
from megatron_lite.errors import ConfigError
from megatron_lite.kernels.attention import Pattern, attention
from megatron_lite.kernels.attention.ring_plan import plan_ring
from megatron_lite.layout import Layout, context_spans
from megatron_lite.testing import assert_matches_single_process, run_ranks
from megatron_lite.transformer.context_parallel import attend_across_ranks
from megatron_lite.transformer.frame import Frame
from megatron_lite.transformer.mixers.attention import attention_dropout, attention_pattern
from tests import jobs
from tests.jobs import GPT, LATENT, LLAMA, PACKED, PLUGINS, layout

SELECTIVE = "--recompute-granularity selective --recompute-modules"
MLA = f"{LLAMA} --multi-latent-attention {LATENT} --num-query-groups 4"
CPU = torch.device("cpu")


def draw_documents(random, length, samples):
    return tuple((0, *sorted(random.sample(range(1, length), random.randrange(3))), length) for _ in range(samples))


@seed(0)
@settings(max_examples=150)
@given(st.randoms(use_true_random=True))
def test_a_ring_s_plan_covers_each_visible_score_once(random):
    ranks = random.choice([2, 3, 4])
    rank = random.randrange(ranks)
    length = 2 * ranks * random.choice([1, 2, 5])
    causal = random.random() < 0.8
    window = random.choice([None, random.randrange(length)]) if causal else None
    pattern = Pattern(length, context_spans(length, ranks, rank), causal, window, draw_documents(random, length, 2))
    plan = plan_ring(pattern, rank, ranks)

    covered = torch.zeros(2, length // ranks, length, dtype=torch.int64)
    for rows, positions, own in plan.runs:
        covered[:, rows, positions.start : positions.stop] += ~own.hidden(CPU)[:, 0]
    for hops, tiles in enumerate(plan.tiles):
        held = [place for span in context_spans(length, ranks, (rank - hops) % ranks) for place in range(*span)]
        for tile in tiles:
            keys = held[tile.keys]
            assert keys == sorted(tile.positions)
            block = torch.ones(tile.rows.stop - tile.rows.start, len(keys), dtype=torch.int64)
            covered[tile.samples, tile.rows, keys[0] : keys[-1] + 1] += block.triu() if tile.is_edge else block
    assert torch.equal(covered, (~pattern.hidden(CPU)[:, 0]).long().expand_as(covered))


@pytest.mark.parametrize("comm_type", ["a2a", "p2p"])
@seed(0)
@settings(max_examples=30, phases=["generate"])
@given(random=st.randoms(use_true_random=True))
def test_the_output_and_gradients_are_those_of_stored_scores_on_one_rank(comm_type, random):
    ranks = random.choice([2, 3])
    length = 2 * ranks * random.choice([1, 4])
    kv_heads = random.choice([1, 2, 3, 6])
    causal = random.random() < 0.8
    window = random.choice([None, random.randrange(length)]) if causal else None
    documents = random.choice([None, draw_documents(random, length, 2)])
    probability = random.choice([0, 0, 0.3])
    options = {"scale": 0.4, "softcap": random.choice([None, None, 1.5])}
    has_sinks = random.random() < 0.5
    value_size = random.choice([2, 4, 5])
    generator = torch.Generator().manual_seed(random.randrange(1000))
    shapes = [(6, 4), (kv_heads, 4), (kv_heads, value_size), (6 * value_size,)]
    *whole, grad = (torch.randn(length, 2, *shape, dtype=torch.float64, generator=generator) for shape in shapes)
    all_sinks = torch.randn(6, dtype=torch.float64, generator=generator)

    def run(context, *, fused):
        frame = Frame(context, CPU, length, 2, 7, 2, 4, documents=documents)
        places = frame.places.flatten()
        inputs = [x[places].requires_grad_() for x in whole]
        sinks = all_sinks.clone().requires_grad_()
        out = attend_across_ranks(
            comm_type,
            attention,
            *inputs,
            attention_pattern(frame, window, causal=causal),
            frame,
            dropout=attention_dropout(frame, probability, "site", 6, fused=fused),
            sinks=sinks if has_sinks else None,
            fused=fused,
            **options,
        )
        out.backward(grad[places])
        return places, [out.detach(), *(x.grad for x in inputs)], sinks.grad

    _, expected, expected_sinks = run(ParallelContext(), fused=False)
    results = run_ranks(lambda world: run(ParallelContext(Layout(cp=ranks), world), fused=True), ranks)
    for places, found, _ in results:
        torch.testing.assert_close(found, [x[places] for x in expected], rtol=0, atol=1e-12)
    if has_sinks:
        torch.testing.assert_close(sum(result[2] for result in results), expected_sinks, rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    "flags",
    [
        f"{LLAMA} {layout(cp=4)} {PACKED} --micro-batch-size 2 --softmax-type learnable --window-size 5,0",
        f"{GPT} {layout(tp=2, cp=2, sp=True)} {SELECTIVE} core_attn --attn-logit-softcapping 2",
        f"{LLAMA} {layout(cp=2)} {PLUGINS} --mixer gated_attention --recompute-granularity full --attention-dropout 0",
        f"{MLA} {layout(tp=2, cp=2)} --q-lora-rank 9 {SELECTIVE} mla_up_proj",
    ],
    ids=["packed", "capped", "plug-in", "latent"],
)
def test_layers_of_each_type_train_as_one_process_does(flags):
    flags += " --cp-comm-type a2a p2p allgather"
    assert_matches_single_process(flags, jobs.job(flags).model.layout().world_size, steps=2)


@pytest.mark.parametrize(("comm_type", "ops"), [("a2a", {"all_to_all"}), ("p2p", {"exchange"})])
def test_a_layer_makes_only_its_own_type_s_calls(comm_type, ops):
    model = jobs.job(LLAMA, layout(cp=2), "--bf16 --cp-comm-type", comm_type, dtype=None).model

    def calls(world):
        context = ParallelContext(model.layout(), world)
        group = context.group("cp")
        made = []
        launch = group.launch
        group.launch = lambda call: made.append((call.op, call.inputs[0].dtype)) or launch(call)
        frame = Frame(context, CPU, 16, 1, 0, 0, 1)
        inputs = [torch.ones(8, 1, 2, 8, dtype=torch.bfloat16, requires_grad=True) for _ in range(3)]
        pattern = attention_pattern(frame, None, causal=True)
        attend_across_ranks(comm_type, attention, *inputs, pattern, frame, scale=1.0).sum().backward()
        return made

    made = run_ranks(calls, 2)[0]
    assert {op for op, _ in made} == ops
    if comm_type == "p2p":
        assert [dtype for _, dtype in made] == [torch.bfloat16, torch.bfloat16, torch.float32]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--cp-comm-type a2a+p2p", r"a2a\+p2p is not supported"),
        ("--cp-comm-type p2p a2a", "one for each of the 3 layers"),
        (f"--cp-comm-type a2a {layout(tp=4, cp=2)}", "TP x CP = 8 ranks.*Use --cp-comm-type p2p"),
        (f"--cp-comm-type p2p {layout(cp=2)} {PLUGINS} --mixer convolution", "which no layer has"),
    ],
    ids=range(4),
)
def test_what_cannot_work_is_refused_at_the_start(flags, message):
    with pytest.raises(ConfigError, match=message):
        validate_job(jobs.job(GPT, flags), None)


def test_selfcheck_s_smaller_model_keeps_each_type():
    model = jobs.job(GPT, "--num-layers 5 --cp-comm-type p2p p2p p2p a2a p2p").model
    keep_each_sort_of_layer(model, least=2)
    assert model.cp_comm_type == ("p2p", "a2a")
