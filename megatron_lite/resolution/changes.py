"""What a checkpoint records of its run, and what a resumed run has changed."""

from __future__ import annotations

import difflib
from collections.abc import Sequence
from typing import Any

from megatron_lite.architecture.option import flag_of, options_of
from megatron_lite.config import JobConfig
from megatron_lite.data.digests import Digest, changed_files
from megatron_lite.data.indexed import IndexedDataset
from megatron_lite.models.stored import Metadata

# Beside the flags, a checkpoint's settings hold a line of text, a list of `Digest`s, and the run's `History`.
_FINGERPRINT = "the training data"
DATASETS = "the datasets"
PHASES = "the phases"
# And `SecondModel.record`, if the objective has such a model.
SECOND_MODEL = "the second model"
_VALUE_LENGTH = 200
_EDITS_SHOWN = 5


def run_settings(job: JobConfig) -> dict[str, Any]:
    """The settings that steer training or place it, as JSON values by flag."""
    found = {}
    for section in (job.model, job.optimizer, job.training, job.data, job.objective):
        for name, details in options_of(section).items():
            if details.kind in ("run", "layout"):
                value = getattr(section, name)
                found[flag_of(name, details)] = list(value) if isinstance(value, tuple) else value
    if job.data.fingerprint:
        found[_FINGERPRINT] = job.data.fingerprint
    if job.objective.second_model is not None:
        found[SECOND_MODEL] = job.objective.second_model.record
    return found


def changed_settings(job: JobConfig, metadata: Metadata, *, with_data: bool = True) -> list[str]:
    """One short line for each. A caller who makes its own batches has no use for the data's settings."""
    now = run_settings(job)
    stored = dict(metadata.settings)
    records = (DATASETS, PHASES, SECOND_MODEL)
    for key in (*records, *(() if with_data else _data_keys(job)), *({_FINGERPRINT} - now.keys())):
        stored.pop(key, None)
    if not job.model.fp8:
        stored.pop("--fp8-recipe", None)  # Its return to the default means nothing once FP8 is off.
    return [
        f"{flag[:_VALUE_LENGTH]}: {_describe_change(old, now.get(flag, 'no setting of this release'))}"
        for flag, old in stored.items()
        if flag not in now or now[flag] != old
    ]


def _data_keys(job: JobConfig) -> list[str]:
    return [_FINGERPRINT, *(flag_of(name, details) for name, details in options_of(job.data).items())]


def _describe_change(old: Any, new: Any) -> str:
    if not (isinstance(old, list) and isinstance(new, list)) or len(str(old) + str(new)) <= _VALUE_LENGTH:
        return f"{shortened(old)} -> {shortened(new)}"
    before = list(map(str, old))
    after = list(map(str, new))
    if len(before) == len(after):
        edits = [(n, [a], [b]) for n, (a, b) in enumerate(zip(before, after, strict=True)) if a != b]
    else:
        blocks = difflib.SequenceMatcher(None, before, after).get_opcodes()
        edits = [(i, before[i:j], after[k:end]) for kind, i, j, k, end in blocks if kind != "equal"]
    shown = []
    for place, was, now in edits[:_EDITS_SHOWN]:
        # In a blend, a weight is followed by its dataset.
        following = before[place + len(was) : place + len(was) + 1]
        where = f"value {place + 1:,}" + "".join(f", before {shortened(word)}" for word in following)
        shown.append(f"{shortened(' '.join(was)) or 'nothing'} -> {shortened(' '.join(now)) or 'nothing'} ({where})")
    if len(edits) > _EDITS_SHOWN:
        shown.append(f"and {len(edits) - _EDITS_SHOWN:,} more")
    return "; ".join(shown)


def shortened(value: Any) -> str:
    text = str(value)
    return text if len(text) <= _VALUE_LENGTH else f"{text[: _VALUE_LENGTH // 2]}...{text[-_VALUE_LENGTH // 2 :]}"


def changed_datasets(sources: Sequence[IndexedDataset], metadata: Metadata) -> list[str]:
    """Checkpoints of the first release have no digests, and then only `changed_settings` can tell."""
    stored = metadata.settings.get(DATASETS)
    before = []
    for entry in stored if isinstance(stored, list) else ():
        match entry:
            case [str(), int(), int(), int(sampled), str()] if sampled > 0:
                before.append(Digest(*entry))
    changes = list(changed_files(before, sources))
    if len(changes) > _EDITS_SHOWN:
        return [*changes[:_EDITS_SHOWN], f"{len(changes) - _EDITS_SHOWN:,} more datasets"]
    return changes
