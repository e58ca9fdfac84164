import dataclasses
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.architecture.syntax import parse_layer_pattern
from megatron_lite.config import BatchSchedule, TransformerConfig, flops_per_token, parse_job, validate_job
from megatron_lite.config.flags import preset_names
from megatron_lite.config.settings import spellings
from megatron_lite.errors import ConfigError
from megatron_lite.models import count_parameters


def parse(text, *more):
    return parse_job([*text.split(), *map(str, more)])


def from_yaml(tmp_path, content, flags=""):
    path = tmp_path / "job.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return parse(flags, "--config", path).job


def test_flags_override_the_file_which_overrides_the_preset(tmp_path):
    content = "preset: llama-tiny\nnum_layers: 6\nhidden-size: 64\ntrain-iters: 5\n"
    job = from_yaml(tmp_path, content, "--hidden-size 32 --hidden-size 48 --no-swiglu --train-samples 9")
    assert (job.model.normalization, job.model.num_layers, job.model.hidden_size) == ("RMSNorm", 6, 48)
    assert (job.model.activation, job.model.gated_linear_unit) == ("gelu", False)
    assert (job.training.train_iters, job.training.train_samples) == (None, 9)


def test_megatrons_spellings_keep_their_meaning():
    job = parse(
        """--hidden-size 4096 --swiglu --disable-bias-linear --untie-embeddings-and-output-weights --no-load-optim
        --apply-layernorm-1p --norm-epsilon 1e-6 --position-embedding-type rope --no-position-embedding
        --group-query-attention --recompute-activations --lr-decay-style WSD --rampup-batch-size 8 8 1e6"""
    ).job
    model = job.model
    assert (model.ffn_hidden_size, model.num_query_groups, model.layernorm_epsilon) == (10880, 1, 1e-6)
    assert not (model.add_bias_linear or model.share_embeddings_and_output_weights or job.checkpoint.load_optim)
    assert model.layernorm_zero_centered_gamma and model.recomputes("core_attn")
    assert (model.position_embedding_type, job.training.rampup_batch_size) == ("rope", (8, 8, 10**6))


def test_a_path_may_start_at_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/users/me")
    assert from_yaml(tmp_path, "save: ~/run").checkpoint.save == "/users/me/run"


def test_every_switch_has_a_no_form():
    for name, (setting, _) in spellings().items():
        if setting.is_switch and not name.startswith("no-") and setting.section != "shorthands":
            on, off = (parse(flags).job for flags in (f"--{name}", f"--{name} --no-{name}"))
            assert on != off, name


def test_flags_without_effect_give_one_notice():
    (notice,) = parse("--use-flash-attn --ckpt-format torch_dist --no-masked-softmax-fusion").notices
    assert "--use-flash-attn --ckpt-format --no-masked-softmax-fusion" in notice


def test_query_groups_without_their_switch_are_ignored_aloud():
    parsed = parse("--num-attention-heads 8 --num-query-groups 2")
    assert parsed.job.model.num_query_groups == 8
    assert "--group-query-attention" in parsed.notices[0]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--num-layer 2", "Did you mean --num-layers"),
        ("--lr fast", "--lr cannot be 'fast'"),
        ("--num-layers 2.5", "whole number"),
        ("--moe-router-load-balancing-type sinkhorn", "sinkhorn.*seq_aux_loss"),
        ("--moe-expert-capacity-factor 1", "never drop"),
        ("--bf16 true", "--no-NAME"),
        ("--preset llama9", "llama3-8b"),
        ("--lr", "expected one argument"),
        ("--config nowhere.yaml", "nowhere.yaml"),
    ],
)
def test_a_bad_flag_is_named(flags, message):
    with pytest.raises(ConfigError, match=message):
        parse(flags)


YAML = "# é\nmodel:\n  num_layers: 010\n  bf16: yes\nlr: 1e-4\nsplit: [98, 2]\ndata-path: 0.3 a 0.7 b\nsave:\n"


