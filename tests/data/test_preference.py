"""Pairs of a chosen and a rejected reply, from records to samples."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_lite.config.data import DataConfig
from megatron_lite.data import ByteTokenizer, build_datasets, with_chat_template
from megatron_lite.data.preference.pairs import parse_pair
from megatron_lite.data.preview import preview_sample
from megatron_lite.data.tokenizer import HuggingFaceTokenizer
from megatron_lite.errors import ConfigError, DataError

tokenizers = pytest.importorskip("tokenizers")

CHATML, _ = with_chat_template(ByteTokenizer(), "chatml")
QUESTION = {"role": "user", "content": "Tide?"}
HIGH = {"role": "assistant", "content": "High."}
LOW = {"role": "assistant", "content": "Low."}


def read(folder, records, tokenizer=CHATML, seq_length=256, scored=False, **flags):
    path = folder / "pairs.jsonl"
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    notices = []
    splits = build_datasets(
        DataConfig(preference_data_path=(str(path),), **flags),
        seq_length=seq_length,
        vocab_size=tokenizer.vocab_size,
        eod=tokenizer.eod,
        seed=1,
        tokenizer=tokenizer,
        notify=notices.append,
        scores_last_token=scored,
    )
    return splits, " ".join(notices)


def marked(dataset, tokenizer=CHATML):
    previews = [preview_sample(dataset, index, tokenizer) for index in range(dataset.samples_per_epoch)]
    documents = [document for preview in previews for document in preview.documents]
    return ["".join(f"[[{run.text}]]" if run.weight else run.text for run in runs) for _, runs in documents]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": [QUESTION], "chosen": [HIGH], "rejected": [LOW]},
        {"prompt": [QUESTION], "chosen": "High.", "rejected": "Low."},
        {"prompt": "Tide?", "chosen": [HIGH], "rejected": LOW},
        {"chosen": [QUESTION, HIGH], "rejected": [QUESTION, LOW]},
        {"prompt": "Tide?", "chosen": [QUESTION, HIGH], "rejected": [QUESTION, LOW]},
        {"prompt": [QUESTION], "chosen": [QUESTION, HIGH], "rejected": [QUESTION, LOW]},
        {
            "conversations": [{"from": "human", "value": "Tide?"}],
            "chosen": {"from": "gpt", "value": "High."},
            "rejected": LOW,
        },
    ],
)
def test_every_form_of_messages_gives_the_same_pair(tmp_path, record):
    splits, notices = read(tmp_path, [record])
    prompt = "<|im_start|>user\nTide?<|im_end|>\n<|im_start|>assistant\n"
    assert marked(splits.train) == [f"{prompt}[[High.<|im_end|>]]", f"{prompt}[[Low.<|im_end|>]]"]
    assert "nothing reads" not in notices


def test_replies_in_the_prompt_take_no_loss_and_other_keys_are_reported(tmp_path):
    record = {"chosen": [QUESTION, LOW, QUESTION, HIGH], "rejected": [QUESTION, LOW, QUESTION, LOW]}
    splits, notices = read(tmp_path, [record | {"messages": record["chosen"], "score": 3}])
    assert [text.count("[[") for text in marked(splits.train)] == [1, 1]
    assert "in 1 of 1 pairs, nothing reads the record key(s) 'messages', 'score'" in notices


@pytest.mark.parametrize(
    "record", [{"prompt": "a", "chosen": "b c", "rejected": " c</s>"}, {"chosen": "ab c", "rejected": "a c"}]
)
def test_strings_get_the_start_and_end_tokens_and_a_token_across_the_seam_is_the_replys(tmp_path, record):
    vocabulary = {"<s>": 0, "</s>": 1, "a": 2, "ab": 3, "c": 4}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.add_special_tokens(["<s>", "</s>"])
    backend.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = HuggingFaceTokenizer({"tokenizer.json": backend.to_str().encode()}, "test")
    sample = read(tmp_path, [record], tokenizer, seq_length=7)[0].train[0]
    assert sample["tokens"][:6].tolist() == [0, 3, 4, 0, 2, 4]
    assert sample["labels"][:6].tolist() == [3, 4, 1, 2, 4, 1]
    assert sample["loss_mask"].tolist() == [1, 1, 1, 1, 1, 1, 0]


@pytest.mark.parametrize("chosen", [None, "", [], [QUESTION], [{"role": "assistant", "content": ""}]])
def test_a_pair_with_no_chosen_reply_is_refused_with_its_line(tmp_path, chosen):
    records = [{"prompt": "Tide?", "chosen": "High.", "rejected": "Low."}]
    records.append(records[0] | {"chosen": chosen})
    with pytest.raises(DataError, match="line 2: the pair has no chosen reply"):
        read(tmp_path, records)
    assert "skipped 1 bad record" in read(tmp_path, records, sft_skip_bad_lines=True)[1]


def test_messages_without_a_template_are_no_bad_record(tmp_path):
    with pytest.raises(ConfigError, match="--chat-template"):
        read(tmp_path, [{"prompt": "a", "chosen": [HIGH], "rejected": [LOW]}], ByteTokenizer(), sft_skip_bad_lines=True)


@settings(max_examples=40)
@given(
    lengths=st.lists(st.tuples(st.integers(1, 9), st.integers(1, 14), st.integers(0, 14)), max_size=9),
    scored=st.booleans(),
    overlong=st.sampled_from(["drop", "truncate"]),
)
def test_samples_hold_whole_pairs_and_each_pair_is_used_or_counted(tmp_path, lengths, scored, overlong):
    records = [{"prompt": "p" * p, "chosen": "c" * c, "rejected": "r" * r} for p, c, r in [(1, 1, 1), *lengths]]
    tokenizer = ByteTokenizer()
    splits, notices = read(tmp_path, records, tokenizer, seq_length=24, scored=scored, sft_overlong=overlong)
    used = []
    for index in range(splits.train.samples_per_epoch):
        sample = splits.train[index]
        places = splits.train.places(index)
        assert places[::2] == places[1::2]
        used += places[::2]
        for document, place in enumerate(places):
            record = records[place.number - 1]
            whole = [*tokenizer.encode(record["prompt"] + record[("chosen", "rejected")[document % 2]]), tokenizer.eod]
            tokens, mask = (sample[key][sample["document_ids"] == document] for key in ("tokens", "loss_mask"))
            assert tokens.tolist() == whole[: len(tokens)]
            assert overlong == "truncate" or len(tokens) == len(whole) - (not scored)
            first_target = len(tokens) - 1 if scored else len(record["prompt"]) - 1
            assert np.flatnonzero(mask).tolist() == list(range(first_target, len(tokens)))
        assert not sample["loss_mask"][sample["document_ids"] >= len(places)].any()
    assert len(set(used)) == len(used)
    assert len(used) == len(records) or f"dropped {len(records) - len(used)} of" in notices


def test_a_split_holds_out_whole_pairs(tmp_path):
    records = [{"prompt": f"{n}?", "chosen": "yes", "rejected": "no"} for n in range(8)]
    splits, _ = read(tmp_path, records, split="3,1")
    prompts = [{text[0] for text in marked(dataset)} for dataset in splits[:2]]
    assert [len(found) for found in prompts] == [6, 2]
    assert not prompts[0] & prompts[1]


@pytest.mark.parametrize(
    "rejected", ["No.", [{"role": "user", "content": "Other?"}, {"role": "assistant", "content": "No."}]]
)
def test_a_prompt_that_only_one_side_repeats_is_not_read_twice(rejected):
    chosen = [{"role": "user", "content": "Well?"}, {"role": "assistant", "content": "Yes."}]
    with pytest.raises(DataError, match="answer different prompts"):
        parse_pair({"prompt": "Well?", "chosen": chosen, "rejected": rejected}, set())


def test_a_template_whose_tokens_the_model_lacks_is_refused(tmp_path):
    record = {"prompt": [QUESTION], "chosen": [HIGH], "rejected": [LOW]}
    with pytest.raises(ConfigError, match="259 ids, but the model has 257"):
        read(tmp_path, [record], ByteTokenizer(), chat_template="chatml")
