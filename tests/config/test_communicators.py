import pytest

from megatron_lite.config import parse_job
from megatron_lite.config.communicators import communicator_settings
from megatron_lite.errors import ConfigError
from megatron_lite.layout.communicators import CommunicatorOptions, CommunicatorSettings
from megatron_lite.resolution.changes import run_settings

ALL_FLAGS = "--no-high-priority-streams --high-priority-stream-groups tp --pipeline-max-ctas 2 --pipeline-late-receives"


def settings(flags):
    return communicator_settings(parse_job(flags.split()).job.training)


def with_file(tmp_path, text, flags=""):
    (tmp_path / "nccl.yaml").write_text(text)
    return settings(f"--nccl-communicator-config-path {tmp_path / 'nccl.yaml'} {flags}")


def test_by_default_every_stream_has_priority_and_only_pipeline_messages_are_capped():
    default = settings("")
    assert default == CommunicatorSettings()
    assert default.options_for(("pp",), "pipeline") == CommunicatorOptions(is_high_priority_stream=True, max_ctas=4)
    assert default.options_for(("cp", "dp"), "gradients") == CommunicatorOptions(is_high_priority_stream=True)
    assert settings("--pipeline-max-ctas 0").options_for(("pp",), "pipeline").max_ctas is None


def test_named_groups_alone_get_priority():
    named = settings("--high-priority-stream-groups dp_cp ep")
    axes = [("cp", "dp"), ("cp", "dp", "ends"), ("etp", "ep"), ("tp",), ("edp",)]
    assert [named.options_for(each, "compute").is_high_priority_stream for each in axes] == [True] * 3 + [False] * 2


def test_the_file_overrides_the_defaults(tmp_path):
    text = "pp: {min_ctas: 8, is_high_priority_stream: false}\ntp: &few {max_ctas: 2, net_name: IB}\ncp: *few"
    read = with_file(tmp_path, text, "--high-priority-stream-groups cp")
    assert read.options_for(("pp",), "pipeline") == CommunicatorOptions(min_ctas=8, max_ctas=8)
    assert read.options_for(("tp",), "compute") == CommunicatorOptions(max_ctas=2, net_name="IB")
    assert read.options_for(("cp",), "compute").is_high_priority_stream


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("pipe: {max_ctas: 2}", "no group 'pipe'. The groups are cp, dp"),
        ("pp: {max_cta: 2}", "no option 'max_cta'"),
        ("pp: {max_ctas: true}", "max_ctas must be a whole number from 1"),
        ("pp: {min_ctas: 8, max_ctas: 2}", "min_ctas is above max_ctas"),
        ("pp: {net_name: 3}", "IB or socket"),
        ("pp: {is_high_priority_stream: 2}", "true or false"),
        ("max_ctas: 2", "does not map groups to options"),
        ("pp: {", "not valid YAML"),
    ],
)
def test_a_mistake_in_the_file_is_named(tmp_path, text, message):
    with pytest.raises(ConfigError, match=message):
        with_file(tmp_path, text)


def test_a_missing_file_and_an_unknown_group_are_refused(tmp_path):
    with pytest.raises(ConfigError, match="Cannot read --nccl-communicator-config-path"):
        settings(f"--nccl-communicator-config-path {tmp_path / 'none'}")
    with pytest.raises(ConfigError, match="supported values are cp, dp"):
        settings("--high-priority-stream-groups hcp")


def test_tuning_is_no_change_to_a_run():
    tuned = parse_job([*ALL_FLAGS.split(), "--nccl-communicator-config-path", "nccl.yaml"])
    assert run_settings(tuned.job) == run_settings(parse_job([]).job)
