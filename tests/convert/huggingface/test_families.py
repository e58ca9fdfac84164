"""`transformers` is the oracle in both directions: a round trip alone would pass if both made the same mistake."""

import json

import pytest
import torch
import transformers

from megatron_lite.checkpoint import Checkpoint
from megatron_lite.convert.huggingface.config_file import ConfigFile
from megatron_lite.convert.huggingface.families import all_families
from megatron_lite.convert.importing import import_checkpoint
from megatron_lite.errors import UserError
from tests.convert.huggingface import hf_models as hf


def test_every_family_has_a_test_model():
    assert {family for family, _ in hf.MODELS.values()} == set(all_families())


@pytest.mark.parametrize("name", hf.MODELS)
def test_logits_match_transformers_after_import_and_after_export_from_a_parallel_job(name, tmp_path):
    model = hf.random_model(name)
    model.save_pretrained(tmp_path / "source", max_shard_size="20KB")
    expected = hf.their_logits(model)
    imported = import_checkpoint(tmp_path / "source", tmp_path / "imported")
    hf.assert_same_logits(hf.on_checkpoint(imported), expected)

    experts = {"ep": 2, "etp": 1, "sp": True} if hasattr(model.config, "num_experts") else {}
    parallel = hf.on_checkpoint(imported, lambda engine: engine.save(tmp_path / "saved"), tp=2, pp=2, **experts)
    hf.assert_same_logits(parallel, expected)

    exported = hf.export(tmp_path / "saved", tmp_path / "exported", max_shard_bytes=9000)
    loaded = hf.load(exported)
    assert type(loaded) is type(model)
    hf.assert_same_logits(hf.their_logits(loaded), expected)
    hf.assert_same_bits(hf.tensors_in(exported), hf.tensors_in(tmp_path / "source"))
    index = json.loads((exported / "model.safetensors.index.json").read_text())
    assert index["weight_map"].keys() == hf.tensors_in(exported).keys()


@pytest.mark.parametrize("model_type", all_families())
def test_absent_keys_mean_what_they_mean_in_transformers(model_type):
    family, spelled_out = all_families()[model_type], transformers.AutoConfig.for_model(model_type).to_dict()
    implied, stated = (family.read(ConfigFile(values, "config")).architecture() for values in ({}, spelled_out))
    # Without the key for multi-token prediction, import counts its layers in the files.
    assert implied == stated | {"mtp_num_layers": None}


@pytest.mark.parametrize("name", ["llama", "llama3", "llama linear", "llama yarn"])
def test_either_spelling_of_rope_alone_carries_the_model(name, tmp_path):
    model = hf.random_model(name)
    model.save_pretrained(tmp_path / "source")
    imported = import_checkpoint(tmp_path / "source", tmp_path / "imported")
    for number, dropped in enumerate([("rope_parameters", "dtype"), ("rope_theta", "rope_scaling", "torch_dtype")]):
        exported = hf.export(imported, tmp_path / f"exported{number}")
        hf.edit_config(exported, drop=dropped)
        hf.assert_same_logits(hf.their_logits(hf.load(exported)), hf.their_logits(model))
        again = import_checkpoint(exported, tmp_path / f"again{number}")
        assert Checkpoint(again).metadata["architecture"] == Checkpoint(imported).metadata["architecture"]


def test_heads_gates_and_moments_survive_hops_from_tp1_to_tp4_to_tp2(tmp_path):
    hf.random_model("llama linear").save_pretrained(tmp_path / "source")
    imported = import_checkpoint(tmp_path / "source", tmp_path / "imported")

    def train(engine):
        engine.train_step(hf.BATCH)
        engine.save(tmp_path / "tp1")

    expected, first = hf.on_checkpoint(imported, train), Checkpoint(tmp_path / "tp1")
    previous = first.path
    for tp in (4, 2):
        saved = tmp_path / f"tp{tp}"
        logits = hf.on_checkpoint(previous, lambda engine, saved=saved: engine.save(saved), resume=True, tp=tp)
        hf.assert_same_logits(logits, expected)
        # The step moved the MLP biases that the import filled with zeros, so the export must now have them.
        loaded = hf.load(hf.export(saved, tmp_path / f"exported{tp}"))
        assert loaded.config.mlp_bias
        hf.assert_same_logits(hf.their_logits(loaded), expected)
        hop, previous = Checkpoint(saved), saved
        assert hop.tensors.keys() == first.tensors.keys() > Checkpoint(imported).tensors.keys()
        assert all(torch.equal(hop.read(name), first.read(name)) for name in first.tensors)


