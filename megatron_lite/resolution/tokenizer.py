"""Settles a job's tokenizer, and makes the model's vocabulary hold it."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from megatron_lite.config import JobConfig, TransformerConfig
from megatron_lite.data import Tokenizer, build_tokenizer
from megatron_lite.data.chat import with_chat_template
from megatron_lite.data.chat.sources import given_template, own_templates
from megatron_lite.data.tokenizer import HuggingFaceTokenizer
from megatron_lite.data.tokenizer.agreement import tokenizers_agree
from megatron_lite.errors import ConfigError, DataError, UserError
from megatron_lite.resolution.weight_source import WeightSource

# For a dry run of a script whose tokenizer is on the cluster only.
_USUAL_SIZES = {
    "GPT2BPETokenizer": 50257,
    "Llama2Tokenizer": 32000,
    "SentencePieceTokenizer": 32000,
    "GPTSentencePieceTokenizer": 32000,
    "HuggingFaceTokenizer": 128256,
}


def settle_vocabulary(
    job: JobConfig,
    source: WeightSource | None,
    given: frozenset[str],
    under_way: bool,
    notices: list[str],
    *,
    own: Tokenizer | None = None,
) -> Tokenizer | None:
    """Changes `job.model`, and adds to `notices`. A run that is `under_way` can take no new tokens.

    The caller's `own` tokenizer stands for one that the flags name.
    """
    try:
        tokenizer = _tokenizer(job, source, own, vocabulary_adopted=bool(source) and "vocab_size" not in given)
    except DataError as error:
        usual = _USUAL_SIZES.get(job.data.tokenizer_type or ("GPT2BPETokenizer" if job.data.vocab_file else ""))
        if not (job.training.dry_run and usual and not source):
            raise
        job.model.vocab_size = usual
        tokenizer = None
        notices.append(f"Assuming the usual {usual:,} token ids. Before this job can train here, fix this: {error}")
    if source and tokenizer and (own or job.data.tokenizer_model or job.data.vocab_file):
        notices += _compare_tokenizers(tokenizer, source)
    # Pairs of strings end with the tokenizer's own end of text, which a template that nobody asked for could change.
    if tokenizer and (job.data.sft_data_path or (job.data.preference_data_path and job.data.chat_template)):
        if source and under_way:
            tokenizer = _as_the_run_left_it(tokenizer, source, job.data.chat_template)
        known_stops = set(tokenizer.stop_tokens)
        tokenizer, added = with_chat_template(tokenizer, job.data.chat_template)
        if source and under_way and added and tokenizer.vocab_size > source.metadata.model().vocab_size:
            raise ConfigError(
                f"--chat-template {job.data.chat_template} adds the tokens {' '.join(added)}, which the run in "
                f"{source.path} lacks. Resume it with its own template, or start a new run from it, with "
                "--pretrained-checkpoint and another --save."
            )
        notices += _make_room(job.model, tokenizer, added, announce=not under_way)
        new_stops = set(tokenizer.stop_tokens) - known_stops
        if source and not under_way and job.data.chat_template and new_stops:
            notices += _check_stop_is_learned(job.model, tokenizer.decode(sorted(new_stops)))
    return tokenizer


def _tokenizer(
    job: JobConfig, source: WeightSource | None, own: Tokenizer | None, *, vocabulary_adopted: bool
) -> Tokenizer | None:
    """The one that the flags name, or else the source's. The model's vocabulary is made to hold it."""
    size = job.model.vocab_size
    is_null = job.data.tokenizer_type == "NullTokenizer"
    if job.training.dry_run and size and not is_null and not source:
        return None  # Its files may be on the cluster only.
    # NullTokenizer adds one id to --vocab-size, and a checkpoint's size already has it.
    given_size = size - 1 if vocabulary_adopted and is_null else size
    if named := own or build_tokenizer(job.data, given_size or None):
        if 0 < size < named.vocab_size and not is_null:
            raise ConfigError(
                f"The model's --vocab-size is {size}, but the tokenizer has {named.vocab_size} ids. Raise "
                "--vocab-size, or use the tokenizer that the model was built for."
            )
        job.model.vocab_size = max(size, named.vocab_size)
        return named
    if stored := source and source.tokenizer():
        job.model.vocab_size = max(size, stored.vocab_size)
    return stored or None


def _as_the_run_left_it(named: Tokenizer, source: WeightSource, template: str | None) -> Tokenizer:
    """The run's own tokenizer, if that is `named` with this template: its special tokens are settled."""
    with suppress(UserError):
        own = source.tokenizer()
        if not (template and isinstance(own, HuggingFaceTokenizer)) or own.vocab_size < named.vocab_size:
            return named
        if own_templates(own).get("default") != given_template(template):
            return named
        if tokenizers_agree(own, with_chat_template(named, template)[0]):
            return own
    return named


def _compare_tokenizers(named: Tokenizer, source: WeightSource) -> list[str]:
    """Not an error: a model can be taught another tokenizer, and its own may be one that cannot be read."""
    with suppress(UserError):
        if (own := source.tokenizer()) and not tokenizers_agree(own, named):
            return [
                f"The given tokenizer makes other ids than the one in {source.path}, which the weights were trained "
                "with. To use that one, drop the tokenizer flags."
            ]
    return []


def _check_stop_is_learned(model: TransformerConfig, stop: str) -> list[str]:
    """Base models often reserve a chat format's tokens without ever training their rows."""
    if not model.lora_rank or model.lora_train_embeddings or "output_layer" in model.lora_target_modules:
        return []
    return [
        f"Replies now end with {stop}, which this model may never have seen, and LoRA freezes its row. If the "
        "result does not stop, add --lora-train-embeddings."
    ]


def _make_room(model: TransformerConfig, tokenizer: Tokenizer, added: Sequence[str], *, announce: bool) -> list[str]:
    """Grow the embedding for a chat template's new tokens."""
    before = model.vocab_size
    model.vocab_size = max(before, tokenizer.vocab_size)
    # Frozen rows would leave the model unable to tell the new tokens apart, or to end a reply.
    model.lora_train_embeddings |= bool(added and model.lora_rank)
    if not (added and announce):
        return []
    notice = f"The chat template adds the tokens {' '.join(added)}."
    if model.vocab_size > before:
        notice += f" The embedding grows from {before:,} to {model.vocab_size:,} rows."
    if model.lora_rank:
        notice += " LoRA trains the embedding and the head too."
    return [notice]
