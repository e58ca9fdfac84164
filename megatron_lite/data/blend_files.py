"""Reads the blends that `--data-args-path` and `--per-split-data-args-path` keep in files."""

from __future__ import annotations

import json
from dataclasses import replace
from typing import Any

from megatron_lite.config.blend import parse_blend
from megatron_lite.config.data import DataConfig
from megatron_lite.data.records.streams import as_text, open_bytes
from megatron_lite.errors import DataError

_MAX_CHARACTERS = 2**26
_SPLITS = ("train", "valid", "test")


def with_blends_read(config: DataConfig) -> DataConfig:
    """`config`, as if the command line had given what those files hold."""
    if path := config.data_args_path:
        words = tuple(_read_text(path, "--data-args-path").split())
        if not words:
            raise DataError(f"--data-args-path {path} is empty. Write WEIGHT PREFIX, or PREFIX, for each dataset.")
        parse_blend(words, f"--data-args-path {path}")
        return replace(config, data_path=words, data_args_path=None)
    if path := config.per_split_data_args_path:
        train, valid, test = _read_splits(path)
        return replace(
            config, train_data_path=train, valid_data_path=valid, test_data_path=test, per_split_data_args_path=None
        )
    return config


def _read_text(path: str, flag: str) -> str:
    try:
        with open_bytes(path, lambda _: None) as content:
            text = as_text(content)[1].read(_MAX_CHARACTERS + 1)
    except DataError as error:
        raise DataError(f"{flag}: {error}") from None
    if len(text) > _MAX_CHARACTERS or "\0" in text:
        raise DataError(f"{flag} {path} is no list of datasets: it is too large, or not text. Check the path.")
    return text


def _read_splits(path: str) -> list[tuple[str, ...]]:
    where = f"--per-split-data-args-path {path}"
    form = 'Write {"train": "0.7 web 0.3 code", "valid": ["held_out"], "test": null}.'
    text = _read_text(path, "--per-split-data-args-path")
    try:
        blends: Any = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{where} is not valid JSON: {error}. {form}") from None
    if not isinstance(blends, dict) or not blends.get("train"):
        raise DataError(f'{where} has no blend named "train". {form}')
    if unknown := sorted(blends.keys() - set(_SPLITS)):
        raise DataError(f"{where} has the key {unknown[0][:50]!r}, which is no split. {form}")
    found = []
    for name in _SPLITS:
        blend = blends.get(name) or []
        items = blend.split() if isinstance(blend, str) else blend
        if not isinstance(items, list) or any(type(item) not in (str, int, float) for item in items):
            raise DataError(f'{where}: "{name}" must be a string, or a list of weights and prefixes. {form}')
        found.append(tuple(map(str, items)))
        if items:
            parse_blend(found[-1], f'"{name}" of {where}')
    return found
