"""What is peculiar to DeepSeek-V3's relatives. test_families.py and test_training.py have what all families share."""

import copy
import itertools
import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file

from megatron_lite.architecture.model import model_spec
from megatron_lite.config import parse_job
from megatron_lite.convert import ExportOptions, export_checkpoint, import_checkpoint
from megatron_lite.convert.huggingface import open_source
from megatron_lite.convert.huggingface.config_file import ConfigFile
from megatron_lite.convert.huggingface.families import all_families
from megatron_lite.convert.huggingface.quantized import split_quantization
from megatron_lite.convert.huggingface.weight_files import find_tensors
from megatron_lite.errors import CheckpointError, ConfigError, UserError
from megatron_lite.inference import InferenceModel, generate
from megatron_lite.layout import Box
from megatron_lite.models import count_parameters
from megatron_lite.quantization import QuantizeOptions, quantize_checkpoint
from megatron_lite.training import Engine
from tests import jobs
from tests.convert.huggingface import hf_models as hf
from tests.convert.lora_models import DENSE, assert_loads_whole, tuned

BLOCK = (4, 6)
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": list(BLOCK)}
# Keys of the published DeepSeek-V3 and Kimi K2 that the class in transformers lacks.
PUBLISHED = {
    "auto_map": {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"},
    "aux_loss_alpha": 0.001,
    "ep_size": 1,
    "moe_layer_freq": 1,
    "num_nextn_predict_layers": 1,
    "scoring_func": "sigmoid",
    "seq_aux": True,
    "topk_method": "noaux_tc",
}
PUBLISHED_YARN = {"type": "yarn", "factor": 40.0, "original_max_position_embeddings": 4096}
PUBLISHED_YARN |= {"mscale": 1.0, "mscale_all_dim": 1.0}
GLM = {"head_dim": 128, "attention_bias": True, "rope_theta": 1e6}
GLM_355B = {"hidden_size": 5120, "num_hidden_layers": 92, "intermediate_size": 12288, "first_k_dense_replace": 3}
GLM_355B |= {"n_routed_experts": 160, "moe_intermediate_size": 1536, "routed_scaling_factor": 2.5, "use_qk_norm": True}
MEGATRON_FLAGS = f"""{jobs.LLAMA} --no-group-query-attention --multi-latent-attention {jobs.LATENT} --q-lora-rank 9
    --qk-layernorm --norm-epsilon 1e-6 --num-experts 8 --moe-ffn-hidden-size 4 --moe-shared-expert-intermediate-size 4
    --moe-router-score-function sigmoid --moe-router-enable-expert-bias --moe-router-topk 4
    --moe-router-num-groups 4 --moe-router-group-topk 2 --original-max-position-embeddings 32"""


def blocks_of(shape):
    """Each block's number and its slices."""
    for row, column in itertools.product(range(0, shape[0], BLOCK[0]), range(0, shape[1], BLOCK[1])):
        yield (row // BLOCK[0], column // BLOCK[1]), (slice(row, row + BLOCK[0]), slice(column, column + BLOCK[1]))


def quantize(weight):
    """The codes, the scales, and the values that they stand for."""
    scales = torch.empty(-(-weight.shape[0] // BLOCK[0]), -(-weight.shape[1] // BLOCK[1]))
    codes, values = torch.empty_like(weight, dtype=torch.float8_e4m3fn), torch.empty_like(weight, dtype=torch.bfloat16)
    for number, block in blocks_of(weight.shape):
        scales[number] = weight[block].abs().max() / 448
        codes[block] = (weight[block] / scales[number]).to(codes.dtype)
        values[block] = codes[block].float() * scales[number]
    return codes, scales, values


def widened(folder, tensors, **settings):
    save_file(tensors, folder / "model.safetensors")
    _, dequantize = split_quantization(ConfigFile({"quantization_config": FP8 | settings}, "config.json"))
    return dequantize(find_tensors(folder))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepseek")
    hf.random_model("deepseek_v3", attention_bias=False).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def imported(source, tmp_path_factory):
    return import_checkpoint(source, tmp_path_factory.mktemp("imported") / "model")


@pytest.mark.parametrize("box", [Box.whole((9, 13)), Box((3, 5), (5, 7)), Box((8, 12), (9, 13))])
def test_any_region_of_fp8_is_multiplied_by_its_own_blocks_scale(box, tmp_path):
    codes, scales, values = quantize(torch.randn(9, 13, generator=torch.Generator().manual_seed(0)))
    (tensor,) = widened(tmp_path, {"w": codes, "w_scale_inv": scales}).values()
    assert torch.equal(tensor.read(box), values[box.slices])


@pytest.mark.parametrize(
    ("changes", "settings", "message"),
    [
        ({"w_scale_inv": None}, {}, "needs a floating-point w_scale_inv of shape"),
        ({"w_scale_inv": torch.ones(2, 2)}, {}, r"w_scale_inv of shape \[3, 3\]"),
        ({"w_scale_inv": torch.full((3, 3), torch.inf)}, {}, "not finite"),
        ({}, {"weight_block_size": None}, "only with scales by block"),
        ({}, {"activation_scheme": "static"}, "activation_scheme"),
        ({}, {"group_size": 32}, "group_size"),
    ],
)
def test_other_fp8_is_refused(changes, settings, message, tmp_path):
    codes, scales, _ = quantize(torch.ones(9, 13))
    tensors = {name: x for name, x in ({"w": codes, "w_scale_inv": scales} | changes).items() if x is not None}
    with pytest.raises((CheckpointError, ConfigError), match=message):
        widened(tmp_path, tensors, **settings)["w"].read(Box.whole((9, 13)))


@pytest.mark.parametrize("model_type", ["deepseek_v3", "kimi_k2"])
def test_a_folder_as_it_is_published_imports_and_its_code_never_runs(model_type, tmp_path):
    source = hf.export(hf.saved_from_scratch(tmp_path / "saved", MEGATRON_FLAGS, "--mtp-num-layers 1"), tmp_path / "hf")
    stored, expected = {}, {}
    for name, tensor in hf.tensors_in(source).items():
        if "_proj" in name:
            stored[name], stored[f"{name}_scale_inv"], expected[name] = quantize(tensor)
        else:
            stored[name] = expected[name] = tensor if name.endswith("correction_bias") else tensor.bfloat16()
    save_file(stored, tmp_path / "model.safetensors")
    config = json.loads((source / "config.json").read_text()) | PUBLISHED
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": model_type, "quantization_config": FP8}))
    (tmp_path / "modeling_deepseek.py").write_text("raise SystemExit('it ran')")

    with pytest.warns(UserWarning, match="own code, which is never run"):
        checkpoint = import_checkpoint(tmp_path, tmp_path / "imported")
    exported = hf.export(checkpoint, tmp_path / "exported")
    hf.assert_same_bits(hf.tensors_in(exported), expected)
    assert not {"quantization_config", "auto_map"} & json.loads((exported / "config.json").read_text()).keys()
    assert "model.layers.3.eh_proj.weight" in expected
    assert transformers.AutoConfig.from_pretrained(exported).model_type == "deepseek_v3"


@pytest.mark.parametrize(
    "changes",
    [
        {"norm_topk_prob": False},
        {"scoring_func": "softmax"},
        {"topk_method": "group_limited_greedy"},
        {"moe_layer_freq": 2},
        {"n_shared_experts": 0},
        {"topk_group": 5},
        {"num_key_value_heads": 2},
        {"head_dim": 4},
        {"rope_scaling": {"rope_type": "linear", "factor": 2.0}},
        {"auto_map": {"AutoModelForCausalLM": "modeling_mine.Mine"}},
    ],
)
def test_a_setting_that_would_change_the_model_is_refused_by_name(changes, source, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | changes))
    with pytest.raises(ConfigError, match=next(iter(changes))):
        open_source(tmp_path)


@pytest.mark.parametrize(
    "flags",
    [
        "--rope-type rope --mscale-all-dim 1",
        "--rotary-scaling-factor 4 --mscale 0.6",
        "--rotary-scaling-factor 4 --mscale 0 --mscale-all-dim 1 --moe-layer-freq 2",
    ],
)
def test_a_model_made_from_megatrons_flags_has_our_logits_in_transformers(flags, tmp_path):
    saved = hf.saved_from_scratch(tmp_path / "saved", MEGATRON_FLAGS, flags)
    hf.assert_same_logits(hf.their_logits(hf.load(hf.export(saved, tmp_path / "out"))), hf.on_checkpoint(saved))


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--moe-router-topk 3", "--moe-router-group-score-topk"), ("--norm-epsilon 1e-5", "latent-norm-epsilon")],
)
def test_what_transformers_would_compute_differently_is_not_exported(flags, message, tmp_path):
    with pytest.raises(ConfigError, match=message):
        hf.export(hf.saved_from_scratch(tmp_path / "saved", MEGATRON_FLAGS, flags), tmp_path / "out")


def test_the_balancing_bias_stays_in_fp32(source, imported, tmp_path):
    name = "model.layers.1.mlp.gate.e_score_correction_bias"
    exported = hf.tensors_in(hf.export(imported, tmp_path / "out", dtype="bfloat16"))
    assert torch.equal(exported[name], hf.tensors_in(source)[name])
    assert exported["lm_head.weight"].dtype == torch.bfloat16


def test_packed_documents_have_the_logits_that_transformers_gives_each_alone(source, imported):
    edges, seen = (0, 1, 30, 71, hf.LENGTH), []
    documents = {"document_ids": np.repeat(edges[:-1], np.diff(edges))}
    documents["position_ids"] = np.concatenate([np.arange(size) for size in np.diff(edges)])
    samples = [{"tokens": tokens, "labels": tokens, **documents} for tokens in hf.BATCH["tokens"]]

    def loss(logits, _):
        seen.append(logits)
        return logits.sum(-1)

    Engine.from_checkpoint(imported, jobs.job(hf.RUN, dtype="float32"), loss=loss).eval_step(samples)
    model, tokens = hf.load(source), torch.as_tensor(hf.BATCH["tokens"])
    with torch.no_grad():
        alone = [model(tokens[:, start:stop]).logits for start, stop in itertools.pairwise(edges)]
    hf.assert_same_logits(seen[-1], torch.cat(alone, dim=1))


def test_training_resumes_in_another_layout(imported, tmp_path):
    def two_steps(engine):
        engine.train_step(hf.BATCH)
        engine.save(tmp_path / "saved")
        engine.train_step(hf.BATCH)

    unbroken = hf.on_checkpoint(imported, two_steps, tp=2, ep=2, etp=1)
    resumed = hf.on_checkpoint(tmp_path / "saved", lambda engine: engine.train_step(hf.BATCH), resume=True, pp=2)
    hf.assert_same_logits(resumed, unbroken)


@pytest.mark.parametrize(
    ("preset", "model_type", "keys", "billions"),
    [
        ("deepseek-v3", "deepseek_v3", {"rope_scaling": PUBLISHED_YARN}, 671.0),
        ("glm-4.5", "glm4_moe", GLM | GLM_355B, 352.8),
        ("glm-4.5-air", "glm4_moe", GLM, 106.9),
    ],
)
def test_a_preset_is_the_published_model(preset, model_type, keys, billions):
    """The defaults of the classes in transformers are DeepSeek-V3's and GLM-4.5-Air's sizes."""
    ours = parse_job(["--preset", preset]).job.model
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(keys))
    assert model_spec(ours) == model_spec(all_families()[model_type].read(ConfigFile(config.to_dict(), "config")))
    assert ours.mtp_num_layers == 1
    ours.mtp_num_layers = 0  # Their model does not hold it.
    with torch.device("meta"):
        theirs = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    assert count_parameters(ours) == theirs
    assert round(theirs / 1e9, 1) == billions


def test_peft_gives_our_logits_and_generation_uses_the_adapters(source, tmp_path):
    saved = tuned(source, tmp_path / "tuned", f"--lora-target-modules {DENSE}")
    ours, base = hf.on_checkpoint(saved), hf.load(source)
    assert (hf.their_logits(base) - ours).abs().max() > 0.01
    adapted = assert_loads_whole(base, export_checkpoint(saved, tmp_path / "adapter", "peft", ExportOptions()))
    hf.assert_same_logits(hf.their_logits(adapted), ours)
    prompt = torch.as_tensor(hf.BATCH["tokens"][:1, :7])
    theirs = adapted.generate(input_ids=prompt, max_new_tokens=8, do_sample=False)[0, 7:].tolist()
    assert list(generate(InferenceModel(saved), prompt[0].tolist(), 8)) == theirs


@pytest.mark.parametrize("format", ["gguf", "turbomind", "megatron", "quantize"])
def test_what_lacks_latent_attention_refuses_it_by_name(format, imported, tmp_path):
    with pytest.raises(UserError, match="latent_attention"):
        if format == "quantize":
            quantize_checkpoint(imported, tmp_path / "out", [1] * 64, QuantizeOptions("w8a8", seq_length=16))
        else:
            export_checkpoint(imported, tmp_path / "out", format, ExportOptions())
    assert not (tmp_path / "out").exists()
