import json

import pytest
import torch
import torch.distributed.checkpoint as dcp

from megatron_lite.convert.export import export_checkpoint
from megatron_lite.convert.export_options import ExportOptions
from megatron_lite.convert.megatron import open_source
from megatron_lite.data import NullTokenizer
from megatron_lite.errors import UserError
from tests.convert.megatron.megatron_files import dist_tensors
from tests.convert.megatron.megatron_models import (
    ARGS,
    VOCABULARY,
    assert_same_weights,
    config_of,
    random_weights,
    save,
)


def exported(tmp_path, config, dtype=None, extras=None):
    save(tmp_path / "ours", config, random_weights(config), extras)
    return export_checkpoint(tmp_path / "ours", tmp_path / "theirs", "megatron", ExportOptions(dtype=dtype))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("model", ARGS)
def test_torch_loads_the_tensors_that_either_layer_spec_asks_for(tmp_path, model):
    config = config_of(model)
    folder, weights = exported(tmp_path, config) / "release", random_weights(config)
    expected = dist_tensors(config, weights, "te") | dist_tensors(config, weights, "local")
    for key in expected.keys() & {"embedding.word_embeddings.weight", "output_layer.weight"}:
        expected[key][VOCABULARY:] = 0
    found = {key: torch.full_like(tensor, torch.nan) for key, tensor in expected.items()}
    dcp.load(found, checkpoint_id=folder, no_dist=True)
    assert_same_weights(found, expected)
    keys = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    assert {key for key in keys if "_extra_state" not in key} == expected.keys()


def test_the_folder_is_laid_out_as_megatron_lm_expects(tmp_path):
    root = exported(tmp_path, config_of("moe"))
    assert (root / "latest_checkpointed_iteration.txt").read_text() == "release"
    assert json.loads((root / "release" / "metadata.json").read_text())["sharded_backend"] == "torch_dist"
    args = vars(torch.load(root / "release" / "common.pt", weights_only=False)["args"])
    assert args.items() >= ARGS["moe"].items()
    keys = dcp.FileSystemReader(root / "release").read_metadata().state_dict_metadata
    assert "decoder.layers.mlp.experts.experts.linear_fc1._extra_state/shard_1.3_4.4" in keys


@pytest.mark.parametrize("model", ARGS)
def test_an_export_imports_as_the_same_model(tmp_path, model):
    config = config_of(model)
    source = open_source(exported(tmp_path, config))
    assert source.config.architecture() == config.architecture()
    assert_same_weights({shard.name: shard.tensor for shard in source.tensors()}, random_weights(config))


def test_the_tokenizer_travels_along(tmp_path):
    tokenizer = NullTokenizer(VOCABULARY - 1)
    root = exported(tmp_path, config_of("gpt"), extras=lambda folder: tokenizer.save(folder / "tokenizer"))
    source = open_source(root)
    assert source.tokenizer.vocab_size == source.config.vocab_size == VOCABULARY


def test_a_weight_that_overflows_float16_stops_the_export(tmp_path):
    config = config_of("llama")
    weights = random_weights(config)
    weights["decoder.final_layernorm.weight"][0] = 1e6
    save(tmp_path / "ours", config, weights, None)
    with pytest.raises(UserError, match=r"final_layernorm.*bfloat16"):
        export_checkpoint(tmp_path / "ours", tmp_path / "theirs", "megatron", ExportOptions(dtype="float16"))
    assert not (tmp_path / "theirs").exists()


def test_a_narrow_dtype_spares_the_expert_bias(tmp_path):
    for shard in open_source(exported(tmp_path, config_of("mixed"), "bfloat16")).tensors():
        assert shard.tensor.dtype == (torch.float32 if shard.name.endswith("expert_bias") else torch.bfloat16)


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        ("llama", "--rope-scaling-type yarn"),
        ("llama", "--rope-high-freq-factor 2"),
        ("llama", "--activation-func gelu"),
        ("gpt", "--activation-func relu"),
        ("biased_moe", "--moe-shared-expert-intermediate-size 4"),
        ("gpt", "--activation-func gelu_tanh --disable-bias-linear"),
        ("gpt", "--apply-residual-connection-post-layernorm"),
    ],
)
def test_what_megatron_cannot_express_is_refused_by_name(tmp_path, model, flags):
    with pytest.raises(UserError, match=flags.split()[0]):
        exported(tmp_path, config_of(model, flags))
    assert not (tmp_path / "theirs").exists()
