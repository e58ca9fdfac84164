"""Real llama.cpp runs our files. Its programs are looked for in LLAMA_CPP_BIN, then on PATH."""

import json
import os
import shutil
import subprocess

import numpy as np
import pytest
import torch

from megatron_lite.convert.importing import import_checkpoint
from megatron_lite.data.tokenizer import ByteTokenizer
from megatron_lite.training import Engine
from tests.convert import engine_tokenizers as tokenizers
from tests.convert.engine_models import GPT2, export, save_model

pytestmark = pytest.mark.download

PROMPT = "Every layout gives the same run, and every engine should give the same logits for it: far along, too."
# No step rounds to fp16: neither the cache nor flash attention.
EXACT = ("-t", "1", "-fa", "off", "-ctk", "f32", "-ctv", "f32", "-c", "256", "--no-escape")
SCALED = {"rope_scaling_factor": 4.0, "rope_original_max_position_embeddings": 64, "rotary_base": 500.0}
EXPERTS = {"num_moe_experts": 12, "moe_router_topk": 3, "moe_ffn_hidden_size": 32}
OURS = {"rotary_interleaved": True, "layernorm_zero_centered_gamma": True, "share_embeddings_and_output_weights": True}
MODELS = {
    "llama": {"layernorm_epsilon": 1e-2, "rotary_base": 500.0},
    "llama with biases": {"add_bias_linear": True},
    "llama with wide heads and spare rows": {"kv_channels": 32, "vocab_size": 260},
    "llama with our settings": OURS,
    "linear scaling": {"rope_scaling_type": "linear", **SCALED},
    "llama3 scaling": {"rope_scaling_type": "llama3", "add_qkv_bias": True, **SCALED},
    "yarn": {"rope_scaling_type": "yarn", **SCALED},
    "yarn with its own gain": {"rope_scaling_type": "yarn", "yarn_attention_factor": 1.4, **SCALED},
    "mixtral": EXPERTS,
    "mixtral with attention biases": {"add_qkv_bias": True, **EXPERTS},
    "qwen2": {"add_qkv_bias": True, "rope_scaling_type": "yarn", **SCALED},
    "qkv biases and wide heads": {"add_qkv_bias": True, "kv_channels": 32},
    "every bias and narrow heads": {"add_bias_linear": True, "kv_channels": 8},
    "mixtral with qkv biases and wide heads": {"add_qkv_bias": True, "kv_channels": 32, **EXPERTS},
    "qwen3moe with wide heads": {"qk_layernorm": True, "kv_channels": 32, **EXPERTS},
    "qwen3": {"qk_layernorm": True, "kv_channels": 32},
    "qwen3 with our settings": {"qk_layernorm": True, **OURS},
    "qwen3moe": {"qk_layernorm": True, **EXPERTS},
    "granite": {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "logit_multiplier": 0.3, "softmax_scale": 0.1},
    "granite with yarn": {"logit_multiplier": 2.0, "kv_channels": 32, "rope_scaling_type": "yarn", **SCALED, **OURS},
    "smollm3": {"no_rope_freq": 4, "num_layers": 5},
    "smollm3 with yarn": {"no_rope_freq": 4, "num_layers": 4, "kv_channels": 32, "rope_scaling_type": "yarn", **SCALED},
}


@pytest.fixture(scope="module")
def llama_cpp():
    folder = os.environ.get("LLAMA_CPP_BIN")
    programs = {name: shutil.which(f"llama-{name}", path=folder) for name in ("debug", "tokenize", "completion")}
    if not all(programs.values()):
        pytest.skip("needs llama.cpp (conda-forge has it): put its programs on PATH, or their folder in LLAMA_CPP_BIN")

    def run(name, file, *arguments):
        done = subprocess.run([programs[name], "-m", file, *arguments], input=b"", capture_output=True, timeout=300)
        assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
        return done.stdout.decode(errors="replace")

    return run


def their_logits(llama_cpp, file, prompt=PROMPT):
    """After the prompt's last token."""
    llama_cpp("debug", file, "-p", prompt, "--save-logits", "--logits-output-dir", file.parent, *EXACT)
    return torch.from_numpy(np.fromfile(file.parent / f"llamacpp-{file.stem}.bin", np.float32))


def their_tokens(llama_cpp, file, text):
    return json.loads(llama_cpp("tokenize", file, "-p", text, "--ids", "--no-escape", "--log-disable"))


