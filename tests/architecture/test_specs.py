"""Flags make a tree of specs, and a checkpoint records no more than it must."""

import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_lite.architecture.differences import differing_settings
from megatron_lite.architecture.model import model_spec
from megatron_lite.architecture.shrinking import keep_each_sort_of_layer, narrow
from megatron_lite.config import validate_job, validate_model
from megatron_lite.errors import ConfigError
from megatron_lite.layout import Layout
from megatron_lite.models import logical_tensors
from megatron_lite.models.stored import Metadata
from tests import jobs
from tests.jobs import LLAMA, MOE, PLUGINS, layout


def model(*flags):
    return jobs.job(LLAMA, *flags).model


def attentions(*flags):
    return [layer.mixer.sublayer for layer in model_spec(model("--num-layers 6", *flags)).layers]


def test_periods_count_layers_from_one_as_in_megatron_lm():
    windows = [spec.window for spec in attentions("--window-size 4,0 --window-attn-skip-freq 3")]
    assert windows == [4, 4, None, 4, 4, None]
    assert [spec.rotary is None for spec in attentions("--no-rope-freq 4")] == [False] * 3 + [True, False, False]


def test_layers_with_a_window_can_have_their_own_rope():
    flags = "--window-size 4,0 --window-attn-skip-freq 2 --rotary-base 10000 --rope-scaling-type linear"
    local, whole, *_ = attentions(flags, "--window-rotary-base 100 --no-window-rope-scaling")
    assert local.rotary.frequencies == (1, 0.1) and whole.rotary.frequencies == (1 / 8, 0.01 / 8)


@pytest.mark.parametrize(
    ("placement", "norms"),
    [
        ("pre", ["input", "pre_mlp"]),
        ("post", ["post_attention", "post_mlp"]),
        ("sandwich", ["input", "post_attention", "pre_mlp", "post_mlp"]),
    ],
)
def test_norm_placement_decides_which_norms_a_layer_has(placement, norms):
    names = [part.name for part in logical_tensors(model(f"--norm-placement {placement}"))]
    assert [name for name in names if ".0." in name and "layernorm" in name] == [
        f"decoder.layers.0.{norm}_layernorm.weight" for norm in norms
    ]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("--mixer attention --feed-forward mlp", ""),
        ("--num-experts 4 --feed-forward moe mlp moe", "--num-experts 4 --moe-layer-freq 2"),
        ("--window-size 3,0 --window-attn-skip-freq 2", "--window-size 3,0 --window-attn-skip-freq [1,0,1]"),
        ("--softmax-scale 0.5 --moe-router-topk 3 --yarn-beta-fast 2", ""),
    ],
)
def test_two_spellings_of_a_model_are_one_tree(one, other):
    assert model_spec(model(one)) == model_spec(model(other)) and not differing_settings(model(one), model(other))


def test_a_difference_is_blamed_on_the_settings_that_cause_it():
    other = model("--norm-placement post --moe-router-topk 3 --num-experts 4 --yarn-beta-fast 2")
    assert differing_settings(model(), other) == ["num_moe_experts", "norm_placement"]


def test_released_flags_record_only_the_settings_that_the_first_release_knows():
    manifest = Path(__file__).parents[1] / "release/version_1/iter_0000003/manifest.json"
    released = json.loads(manifest.read_text())["metadata"]["architecture"]
    assert Metadata(jobs.job(MOE).model.architecture()).to_json()["architecture"].keys() == released.keys()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--mixer nothing", "'nothing', which is not registered. Pass --plugin"),
        ("--mixer attention attention", "--mixer has 2 names. Give one, or one for each of the 3 layers"),
        ("--feed-forward moe", "give --num-experts"),
        ("--num-experts 4 --feed-forward mlp", "names no layer with experts"),
        ("--num-experts 4 --feed-forward moe --moe-layer-freq 2", "Keep one"),
        ("--window-attn-skip-freq 2", "no effect without --window-size"),
        ("--window-size 3,0 --window-attn-skip-freq [1,0]", "one 0 or 1 for each of the 3 layers"),
        ("--no-rope-freq 0", "a positive period"),
        ("--qk-norm-across-heads", "no effect without --qk-layernorm"),
        ("--moe-shared-expert-gate", "no effect without --num-experts"),
        ("--norm-placement post --apply-residual-connection-post-layernorm", "has none there"),
        (f"{PLUGINS} --gate-bias 1", "a setting of the mixer gated_attention, which no layer has"),
        (f"{PLUGINS} --mixer convolution --conv-taps 0", "--conv-taps is 0, but it must be at least 1"),
        (f"{PLUGINS} --mixer running_mean {layout(cp=2)}", "cannot be split over CP, but --context-parallel-size is 2"),
        (f"{PLUGINS} --mixer running_mean {layout(tp=2, sp=True)}", "cannot be split over SP"),
    ],
)
def test_a_mistake_is_refused_by_the_validator(flags, message):
    with pytest.raises(ConfigError, match=message):
        validate_job(jobs.job(LLAMA, flags), None)


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.tuples(*[st.integers(0, 1)] * 4), min_size=1, max_size=20), st.integers(1, 4))
def test_a_shrunk_model_keeps_every_sort_of_layer(layers, least):
    gated, moe, windows, no_rope = ("[" + ",".join(map(str, column)) + "]" for column in zip(*layers, strict=True))
    mixers = " ".join("gated_attention" if flag else "attention" for flag in json.loads(gated))
    config = model(
        f"{PLUGINS} --num-layers {len(layers)} --mixer {mixers} --num-experts 4 --moe-layer-freq {moe}",
        f"--window-size 3,0 --window-attn-skip-freq {windows} --no-rope-freq {no_rope}",
    )
    before = set(model_spec(config).layers)
    keep_each_sort_of_layer(config, least)
    validate_model(config, Layout())
    assert set(model_spec(config).layers) == before
    assert config.num_layers == max(len(before), min(least, len(layers)))


@pytest.mark.parametrize(
    "flags",
    [
        "--preset deepseek-v3",
        "--preset glm-4.5",
        "--preset gpt-oss-20b",
        "--preset qwen3-next-80b",
        "--preset llama3-8b --num-layers 5 --window-size 3,0 --window-attn-skip-freq 2 --mtp-num-layers 1",
    ],
)
def test_a_shrunk_preset_is_valid_and_keeps_its_multi_token_prediction(flags):
    config = jobs.job(flags).model
    before = model_spec(config)
    keep_each_sort_of_layer(config, 2)
    assert set(model_spec(config).layers) == set(before.layers) and model_spec(config).mtp == before.mtp
    layout = Layout.fit(2, tp=2)
    narrow(config, layout, 32)
    validate_model(config, layout)
