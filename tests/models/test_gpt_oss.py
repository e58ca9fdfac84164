"""gpt-oss from end to end. tests/convert/huggingface compares its logits, gradients and text with `transformers`."""

import re
import warnings

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file

from megatron_lite.architecture.model import model_spec
from megatron_lite.config import validate_job
from megatron_lite.convert import import_checkpoint
from megatron_lite.convert.huggingface.config_file import ConfigFile
from megatron_lite.convert.huggingface.families import all_families
from megatron_lite.convert.huggingface.keys import sort_keys
from megatron_lite.errors import ConfigError, UserError
from megatron_lite.models import logical_tensors
from megatron_lite.quantization import QuantizeOptions, quantize_checkpoint, shift_and_smooth
from megatron_lite.testing import assert_matches_single_process
from megatron_lite.training import Engine
from tests import jobs
from tests.checkpoints import on_models, random_checkpoint
from tests.convert.engine_models import export
from tests.convert.huggingface import hf_models as hf
from tests.convert.huggingface.test_mxfp4 import random_packed
from tests.jobs import GPT_OSS, LLAMA, NO_DROPOUT, PACKED, ZERO, layout

SELECTIVE = "--recompute-activations --recompute-modules"


# Layouts


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param(f"{layout(tp=2)} --moe-aux-loss-coeff 1 --clip-grad 0.01", id="biases under TP and ETP, no SP"),
        pytest.param(f"{layout(tp=4, ep=2, etp=2, sp=True)} {ZERO}", id="fewer KV heads than ranks"),
        pytest.param(f"{layout(cp=4, ep=2)} {NO_DROPOUT} {SELECTIVE} core_attn moe_act", id="a sink counts once in CP"),
        pytest.param(f"{layout(cp=2)} {NO_DROPOUT} {PACKED} --recompute-granularity full", id="packed CP"),
        pytest.param(f"{layout(pp=2)} --pipeline-schedule zero-bubble {SELECTIVE} layernorm moe", id="zero-bubble"),
        pytest.param(f"{layout(tp=2)} --lora-rank 2 --lora-target-modules linear_fc1 linear_qkv router", id="LoRA"),
    ],
)
def test_a_layout_matches_one_process(flags):
    assert_matches_single_process(f"{GPT_OSS} --num-layers 2 --global-batch-size 2 {flags}", steps=2)


def test_a_run_resumes_in_another_layout(tmp_path):
    def first_steps(engine):
        engine.train_step(jobs.batch())
        engine.save(tmp_path)
        engine.train_step(jobs.batch(seed=1))
        return engine.weights()

    def resume(engine):
        engine.load(tmp_path)
        engine.train_step(jobs.batch(seed=1))
        return engine.weights()

    flags = f"{GPT_OSS} --num-layers 2"
    unbroken = jobs.on_engines(jobs.job(flags, layout(tp=2, sp=True)), first_steps)[0]
    resumed = jobs.on_engines(jobs.job(flags, layout(pp=2, cp=2, ep=2), ZERO), resume)[0]
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=1e-9)
    sinks = torch.cat([tensor for name, tensor in resumed.items() if name.endswith("softmax_offset")])
    assert len(sinks.unique()) == 8


@pytest.mark.parametrize("cp", [1, 2])
def test_packed_documents_train_as_they_would_alone(cp):
    alone = jobs.batch(size=2, length=8)
    packed = {key: ids.reshape(1, 16) for key, ids in alone.items()}
    packed |= {"document_ids": np.arange(16)[None] // 8, "position_ids": np.arange(16)[None] % 8}

    def gradients(batch, *flags):
        def compute(engine):
            engine.compute_gradients(batch)
            return engine.gradients()

        return jobs.on_engines(jobs.job(GPT_OSS, NO_DROPOUT, "--max-position-embeddings 16", *flags), compute)[0]

    expected = gradients(alone, "--seq-length 8 --global-batch-size 2")
    actual = gradients(packed, "--global-batch-size 1", layout(cp=cp))
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-11)


