"""A dense model becomes an MoE as it is loaded."""

import pytest
import torch

from megatron_lite.checkpoint import Checkpoint
from megatron_lite.config import parse_job
from megatron_lite.errors import UserError
from megatron_lite.testing import assert_matches_single_process
from megatron_lite.training import Engine, train
from tests import jobs
from tests.jobs import GPT, LLAMA, NO_DROPOUT, ZERO, layout

UPCYCLE = f"--moe-use-upcycling --num-experts 4 {NO_DROPOUT}"
MODELS = {"llama": LLAMA, "gpt": GPT, "relu": f"{GPT} --activation-func relu", "squared": f"{GPT} --squared-relu"}
MLP = "decoder.layers.1.mlp"


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    """By name, a model that has taken a step, so that no bias is zero, and its --save folder."""
    made = {}

    def get(name="llama"):
        if name not in made:
            engine = Engine(jobs.job(MODELS[name], NO_DROPOUT, "--num-layers 2 --micro-batch-size 4"))
            engine.train_step(jobs.batch())
            made[name] = engine, engine.save(tmp_path_factory.mktemp(name)).parent
        return made[name]

    return get


def upcycling_job(folder, *flags):
    return jobs.job(
        f"--pretrained-checkpoint {folder} --seq-length 16 --global-batch-size 4 --lr 0.01", UPCYCLE, *flags
    )


def logits(engine):
    with torch.no_grad():
        return engine.model[0].eval()(torch.from_numpy(jobs.batch()["tokens"]), None, None)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("llama", ""),
        ("gpt", "--moe-layer-freq [0,1] --moe-router-topk 3 --add-router-bias"),
        (
            "gpt",
            "--moe-router-score-function sigmoid --moe-router-enable-expert-bias --moe-router-topk-scaling-factor 2.5",
        ),
        ("gpt", "--moe-shared-expert-intermediate-size 6 --moe-shared-expert-gate"),
        # These activations let a factor through, so cuts too make the same function.
        ("relu", "--moe-upcycling-granularity 2"),
        ("squared", "--moe-upcycling-granularity 4 --num-experts 12 --moe-router-topk 8"),
        ("relu", "--moe-upcycling-granularity 2 --moe-router-pre-softmax --init-method-std 0"),
        ("relu", "--moe-router-score-function sigmoid --moe-router-topk 1 --init-method-std 0"),
    ],
)
def test_the_moe_starts_as_the_dense_models_function(dense, name, flags):
    engine, folder = dense(name)
    moe = Engine(upcycling_job(folder, flags))
    assert moe.iteration == 0
    torch.testing.assert_close(logits(moe), logits(engine), rtol=0, atol=1e-9)


@pytest.mark.parametrize(("flags", "scale"), [("", 2), ("--moe-router-pre-softmax", 4 * 2 / 2)])
def test_cuts_repeat_with_megatrons_scale_and_share_a_router_row(dense, flags, scale):
    engine, folder = dense()
    before = engine.weights()
    after = Engine(upcycling_job(folder, "--moe-upcycling-granularity 2", flags)).weights()
    for expert in range(4):
        for tensor, dim in (("linear_fc1.gate.weight", 0), ("linear_fc1.up.weight", 0), ("linear_fc2.weight", 1)):
            cut = before[f"{MLP}.{tensor}"].chunk(2, dim)[expert % 2] * scale ** (1 / 3)
            torch.testing.assert_close(after[f"{MLP}.experts.{expert}.{tensor}"], cut, rtol=0, atol=1e-15)
    router = after[f"{MLP}.router.weight"]
    assert torch.equal(router[0::2], router[1::2])
    assert not torch.equal(router[0], router[2])


def test_every_layout_has_the_same_start_and_the_same_steps(dense):
    flags = "--moe-upcycling-granularity 2 --moe-shared-expert-intermediate-size 8 --moe-aux-loss-coeff 0.1"
    folder = dense("gpt")[1]
    expected = Engine(upcycling_job(folder, flags)).weights()
    for parallel in (f"{layout(tp=2, ep=2, etp=1)} {ZERO}", layout(tp=2, pp=2)):
        job = upcycling_job(folder, flags, parallel)
        torch.testing.assert_close(jobs.on_engines(job, Engine.weights, 4)[0], expected, rtol=0, atol=0)
    assert_matches_single_process(upcycling_job(folder, flags, layout(ep=2), ZERO), 2, steps=2)


