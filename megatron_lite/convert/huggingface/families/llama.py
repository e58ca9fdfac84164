"""Llama 1 to 3, and the many models that share its class, such as SmolLM2 and TinyLlama."""

from megatron_lite.config import TransformerConfig
from megatron_lite.convert.huggingface import decoder
from megatron_lite.convert.huggingface.config_file import ConfigFile
from megatron_lite.convert.huggingface.family import Family, Values, Wrapper


class HeadsDivideWidth:
    """`transformers` demands this of a Llama, even of one with a `head_dim`."""

    def read(self, file: ConfigFile, ours: Values) -> Values:
        if ours["hidden_size"] % ours["num_attention_heads"]:
            file.refuse("num_attention_heads", "In a Llama it must divide hidden_size.")
        return {}

    def write(self, config: TransformerConfig) -> Values:
        return {}


FAMILY = Family(
    "llama",
    "LlamaForCausalLM",
    fixed=decoder.FIXED,
    settings=(*decoder.settings(vocabulary=32000, ffn=11008, positions=2048), HeadsDivideWidth()),
    weights=decoder.WEIGHTS,
    biases={"qkv": "attention_bias", "projection": "attention_bias", "mlp": "mlp_bias"},
    preference=1,
    common=True,
    wrappers=(Wrapper("llava"), Wrapper("llava_next")),
)
