import re
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tokenizers import Tokenizer, models

from megatron_lite.convert.huggingface.importer import ORIGIN_KEY
from megatron_lite.data.chat import with_chat_template
from megatron_lite.data.tokenizer import ByteTokenizer, NullTokenizer
from megatron_lite.errors import UserError
from tests.convert import engine_tokenizers as tokenizers
from tests.convert.engine_models import GPT2, export, peak_bytes, save_model

gguf = pytest.importorskip("gguf")

ATTENTION = "decoder.layers.1.self_attention"


class Exported:
    """A random model's GGUF, as the gguf package reads it."""

    def __init__(self, folder, tokenizer=None, dtype="float32", **settings):
        self.weights = save_model(folder / "checkpoint", tokenizer, **settings)
        self.reader = gguf.GGUFReader(export(folder / "checkpoint", folder / "model.gguf", "gguf", dtype=dtype))
        self.types = {tensor.name: tensor.tensor_type.name for tensor in self.reader.tensors}

    def __getitem__(self, key):
        return self.reader.fields[key].contents()

    def tensor(self, name):
        (stored,) = (tensor for tensor in self.reader.tensors if tensor.name == name)
        return torch.from_numpy(np.array(gguf.dequantize(stored.data, stored.tensor_type)))


def refusal(folder, tokenizer=None, dtype=None, **settings):
    save_model(folder / "checkpoint", tokenizer, **settings)
    with pytest.raises(UserError) as caught:
        export(folder / "checkpoint", folder / "model.gguf", "gguf", dtype=dtype)
    assert [path.name for path in folder.iterdir()] == ["checkpoint"]
    return str(caught.value)


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("llama", {"add_bias_linear": True}),
        ("llama", {"num_moe_experts": 3, "rope_scaling_type": "llama3"}),
        ("qwen2", {"add_qkv_bias": True}),
        ("qwen3", {"qk_layernorm": True}),
        ("qwen3moe", {"qk_layernorm": True, "num_moe_experts": 3}),
        ("gpt2", GPT2),
    ],
)
def test_every_weight_is_written_under_a_name_that_its_architecture_has(tmp_path, architecture, settings):
    file = Exported(tmp_path, **settings)
    assert file["general.architecture"] == architecture
    (known,) = (gguf.MODEL_TENSORS[key] for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    stems = {re.sub(r"\d+", "{bid}", name).rsplit(".", 1)[0] for name in file.types}
    assert stems <= {gguf.TENSOR_NAMES[tensor] for tensor in known}
    written = torch.cat([file.tensor(name).flatten() for name in file.types if name != "rope_freqs.weight"])
    assert written.sort().values.equal(torch.cat([w.flatten() for w in file.weights.values()]).sort().values)


def test_the_exact_gelu_is_exported_as_the_tanh_form_with_a_notice(tmp_path):
    with pytest.warns(UserWarning, match="tanh form.* 0.0005"):
        file = Exported(tmp_path, **GPT2 | {"activation_func": "gelu"})
    assert file["general.architecture"] == "gpt2"
    x = torch.linspace(-10, 10, 10001)
    assert (F.gelu(x) - F.gelu(x, approximate="tanh")).abs().max() < 0.0005


NEIGHBOURS = [channel for pair in range(8) for channel in (pair, pair + 8)]
HALVES = [*range(0, 16, 2), *range(1, 16, 2)]


@pytest.mark.parametrize(
    ("settings", "order"),
    [
        ({}, NEIGHBOURS),
        ({"rotary_interleaved": True}, range(16)),
        ({"qk_layernorm": True}, range(16)),
        ({"qk_layernorm": True, "rotary_interleaved": True}, HALVES),
    ],
)
def test_keys_take_the_order_in_which_the_architecture_rotates_them(tmp_path, settings, order):
    file = Exported(tmp_path, **settings)
    rows = [16 * head + channel for head in range(2) for channel in order]
    assert file.tensor("blk.1.attn_k.weight").equal(file.weights[f"{ATTENTION}.linear_qkv.key.weight"][rows])
    assert file.tensor("blk.1.attn_v.weight").equal(file.weights[f"{ATTENTION}.linear_qkv.value.weight"])


def test_experts_are_stacked_by_number(tmp_path):
    file = Exported(tmp_path, num_moe_experts=11, moe_ffn_hidden_size=3)
    experts = [file.weights[f"decoder.layers.0.mlp.experts.{e}.linear_fc1.up.weight"] for e in range(11)]
    assert file.tensor("blk.0.ffn_up_exps.weight").equal(torch.stack(experts))


@pytest.mark.parametrize(
    ("dtype", "kind", "error"), [("float16", "F16", 2**-11), ("bfloat16", "BF16", 2**-8), ("q8_0", "Q8_0", 1 / 220)]
)
def test_narrow_types_round_matrices_but_not_norms_or_routers(tmp_path, dtype, kind, error):
    file = Exported(tmp_path, dtype=dtype, num_moe_experts=3, moe_ffn_hidden_size=40)
    assert file.types["output.weight"] == file.types["blk.0.ffn_up_exps.weight"] == kind
    assert file.types["output_norm.weight"] == file.types["blk.0.ffn_gate_inp.weight"] == "F32"
    assert file.types["blk.0.ffn_down_exps.weight"] == ("F16" if kind == "Q8_0" else kind)  # Rows of 40.
    head = file.weights["output_layer.weight"]
    assert (file.tensor("output.weight") - head).abs().max() <= error * head.abs().max()


@pytest.mark.parametrize("dtype", ["float16", "q8_0"])
def test_a_value_too_large_for_the_type_is_refused(tmp_path, dtype):
    message = refusal(tmp_path, dtype=dtype, edit=lambda weights: weights["output_layer.weight"][3, 5].fill_(1e7))
    assert "output" in message and "--dtype bfloat16" in message


def test_the_chat_template_and_every_stop_token_travel_along(tmp_path):
    templates = {"chat_template.jinja": "{{ messages }}", "additional_chat_templates/tools.jinja": "{{ tools }}"}
    tokenizer = tokenizers.byte_level("llama-bpe", templates)
    origin = {ORIGIN_KEY: {"generation_config": {"eos_token_id": [2, 1]}}}
    file = Exported(tmp_path, tokenizer, origin=origin, vocab_size=tokenizer.vocab_size + 2)
    assert (file["tokenizer.chat_template"], file["tokenizer.chat_template.tools"]) == tuple(templates.values())
    assert [file[f"tokenizer.ggml.{role}_token_id"] for role in ("bos", "eos", "eot")] == [0, 1, 2]
    assert file["tokenizer.ggml.add_bos_token"] and not file["tokenizer.ggml.add_eos_token"]
    types = file["tokenizer.ggml.token_type"]
    assert types == [3] * 3 + [1] * (tokenizer.vocab_size - 3) + [5] * 2


def test_a_new_templates_terminator_displaces_the_last_imported_stop_token(tmp_path):
    tokenizer, _ = with_chat_template(ByteTokenizer(), "chatml")
    origin = {ORIGIN_KEY: {"generation_config": {"eos_token_id": [256, 1, 2]}}}
    file = Exported(tmp_path, tokenizer, origin=origin, vocab_size=tokenizer.vocab_size)
    assert [file[f"tokenizer.ggml.{role}_token_id"] for role in ("eos", "eot", "eom")] == [258, 256, 1]


@pytest.mark.parametrize("name", ["gpt-2", "smollm", "llama-bpe", "qwen2"])
def test_byte_level_tokenizers_name_their_way_of_splitting_words(tmp_path, name):
    file = Exported(tmp_path, tokenizers.byte_level(name), vocab_size=340)
    assert (file["tokenizer.ggml.model"], file["tokenizer.ggml.pre"]) == ("gpt2", name)


@pytest.mark.parametrize("make", [tokenizers.llama2_pieces, lambda: tokenizers.llama2_pipeline(legacy=False)])
def test_sentencepiece_keeps_its_byte_tokens_and_the_order_of_its_merges(tmp_path, make):
    file = Exported(tmp_path, make(), vocab_size=340)
    assert file["tokenizer.ggml.model"] == "llama" and file["tokenizer.ggml.add_space_prefix"]
    assert file["tokenizer.ggml.token_type"][:260] == [2, 3, 3] + [6] * 256 + [1]
    scores = file["tokenizer.ggml.scores"][259:279]
    assert scores == sorted(set(scores), reverse=True)


def test_the_byte_tokenizer_becomes_a_byte_level_vocabulary_in_byte_order(tmp_path):
    tokens = Exported(tmp_path, ByteTokenizer())["tokenizer.ggml.tokens"]
    ((spelt, _),) = tokenizers.splitter("gpt-2").pre_tokenize_str(" 東京é")
    assert [tokens.index(letter) for letter in spelt] == list(" 東京é".encode())
    assert set(tokens[:256]) == set(tokenizers.splitter("gpt-2").alphabet())


@pytest.mark.parametrize("tokenizer", [None, NullTokenizer(256)])
def test_a_model_that_knows_only_ids_says_so(tmp_path, tokenizer):
    file = Exported(tmp_path, tokenizer)
    assert (file["tokenizer.ggml.model"], file["llama.vocab_size"]) == ("none", 257)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: tokenizers.byte_level("prefixed"), "pre_tokenizer"),
        (lambda: tokenizers.pieces(model_type="bpe", vocab_size=60), "byte_fallback"),
        (lambda: tokenizers.as_huggingface(Tokenizer(models.WordLevel({"</s>": 0}, "</s>"))), "WordLevel"),
        (lambda: tokenizers.byte_level("gpt-2", {"tokenizer_config.json": '{"eos_token": null}'}), "eos_token"),
    ],
)
def test_a_tokenizer_that_llama_cpp_would_change_is_refused(tmp_path, make, cause):
    assert cause in refusal(tmp_path, make(), vocab_size=340)


