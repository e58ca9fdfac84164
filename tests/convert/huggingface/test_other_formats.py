"""Adapters and quantised folders name their tensors by the family's table too."""

import math

import pytest
import torch

from megatron_lite.convert import import_checkpoint
from megatron_lite.convert.compressed.reader import QuantizedModel
from megatron_lite.quantization import QuantizeOptions, quantize_checkpoint
from tests import jobs
from tests.convert.engine_models import export
from tests.convert.huggingface import hf_models as hf
from tests.convert.lora_models import DENSE, assert_loads_whole, tuned

NAMES = ["gemma2", "gemma3_text", "glm4_moe", "granite", "olmo3", "phi3", "qwen2_moe", "smollm3"]
TOKENS = jobs.batch(size=1, length=640)["tokens"][0].tolist()

pytestmark = pytest.mark.filterwarnings("error:.*(missing|unexpected)")


@pytest.fixture(autouse=True)
def no_plot(monkeypatch):
    monkeypatch.setattr("megatron_lite.quantization.report.Report.draw", lambda *_: None)


@pytest.mark.parametrize("name", NAMES)
def test_peft_gives_our_logits(name, tmp_path):
    hf.random_model(name).save_pretrained(tmp_path / "base")
    saved = tuned(tmp_path / "base", tmp_path / "tuned", f"--lora-target-modules {DENSE}")
    ours, base = hf.on_checkpoint(saved), hf.load(tmp_path / "base")
    assert (hf.their_logits(base) - ours).abs().max() > 0.01
    adapted = assert_loads_whole(base, export(saved, tmp_path / "adapter", "peft"))
    hf.assert_same_logits(hf.their_logits(adapted), ours)


def quantized(name, folder, scheme="w4a16"):
    widths = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 3}
    if name == "glm4_moe":
        widths |= {"moe_intermediate_size": 32}
    if name == "qwen2_moe":
        widths |= {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
    hf.random_model(name, **widths).save_pretrained(folder / "base")
    source = import_checkpoint(folder / "base", folder / "imported")
    options = QuantizeOptions(scheme, seq_length=32)
    return quantize_checkpoint(source, folder / "out", TOKENS, options, eval_tokens=TOKENS[:65])


@pytest.mark.parametrize("name", NAMES)
def test_a_quantised_folder_has_the_reported_perplexity_in_transformers(name, tmp_path):
    report = quantized(name, tmp_path)
    windows = torch.tensor(TOKENS[:65]).unfold(0, 33, 32)
    for folder, reported in (("base", report.perplexity_before), ("out", report.perplexity_after)):
        with torch.no_grad():
            logits = hf.load(tmp_path / folder)(windows[:, :-1]).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())
        assert math.exp(loss) == pytest.approx(reported, rel=1e-5)
    assert report.layers[0].own_error < 0.5


def test_the_parts_of_a_fused_int4_layer_are_read_back_apart(tmp_path):
    quantized("phi3", tmp_path)
    theirs = hf.load(tmp_path / "out")
    hf.their_logits(theirs)  # The first pass unpacks the weights.
    model, qkv = QuantizedModel(tmp_path / "out"), "decoder.layers.1.self_attention.linear_qkv"
    parts = [model.read(f"{qkv}.{part}.weight") for part in ("query", "key", "value")]
    assert torch.equal(torch.cat(parts), theirs.model.layers[1].self_attn.qkv_proj.weight)
