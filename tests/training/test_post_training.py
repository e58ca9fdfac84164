"""DPO, a reward model and distillation: against `transformers`, in every layout, and as whole runs."""

import json
import math
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from megatron_lite.config import as_parsed
from megatron_lite.data import ByteTokenizer
from megatron_lite.display import format_bytes
from megatron_lite.errors import CheckpointError, ConfigError, DataError
from megatron_lite.planner import predict
from megatron_lite.resolution.resolve import resolve_model
from megatron_lite.resolution.second_model import _checksum
from megatron_lite.sizing.dry_run import describe_job, measure_rank
from megatron_lite.sizing.memory import LiveBytes
from megatron_lite.tensor_parallel.cross_entropy import _CHUNK
from megatron_lite.testing import assert_matches_single_process, run_ranks
from megatron_lite.training import Engine, train
from tests import jobs

transformers = pytest.importorskip("transformers")
from tests.convert.huggingface import hf_models as hf  # noqa: E402
from tests.models.test_against_transformers import close, llama_names  # noqa: E402

RUN = f"--seq-length 24 --global-batch-size 2 --lr 1e-2 --make-vocab-size-divisible-by 2 {jobs.NO_DROPOUT}"
SMALL = f"{jobs.LLAMA} --num-layers 1"
# The lengths of each sample's texts: two pairs and padding, and one pair that fills its sample.
LENGTHS = [(5, 7, 4, 3), (13, 11)]
PROMPT = 2


def saved(folder, name, kind=transformers.AutoModelForCausalLM, nudge=0.0, **changes):
    """A model in `folder`, and the same in float64."""
    model = kind.from_config(hf.config_of(name, **changes), attn_implementation="eager").eval()
    hf.randomize(model)
    for parameter in model.parameters():
        parameter.data *= 1 + nudge
    model.save_pretrained(folder)
    return model.double()


def pairs(*, last_token_only=False):
    """A packed batch, and its texts one by one."""
    random = np.random.default_rng(0)
    rows = []
    texts = []
    for lengths in LENGTHS:
        own = [random.integers(101, size=length + 1) for length in lengths]
        texts += map(torch.as_tensor, own)
        columns = {
            "tokens": [text[:-1] for text in own],
            "labels": [text[1:] for text in own],
            "position_ids": [np.arange(length) for length in lengths],
            "loss_mask": [np.arange(length) >= (length - 1 if last_token_only else PROMPT) for length in lengths],
        }
        row = {key: np.pad(np.concatenate(parts), (0, 24 - sum(lengths))) for key, parts in columns.items()}
        rows.append(row | {"document_ids": np.cumsum(lengths).searchsorted(np.arange(24), side="right")})
    return rows, texts


def reply_log_prob(model, text):
    return -F.cross_entropy(model(text[None, :-1]).logits[0, PROMPT:], text[1 + PROMPT :], reduction="sum")


def assert_same_step(engine, batch, model, loss, metrics):
    loss.backward()
    result = engine.compute_gradients(batch)
    assert result.loss == pytest.approx(loss.item(), rel=1e-5)
    assert result.metrics == pytest.approx({name: value.item() for name, value in metrics.items()}, rel=1e-4)
    theirs = llama_names({name: parameter.grad for name, parameter in model.named_parameters()})
    ours = engine.gradients()
    assert ours.keys() == theirs.keys()
    for name in ours:
        close(ours[name], theirs[name])


def assert_same_pair_step(engine, batch, model, rewards):
    chosen, rejected = torch.stack(rewards).view(-1, 2).unbind(1)
    means = {"accuracy": (chosen > rejected).double(), "margin": chosen - rejected}
    means |= {"chosen_reward": chosen, "rejected_reward": rejected}
    loss = -F.logsigmoid(chosen - rejected).mean()
    assert_same_step(engine, batch, model, loss, {name: values.mean() for name, values in means.items()})


def test_dpo_gives_the_gradients_of_transformers(tmp_path):
    policy = saved(tmp_path / "policy", "llama")
    reference = saved(tmp_path / "reference", "llama", nudge=0.2).requires_grad_(False)
    batch, texts = pairs()
    rewards = [0.3 * (reply_log_prob(policy, text) - reply_log_prob(reference, text)) for text in texts]
    job = jobs.job(RUN, f"--objective dpo --dpo-beta 0.3 --reference-checkpoint {tmp_path}/reference")
    assert_same_pair_step(Engine.from_checkpoint(tmp_path / "policy", job), batch, policy, rewards)


