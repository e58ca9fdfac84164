"""Megatron-LM's flags that stand for other settings here."""

import math

import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

from megatron_lite.architecture.rotary import rotary_spec
from megatron_lite.config import parse_job, plan_pipeline
from megatron_lite.config.pipeline_layout import parse_pipeline_layout
from megatron_lite.errors import ConfigError
from megatron_lite.resolution.resolve import resolve_model
from tests.jobs import GPT

LAYOUT = "--pipeline-model-parallel-size 2 --pipeline-model-parallel-layout"
ROPE = "--position-embedding-type rope"


def parse(text):
    return parse_job(text.split())


@pytest.mark.parametrize(
    ("text", "layers", "mtp_layers"),
    [
        ("Ettt|(tt|)*29,m|L", (3, *[2] * 29, 0, 0), 1),
        ("E|(t|)*3,m|m||L", (0, 1, 1, 1, 0, 0, 0, 0), 2),
        (r'"Et*2\\|\\(t*3\\|\\)*2L"', (2, 3, 3, 0), 0),
        ("EtL", (1,), 0),
    ],
)
def test_a_pipeline_layout_counts_each_stages_layers(text, layers, mtp_layers):
    assert parse_pipeline_layout(text)[:2] == (layers, mtp_layers)


@seed(0)
@given(st.lists(st.sampled_from([*"EtmL|(),", "*2", "*0", "*999999", ")*3"])))
def test_any_text_gives_a_layout_or_a_reason(pieces):
    text = f"E{''.join(pieces)}L"
    try:
        layout = parse_pipeline_layout(text)
    except ValueError as error:
        assert "stage" in str(error)
    else:
        spelled_out = "E" + "|".join("t" * count for count in layout.layers) + "L"
        assert parse_pipeline_layout(spelled_out).layers == layout.layers


def test_a_layout_with_more_stages_than_ranks_interleaves_them():
    parsed = parse(f"{GPT} --mtp-num-layers 1 {LAYOUT} E|tt|tm|L")
    plan = plan_pipeline(parsed.job.model, 2)
    assert (plan.schedule, [list(stage) for stage in plan.stages]) == ("interleaved", [[], [0, 1], [2], []])
    assert "last stage" in parsed.notices[0]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"{LAYOUT} Et|tL", "2 layers .* --num-layers is 3"),
        (f"{LAYOUT} Et|t|tL", "3 stages"),
        (f"{LAYOUT} Ett|tmL", "--mtp-num-layers is 0"),
        (f"{LAYOUT} |EtttL", "E belongs in the first"),
        (f"{LAYOUT} Etmt|tL", "in that order"),
        (f"{LAYOUT} Ett|tL --pipeline-split 1 2", "Drop --pipeline-split"),
        (f"{ROPE} --use-rope-scaling --rotary-seq-len-interpolation-factor 2", "Keep one"),
        (f"{ROPE} --rotary-seq-len-interpolation-factor 0", "at least 1"),
        ("--tokenizer-type NullTokenizer --null-tokenizer-eod-id 0", "only the last id"),
    ],
)
def test_a_shorthand_that_contradicts_the_rest_is_refused(flags, message):
    with pytest.raises(ConfigError, match=message):
        parse(f"{GPT} {flags}")


def test_interpolation_divides_every_frequency():
    spec = rotary_spec(parse(f"{ROPE} --rotary-seq-len-interpolation-factor 4").job.model, 8)
    assert spec.frequencies == pytest.approx([1 / 4, 0.1 / 4, 0.01 / 4, 0.001 / 4])


@pytest.mark.parametrize(
    ("flags", "ours"),
    [
        ("", "--rope-scaling-factor 1 --rope-original-max-position-embeddings 4096"),
        (
            "--rotary-scaling-factor 32 --yarn-original-max-position-embeddings 64",
            "--rope-scaling-factor 32 --rope-original-max-position-embeddings 64",
        ),
        (
            f"--rotary-scaling-factor {math.e} --mscale 2 --mscale-all-dim 5",
            f"--rope-scaling-factor {math.e} --rope-original-max-position-embeddings 4096 "
            f"--yarn-attention-factor {1.2 / 1.5}",
        ),
    ],
)
def test_yarn_as_a_position_embedding_has_megatrons_defaults(flags, ours):
    assert parse(f"--position-embedding-type yarn {flags}").job == parse(f"{ROPE} --rope-scaling-type yarn {ours}").job


@pytest.mark.parametrize(("flags", "size"), [("", 102), ("--null-tokenizer-eod-id 100", 101)])
def test_the_null_tokenizers_eod_can_be_counted_in_its_size(flags, size):
    resolved = resolve_model(parse(f"{GPT} --tokenizer-type NullTokenizer {flags}"))
    assert (resolved.job.model.vocab_size, resolved.tokenizer.eod) == (size, size - 1)


def test_recomputing_moe_layers_adds_to_selective_recompute():
    model = parse("--moe-layer-recompute --recompute-modules layernorm").job.model
    assert [model.recomputes(name) for name in ("moe", "layernorm", "core_attn")] == [True, True, False]
