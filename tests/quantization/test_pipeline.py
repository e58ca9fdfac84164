import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from megatron_lite.cli import main
from megatron_lite.comm import FakeProcessGroup, ParallelContext
from megatron_lite.convert.compressed.schemes import SCHEMES, Grid
from megatron_lite.convert.export import export_checkpoint
from megatron_lite.convert.export_options import ExportOptions
from megatron_lite.data import ByteTokenizer
from megatron_lite.errors import ConfigError
from megatron_lite.inference import InferenceModel
from megatron_lite.layout import Layout
from megatron_lite.quantization import QuantizeOptions, quantize_checkpoint, shift_and_smooth
from megatron_lite.quantization.rounding import quantize_weight, round_to_nearest
from megatron_lite.testing import run_ranks
from tests.checkpoints import random_checkpoint
from tests.jobs import GPT, LLAMA, MOE

SIZE = "--num-layers 2 --hidden-size 64 --ffn-hidden-size 128 --moe-ffn-hidden-size 64 --vocab-size 257"
MODELS = {
    "gpt2": f"{GPT} --openai-gelu",
    "llama": f"{LLAMA} --rotary-interleaved --apply-layernorm-1p",
    "mixtral": MOE,
}
TOKENS = np.random.default_rng(0).integers(257, size=1500).tolist()
SCORED = np.random.default_rng(1).integers(257, size=512 * 32 + 1).tolist()


def shrink(name, tensor):
    if tensor.dim() == 2:
        tensor *= 0.3


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {
        name: random_checkpoint(folder / name, flags, SIZE, tokenizer=ByteTokenizer(), edit=shrink)
        for name, flags in MODELS.items()
    }


def quantize(source, dest, scheme, tp=1, **options):
    def rank(world):
        context, settings = ParallelContext(Layout(tp=tp, etp=tp), world), QuantizeOptions(scheme, **options)
        return quantize_checkpoint(source, dest, TOKENS, settings, eval_tokens=SCORED, context=context)

    return run_ranks(rank, tp)[0]


@pytest.fixture(autouse=True)
def no_plot(monkeypatch, request):
    if "command" not in request.node.name:
        monkeypatch.setattr("megatron_lite.quantization.report.Report.draw", lambda *_: None)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("name", MODELS)
def test_transformers_loads_the_folder_and_gives_our_perplexity(checkpoints, tmp_path, name, scheme):
    report = quantize(checkpoints[name], tmp_path / "out", scheme, eval_tokens=len(SCORED))
    model, info = AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(info.values())
    windows = torch.tensor(SCORED).unfold(0, 33, 32)
    with torch.no_grad():
        loss = torch.nn.functional.cross_entropy(model(windows[:, :-1]).logits.flatten(0, 1), windows[:, 1:].flatten())
    # Each token's largest activation lies exactly between two codes, and their last bit decides which it gets.
    # Over this many tokens, that moves the perplexity by about 2e-4.
    assert math.exp(loss) == pytest.approx(report.perplexity_after, rel=1e-3 if SCHEMES[scheme].activations else 1e-5)
    assert 0 < report.layers[0].own_error <= report.layers[1].total_error < 0.5


@pytest.mark.parametrize(("name", "scheme"), [("gpt2", "w8a8-static"), ("llama", "w4a16"), ("mixtral", "w8a8")])
def test_the_files_do_not_depend_on_the_layout(checkpoints, tmp_path, name, scheme):
    reports = [quantize(checkpoints[name], tmp_path / str(tp), scheme, tp) for tp in (1, 4)]
    torch.testing.assert_close(
        *(load_file(tmp_path / f"{tp}/model.safetensors") for tp in (1, 4)), rtol=1e-6, atol=1e-7
    )
    assert reports[0].perplexity_after == pytest.approx(reports[1].perplexity_after, rel=1e-6)


def test_smoothing_and_then_shift_each_cut_the_error_of_offset_outliers(tmp_path):
    def outliers(name, tensor):
        shrink(name, tensor)
        if name.endswith("layernorm.bias"):
            tensor[:4] += 40
        if ".linear_qkv." in name and name.endswith("weight"):
            tensor *= 0.3

    source = random_checkpoint(tmp_path / "model", MODELS["gpt2"], SIZE, edit=outliers)
    plain, smoothed, shifted = (
        quantize(source, tmp_path / str(n), "w8a8-static", smooth=n > 0, shift=n > 1).layers[0].own_error
        for n in range(3)
    )
    assert shifted < smoothed < plain / 1.5


