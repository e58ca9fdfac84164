"""A format holds a setting or a kind of layer, or refuses it by name before any work."""

import os

import pytest

from megatron_lite.errors import UserError
from tests.convert.test_nothing_dropped import WRITERS, save_with, use

FOLDERS = ("hf", "peft", "quantize")
WINDOW = {"window_size": (7, 0)}
LONGROPE = {"longrope_short_factors": (1.5,) * 64, "longrope_long_factors": (3.0,) * 64}
SHARED = {"num_moe_experts": 2, "moe_shared_expert_intermediate_size": 8}
# A value that changes the model, the settings that it needs, and the formats that hold it.
CASES = {
    "norm_placement": ("sandwich", {}, ()),
    "qk_norm_across_heads": (True, {"qk_layernorm": True}, ()),
    "window_attn_skip_freq": (2, WINDOW | {"num_layers": 2}, (*FOLDERS, "megatron")),
    "no_rope_freq": (2, {"num_layers": 2}, (*FOLDERS, "megatron")),
    "window_rotary_base": (50.0, WINDOW, ()),
    "window_rope_scaling": (False, WINDOW | {"rope_scaling_type": "linear"}, ()),
    "moe_shared_expert_gate": (True, SHARED, (*FOLDERS, "megatron")),
    "softmax_scale": (0.3, {}, (*FOLDERS, "gguf", "megatron")),
    "scale_embeddings": (True, {}, ()),
    "embedding_multiplier": (2.0, {}, (*FOLDERS, "gguf")),
    "residual_multiplier": (0.5, {}, (*FOLDERS, "gguf")),
    "logit_multiplier": (1 / 49, {}, (*FOLDERS, "gguf")),
    "final_logit_softcapping": (30.0, {}, ()),
    "attn_logit_softcapping": (30.0, {}, ()),
    "rope_scaling_type": ("longrope", LONGROPE, FOLDERS),
    "activation_func": ("quick_gelu", {}, FOLDERS),
    "activation_func_clamp_value": (7.0, {}, ()),
    "glu_linear_offset": (1.0, {}, ()),
    "softmax_type": ("learnable", {}, ()),
    "add_router_bias": (True, {"num_moe_experts": 2}, ()),
    "attention_output_gate": (True, {}, ()),
}


@pytest.fixture(autouse=True)
def no_plot(monkeypatch):
    monkeypatch.setattr("megatron_lite.quantization.report.Report.draw", lambda *_: None)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", CASES)
def test_each_format_holds_a_setting_or_refuses_it_by_name(name, tmp_path):
    value, needs, holders = CASES[name]
    source = save_with(tmp_path / "saved", **needs | {name: value})
    for writer in WRITERS:
        if writer not in holders:
            with pytest.raises(UserError, match=name.replace("_", "[-_]")):
                use(writer, source, tmp_path / writer)
        elif writer != "quantize":  # huggingface/test_other_formats.py quantises each family.
            use(writer, source, tmp_path / writer)
    assert set(os.listdir(tmp_path)) == {"saved", *holders} - {"quantize"}


@pytest.mark.filterwarnings("ignore")
def test_another_spelling_of_the_plain_model_is_no_reason_to_refuse(tmp_path):
    plain = {"mixer": ("attention",), "feed_forward": ("mlp",), "softmax_scale": 128**-0.5, "no_rope_freq": 5}
    source = save_with(tmp_path / "saved", **plain)
    for writer in WRITERS:
        use(writer, source, tmp_path / writer)
        assert (tmp_path / writer).exists()
