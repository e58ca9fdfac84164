"""A family that a user registers, with or without a kind of layer of their own."""

import json
import os
from dataclasses import replace

import pytest

from megatron_lite.checkpoint import Checkpoint
from megatron_lite.convert import import_checkpoint
from megatron_lite.convert.huggingface import decoder, families
from megatron_lite.errors import UserError
from megatron_lite.plugin import Family, Same, Weight, register_family
from tests import jobs
from tests.convert.huggingface import hf_models as hf
from tests.convert.test_nothing_dropped import WRITERS, use

SETTINGS = decoder.settings(vocabulary=32000, ffn=11008, positions=2048)
GATED = Family(
    "gated_llama",
    "GatedLlamaForCausalLM",
    fixed={**decoder.FIXED, "mixer": ("gated_attention",)},
    settings=(*SETTINGS, Same("gate_offset", "gate_bias", float, 0.0)),
    weights=(
        *decoder.WEIGHTS,
        Weight(f"{decoder.OURS}.self_attention.gate.weight", f"{decoder.THEIRS}.self_attn.g_proj.weight"),
    ),
)


@pytest.fixture(autouse=True)
def registry(monkeypatch):
    monkeypatch.setattr(families, "_registered", {})


def saved_with(folder, flags="--mixer gated_attention --gate-bias 1.5"):
    return hf.saved_from_scratch(folder / "saved", jobs.PLUGINS, jobs.LLAMA, flags)


def test_a_registered_family_matches_transformers_in_both_directions(tmp_path, monkeypatch):
    monkeypatch.setitem(hf.MODELS, "ernie", ("ernie4_5", {"use_bias": False, "tie_word_embeddings": False}))
    model = hf.random_model("ernie")
    model.save_pretrained(tmp_path / "source")
    with pytest.raises(UserError, match=r"model_type.*ernie4_5.*--plugin"):
        import_checkpoint(tmp_path / "source", tmp_path / "imported")

    fixed, biases = (
        {**decoder.FIXED, "rotary_interleaved": True},
        dict.fromkeys(("qkv", "projection", "mlp"), "use_bias"),
    )
    register_family(Family("ernie4_5", "Ernie4_5ForCausalLM", fixed, SETTINGS, decoder.WEIGHTS, biases))
    imported = import_checkpoint(tmp_path / "source", tmp_path / "imported")
    hf.assert_same_logits(hf.on_checkpoint(imported), hf.their_logits(model))
    exported = hf.export(imported, tmp_path / "exported")
    assert type(hf.load(exported)) is type(model)
    hf.assert_same_bits(hf.tensors_in(exported), hf.tensors_in(tmp_path / "source"))


def test_a_plug_ins_kind_and_its_settings_go_out_and_come_back(tmp_path):
    register_family(GATED)
    saved = saved_with(tmp_path)
    exported = hf.export(saved, tmp_path / "exported")
    config = json.loads((exported / "config.json").read_text())
    assert (config["model_type"], config["gate_offset"]) == ("gated_llama", 1.5)
    assert "model.layers.2.self_attn.g_proj.weight" in hf.tensors_in(exported)
    imported = import_checkpoint(exported, tmp_path / "imported")
    assert Checkpoint(imported).metadata["architecture"]["gate_bias"] == 1.5
    assert hf.on_checkpoint(imported).equal(hf.on_checkpoint(saved))


@pytest.mark.parametrize(
    ("family", "flags", "message"),
    [
        (replace(GATED, weights=decoder.WEIGHTS), "", r"gated_llama.*self_attention\.gate\.weight"),
        (replace(GATED, settings=SETTINGS), "--gate-bias 1.5", "gated_llama, has no place for --gate-bias 1.5"),
        # Only the kind knows which of its tensors RoPE's order concerns.
        (GATED, "--rotary-interleaved", "gated_llama, has no place for --rotary-interleaved"),
    ],
)
def test_what_a_plug_ins_table_lacks_is_named(family, flags, message, tmp_path):
    register_family(family)
    with pytest.raises(UserError, match=message):
        hf.export(saved_with(tmp_path, f"--mixer gated_attention {flags}"), tmp_path / "exported")


@pytest.mark.parametrize("flags", ["--mixer attention gated_attention attention", "--feed-forward bilinear"])
def test_without_a_family_every_format_refuses_the_kind_by_name(flags, tmp_path):
    saved = saved_with(tmp_path, f"{flags} --lora-rank 2")
    for writer in WRITERS:
        with pytest.raises(UserError, match=r"gated_attention|bilinear"):
            use(writer, saved, tmp_path / writer)
    assert os.listdir(tmp_path) == ["saved"]


def test_a_name_that_is_taken_is_refused():
    with pytest.raises(UserError, match="llama is built in"):
        register_family(replace(GATED, model_type="llama"))
    register_family(GATED)
    register_family(GATED)
    with pytest.raises(UserError, match="already registered"):
        register_family(replace(GATED, architecture="Other"))
