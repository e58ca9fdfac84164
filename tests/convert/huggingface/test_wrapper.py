"""Text models inside multimodal ones. The oracle is the whole model, given only text."""

import pytest
import torch
import transformers
from safetensors.torch import save_file

from megatron_lite.convert import import_checkpoint
from megatron_lite.convert.huggingface import open_source
from megatron_lite.convert.huggingface.families import all_families
from megatron_lite.errors import UserError
from tests.convert.huggingface import hf_models as hf

VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"image_size": 8, "patch_size": 4}
# The name in `hf.MODELS` of the text model, the vision tower's type, and the wrapper's own settings.
WRAPPED = {
    "gemma3": ("gemma3_text", "siglip_vision_model", {"mm_tokens_per_image": 4}),
    "llava": ("llama", "clip_vision_model", {}),
    "llava_next": ("mistral", "clip_vision_model", {}),
    "llava_onevision": ("qwen2", "siglip_vision_model", {}),
    "mistral3": ("mistral", "pixtral", {"tie_word_embeddings": False}),
    "qwen3_5": ("qwen3_5_text", "qwen3_5_vision", {"tie_word_embeddings": True}),
    "qwen3_5_moe": ("qwen3_5_moe_text", "qwen3_5_moe_vision", {}),
}

pytestmark = pytest.mark.filterwarnings("ignore:Only the text model")


def wrapped_model(model_type):
    text, tower, settings = WRAPPED[model_type]
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=hf.config_of(text).to_dict() | {"final_logit_softcapping": None},
        vision_config={"model_type": tower, **VISION},
        **settings,
    )
    model = transformers.AutoModelForImageTextToText.from_config(config)
    hf.randomize(model)
    return model.eval()


def test_every_wrapper_has_a_test_model():
    assert WRAPPED.keys() == {wrapper.model_type for family in all_families().values() for wrapper in family.wrappers}


@pytest.mark.parametrize("model_type", WRAPPED)
def test_the_text_model_goes_in_and_out_and_the_rest_is_listed(model_type, tmp_path):
    model = wrapped_model(model_type)
    model.save_pretrained(tmp_path / "source")
    with pytest.warns(UserWarning, match=r"Tensors left out: .*(vision_tower|visual) \(\d+\).*vision_config"):
        imported = import_checkpoint(tmp_path / "source", tmp_path / "imported")
    expected = hf.their_logits(model)
    hf.assert_same_logits(hf.on_checkpoint(imported), expected)
    loaded = hf.load(hf.export(imported, tmp_path / "exported"))
    assert loaded.config.model_type == model.config.text_config.model_type
    hf.assert_same_logits(hf.their_logits(loaded), expected)


@pytest.fixture
def folder(tmp_path):
    wrapped_model("mistral3").save_pretrained(tmp_path)
    return tmp_path


def weights(folder):
    return {shard.name: shard.tensor.contiguous() for shard in open_source(folder).tensors()}


def test_either_nesting_of_the_names_is_read(folder):
    assert "language_model.model.norm.weight" in hf.tensors_in(folder)
    expected, state = weights(folder), wrapped_model("mistral3").state_dict()
    assert "model.language_model.norm.weight" in state
    save_file(state, folder / "model.safetensors")
    hf.assert_same_bits(weights(folder), expected)


def test_a_distinct_head_is_kept_where_the_wrapper_leaves_tying_at_its_default(folder):
    expected = weights(folder)
    hf.edit_config(folder, drop=["tie_word_embeddings"])
    hf.assert_same_bits(weights(folder), expected)


@pytest.mark.parametrize("name", ["audio_tower.weight", "model.language_model.norm.weight"])
def test_a_tensor_of_no_known_part_or_one_stored_twice_is_refused(folder, name):
    tensors = {key: tensor.clone() for key, tensor in hf.tensors_in(folder).items()}
    save_file(tensors | {name: torch.ones(16)}, folder / "model.safetensors")
    with pytest.raises(UserError, match="unknown tensor"):
        open_source(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"text_config": None}, "text_config = null"),
        ({"text_config": {"model_type": "gemma"}}, "text_config in .*model_type.*gemma"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
    ],
)
def test_a_wrapper_that_cannot_be_honoured_is_refused_by_name(folder, changes, message):
    hf.edit_config(folder, **changes)
    with pytest.raises(UserError, match=message):
        open_source(folder)
