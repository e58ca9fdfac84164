import shutil

import pytest
import torch

from megatron_lite.transformer import compiling
from tests import jobs
from tests.jobs import GPT, LLAMA, MOE, NO_DROPOUT, PACKED, ZERO, layout


@pytest.fixture
def counters():
    from torch._dynamo.utils import counters

    torch._dynamo.reset()
    compiling._compiled.cache_clear()
    counters.clear()
    yield counters
    compiling._compiled.cache_clear()


def largest_difference_from_eager(flags):
    def two_steps(engine):
        engine.train_step(jobs.batch(seed=1))
        engine.compute_gradients(jobs.batch())
        return engine.gradients()

    eager, compiled = (jobs.on_engines(jobs.job(flags, extra), two_steps)[0] for extra in ("", "--compile"))
    scale = max(gradient.abs().max() for gradient in eager.values())
    return max((compiled[name] - gradient).abs().max() / scale for name, gradient in eager.items())


@pytest.mark.parametrize(
    ("flags", "graphs"),
    [
        (f"{LLAMA} {NO_DROPOUT} --qk-layernorm --recompute-activations --cpu-offloading-num-layers 1", 1),
        (f"{GPT} {layout(pp=2)} --pipeline-schedule zero-bubble --recompute-granularity full {ZERO}", 2),  # One a rank.
        # The first norm, the heads' split, the sum with the second norm, the activation, and the last sum.
        (f"{LLAMA} {layout(tp=2, sp=True)}", 5),
        (f"{MOE} {PACKED}", 4),
        (f"{LLAMA} {NO_DROPOUT} --softmax-type learnable --quick-geglu --activation-func-clamp-value 0.5", 5),
    ],
    ids=["llama", "gpt zero-bubble", "tp", "moe", "sinks and a clamp"],
)
def test_all_layers_and_steps_share_unbroken_graphs_that_match_eager(flags, graphs, counters, monkeypatch):
    compile_ = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function: compile_(function, backend="aot_eager"))
    assert largest_difference_from_eager(f"{flags} --optimizer sgd") < 1e-9
    assert not counters["graph_break"]
    assert counters["stats"]["unique_graphs"] == graphs


@pytest.mark.download
@pytest.mark.skipif(shutil.which("g++") is None, reason="Inductor needs a C++ compiler")
def test_generated_code_keeps_the_dropout_masks_and_the_deferred_weight_gradients(counters):
    flags = f"{LLAMA} --attention-dropout 0 {layout(pp=2)} --pipeline-split 1 2 --pipeline-schedule zero-bubble"
    assert largest_difference_from_eager(f"{flags} --optimizer sgd") < 1e-9
    assert not counters["graph_break"]
