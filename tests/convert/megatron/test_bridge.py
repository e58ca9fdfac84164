import pytest
import yaml

from megatron_lite.convert.megatron import open_source
from megatron_lite.errors import CheckpointError
from tests.convert.megatron.megatron_files import write_dist
from tests.convert.megatron.megatron_models import ARGS, VOCABULARY, assert_same_weights, config_of, random_weights


def function(path):
    return {"_target_": path, "_call_": False}


GPT = {
    "_target_": "megatron.bridge.models.gpt_provider.GPTModelProvider",
    "activation_func": function("torch._C._nn.gelu"),
    "bias_activation_fusion": True,
    "transformer_layer_spec": function("megatron.bridge.models.gpt_provider.default_layer_spec"),
    "params_dtype": function("torch.bfloat16"),
    "num_layers": 4,
    "hidden_size": 16,
    "num_attention_heads": 4,
    "ffn_hidden_size": 24,
    "layernorm_epsilon": 1e-3,
    "seq_length": 12,
    "vocab_size": VOCABULARY,
    "hf_model_id": "someone/model",
    "mamba_state_dim": 128,
    "softmax_type": "vanilla",
    "attn_logit_softcapping": None,
}
LLAMA = GPT | {
    "activation_func": function("torch.nn.functional.silu"),
    "gated_linear_unit": True,
    "kv_channels": 8,
    "num_query_groups": 2,
    "normalization": "RMSNorm",
    "position_embedding_type": "rope",
    "add_bias_linear": False,
    "add_qkv_bias": True,
    "share_embeddings_and_output_weights": False,
    "rotary_base": 500000,
}
SCALED = LLAMA | {"rope_scaling": True, "rope_scaling_factor": 4.0}
OLDER = LLAMA | {"_target_": "megatron.bridge.models.llama.llama_provider.Llama32ModelProvider1B", "scale_factor": 4.0}
OLDER |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "old_context_len": 8192}
_OUTER = ("seq_length", "vocab_size", "rotary_base", "rope_scaling", "rope_scaling_factor", "position_embedding_type")
NESTED = {name: SCALED[name] for name in _OUTER} | {
    "_target_": "megatron.bridge.models.gpt.model_config.BridgeGPTModelConfig",
    "_builder_": "megatron.training.models.gpt.GPTModelBuilder",
    "transformer": {name: value for name, value in SCALED.items() if name not in _OUTER}
    | {"_target_": "megatron.bridge.models.transformer_config.TransformerConfig", "activation_func": "silu"},
}
MOE = LLAMA | {"rotary_base": 500, "num_moe_experts": 4, "moe_ffn_hidden_size": 8, "qk_layernorm": True}


def written(root, name, model, **sections):
    config = config_of(name)
    folder = write_dist(root, config, random_weights(config), None)
    (folder / "run_config.yaml").write_text(yaml.safe_dump({"model": model, "peft": None, **sections}))
    return folder


@pytest.mark.parametrize(
    ("name", "model"), [("gpt", GPT), ("llama", SCALED), ("llama", OLDER), ("llama", NESTED), ("moe", MOE)]
)
def test_the_model_comes_from_the_run_config(tmp_path, recwarn, name, model):
    written(tmp_path, name, model)
    source, config = open_source(tmp_path), config_of(name)
    assert source.config.architecture() == config.architecture()
    assert_same_weights({shard.name: shard.tensor for shard in source.tensors()}, random_weights(config))
    assert not recwarn


@pytest.mark.parametrize("stated", [VOCABULARY - 1, VOCABULARY])
def test_a_null_tokenizer_has_the_models_size(tmp_path, stated):
    written(tmp_path, "gpt", GPT, tokenizer={"tokenizer_type": "NullTokenizer", "vocab_size": stated})
    source = open_source(tmp_path)
    assert source.tokenizer.vocab_size == source.config.vocab_size == VOCABULARY


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"_target_": "megatron.bridge.models.gemma.gemma_provider.GemmaModelProvider"}, "GemmaModelProvider"),
        ({"transformer_layer_spec": function("mine.layer_spec")}, "mine.layer_spec"),
        ({"activation_func": function("mine.silu")}, "mine.silu"),
        ({"activation_func": None}, "no activation_func"),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"embedding_multiplier": 12.0}, "embedding_multiplier"),
        ({"old_context_len": 4096}, "old_context_len"),
    ],
)
def test_a_model_that_computes_something_else_is_refused(tmp_path, changes, message):
    written(tmp_path, "llama", OLDER | changes)
    with pytest.raises(CheckpointError, match=message):
        open_source(tmp_path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no model section"),
        ("model: [", "Cannot use"),
        ("model: " + "[" * 100, "nests deeper"),
        ("model: !!python/name:math.sqrt ''", "python/name"),
        ("model: {}\npeft: {dim: 8}", "adapters"),
    ],
)
def test_an_unusable_file_is_named_and_a_whole_description_replaces_it(tmp_path, text, message):
    (written(tmp_path, "llama", SCALED) / "run_config.yaml").write_text(text)
    with pytest.raises(CheckpointError, match=rf"run_config\.yaml.*{message}|{message}.*run_config\.yaml"):
        open_source(tmp_path)
    (tmp_path / "model.yaml").write_text(yaml.safe_dump(ARGS["llama"]))
    with pytest.warns(UserWarning, match="not usable"):
        assert open_source(tmp_path, tmp_path / "model.yaml").config.rotary_base == 500000
