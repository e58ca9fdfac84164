import pytest
import torch

from megatron_lite.convert import export_checkpoint
from megatron_lite.convert.stored_model import StoredModel
from megatron_lite.data.tokenizer import ByteTokenizer
from megatron_lite.errors import UserError
from megatron_lite.layout import Box
from megatron_lite.models.lora import factor_names, is_adapter_tensor
from megatron_lite.training import Engine
from tests import jobs
from tests.convert.engine_models import export, save_model
from tests.convert.huggingface import hf_models as hf

LORA = {"lora_rank": 2, "lora_alpha": 6.0}
QUERY = "decoder.layers.1.self_attention.linear_qkv.query.weight"


def merged(weights):
    plain = {name: weight for name, weight in weights.items() if not is_adapter_tensor(name)}
    for name in plain:
        a, b = map(weights.get, factor_names(name))
        if b is not None:
            plain[name] = plain[name] + 3 * b.float() @ a.float()
    return plain


def in_sixteenths(weights):
    """Sums of these are exact in any order."""
    for weight in weights.values():
        weight.mul_(16).round_().div_(16).add_(0)


def contents(path):
    files = [file for file in path.rglob("*") if file.is_file()] if path.is_dir() else [path]
    return {file.relative_to(path): file.read_bytes() for file in files}


@pytest.mark.parametrize("format", ["hf", "gguf", "turbomind", "megatron"])
def test_a_lora_checkpoint_exports_as_its_merged_model_does(format, tmp_path):
    sizes = {"hidden_size": 128, "num_attention_heads": 1, "num_query_groups": 1}
    weights = save_model(tmp_path / "lora", ByteTokenizer(), edit=in_sixteenths, **sizes, **LORA)
    save_model(tmp_path / "plain", ByteTokenizer(), edit=lambda plain: plain.update(merged(weights)), **sizes)
    lora, plain = (contents(export(tmp_path / name, tmp_path / f"{name}.out", format)) for name in ("lora", "plain"))
    assert lora.keys() == plain.keys()
    assert [name for name in plain if lora[name] != plain[name]] == []


def test_a_region_of_a_narrow_weight_is_merged_in_float32(tmp_path):
    def narrow(weights):
        weights.update({name: weight.bfloat16() for name, weight in weights.items()})

    expected = merged(save_model(tmp_path, edit=narrow, **LORA))
    model, box = StoredModel(tmp_path), Box((3, 5), (17, 40))
    assert model.config.lora_rank is None and model.shapes.keys() == expected.keys()
    torch.testing.assert_close(model.read(QUERY, box=box), expected[QUERY][box.slices])
    assert torch.equal(model.read(QUERY, torch.bfloat16, box), model.read(QUERY, box=box).bfloat16())


def test_a_custom_head_is_left_out_only_on_request(tmp_path):
    def head(config):
        return torch.nn.Linear(config.hidden_size, 1)

    job = jobs.job(jobs.LLAMA, dtype="float32")
    Engine(job, head=head, loss=lambda scores, _: scores[..., 0]).save(tmp_path / "saved")
    with pytest.raises(UserError, match=r"head\.bias, head\.weight\. They are a custom head"):
        hf.export(tmp_path / "saved", tmp_path / "exported")
    with pytest.warns(UserWarning, match=r"Left out.*head\.bias, head\.weight"):
        hf.load(export_checkpoint(tmp_path / "saved", tmp_path / "exported", "hf", leave_out=["head.*"]))
