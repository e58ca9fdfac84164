"""Multi-token prediction in Hugging Face folders, under the names that the published models have."""

import json

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import save_file
from transformers.modeling_layers import MtpLayer, MtpModel

from megatron_lite.convert import import_checkpoint
from megatron_lite.convert.huggingface import open_source
from megatron_lite.errors import CheckpointError
from megatron_lite.training import Engine
from tests import jobs
from tests.convert.huggingface import hf_models as hf

TOKENS, LABELS = (torch.as_tensor(hf.BATCH[key]) for key in ("tokens", "labels"))
LAYER_TYPES = ["linear_attention", "linear_attention", "full_attention"]
QWEN_NAMES = {
    "enorm": "mtp.pre_fc_norm_embedding",
    "hnorm": "mtp.pre_fc_norm_hidden",
    "eh_proj": "mtp.fc",
    "mtp_block": "mtp.layers.0",
    "post_norm": "mtp.norm",
}


def our_loss(checkpoint):
    job = jobs.job(hf.RUN, jobs.NO_DROPOUT, dtype="float32")
    (loss,) = Engine.from_checkpoint(checkpoint, job, resume=False).compute_gradients(hf.BATCH).mtp_loss
    return loss


@torch.no_grad()
def their_loss(model, layer):
    hidden = model.model(TOKENS, use_cache=False).last_hidden_state[:, :-1]
    positions = torch.arange(1, hf.LENGTH).expand(len(TOKENS), -1)
    by_axis = positions.expand(3, -1, -1) if "qwen3_5" in model.config.model_type else positions
    rope = model.model.rotary_emb(hidden, by_axis)
    hidden = layer(model.model.embed_tokens(TOKENS[:, 1:]), hidden, rope, None, positions, None)
    return F.cross_entropy(model.lm_head(hidden).flatten(0, 1), LABELS[:, 1:].flatten()).item()


