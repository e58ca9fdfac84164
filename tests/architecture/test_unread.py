"""A setting that the model's kinds of layer do not read is reported."""

import pytest

from megatron_lite.architecture.unread import unread_settings
from megatron_lite.training import Engine
from tests import jobs
from tests.jobs import PLUGINS

SMALL = f"{PLUGINS} --num-layers 2 --hidden-size 16 --num-attention-heads 2 --vocab-size 32 --seq-length 8"
SOFTMAX = "--window-size 3,0 --softmax-scale 0.5 --attn-logit-softcapping 9 --qk-layernorm"
OF_SOFTMAX = ["qk_layernorm", "softmax_scale", "attn_logit_softcapping", "window_size"]


@pytest.mark.parametrize(
    ("flags", "unread"),
    [
        (f"--mixer gated_delta_net {SOFTMAX}", OF_SOFTMAX),
        (f"--mixer convolution {SOFTMAX}", OF_SOFTMAX),
        (f"--mixer convolution gated_attention {SOFTMAX}", []),
        (f"--multi-latent-attention {SOFTMAX} --position-embedding-type rope --rotary-base 500", []),
        ("--multi-latent-attention --rotary-scaling-factor 4 --yarn-beta-fast 32.1", []),
        ("--multi-latent-attention --rope-scaling-factor 40", ["rope_scaling_factor"]),
        ("--mixer latent_attention gated_delta_net --attention-output-gate", ["attention_output_gate"]),
        ("--mixer latent_attention latent_attention --rotary-percent 0.5", ["rotary_percent"]),
        ("--mixer convolution attention --window-size 3,0 --window-attn-skip-freq [1,0]", ["window_size"]),
        ("--mixer convolution --position-embedding-type rope", ["position_embedding_type"]),
        ("--feed-forward bilinear --squared-relu", ["activation_func"]),
    ],
)
def test_exactly_the_unread_settings_are_found(flags, unread):
    assert unread_settings(jobs.job(SMALL, flags).model) == unread


@pytest.mark.parametrize("preset", ["deepseek-v3", "glm-4.5", "gpt-oss-20b", "qwen3-next-80b", "llama3-8b"])
def test_a_preset_has_none(preset):
    assert unread_settings(jobs.job(f"--preset {preset}").model) == []


def test_a_run_lists_them(capsys):
    Engine(f"{SMALL} --mixer convolution --window-size 3,0 --attention-dropout 0.2")
    assert "do not read them: --window-size, --attention-dropout." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "idle"),
    [
        ("", "moe shared_experts gdn mla_up_proj"),
        ("--num-experts 2 --mixer gated_delta_net", "mlp shared_experts mla_up_proj"),
    ],
)
def test_a_run_lists_the_recomputed_parts_that_it_lacks(flags, idle, capsys):
    modules = "core_attn mlp moe shared_experts gdn mla_up_proj"
    Engine(f"{SMALL} {flags} --lr 1e-3 --train-iters 1 --recompute-activations --recompute-modules {modules}")
    assert f"--recompute-modules {idle}: no layer" in capsys.readouterr().err
