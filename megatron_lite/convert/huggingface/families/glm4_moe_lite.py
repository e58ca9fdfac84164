"""GLM-4.7-Flash: a DeepSeek-V3 whose file lists the layers that have experts."""

from megatron_lite.config import TransformerConfig
from megatron_lite.convert.huggingface import decoder, deepseek
from megatron_lite.convert.huggingface.config_file import ConfigFile
from megatron_lite.convert.huggingface.family import Family, Values
from megatron_lite.convert.huggingface.mtp import DEEPSEEK_MTP

_KEY = "mlp_layer_types"
_FIRST_DENSE = deepseek.FirstDenseLayers(1)


class _ListedLayers:
    """Other engines read `first_k_dense_replace` instead of the list, so the two must agree as far as they can."""

    def read(self, file: ConfigFile, ours: Values) -> Values:
        layers = ours["num_layers"]
        kinds = file.get(_KEY, list, ["dense"] + ["sparse"] * (layers - 1))
        if len(kinds) != layers or any(kind not in ("dense", "sparse") for kind in kinds):
            file.refuse(_KEY, f"It must say dense or sparse for each of the {layers} layers.")
        leading = [*kinds, "sparse"].index("sparse")
        if file.get("first_k_dense_replace", int, leading) != leading:
            file.refuse("first_k_dense_replace", f"transformers goes by {_KEY}, which makes it {leading}. Give both.")
        return {"moe_layer_freq": tuple(int(kind == "sparse") for kind in kinds)}

    def write(self, config: TransformerConfig) -> Values:
        kinds = ["sparse" if config.is_moe_layer(layer) else "dense" for layer in range(config.num_layers)]
        return {_KEY: kinds, **_FIRST_DENSE.write(config)}


FAMILY = Family(
    "glm4_moe_lite",
    "Glm4MoeLiteForCausalLM",
    fixed={**decoder.FIXED, **deepseek.EXPERTS_FIXED, **deepseek.LATENT_FIXED},
    settings=(
        *decoder.settings(
            vocabulary=154880,
            ffn=10240,
            positions=202752,
            hidden=2048,
            layers=47,
            heads=20,
            epsilon=1e-5,
            rope=deepseek.LatentRope(),
        ),
        *deepseek.latent_settings(query_rank=768, content=192, value=256),
        *deepseek.expert_settings(experts=64, width=1536, topk=4, scale=1.8, groups=(1, 1)),
        _ListedLayers(),
    ),
    weights=(*deepseek.LATENT_WEIGHTS, *deepseek.EXPERT_WEIGHTS),
    biases={"qkv": "attention_bias", "projection": "attention_bias"},
    mtp=DEEPSEEK_MTP,
)
