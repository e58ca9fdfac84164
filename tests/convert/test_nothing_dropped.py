"""Every tensor and setting of a checkpoint is used, or named."""

import json
from dataclasses import fields, make_dataclass, replace

import gguf
import pytest
import torch

from megatron_lite.architecture.model import HeadSpec
from megatron_lite.architecture.option import option
from megatron_lite.checkpoint import Checkpoint, CheckpointWriter, Shard
from megatron_lite.cli import main
from megatron_lite.config import JobConfig, TransformerConfig
from megatron_lite.config.settings import all_settings
from megatron_lite.convert import describe_checkpoint, export_checkpoint, reshard_checkpoint
from megatron_lite.convert.export import export_formats
from megatron_lite.convert.megatron import open_source
from megatron_lite.data import ByteTokenizer
from megatron_lite.errors import UserError
from megatron_lite.inference import InferenceModel
from megatron_lite.layout import Box
from megatron_lite.models.stored import TOKENIZER_FOLDER, unexpected_tensors
from megatron_lite.quantization import QuantizeOptions, quantize_checkpoint
from tests.convert.engine_models import GPT2, save_model

# Every format takes this model.
MODEL = {"num_layers": 1, "hidden_size": 128, "num_attention_heads": 1, "num_query_groups": 1, "lora_rank": 2}
WRITERS = [*export_formats(), "quantize"]
STRAY = "decoder.layers.0.self_attention.gate.weight"


def use(reader, source, dest, **options):
    if reader == "inference":
        return InferenceModel(source, **options)
    if reader == "quantize":
        return quantize_checkpoint(source, dest, list(range(256)) * 5, QuantizeOptions("w8a8"), **options)
    return export_checkpoint(source, dest, reader, **options)


def save_with(folder, *names, **settings):
    extra = {name: torch.ones(3) for name in names}
    save_model(folder, ByteTokenizer(), edit=lambda weights: weights.update(extra), **MODEL | settings)
    return folder


def save_run(folder, flags, **settings):
    """A checkpoint that records `flags` as its run's."""
    first = Checkpoint(save_with(folder / "first", **settings))
    shards = [Shard(name, info.shape, Box.whole(info.shape), first.read(name)) for name, info in first.tensors.items()]
    with CheckpointWriter(folder / "run", 0) as writer:
        writer.write_file(0, shards)
        metadata = first.metadata | {"settings": flags}
        return writer.commit(metadata, extras=lambda path: ByteTokenizer().save(path / TOKENIZER_FOLDER))


@pytest.fixture(autouse=True)
def no_plot(monkeypatch):
    monkeypatch.setattr("megatron_lite.quantization.report.Report.draw", lambda *_: None)


@pytest.mark.parametrize("reader", [*WRITERS, "inference"])
def test_tensors_that_the_model_lacks_are_refused_until_the_user_leaves_them_out(reader, tmp_path):
    source, dest = save_with(tmp_path / "saved", STRAY, "head.weight"), tmp_path / "out"
    with pytest.raises(UserError, match=rf"{STRAY}, head\.weight.*--leave-out"):
        use(reader, source, dest)
    with pytest.raises(UserError, match=rf"no place for: {STRAY}\. "):
        use(reader, source, dest, leave_out=["head.*"])
    assert not dest.exists()
    with pytest.warns(UserWarning) as notices:
        use(reader, source, dest, leave_out=["head.*", STRAY])
    assert str(notices[0].message) == f"Left out, as --leave-out asks: {STRAY}, head.weight."


def test_the_command_names_a_few_of_many_tensors_and_its_advice_works(tmp_path, capsys):
    source = save_with(tmp_path / "saved", *(f"head.{number}.weight" for number in range(500)))
    command = ["export", str(source), str(tmp_path / "out"), "--format", "hf"]
    assert main(command) == 2
    message = capsys.readouterr().err
    assert "and 492 more" in message and "--leave-out 'head.*'" in message and len(message) < 600
    assert main([*command, "--leave-out", "head.*", "--leave-out", "output_layer.*"]) == 0
    assert "--leave-out output_layer.* changes nothing" in capsys.readouterr().err


def test_optimizer_state_is_listed_only_without_its_weight():
    stored = ["a", "b", "optimizer.exp_avg.a", "optimizer.exp_avg.b", "optimizer.exp_avg.c", "optimizer.d"]
    assert unexpected_tensors(stored, {"a"}) == ["b", "optimizer.d", "optimizer.exp_avg.c"]


