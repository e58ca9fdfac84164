"""What a loop of reinforcement learning asks of an engine: the same answers in every layout."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_lite.convert import export_checkpoint
from megatron_lite.engine.token_budget import pack_samples
from megatron_lite.errors import ConfigError, DataError
from megatron_lite.inference.cache import KeyValueCache
from megatron_lite.inference.sampling import Sampling
from megatron_lite.testing import assert_matches_single_process
from megatron_lite.training import Engine, Objective
from tests.jobs import DELTA_NET, GPT, LLAMA, MOE, NO_DROPOUT, ZERO, ZERO_2, ZERO_3, batch, job, layout, on_engines

PROMPTS = [[5, 6, 7, 8, 9], [1], [40, 41, 42], [1], [9, 8, 7, 6, 5, 4, 3, 2, 1, 0, 1, 2, 3, 4]]
V_SCHEDULE = f"{layout(pp=2)} --pipeline-schedule zero-bubble-v --pipeline-split 1 0 1 0"
SMALL = f"{LLAMA} --num-layers 1"
REPLAY = f"{MOE} --moe-enable-routing-replay --moe-layer-freq 2"


def alone(flags):
    """The same model with none of the layout."""
    return Engine(job(flags))


@pytest.mark.parametrize(
    "model", [GPT, f"{MOE} --window-size 3,0", f"{LLAMA} {DELTA_NET} --mixer gated_delta_net attention gated_delta_net"]
)
def test_greedy_replies_are_those_of_whole_passes_over_each_prompt(model):
    engine = alone(model)
    replies = engine.generate(PROMPTS, 5)
    (chunk,) = engine.model.eval()
    for prompt, reply in zip(PROMPTS, replies, strict=True):
        assert len(reply) == (min(5, 17 - len(prompt)) if model is GPT else 5)  # Its position table ends at 16.
        logits = chunk(torch.tensor([prompt + reply[:-1]]))[0, len(prompt) - 1 :]
        assert logits.argmax(1).tolist() == reply


@pytest.mark.parametrize(
    ("model", "flags", "ranks"),
    [
        (f"{MOE} --num-layers 1 --lora-rank 2", f"{layout(tp=2, cp=2, ep=2, sp=True)} {ZERO_3}", 4),
        (SMALL, layout(cp=2), 2),
        (f"{GPT} --num-layers 2", f"{V_SCHEDULE} {ZERO}", 4),
    ],
)
def test_seeded_replies_follow_the_live_weights_in_any_layout(model, flags, ranks):
    def run(engine, batch_size=2):
        options = {"temperature": 0.3, "seed": 3, "stop_tokens": range(10), "batch_size": batch_size}
        before = engine.generate(PROMPTS, 4, **options)
        engine.train_step(batch(2))
        return before, engine.generate(PROMPTS, 4, **options)

    before, after = run(alone(f"{model} --lr 0.1"), batch_size=8)
    assert before != after and before[1] != before[3]
    assert all(min(reply[:-1], default=10) >= 10 for reply in before + after)
    assert on_engines(job(model, "--lr 0.1", flags), run, ranks) == [(before, after)] * ranks


def test_with_the_adapters_off_replies_are_the_base_models():
    engine = alone(f"{SMALL} --lora-rank 2 --lr 0.3")
    first = engine.generate(PROMPTS, 3)
    engine.train_step(batch())
    with engine.adapters_off():
        assert engine.generate(PROMPTS, 3) == first
    assert engine.generate(PROMPTS, 3) != first


def test_calls_without_a_seed_draw_anew_and_repeat_in_another_run():
    def two_calls(engine):
        return [engine.generate(PROMPTS[:2], 3, temperature=1.0) for _ in range(2)]

    first, second = two_calls(alone(SMALL))
    assert first != second
    again = alone(SMALL)
    again.generate(PROMPTS[:2], 1)
    assert two_calls(again) == [first, second]


def test_a_long_prompt_is_not_fed_token_by_token_once_the_short_ones_have_ended(monkeypatch):
    engine = alone(SMALL)
    prompts = [[1], list(range(40))]
    expected = engine.generate(prompts, 2, batch_size=1)
    counts = []
    advance = KeyValueCache.advance
    monkeypatch.setattr(KeyValueCache, "advance", lambda cache, count: counts.append(count) or advance(cache, count))
    assert engine.generate(prompts, 2) == expected
    assert counts == [1, 1, 40, 1]


def test_replies_follow_a_new_phases_window():
    engine = alone(SMALL)
    before = engine.generate(PROMPTS, 2)
    windowed = alone(f"{SMALL} --window-size 1,0")
    engine.begin_phase(windowed.job)
    assert engine.generate(PROMPTS, 2) == windowed.generate(PROMPTS, 2) != before


@pytest.mark.parametrize("stop_tokens", ["</s>", ["</s>"], [[1]], 1])
def test_stop_tokens_that_could_never_match_are_refused(stop_tokens):
    with pytest.raises(ConfigError, match="set of ids"):
        alone(SMALL).generate(PROMPTS, 1, stop_tokens=stop_tokens)


def test_a_stream_of_weights_never_outlives_them(tmp_path):
    engine = alone(SMALL)
    saved = engine.save(tmp_path)
    for change, message in [
        (lambda: engine.load(saved), "have changed"),
        (lambda: engine.train_step(batch(1)), "have changed"),
        (engine.to_host, "to_device"),
    ]:
        stream = engine.huggingface_weights()
        next(stream)
        change()
        with pytest.raises(ConfigError, match=message):
            next(stream)


@pytest.mark.parametrize(("top_p", "expected"), [(1.0, [100, 0, 600, 300]), (0.7, [0, 0, 667, 333])])
def test_even_draws_give_each_token_its_share(top_p, expected):
    logits = 2 * torch.tensor([0.1, 0.0, 0.6, 0.3]).log().expand(1000, 4)
    draws = (torch.arange(1000, dtype=torch.float64) + 0.5) / 1000
    assert Sampling(2.0, top_p).choose_by_draws(logits, draws).bincount(minlength=4).tolist() == expected


@pytest.mark.parametrize(
    ("model", "flags", "ranks"),
    [
        (f"{MOE} --num-layers 1 --lora-rank 2 --rotary-interleaved", f"{layout(tp=2, ep=2)} {ZERO_3}", 4),
        (f"{GPT} --num-layers 2 --activation-func gelu_tanh", f"{layout(pp=2)} {ZERO}", 4),
    ],
)
def test_streamed_weights_are_those_of_an_export(model, flags, ranks, tmp_path):
    def run(engine):
        engine.train_step(batch(2))
        engine.save(tmp_path / "run")
        return dict(engine.huggingface_weights())

    streamed = on_engines(job(model, flags), run, ranks)
    export_checkpoint(tmp_path / "run", tmp_path / "hf", "hf")
    exported = pytest.importorskip("safetensors.torch").load_file(tmp_path / "hf/model.safetensors")
    for tensors in streamed:
        torch.testing.assert_close(tensors, exported, rtol=0, atol=1e-15)


@pytest.mark.parametrize(
    ("flags", "ranks"),
    [("--optimizer muon", 1), (f"{ZERO_2} --optimizer-cpu-offload", 2), (f"{ZERO_3} --lora-rank 2", 2)],
)
def test_a_visit_to_the_host_frees_the_state_and_changes_no_bit(flags, ranks):
    def run(engine, moves=True):
        def visit():
            if moves:
                engine.to_host()
                assert not any(bucket.owned_weights.untyped_storage().nbytes() for bucket in engine.state.buckets)
                assert not any(bucket.owned_gradients.untyped_storage().nbytes() for bucket in engine.state.buckets)
                with pytest.raises(ConfigError, match="to_device"):
                    engine.log_probs(batch())
                engine.to_device()

        engine.train_step(batch())
        visit()
        result = engine.compute_gradients(batch(seed=1))
        visit()
        engine.apply_gradients(result)
        return engine.weights()

    config = job(LLAMA, flags, "--num-layers 1 --bf16", dtype=None)
    stayed = on_engines(config, lambda engine: run(engine, moves=False), ranks)
    torch.testing.assert_close(on_engines(config, run, ranks), stayed, rtol=0, atol=0)


def test_a_teacher_visits_the_host_too(tmp_path):
    alone(f"{SMALL} --seed 5").save(tmp_path)
    engine = alone(f"{SMALL} --objective distill --teacher-checkpoint {tmp_path}")
    before = engine.eval_step(batch()).loss
    engine.to_host()
    with pytest.raises(ConfigError, match="to_device"):
        engine.second.log_probs(batch())
    engine.to_device()
    assert engine.eval_step(batch()).loss == before > 0


def test_recorded_experts_are_the_same_in_any_layout_and_replay_changes_nothing():
    data = batch(size=3)
    engine = alone(REPLAY)
    log_probs, experts = engine.record_routing(data)
    assert experts.shape == (3, 16, 2, 2)
    assert torch.equal(engine.log_probs(data | {"routed_experts": experts}), log_probs)
    for found in on_engines(job(REPLAY, layout(tp=2, cp=2, pp=2, ep=2)), lambda engine: engine.record_routing(data)):
        assert torch.equal(found[1], experts)


def test_a_step_uses_the_replayed_experts_in_any_layout():
    experts = np.argsort(np.random.default_rng(0).random((4, 16, 2, 3)))[..., :2]  # The fourth gets no token.
    result = alone(REPLAY).train_step(batch() | {"routed_experts": experts})
    for place, loads in enumerate(result.expert_loads.values()):
        assert loads == np.bincount(experts[:, :, place].ravel(), minlength=4).tolist()
    experts[:, -3:] = -1
    split = job(REPLAY, layout(tp=2, cp=2, ep=2, sp=True), "--moe-aux-loss-coeff 0.1 --recompute-granularity full")
    assert_matches_single_process(split, batches=[batch(2) | {"routed_experts": experts[:2]}])


@pytest.mark.parametrize(
    ("model", "experts", "message"),
    [
        (MOE, [0, 1], "--moe-enable"),
        (REPLAY, [0, 1, 2], "shape"),
        (REPLAY, [1, 1], "distinct"),
        (REPLAY, [0, 4], "0 to 3"),
    ],
)
def test_experts_that_cannot_be_replayed_are_refused(model, experts, message):
    with pytest.raises(DataError, match=message):
        alone(model).eval_step(batch() | {"routed_experts": np.tile(experts, (4, 16, 2, 1))})


def samples_of(lengths):
    texts = [np.random.default_rng(number).integers(101, size=length + 1) for number, length in enumerate(lengths)]
    return [{"tokens": ids[:-1], "labels": ids[1:], "loss_mask": n % 3 / 2} for n, ids in enumerate(texts)]


@settings(max_examples=40)
@given(st.lists(st.integers(1, 10), min_size=1, max_size=20), st.integers(1, 4), st.integers(1, 2))
def test_packing_keeps_each_sample_whole_in_rows_that_are_even_and_within_the_budget(lengths, rows_unit, together):
    samples = samples_of(lengths * together)
    packed = pack_samples(samples, 22, rows_unit=rows_unit, length_unit=4, together=together)
    rows, length = packed["tokens"].shape
    assert rows % rows_unit == 0 and length <= 22
    for key in ("tokens", "labels", "loss_mask"):
        assert all(
            (part == sample[key]).all() for part, sample in zip(packed.unpack(packed[key]), samples, strict=True)
        )
    for number, ids in enumerate(packed.unpack(packed["document_ids"])):
        assert (packed["document_ids"] == ids[0]).sum() == len(samples[number]["tokens"])
    loads = (packed["labels"] >= 0).sum(1)
    assert loads.sum() == together * sum(lengths) and np.ptp(loads) <= together * max(lengths)
    row_of = [part[0] for part in packed.unpack(np.indices((rows, length))[0])]
    assert row_of[::together] == row_of[together - 1 :: together]


def test_packed_samples_score_as_they_do_alone():
    engine = alone(GPT)
    samples = samples_of([3, 16, 7, 1, 5])
    packed = engine.pack(samples)
    for part, sample in zip(packed.unpack(engine.log_probs(packed)), samples, strict=True):
        own = engine.log_probs([{key: sample[key] for key in ("tokens", "labels")}])
        torch.testing.assert_close(part, own[0], rtol=0, atol=1e-12)
    with pytest.raises(DataError, match="Sample 1 has 16 tokens, but max_tokens is 8"):
        engine.pack(samples, 8)
    with pytest.raises(ConfigError, match=r"max_tokens .* position table"):
        engine.pack(samples, 32)


@pytest.mark.parametrize("flags", [NO_DROPOUT, "--moe-aux-loss-coeff 0.1"])
def test_a_packed_step_is_the_same_in_any_layout(flags):
    def gradients(engine):
        engine.compute_gradients(engine.pack(samples_of([3, 16, 7, 1, 5, 9, 2]), 48))
        return engine.gradients()

    expected = gradients(alone(f"{MOE} --num-layers 1 {flags}"))
    for found in on_engines(job(MOE, "--num-layers 1", flags, layout(cp=2, ep=2)), gradients, 4):
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    ("declared", "message"), [({"sample_fields": ("advantage",)}, "token_fields"), ({"group_size": 2}, "together=2")]
)
def test_packing_refuses_an_objective_that_takes_rows_for_samples(declared, message):
    objective = type("Mine", (Objective,), {"sums": None} | declared)()
    with pytest.raises(ConfigError, match=message):
        Engine(job(SMALL, "--micro-batch-size 2"), objective=objective).pack(samples_of([3, 4]))


def test_packed_pairs_stay_together_and_may_leave_a_row_empty():
    samples = [sample | {"loss_mask": 1} for sample in samples_of([3, 4, 2, 5])]

    def gradients(flags):
        engine = alone(f"{SMALL} {NO_DROPOUT} --objective dpo {flags}")
        with pytest.raises(ConfigError, match="together=2"):
            engine.pack(samples)
        assert engine.compute_gradients(engine.pack(samples, together=2)).count == 2
        return engine.gradients()

    torch.testing.assert_close(gradients("--micro-batch-size 4"), gradients(""), rtol=0, atol=1e-12)
