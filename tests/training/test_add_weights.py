"""`--add-weights`: a pretrained model with tensors that its source lacks."""

import re

import pytest
import torch

from megatron_lite.errors import CheckpointError, ConfigError
from megatron_lite.testing import run_ranks
from megatron_lite.training import Engine, train
from tests.jobs import LLAMA, NO_DROPOUT, PLUGINS, ZERO, batch, layout
from tests.processes import ROOT, read_metrics

MODEL = f"{LLAMA} {NO_DROPOUT} --num-layers 2"
GATED = f"--plugin {ROOT}/examples/plugins/gated_attention.py --mixer gated_attention --gate-bias 2"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """The flags that start from a model of another seed, and that model's weights."""
    engine = Engine(f"{MODEL} --seed 7")
    engine.train_step(batch())
    path = engine.save(tmp_path_factory.mktemp("base"))
    return f"--pretrained-checkpoint {path} --seq-length 16 --init-method-std 0.2 {NO_DROPOUT}", engine.weights()


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "change",
    [
        GATED,
        "--qk-layernorm --qk-norm-across-heads",
        "--norm-placement sandwich --add-qkv-bias",
        "--num-layers 3",
    ],
    ids=["gated", "qk norm", "sandwich", "deeper"],
)
def test_the_refusal_gives_the_flag_and_then_new_weights_are_the_seeds_in_any_layout(base, change, capsys):
    start, stored = base
    with pytest.raises(ConfigError, match="That lacks decoder") as refusal:
        Engine(f"{start} {change}")
    flag = re.search(r"give (--add-weights .*?)\. Or", str(refusal.value))[1]
    if change == GATED:
        assert flag == "--add-weights 'decoder.layers.*.self_attention.gate.weight'"

    seeded = Engine(f"{MODEL} {change}").weights()
    capsys.readouterr()
    split = f"{start} {change} {flag} {layout(tp=2, pp=2)} {ZERO}"
    assert_equal(run_ranks(lambda _: Engine(split).weights(), 4)[0], seeded | stored)
    notices = capsys.readouterr().err
    assert notices.count(f"{len(seeded) - len(stored)} new tensor(s) start from their initial values") == 1
    for setting in set(re.findall(r"--[a-z-]+(?= |$)", change)) - {"--plugin"}:
        assert f"Changed from the pretrained model: {setting} is" in notices


def test_the_same_command_resumes_and_keeps_what_the_new_weights_learned(base, tmp_path, capsys):
    run = f"{base[0]} {GATED} --add-weights '*.gate.*' --mock-data --lr 1e-2 --train-iters 4 --log-interval 1"
    run += " --peak-tflops 1"
    unbroken = train(f"{run} --metrics-file {tmp_path}/unbroken")
    assert "decoder.layers.1.self_attention.gate.weight" in capsys.readouterr().err
    for _ in range(2):
        engine = train(f"{run} --save {tmp_path}/run --load {tmp_path}/run --exit-interval 2")
    assert_equal(engine.weights(), unbroken.weights())
    assert len(read_metrics(tmp_path / "unbroken")) == engine.iteration == 4
    with pytest.raises(ConfigError, match="To add weights, start a new run"):
        Engine(f"{run} --load {tmp_path}/run --qk-layernorm --add-weights '*'")


def test_a_swapped_kinds_old_tensors_must_be_left_out(base):
    start, stored = base
    flags = f"{start} --num-experts 2 --moe-ffn-hidden-size 8 --moe-layer-freq 2 --add-weights '*.0.mlp.*'"
    with pytest.raises(CheckpointError, match=r"no place for: decoder\.layers\.0\.mlp\.linear_fc1.*--leave-out"):
        Engine(flags)
    weights = Engine(f"{flags} --leave-out '*.0.mlp.linear_fc*'").weights()
    assert weights["decoder.layers.0.mlp.router.weight"].any()
    kept = [name for name in stored if ".0.mlp." not in name]
    assert_equal([weights[name] for name in kept], [stored[name] for name in kept])


def test_a_hugging_face_model_takes_new_weights_too(tmp_path, capsys, recwarn):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=101, **sizes)).save_pretrained(tmp_path)
    start = f"--pretrained-checkpoint {tmp_path}"
    wide_open = Engine(f"{start} {GATED} --gate-bias 40 --add-weights '*.gate.*'")
    assert wide_open.eval_step(batch()).loss == pytest.approx(Engine(start).eval_step(batch()).loss, rel=1e-6)

    Engine(f"{start} {PLUGINS} --feed-forward bilinear --add-weights '*.mlp.*' --leave-out '*.linear_fc*' typo")
    notices = capsys.readouterr().err + "".join(str(warning.message) for warning in recwarn)
    assert "Left out, as --leave-out asks: decoder.layers.0.mlp" in notices
    assert notices.count("changes nothing") == notices.count("--leave-out typo changes nothing") == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--qk-layernorm --add-weights '*.q_layernorm.*'", r"That lacks decoder\.layers\.0\.self_attention\.k_layer"),
        ("--qk-layernorm --rotary-percent 0.5 --add-weights '*'", r": --rotary-percent is 0.5 here but 1.0 there\. A"),
        ("--normalization LayerNorm --add-weights '*'", "allows only what adds tensors or swaps a kind"),
        ("--norm-placement post --add-weights '*' --leave-out '*'", "allows only what adds tensors or swaps a kind"),
        ("--ffn-hidden-size 32 --add-weights '*'", "--ffn-hidden-size is 32 here but 24 there"),
    ],
)
def test_nothing_else_may_change(base, flags, message):
    with pytest.raises(ConfigError, match=message):
        Engine(f"{base[0]} {flags}")


@pytest.mark.parametrize(
    ("flags", "notice"),
    [
        ("--qk-layernorm --add-weights '*norm*' '*.gait.*'", "--add-weights *.gait.* changes nothing"),
        ("--qk-layernorm --add-weights '*' --lora-rank 2", "LoRA freezes the added weights"),
        ("--num-layers 3 --add-weights '*' --vocab-size 104", "9 new tensor(s)"),
    ],
)
def test_notices(base, flags, notice, capsys):
    Engine(f"{base[0]} {flags}")
    assert notice in capsys.readouterr().err
