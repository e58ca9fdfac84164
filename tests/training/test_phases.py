"""Runs whose blend, length, batch and RoPE change: by a plan, by resumes, and under any layout."""

import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from benchmarks.phases import measure
from megatron_lite.checkpoint import Checkpoint
from megatron_lite.cli.main import main
from megatron_lite.config import as_parsed, parse_job
from megatron_lite.config.data import DataConfig
from megatron_lite.data import IndexedDatasetWriter, build_datasets
from megatron_lite.engine import rank
from megatron_lite.errors import CheckpointError, ConfigError, DataError
from megatron_lite.planner import plan_job
from megatron_lite.resolution.step_samples import RunReader
from megatron_lite.sizing.dry_run import describe_job
from megatron_lite.testing import run_ranks
from megatron_lite.training import Engine, train
from tests.jobs import LATENT, ZERO, layout
from tests.processes import ROOT, read_metrics

# Every token has an id of its own, so a batch says what was read.
FIRST_IDS = {"a": 0, "b": 200, "c": 400}
SIZES = {"a": 197, "b": 130, "c": 67}
MODEL = """--num-layers 2 --hidden-size 8 --num-attention-heads 2 --vocab-size 480 --position-embedding-type rope
    --make-vocab-size-divisible-by 2 --init-method-std 0.3 --lr 1e-2 --lr-decay-style constant --log-interval 1
    --peak-tflops 1 --disable-bias-linear --normalization RMSNorm"""  # A start takes time by the tensor.
RUN = f"{MODEL} --num-layers 1 --seq-length 8 --global-batch-size 2"


def write(name, ids):
    with IndexedDatasetWriter(name, 480) as writer:
        for start in range(0, len(ids), 10):
            writer.add_document(ids[start : start + 10])


@pytest.fixture(autouse=True)
def corpus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, first in FIRST_IDS.items():
        write(name, np.arange(first, first + SIZES[name]))


@pytest.fixture
def seen(monkeypatch):
    """The input tokens of each sample that one process trains on."""
    samples, step = [], Engine.train_step

    def watch(engine, batch):
        samples.extend(batch.tensors["tokens"].flatten(0, 1).tolist())
        return step(engine, batch)

    monkeypatch.setattr(Engine, "train_step", watch)
    return samples


def run(folder, *flags, world_size=1):
    parsed = parse_job([*f"--load {folder} --save {folder} --metrics-file {folder}.jsonl".split(), *words(flags)])
    parsed.job.model.params_dtype = "float64"
    run_ranks(lambda _: train(parsed), world_size)
    return {record["iteration"]: record for record in read_metrics(f"{folder}.jsonl")}


def words(flags):
    return " ".join(flags).split()


def plan(*phases, **base):
    Path("plan.yaml").write_text(yaml.safe_dump({**base, "phases": list(phases)}))
    return "--config plan.yaml"


def tensors(folder):
    checkpoint = Checkpoint(folder)
    return {name: checkpoint.read(name) for name in checkpoint.tensors}


def inputs(folder, iterations):
    """What `samples` says that those steps read."""
    reader = RunReader.of_checkpoint(str(folder))
    order = reader.history.order
    draws = [order.locate(sample.index) for iteration in iterations for sample in reader.step(iteration)]
    return [[FIRST_IDS[order.members[n].name] + t for piece in pieces for t in piece] for n, _, pieces in draws]


def of_dataset(samples, name):
    return [sample for sample in samples if 0 <= sample[0] - FIRST_IDS[name] < 200]


def assert_no_replay(samples):
    """A token may come again only when its dataset has less than two samples unread."""
    for name, size in SIZES.items():
        epoch = set()
        for sample in of_dataset(samples, name):
            if epoch & set(sample):
                assert len(epoch) >= size - 1 - 2 * 15
                epoch = set()
            epoch |= set(sample)


blends = st.lists(st.sampled_from("abc"), min_size=1, unique=True).flatmap(
    lambda names: st.tuples(*(st.integers(1, 3).map(lambda w, name=name: f"{w} {name}") for name in names)).map(
        " ".join
    )
)
changes = st.fixed_dictionaries(
    {"train-data-path": blends},
    optional={
        "seq-length": st.sampled_from([4, 12, 16]),
        "global-batch-size": st.sampled_from([4, 6]),
        "rotary-base": st.sampled_from([50, 900]),
        "window-size": st.just("3,0"),
    },
)
LAYOUTS = [("", 1), (ZERO, 2), (layout(tp=2, sp=True), 2), (layout(pp=2), 2), (layout(cp=2), 2)]


