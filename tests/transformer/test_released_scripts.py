"""What scripts did to a layer of the first release still takes effect."""

import pytest
import torch
from torch.nn.utils import prune

from megatron_lite import GPTModel
from megatron_lite.comm import ParallelContext
from megatron_lite.inference.cache import KeyValueCache
from megatron_lite.tensor_parallel import Scope
from megatron_lite.testing import run_ranks
from megatron_lite.transformer import MoELayer
from megatron_lite.transformer.mixers.attention import SelfAttention
from tests import jobs
from tests.jobs import LLAMA, MOE, NO_DROPOUT

IDS = torch.arange(6).unsqueeze(0)


def build(flags=""):
    return GPTModel(jobs.job(LLAMA, NO_DROPOUT, "--num-layers 1", flags).model)


def hidden_states(model, **details):
    return model.hidden_states(IDS, model.new_frame(6, 1, IDS.device, **details))


def test_a_wrapper_around_attention_is_called():
    class Silenced(torch.nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner
            self.inputs = inner.inputs

        def forward(self, *arguments):
            output, bias = self.inner(*arguments)
            return 0 * output, bias

    wrapped = build()
    layer = next(module for module in wrapped.modules() if hasattr(module, "self_attention"))
    attention = layer.self_attention
    layer.self_attention = Silenced(attention)
    actual = hidden_states(wrapped)
    layer.self_attention = attention
    attention.linear_proj.weight.data.zero_()
    torch.testing.assert_close(actual, hidden_states(wrapped))


def test_a_patched_core_attention_is_called(monkeypatch):
    calls = []
    original = SelfAttention.core_attention
    monkeypatch.setattr(SelfAttention, "core_attention", lambda *given: calls.append(1) or original(*given))
    hidden_states(build())
    assert calls == [1]


@pytest.mark.parametrize("window", [None, 2])
def test_a_cache_with_the_released_signature_works(window):
    class Own:
        def attend(self, layer, q, k, v, scale):
            inner = KeyValueCache(6, window)
            inner.advance(6)
            return inner.attend(layer, q, k, v, scale)

    model = build(f"--window-size {window},0" if window else "")
    with torch.no_grad():
        torch.testing.assert_close(hidden_states(model, cache=Own()), hidden_states(model))


class Wrapper(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, rows, groups):
        return self.inner(rows, groups)


def wrap_the_experts(layer):
    layer.experts = Wrapper(layer.experts)


def wrap_their_first_layer(layer):
    layer.experts.linear_fc1 = Wrapper(layer.experts.linear_fc1)


def hook_the_experts(layer):
    def hook(_module, arguments):
        rows, groups = arguments
        return rows, groups

    layer.experts.register_forward_pre_hook(hook)


def prune_nothing(layer):
    prune.identity(layer.experts.linear_fc1, "weight")


@pytest.mark.parametrize("ep", [1, 2])
@pytest.mark.parametrize("change", [wrap_the_experts, wrap_their_first_layer, hook_the_experts, prune_nothing])
def test_experts_that_a_script_has_changed_get_their_gradients(change, ep):
    config = jobs.job(MOE, jobs.layout(ep=ep)).model

    def rank(world):
        layer = MoELayer(config, scope=Scope(ParallelContext(config.layout(), world), seed=0))
        weight = layer.experts.linear_fc1.weight
        x = torch.arange(96, dtype=torch.float64).sin().view(6, 1, 16)

        def gradient():
            return torch.autograd.grad(layer(x)[0].square().sum(), weight)

        expected = gradient()
        change(layer)
        for _ in range(2):
            torch.testing.assert_close(gradient(), expected, rtol=0, atol=0)

    run_ranks(rank, ep)