def test_a_rank_reads_only_the_cuts_of_its_own_experts(dense, monkeypatch):
    job = upcycling_job(dense()[1], "--moe-upcycling-granularity 2", layout(tp=2, ep=4))
    read, shapes = Checkpoint.read, []

    def record(checkpoint, name, box=None, **options):
        if name == f"{MLP}.linear_fc2.weight":
            shapes.append(box.shape)
        return read(checkpoint, name, box, **options)

    monkeypatch.setattr(Checkpoint, "read", record)
    jobs.on_engines(job, lambda engine: None)
    assert shapes == [(16, 24 // 2 // 2)] * 8


@pytest.mark.parametrize(
    "start",
    [
        "--pretrained-checkpoint {dense}",
        "--pretrained-checkpoint {dense} --load {save}",
        LLAMA + " --num-layers 2 --load {dense} --finetune",
        # As Megatron-LM has it, where --ffn-hidden-size is the width of an expert.
        LLAMA + " --num-layers 2 --load {dense} --ffn-hidden-size 12",
    ],
    ids=["pretrained", "pretrained and load", "finetune", "megatron"],
)
def test_the_same_command_again_resumes_the_moe(dense, tmp_path, capsys, start):
    def run(save, more=""):
        flags = f"""{start.format(dense=dense()[1], save=save)} {UPCYCLE} --moe-upcycling-granularity 2 --save {save}
            --mock-data --seq-length 16 --global-batch-size 1 --lr 0.01 --train-iters 3 {more}"""
        engine = train(parse_job(flags.split()))
        return engine, "".join(capsys.readouterr())

    first, said = run(tmp_path / "stopped", "--exit-interval 2")
    assert first.iteration == 2
    assert "2 new tensor(s) start from their initial values: decoder.layers.*.mlp.router.weight." in said
    second, said = run(tmp_path / "stopped", "--exit-interval 2")
    assert "has its experts already" in said
    torch.testing.assert_close(second.weights(), run(tmp_path / "whole")[0].weights(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--moe-upcycling-granularity 0", "--moe-upcycling-granularity is 0"),
        ("--moe-upcycling-granularity 5", "dense model's --ffn-hidden-size 24 is not divisible"),
        ("--moe-upcycling-granularity 3", "--num-experts 4 is not divisible"),
        ("--moe-upcycling-granularity 4", "--moe-router-topk 2 is not divisible"),
        (
            "--moe-upcycling-granularity 2 --num-experts 6 --moe-router-num-groups 2 --moe-router-group-topk 1",
            "--moe-router-num-groups 3 is not divisible",
        ),
        ("--moe-ffn-hidden-size 12", "makes experts of 24"),
        ("--moe-layer-freq [0,0]", "--moe-layer-freq"),
        ("--lora-rank 2", "--lora-rank would freeze"),
        ("--qk-layernorm", "--add-weights"),
        ("--no-moe-use-upcycling --moe-upcycling-granularity 2", "needs --moe-use-upcycling"),
    ],
)
def test_what_cannot_be_upcycled_is_refused_by_name(dense, flags, message):
    with pytest.raises(UserError, match=message):
        Engine(upcycling_job(dense()[1], flags))


def test_the_source_must_be_a_plain_dense_model(tmp_path):
    with pytest.raises(UserError, match="needs a dense model"):
        Engine(jobs.job(LLAMA, UPCYCLE))
    with pytest.raises(UserError, match="needs --num-experts"):
        Engine(jobs.job(LLAMA, "--moe-use-upcycling"))
    for number, (flags, message) in enumerate(
        [
            ("--num-experts 4", "has experts already"),
            ("--lora-rank 2", "with LoRA adapters"),
            (f"{jobs.PLUGINS} --feed-forward bilinear", "only of the built-in MLP"),
        ]
    ):
        saved = Engine(jobs.job(LLAMA, flags)).save(tmp_path / str(number))
        with pytest.raises(UserError, match=message):
            Engine(upcycling_job(saved, "--feed-forward moe"))


def test_other_weights_may_be_added_at_the_same_time(dense):
    engine, folder = dense()
    moe = Engine(upcycling_job(folder, "--add-qkv-bias --add-weights *.bias"))
    torch.testing.assert_close(logits(moe), logits(engine), rtol=0, atol=1e-9)