def test_a_reward_model_gives_the_gradients_of_transformers(tmp_path):
    model = saved(tmp_path, "llama", transformers.AutoModelForSequenceClassification, num_labels=1)
    batch, texts = pairs(last_token_only=True)
    rewards = [model(text[None, :-1]).logits.squeeze() for text in texts]
    assert_same_pair_step(Engine.from_checkpoint(tmp_path, jobs.job(RUN, "--objective reward")), batch, model, rewards)


@pytest.mark.parametrize(("temperature", "alpha"), [(1, 1), (2.5, 0.7)])
def test_distillation_gives_the_gradients_of_transformers(tmp_path, temperature, alpha):
    student = saved(tmp_path / "student", "llama")
    teacher = saved(tmp_path / "teacher", "gemma2").requires_grad_(False)  # Of another width, with capped logits.
    batch = {key: torch.as_tensor(ids) for key, ids in jobs.batch(2, 24).items()}
    batch["loss_mask"] = counts = torch.arange(48).view(2, 24) % 5 > 1
    ours, theirs = (model(batch["tokens"]).logits[counts] for model in (student, teacher))
    softened = [(logits / temperature).log_softmax(-1) for logits in (ours, theirs)]
    kl = F.kl_div(*softened, log_target=True, reduction="batchmean")
    cross_entropy = F.cross_entropy(ours, batch["labels"][counts])
    flags = f"--teacher-checkpoint {tmp_path}/teacher --distill-temperature {temperature} --distill-alpha {alpha}"
    engine = Engine.from_checkpoint(tmp_path / "student", jobs.job(RUN, "--objective distill", flags))
    loss = alpha * temperature**2 * kl + (1 - alpha) * cross_entropy
    assert_same_step(engine, batch, student, loss, {"kl": kl, "cross_entropy": cross_entropy})


def test_under_lora_the_reference_is_the_base_and_costs_no_second_model(tmp_path):
    base = Engine(jobs.job(SMALL)).save(tmp_path)
    batch, _ = pairs()

    def two_steps(flags):
        engine = Engine.from_checkpoint(base, jobs.job(RUN, "--objective dpo --lora-rank 2", flags))
        return engine.second, [engine.train_step(batch).loss for _ in range(2)]

    second, losses = two_steps("")
    assert second is None
    assert losses[0] == pytest.approx(math.log(2), rel=1e-12) and losses[1] < losses[0]
    assert two_steps(f"--reference-checkpoint {base}")[1] == pytest.approx(losses, rel=1e-12)


def test_adapters_that_were_trained_before_belong_to_the_reference(tmp_path):
    tuned = Engine(jobs.job(SMALL, "--lora-rank 2"))
    tuned.train_step(jobs.batch())
    engine = Engine.from_checkpoint(tuned.save(tmp_path), jobs.job(RUN, "--objective dpo"))
    assert engine.train_step(pairs()[0]).loss == pytest.approx(math.log(2), rel=1e-12)


def test_a_run_that_adds_weights_must_name_its_reference(tmp_path):
    base = Engine(jobs.job(SMALL)).save(tmp_path)
    flags = f"{RUN} --objective dpo --qk-layernorm --add-weights *"
    with pytest.raises(ConfigError, match="Give --reference-checkpoint"):
        Engine.from_checkpoint(base, flags)
    assert not Engine.from_checkpoint(base, f"{flags} --reference-checkpoint {base}").second.job.model.qk_layernorm


def test_the_starting_weights_keep_the_runs_rope_across_a_resume_from_a_store(tmp_path):
    store = f"memory://{tmp_path.name}"
    Engine(jobs.job(SMALL)).save(f"{store}/base")
    job = jobs.job(RUN, "--objective dpo")
    batch, _ = pairs()
    engine = Engine.from_checkpoint(f"{store}/base", jobs.job(RUN, "--objective dpo --rotary-base 50"))
    assert engine.train_step(batch).loss == pytest.approx(math.log(2), rel=1e-12)
    engine.save(f"{store}/run")
    assert (
        Engine.from_checkpoint(f"{store}/run", job, resume=True).eval_step(batch).loss == engine.eval_step(batch).loss
    )


EVERY_AXIS = f"{jobs.MOE} --num-layers 2 --global-batch-size 2 {jobs.layout(tp=2, pp=2, cp=2, ep=2, sp=True)}"
V = f"{jobs.GPT} --num-layers 2 {jobs.layout(pp=2)} --pipeline-schedule zero-bubble-v --pipeline-split 1 0 1 0"


