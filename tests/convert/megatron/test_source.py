import pickle
import shutil

import numpy as np
import pytest
import tokenizers
import torch

from megatron_lite.cli import main
from megatron_lite.convert.importing import import_checkpoint
from megatron_lite.convert.megatron import is_megatron_checkpoint, open_source
from megatron_lite.convert.stored_model import StoredModel
from megatron_lite.data import NullTokenizer
from megatron_lite.errors import CheckpointError
from tests.convert.megatron import megatron_files
from tests.convert.megatron.megatron_files import write_dist, write_torch
from tests.convert.megatron.megatron_models import (
    ARGS,
    PADDED,
    VOCABULARY,
    assert_same_weights,
    config_of,
    random_weights,
    stored_weights,
)

both_formats = pytest.mark.parametrize("write", [write_torch, write_dist])


def written(root, write, model="llama", args=None, **layout):
    config = config_of(model)
    return write(root, config, random_weights(config), ARGS[model] | (args or {}), **layout)


def assert_holds(source, model):
    config = config_of(model)
    assert source.config.architecture() == config.architecture()
    assert_same_weights({shard.name: shard.tensor for shard in source.tensors()}, random_weights(config))


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ("gpt", {}),
        ("gpt", {"tp": 2, "pp": 2, "names": "te"}),
        ("gpt", {"tp": 2, "pp": 2, "names": "legacy"}),
        ("llama", {"tp": 2, "names": "legacy"}),
        ("llama", {"tp": 4, "names": "te"}),
        ("llama", {"pp": 2, "split": [1, 1, 1, 1]}),
        ("llama", {"pp": 3, "split": [1, 3, 0]}),
        ("one_kv_head", {"tp": 4}),
        ("moe", {"ep": 2}),
        ("moe", {"pp": 2, "names": "te"}),
        ("moe", {"tp": 2, "ep": 2, "names": "grouped"}),
        ("mixed", {"tp": 2, "pp": 2, "ep": 2, "split": [3, 1], "names": "te"}),
        ("mixed", {"tp": 2, "ep": 4, "etp": 1}),
        ("mixed", {"tp": 4, "ep": 2, "etp": 2}),
    ],
    ids=str,
)
def test_the_torch_format_gives_the_same_weights_from_any_layout(tmp_path, model, layout):
    written(tmp_path, write_torch, model, **layout)
    assert_holds(open_source(tmp_path), model)


@pytest.mark.parametrize("layout", [{"names": "local"}, {"tp": 4, "common_state": True}], ids=str)
@pytest.mark.parametrize("model", ARGS)
def test_torch_dist_gives_the_same_weights_from_any_layout(tmp_path, model, layout):
    written(tmp_path, write_dist, model, **layout)
    assert_holds(open_source(tmp_path), model)


@both_formats
def test_an_import_keeps_the_dtype_and_every_bit(tmp_path, write):
    config = config_of("moe")
    weights = random_weights(config, torch.bfloat16)
    write(tmp_path / "theirs", config, weights, ARGS["moe"], tp=2)
    assert open_source(tmp_path / "theirs").dtype == "bfloat16"
    assert_same_weights(stored_weights(import_checkpoint(tmp_path / "theirs", tmp_path / "ours")), weights)


@both_formats
def test_weights_larger_than_the_read_buffer_come_back_whole(tmp_path, write):
    config = config_of("llama", "--num-layers 1 --ffn-hidden-size 40000")
    weights = random_weights(config)
    write(tmp_path, config, weights, ARGS["llama"] | {"num_layers": 1, "ffn_hidden_size": 40000}, tp=2)
    assert_same_weights({shard.name: shard.tensor for shard in open_source(tmp_path).tensors()}, weights)


@both_formats
def test_a_root_an_iteration_and_a_release_all_open(tmp_path, write):
    assert not is_megatron_checkpoint(tmp_path)
    folder = written(tmp_path, write)
    (tmp_path / "iter_0000009" / "mp_rank_00").mkdir(parents=True)
    for path in (tmp_path, folder):
        assert is_megatron_checkpoint(path)
        assert_holds(open_source(path), "llama")
    folder.rename(tmp_path / "release")
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("release")
    assert_holds(open_source(tmp_path), "llama")


