"""A reward model is `transformers`' sequence classifier with one label."""

from __future__ import annotations

from typing import Any

from megatron_lite.convert.huggingface.config_file import ConfigFile


def is_classifier(file: ConfigFile) -> bool:
    return any(str(name).endswith("ForSequenceClassification") for name in file.get("architectures", list, []))


def require_one_label(file: ConfigFile) -> None:
    """A file that says nothing has two."""
    if file.get("num_labels", int, len(file.get("id2label", dict, {})) or 2) != 1:
        file.refuse("architectures", "Only a classifier with one label is a reward model, and this one has more.")


def classifier_keys(architecture: str) -> dict[str, Any]:
    return {"architectures": [architecture], "num_labels": 1, "id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
