import json
import os

import peft
import pytest
import torch
from safetensors.torch import load_file

from megatron_lite.cli import main
from megatron_lite.errors import UserError
from megatron_lite.training import Engine
from tests import jobs
from tests.convert.engine_models import export
from tests.convert.huggingface import hf_models as hf
from tests.convert.lora_models import DENSE, assert_loads_whole, tuned

pytestmark = pytest.mark.filterwarnings("error:.*(missing|unexpected|ensure_weight_tying)")


def adapter_config(folder):
    return json.loads((folder / "adapter_config.json").read_text())


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        ("llama", ""),
        ("llama", "--lora-train-embeddings"),
        ("llama3", f"--lora-target-modules {DENSE} output_layer"),
        ("qwen3", "--lora-train-embeddings --lora-target-modules linear_qkv"),
        ("gpt2", "--lora-train-embeddings"),
        ("gpt2", "--lora-target-modules linear_proj"),
        ("gpt2 untied", "--lora-target-modules linear_fc2 output_layer"),
        ("mixtral", f"--lora-target-modules {DENSE} router output_layer"),
        ("mixtral", "--lora-target-modules linear_fc1"),
        ("mixtral", "--lora-target-modules router"),
        ("qwen3_moe", f"--lora-target-modules {DENSE} router --lora-train-embeddings"),
        ("gpt_oss", f"--lora-target-modules {DENSE} router"),
        ("qwen3_moe sparse", "--lora-target-modules linear_fc2"),
    ],
)
def test_the_adapter_and_the_merged_model_give_our_logits(model, flags, tmp_path):
    hf.random_model(model).save_pretrained(tmp_path / "base")
    saved = tuned(tmp_path / "base", tmp_path / "tuned", flags)
    ours, folder = hf.on_checkpoint(saved), export(saved, tmp_path / "adapter", "peft")
    base = hf.load(adapter_config(folder)["base_model_name_or_path"])
    assert (hf.their_logits(base) - ours).abs().max() > 0.01
    adapted = assert_loads_whole(base, folder)
    hf.assert_same_logits(hf.their_logits(adapted), ours)
    hf.assert_same_logits(hf.their_logits(adapted.merge_and_unload()), ours)
    hf.assert_same_logits(hf.their_logits(hf.load(hf.export(saved, tmp_path / "merged"))), ours)


@pytest.mark.parametrize(
    ("model", "flags"),
    [("llama", "--lora-train-embeddings"), ("llama3", "--lora-target-modules linear_qkv output_layer")],
)
def test_a_grown_vocabulary_travels_whole_and_the_command_says_how_to_load_it(model, flags, tmp_path, capsys):
    hf.random_model(model).save_pretrained(tmp_path / "base")
    saved = tuned(tmp_path / "base", tmp_path / "tuned", flags, vocabulary=104)
    capsys.readouterr()
    assert main(["export", str(saved), str(tmp_path / "adapter"), "--format", "peft"]) == 0
    line, other = (line for line in capsys.readouterr().err.splitlines() if line and "Exporting" not in line)
    assert line.startswith("note: The vocabulary grew from 101") and "resize_token_embeddings(104)" in line
    assert other.startswith("note: vLLM refuses")
    base = hf.load(tmp_path / "base")
    base.resize_token_embeddings(104)
    hf.assert_same_logits(hf.their_logits(assert_loads_whole(base, tmp_path / "adapter")), hf.on_checkpoint(saved))


def test_an_adapter_for_our_own_model_fits_that_models_export(tmp_path):
    flags = f"{jobs.LLAMA} --kv-channels 8 --rotary-interleaved --apply-layernorm-1p"
    saved = tuned(hf.saved_from_scratch(tmp_path / "base", flags), tmp_path / "tuned")
    with pytest.warns(UserWarning, match="names no base model"):
        folder = export(saved, tmp_path / "adapter", "peft")
    adapted = assert_loads_whole(hf.load(hf.export(tmp_path / "base", tmp_path / "exported")), folder)
    hf.assert_same_logits(hf.their_logits(adapted), hf.on_checkpoint(saved))


def test_a_base_that_was_trained_since_its_import_is_not_named(tmp_path):
    hf.random_model("llama").save_pretrained(tmp_path / "base")
    hf.on_checkpoint(tmp_path / "base", lambda engine: (engine.train_step(hf.BATCH), engine.save(tmp_path / "full")))
    with pytest.warns(UserWarning, match="names no base model"):
        folder = export(tuned(tmp_path / "full", tmp_path / "tuned"), tmp_path / "adapter", "peft")
    assert adapter_config(folder)["base_model_name_or_path"] is None


def test_a_run_in_bf16_names_its_base_from_any_directory_and_keeps_its_factors_wide(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    hf.random_model("llama").save_pretrained("base")
    Engine.from_checkpoint("base", jobs.job(hf.RUN, "--bf16 --lora-rank 2", dtype=None)).save("tuned")
    for asked, expected in ((None, torch.float32), ("bfloat16", torch.bfloat16)):
        folder = export("tuned", tmp_path / str(asked), "peft", dtype=asked)
        assert peft.PeftConfig.from_pretrained(folder).base_model_name_or_path == str(tmp_path / "base")
        assert {tensor.dtype for tensor in load_file(folder / "adapter_model.safetensors").values()} == {expected}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (jobs.LLAMA, "has no adapters.*--format hf"),
        (f"{jobs.MOE} --moe-shared-expert-intermediate-size 8 --lora-rank 2", "the lack of --moe-shared-expert-gate"),
    ],
    ids=["no adapters", "shared expert"],
)
def test_what_peft_cannot_hold_is_named_and_nothing_is_written(flags, message, tmp_path):
    with pytest.raises(UserError, match=message):
        export(hf.saved_from_scratch(tmp_path / "saved", flags), tmp_path / "adapter", "peft")
    assert os.listdir(tmp_path) == ["saved"]