@pytest.mark.parametrize(
    ("flags", "world_size"),
    [
        (f"--objective dpo {EVERY_AXIS} {jobs.ZERO_3}", 8),
        (f"--objective dpo {V} --lora-rank 2 {jobs.ZERO_3}", 4),
        (f"--objective reward {SMALL} {jobs.layout(tp=2, cp=2, sp=True)} --lora-rank 2 {jobs.ZERO_2}", 4),
        (f"--objective distill {EVERY_AXIS} {jobs.ZERO} --teacher-checkpoint HERE/dense", 8),
        (f"--objective distill {V} {jobs.ZERO_3} --teacher-checkpoint HERE/moe --distill-alpha 0.5", 4),
        (f"--objective distill {SMALL} {jobs.ZERO_3} --teacher-checkpoint HERE/moe --z-loss-coeff 0.1", 2),
    ],
)
def test_an_objective_is_the_same_in_every_layout(flags, world_size, teachers):
    assert_matches_single_process(flags.replace("HERE", str(teachers)), world_size, steps=2)


def test_distillation_never_holds_a_models_whole_logits(tmp_path, monkeypatch):
    flags = f"{SMALL} --vocab-size 4096 --seq-length 512 --global-batch-size 1 {jobs.NO_DROPOUT}"
    monkeypatch.setitem(_CHUNK, "cpu", (1 << 18, 64))  # So that a small head has several chunks.
    Engine(flags).save(tmp_path)
    engine = Engine(f"{flags} --objective distill --teacher-checkpoint {tmp_path}")
    with LiveBytes() as live:
        engine.compute_gradients(jobs.batch(1, 512))
    assert live.peak < 0.7 * 512 * 4096 * 4


START = "--pretrained-checkpoint HERE/start"
TINY = f"{jobs.LLAMA} --vocab-size 257 --num-layers 1 --seq-length 32 {jobs.NO_DROPOUT}"


@pytest.fixture
def dpo(tmp_path):
    """The flags of a run from tmp_path/start, in which a reply that says yes is preferred."""
    records = [{"prompt": f"{n}?", "chosen": " yes", "rejected": " no"} for n in range(20)]
    (tmp_path / "pairs.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    Engine(TINY, tokenizer=ByteTokenizer()).save(tmp_path / "start")
    return f"""{TINY} --objective dpo --preference-data-path {tmp_path}/pairs.jsonl --split 80,20 --train-iters 4
        --micro-batch-size 4 --eval-interval 2 --log-interval 1 --save {tmp_path}/run
        --metrics-file {tmp_path}/log.jsonl"""


def logged(folder, key):
    records = map(json.loads, (folder / "log.jsonl").read_text().splitlines())
    return {record["iteration"]: record[key] for record in records if key in record}


@pytest.mark.parametrize(("start", "lora"), [("", ""), (START, ""), (START, "--lora-rank 2")])
def test_dpo_resumed_in_another_layout_keeps_its_reference(dpo, tmp_path, start, lora):
    dpo = f"{dpo} {lora} --tokenizer-model bytes"
    start = start.replace("HERE", str(tmp_path))
    train(jobs.job(dpo, start, f"--save {tmp_path}/unbroken"))
    expected = logged(tmp_path, "lm_loss"), logged(tmp_path, "valid_margin")
    assert expected[0][1] == pytest.approx(math.log(2)) and 0 < expected[1][2] < expected[1][4]
    assert logged(tmp_path, "valid_accuracy")[4] == logged(tmp_path, "accuracy")[4] == 1
    (tmp_path / "log.jsonl").unlink()
    train(jobs.job(dpo, start, "--exit-interval 2"))
    run_ranks(lambda _: train(jobs.job(dpo, f"--load {tmp_path}/run", jobs.layout(cp=2))), 2)
    assert logged(tmp_path, "lm_loss") == pytest.approx(expected[0], rel=1e-9)
    assert logged(tmp_path, "valid_margin") == pytest.approx(expected[1], rel=1e-9)


def test_a_reference_that_is_gone_or_changed_is_never_replaced_silently(dpo, tmp_path, capsys):
    train(f"{dpo} --pretrained-checkpoint {tmp_path}/start --exit-interval 1")
    resume = f"{dpo} --load {tmp_path}/run --exit-interval 1"
    shutil.move(tmp_path / "start", tmp_path / "moved")
    with pytest.raises(CheckpointError, match=r"reference was .*start/iter_0000000, which is gone"):
        train(resume)
    Engine(f"{TINY} --seed 2", tokenizer=ByteTokenizer()).save(tmp_path / "start")
    with pytest.raises(CheckpointError, match="holds other weights now"):
        train(f"{resume} --pretrained-checkpoint {tmp_path}/start")
    capsys.readouterr()
    train(f"{resume} --reference-checkpoint {tmp_path}/moved")
    assert "the reference's weights" not in "".join(capsys.readouterr())
    train(f"{resume} --reference-checkpoint {tmp_path}/start")
    assert "Changed since the checkpoint: the reference's weights" in "".join(capsys.readouterr())


def test_weights_that_differ_in_one_kind_of_tensor_have_another_checksum():
    """As after LoRA or --freeze. Every nth of these names would always be the same kind."""
    shapes = {f"decoder.layers.{layer}.{kind}": (2, 2) for layer in range(32) for kind in ("norm", "lora_b", "qkv")}

    def changed_in(kind):
        return SimpleNamespace(shapes=shapes, read=lambda name, box: torch.full(box.shape, float(name.endswith(kind))))

    assert len({_checksum(changed_in(kind)) for kind in ("nothing", "norm", "lora_b", "qkv")}) == 4


def test_a_reward_model_learns_from_the_command_lines_flags(dpo, tmp_path):
    train(f"{dpo} --objective reward --pretrained-checkpoint {tmp_path}/start")
    assert logged(tmp_path, "valid_accuracy")[4] == 1
    with pytest.raises(ConfigError, match="needs a language model"):
        train(f"{dpo} --pretrained-checkpoint {tmp_path}/run --save {tmp_path}/other")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--objective lm", "Add --objective dpo or --objective reward"),
        ("--objective reward --dpo-beta 1", "--dpo-beta is for --objective dpo"),
        ("--z-loss-coeff 1", "which --objective dpo replaces"),
        ("--objective distill", "Give --teacher-checkpoint"),
        ("--objective distill --teacher-checkpoint HERE/start --distill-alpha 2", "at most 1"),
        ("--load HERE/start --save HERE/start --keep-last 1", "which this run prunes"),
        ("--reference-checkpoint HERE/start --vocab-size 300", "vocabulary of 257, but the model has 300"),
        ("--reference-checkpoint HERE/start --tokenizer-type NullTokenizer --vocab-size 256", "of other tokens"),
    ],
)
def test_a_mistake_is_refused_before_any_work(dpo, tmp_path, flags, message):
    tokenizer = "" if "Null" in flags else "--tokenizer-model bytes"
    with pytest.raises(ConfigError, match=message):
        train(f"{dpo} {tokenizer} {flags}".replace("HERE", str(tmp_path)))
    assert not (tmp_path / "run").exists()


