"""Every flag of Megatron-LM works, is accepted with the one notice, or is refused by name."""

import re
import tomllib
from pathlib import Path

import pytest

from megatron_lite.config import megatron_flags, parse_job
from megatron_lite.config.flags import Parser
from megatron_lite.config.megatron_flags import FOREIGN_FLAGS, OTHER_NAMES, foreign_flag
from megatron_lite.config.settings import spellings
from megatron_lite.errors import ConfigError

NARGS = {"switches": 0, "one_value": None, "lists": "*"}


def upstream_flags():
    text = Path(__file__).with_name("megatron_flags.txt").read_text()
    groups = re.findall(r"\[(\w+)\]([^[]*)", text)
    return {name: NARGS[arity] for arity, names in groups for name in names.split()}


def parse(text):
    return parse_job(text.split())


def written(name, row, value="7"):
    return f"--{name}" if row.nargs == 0 else f"--{name} {value}"


def test_each_of_megatrons_flags_has_exactly_one_verdict_and_takes_its_values():
    upstream = upstream_flags()
    assert len(upstream) > 990
    for name, nargs in upstream.items():
        row = foreign_flag(name)
        assert [name in spellings(), name in OTHER_NAMES, row is not None].count(True) == 1, name
        if row:
            assert row.nargs == nargs, name
        elif name in spellings():
            assert spellings()[name][0].is_switch == (nargs == 0), name


def test_the_table_has_only_megatrons_flags_and_each_once():
    table = tomllib.loads(Path(megatron_flags.__file__).with_suffix(".toml").read_text())
    groups = table["without_effect"] + table["missing"]
    assert sum(len(group.get(key, "").split()) for group in groups for key in NARGS) == len(FOREIGN_FLAGS)
    assert all(group.keys() <= {"why", *NARGS} for group in groups)
    upstream = upstream_flags()
    assert [name for name in (*FOREIGN_FLAGS, *OTHER_NAMES) if not {name, f"no-{name}"} & upstream.keys()] == []
    assert not spellings().keys() & (FOREIGN_FLAGS.keys() | OTHER_NAMES.keys())


def test_a_way_out_names_flags_that_exist():
    named = {flag for row in FOREIGN_FLAGS.values() for flag in re.findall(r"--([a-z0-9-]+)", row.why)}
    assert named - spellings().keys() == {"max-restarts"}  # That one is torchrun's.


def test_harmless_flags_and_neutral_values_change_nothing_and_give_one_notice():
    rows = {name: row for name, row in FOREIGN_FLAGS.items() if not row.missing or row.neutral}
    parsed = parse(" ".join(written(name, row, row.neutral or "7") for name, row in rows.items()))
    assert (parsed.job, parsed.given - {"phases"}) == (parse("").job, frozenset())
    (notice,) = parsed.notices
    assert re.findall(r"--([\w-]+)", notice) == list(rows)


def test_all_missing_features_are_refused_in_one_message_with_no_guess():
    rows = {name: row for name, row in FOREIGN_FLAGS.items() if row.missing}
    with pytest.raises(ConfigError) as error:
        parse(" ".join(written(name, row) for name, row in rows.items()))
    assert re.findall(r"(?m)^  --(\S+) is not supported: ", str(error.value)) == list(rows)
    assert "Did you mean" not in str(error.value)


def test_refusals_of_every_kind_and_source_come_together(tmp_path):
    (tmp_path / "job.yaml").write_text("qk_clip: true\nlr: fast\nfim-data: false\nDDP-impl: local\nlocal_rank: 0")
    with pytest.raises(ConfigError) as error:
        parse(f"--xielu --goldfish-k 50 --fp8-recipe delayed --sft --preset nobody --config {tmp_path}/job.yaml")
    heading, *lines = str(error.value).splitlines()
    causes = ["--xielu", "--goldfish-k", "'delayed'", "--sft", "line 2: lr", "line 1: qk-clip", "--preset nobody"]
    assert heading == "7 settings are refused:"
    assert all(cause in line for cause, line in zip(causes, lines, strict=True))


@pytest.mark.parametrize("flags", ["--fim-rate=0.0", "--fim-rate 0.5 --fim-rate 0", "--spec local", "--no-qk-clip"])
def test_a_neutral_value_may_be_written_in_any_way(flags):
    assert "no effect" in parse(flags).notices[0]


@pytest.mark.parametrize(
    "flags",
    ["--use-legacy-models --num-experts 2", "--override-opt_param-scheduler --use-checkpoint-opt_param-scheduler"],
)
def test_a_harmless_flag_is_refused_where_it_would_matter(flags):
    with pytest.raises(ConfigError, match=flags.split()[0].replace("_", "-")):
        parse(flags)


@pytest.mark.parametrize(
    ("flag", "meant"),
    [
        ("num_layers", "num-layers"),
        ("hiden-size", "hidden-size"),
        ("lr-deacy-style", "lr-decay-style"),
        ("seq-len", "seq-length"),
        ("microbatch-size", "micro-batch-size"),
        ("use-flash-atn", "use-flash-attn"),
        ("tensor-parallel-size", "tensor-model-parallel-size"),
        ("k-lora-rank", None),
        ("v-lora-alpha", None),
        ("adam-beta3", None),
        ("moe-num-experts", None),
        ("tokenizer-file", None),
        ("valid-num-workers", None),
        ("wandb-name", None),
        ("max-lr", None),
    ],
)
def test_only_a_misspelling_gets_a_hint(flag, meant):
    with pytest.raises(ConfigError) as error:
        parse(f"--{flag} 1")
    assert re.findall(r"Did you mean --(.*)\?", str(error.value)) == ([meant] if meant else [])


@pytest.mark.parametrize("name", OTHER_NAMES)
def test_another_name_sets_what_it_stands_for(name):
    value = "" if upstream_flags()[name] == 0 else " 3"
    assert parse(f"--{name}{value}").job == parse(f"--{' '.join(OTHER_NAMES[name])}{value}").job != parse("").job


def test_a_scripts_own_flag_wins_over_the_table():
    parser = Parser()
    parser.add_argument("--batch-size", type=int)
    assert parse_job(["--batch-size", "3"], parser).extras["batch_size"] == 3
