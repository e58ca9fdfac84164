import json
import os

import pytest
import torch
from safetensors.torch import load_file, save_file

from megatron_lite.checkpoint import Checkpoint
from megatron_lite.convert.huggingface import open_source
from megatron_lite.convert.importing import import_checkpoint
from megatron_lite.errors import UserError
from megatron_lite.layout import Box
from tests.convert.engine_models import save_model
from tests.convert.huggingface import hf_models as hf


@pytest.fixture
def folder(tmp_path):
    hf.random_model("llama").save_pretrained(tmp_path / "source")
    return tmp_path / "source"


def weights(folder):
    return {shard.name: shard.tensor.contiguous() for shard in open_source(folder).tensors()}


def edit_weights(folder, change):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(change(tensors), path)


def assert_refused(folder, message, **options):
    with pytest.raises(UserError, match=message):
        import_checkpoint(folder, folder.parent / "new" / "dest", **options)
    assert os.listdir(folder.parent) == [folder.name]


def test_gpt2_imports_without_its_prefix_and_with_its_mask_buffers(tmp_path):
    hf.random_model("gpt2").save_pretrained(tmp_path)
    expected = weights(tmp_path)
    buffers = {"h.0.attn.bias": torch.ones(1, 1, 8, 8, dtype=torch.bool), "h.0.attn.masked_bias": torch.tensor(-1e4)}
    edit_weights(tmp_path, lambda old: {name.removeprefix("transformer."): t for name, t in old.items()} | buffers)
    hf.assert_same_bits(weights(tmp_path), expected)


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe"])
def test_stacked_experts_import_like_separate_ones(name, tmp_path):
    model = hf.random_model(name)
    model.save_pretrained(tmp_path)
    expected = weights(tmp_path)
    assert any(".experts.3." in key for key in hf.tensors_in(tmp_path))
    edit_weights(tmp_path, lambda _: model.state_dict())
    assert any(key.endswith("gate_up_proj") for key in hf.tensors_in(tmp_path))
    hf.assert_same_bits(weights(tmp_path), expected)


@pytest.mark.parametrize("archive", [True, False], ids=["zip", "before torch 1.6"])
def test_pickled_shards_import_with_shared_and_strided_storages(folder, archive):
    expected, state = weights(folder), hf.random_model("llama").state_dict()
    name = "model.layers.0.mlp.up_proj.weight"
    state[name] = torch.cat([state[name].t(), state[name].t()])[16:].t()
    (folder / "model.safetensors").unlink()
    listing = {key: "layers.bin" if ".layers." in key else "rest.bin" for key in state}
    for file in ("layers.bin", "rest.bin"):
        part = {key: tensor for key, tensor in state.items() if listing[key] == file}
        torch.save(part, folder / file, _use_new_zipfile_serialization=archive)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": listing}))
    hf.assert_same_bits(weights(folder), expected)


def test_a_tied_weight_may_be_stored_under_the_heads_name(folder):
    expected = weights(folder)
    edit_weights(folder, lambda old: {name.replace("model.embed_tokens", "lm_head"): t for name, t in old.items()})
    hf.assert_same_bits(weights(folder), expected)


def test_a_config_saved_on_windows_is_read(folder):
    expected, path = open_source(folder).config, folder / "config.json"
    text = path.read_text().replace("\n", "\r\n")
    for encoding in ("utf-8-sig", "utf-16"):
        path.write_bytes(text.encode(encoding))
        assert open_source(folder).config == expected


@pytest.mark.parametrize("name", ["gpt2", "mixtral"])
def test_any_box_can_be_read_by_our_names(name, tmp_path):
    model = hf.random_model(name)
    model.save_pretrained(tmp_path / "source")
    checkpoint = Checkpoint(import_checkpoint(tmp_path / "source", tmp_path / "imported"))
    if name == "mixtral":
        edit_weights(tmp_path / "source", lambda _: model.state_dict())
    source = open_source(tmp_path / "source")
    for tensor, shape in source.shapes.items():
        box = Box((1,) * len(shape), tuple(length - 1 for length in shape))
        assert torch.equal(source.read(tensor, box), checkpoint.read(tensor, box))
    out = torch.empty(shape, dtype=torch.float64)
    assert torch.equal(source.read(tensor, out=out), checkpoint.read(tensor).double())
    with pytest.raises(UserError, match="has no tensor"):
        source.read(tensor, Box.whole([length + 1 for length in shape]))