@settings(
    derandomize=True, max_examples=4, deadline=None, suppress_health_check=list(HealthCheck), phases=[Phase.generate]
)
@given(
    st.lists(st.tuples(st.integers(1, 3), changes, st.booleans()), min_size=2, max_size=3),
    st.lists(st.tuples(st.integers(1, 9), st.sampled_from(LAYOUTS)), min_size=1, max_size=2),
)
def test_a_planned_run_that_is_killed_and_moved_equals_one_made_by_resumes(tmp_path_factory, seen, phases, kills):
    folder = tmp_path_factory.mktemp("runs")
    seen.clear()
    alone = f"{MODEL} --micro-batch-size 2"
    now = {"train-data-path": "2 a 1 b", "seq-length": 8, "global-batch-size": 2}
    base, entries, iteration, tokens = dict(now), [], 0, 0
    for steps, change, by_tokens in [*phases, (2, {}, False)]:
        iteration += steps
        tokens += steps * now["seq-length"] * now["global-batch-size"]
        by_hand = run(folder / "by_hand", alone, f"--train-iters {iteration}", *(f"--{k} {v}" for k, v in now.items()))
        entries.append({**({"after-tokens": tokens - 1} if by_tokens else {"after-iteration": iteration}), **change})
        now |= change
    read = list(seen)
    config = plan(*entries[:-1], **base)

    for last, (flags, world_size) in sorted(kills):

        def die(run, _, last=last):
            if run.engine.iteration > last:
                run.engine.synchronize()  # Strict ranks refuse to end with a call in flight.
                raise InterruptedError

        parsed = parse_job(words([MODEL, config, flags, f"--train-iters {iteration} --save-interval 2"]))
        parsed.job.model.params_dtype = "float64"
        parsed.job.checkpoint.save = parsed.job.checkpoint.load = str(folder / "planned")

        def attempt(_, parsed=parsed, die=die):
            try:
                train(parsed, after_step=die)
            except InterruptedError:
                return

        run_ranks(attempt, world_size)
    planned = run(folder / "planned", alone, config, f"--train-iters {iteration}")

    torch.testing.assert_close(tensors(folder / "planned"), tensors(folder / "by_hand"), rtol=0, atol=1e-9)
    for step, record in planned.items():
        assert record["lm_loss"] == pytest.approx(by_hand[step]["lm_loss"], abs=1e-9)
        assert record["tokens/a"] == by_hand[step]["tokens/a"]
    steps = range(1, iteration + 1)
    assert inputs(folder / "planned", steps) == inputs(folder / "by_hand", steps) == read
    assert_no_replay(read)


@pytest.mark.parametrize(
    ("model", "change"),
    [
        ("", {"rope-scaling-type": "yarn", "rope-scaling-factor": 2, "rope-original-max-position-embeddings": 8}),
        (f"--multi-latent-attention {LATENT}", {"rotary-scaling-factor": 4, "mscale-all-dim": 1, "window-size": 5}),
    ],
    ids=["attention", "latent attention"],
)
def test_in_one_layout_a_plan_and_a_resume_agree_in_every_bit(model, change):
    change = {"seq-length": 16, "global-batch-size": 6, "micro-batch-size": 3, "train-data-path": "c b", **change}
    common = f"{RUN} {model} --train-data-path a b --train-iters 5 --lr-warmup-iters 3 --lr-decay-style cosine"
    run("planned", common, plan({"after-iteration": 2, **change}))
    run("by_hand", common, "--exit-interval 2")
    run("by_hand", common, *(f"--{name} {value}" for name, value in change.items()))
    torch.testing.assert_close(tensors("planned"), tensors("by_hand"), rtol=0, atol=0)
    assert Checkpoint("planned").metadata["optimizer"]["steps"] == 5


@pytest.mark.parametrize("blend", ["a", "a b c", "0.1 c 0 b 0.6 a", "1 a 1 a"])
def test_one_phase_reads_the_released_order(seen, blend):
    flags = f"{RUN} --data-path {blend} --split 8,2 --global-batch-size 20 --micro-batch-size 20 --train-iters 3"
    run("run", flags, "--exit-interval 2")
    run("run", flags)
    config = DataConfig(tuple(blend.split()), split="8,2")
    released = build_datasets(config, seq_length=8, vocab_size=480, eod=None, seed=1234).train
    assert seen == [released[index]["tokens"].tolist() for index in range(60)]


