"""Finds DPO's reference or a teacher, and checks it against the model before any long work.

A checkpoint records where the second model came from, but does not hold it. So a resumed run finds it again, and
knows it by a checksum.
"""

from __future__ import annotations

import os
import re
from contextlib import suppress
from typing import Any

import torch
import xxhash

from megatron_lite.architecture.requirements import require
from megatron_lite.config import JobConfig
from megatron_lite.config.objective import SecondModel
from megatron_lite.config.second_model import second_job, trains_only_adapters, without_adapters
from megatron_lite.data import Tokenizer
from megatron_lite.data.tokenizer import NullTokenizer
from megatron_lite.data.tokenizer.agreement import tokenizers_agree
from megatron_lite.errors import CheckpointError, ConfigError, UserError
from megatron_lite.layout import Box
from megatron_lite.resolution.changes import SECOND_MODEL, shortened
from megatron_lite.resolution.job import ResolvedJob
from megatron_lite.resolution.weight_source import WeightSource
from megatron_lite.storage import locate

_WAY_OUT = "Give the weights that the run started from, as --reference-checkpoint."


def settle_second_model(
    job: JobConfig, source: WeightSource | None, tokenizer: Tokenizer | None, notices: list[str], *, resume: bool
) -> None:
    """Changes `job.objective`, and adds to `notices`. `source` and `resume` are those of the model itself."""
    settings = job.objective
    role = settings.second_role
    if role is None:
        return
    stored = _stored_record(job, source) if source and resume else None
    if path := settings.teacher_checkpoint or settings.reference_checkpoint:
        named = _open(job, path)
        checksum = _checksum(named)
        if stored is not None and stored.get("checksum") != checksum:
            notices.append(f"Changed since the checkpoint: the {role}'s weights, which were {describe_record(stored)}.")
        if stored is not None:
            is_start = stored.get("checksum") == checksum and bool(stored.get("is_start"))
        else:
            could_be = role == "reference" and not _reshapes_its_source(job)
            is_start = could_be and source is not None and _checksum(source) == checksum
        found = _from_source(job, named, tokenizer, notices, is_start=is_start)
    elif stored is not None:
        found = _find_again(job, stored, tokenizer, notices)
    else:
        found = _starting_weights(job, source, notices, under_way=bool(source and resume and source.iteration))
    settings.second_model = found
    _check_never_pruned(job, found.record)
    notices.append(f"The {role} is {describe_record(found.record)}.")


def resolve_second_job(job: JobConfig, *, with_weights: bool) -> ResolvedJob | None:
    """What an engine for the second model is built from, if it needs one."""
    second = second_job(job)
    if second is None:
        return None
    path = job.objective.second_model.record.get("path") if job.objective.second_model else None
    return ResolvedJob(second, source=_open(job, path) if path and with_weights else None)


def _open(job: JobConfig, path: str) -> WeightSource:
    try:
        return WeightSource.of_model(path, leave_out=job.checkpoint.leave_out)
    except UserError as error:
        raise CheckpointError(f"Cannot open the {job.objective.second_role}. {error}") from None


def describe_record(record: dict[str, Any]) -> str:
    if "path" in record:
        return shortened(record["path"])
    if "seed" in record:
        return f"the random model of --seed {record['seed']}"
    return "the model itself with its adapters off"


def _stored_record(job: JobConfig, source: WeightSource) -> dict[str, Any] | None:
    """None if the run had another objective so far."""
    stored = source.metadata.settings
    if stored.get("--objective") != job.objective.objective:
        return None
    record: Any = stored.get(SECOND_MODEL)
    match record:
        case {"path": str(), "checksum": str()} | {"seed": int(), "init_method_std": float() | int()}:
            return record
        case dict() if not record:
            return record
    if not (job.objective.reference_checkpoint or job.objective.teacher_checkpoint):
        raise CheckpointError(f"{source.path} does not say what its reference was. {_WAY_OUT}")
    return None


def _starting_weights(
    job: JobConfig, source: WeightSource | None, notices: list[str], *, under_way: bool
) -> SecondModel:
    # Adapters that were trained before are a part of the starting weights, so turning them off would give others.
    if trains_only_adapters(job.model) and not (source and source.metadata.model().lora_rank):
        return SecondModel(record={}, architecture=None)
    if source is None:
        record = {"seed": job.training.seed, "init_method_std": job.model.init_method_std}
        return SecondModel(record=record, architecture=without_adapters(job.model))
    require(
        not _reshapes_its_source(job),
        f"The run starts from other weights than {source.path} holds, so that is not its reference unless you say so. "
        "Give --reference-checkpoint.",
    )
    if under_way:
        notices.append(f"DPO begins after iteration {source.iteration:,}, so those are its starting weights.")
    return _from_source(job, source, None, notices, is_start=True)