def test_off_by_one_is_a_sink_of_zero(tmp_path):
    def zero_sinks(name, tensor):
        if name.endswith("softmax_offset"):
            tensor.zero_()

    learned = Engine.from_checkpoint(random_checkpoint(tmp_path, GPT_OSS, edit=zero_sinks), jobs.job(GPT_OSS))
    weights = learned.weights()
    losses = {}
    for kind in ("off-by-one", "vanilla"):
        engine = Engine(jobs.job(GPT_OSS, f"--softmax-type {kind}"))
        engine.state.edit_weights(lambda shard: shard.tensor.copy_(weights[shard.name][shard.box.slices]))
        losses[kind] = engine.eval_step(jobs.batch()).loss
    assert losses["off-by-one"] == learned.eval_step(jobs.batch()).loss != losses["vanilla"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--activation-func-clamp-value 7", "has no effect without a gated MLP"),
        ("--glu-linear-offset 1", "has no effect without a gated MLP"),
        ("--add-router-bias", "has no effect without --num-experts"),
        ("--no-yarn-correction-range-round-to-int", "has no effect without RoPE with --rope-scaling-type yarn"),
        ("--softmax-type learnable --mixer gated_delta_net", "the mixer attention, which no layer has"),
    ],
)
def test_a_flag_that_would_do_nothing_is_refused(flags, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        validate_job(jobs.job(jobs.GPT, flags), None)


# Hugging Face


@pytest.mark.parametrize(("size", "layers", "experts"), [("20b", 24, 32), ("120b", 36, 128)])
def test_a_preset_is_the_published_model(size, layers, experts):
    theirs = transformers.GptOssConfig(num_hidden_layers=layers, num_local_experts=experts)
    values = theirs.to_dict() | {"experts_per_token": 4, "initial_context_length": 4096}
    family = all_families()["gpt_oss"]
    with warnings.catch_warnings(action="error"):
        published = family.read(ConfigFile(values, "config.json"))
    assert not any(vars(sort_keys(values, family, published)).values())
    preset = jobs.job(f"--preset gpt-oss-{size}").model
    assert model_spec(preset) == model_spec(published)
    with torch.device("meta"):
        parameters = transformers.GptOssForCausalLM(theirs).num_parameters()
    assert sum(np.prod(part.shape) for part in logical_tensors(preset)) == parameters


def test_a_model_from_flags_exports_as_gpt_oss(tmp_path):
    saved = hf.saved_from_scratch(tmp_path / "saved", GPT_OSS, "--max-position-embeddings 128")
    loaded = hf.load(hf.export(saved, tmp_path / "exported"))
    assert loaded.config.model_type == "gpt_oss"
    hf.assert_same_logits(hf.their_logits(loaded), hf.on_checkpoint(saved))


def test_an_mxfp4_model_imports_as_transformers_dequantises_it(tmp_path):
    source = tmp_path / "source"
    hf.random_model("gpt_oss", hidden_size=64, intermediate_size=32).bfloat16().save_pretrained(source)
    tensors = hf.tensors_in(source)
    for name in [name for name in tensors if name.endswith("_proj")]:
        tensors |= random_packed(name, *tensors.pop(name).shape)
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    hf.edit_config(source, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.bfloat16, quantization_config=transformers.Mxfp4Config(dequantize=True)
    )

    exported = hf.export(import_checkpoint(source, tmp_path / "imported"), tmp_path / "exported")
    assert not hasattr(hf.load(exported).config, "quantization_config")
    hf.assert_same_bits(hf.tensors_in(exported), {name: x.bfloat16() for name, x in theirs.state_dict().items()})


@pytest.mark.parametrize("key", ["swiglu_alpha", "hidden_act"])
def test_another_activation_is_refused(key):
    values = {key: {"swiglu_alpha": 1.0, "hidden_act": "relu"}[key]}
    with pytest.raises(ConfigError, match=key):
        all_families()["gpt_oss"].read(ConfigFile(values, "config.json"))


# Other formats


@pytest.mark.parametrize("format", ["gguf", "turbomind", "megatron"])
@pytest.mark.parametrize(
    ("flags", "setting"),
    [
        (f"{LLAMA} --softmax-type off-by-one", "softmax_type"),
        (f"{LLAMA} --activation-func-clamp-value 7", "activation_func_clamp_value"),
        (f"{LLAMA} --glu-linear-offset 1", "glu_linear_offset"),
        (f"{LLAMA} --quick-geglu", "quick_gelu"),
        (f"{jobs.MOE} --add-router-bias", "add_router_bias"),
        (f"{LLAMA} --rope-scaling-type yarn --no-yarn-correction-range-round-to-int", "round_to_int"),
    ],
    ids=["sinks", "clamp", "offset", "activation", "router", "yarn"],
)
def test_other_formats_refuse_each_setting_by_name(flags, setting, format, tmp_path):
    with pytest.raises(UserError, match=setting):
        export(random_checkpoint(tmp_path / "saved", flags, "--num-layers 1"), tmp_path / "out", format)
    assert not (tmp_path / "out").exists()


def test_quantize_refuses_the_family_by_name(tmp_path):
    saved = random_checkpoint(tmp_path / "saved", GPT_OSS, "--hidden-size 32 --ffn-hidden-size 32")
    tokens = jobs.batch(size=1, length=640)["tokens"][0].tolist()
    with pytest.raises(ConfigError, match="cannot hold this gpt_oss model"):
        quantize_checkpoint(saved, tmp_path / "out", tokens, QuantizeOptions("w4a16", seq_length=32))
    assert not (tmp_path / "out").exists()


def test_smoothing_moves_nothing_through_a_sink_or_a_clamp(tmp_path):
    ids = torch.as_tensor(jobs.batch()["tokens"])

    def smooth(model):
        before = model.chunk(ids)
        shift_and_smooth(model.chunk, ids)
        torch.testing.assert_close(model.chunk(ids), before, rtol=0, atol=1e-9)

    on_models(random_checkpoint(tmp_path, GPT_OSS), smooth)