@pytest.mark.parametrize(
    "settings",
    [
        {"window_size": (7, 0)},
        {"rotary_percent": 0.5},
        {"normalization": "LayerNorm"},
        {"activation_func": "gelu"},
        {"position_embedding_type": "none"},
        {"apply_residual_connection_post_layernorm": True},
        {"yarn_beta_fast": 16.0, "rope_scaling_type": "yarn"},
        {"rope_scaling_type": "llama3", "qk_layernorm": True},
        {"add_qkv_bias": True, "qk_layernorm": True},
        {"add_bias_linear": True, "num_moe_experts": 2},
        {"moe_layer_freq": 2, "num_moe_experts": 2},
        {"moe_router_pre_softmax": True, "num_moe_experts": 2},
        {"moe_router_score_function": "sigmoid", "num_moe_experts": 2},
        {"moe_shared_expert_intermediate_size": 8, "num_moe_experts": 2},
        {"num_query_groups": 2} | {key: value for key, value in GPT2.items() if key != "num_query_groups"},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_a_setting_that_llama_cpp_would_ignore_is_refused_by_name(tmp_path, settings):
    message = refusal(tmp_path, **settings)
    assert next(iter(settings)) in message and "--format hf" in message


def test_a_window_as_long_as_the_context_is_no_obstacle(tmp_path):
    assert Exported(tmp_path, window_size=(255, 0))["llama.context_length"] == 256


def test_without_the_package_the_error_says_how_to_install_it(tmp_path):
    save_model(tmp_path / "checkpoint")
    (tmp_path / "gguf.py").write_text("raise ImportError('not installed')")
    command = [sys.executable, "-m", "megatron_lite", "export", "checkpoint", "model", "--format", "gguf"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2 and 'pip install "megatron-lite[gguf]"' in done.stderr


@pytest.mark.parametrize("dtype", ["float32", "q8_0"])
def test_memory_follows_the_largest_weight_not_the_layers_or_experts(tmp_path, dtype):
    sizes = {"hidden_size": 1024, "num_query_groups": 4, "num_moe_experts": 8, "moe_ffn_hidden_size": 512}
    save_model(tmp_path / "checkpoint", **sizes, num_layers=1)
    peak = peak_bytes(lambda: export(tmp_path / "checkpoint", tmp_path / "model.gguf", "gguf", dtype=dtype))
    assert peak < 3 * 4 * 1024**2