@pytest.mark.parametrize("is_old", [False, True], ids=["with a record", "of the first release"])
@pytest.mark.parametrize("first", ["a b c", "1 a 2 b 1 c"])
def test_datasets_go_on_after_they_move_leave_and_come_back(seen, monkeypatch, is_old, first):
    flags = f"{RUN} --global-batch-size 8 --micro-batch-size 8"
    config = DataConfig(train_data_path=tuple(first.split()))
    one_phase = build_datasets(config, seq_length=8, vocab_size=480, eod=None, seed=1234).train
    unchanged = [one_phase[index]["tokens"].tolist() for index in range(200)]
    with monkeypatch.context() as patch:
        if is_old:
            patch.setattr(rank, "PHASES", "--unknown")
        run("run", flags, f"--train-data-path {first} --train-iters 1")
    for suffix in (".bin", ".idx"):
        Path(f"c{suffix}").unlink()
    run("run", flags, "--train-data-path 3 b 1 a --train-iters 2")
    run("run", flags, "--train-data-path b --train-iters 3")
    for suffix in (".bin", ".idx"):
        shutil.move(f"a{suffix}", f"moved{suffix}")
    last = run("run", flags, "--train-data-path 1 b 3 moved --train-iters 5")[5]
    for name in "ab":
        own = of_dataset(seen, name)
        assert own == of_dataset(unchanged, name)[: len(own)]
        assert last[f"tokens/{name}"] == 8 * len(own)
        assert last[f"epochs/{name}"] == pytest.approx(len(own) / ((SIZES[name] - 1) // 8))


def test_joined_samples_keep_true_labels_and_whole_windows_are_one_stretch(monkeypatch, capsys):
    batches, step = [], Engine.train_step
    monkeypatch.setattr(Engine, "train_step", lambda engine, batch: batches.append(batch) or step(engine, batch))
    longer = {"after-iteration": 1, "seq-length": 16, "whole-windows": "b"}
    packed = "--tokenizer-type NullTokenizer --reset-attention-mask --reset-position-ids"
    run("run", RUN, packed, "--train-data-path 1 a 1 b --train-iters 2", plan(longer))
    joined, whole = ({key: value[n, 0].tolist() for key, value in batches[1].tensors.items()} for n in (0, 1))
    assert joined["labels"] == [token + 1 for token in joined["tokens"]]
    assert joined["position_ids"] == [*range(8), *range(8)]
    assert batches[1].documents == [((0, 8, 16),), ((0, 16),)]
    assert np.diff(whole["tokens"]).tolist() == [1] * 15
    assert inputs("run", [2]) == [joined["tokens"], whole["tokens"]]
    assert "join up the unread windows of a," in capsys.readouterr().err


@pytest.mark.parametrize(
    ("blend", "is_guessed"), [("1 new/b 1 new/a", False), ("1 c 1 new/b 1 new/a", False), ("1 x 1 y", True)]
)
def test_datasets_of_the_first_release_go_on_when_they_move_as_the_blend_changes(
    seen, monkeypatch, capsys, blend, is_guessed
):
    flags = f"{RUN} --global-batch-size 12 --micro-batch-size 12"
    with monkeypatch.context() as patch:
        patch.setattr(rank, "PHASES", "--unknown")
        run("run", flags, "--train-data-path 2 a 1 b --train-iters 1")
    Path("new").mkdir()
    for old, new in zip("ab", "xy" if is_guessed else ["new/a", "new/b"], strict=True):
        for suffix in (".bin", ".idx"):
            shutil.move(old + suffix, new + suffix)
    run("run", flags, f"--train-data-path {blend} --train-iters 2")
    assert len({sample[0] for sample in seen}) == 24
    assert ("as a to be x" in capsys.readouterr().err) == is_guessed


def test_a_restart_within_a_later_phase_finds_no_change(capsys):
    config = plan({"after-iteration": 1, "train-data-path": "c b", "seq-length": 16, "rotary-base": 50})
    for _ in range(2):
        run("run", RUN, config, "--train-data-path a b --train-iters 3 --exit-interval 2")
    printed = capsys.readouterr().err
    assert "Changed" not in printed and "Kept" not in printed
    assert "whatever the flags say: --rotary-base, --seq-length, --train-data-path." in printed


def test_changes_that_lose_the_order_are_named(capsys):
    run("run", RUN, "--train-data-path a b --train-iters 1")
    write("b", np.arange(200, 300))
    run("run", RUN, "--train-data-path a b --train-iters 2 --seed 3")
    printed = capsys.readouterr().err
    assert "has another size than it had" in printed
    assert "another --seed reshuffles" in printed


def test_the_batch_schedule_counts_tokens_across_a_change_of_length():
    Path("job.yaml").write_text(
        "step-batch-size-schedule: 0:1 20:2 0.1K:3\nphases:\n- {after-iteration: 3, seq-length: 16}"
    )
    records = run("run", MODEL, "--config job.yaml --seq-length 8 --mock-data --train-samples 12")
    # 20 tokens round down to two samples, and 100 to four more of 16 after the first 32.
    assert [record["consumed_samples"] for record in records.values()] == [1, 2, 4, 6, 8, 11, 14]


def test_skipped_steps_pass_over_their_samples_and_update_nothing(seen, capsys):
    flags = f"{RUN} --train-data-path a --train-iters 5"
    run("whole", flags)
    everything = list(seen)
    seen.clear()
    for _ in range(2):
        records = run("run", flags, "--iterations-to-skip 2 3 5 --exit-interval 3")
    assert seen == everything[:2] + everything[6:8]
    assert list(records) == [1, 4]
    assert (Checkpoint("run").iteration, Checkpoint("run").metadata["optimizer"]["steps"]) == (5, 2)
    capsys.readouterr()
    assert main(["samples", "run", "--iteration", "2"]) == 0
    assert "Iteration 2 passes over 2 sample(s)" in capsys.readouterr().out
    run("whole", flags, "--iterations-to-skip 2")
    assert "Iteration 2 is trained already" in capsys.readouterr().err


def test_each_dataset_is_validated_on_the_same_samples_in_every_phase_and_layout():
    flags = f"{RUN} --lr 0 --split 6,4 --multiple-validation-sets --eval-interval 1 --eval-iters 2"
    run("run", flags, "--data-path 9 a 1 b --train-iters 1")
    later = "--data-path c b --seq-length 16 --global-batch-size 6 --train-iters 2"
    run("run", flags, later, layout(cp=2), world_size=4)
    before, after = read_metrics("run.jsonl", "valid_loss/a")
    for name in "ab":
        assert after[f"valid_loss/{name}"] == pytest.approx(before[f"valid_loss/{name}"], abs=1e-9)
    assert before["valid_loss/a"] != before["valid_loss/b"]
    assert "valid_loss/c" in after.keys() - before.keys()
    means = [record["valid_loss"] for record in read_metrics("run.jsonl", "valid_loss")]
    assert means == pytest.approx([(before["valid_loss/a"] + before["valid_loss/b"]) / 2] * 2)

    listed = f"{RUN} --lr 0 --train-data-path a --eval-interval 1 --train-iters 1"
    run("both", listed, "--valid-data-path 9 b 1 c --multiple-validation-sets")
    run("alone", listed, "--valid-data-path c")
    assert read_metrics("both.jsonl", "valid_loss/c")[0]["valid_loss/c"] == pytest.approx(
        read_metrics("alone.jsonl", "valid_loss")[0]["valid_loss"]
    )


@pytest.mark.parametrize("model", [RUN, "--preset llama3-8b --ffn-hidden-size 8 --num-query-groups 2 " + RUN])
def test_rope_changes_when_asked_and_never_by_a_flag_left_out(capsys, model):
    flags = f"{model} --mock-data"
    run("run", flags, "--train-iters 1")
    run("run", flags, "--train-iters 2 --rotary-base 77 --window-size 3,0 --max-position-embeddings 64")
    assert "--rotary-base is 77.0 here" in capsys.readouterr().err
    run("run", flags, "--train-iters 3")
    printed = capsys.readouterr().err
    assert "Kept from the checkpoint, since no flag asks for a change: --rotary-base 77.0" in printed
    assert "Changed as asked" not in printed
    metadata = Checkpoint("run").metadata
    stored = [metadata["architecture"][name] for name in ("rotary_base", "window_size", "max_position_embeddings")]
    assert (stored, metadata["optimizer"]["steps"]) == ([77, [3, 0], 64], 3)
    with pytest.raises(ConfigError, match="--rotary-base is"):
        Engine(flags).load("run")
    assert Engine("--pretrained-checkpoint run --rotary-base 99").job.model.window_size == (3, 0)


def test_a_damaged_checkpoint_falls_back_into_its_earlier_phase():
    flags = RUN, "--train-data-path a --train-iters 5 --save-interval 1"
    config = plan({"after-iteration": 3, "seq-length": 16, "rotary-base": 50, "train-data-path": "b"}, rotary_base=9)
    run("whole", *flags, config)
    run("run", *flags, config, "--save-interval 2 --exit-interval 4")
    for file in Path("run/iter_0000004").glob("*.safetensors"):
        file.write_bytes(file.read_bytes()[:-64] + b"\xff" * 64)
    run("run", *flags, config)
    torch.testing.assert_close(tensors("run"), tensors("whole"), rtol=0, atol=0)


def test_blends_in_files_equal_those_on_the_command_line(seen):
    Path("blend.txt").write_bytes("\ufeff1 a\r\n3 b\r\n".encode())
    Path("splits.json").write_text(json.dumps({"train": [1, "a", 3, "b"], "valid": "c", "test": None}))
    sources = [
        "--train-data-path 1 a 3 b",
        "--data-args-path blend.txt --split 1",
        "--per-split-data-args-path splits.json",
    ]
    for number, source in enumerate(sources):
        run(f"run{number}", RUN, source, "--train-iters 2")
    assert seen == seen[:4] * 3


@pytest.mark.parametrize(
    ("phases", "flags", "error", "message"),
    [
        ([{"seq-length": 6}], layout(cp=2), ConfigError, "after iteration 2: --seq-length 6 cannot be split"),
        ([{"global-batch-size": 3}], "--micro-batch-size 2", ConfigError, "after iteration 2: --global-batch-size 3"),
        ([{"train-data-path": "nowhere"}], "", DataError, "after iteration 2: .*no dataset at nowhere"),
        ([{"train-data-path": "c", "seq-length": 80}], "", DataError, "c.bin has 67 tokens"),
        ([{"train-data-path": "c"}], "--vocab-size 300", DataError, "c.bin has token 466"),
        ([{"train-data-path": None}], "", DataError, "after iteration 2: The blend has no dataset"),
        ([{"data-path": "c"}], "", ConfigError, "cannot be used together"),
        ([{"lr": 1}], "", ConfigError, "sets lr, but a phase may change only"),
        ([{}], "", ConfigError, "changes nothing"),
        ([{"seq-length": 4}, {"seq-length": 8}], "", ConfigError, "List the phases in order"),
        ([{"seq-length": 4}, {"after-tokens": 1, "seq-length": 8}], "", ConfigError, "no later than the one before"),
        ([{"seq-length": 16}], "--position-embedding-type learned_absolute", ConfigError, "position table"),
        ([{"seq-length": 16, "whole-windows": "z*"}], "", ConfigError, "z\\* matches no dataset"),
    ],
)
def test_a_mistake_in_any_phase_comes_before_the_first_step(phases, flags, error, message):
    config = plan(*(phase if "after-tokens" in phase else {"after-iteration": 2, **phase} for phase in phases))
    with pytest.raises(error, match=message):
        run("run", RUN, "--train-data-path a --train-iters 9", config, flags, world_size=1 + ("context" in flags))
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("phase:\n- after-iteration: 1\n  seq-length: 4", "line 1: phase lists .* only 'phases' may"),
        ("data-path:\n- a: 1\n- b: 2", "line 1: data-path lists .* plain values"),
        ("after-tokens: 1B\nseq-length: 4", "line 1: after-tokens starts a phase"),
    ],
)
def test_a_plan_in_the_wrong_place_is_told_the_right_one(text, message):
    Path("job.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        parse_job(["--config", "job.yaml"])


def test_a_dropped_plan_and_a_change_of_rope_that_does_nothing_are_warned_of(capsys):
    flags = f"{RUN} --mock-data --train-iters 2"
    config = plan({"after-iteration": 1, "rotary-base": 50, "rope-scaling-factor": 4})
    run("run", flags, config, "--exit-interval 1")
    assert "the change of --rope-scaling-factor has no effect" in capsys.readouterr().err

    def warnings(*more):
        _, notices = describe_job(as_parsed(words([flags, "--load run --dry-run", *more])), 1)
        return " ".join(notice for notice in notices if "WARNING" in notice)

    assert "planned 1 more phase(s), from iteration 2 on" in warnings()
    assert "the change of --rope-scaling-factor has no effect" in warnings(config)
    assert not warnings(config, "--rope-scaling-type linear")


def test_a_malformed_record_is_refused(monkeypatch):
    monkeypatch.setattr("megatron_lite.resolution.history._words", lambda numbers: "-1")
    run("run", RUN, "--train-data-path a --train-iters 1")
    with pytest.raises(CheckpointError, match="record of its phases"):
        run("run", RUN, "--train-data-path a --train-iters 2")


def test_the_dry_run_and_the_planner_size_for_the_largest_phase():
    config = plan({"after-iteration": 2, "seq-length": 64, "global-batch-size": 8, "train-data-path": "later"})
    flags = f"{RUN} {config} --train-data-path a --train-iters 9"
    report, notices = describe_job(as_parsed(f"{flags} --dry-run"), 1)
    assert "8 samples of 64 tokens" in report
    assert any("no dataset at later" in notice for notice in notices)
    plans = plan_job(flags, 4)
    assert {found.job.training.seq_length for found in plans} == {64}
    assert all(found.layout.dp * found.job.training.micro_batch_size <= 2 for found in plans)
    auto = plan({"after-iteration": 1, "seq-length": 16})
    records = run("run", RUN, auto, "--train-data-path a --train-iters 2 --auto-parallel --hardware h100-sxm")
    assert [record["tokens/a"] for record in records.values()] == [16, 48]


def test_dpo_is_planned_with_phases_unless_they_change_what_its_reference_sees():
    flags = f"{RUN} --objective dpo"
    (best,) = plan_job(f"{flags} {plan({'after-iteration': 2, 'global-batch-size': 4, 'seq-length': 16})}", 1, top=1)
    assert best.job.training.seq_length == 16
    with pytest.raises(ConfigError, match="the reference would not follow"):
        Engine(f"{flags} {plan({'after-iteration': 2, 'rotary-base': 500})}")


def test_samples_prints_past_and_future_steps(seen, capsys):
    flags = RUN, "--train-data-path a b --train-iters 4", plan({"after-iteration": 3, "train-data-path": "c"})

    def told(*arguments):
        capsys.readouterr()
        assert main(["samples", *words(arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    run("run", *flags, "--exit-interval 2")
    steps = [told(f"run --iteration {iteration}") for iteration in (1, 2, 3, 4)]
    assert [step["past"] for step in steps] == [True, True, False, False]
    assert told(*flags, "--iteration 4")["samples"] == steps[3]["samples"]
    run("run", *flags)
    samples = [sample for step in steps for sample in step["samples"]]
    assert [[token for found in sample["documents"] for token in found["ids"]][:-1] for sample in samples] == seen
    for sample in samples:
        for found in sample["documents"]:
            assert {(token - FIRST_IDS[sample["dataset"]]) // 10 for token in found["ids"]} == {found["document"]}
    used = Counter(sample["dataset"] for sample in samples)
    assert {found["name"]: found["tokens"] / 8 for found in told("run")["datasets"]} == used


@pytest.mark.parametrize("recipe", ["annealing", "long_context"])
def test_the_recipes_of_the_docs_run(recipe):
    """The files as the page shows them, with each start and length scaled down."""
    text = (ROOT / "docs/phases.md").read_text().split(f"# {recipe}.yaml\n")[1].split("```")[0]
    job = yaml.safe_load(text)
    Path("data").mkdir()
    for number, name in enumerate(("web", "code", "math", "books")):
        write(f"data/{name}", np.random.default_rng(number).integers(256, size=9000))
    for number, phase in enumerate(job["phases"], 1):
        phase |= {key: 2 * number * 32 ** (key == "after-tokens") for key in phase if key.startswith("after-")}
        phase |= {key: phase[key] // 1024 for key in phase.keys() & {"seq-length"}}
        phase |= dict.fromkeys(phase.keys() & {"global-batch-size"}, 2)
    Path("job.yaml").write_text(yaml.safe_dump(job))
    tiny = """--ffn-hidden-size 8 --num-query-groups 2 --global-batch-size 4 --no-bf16 --tokenizer-model bytes
        --train-iters 6 --lr-warmup-iters 1 --lr-wsd-decay-iters 2 --eval-iters 1 --kv-channels 4
        --lr-decay-style WSD"""
    last = run("run", "--config job.yaml", RUN, tiny, layout())[6]
    if recipe == "annealing":
        assert last["tokens/math"] > 0
        assert read_metrics("run.jsonl", "valid_loss/math")
    else:
        assert last["tokens/books"] > 0
        assert main(["export", "run", "hf", "--format", "hf", "--dtype", "float32"]) == 0
        exported = json.loads(Path("hf/config.json").read_text())
        assert (exported["rope_theta"], exported["max_position_embeddings"]) == (16_000_000, 64)


def test_the_benchmark_runs():
    assert min(measure(datasets=5, phases=3, samples=20).values()) > 0
