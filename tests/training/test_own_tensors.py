"""Tensors that no module declares, and stored tensors that no model has, are never lost or trained wrongly."""

import numpy as np
import pytest
import torch
from torch import nn

from megatron_lite.checkpoint import Checkpoint
from megatron_lite.errors import CheckpointError, ConfigError
from megatron_lite.tensor_parallel import ColumnParallelLinear
from megatron_lite.testing import assert_matches_single_process, run_ranks
from megatron_lite.training import Engine, train
from megatron_lite.transformer import ParallelTransformerLayer, block
from tests import jobs
from tests.jobs import LLAMA, NO_DROPOUT, ZERO, layout


class GatedLayer(ParallelTransformerLayer):
    def __init__(self, config, *args, **kwargs):
        super().__init__(config, *args, **kwargs)
        dtype = getattr(torch, config.dtype_name)
        self.after = nn.RMSNorm(config.hidden_size, dtype=dtype)
        self.mix = nn.Linear(config.hidden_size, config.hidden_size, dtype=dtype)
        self.gate = nn.Parameter(torch.tensor(0.5, dtype=dtype))

    def forward(self, x, *args, **kwargs):
        x = super().forward(x, *args, **kwargs)
        return x + self.gate * self.mix(self.after(x))


def use_layer(monkeypatch, add):
    """Every layer gets what `add(layer)` gives it."""

    class Layer(ParallelTransformerLayer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            add(self)

    monkeypatch.setattr(block, "ParallelTransformerLayer", Layer)


@pytest.mark.parametrize(
    ("flags", "ranks"),
    [(layout(tp=2, sp=True), 2), (layout(tp=2), 2), (f"{layout(tp=2, pp=2, cp=2, sp=True)} {ZERO}", 8)],
    ids=["sp", "tp", "sp pp cp"],
)
def test_ordinary_modules_inside_a_layer_match_one_process(monkeypatch, flags, ranks):
    monkeypatch.setattr(block, "ParallelTransformerLayer", GatedLayer)
    assert_matches_single_process(f"{LLAMA} {flags}", ranks, steps=2)


def test_they_are_saved_under_global_names_and_resume_in_another_layout(monkeypatch, tmp_path):
    monkeypatch.setattr(block, "ParallelTransformerLayer", GatedLayer)

    def save(engine):
        engine.train_step(jobs.batch())
        engine.save(tmp_path)
        return engine.train_step(jobs.batch(seed=1)).loss

    loss = jobs.on_engines(jobs.job(LLAMA, layout(pp=3)), save)[0]
    assert {f"decoder.layers.{n}.gate" for n in range(3)} <= Checkpoint(tmp_path).tensors.keys()
    again = jobs.job(LLAMA, layout(tp=2, sp=True), f"--load {tmp_path}")
    assert jobs.on_engines(again, lambda e: e.train_step(jobs.batch(seed=1)).loss)[0] == pytest.approx(loss, rel=1e-9)


def test_one_that_sees_only_some_heads_is_refused_before_any_update(monkeypatch):
    def scale_the_activation(layer):
        layer.mlp.gain = gain = nn.Parameter(torch.ones((), dtype=torch.float64))
        layer.mlp.linear_fc2.register_forward_pre_hook(lambda _, inputs: (inputs[0] * gain,))

    use_layer(monkeypatch, scale_the_activation)
    assert_matches_single_process(f"{LLAMA} {layout(tp=2, sp=True)}", 2, steps=1)
    with pytest.raises(ConfigError, match=r"different gradients of decoder\.layers\.2\.mlp\.gain"):
        jobs.on_engines(jobs.job(LLAMA, layout(tp=2)), lambda engine: engine.compute_gradients(jobs.batch()))


class WithExtraState(nn.Module):
    def get_extra_state(self):
        return 1


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda layer: ColumnParallelLinear(4, 4, config=layer.config), "no name of their own.*bias, weight"),
        (lambda _: nn.Parameter(torch.tensor(np.random.default_rng().random(3))), r"layers\.0\.extra on rank"),
        (lambda _: WithExtraState(), "extra state"),
    ],
    ids=["no scope", "unseeded", "extra state"],
)
def test_what_cannot_be_named_replicated_or_saved_is_refused_at_the_start(monkeypatch, make, message):
    use_layer(monkeypatch, lambda layer: setattr(layer, "extra", make(layer)))
    with pytest.raises(ConfigError, match=message):
        run_ranks(lambda _: Engine(jobs.job(LLAMA)), 2)


