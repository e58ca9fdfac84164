import math
from collections import Counter

import pytest
import torch

from megatron_lite.config import parse_job
from megatron_lite.convert import reshard_checkpoint
from megatron_lite.errors import CheckpointError, ConfigError
from megatron_lite.layout import Part
from megatron_lite.optim import matrices
from megatron_lite.optim.rules.muon import Muon
from megatron_lite.testing import assert_matches_single_process
from megatron_lite.training import Engine
from tests import jobs
from tests.jobs import GPT, LLAMA, MOE, ZERO, ZERO_2, ZERO_3, layout

MUON = "--optimizer muon --num-layers 2"
QUINTIC = [
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
]


def is_matrix(name, weight):
    return weight.dim() == 2 and name.startswith("decoder.")


def through_singular_values(matrix, coefficients):
    """What Newton-Schulz computes, by another way."""
    left, values, right = torch.linalg.svd(matrix / matrix.norm().clamp(min=1e-7), full_matrices=False)
    for a, b, c in coefficients:
        values = a * values + b * values**3 + c * values**5
    return left * values @ right


@pytest.mark.parametrize(
    ("flags", "coefficients", "scale"),
    [
        (f"{GPT} --clip-grad 0", QUINTIC, lambda rows, columns: max(rows, columns) ** 0.5),
        (
            f"{MOE} --clip-grad 0.5 --muon-nesterov --muon-coefficient-type simple --muon-num-ns-steps 3 "
            "--muon-scale-mode unit_rms_norm --muon-extra-scale-factor 2 --moe-router-skip-muon",
            [(3.4445, -4.7750, 2.0315)] * 3,
            lambda rows, columns: 2 * (rows / columns) ** 0.5,
        ),
    ],
    ids=["gpt", "moe"],
)
def test_muon_equals_a_plain_reference(flags, coefficients, scale):
    engine = Engine(jobs.job(flags, MUON, "--weight-decay 0.3"))
    settings = engine.job.optimizer
    weights = engine.weights()
    momenta = {name: torch.zeros_like(w) for name, w in weights.items() if is_matrix(name, w) and "router" not in name}
    rest = [{"params": [w], "weight_decay": 0.3 * (w.dim() > 1)} for name, w in weights.items() if name not in momenta]
    adam = torch.optim.AdamW(rest, lr=0.01)
    for step in range(3):
        result = engine.compute_gradients(jobs.batch(seed=step))
        for name, gradient in engine.gradients().items():
            weights[name].grad = gradient
        torch.nn.utils.clip_grad_norm_(weights.values(), settings.clip_grad or math.inf)
        adam.step()
        for name, momentum in momenta.items():
            weight = weights[name]
            momentum.copy_(0.9 * momentum + 0.1 * weight.grad)
            update = 0.1 * weight.grad + 0.9 * momentum if settings.muon_nesterov else momentum
            weight -= 0.01 * (0.3 * weight + scale(*weight.shape) * through_singular_values(update, coefficients))
        engine.apply_gradients(result)
    # The clipping factor is in fp32.
    torch.testing.assert_close(engine.weights(), weights, rtol=0, atol=1e-8 if settings.clip_grad else 1e-11)


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon")
def test_muon_is_near_torchs():
    like_torch = "--muon-momentum 0.95 --muon-nesterov --muon-coefficient-type simple --muon-scale-mode shape_scaling"
    engine = Engine(jobs.job(LLAMA, MUON, like_torch, "--clip-grad 0 --weight-decay 0.1", dtype="float32"))
    start = engine.weights()
    weights = {name: w.clone() for name, w in start.items() if is_matrix(name, w)}
    oracle = torch.optim.Muon(weights.values(), lr=0.01, weight_decay=0.1)
    for step in range(3):
        result = engine.compute_gradients(jobs.batch(seed=step))
        gradients = engine.gradients()
        for name, weight in weights.items():
            weight.grad = gradients[name]
        oracle.step()
        engine.apply_gradients(result)
    ours = engine.weights()
    for name, theirs in weights.items():
        # Both round to bf16, at different places.
        assert (ours[name] - theirs).norm() < 0.05 * (theirs - start[name]).norm(), name