@pytest.mark.parametrize(("text", "message"), [("8", "names iter_0000008"), ("../x", "not an iteration")])
def test_a_wrong_tracker_is_refused(tmp_path, text, message):
    written(tmp_path, write_dist)
    (tmp_path / "latest_checkpointed_iteration.txt").write_text(text)
    with pytest.raises(CheckpointError, match=message):
        open_source(tmp_path)


@pytest.mark.parametrize(
    ("args", "tokenizer", "size"),
    [
        ({"vocab_size": None}, None, PADDED),
        ({"vocab_size": None}, NullTokenizer(VOCABULARY - 1), VOCABULARY),
        ({"vocab_size": 100, "tokenizer_type": "NullTokenizer"}, None, VOCABULARY),
        ({"vocab_size": 50, "make_vocab_size_divisible_by": 32}, None, PADDED),
    ],
)
def test_padding_is_trimmed_only_where_the_true_size_is_known(tmp_path, args, tokenizer, size):
    written(tmp_path, write_dist, args=args)
    source = open_source(tmp_path, tokenizer=tokenizer)
    assert source.config.vocab_size == len(next(source.tensors()).tensor) == size


@pytest.mark.parametrize(
    ("args", "activation"),
    [
        ({"bias_gelu_fusion": False}, "gelu"),
        ({"bias_gelu_fusion": True}, "gelu_tanh"),
        ({"bias_gelu_fusion": False, "openai_gelu": True, "use_legacy_models": True}, "gelu_tanh"),
        ({"bias_gelu_fusion": False, "openai_gelu": True, "use_legacy_models": False}, "gelu"),
        ({"squared_relu": True}, "squared_relu"),
    ],
)
def test_the_activation_is_the_one_that_megatron_ran(tmp_path, args, activation):
    written(tmp_path, write_torch, "gpt", args)
    assert open_source(tmp_path).config.activation == activation


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("multi_latent_attention", True),
        ("mtp_num_layers", 1),
        ("attn_logit_softcapping", 30.0),
        ("activation_func_tanh_clamp_scale", 4.0),
        ("moe_mlp_glu_interleave_size", 32),
        ("moe_router_load_balancing_type", ["aux_loss", "quantile_balancing"]),
        ("a_setting_of_a_later_release", True),
        ("softmax_type", "learnable"),
        ("position_embedding_type", "mrope"),
        ("moe_router_group_topk", 2),
        ("moe_router_load_balancing_type", "sinkhorn"),
        ("moe_layer_freq", "exit()"),
        ("hidden_size", "wide"),
        ("rotary_base", float("nan")),
        ("window_size", (3,)),
    ],
)
def test_a_setting_that_we_cannot_honour_is_refused_by_name(tmp_path, name, value):
    written(tmp_path, write_torch, "moe", {name: value})
    with pytest.raises(CheckpointError, match=name):
        open_source(tmp_path)


@both_formats
@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"num_layers": 5}, "lacks decoder.layers.4"),
        ({"num_layers": 3}, "holds decoder.layers.3"),
        ({"ffn_hidden_size": 32}, r"linear_fc1.weight has shape \[48, 16\]"),
        ({"num_experts": 10**12}, "too few weights"),
        ({"num_query_groups": 3}, "cannot be built"),
    ],
)
def test_args_that_contradict_the_weights_are_refused(tmp_path, write, args, message):
    written(tmp_path, write, args=args)
    with pytest.raises(CheckpointError, match=message):
        open_source(tmp_path)


def test_a_bare_model_needs_a_file_of_settings(tmp_path):
    config = config_of("llama")
    write_dist(tmp_path, config, random_weights(config), None)
    with pytest.raises(CheckpointError, match=r"has no args.*--config FILE\.yaml"):
        open_source(tmp_path)
    (tmp_path / "model.yaml").write_text("".join(f"{name}: {value}\n" for name, value in ARGS["llama"].items()))
    assert_holds(open_source(tmp_path, tmp_path / "model.yaml"), "llama")


def test_a_few_settings_override_args(tmp_path):
    written(tmp_path, write_dist, args={"vocab_size": None, "rotary_base": 7})
    (tmp_path / "model.yaml").write_text(f"vocab-size: {VOCABULARY}\nrotary-base: 500000\n")
    assert_holds(open_source(tmp_path, tmp_path / "model.yaml"), "llama")


