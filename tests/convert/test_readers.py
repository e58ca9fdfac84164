from dataclasses import replace
from pathlib import Path

import gguf
import pytest

from megatron_lite.config import TransformerConfig
from megatron_lite.convert.readers import LIMITS, Exported, reader_notices
from megatron_lite.data import ByteTokenizer
from tests.convert import engine_tokenizers
from tests.convert.engine_models import GPT2, LLAMA, export, save_model

EXPERTS = {"num_moe_experts": 4}
QWEN3_MOE = EXPERTS | {"qk_layernorm": True}
YARN = {"rope_scaling_type": "yarn", "rope_original_max_position_embeddings": 64, "rope_scaling_factor": 4.0}
LINEAR = {"rope_scaling_type": "linear", "rope_scaling_factor": 2.0}
WIDE = {"hidden_size": 128, "num_attention_heads": 1, "num_query_groups": 1}
LORA = {"lora_rank": 2}


def notices_of(folder, recwarn, format, settings, tokenizer=None, **options):
    save_model(folder / "saved", tokenizer, **{"num_layers": 1, "vocab_size": 384} | settings)
    export(folder / "saved", folder / "out", format, **options)
    return [str(notice.message) for notice in recwarn if "names no base" not in str(notice.message)]


def test_the_docs_have_the_current_table():
    page = Path(__file__).parents[2] / "docs" / "inference-engines.md"
    lines = ["| Export | Limit | Way out |", "|---|---|---|"]
    for limit in LIMITS:
        formats = ", ".join(f"`{name}`" for name in limit.formats)
        lines.append(f"| {formats} | {limit.reader} {limit.effect} **{limit.model}** | {limit.way_out} |")
    table = "\n".join(lines)
    assert f"\n\n{table}\n\n" in page.read_text(), f"paste this there:\n{table}"


@pytest.mark.parametrize(
    ("format", "settings"),
    [
        *((format, WIDE | LORA) for format in ("hf", "peft", "gguf", "turbomind", "megatron")),
        ("hf", GPT2),
        ("hf", EXPERTS),
        ("hf", YARN),
        ("hf", {"window_size": (255, 0)}),
        ("hf", {"add_qkv_bias": True, "kv_channels": 32}),
        ("hf", {"add_qkv_bias": True, "qk_layernorm": True}),
    ],
)
def test_a_model_that_every_reader_runs_gets_no_notice(tmp_path, recwarn, format, settings):
    assert notices_of(tmp_path, recwarn, format, settings) == []


@pytest.mark.parametrize(
    ("format", "settings", "words"),
    [
        ("hf", EXPERTS | {"activation_func": "gelu"}, "vLLM and SGLang use SiLU"),
        ("hf", {"activation_func": "relu"}, "vLLM and SGLang refuse a dense"),
        ("hf", {"add_qkv_bias": True, "hidden_size": 66, "kv_channels": 16}, "vLLM 0.32 gives wrong logits"),
        ("hf", YARN | {"max_position_embeddings": 300}, "--max-model-len: 256"),
        ("hf", {"window_size": (7, 0)}, "SGLang ignores a sliding window"),
        ("hf", {"add_bias_linear": True}, "SGLang ignores a llama model's MLP biases"),
        ("hf", YARN | {"yarn_attention_factor": 1.5}, "SGLang ignores --yarn-attention-factor"),
        ("hf", EXPERTS | LINEAR, "SGLang ignores a mixtral model's RoPE scaling"),
        ("hf", EXPERTS | {"kv_channels": 32}, "SGLang cannot load a mixtral"),
        ("hf", QWEN3_MOE | {"share_embeddings_and_output_weights": True}, "SGLang leaves the head unloaded"),
        ("hf", QWEN3_MOE | {"num_layers": 2, "moe_layer_freq": 2}, "SGLang ignores a qwen3_moe model's dense"),
        ("hf", GPT2 | {"activation_func": "relu"}, "SGLang uses the tanh GELU"),
        ("hf", GPT2 | {"share_embeddings_and_output_weights": False}, "SGLang uses the embedding"),
        ("peft", LORA | EXPERTS, "refuse an adapter of experts"),
        ("peft", LORA | GPT2, "vLLM refuses an adapter of a gpt2"),
        ("peft", LORA | {"lora_train_embeddings": True}, "vLLM refuses an adapter with trained embeddings"),
        ("turbomind", WIDE | LINEAR, "rope_scaling_factor=2.0"),
        ("megatron", {"layernorm_epsilon": 1e-6, "qk_layernorm": True}, ": --norm-epsilon 1e-06 --qk-layernorm"),
        ("megatron", {"rope_scaling_type": "llama3"}, ": --use-rope-scaling --rope-scaling-factor 8.0"),
        ("megatron", LINEAR | {"window_size": (7, 0)}, ": --window-size 7,0 --rotary-seq-len-interpolation-factor 2"),
        ("megatron", GPT2 | {"activation_func": "gelu"}, ": --no-bias-gelu-fusion"),
        ("megatron", LINEAR | {"rope_scaling_factor": 2.5}, "seq_len_interpolation_factor: 2.5"),
        ("megatron", {"vocab_size": 257}, "logits of zero"),
    ],
)
def test_an_export_names_the_reader_that_will_differ(tmp_path, recwarn, format, settings, words):
    (notice,) = notices_of(tmp_path, recwarn, format, settings)
    assert words in notice


def test_layout_b_names_the_releases_that_refuse_it(tmp_path, recwarn):
    (notice,) = notices_of(tmp_path, recwarn, "turbomind", WIDE, turbomind_layout="B")
    assert "0.6.0 to 0.6.3 refuse" in notice


def test_gguf_names_the_step_of_a_tokenizer_that_llama_cpp_takes_otherwise(tmp_path, recwarn):
    tokenizer = engine_tokenizers.llama2_pipeline(legacy=False)
    (notice,) = notices_of(tmp_path, recwarn, "gguf", {"vocab_size": tokenizer.vocab_size}, tokenizer)
    assert "Metaspace" in notice


def test_only_a_projection_bias_that_the_model_has_counts_against_vllm():
    exported = Exported(TransformerConfig(**LLAMA), family="qwen3", biases=frozenset({"qkv"}))
    assert reader_notices("hf", exported) == []
    (notice,) = reader_notices("hf", replace(exported, biases=frozenset({"qkv", "projection"})))
    assert notice.startswith("vLLM ignores the output projection's bias")


@pytest.mark.parametrize(("head", "architecture"), [(16, "qwen2"), (32, "llama")])
def test_a_gguf_is_a_qwen2_only_if_its_heads_make_up_the_hidden_size(tmp_path, head, architecture):
    save_model(tmp_path / "saved", ByteTokenizer(), add_qkv_bias=True, kv_channels=head)
    file = gguf.GGUFReader(export(tmp_path / "saved", tmp_path / "out", "gguf"))
    assert file.fields["general.architecture"].contents() == architecture
