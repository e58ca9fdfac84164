import json

import pytest

from megatron_lite.cli import main
from megatron_lite.config.data import DataConfig
from megatron_lite.data import IndexedDatasetWriter, build_datasets

CHAT = "--sft-data-path chats.jsonl --tokenizer-model bytes --chat-template chatml --seq-length 40"


@pytest.fixture
def preview(tmp_path, monkeypatch, capsys):
    pytest.importorskip("tokenizers")
    monkeypatch.chdir(tmp_path)
    messages = [{"role": "user", "content": "Tide?\x1b"}, {"role": "assistant", "content": "Haute é", "weight": 0.1}]
    (tmp_path / "chats.jsonl").write_text("\n" + json.dumps({"messages": messages, "id": 1}))
    with IndexedDatasetWriter("web", 257) as writer:
        for number in range(40):
            writer.add_document([*f"Text {number:02}".encode(), 256])

    def run(flags):
        return main(["preview", *flags.split()]), *capsys.readouterr()

    return run


def test_a_conversation_is_shown_with_its_source_targets_and_weight(preview):
    code, out, err = preview(CHAT)
    assert (code, out) == (
        0,
        "=== Sample 0: 9 target(s), 6 token(s) of padding\n--- chats.jsonl, line 2\n<|im_start|>user\n"
        "Tide?\\x1b<|im_end|>\n<|im_start|>assistant\n[[Haute é<|im_end|>]]x0.1\n\n",
    )
    assert "record key(s) 'id'" in err


def test_json_has_the_ids_that_training_gets(preview):
    code, out, _ = preview("--data-path web --split 1,1 --seq-length 8 --seed 7 --from valid --sample 3 50 --json")
    valid = build_datasets(DataConfig(("web",), split="1,1"), seq_length=8, vocab_size=257, eod=None, seed=7).valid
    shown = [sample["documents"][0]["runs"][1]["ids"] for sample in json.loads(out)["samples"]]
    assert (code, shown) == (0, [valid[3]["labels"].tolist(), valid[50]["labels"].tolist()])


def test_plain_text_is_shown_with_the_ends_of_its_documents(preview):
    code, out, _ = preview("--train-data-path web --seq-length 300 --tokenizer-model bytes --eod-mask-loss")
    assert code == 0 and "\nT[[ext 00<eod>]]T[[ext 01<eod>]]" in out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data-path web", "Give the --seq-length"),
        ("--seq-length 8", "There is no training data"),
        ("--mock-data --seq-length 8", "needs a vocabulary"),
        (f"{CHAT} --sample -1", "count from 0"),
        (f"{CHAT} --from valid", "that part has no sample"),
        (f"{CHAT} --lr 1", "--lr changes no sample"),
    ],
)
def test_a_mistake_gets_a_message_and_exit_code_2(preview, flags, message):
    code, out, err = preview(flags)
    assert (code, out) == (2, "") and message in err