def test_compensation_is_the_optimal_update_and_beats_plain_rounding():
    generator = torch.Generator().manual_seed(0)
    mix, x, weight = (torch.randn(n, 96, generator=generator, dtype=torch.float64) for n in (96, 400, 7))
    x, grid = x @ mix, Grid(4, "group", group_size=32)
    gram = x.T @ x
    found = quantize_weight(weight, gram, grid, torch.float64, FakeProcessGroup())
    assert (x @ (found.values() - weight).T).norm() < 0.8 * (x @ (round_to_nearest(weight, grid) - weight).T).norm()

    # The definition: before each column is rounded, solve for the best values of all that are still free.
    energy = gram.diagonal() + 1e-6 * gram.diagonal().mean()
    damped, order = gram + torch.diag(1.02 * energy - gram.diagonal()), energy.argsort(descending=True)
    for count in (1, 64, 65, 95):
        done, free = order[:count], order[count:]
        errors = (found.values() - weight)[:, done]
        best = weight[:, free[0]] - torch.linalg.solve(damped[free][:, free], damped[free][:, done] @ errors.T)[0]
        assert torch.equal(found.codes[:, free[0]], grid.codes(best / found.scales[:, free[0] // 32]))


def test_the_command_reports_and_plots(checkpoints, tmp_path, capsys):
    (tmp_path / "text").write_bytes(Path(json.__file__).read_bytes()[:3000])
    words = [checkpoints["llama"], tmp_path / "out", "--scheme", "w4a16", "--calibration-text", tmp_path / "text"]
    assert main(["quantize", *map(str, words)]) == 0
    printed = capsys.readouterr().out
    assert "No shift before linear_qkv (2): input_layernorm has no bias." in printed
    assert "w4a16 in groups of 64" in printed
    assert len(json.loads((tmp_path / "out/quantization_report.json").read_text())["layers"]) == 2
    assert (tmp_path / "out/channel_ranges.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("flags", "text", "message"),
    [
        (LLAMA, "Too little.", "11 token(s), too few"),
        (f"{LLAMA} --ffn-hidden-size 80", "text " * 200, "80 input channels, which no group size of 128, 64, 32"),
        (f"{LLAMA} --normalization LayerNorm", "text " * 200, "No Hugging Face family"),
    ],
)
def test_what_cannot_be_quantised_is_one_message_and_no_output(tmp_path, capsys, flags, text, message):
    source = random_checkpoint(tmp_path / "model", LLAMA, SIZE, flags.removeprefix(LLAMA), tokenizer=ByteTokenizer())
    (tmp_path / "text").write_text(text)
    words = [source, tmp_path / "out", "--scheme", "w4a16", "--calibration-text", tmp_path / "text"]
    assert main(["quantize", *map(str, words)]) == 2
    assert message in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "text"]


@pytest.fixture(scope="module")
def int4(tmp_path_factory):
    """A quantised folder, and a float checkpoint of the same values."""
    folder = tmp_path_factory.mktemp("int4")
    flags = "--num-layers 1 --hidden-size 256 --num-attention-heads 2 --ffn-hidden-size 512 --vocab-size 257"
    source = random_checkpoint(folder / "model", LLAMA, flags, edit=shrink)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("megatron_lite.quantization.report.Report.draw", lambda *_: None)
        quantize(source, folder / "int4", "w4a16", dtype="float16")
    model = AutoModelForCausalLM.from_pretrained(folder / "int4", dtype=torch.float32)
    model(torch.zeros(1, 1, dtype=torch.int64))  # It unpacks its weights on first use.
    del model.config.quantization_config
    plain = AutoModelForCausalLM.from_config(model.config)
    plain.load_state_dict({name: model.state_dict()[name] for name in plain.state_dict()})
    plain.save_pretrained(folder / "hf")
    assert main(["import", str(folder / "hf"), str(folder / "float")]) == 0
    return folder


def read_int4(stem, layout, rows):
    words = np.fromfile(f"{stem}.qweight", "<u4")
    codes = (words[:, None] >> np.arange(0, 32, 4) & 15).reshape(rows, -1)
    if layout == "B":
        scales, zeros = (np.fromfile(f"{stem}.{part}", "<f2").reshape(rows // 128, -1) for part in ("scales", "zeros"))
    else:
        order = np.arange(codes.size).reshape(rows // 32, 2, 2, 4, 2, -1, 2, 2, 8).transpose(0, 5, 8, 3, 1, 6, 4, 2, 7)
        codes = codes.ravel()[order.ravel().argsort()].reshape(rows, -1)
        pairs = np.fromfile(f"{stem}.scales_zeros", "<f2").reshape(rows // 128, -1, 2)
        zeros, scales = pairs[..., 0] - 64, pairs[..., 1]
    return ((codes - zeros.repeat(128, 0)) * scales.repeat(128, 0)).astype("<f2")


@pytest.mark.parametrize("layout", ["A", "B"])
def test_turbominds_int4_files_decode_to_the_float_export_of_what_transformers_unpacks(int4, tmp_path, layout):
    options = ExportOptions(tensor_model_parallel_size=2, turbomind_layout=layout)
    packed, plain = (
        export_checkpoint(int4 / name, tmp_path / name, "turbomind", options) / "triton_models/weights"
        for name in ("int4", "float")
    )

    def floats(name, rows):
        return np.fromfile(plain / f"layers.0.{name}.1.weight", "<f2").reshape(rows, -1)

    expected = {"attention.w_qkv": 256, "attention.wo": 128, "feed_forward.w2": 256}
    expected = {name: floats(name, rows) for name, rows in expected.items()}
    gate, up = floats("feed_forward.w1", 256), floats("feed_forward.w3", 256)
    fused = {"feed_forward.w13": np.stack([gate, up], -1).reshape(256, -1)}
    for name, weight in (
        expected | (fused if layout == "A" else {"feed_forward.w1": gate, "feed_forward.w3": up})
    ).items():
        assert np.array_equal(read_int4(packed / f"layers.0.{name}.1", layout, len(weight)), weight), name
    assert (packed / "norm.weight").read_bytes() == (plain / "norm.weight").read_bytes()
    if layout == "A":
        assert "weight_type = int4" in (packed / "config.ini").read_text()
    else:
        assert yaml.safe_load((packed / "config.yaml").read_text())["model_config"]["group_size"] == 128


def test_a_quantised_folder_is_refused_where_it_cannot_go(int4, checkpoints, tmp_path):
    with pytest.raises(ConfigError, match="--format gguf cannot hold"):
        export_checkpoint(int4 / "int4", tmp_path / "out", "gguf")
    quantize(checkpoints["llama"], tmp_path / "int8", "w8a8")
    with pytest.raises(ConfigError, match="--scheme w4a16"):
        export_checkpoint(tmp_path / "int8", tmp_path / "out", "turbomind")


def test_fp8_experts_have_the_activation_scheme_that_vllm_needs(checkpoints, tmp_path):
    report = quantize(checkpoints["mixtral"], tmp_path / "out", "fp8")
    settings = json.loads((tmp_path / "out" / "config.json").read_text())["quantization_config"]
    (group,) = settings["config_groups"].values()
    assert group["input_activations"].items() >= {"type": "float", "strategy": "token", "dynamic": True}.items()
    assert any(note.startswith("vLLM rounds the inputs too") for note in report.notes)


def test_a_gpt2_written_as_an_opt_names_the_reader_that_drops_its_activation(checkpoints, tmp_path):
    assert "SGLang applies no activation" in quantize(checkpoints["gpt2"], tmp_path / "out", "w8a8").notes[-1]


def test_an_unknown_dtype_or_scheme_is_refused_by_name(checkpoints, tmp_path):
    with pytest.raises(ConfigError, match=r"no --dtype bf16\. Choose from .*bfloat16"):
        quantize_checkpoint(checkpoints["llama"], tmp_path / "out", TOKENS, QuantizeOptions("w8a8", dtype="bf16"))
    with pytest.raises(ConfigError, match="no --scheme int8"):
        shift_and_smooth(InferenceModel(checkpoints["llama"]).chunk, torch.tensor([TOKENS[:8]]), "int8")