def test_reshard_keeps_such_tensors_and_inspect_lists_them(tmp_path, capsys):
    resharded = reshard_checkpoint(save_with(tmp_path / "saved", STRAY), tmp_path / "out", JobConfig(), 2)
    assert torch.equal(Checkpoint(resharded).read(STRAY), torch.ones(3))
    assert describe_checkpoint(resharded)["unexpected_tensors"] == [STRAY]
    assert main(["inspect", str(resharded)]) == 0
    assert f"no place for {STRAY}" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["logit_cap", "lora_cap", "moe_cap"])
@pytest.mark.parametrize("writer", WRITERS)
def test_a_new_architecture_setting_is_refused_unless_it_is_neutral(writer, name, tmp_path, monkeypatch):
    all_settings()  # Cached, so that later tests do not see the new setting.
    (new,) = fields(make_dataclass("New", [(name, float, option(0.0, "Caps something.", kind="architecture"))]))
    monkeypatch.setitem(TransformerConfig.__dataclass_fields__, name, new)
    monkeypatch.setattr(TransformerConfig, name, 30.0, raising=False)
    head_of = HeadSpec.of  # A setting has an effect only through the specs.
    monkeypatch.setattr(HeadSpec, "of", lambda model: replace(head_of(model), softcap=getattr(model, name) or None))
    monkeypatch.setattr("megatron_lite.architecture.model._trees", {})
    capped = save_with(tmp_path / "capped")
    monkeypatch.setattr(TransformerConfig, name, 0.0)
    with pytest.raises(UserError, match=name.replace("_", "[-_]")):
        use(writer, capped, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    if name == "logit_cap":
        use(writer, save_with(tmp_path / "neutral"), tmp_path / "out")
        assert (tmp_path / "out").exists()


@pytest.mark.parametrize(("trained", "expected"), [(1024, 1024), (64, 256)])
def test_every_format_states_the_length_that_the_run_trained_at(trained, expected, tmp_path):
    source = save_run(tmp_path, {"--seq-length": trained})
    for writer in WRITERS:
        if writer != "peft":
            use(writer, source, tmp_path / writer)
    for folder in ("hf", "quantize", "turbomind/triton_models/tokenizer"):
        assert json.loads((tmp_path / folder / "config.json").read_text())["max_position_embeddings"] == expected
    assert gguf.GGUFReader(tmp_path / "gguf").fields["llama.context_length"].contents() == expected
    assert f"session_len = {expected + 8}\n" in (tmp_path / "turbomind/triton_models/weights/config.ini").read_text()
    assert open_source(tmp_path / "megatron").config.max_position_embeddings == expected


def test_an_adapter_says_that_its_base_keeps_the_old_length(tmp_path):
    with pytest.warns(UserWarning) as notices:
        use("peft", save_run(tmp_path, {"--seq-length": 1024}), tmp_path / "out")
    assert str(notices[-1].message).endswith("max_position_embeddings: 1024")


def test_a_window_that_the_longer_run_felt_is_not_dropped(tmp_path):
    with pytest.raises(UserError, match="window_size"):
        use("gguf", save_run(tmp_path, {"--seq-length": 1024}, window_size=(255, 0)), tmp_path / "out")


def test_a_position_table_keeps_its_length(tmp_path):
    use("hf", save_run(tmp_path, {"--seq-length": 1024}, **GPT2 | {"num_query_groups": 1}), tmp_path / "out")
    assert json.loads((tmp_path / "out" / "config.json").read_text())["n_positions"] == 256


def test_narrow_inference_keeps_the_runs_wide_residual_stream(tmp_path):
    model = InferenceModel(save_run(tmp_path, {"--fp32-residual-connection": True}), dtype="bfloat16")
    (logits,) = model.run(torch.tensor([[[1, 2, 3]]]), lambda _, __, hidden: hidden)
    assert model.config.fp32_residual_connection and logits.isfinite().all()


@pytest.mark.parametrize("words", ["eval saved --text text --seq-length 8", "generate saved --prompt a"])
def test_eval_and_generate_take_the_flag_that_their_refusal_names(words, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_with(tmp_path / "saved", "head.weight")
    (tmp_path / "text").write_text("High tide at noon.")
    assert main(words.split()) == 2
    assert "--leave-out head.weight" in capsys.readouterr().err
    assert main([*words.split(), "--leave-out", "head.weight"]) == 0
    assert capsys.readouterr().err.count("note: Left out") == 1
