"""Multi-token prediction in Hugging Face folders, under the names that the published models have."""

import json

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from transformers.modeling_layers import MtpLayer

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