def _reshapes_its_source(job: JobConfig) -> bool:
    return bool(job.checkpoint.add_weights or job.checkpoint.moe_use_upcycling)


def _find_again(job: JobConfig, stored: dict[str, Any], tokenizer: Tokenizer | None, notices: list[str]) -> SecondModel:
    if not stored:
        require(
            trains_only_adapters(job.model),
            f"The reference was the model with its adapters off, but now more than those train. {_WAY_OUT}",
        )
        return SecondModel(record=stored, architecture=None)
    if "path" not in stored:
        return SecondModel(record=stored, architecture=without_adapters(job.model))
    for path in filter(None, (stored["path"], job.checkpoint.pretrained_checkpoint)):
        with suppress(UserError):
            candidate = _open(job, path)
            if _checksum(candidate) == stored["checksum"]:
                break
    else:
        raise CheckpointError(
            f"The run's reference was {describe_record(stored)}, which is gone or holds other weights now. {_WAY_OUT}"
        )
    return _from_source(job, candidate, tokenizer, notices, is_start=bool(stored.get("is_start")))


def _from_source(
    job: JobConfig, source: WeightSource, tokenizer: Tokenizer | None, notices: list[str], *, is_start: bool
) -> SecondModel:
    """The starting weights are loaded as the model's were, with any tokens that a chat template has added."""
    stored = source.metadata.model()
    if is_start:
        architecture = job.model.architecture() if stored.lora_rank else without_adapters(job.model)
    else:
        _check_vocabulary(job, source, tokenizer, notices)
        architecture = stored.architecture()
    path = os.path.abspath(str(source.path)) if os.path.exists(str(source.path)) else str(source.path)
    record = {"path": path, "checksum": _checksum(source), "is_start": is_start}
    return SecondModel(record=record, architecture=architecture)


def _check_vocabulary(job: JobConfig, source: WeightSource, tokenizer: Tokenizer | None, notices: list[str]) -> None:
    role = job.objective.second_role
    name = f"The {role} {source.path}"
    way_out = f"Both must give each token the same id. Use a {role} of the model's own family and tokenizer."
    stored = source.metadata.model()
    require(not stored.reward_head, f"{name} is a reward model, which predicts no tokens. Use a language model.")
    require(
        stored.vocab_size == job.model.vocab_size,
        f"{name} has a vocabulary of {stored.vocab_size:,}, but the model has {job.model.vocab_size:,}. {way_out}",
    )
    if tokenizer is None:
        return
    theirs = None
    with suppress(UserError):
        theirs = source.tokenizer()
    if theirs is None:
        notices.append(f"{name} has no tokenizer that can be read, so only its vocabulary's size was checked.")
    elif not _have_same_tokens(theirs, tokenizer):
        raise ConfigError(f"{name} has a vocabulary of the model's size, but of other tokens. {way_out}")
    elif theirs.vocab_size < tokenizer.vocab_size:
        unknown = tokenizer.vocab_size - theirs.vocab_size
        notices.append(f"{name} has rows for the tokenizer's last {unknown:,} token(s), but its tokenizer lacks them.")


def _have_same_tokens(theirs: Tokenizer, ours: Tokenizer) -> bool:
    is_null = [isinstance(tokenizer, NullTokenizer) for tokenizer in (theirs, ours)]  # That kind reads no text.
    return all(is_null) if any(is_null) else tokenizers_agree(theirs, ours)


def _check_never_pruned(job: JobConfig, record: dict[str, Any]) -> None:
    saving = job.checkpoint
    if saving.save and saving.newest_kept and "path" in record:
        folder = locate(record["path"]).resolve().parent
        require(
            folder != locate(saving.save).resolve(),
            f"The {job.objective.second_role} {record['path']} is among the checkpoints of --save, which this run "
            "prunes, so a resume would not find it. Give another --save.",
        )


def _checksum(source: WeightSource) -> str:
    """The same for the same weights, whatever their format and layout.

    To be quick at any size it reads a row of one tensor of each kind. LoRA or --freeze may change only a few kinds.
    """
    names = sorted(name for name, shape in source.shapes.items() if shape and not name.startswith("optimizer."))
    # Of the last layer, since a run that freezes layers freezes the first ones.
    by_layer = sorted(names, key=lambda name: [int(number) for number in re.findall(r"\d+", name)])
    one_of_each = {re.sub(r"\.\d+\.", "..", name): name for name in by_layer}
    digest = xxhash.xxh64()
    for name in sorted(one_of_each.values()):
        shape = source.shapes[name]
        box = Box.whole(shape).along(0, 0, 1) if len(shape) > 1 else Box.whole(shape)
        digest.update(source.read(name, box).to(torch.float32).numpy().tobytes())
    return digest.hexdigest()