def logit_error(llama_cpp, folder, dtype, settings):
    """The largest difference from our own model, as a share of the logits' spread."""
    save_model(folder / "checkpoint", ByteTokenizer(), **settings)
    with torch.no_grad():
        ours = Engine.from_checkpoint(folder / "checkpoint").model[0].eval()(torch.tensor([list(PROMPT.encode())]))
    ours = ours[0, -1, : settings.get("vocab_size", 257)]
    theirs = their_logits(llama_cpp, export(folder / "checkpoint", folder / "model.gguf", "gguf", dtype=dtype))
    return float((theirs - ours).abs().max() / ours.std())


@pytest.mark.parametrize("name", MODELS)
def test_logits_equal_ours(llama_cpp, tmp_path, name):
    assert logit_error(llama_cpp, tmp_path, "float32", MODELS[name]) < 1e-4


def test_gpt2_logits_equal_ours_as_far_as_its_fp16_table_of_gelu_allows(llama_cpp, tmp_path):
    assert logit_error(llama_cpp, tmp_path, "float32", GPT2) < 5e-3


@pytest.mark.parametrize(("dtype", "limit"), [("float16", 0.01), ("bfloat16", 0.1), ("q8_0", 0.2)])
@pytest.mark.parametrize("settings", [{"ffn_hidden_size": 80}, EXPERTS | {"moe_router_topk": 12}, GPT2])
def test_narrow_types_stay_close(llama_cpp, tmp_path, settings, dtype, limit):
    assert logit_error(llama_cpp, tmp_path, dtype, settings) < limit


@pytest.mark.parametrize(
    ("make", "start"),
    [
        pytest.param(ByteTokenizer, [], id="bytes"),
        pytest.param(tokenizers.gpt2_files, [], id="vocab and merges"),
        pytest.param(lambda: tokenizers.byte_level("gpt-2"), [], id="gpt-2"),
        pytest.param(lambda: tokenizers.byte_level("smollm"), [], id="smollm"),
        pytest.param(lambda: tokenizers.byte_level("qwen2"), [], id="qwen2"),
        pytest.param(lambda: tokenizers.byte_level("llama-bpe"), [0], id="llama 3"),
        pytest.param(tokenizers.llama2_pieces, [], id="sentencepiece bpe"),
        pytest.param(lambda: tokenizers.pieces(vocab_size=60), [], id="sentencepiece unigram"),
        pytest.param(lambda: tokenizers.llama2_pipeline(legacy=True), [], id="llama 2, older form"),
        pytest.param(lambda: tokenizers.llama2_pipeline(legacy=False), [], id="llama 2"),
    ],
)
def test_tokens_equal_ours(llama_cpp, tmp_path, make, start):
    tokenizer, text = make(), tokenizers.TEXT + "Unseen: ñ 🙂 the ranks agree"
    save_model(tmp_path / "checkpoint", tokenizer, vocab_size=tokenizer.vocab_size + 3)
    file = export(tmp_path / "checkpoint", tmp_path / "model.gguf", "gguf")
    assert their_tokens(llama_cpp, file, text) == start + tokenizer.encode(text)


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"])
def test_a_published_model_gives_the_tokens_and_greedy_text_of_transformers(llama_cpp, tmp_path, name):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(name)
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError:
        pytest.skip(f"needs {name} from the Hugging Face hub")
    prompt = "The history of the printing press begins"
    ids = tokenizer(prompt, return_tensors="pt")
    greedy = model.generate(**ids, max_new_tokens=32, do_sample=False)[0, ids.input_ids.shape[1] :]
    with torch.no_grad():
        logits = model(**ids).logits[0, -1]

    import_checkpoint(name, tmp_path / "checkpoint")
    file = export(tmp_path / "checkpoint", tmp_path / "model.gguf", "gguf", dtype="float32")
    assert their_tokens(llama_cpp, file, tokenizers.TEXT) == tokenizer(tokenizers.TEXT).input_ids
    assert (their_logits(llama_cpp, file, prompt) - logits).abs().max() < 0.01 * logits.std()
    flags = ("-n", "32", "--temp", "0", "-no-cnv", "--no-display-prompt", *EXACT)
    assert llama_cpp("completion", file, "-p", prompt, *flags).strip() == tokenizer.decode(greedy).strip()