GEMMA3_4 = {"rope_theta": 300, "rope_local_base_freq": 40, "rope_scaling": {"rope_type": "linear", "factor": 3}}
PHI3_4 = {"rope_scaling": {"type": "su", "short_factor": [1.1, 1.5, 2], "long_factor": [1.7, 4, 9.5]}}
PHI3_4 |= {"auto_map": {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}, "attention_bias": False}
NEEDS_SU = pytest.mark.skipif(
    transformers.__version__.startswith("5.21."), reason="This transformers cannot itself read the RoPE type 'su'."
)


@pytest.mark.parametrize(
    ("name", "keys", "notice"),
    [
        ("gemma3_text", GEMMA3_4 | {"sliding_window_pattern": 3, "attn_logit_softcapping": 0.5}, "not apply"),
        ("olmo3", {"rope_theta": 70.0, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}, "only to the full"),
        pytest.param("phi3 longrope", PHI3_4, "own code, which is never run", marks=NEEDS_SU),
        ("smollm3", {"no_rope_layers": None, "no_rope_layer_interval": 2, "max_window_layers": 28}, "max_window"),
        ("qwen2_moe", {"max_window_layers": 3, "qkv_bias": None, "mlp_bias": True}, "mlp_bias"),
    ],
)
def test_the_flat_keys_of_older_files_mean_what_they_mean_in_transformers(name, keys, notice, tmp_path):
    hf.random_model(name, **{"num_hidden_layers": 4, "layer_types": None} if name == "olmo3" else {}).save_pretrained(
        tmp_path / "source"
    )
    absent = ["rope_parameters", "layer_types", *(key for key, value in keys.items() if value is None)]
    hf.edit_config(tmp_path / "source", drop=absent, **keys)
    expected = hf.their_logits(hf.load(tmp_path / "source"))
    with pytest.warns(UserWarning, match=notice):
        imported = import_checkpoint(tmp_path / "source", tmp_path / "imported")
    hf.assert_same_logits(hf.on_checkpoint(imported), expected)
    hf.assert_same_logits(hf.their_logits(hf.load(hf.export(imported, tmp_path / "exported"))), expected)


@pytest.mark.parametrize(
    ("family", "keys", "message"),
    [
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"rope_parameters": {"rope_theta": 5.0}}, "goes under full_attention"),
        ("olmo3", {"rope_parameters": {"sliding_attention": {"type": "linear", "factor": 2}}}, "sliding_attention"),
        ("olmo3", {"layer_types": ["full_attention"]}, "each of the 32 layers"),
        ("phi3", {"rope_scaling": {"type": "linear", "factor": 2}}, "plain RoPE and longrope"),
        ("phi3", {"rope_scaling": {"type": "longrope", "short_factor": [1]}}, "long_factor"),
        ("phi3", {"auto_map": {"AutoModelForCausalLM": "mine.Phi3ForCausalLM"}}, "auto_map"),
        ("smollm3", {"no_rope_layers": [1, 0]}, "no_rope_layers"),
        ("smollm3", {"layer_types": ["sliding_attention"] * 36, "sliding_window": 8}, "switch it on"),
        ("granite", {"logits_scaling": 0}, "logits_scaling"),
    ],
)
def test_a_key_that_a_family_cannot_honour_is_refused_by_name(family, keys, message):
    with pytest.raises(UserError, match=message):
        all_families()[family].read(ConfigFile(keys, "config"))