def test_text_is_no_pairs():
    with pytest.raises(ConfigError, match="which --data-path does not give"):
        Engine(f"{jobs.LLAMA} --objective dpo --data-path text")
    with pytest.raises(DataError, match="must hold whole pairs"):
        Engine(f"{jobs.LLAMA} --objective dpo").train_step(jobs.batch())


@pytest.mark.parametrize(
    ("objective", "sharding"), [("dpo", jobs.ZERO_3), ("distill --teacher-checkpoint HERE/moe", "")]
)
def test_the_planner_and_the_dry_run_count_the_second_models_weights(objective, sharding, teachers):
    plain = f"{jobs.LLAMA} --num-layers 2 {jobs.layout(tp=2, pp=2)} {sharding}"
    parsed = as_parsed(f"{plain} --objective {objective}".replace("HERE", str(teachers)))
    job = resolve_model(parsed).job
    held = run_ranks(lambda _: Engine(parsed).second.state.bytes_held(), 8)[-1]
    assert held[1:] == (0, 0)
    without, both = (predict(one, 8, "h100-sxm") for one in (resolve_model(as_parsed(plain)).job, job))
    assert both.memory[-1].weights - without.memory[-1].weights == held[0]
    assert both.iteration_time > without.iteration_time
    assert measure_rank(job, both.layout, 1).second_weights == held[0]


def test_the_dry_run_counts_a_teachers_hidden_states_that_wait_for_the_pipeline(teachers):
    flags = f"{jobs.LLAMA} {jobs.layout(pp=2)} --objective distill --teacher-checkpoint {teachers}/dense --mock-data"
    parsed = as_parsed(f"{flags} --num-layers 2 --global-batch-size 8")
    report, _ = describe_job(parsed, 2)
    job = resolve_model(parsed).job
    expected = measure_rank(job, job.model.layout(2), 1).second_weights + 8 * 16 * 32 * 4
    (last_stage,) = [line for line in report.splitlines() if "+head" in line]
    assert f" {format_bytes(expected)} " in last_stage


def test_a_batch_that_only_the_teacher_cannot_take_is_refused_before_any_pass(teachers):
    engine = Engine(f"{jobs.LLAMA} --objective distill --teacher-checkpoint {teachers}/dense")
    with pytest.raises(ConfigError, match=r"must suit the teacher too.* position table"):
        engine.load_batch(jobs.batch(length=17))
