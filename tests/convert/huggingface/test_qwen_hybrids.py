"""What the tests of every family leave open for Qwen3-Next and Qwen3.5."""

import json
from itertools import pairwise

import numpy as np
import pytest
import torch

from megatron_lite.convert import import_checkpoint
from megatron_lite.convert.huggingface import open_source
from megatron_lite.errors import ConfigError
from megatron_lite.inference import generate
from megatron_lite.quantization import QuantizeOptions, quantize_checkpoint
from megatron_lite.training import Engine
from tests import jobs
from tests.checkpoints import on_models
from tests.convert.engine_models import export
from tests.convert.huggingface import hf_models as hf
from tests.convert.lora_models import assert_loads_whole, tuned

HYBRID = f"{jobs.LLAMA} {jobs.DELTA_NET} --attention-output-gate --qk-layernorm"


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("qwen"), hf.random_model("qwen3_next")
    model.save_pretrained(folder / "source")
    return model, import_checkpoint(folder / "source", folder / "imported")


def test_packed_documents_equal_the_same_documents_run_alone_in_transformers(qwen):
    model, checkpoint = qwen
    boundaries, seen = [(0, 1, 3, 32, 71, hf.LENGTH), (0, hf.LENGTH)], []
    samples = [
        {"tokens": tokens, "labels": labels, "document_ids": np.repeat(edges[:-1], np.diff(edges))}
        | {"position_ids": np.concatenate([np.arange(stop - start) for start, stop in pairwise(edges)])}
        for tokens, labels, edges in zip(hf.BATCH["tokens"], hf.BATCH["labels"], boundaries, strict=True)
    ]

    def loss(logits, _):
        seen.append(logits)
        return logits.sum(-1)

    Engine.from_checkpoint(checkpoint, jobs.job(hf.RUN, dtype="float32"), loss=loss).eval_step(samples)
    for ours, tokens, edges in zip(seen[-1], torch.as_tensor(hf.BATCH["tokens"]), boundaries, strict=True):
        with torch.no_grad():
            alone = [model(tokens[None, start:stop], use_cache=False).logits[0] for start, stop in pairwise(edges)]
        hf.assert_same_logits(ours, torch.cat(alone))


@pytest.mark.parametrize("length", [1, 7])
def test_the_recurrent_cache_gives_the_greedy_text_under_tp_and_pp(qwen, length):
    model, checkpoint = qwen
    prompt = hf.BATCH["tokens"][0, :length].tolist()
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=6, do_sample=False)[0, length:].tolist()
    assert on_models(checkpoint, lambda ours: list(generate(ours, prompt, 6)), tp=2, pp=2) == [expected] * 4


@pytest.mark.parametrize("name", ["qwen3_next", "qwen3_5_text"])
def test_peft_gives_our_logits(name, tmp_path):
    hf.random_model(name).save_pretrained(tmp_path / "base")
    saved = tuned(tmp_path / "base", tmp_path / "tuned", "--lora-target-modules linear_qkv linear_proj")
    ours, base = hf.on_checkpoint(saved), hf.load(tmp_path / "base")
    assert (hf.their_logits(base) - ours).abs().max() > 0.01
    adapted = assert_loads_whole(base, export(saved, tmp_path / "adapter", "peft"))
    hf.assert_same_logits(hf.their_logits(adapted), ours)


def test_a_model_trained_here_is_exported_in_their_conventions(tmp_path):
    """Its norms scale by plain w, and its RoPE pairs neighbours. Neither may touch the delta net's tensors."""
    layers = "--mixer gated_delta_net attention gated_delta_net --rotary-interleaved"
    saved = hf.saved_from_scratch(tmp_path / "saved", HYBRID, layers)
    loaded = hf.load(hf.export(saved, tmp_path / "exported"))
    assert loaded.config.model_type == "qwen3_5_text"
    hf.assert_same_logits(hf.their_logits(loaded), hf.on_checkpoint(saved))


def test_a_published_files_further_keys_are_known(tmp_path):
    source = tmp_path / "source"
    hf.random_model("qwen3_5_text").save_pretrained(source)
    keys = {"attn_output_gate": True, "mamba_ssm_dtype": "float32", "mlp_only_layers": [], "full_attention_interval": 4}
    hf.edit_config(source, mtp_num_hidden_layers=1, mtp_use_dedicated_embeddings=False, **keys)
    with pytest.warns(UserWarning, match="mtp_num_hidden_layers = 1, but the files hold 0"):
        imported = import_checkpoint(source, tmp_path / "imported")
    exported = hf.export(imported, tmp_path / "exported")
    assert json.loads((exported / "config.json").read_text())["mtp_num_hidden_layers"] == 0


@pytest.mark.parametrize(
    ("key", "value"),
    [("hidden_act", "gelu"), ("attn_output_gate", False), ("layer_types", ["linear_attention", "sliding_attention"])],
)
def test_what_we_do_not_compute_is_refused_by_its_key(key, value, tmp_path):
    hf.config_of("qwen3_next").save_pretrained(tmp_path)
    hf.edit_config(tmp_path, **{key: value})
    with pytest.raises(ConfigError, match=key):
        open_source(tmp_path)


@pytest.mark.parametrize("name", ["gguf", "turbomind", "megatron"])
@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (f"{jobs.DELTA_NET} --mixer gated_delta_net", "gated_delta_net"),
        ("--attention-output-gate", "attention.output.gate"),
    ],
)
def test_other_formats_refuse_it_by_name(name, flags, named, tmp_path):
    saved = hf.saved_from_scratch(tmp_path / "saved", jobs.LLAMA, "--num-layers 1", flags)
    with pytest.raises(ConfigError, match=named):
        export(saved, tmp_path / "out", name)


def test_quantize_refuses_it_by_name(qwen, tmp_path):
    with pytest.raises(ConfigError, match="gated_delta_net"):
        quantize_checkpoint(qwen[1], tmp_path / "out", list(range(100)), QuantizeOptions("w4a16", seq_length=32))
