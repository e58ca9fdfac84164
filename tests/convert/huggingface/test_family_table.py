"""The table of families in docs/huggingface.md. To renew it: python -m tests.convert.huggingface.test_family_table"""

import re
import tempfile
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

from megatron_lite.architecture.model import model_spec
from megatron_lite.architecture.option import flag_of
from megatron_lite.config import TransformerConfig
from megatron_lite.convert import ExportOptions
from megatron_lite.convert.compressed.schemes import SCHEMES
from megatron_lite.convert.compressed.writer import CompressedWriter
from megatron_lite.convert.gguf.architecture import check_architecture
from megatron_lite.convert.huggingface.config_file import ConfigFile
from megatron_lite.convert.huggingface.families import all_families
from megatron_lite.convert.huggingface.family import BIAS_GROUPS, bias_group
from megatron_lite.convert.limits import Limits
from megatron_lite.convert.peft.adapter import PeftAdapter
from megatron_lite.convert.stored_model import StoredModel
from megatron_lite.errors import UserError
from megatron_lite.models.stored import Metadata
from megatron_lite.quantization.sites import check_quantizable
from tests.convert.engine_models import save_model
from tests.convert.huggingface import hf_models as hf

DOC = Path(__file__).parents[3] / "docs" / "huggingface.md"
TABLE = re.compile(r"^\| `model_type` \|.*?(?=\n\n)", re.MULTILINE | re.DOTALL)
# Sizes, the details of a feature, and what an export converts would only hide the features.
DETAILS = re.compile(
    r"num_(layers|attention_heads|query_groups)|(hidden|vocab)_size|kv_channels|max_position|epsilon|^rotary_base"
    r"|^(rope|yarn|longrope|linear)_(?!attention)|_dim$|_rank$|topk|share_emb|activation_func$|^add_(qkv_)?bias"
    r"|zero_centered|interleaved|mscale"
)


def read(family, keys):
    return family.read(ConfigFile(keys, family.model_type))


def features(configs):
    llama, flags = read(all_families()["llama"], {}), []
    for config in configs:
        for name, value in config.architecture().items():
            if value != llama.architecture().get(name) and not DETAILS.search(name):
                flag = flag_of(name, config.details(name))
                flag = flag.replace("--", "--no-") if value is False else flag
                flags.append(f"{flag} {value}" if isinstance(value, str) else flag)
    return ", ".join(f"`{flag}`" for flag in sorted(set(flags)))


def verdict(check, *arguments):
    try:
        check(*arguments)
    except UserError:
        return "no"
    return "yes"


def check_quantize(model):
    check_quantizable(model_spec(model.config).distinct_layers)
    CompressedWriter(model, SCHEMES["w8a8"], None)


def check_engine(format, config):
    """Settings alone decide, so a model of the published size needs no weights here."""
    exporter = import_module(f"megatron_lite.convert.{format}.exporter")
    model = SimpleNamespace(config=config, shapes={}, metadata=Metadata({}), checkpoint=SimpleNamespace(path=""))
    Limits(format, config).require_known(getattr(exporter, "SETTINGS", ()))
    if format == "gguf":
        check_architecture(model)
    else:
        exporter.check(model, ExportOptions(turbomind_layout="B"))


def row(family, folder):
    names = [name for name, (model_type, _) in hf.MODELS.items() if model_type == family.model_type]
    tested = [read(family, hf.config_of(name).to_dict()) for name in names]
    small = TransformerConfig()
    small.adopt_architecture(tested[0].architecture() | {"layernorm_epsilon": 1e-5, "lora_rank": 2, "lora_alpha": 4.0})
    absent = sorted(BIAS_GROUPS.keys() - family.biases.keys())
    origin = {"huggingface": {"config": {"model_type": family.model_type}, "absent_biases": absent}}

    def zero_absent_biases(weights):
        for name, weight in weights.items():
            if bias_group(name) in absent:
                weight.zero_()

    save_model(folder, origin=origin, edit=zero_absent_biases, config=small)
    model = StoredModel(folder)
    wrappers = ", ".join(f"`{wrapper.model_type}`" for wrapper in family.wrappers)
    cells = [
        f"`{family.model_type}` (and in {wrappers})" if wrappers else f"`{family.model_type}`",
        features(tested),
        verdict(PeftAdapter, model),
        verdict(check_quantize, model),
        *(verdict(check_engine, format, read(family, {})) for format in ("gguf", "turbomind", "megatron")),
    ]
    return f"| {' | '.join(cells)} |"


def table(folder):
    head = "| `model_type` | Beyond a Llama | `peft` | `quantize` | `gguf` | `turbomind` | `megatron` |"
    rows = [row(family, folder / name) for name, family in sorted(all_families().items())]
    return "\n".join([head, "|---" * 7 + "|", *rows])


def test_the_docs_have_the_current_table(tmp_path):
    assert TABLE.search(DOC.read_text())[0] == table(tmp_path), __doc__


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        DOC.write_text(TABLE.sub(table(Path(scratch)), DOC.read_text()))