def test_a_trained_router_bias_is_refused(tmp_path):
    config = config_of("biased_moe")
    weights = random_weights(config) | {"decoder.layers.2.mlp.router.bias": torch.ones(4)}
    write_torch(tmp_path, config, weights, ARGS["biased_moe"])
    with pytest.raises(CheckpointError, match=r"layers\.2\.mlp\.router\.bias"):
        open_source(tmp_path)


def test_the_older_order_of_qkv_rows_is_refused(tmp_path):
    written(tmp_path, write_torch, checkpoint_version=1.0)
    with pytest.raises(CheckpointError, match="older than checkpoint version 2"):
        open_source(tmp_path)


@pytest.mark.parametrize("lost", ["mp_rank_00_000_000", "mp_rank_01_001_001"])
def test_a_missing_rank_is_refused(tmp_path, lost):
    shutil.rmtree(written(tmp_path, write_torch, "moe", tp=2, pp=2, ep=2) / lost)
    with pytest.raises(CheckpointError, match=r"leave a gap|has shape"):
        open_source(tmp_path)


def test_a_missing_stage_is_named(tmp_path):
    shutil.rmtree(written(tmp_path, write_torch, pp=4) / "mp_rank_00_002")
    with pytest.raises(CheckpointError, match="pipeline rank 2"):
        open_source(tmp_path)


@pytest.mark.parametrize("damage", ["truncate", "delete", "scramble"])
@pytest.mark.parametrize("file", ["mp_rank_01/model_optim_rng.pt", ".metadata", "common.pt", "__1_0.distcp"])
def test_a_damaged_file_is_named_on_opening(tmp_path, file, damage):
    path = written(tmp_path, write_torch if "rank" in file else write_dist, tp=2) / file
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2] if damage == "truncate" else content[::-1])
    if damage == "delete":
        path.unlink()
    with pytest.raises(CheckpointError, match=file):
        open_source(tmp_path)


@both_formats
def test_an_altered_weight_fails_its_checksum_and_leaves_no_output(tmp_path, write):
    folder = written(tmp_path / "theirs", write)
    path = next(path for path in folder.rglob("*") if path.suffix == ".distcp" or path.name == "model_optim_rng.pt")
    weight = random_weights(config_of("llama"))["decoder.final_layernorm.weight"].numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(weight, weight[::-1]))
    with pytest.raises(CheckpointError, match="fails its checksum"):
        import_checkpoint(folder, tmp_path / "ours")
    assert list(tmp_path.iterdir()) == [tmp_path / "theirs"]


def test_an_index_cannot_point_outside_its_folder(tmp_path):
    index = written(tmp_path, write_dist) / ".metadata"
    metadata = pickle.loads(index.read_bytes())
    for place in metadata.storage_data.values():
        place.relative_path = f"../iter_0000007/{place.relative_path}"
    index.write_bytes(pickle.dumps(metadata))
    with pytest.raises(CheckpointError, match="outside its folder"):
        open_source(tmp_path)