@pytest.mark.parametrize(
    "content",
    [YAML, YAML.replace("\n", "\r\n"), YAML.encode("utf-8-sig"), YAML.encode("utf-16"), "---\n" + YAML.rstrip()],
    ids=["plain", "crlf", "bom", "utf-16", "marker"],
)
def test_a_yaml_file_reads_as_people_write_it(tmp_path, content):
    job = from_yaml(tmp_path, content)
    assert (job.model.num_layers, job.model.bf16, job.optimizer.lr, job.checkpoint.save) == (10, True, 1e-4, None)
    assert (job.data.split, job.data.data_path) == ("98,2", ("0.3", "a", "0.7", "b"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("lr: 1\nnum_layer: 2", "line 2: num-layer is unknown.*num-layers"),
        ("lr: 1\nlr: 2", "line 2: lr was already set"),
        ("lr: [1", "not valid YAML"),
        ("- lr", "name: value"),
        ("bf16:", "is a switch"),
        ("save: !!python/name:os.getcwd ''", "no tag"),
        ("a: " + "[" * 5000, "nests deeper"),
        ("a: &a\n  b: *a", "nests deeper"),
        ("#" * 2**21, "larger than"),
    ],
    ids=range(9),
)
def test_a_bad_yaml_file_is_refused_with_its_line(tmp_path, content, message):
    with pytest.raises(ConfigError, match=message):
        from_yaml(tmp_path, content)


@given(
    st.lists(st.sampled_from(["lr", "bf16", "split", "<<", ": ", "\n", "  ", "- ", "[", "]", "&a ", "*a", "1", "'"]))
)
def test_any_yaml_gives_a_job_or_a_config_error(tmp_path, pieces):
    try:
        assert from_yaml(tmp_path, "".join(pieces)).model.num_layers == 0
    except ConfigError as error:
        assert "job.yaml" in str(error)


def test_a_layer_pattern_is_read_and_never_run():
    assert parse_layer_pattern("([0]*2+2*[1,0])") == (0, 0, 1, 0, 1, 0)
    for text in ("len([1])", "[1]*10**9", "[1]*999999999", "("):
        with pytest.raises(ValueError, match="pattern"):
            parse_layer_pattern(text)


def test_derived_sizes_follow_later_changes():
    config = TransformerConfig(2, 12, 4, 10, sequence_parallel_enabled=True)
    config.hidden_size = 24
    assert (config.ffn_hidden_size, config.kv_channels, config.vocab_size) == (96, 6, 10)
    copy = dataclasses.replace(config, hidden_size=8, kv_channels=7, sequence_parallel=False)
    assert (copy.ffn_hidden_size, copy.kv_channels) == (32, 7)
    assert (config.sequence_parallel, copy.sequence_parallel_enabled) == (True, False)


def test_a_dtype_is_a_string_or_torchs():
    configs = [TransformerConfig(params_dtype=torch.bfloat16), TransformerConfig(params_dtype="bfloat16")]
    assert {config.dtype_name for config in [*configs, TransformerConfig(bf16=True)]} == {"bfloat16"}


@pytest.mark.parametrize(
    ("preset", "parameters"),
    [
        ("gpt2", 124_439_808),
        ("llama2-7b", 6_738_415_616),
        ("llama3-8b", 8_030_261_248),
        ("mixtral-8x7b", 46_702_792_704),
    ],
)
def test_a_preset_has_its_published_size(preset, parameters):
    assert count_parameters(parse("--preset", preset).job.model) == parameters


@pytest.mark.parametrize("preset", preset_names())
def test_every_preset_is_valid(preset):
    assert validate_job(parse("--preset", preset).job, 1).world_size == 1


def test_flops_count_active_weights_the_head_and_half_of_attention():
    model = parse("--preset mixtral-8x7b").job.model
    active = 32 * (2 * 4096 * 4096 + 2 * 4096 * 1024 + 2 * 3 * 4096 * 14336 + 8 * 4096) + 32000 * 4096
    assert flops_per_token(model, 4096) == 6 * active + 6 * 32 * 4096 * 32 * 128


def test_the_batch_ramps_up_as_in_megatron():
    batches = BatchSchedule(
        parse("--global-batch-size 8 --rampup-batch-size 2 2 12 --train-samples 35").job.training, 1
    )
    assert [batches.size(consumed) for consumed in (0, 2, 4, 8, 14, 22)] == [2, 2, 4, 6, 8, 8]
    assert batches.last_iteration() == batches.last_iteration(3, 8) == 6


def test_reading_settings_and_help_load_no_torch():
    script = (
        "import sys, contextlib; from megatron_lite import TransformerConfig; from megatron_lite.cli import main\n"
        "with contextlib.suppress(SystemExit): main(['train', '--help'])\n"
        "assert 'torch' not in sys.modules"
    )
    assert (
        "--num-layers"
        in subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
    )