@pytest.mark.parametrize(
    ("flags", "ranks"),
    [
        (f"{MOE} {layout(tp=2, ep=2, etp=1)} --lora-rank 3", 4),
        (f"{MOE} {layout(tp=2, ep=2, sp=True)} {ZERO_3}", 8),
        (f"{GPT} {layout(pp=2)} {ZERO} --num-distributed-optimizer-instances 2 --clip-grad 0.01", 8),
    ],
    ids=["copies", "zero-3", "hybrid"],
)
def test_muon_is_the_same_in_any_layout_and_in_many_rounds(flags, ranks, monkeypatch):
    monkeypatch.setattr(matrices, "STACK_SIZE", 300)
    assert_matches_single_process(f"{flags} {MUON}", ranks, steps=2)


def test_a_matrix_with_no_gradient_stays_and_further_steps_start_the_table_again():
    rule = Muon(jobs.job(GPT, MUON, "--muon-num-ns-steps 7").optimizer)
    gradients = torch.randn(2, 4, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    gradients[1] = 0
    expected = 2 * through_singular_values(gradients[0], QUINTIC + QUINTIC[:2])
    used, idle = rule.direction(gradients, {"muon_momentum": torch.zeros_like(gradients)}, torch.tensor(1))
    torch.testing.assert_close(used, expected)
    assert not idle.any()


def test_each_matrix_has_one_owner_and_the_ranks_share_the_work():
    def owned(engine):
        return [shard.name for shard in engine.state.moments() if "muon_momentum" in shard.name]

    job = jobs.job(MOE, MUON, layout(tp=2, ep=2, etp=1))
    by_rank = jobs.on_engines(job, owned, 4)
    counts = Counter(name for names in by_rank for name in names)
    assert set(counts.values()) == {1}
    assert len(counts) == 2 * (4 + 1 + 4 * 3)
    assert max(map(len, by_rank)) - min(map(len, by_rank)) <= 1


def test_equal_shapes_are_stacked_up_to_a_size(monkeypatch):
    monkeypatch.setattr(matrices, "STACK_SIZE", 32_000_000)
    parts = [Part(f"w{n}", (4000, 2000)) for n in range(10)] + [Part("large", (8000, 8000))]
    assert [[len(stack) for stack in own] for own in matrices.deal(parts, 2)] == [[1, 4, 1], [4, 1]]


def test_a_skipped_step_changes_neither_weights_nor_momentum():
    engine = Engine(jobs.job(GPT, MUON))
    engine.train_step(jobs.batch())

    def everything():
        return engine.weights() | engine.state.gather(engine.state.moments(unique=True))

    before = everything()
    result = engine.compute_gradients(jobs.batch(seed=1))
    for gradient in engine.optimizer.gradients:
        gradient.fill_(math.nan)
    result.on_device("gradient_squares").fill_(math.nan)
    engine.apply_gradients(result)
    torch.testing.assert_close(everything(), before, rtol=0, atol=0)


def test_muons_state_resumes_in_another_layout_and_after_resharding(tmp_path):
    def first(engine):
        engine.train_step(jobs.batch())
        engine.save(tmp_path / "run")
        engine.train_step(jobs.batch(seed=1))
        return engine.weights()

    def second(engine):
        engine.train_step(jobs.batch(seed=1))
        return engine.weights()

    expected = jobs.on_engines(jobs.job(MOE, MUON, layout(ep=2), ZERO_2), first, 2)[0]
    reshard_checkpoint(tmp_path / "run", tmp_path / "cut", jobs.job(MOE, layout(tp=2), ZERO), 4)
    resumed = jobs.job(MOE, MUON, layout(tp=2, pp=2), f"--load {tmp_path / 'cut'}")
    torch.testing.assert_close(jobs.on_engines(resumed, second)[0], expected, rtol=0, atol=1e-10)
    with pytest.raises(CheckpointError, match=r"state of muon.*--no-load-optim"):
        Engine(jobs.job(MOE, f"--num-layers 2 --load {tmp_path / 'run'}"))


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--qk-clip", "largest attention logit"),
        ("--muon-no-split-qkv", "each logical matrix alone"),
        ("--muon-tp-mode blockwise", "duplicated, distributed"),
    ],
)
def test_what_muon_cannot_do_is_refused_with_the_reason(flags, reason):
    with pytest.raises(ConfigError, match=reason):
        parse_job(flags.split())
