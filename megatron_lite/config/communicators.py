"""From the flags that tune NCCL, and Megatron-LM's file of communicator options, to `CommunicatorSettings`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import yaml

from megatron_lite.architecture.option import check_ranges
from megatron_lite.config.job import COMMUNICATOR_NAMES, TrainingConfig
from megatron_lite.config.yaml_file import MAX_BYTES
from megatron_lite.errors import ConfigError
from megatron_lite.layout.communicators import CommunicatorSettings

_COUNTS = {"min_ctas": range(1, 65), "max_ctas": range(1, 65), "cga_cluster_size": range(9)}
_KEYS = ("is_high_priority_stream", *_COUNTS, "net_name")


def communicator_settings(training: TrainingConfig) -> CommunicatorSettings:
    check_ranges(training)
    path = training.nccl_communicator_config_path
    by_name = _read_file(Path(path)) if path else {}
    for name in training.high_priority_stream_groups:
        by_name.setdefault(name, {})["is_high_priority_stream"] = True
    return CommunicatorSettings(
        high_priority=training.high_priority_streams and not training.high_priority_stream_groups,
        pipeline_max_ctas=training.pipeline_max_ctas,
        by_name=by_name,
    )


def _read_file(path: Path) -> dict[str, dict[str, Any]]:
    where = f"--nccl-communicator-config-path {path}"
    shape = "Write a group's name, and its options indented below it, as in 'pp: {max_ctas: 4}'."
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise ConfigError(f"{where} is larger than {MAX_BYTES >> 20} MiB, so it is another file. Check the path.")
        groups = yaml.safe_load(content) or {}
    except OSError as error:
        raise ConfigError(f"Cannot read {where}: {error.strerror}. Every node needs the file.") from None
    except (yaml.YAMLError, RecursionError, ValueError):
        raise ConfigError(f"{where} is not valid YAML. {shape}") from None
    if not isinstance(groups, dict) or not all(isinstance(options, dict) for options in groups.values()):
        raise ConfigError(f"{where} does not map groups to options. {shape}")
    for name, options in groups.items():
        if name not in COMMUNICATOR_NAMES:
            raise ConfigError(f"{where}: there is no group {name!r}. The groups are {', '.join(COMMUNICATOR_NAMES)}.")
        for key, value in options.items():
            _check_option(key, value, f"{where}, group {name}")
        if options.get("min_ctas", 0) > options.get("max_ctas", _COUNTS["max_ctas"][-1]):
            raise ConfigError(f"{where}, group {name}: min_ctas is above max_ctas. Lower it.")
    return {name: dict(options) for name, options in groups.items()}  # YAML's aliases share one mapping.


def _check_option(key: object, value: object, where: str) -> None:
    if key in _COUNTS:
        allowed = _COUNTS[str(key)]
        valid = type(value) is int and value in allowed
        wanted = f"a whole number from {allowed[0]} to {allowed[-1]}"
    elif key == "is_high_priority_stream":
        valid = isinstance(value, bool)
        wanted = "true or false"
    elif key == "net_name":
        valid = isinstance(value, str) and value.lower() in ("ib", "socket")
        wanted = "IB or socket"
    else:
        raise ConfigError(f"{where}: there is no option {key!r}. The options are {', '.join(_KEYS)}.")
    if not valid:
        raise ConfigError(f"{where}: {key} must be {wanted}.")