def test_mixed_dtypes_come_back_bit_for_bit(folder, tmp_path):
    edit_weights(folder, lambda old: {name: t if t.ndim == 1 else t.bfloat16() for name, t in old.items()})
    imported = import_checkpoint(folder, tmp_path / "imported")
    assert Checkpoint(imported).metadata["params_dtype"] == "bfloat16"
    hf.assert_same_bits(hf.tensors_in(hf.export(imported, tmp_path / "exported")), hf.tensors_in(folder))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gemma"}, "model_type.*gemma.*qwen3_moe"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"auto_map": {"AutoModelForCausalLM": "modeling.Mine"}}, "auto_map"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, r"rope_scaling\.type.*dynamic"),
        ({"rope_parameters": {"rope_type": "llama3", "factor": 2.0}}, "lacks low_freq_factor"),
        ({"rope_parameters": {"mrope_section": [1, 1, 2]}}, "mrope_section"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"final_logit_softcapping": 30.0, "norm_kind": "layer"}, "final_logit_softcapping = 30.0, norm_kind"),
        ({"use_qk_norm": True}, "use_qk_norm"),
        ({"rope_is_neox_style": False}, "rope_is_neox_style"),
        ({"layer_types": ["linear_attention"] * 3}, "layer_types"),
        ({"hidden_act": "mish"}, "hidden_act"),
        ({"hidden_size": "16"}, "hidden_size.*whole number"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"num_key_value_heads": 3}, "cannot be built"),
        ({"model_type": "gpt2", "scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ({"model_type": "qwen2", "use_sliding_window": True, "layer_types": ["full_attention"]}, "each of the 3"),
        ({"model_type": "mistral", "layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ({"model_type": "mixtral", "num_experts_per_tok": 1}, "num_experts_per_tok"),
        ({"intermediate_size": 32}, r"gate_proj\.weight of shape \[24, 16\].*\[32, 16\]"),
        ({"tie_word_embeddings": False}, r"lacks the tensor lm_head\.weight"),
        ({"num_hidden_layers": 2}, r"unknown tensor model\.layers\.2\."),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused_by_name(folder, changes, message):
    hf.edit_config(folder, **changes)
    assert_refused(folder, message)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"score.weight": torch.ones(2, 16)}, r"unknown tensor score\.weight"),
        ({"lm_head.weight": torch.ones(101, 16)}, "tie_word_embeddings.*differs"),
        ({"model.norm.weight": torch.ones(16, dtype=torch.int8)}, "not quantized"),
    ],
)
def test_a_tensor_with_no_place_is_refused(folder, extra, message):
    edit_weights(folder, lambda old: old | extra)
    assert_refused(folder, message)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("model.safetensors", lambda old: old[:-5], "truncated"),
        ("model.safetensors", lambda old: b"", "truncated"),
        ("model.safetensors", lambda old: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("config.json", lambda old: old[:40], "not usable JSON"),
        ("generation_config.json", lambda old: b"[]", "not usable JSON"),
        ("model.safetensors", None, "has no weights"),
        ("config.json", None, r"has no config\.json"),
    ],
)
def test_a_damaged_or_missing_file_is_named(folder, file, content, message):
    if content:
        (folder / file).write_bytes(content((folder / file).read_bytes()))
    else:
        (folder / file).unlink()
    assert_refused(folder, message)


@pytest.mark.parametrize(("listed", "message"), [("../a.safetensors", "outside"), ("a.safetensors", "is missing")])
def test_an_index_must_list_files_of_its_own_folder(folder, listed, message):
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"model.norm.weight": listed}}))
    assert_refused(folder, message)


def test_code_in_a_pickle_is_never_run(folder):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(folder.parent / "ran"),)

    (folder / "model.safetensors").unlink()
    torch.save({"model.norm.weight": MakesFolder()}, folder / "pytorch_model.bin")
    assert_refused(folder, "never run")


def test_a_tokenizer_that_is_broken_or_too_large_is_refused(folder):
    assert_refused(folder, "257 ids.*only 101", tokenizer="bytes")
    (folder / "tokenizer.json").write_text("{")
    assert_refused(folder, "The tokenizer of .*--tokenizer-model")


def test_a_path_that_does_not_exist_is_not_looked_for_on_the_hub(tmp_path):
    with pytest.raises(UserError, match="does not exist"):
        open_source(str(tmp_path / "absent"))


def test_harmless_keys_pass_without_a_word_and_travel_along(folder, tmp_path, recwarn):
    notes = {"unsloth_version": "2025.3", "is_llama_config": True, "n_ctx": 8, "logit_scale": 1.0, "new_cap": None}
    notes |= {"use_qk_norm": False, "qkv_bias": False}
    notes |= {"ignore_index": -100, "tokenizer_padding_side": "right", "use_liger_kernel": True}
    hf.edit_config(folder, **notes)
    exported = hf.export(import_checkpoint(folder, tmp_path / "imported"), tmp_path / "exported")
    assert json.loads((exported / "config.json").read_text()).items() >= notes.items()
    assert not recwarn


def test_what_is_left_out_of_an_import_is_named_and_does_not_reach_an_export(folder, tmp_path):
    hf.edit_config(folder, logit_scale=0.5, sliding_window=4, new_switch=False)
    edit_weights(folder, lambda old: old | {"score.weight": torch.ones(2, 16)})
    with pytest.warns(UserWarning) as notices:
        imported = import_checkpoint(folder, tmp_path / "imported", leave_out=["logit_scale", "score.*"])
    guessed, ignored, left_out = (str(notice.message) for notice in notices)
    assert "new_switch" in guessed and "sliding_window = 4" in ignored and "logit_scale, score.weight" in left_out
    exported = json.loads((hf.export(imported, tmp_path / "exported") / "config.json").read_text())
    assert not exported.keys() & {"logit_scale", "sliding_window"}


def test_an_export_drops_a_stored_key_that_another_reader_would_obey(tmp_path):
    save_model(tmp_path / "saved", origin={"huggingface": {"config": {"model_type": "llama", "logit_scale": 0.5}}})
    with pytest.warns(UserWarning, match="leaves out the imported logit_scale"):
        exported = hf.export(tmp_path / "saved", tmp_path / "exported")
    assert "logit_scale" not in json.loads((exported / "config.json").read_text())
