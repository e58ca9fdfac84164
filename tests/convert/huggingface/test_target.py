import json
import os

import pytest
import torch

from megatron_lite.convert.huggingface import huggingface_config
from megatron_lite.convert.importing import import_checkpoint
from megatron_lite.convert.stored_model import StoredModel
from megatron_lite.errors import UserError
from megatron_lite.training import Engine
from tests import jobs
from tests.convert.huggingface import hf_models as hf
from tests.jobs import GPT, LLAMA, MOE

BIASED = LLAMA.replace("--disable-bias-linear", "")
FOLDED = "--kv-channels 8 --rotary-interleaved --apply-layernorm-1p"


@pytest.mark.parametrize(
    ("flags", "family"),
    [
        (GPT, "gpt2"),
        (f"{GPT} --disable-bias-linear --apply-layernorm-1p --squared-relu", "gpt2"),
        (f"{LLAMA} --rope-scaling-type yarn --rope-original-max-position-embeddings 24", "llama"),
        (f"{BIASED} {FOLDED}", "llama"),
        (f"{LLAMA} --window-size 3,0", "mistral"),
        (f"{LLAMA} --hidden-size 18 --kv-channels 4", "mistral"),
        (f"{LLAMA} --add-qkv-bias", "qwen2"),
        (f"{LLAMA} --add-qkv-bias --kv-channels 8", "llama"),
        (f"{LLAMA} --qk-layernorm --add-qkv-bias {FOLDED}", "qwen3"),
        (MOE, "mixtral"),
        (f"{LLAMA} --rotary-percent 0.5 {FOLDED}", "phi3"),
        (f"{LLAMA} --logit-multiplier 0.3 --residual-multiplier 0.5", "granite"),
        (f"{LLAMA} --no-rope-freq 2 {FOLDED}", "smollm3"),
        (f"{LLAMA} --window-size 3,0 --window-attn-skip-freq 2", "qwen2"),
        (f"{LLAMA} --norm-placement post --qk-layernorm --qk-norm-across-heads {FOLDED}", "olmo3"),
        (f"{LLAMA} --norm-placement sandwich --scale-embeddings --qk-layernorm --softmax-scale 0.2", "gemma3_text"),
        (f"{MOE} --qk-layernorm --moe-layer-freq 2 --moe-router-pre-softmax --moe-router-topk 1", "qwen3_moe"),
    ],
    ids=lambda value: value.split("700")[-1].split("weights")[-1],
)
def test_a_model_trained_from_scratch_finds_a_family_with_its_logits(flags, family, tmp_path):
    saved = hf.saved_from_scratch(tmp_path / "saved", flags)
    loaded = hf.load(hf.export(saved, tmp_path / "exported"))
    assert loaded.config.model_type == family
    hf.assert_same_logits(hf.their_logits(loaded), hf.on_checkpoint(saved))
    assert json.loads((tmp_path / "exported" / "config.json").read_text()) == huggingface_config(StoredModel(saved))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"{LLAMA} --scale-embeddings", "llama, has no place for --scale-embeddings"),
        (f"{LLAMA} --normalization LayerNorm", "--normalization LayerNorm"),
        (f"{GPT} --group-query-attention --num-query-groups 2", "gpt2, has no place for --num-query-groups 2"),
        (f"{GPT} --apply-residual-connection-post-layernorm", "--apply-residual-connection-post-layernorm"),
        (f"{BIASED} --qk-layernorm", "--qk-layernorm|mlp biases"),
        (f"{MOE} --moe-router-enable-expert-bias", "mixtral, has no place for --moe-router-enable-expert-bias\\."),
        (f"{MOE} --moe-shared-expert-intermediate-size 8 --add-router-bias", "no place for --add-router-bias\\."),
    ],
    ids=lambda value: value.split("700")[-1].split("weights")[-1],
)
def test_a_setting_with_no_home_is_named_and_nothing_is_written(flags, message, tmp_path):
    saved = hf.saved_from_scratch(tmp_path / "saved", flags)
    with pytest.raises(UserError, match=message):
        hf.export(saved, tmp_path / "exported")
    assert os.listdir(tmp_path) == ["saved"]


@pytest.mark.parametrize("tp", [1, 2, 4])
def test_vocabulary_padding_stays_out_of_an_export(tp, tmp_path):
    jobs.on_engines(
        jobs.job(LLAMA, jobs.layout(tp=tp), dtype="float32"), lambda engine: engine.save(tmp_path / "saved")
    )
    tensors = hf.tensors_in(hf.export(tmp_path / "saved", tmp_path / "exported"))
    assert len(tensors["lm_head.weight"]) == len(tensors["model.embed_tokens.weight"]) == 101


def test_the_dtype_is_the_runs_unless_another_is_asked_for(tmp_path):
    Engine(jobs.job(LLAMA, "--bf16", dtype=None)).save(tmp_path / "saved")
    for asked, expected in ((None, torch.bfloat16), ("float16", torch.float16)):
        exported = hf.export(tmp_path / "saved", tmp_path / str(asked), dtype=asked)
        assert {tensor.dtype for tensor in hf.tensors_in(exported).values()} == {expected} == {hf.load(exported).dtype}


def test_a_weight_that_overflows_float16_stops_the_export(tmp_path):
    model = hf.random_model("llama")
    model.model.norm.weight.data[3] = -1e5
    model.save_pretrained(tmp_path / "source")
    imported = import_checkpoint(tmp_path / "source", tmp_path / "imported")
    with pytest.raises(UserError, match=r"final_layernorm.*bfloat16"):
        hf.export(imported, tmp_path / "exported", dtype="float16")
    assert sorted(os.listdir(tmp_path)) == ["imported", "source"]


def test_an_altered_checkpoint_leaves_no_export(tmp_path):
    (path,) = hf.saved_from_scratch(tmp_path / "saved", LLAMA).glob("*/*.safetensors")
    path.write_bytes(path.read_bytes()[:-4] + b"flip")
    with pytest.raises(UserError, match="checksum"):
        hf.export(tmp_path / "saved", tmp_path / "exported")
    assert os.listdir(tmp_path) == ["saved"]
