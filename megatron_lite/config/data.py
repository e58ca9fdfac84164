"""Settings of the datasets and the tokenizer."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, field

from megatron_lite.architecture.option import check_ranges, flag_of, option
from megatron_lite.config.blend import DEFAULT_SPLIT, parse_blend, parse_split
from megatron_lite.errors import ConfigError

# Each tokenizer type, and the fields that it cannot be built without.
_TOKENIZER_NEEDS = {
    "ByteTokenizer": (),
    "NullTokenizer": (),
    "HuggingFaceTokenizer": ("tokenizer_model",),
    "GPT2BPETokenizer": ("vocab_file", "merge_file"),
    "SentencePieceTokenizer": ("tokenizer_model",),
    "Llama2Tokenizer": ("tokenizer_model",),
    "GPTSentencePieceTokenizer": ("tokenizer_model",),
}
TOKENIZER_TYPES = tuple(_TOKENIZER_NEEDS)


@dataclass
class DataConfig:
    """Where samples come from, what marks their documents, and how text becomes tokens."""

    data_path: tuple[str, ...] = option(
        (), "Datasets that --split divides: PREFIX... (blended by size) or WEIGHT PREFIX WEIGHT PREFIX..."
    )
    train_data_path: tuple[str, ...] = option((), "Training datasets, in place of --data-path and --split.")
    valid_data_path: tuple[str, ...] = option((), "Validation datasets, beside --train-data-path.")
    test_data_path: tuple[str, ...] = option((), "Test datasets, beside --train-data-path.")
    split: str | None = option(
        None,
        f"Shares for training, validation and test. If not given: {DEFAULT_SPLIT} of --data-path, and all of "
        "--sft-data-path for training.",
    )
    sft_data_path: tuple[str, ...] = option((), "Conversations to fine-tune on: files, folders and globs.")
    sft_valid_data_path: tuple[str, ...] = option((), "Conversations to validate on, in place of --split.")
    chat_template: str | None = option(
        None, "chatml, llama3, or a Jinja file. By default, the tokenizer's own. It is saved with the checkpoint."
    )
    sft_overlong: str = option(
        "drop", "What happens to a conversation longer than --seq-length. It is counted.", choices=("drop", "truncate")
    )
    sft_skip_bad_lines: bool = option(False, "Skip and count broken conversations, in place of stopping.")
    mock_data: bool = option(False, "Use generated tokens, which need no files.")
    reset_position_ids: bool = option(False, "Restart positions at 0 after each end-of-document token.")
    reset_attention_mask: bool = option(False, "Keep attention from crossing an end-of-document token.")
    eod_mask_loss: bool = option(False, "Take no loss where the input is the end-of-document token.")
    tokenizer_type: str | None = option(
        None, "The kind of tokenizer; by default, whatever --tokenizer-model is.", choices=TOKENIZER_TYPES
    )
    tokenizer_model: str | None = option(
        None, "A Hugging Face name or folder, a tokenizer.json, a SentencePiece model, or 'bytes'."
    )
    vocab_file: str | None = option(None, "The vocab.json of a GPT2BPETokenizer.")
    merge_file: str | None = option(None, "The merges.txt of a GPT2BPETokenizer.")
    # Not a setting: what the training files held when they were opened, for a resumed run to compare.
    fingerprint: str | None = field(default=None, compare=False, repr=False)
    _: KW_ONLY
    data_cache_path: str | None = option(
        None,
        "Where tokenized conversations are kept. If not given: $MEGATRON_LITE_CACHE, or ~/.cache/megatron_lite.",
        kind="tuning",
    )
    data_args_path: str | None = option(None, "A text file that holds the value of --data-path.")
    per_split_data_args_path: str | None = option(
        None, 'A JSON file with the blends "train", "valid" and "test", in place of --train-data-path and the like.'
    )
    whole_windows: tuple[str, ...] = option(
        (),
        "Globs of datasets that begin a new epoch when --seq-length changes, so that each sample is one stretch of "
        "text. The others join up what their epoch has left.",
    )
    preference_data_path: tuple[str, ...] = option(
        (),
        "Records of prompt, chosen and rejected: files, folders and globs. --split, --chat-template, --sft-overlong "
        "and --sft-skip-bad-lines apply as to conversations.",
    )
    preference_valid_data_path: tuple[str, ...] = option((), "Pairs to validate on, in place of --split.")
    sft_reasoning_per_reply: bool = option(
        False,
        "Train each reply with its own reasoning. Where the chat template leaves that out, the conversation up to "
        "that reply becomes one of its own.",
    )
    sft_mask_empty_reasoning: bool = option(False, "Take no loss on an empty reasoning block that opens a reply.")

    def validate(self) -> None:
        """Refuse what is wrong whatever the files hold. No source is needed: a caller may bring its own."""
        check_ranges(self)
        self._validate_sources()
        self._validate_tokenizer()

    @property
    def flags_that_need_eod(self) -> list[str]:
        return self._given("reset_position_ids", "reset_attention_mask", "eod_mask_loss")

    @property
    def has_records(self) -> bool:
        """Whether the data is conversations or pairs, whose loss mask follows their replies."""
        return bool(self.sft_data_path or self.preference_data_path)

    @property
    def names_indexed_files(self) -> bool:
        return bool(self._given("data_path", "data_args_path", "train_data_path", "per_split_data_args_path"))

    def _given(self, *names: str) -> list[str]:
        return [flag_of(name) for name in names if getattr(self, name)]

    def _validate_sources(self) -> None:
        per_split_names = ("train_data_path", "valid_data_path", "test_data_path")
        per_split = self._given(*per_split_names)
        sources = self._given("mock_data", "data_path", "data_args_path", "sft_data_path") + per_split[:1]
        per_split += self._given("per_split_data_args_path")
        sources += self._given("per_split_data_args_path", "preference_data_path")
        if len(sources) > 1:
            raise ConfigError(
                f"{' and '.join(sources)} cannot be used together. Keep one source: --mock-data, or "
                "--data-path with --split, or --train-data-path with --valid-data-path and --test-data-path, "
                "or --sft-data-path, or --preference-data-path."
            )
        if self.sft_valid_data_path and not self.sft_data_path:
            raise ConfigError("--sft-valid-data-path needs conversations to train on. Give --sft-data-path.")
        switches = self._given("sft_reasoning_per_reply", "sft_mask_empty_reasoning")
        self._validate_pairs()
        if switches and sources and not self.has_records:
            raise ConfigError(f"{switches[0]} is for conversations, but {sources[0]} gives tokens. Drop it.")
        if self.chat_template and sources and not self.has_records:
            raise ConfigError(
                f"--chat-template renders conversations, but {sources[0]} gives tokens. Drop it, or give the data "
                "as --sft-data-path."
            )
        if self.sft_valid_data_path and self.split is not None:
            raise ConfigError("--sft-valid-data-path and --split both give validation data. Drop one of them.")
        if per_split and self.split is not None:
            raise ConfigError(
                f"--split divides --data-path, but {per_split[0]} is used whole. Drop --split, or give "
                "the data as --data-path."
            )
        parse_split(self.split)
        for name in ("data_path", *per_split_names):
            if items := getattr(self, name):
                parse_blend(items, flag_of(name))

    def _validate_pairs(self) -> None:
        if self.preference_valid_data_path and not self.preference_data_path:
            raise ConfigError("--preference-valid-data-path needs pairs to train on. Give --preference-data-path.")
        if self.preference_valid_data_path and self.split is not None:
            raise ConfigError("--preference-valid-data-path and --split both give validation data. Drop one of them.")
        if self.preference_data_path and self.sft_reasoning_per_reply:
            raise ConfigError(
                "--sft-reasoning-per-reply would make several conversations of one reply of a pair. Drop it."
            )

    def _validate_tokenizer(self) -> None:
        if self.tokenizer_type is not None:
            needs = _TOKENIZER_NEEDS[self.tokenizer_type]
            if missing := [flag_of(name) for name in needs if not getattr(self, name)]:
                raise ConfigError(f"--tokenizer-type {self.tokenizer_type} needs {' and '.join(missing)}.")
        elif given := self._given("vocab_file", "merge_file"):
            if self.tokenizer_model:
                raise ConfigError(
                    f"--tokenizer-model and {given[0]} name two tokenizers. Drop one, or choose with --tokenizer-type."
                )
            if len(given) == 1:
                raise ConfigError(f"A GPT-2 tokenizer needs --vocab-file and --merge-file, not only {given[0]}.")