def add_tensors(folder, tensors):
    save_file({name: tensor.clone() for name, tensor in (hf.tensors_in(folder) | tensors).items()}, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")


def save_qwen(name, folder):
    """Returns the model and its further layer, which `transformers` can run but neither saves nor loads."""
    model = hf.random_model(name, layer_types=LAYER_TYPES)
    layer = MtpLayer(model.config, type(model.model.layers[-1]), type(model.model.norm), layer_idx=2).eval()
    hf.randomize(layer)
    model.save_pretrained(folder)
    tensors = {}
    for path, tensor in layer.state_dict().items():
        module, _, rest = path.partition(".")
        tensors[f"{QWEN_NAMES[module]}.{rest}"] = tensor
    add_tensors(folder, tensors)
    return model, layer


@pytest.mark.parametrize("name", ["qwen3_next", "qwen3_5_text"])
def test_qwens_layer_is_found_without_a_key_and_comes_back_in_an_export(name, tmp_path):
    expected = their_loss(*save_qwen(name, tmp_path / "source"))
    imported = import_checkpoint(tmp_path / "source", tmp_path / "imported")
    assert our_loss(imported) == pytest.approx(expected, rel=1e-5)

    exported = hf.export(imported, tmp_path / "exported")
    key = "num_nextn_predict_layers" if name == "qwen3_next" else "mtp_num_hidden_layers"
    assert json.loads((exported / "config.json").read_text())[key] == 1
    # The source stacks this layer's experts, and an export stores each alone.
    before, after = (
        {name: tensor for name, tensor in hf.tensors_in(folder).items() if "mtp.layers.0.mlp.experts" not in name}
        for folder in (tmp_path / "source", exported)
    )
    hf.assert_same_bits(after, before)
    hf.load(exported)


def test_an_import_leaves_it_out_if_asked(tmp_path):
    save_qwen("qwen3_5_text", tmp_path)
    hf.edit_config(tmp_path, mtp_num_hidden_layers=1)
    with pytest.warns(UserWarning, match=r"Left out, as --leave-out asks: mtp\.fc\.weight"):
        assert open_source(tmp_path, leave_out=["mtp.*"]).config.mtp_num_layers is None
    hf.edit_config(tmp_path, mtp_num_hidden_layers=0)
    with pytest.raises(CheckpointError, match=r"unknown tensor mtp\.fc\.weight.*--leave-out 'mtp\.\*'"):
        open_source(tmp_path)


def save_with_a_further_layer(name, folder):
    """As DeepSeek and GLM publish theirs: a fourth layer, which `config.json` does not count."""
    deeper = hf.random_model(name, num_hidden_layers=4)
    deeper.save_pretrained(folder)
    hf.edit_config(folder, num_hidden_layers=3, num_nextn_predict_layers=1)
    generator, stored = torch.Generator().manual_seed(1), hf.tensors_in(folder)
    tensors = {part: torch.randn(16, generator=generator) for part in ("enorm", "hnorm", "shared_head.norm")}
    tensors["eh_proj"] = 0.3 * torch.randn(16, 32, generator=generator)
    tensors["embed_tokens"], tensors["shared_head.head"] = stored["model.embed_tokens.weight"], stored["lm_head.weight"]
    add_tensors(folder, {f"model.layers.3.{part}.weight": tensor for part, tensor in tensors.items()})
    return folder


@pytest.mark.parametrize("name", ["deepseek_v3", "glm4_moe"])
def test_the_layer_after_the_last_is_the_one_that_transformers_drafts_with(name, tmp_path):
    source = save_with_a_further_layer(name, tmp_path / "source")
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    model._keys_to_ignore_on_load_unexpected = [r"model\.layers\.3.*"]  # Its class has the published model's number.
    expected = their_loss(model, MtpModel.from_pretrained(model).layers[0].eval())
    imported = import_checkpoint(source, tmp_path / "imported")
    assert our_loss(imported) == pytest.approx(expected, rel=1e-5)
    hf.assert_same_bits(hf.tensors_in(hf.export(imported, tmp_path / "exported")), hf.tensors_in(source))


def test_a_copy_that_differs_is_refused_until_it_is_left_out(tmp_path):
    head = "model.layers.3.shared_head.head.weight"
    add_tensors(save_with_a_further_layer("glm4_moe", tmp_path), {head: torch.ones(101, 16)})
    with pytest.raises(CheckpointError, match=rf"{head}, which should be a copy.*--leave-out {head}"):
        open_source(tmp_path)
    with pytest.warns(UserWarning, match=f"Left out, as --leave-out asks: {head}"):
        assert open_source(tmp_path, leave_out=[head]).config.mtp_num_layers == 1


def test_a_folder_that_announces_it_but_lacks_it_imports_with_a_notice(tmp_path):
    hf.random_model("deepseek_v3", num_nextn_predict_layers=1).save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="num_nextn_predict_layers = 1, but the files hold 0"):
        assert open_source(tmp_path).config.mtp_num_layers is None


HYBRID = f"{jobs.LLAMA} {jobs.DELTA_NET} --attention-output-gate --qk-layernorm --num-layers 2"


def test_an_export_shifts_its_norms_to_the_familys_convention(tmp_path):
    flags = "--mixer gated_delta_net attention --rotary-interleaved --mtp-num-layers 1"
    saved = hf.saved_from_scratch(tmp_path / "saved", HYBRID, flags)
    back = import_checkpoint(hf.export(saved, tmp_path / "exported"), tmp_path / "back")
    assert our_loss(back) == pytest.approx(our_loss(saved), rel=1e-5)


@pytest.mark.parametrize(
    "flags",
    ["--mixer attention gated_delta_net --mtp-num-layers 1", "--mixer gated_delta_net attention --mtp-num-layers 2"],
    ids=["a delta net", "two depths"],
)
def test_an_export_refuses_what_the_familys_layer_is_not(flags, tmp_path):
    saved = hf.saved_from_scratch(tmp_path / "saved", HYBRID, flags)
    with pytest.raises(CheckpointError, match=r"qwen3_5_text, which can express the rest, has no place.*--leave-out"):
        hf.export(saved, tmp_path / "exported")
