"""GPT-2. Its linear layers are stored transposed, and its query, key and value as one tensor."""

from megatron_lite.convert.huggingface.family import BIAS_GROUPS, Activation, Family, Only, Same, Weight, with_bias

_OURS = "decoder.layers.{}"
_THEIRS = "transformer.h.{}"
_QKV = f"{_OURS}.self_attention.linear_qkv"

FAMILY = Family(
    "gpt2",
    "GPT2LMHeadModel",
    fixed={"normalization": "LayerNorm", "position_embedding_type": "learned_absolute"},
    settings=(
        Same("vocab_size", "vocab_size", int, 50257),
        Same("n_embd", "hidden_size", int, 768, alias="hidden_size"),
        Same("n_inner", "ffn_hidden_size", int),
        Same("n_layer", "num_layers", int, 12, alias="num_hidden_layers"),
        Same("n_head", "num_attention_heads", int, 12, alias="num_attention_heads"),
        Same("n_positions", "max_position_embeddings", int, 1024, alias="max_position_embeddings"),
        Same("layer_norm_epsilon", "layernorm_epsilon", float, 1e-5),
        Same("tie_word_embeddings", "share_embeddings_and_output_weights", bool, True),
        Activation("activation_function", "gelu_new"),
        Only("scale_attn_weights", True),
        Only("scale_attn_by_inverse_layer_idx", False),
    ),
    weights=(
        Weight("embedding.word_embeddings.weight", "transformer.wte.weight"),
        Weight("embedding.position_embeddings.weight", "transformer.wpe.weight"),
        *with_bias(f"{_OURS}.input_layernorm", f"{_THEIRS}.ln_1"),
        *with_bias(f"{_QKV}.query", f"{_THEIRS}.attn.c_attn", part=(0, 3), transposed=True),
        *with_bias(f"{_QKV}.key", f"{_THEIRS}.attn.c_attn", part=(1, 3), transposed=True),
        *with_bias(f"{_QKV}.value", f"{_THEIRS}.attn.c_attn", part=(2, 3), transposed=True),
        *with_bias(f"{_OURS}.self_attention.linear_proj", f"{_THEIRS}.attn.c_proj", transposed=True),
        *with_bias(f"{_OURS}.pre_mlp_layernorm", f"{_THEIRS}.ln_2"),
        *with_bias(f"{_OURS}.mlp.linear_fc1", f"{_THEIRS}.mlp.c_fc", transposed=True),
        *with_bias(f"{_OURS}.mlp.linear_fc2", f"{_THEIRS}.mlp.c_proj", transposed=True),
        *with_bias("decoder.final_layernorm", "transformer.ln_f"),
        Weight("output_layer.weight", "lm_head.weight"),
    ),
    biases=dict.fromkeys(BIAS_GROUPS),
    prefix="transformer.",
    buffers=r"\.attn\.(bias|masked_bias)$",
    common=True,
    classifier="GPT2ForSequenceClassification",
)