class Creates:
    """Unpickling this in the usual way creates a file."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


def test_no_pickle_of_a_checkpoint_calls_what_it_names(tmp_path):
    witness = tmp_path / "witness"
    args = {"hook": Creates(witness), "np_rng_state": np.random.RandomState(0).get_state(), "dtype": torch.bfloat16}
    written(tmp_path / "a", write_torch, args=args)
    written(tmp_path / "b", write_dist, args=args, common_state=True)
    index = written(tmp_path / "c", write_dist, args=args) / ".metadata"
    metadata = pickle.loads(index.read_bytes())
    metadata.planner_data = Creates(witness)
    index.write_bytes(pickle.dumps(metadata))
    for name in "abc":
        assert_holds(open_source(tmp_path / name), "llama")
    assert not witness.exists()


def test_a_model_that_holds_itself_is_refused(tmp_path):
    path = written(tmp_path, write_torch) / "mp_rank_00" / "model_optim_rng.pt"
    content = torch.load(path, weights_only=False)
    content["model"]["again"] = content["model"]
    torch.save(content, path)
    with pytest.raises(CheckpointError, match="repeats itself"):
        open_source(tmp_path)


def test_the_command_takes_a_bare_models_settings_and_trims_to_its_tokenizer(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config, args = config_of("llama"), {**ARGS["llama"]}
    words = tokenizers.models.WordLevel({str(number): number for number in range(VOCABULARY)}, "0")
    tokenizers.Tokenizer(words).save("tokenizer.json")
    args.pop("vocab_size", None)
    write_dist(tmp_path / "bare", config, random_weights(config), None)
    (tmp_path / "model.yaml").write_text("".join(f"{name}: {value}\n" for name, value in args.items()))
    (tmp_path / "lora.yaml").write_text("lora-rank: 2\n")
    for command, message in (("bare out --config lora.yaml", "LoRA"), (". out --config model.yaml", "is not one")):
        assert main(["import", *command.split()]) == 2
        assert message in capsys.readouterr().err
    assert main(["import", "bare", "out", "--config", "model.yaml", "--tokenizer-model", "tokenizer.json"]) == 0
    assert StoredModel("out").config.architecture() == config.architecture()


def test_harmless_args_pass_without_a_word(tmp_path, recwarn):
    harmless = {"lr": 3e-4, "mamba_state_dim": 128, "rope_type": "yarn", "data_path": ["web"], "log_interval": 10}
    written(tmp_path, write_torch, args=harmless | {"moe_router_load_balancing_type": "aux_loss", "new_cap": None})
    assert_holds(open_source(tmp_path), "llama")
    assert not recwarn


def test_an_unknown_arg_is_taken_only_when_it_is_off_or_the_user_leaves_it_out(tmp_path):
    written(tmp_path, write_torch, args={"new_switch": False, "new_cap": 30.0})
    with pytest.raises(CheckpointError, match=r"new_cap = 30\.0.*--leave-out new_cap"):
        open_source(tmp_path)
    with pytest.warns(UserWarning) as notices:
        assert_holds(open_source(tmp_path, leave_out=["new_cap"]), "llama")
    guessed, left_out = (str(notice.message) for notice in notices)
    assert "without effect: new_switch" in guessed and "asks: new_cap" in left_out


def test_a_whole_description_says_what_it_replaces(tmp_path):
    written(tmp_path, write_dist, args={"attn_logit_softcapping": 30.0, "rotary_base": 7})
    (tmp_path / "model.yaml").write_text("".join(f"{name}: {value}\n" for name, value in ARGS["llama"].items()))
    with pytest.warns(UserWarning, match=r"attn_logit_softcapping = 30\.0.*; rotary_base = 7\.0\.$"):
        assert_holds(open_source(tmp_path, tmp_path / "model.yaml"), "llama")


@both_formats
def test_a_tensor_outside_the_language_model_is_refused_until_it_is_left_out(tmp_path, write, monkeypatch):
    maker = "dist_tensors" if write is write_dist else "_stage_state"
    made = getattr(megatron_files, maker)
    monkeypatch.setattr(megatron_files, maker, lambda *args: made(*args) | {"value_head.weight": torch.ones(1, 16)})
    written(tmp_path, write)
    with pytest.raises(CheckpointError, match=r"holds value_head\.weight"):
        open_source(tmp_path)
    with pytest.warns(UserWarning, match=r"value_head\.weight"):
        assert_holds(open_source(tmp_path, leave_out=["value_head.*"]), "llama")


@both_formats
def test_a_head_of_its_own_is_not_taken_for_a_copy_of_the_embedding(tmp_path, write):
    written(tmp_path, write, args={"untie_embeddings_and_output_weights": False})
    with pytest.raises(CheckpointError, match=r"holds output_layer\.weight"):
        open_source(tmp_path)


@pytest.mark.parametrize(("args", "layout"), [({"null_tokenizer_eod_id": None}, {}), ({}, {"common_state": True})])
def test_a_newer_null_tokenizer_has_no_id_beyond_its_vocab_size(tmp_path, args, layout):
    written(tmp_path, write_dist, args={"tokenizer_type": "NullTokenizer"} | args, **layout)
    source = open_source(tmp_path)
    assert source.config.vocab_size == source.tokenizer.vocab_size == VOCABULARY


def test_a_null_tokenizer_with_another_end_of_document_is_not_replaced_by_ours(tmp_path):
    written(tmp_path, write_dist, args={"tokenizer_type": "NullTokenizer", "null_tokenizer_eod_id": 2})
    with pytest.warns(UserWarning, match="null_tokenizer_eod_id is 2"):
        source = open_source(tmp_path)
    assert (source.tokenizer, source.config.vocab_size) == (None, VOCABULARY)