def test_a_parameter_added_after_the_engine_was_built_is_refused():
    engine = Engine(jobs.job(LLAMA))
    engine.model[0].decoder.layers[1].late = nn.LayerNorm(4)
    with pytest.raises(ConfigError, match=r"decoder\.layers\.1\.late\.weight"):
        engine.train_step(jobs.batch())


class CountingHead(nn.Linear):
    def __init__(self, config, persistent=True):
        super().__init__(config.hidden_size, 1)
        self.register_buffer("shift", torch.zeros(1), persistent=persistent)
        self.register_buffer("calls", torch.tensor(0), persistent=persistent)
        self.register_buffer("seen", torch.tensor([False]), persistent=persistent)

    def forward(self, hidden):
        if self.training:
            self.shift = self.shift + 1  # A new tensor, not the one that the engine first saw.
            self.calls += 1
            self.seen.fill_(True)
        return super().forward(hidden) + self.shift * self.calls * self.seen


def squared(values, batch):
    return values.squeeze(-1).square()


@pytest.fixture
def run_with_head(tmp_path):
    engine = Engine(jobs.job(LLAMA, NO_DROPOUT), head=CountingHead, loss=squared)
    engine.train_step(jobs.batch())
    engine.save(tmp_path / "run")
    return tmp_path / "run", engine.eval_step(jobs.batch()).loss


def test_a_heads_buffers_are_saved_as_they_are_now(run_with_head):
    folder, loss = run_with_head

    def resume(_):
        job = jobs.job(LLAMA, NO_DROPOUT, layout(tp=2, pp=2), f"--load {folder}")
        return Engine(job, head=CountingHead, loss=squared).eval_step(jobs.batch()).loss

    assert run_ranks(resume, 4) == pytest.approx([loss] * 4, rel=1e-9)


def test_a_checkpoint_without_the_buffers_resumes_with_a_notice(tmp_path, capsys):
    engine = Engine(jobs.job(LLAMA), head=lambda config: CountingHead(config, persistent=False), loss=squared)
    engine.train_step(jobs.batch())
    engine.save(tmp_path)
    assert Engine(jobs.job(LLAMA, f"--load {tmp_path}"), head=CountingHead, loss=squared).iteration == 1
    assert "lacks the buffers head.calls, head.seen, head.shift" in capsys.readouterr().err


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_resume_that_would_drop_tensors_is_refused_and_prunes_nothing(run_with_head, ranks, capsys):
    folder, _ = run_with_head
    flags = f"""{LLAMA} {layout(pp=ranks)} --mock-data --train-iters 2 --peak-tflops 1 --no-load-optim
        --load {folder} --save {folder} --keep-last 1""".split()
    with pytest.raises(CheckpointError, match=r"head\.bias, head\.calls.*--leave-out"):
        run_ranks(lambda _: train(flags), ranks)
    assert "head.weight" in Checkpoint(folder).tensors

    run_ranks(lambda _: train([*flags, "--leave-out", "head.*"]), ranks)
    notices = capsys.readouterr().err
    assert notices.count("Left out, as --leave-out asks: head.bias") == 1
    assert "exp_avg, exp_avg_sq is not loaded" in notices


def test_a_buffer_that_started_empty_and_grew_is_not_lost_in_a_resume(tmp_path):
    class Remembering(nn.Linear):
        def __init__(self, config):
            super().__init__(config.hidden_size, 1)
            self.register_buffer("seen", torch.zeros(0))

        def forward(self, x):
            self.seen = torch.ones(3)
            return super().forward(x)

    custom = {"head": Remembering, "loss": lambda values, _: values.squeeze(-1) ** 2}
    engine = Engine(jobs.job(LLAMA), **custom)
    engine.train_step(jobs.batch())
    with pytest.raises(CheckpointError, match=r"head.seen of shape \[0\], but .* has the shape \[3\]"):
        Engine.from_checkpoint(engine.save(tmp_path), jobs.job(LLAMA), resume=True, **custom)
