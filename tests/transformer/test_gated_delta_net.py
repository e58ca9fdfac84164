"""The gated delta net and gated attention under each layout. tests/convert compares one process with `transformers`."""

import re

import pytest

from megatron_lite.config import validate_job
from megatron_lite.errors import ConfigError
from megatron_lite.testing import assert_matches_single_process
from tests import jobs

LINEAR = "--experimental-attention-variant gdn --linear-attention-freq 3"
HYBRID = f"{jobs.LLAMA} {jobs.DELTA_NET} {LINEAR} --attention-output-gate --qk-layernorm"
CHUNKWISE = "--linear-cp-mode chunkwise"


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param(jobs.layout(tp=2), id="the shared norm's gradient is summed without SP"),
        pytest.param(f"{jobs.layout(tp=4, sp=True)} --add-qkv-bias {jobs.ZERO}", id="fewer KV heads than ranks"),
        pytest.param(f"{jobs.layout(tp=2, cp=2, sp=True)} {jobs.PACKED} --micro-batch-size 2", id="headwise"),
        pytest.param(f"{jobs.layout(cp=2)} {CHUNKWISE} --seq-length 160", id="chunkwise, several chunks a run"),
        pytest.param(
            f"{jobs.layout(cp=4)} {CHUNKWISE} {jobs.PACKED} --micro-batch-size 2",
            id="chunkwise, runs shorter than the convolution",
        ),
        pytest.param(f"{jobs.layout(cp=2)} {CHUNKWISE} --linear-conv-kernel-dim 1", id="chunkwise, one tap"),
        pytest.param(f"{jobs.layout(tp=2, pp=2)} --pipeline-schedule zero-bubble --lora-rank 2", id="LoRA"),
        pytest.param(f"{jobs.layout(tp=2, cp=2)} --recompute-activations --recompute-modules gdn layernorm", id="gdn"),
        pytest.param(
            f"{jobs.layout(tp=2, cp=2)} {CHUNKWISE} --recompute-activations --recompute-modules core_attn gdn_norm_out",
            id="core_attn and gdn_norm_out",
        ),
    ],
)
def test_a_layout_matches_one_process(flags):
    assert_matches_single_process(f"{HYBRID} --global-batch-size 2 {flags}", steps=2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (jobs.layout(tp=2, cp=4), "Use --linear-cp-mode chunkwise"),
        ("--linear-num-value-heads 6", "--linear-num-value-heads 6 is not divisible by --linear-num-key-heads 4"),
        (f"{jobs.layout(tp=2)} --linear-num-key-heads 1", "--linear-num-key-heads 1 is not divisible by --tensor"),
        ("--linear-attention-freq [1,0]", "one 0 or 1 for each of the 3 layers"),
        ("--linear-attention-freq 0", "Give a positive period"),
        ("--mixer gated_delta_net", "Keep one of them"),
    ],
)
def test_what_cannot_be_built_is_refused(flags, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        validate_job(jobs.job(HYBRID, flags), None)


@pytest.mark.parametrize("flag", ["--experimental-attention-variant gdn", "--linear-attention-freq 2"])
def test_either_of_megatrons_two_flags_needs_the_other(flag):
    with pytest.raises(ConfigError, match="has no effect without"):
        validate_job(jobs.job(jobs.LLAMA, flag), None)
