"""An MoE exports with its logits wherever some family has its function, and is otherwise refused by its flags.

MOE_EXAMPLES sets how many models are drawn.
"""

import os
import re
import tempfile
import warnings
from pathlib import Path

import pytest
import torch
from hypothesis import given, note, seed, settings
from hypothesis import strategies as st

from megatron_lite.errors import UserError
from megatron_lite.training import Engine
from tests import jobs
from tests.convert.huggingface import hf_models as hf
from tests.jobs import MOE

SOFTMAX = "--moe-router-score-function softmax"
SIGMOID = "--moe-router-score-function sigmoid"
BIAS = "--moe-router-enable-expert-bias"
SHARED = "--moe-shared-expert-intermediate-size"
GATE = "--moe-shared-expert-gate"
QK_NORM = "--qk-layernorm"
WINDOW = "--window-size 5,0"
SOME_WINDOWS = "--window-attn-skip-freq 2"
PARTIAL_ROPE = "--rotary-percent 0.5"
OUTPUT_GATE = "--attention-output-gate"
LATENT = f"""--multi-latent-attention {jobs.LATENT} --q-lora-rank 6 --no-group-query-attention {QK_NORM}
    --attention-latent-norm-epsilon 1e-6"""


def saved_with_random_buffers(folder, flags):
    engine = Engine(jobs.job(MOE, flags, hf.RUN, dtype="float32"))
    hf.randomize(engine.model)
    for buffer in (buffer for name, buffer in engine.model.named_buffers() if name.endswith("expert_bias")):
        buffer.normal_(0, 0.2, generator=torch.Generator().manual_seed(1))
    return engine.save(folder, optimizer=False)


def export_and_compare(saved, dest):
    """The family, and what the export said."""
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        hf.export(saved, dest)
    loaded = hf.load(dest)
    hf.assert_same_logits(hf.their_logits(loaded), hf.on_checkpoint(saved))
    return loaded.config.model_type, " ".join(str(warning.message) for warning in said)


@pytest.mark.parametrize(
    ("flags", "family", "notice"),
    [
        ("--moe-router-topk-scaling-factor 2.5 --lora-rank 2", "mixtral", "scaling factor is in the experts' down"),
        (
            "--moe-layer-freq [0,1,0] --moe-router-pre-softmax --moe-router-topk 1",
            "qwen2_moe",
            "zeros make up a shared",
        ),
        (f"{SHARED} 6 --add-qkv-bias {WINDOW}", "qwen2_moe", "function: the shared expert has a constant gate."),
        (f"{SHARED} 6 {QK_NORM} --add-qkv-bias", "qwen3_next", "attention has a constant gate"),
        (f"{SIGMOID} --moe-router-topk 1 {SHARED} 10", "glm4_moe", "correction bias of zeros"),
        (f"{SIGMOID} {LATENT}", "deepseek_v3", "correction bias of zeros"),
        (f"{SIGMOID} {BIAS} --moe-layer-freq [0,1,0]", "glm4_moe", "beside experts of zeros"),
    ],
)
def test_each_rewrite_keeps_the_logits_and_is_announced(flags, family, notice, tmp_path):
    found, said = export_and_compare(saved_with_random_buffers(tmp_path / "saved", flags), tmp_path / "exported")
    assert found == family
    assert notice in said


def test_latent_attention_with_a_softmax_router_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"no place for --(moe-router-score-function softmax|multi-latent-attention)"):
        hf.export(saved_with_random_buffers(tmp_path / "saved", LATENT), tmp_path / "exported")


def draw_flags(random):
    def sometimes(chance, *flags):
        return flags if random.random() < chance else ()

    scores = random.choice([SOFTMAX, f"{SOFTMAX} --moe-router-pre-softmax", SIGMOID])
    flags = [scores, f"--moe-router-topk {random.choice([2, 3] if scores == SOFTMAX else [1, 2, 3])}"]
    flags += sometimes(0.4, f"--moe-router-topk-scaling-factor {random.choice([0.7, 2.5])}")
    flags += sometimes(0.5 if scores == SIGMOID else 0.1, BIAS)
    flags += sometimes(0.5, f"{SHARED} {random.choice([6, 8, 16, 28])}", *sometimes(0.3, GATE))
    flags += sometimes(0.5, f"--moe-layer-freq {random.choice(['[0,1,1]', '2', '[0,1,0]'])}")
    flags += sometimes(0.4, QK_NORM)
    flags += sometimes(0.3, "--add-qkv-bias")
    flags += sometimes(0.25, WINDOW, *sometimes(0.5, SOME_WINDOWS))
    flags += sometimes(0.15, PARTIAL_ROPE)
    flags += sometimes(0.1, OUTPUT_GATE)
    flags += sometimes(0.3, "--kv-channels 8 --rotary-interleaved --apply-layernorm-1p")
    return " ".join(flags)


def some_family_has_the_function(flags):
    """From what each class of `transformers` computes."""

    def lacks(*some):
        return not any(flag in flags for flag in some)

    if SIGMOID in flags:  # GLM-4.5.
        return lacks(GATE, WINDOW, OUTPUT_GATE)
    if QK_NORM not in flags:  # Qwen2-MoE.
        return lacks(BIAS, PARTIAL_ROPE, OUTPUT_GATE)
    qwen3_next = lacks(BIAS, WINDOW)
    qwen3_moe = lacks(BIAS, SHARED, SOME_WINDOWS, PARTIAL_ROPE, OUTPUT_GATE)
    return qwen3_next or qwen3_moe


@seed(0)
@settings(max_examples=int(os.environ.get("MOE_EXAMPLES", 10)), phases=["generate"])
@given(st.randoms(use_true_random=True))
def test_a_drawn_moe_exports_with_its_logits_or_is_refused_by_its_own_flags(random):
    flags = draw_flags(random)
    note(flags)
    with tempfile.TemporaryDirectory() as folder:
        saved = saved_with_random_buffers(Path(folder, "saved"), flags)
        if some_family_has_the_function(flags):
            export_and_compare(saved, Path(folder, "exported"))
            return
        with pytest.raises(UserError, match="no place for") as refusal:
            hf.export(saved, Path(folder, "exported"))
    cause = str(refusal.value).partition("no place for")[2].partition(". Try")[0]
    note(cause)
    named = re.findall(r"(the lack of )?(--[a-z-]+)", cause)
    assert named
    assert all((flag in flags.split()) != bool(lack) for lack, flag in named)


@pytest.mark.parametrize(
    ("flags", "family"),
    [("", "mixtral"), (f"--moe-layer-freq 2 {SHARED} 4 --moe-router-topk-scaling-factor 2", "qwen2_moe")],
)
def test_an_upcycled_llama_exports_with_the_llamas_logits(flags, family, tmp_path):
    llama = hf.random_model("llama3", tie_word_embeddings=True)
    llama.save_pretrained(tmp_path / "llama")
    job = jobs.job(hf.RUN, f"--moe-use-upcycling --num-experts 4 {flags}", dtype="float32")
    saved = Engine.from_checkpoint(tmp_path / "llama", job).save(tmp_path / "saved")
    assert export_and_compare(saved, tmp_path / "exported")[0] == family
    hf.assert_same_logits(hf.their_logits(hf.load(tmp_path / "exported")), hf.their_logits(llama))
