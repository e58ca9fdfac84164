"""What a forward pass keeps for backward, counted from live storages and set against the formulas."""

import pytest
import torch

from megatron_lite import ParallelTransformerBlock, TransformerConfig
from megatron_lite.comm import ParallelContext
from megatron_lite.layout import Layout
from megatron_lite.sizing.memory import LiveBytes
from megatron_lite.tensor_parallel import Scope

S, B, H, HEADS, FFN, LAYERS = 64, 2, 256, 4, 512, 4
UNIT = S * B * H * 4

# In units of one [s, b, h] tensor. On the residual stream: each norm's input and output. Split over TP:
# Q, K, V and attention's output; then gate, up and their product.
STREAM, ATTENTION, MLP = 4, 4, 3 * FFN / H
SCORES = HEADS * S / H


def build(layout, **settings):
    defaults = {"hidden_dropout": 0.1, "attention_dropout": 0.0, "gated_linear_unit": True, "ffn_hidden_size": FFN}
    config = TransformerConfig(LAYERS, H, HEADS, perform_initialization=False, **defaults | settings)
    return ParallelTransformerBlock(config, "causal", post_process=False, scope=Scope(ParallelContext.fake(layout), 0))


def saved_per_layer(tp=1, cp=1, **settings):
    block = build(Layout(tp=tp, cp=cp), **settings)
    length = S // cp // (tp if settings.get("sequence_parallel") else 1)
    with LiveBytes() as live:
        output = block(torch.ones((), requires_grad=True).repeat(length, B, H), None)
        return (live.current - output.nbytes) / UNIT / LAYERS


def selective(*modules):
    return {"recompute_granularity": "selective", "recompute_modules": modules}


def full(method, layers):
    return {"recompute_granularity": "full", "recompute_method": method, "recompute_num_layers": layers}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, STREAM + ATTENTION + MLP),
        ({"position_embedding_type": "rope"}, STREAM + ATTENTION + MLP),
        ({"attention_backend": "unfused"}, STREAM + ATTENTION + MLP + SCORES),
        ({"attention_dropout": 0.1, **selective("core_attn")}, STREAM + ATTENTION + MLP),
        (selective("layernorm"), STREAM - 2 + ATTENTION + MLP),
        (selective("mlp_act"), STREAM + ATTENTION + MLP - FFN / H),
        (selective("mlp"), STREAM + ATTENTION),
        (selective("mlp", "layernorm"), STREAM - 2 + ATTENTION),
        (full("uniform", 1), 1),
        (full("uniform", 2), 1 / 2),
        (full("block", 1), (1 + 3 * (STREAM + ATTENTION + MLP)) / 4),
        ({"tp": 4}, STREAM + (ATTENTION + MLP) / 4),
        ({"tp": 4, "sequence_parallel": True}, (STREAM + ATTENTION + MLP) / 4),
        ({"tp": 4, "sequence_parallel": True, **full("uniform", 1)}, 1 / 4),
        ({"tp": 4, "distribute_saved_activations": True, **full("uniform", 1)}, 1 / 4),
        ({"cp": 2}, (STREAM + ATTENTION + MLP) / 2),
        ({"cp": 4}, (STREAM + ATTENTION + MLP) / 4),
        ({"cp": 2, "tp": 2, "sequence_parallel": True}, (STREAM + ATTENTION + MLP) / 4),
    ],
    ids=str,
)
def test_each_mode_saves_what_it_should(settings, expected):
    # The 2% covers per-row statistics, positions and RoPE's table.
    assert saved_per_layer(**settings) == pytest.approx(expected, rel=0.02)


def test_moe_recompute_drops_the_experts_activations():
    moe = {"num_moe_experts": 4, "moe_ffn_hidden_size": FFN, "moe_shared_expert_intermediate_size": FFN}
    everything = saved_per_layer(**moe)
    # Each of a token's two experts keeps its input and its output, beside the MLP's own.
    assert everything == pytest.approx(STREAM + ATTENTION + 2 * (2 + MLP) + MLP, rel=0.02)
    for module, dropped in (("moe_act", 2 * FFN / H), ("shared_experts", MLP), ("moe", 2 * (2 + MLP) + MLP)):
        assert everything - saved_per_layer(**moe, **selective(module)) == pytest.approx(dropped, rel=0.02)


def test_expert_parameter_bytes_fall_as_one_over_ep():
    def expert_bytes(ep):
        return sum(p.nbytes for p in build(Layout(dp=8, ep=ep), num_moe_experts=8).layers[0].mlp.experts.parameters())

    assert [expert_bytes(1) / expert_bytes(ep) for ep in (2, 4, 8)] == [2, 4, 8]
