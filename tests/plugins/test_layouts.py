"""A user's layer, written as if for one process, has the right gradients in every layout."""

import pytest
import torch

from megatron_lite import GPTModel, parallel_state
from megatron_lite.architecture.model import model_spec
from megatron_lite.testing import assert_matches_single_process, run_ranks
from megatron_lite.training import Engine
from tests import jobs
from tests.jobs import GPT, LLAMA, NO_DROPOUT, PACKED, PLUGINS, ZERO, layout
from tests.processes import ROOT

MIXED = f"{PLUGINS} --mixer convolution gated_attention value_norm --feed-forward bilinear mlp bilinear"
LAYOUTS = {
    "tp": (layout(tp=2), 2),
    "more ranks than kv heads, sp": (layout(tp=4, sp=True), 4),
    "cp, packed": (f"{layout(tp=2, cp=2, sp=True)} {PACKED} --micro-batch-size 2", 4),
    "zero-bubble, zero, recompute": (
        f"{layout(pp=2)} {ZERO} --pipeline-schedule zero-bubble --recompute-granularity full",
        4,
    ),
    "lora": (f"{layout(tp=2)} --lora-rank 2", 2),
    "lora, sp, selective recompute": (
        f"{layout(tp=2, sp=True)} --lora-rank 2 --recompute-activations --recompute-modules core_attn layernorm mlp",
        2,
    ),
}


@pytest.mark.parametrize(("flags", "ranks"), LAYOUTS.values(), ids=LAYOUTS)
def test_plug_in_layers_match_one_process(flags, ranks):
    assert_matches_single_process(f"{LLAMA} {MIXED} {flags}", ranks, steps=2)


def test_they_do_with_layer_norms_and_biases_too():
    assert_matches_single_process(f"{GPT} {MIXED} {layout(tp=2)} --norm-placement sandwich", steps=2)


def test_a_packed_document_never_sees_the_one_before():
    config = jobs.job(LLAMA, MIXED, NO_DROPOUT).model
    model = GPTModel(config)
    ids = torch.randint(101, (1, 12))
    frame = model.new_frame(12, 1, ids.device, documents=((0, 5, 12),))
    frame.position_ids = torch.tensor([*range(5), *range(7)]).unsqueeze(1)
    alone = [model.hidden_states(part, model.new_frame(part.shape[1], 1, ids.device)) for part in ids.split([5, 7], 1)]
    torch.testing.assert_close(model.hidden_states(ids, frame), torch.cat(alone), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("sp", [False, True])
def test_outside_the_engine_a_replicated_weight_gets_its_whole_gradient(sp):
    def gradients(world):
        parallel_state.initialize_model_parallel(world.size())
        torch.manual_seed(0)
        model = GPTModel(jobs.job(LLAMA, MIXED, NO_DROPOUT, layout(tp=world.size(), sp=sp)).model)
        ids = torch.arange(16).view(2, 8)
        for _ in range(2):
            model(ids, labels=ids + 1).sum().backward()
        names = ("shift.weight", "sharpness", "mix", "after.weight", "value_norm.weight")
        return {name: weight.grad for name, weight in model.named_parameters() if name.endswith(names)}

    (alone,) = run_ranks(gradients, 1)
    assert len(alone) == 9
    torch.testing.assert_close(run_ranks(gradients, 2), [alone] * 2, rtol=1e-9, atol=1e-11)


def test_an_fp32_buffer_may_come_before_a_linear_layer_in_bf16():
    flags = f"{LLAMA} {NO_DROPOUT} --plugin {ROOT}/tests/plugins/awkward.py --feed-forward fp32_buffer"
    losses = [Engine(f"{flags} {precision}").train_step(jobs.batch()).loss for precision in ("--bf16", "")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-2)


def test_a_list_from_python_is_the_tuple_of_the_flag():
    flags = f"{LLAMA} --plugin {ROOT}/tests/plugins/awkward.py --feed-forward powers"
    config = jobs.job(flags).model
    config.kind_settings = {"powers": [1, 3]}
    GPTModel(config)
    assert model_spec(config) == model_spec(jobs.job(flags, "--powers 1 3").model)
