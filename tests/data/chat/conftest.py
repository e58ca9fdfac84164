import json

import numpy as np
import pytest

from megatron_lite.config.data import DataConfig
from megatron_lite.data import ByteTokenizer, build_datasets, with_chat_template
from megatron_lite.data.preview import preview_sample

pytest.importorskip("tokenizers")


class Run:
    """The datasets of some records, with the tokenizer and the notices."""

    def __init__(self, folder, records, template="chatml", tokenizer=None, seq_length=512, seed=1, **settings):
        path = folder / "chats.jsonl"
        if settings.pop("parquet", False):
            path = folder / "chats.parquet"
            table = pytest.importorskip("pyarrow").Table.from_pylist(records)
            pytest.importorskip("pyarrow.parquet").write_table(table, path)
        else:
            path.write_text("".join(json.dumps(record) + "\n" for record in records))
        if template and "{" in template:
            (folder / "template.jinja").write_text(template, encoding="utf-8")
            template = str(folder / "template.jinja")
        self.tokenizer, self.added = with_chat_template(tokenizer or ByteTokenizer(), template)
        self.notices = []
        self.train, self.valid, self.test = build_datasets(
            DataConfig(sft_data_path=(str(path),), chat_template=template, **settings),
            seq_length=seq_length,
            vocab_size=self.tokenizer.vocab_size,
            eod=self.tokenizer.eod,
            seed=seed,
            tokenizer=self.tokenizer,
            notify=self.notices.append,
        )

    @property
    def warnings(self):
        return [notice for notice in self.notices if "tokens take a loss" not in notice]

    def marked(self, dataset=None):
        """The text of each conversation of an epoch, with its targets between [[ and ]]."""
        dataset = dataset or self.train
        previews = [preview_sample(dataset, index, self.tokenizer) for index in range(dataset.samples_per_epoch)]
        documents = [document for preview in previews for document in preview.documents]
        return ["".join(f"[[{run.text}]]" if run.weight else run.text for run in runs) for _, runs in documents]

    def conversations(self, dataset=None, epoch=0):
        """For each conversation of an epoch, its ids and the text of each run of targets."""
        dataset, found = dataset or self.train, []
        for index in range(epoch * dataset.samples_per_epoch, (epoch + 1) * dataset.samples_per_epoch):
            sample = dataset[index]
            for document in np.unique(sample["document_ids"]):
                tokens, labels, mask = (
                    sample[key][sample["document_ids"] == document] for key in ("tokens", "labels", "loss_mask")
                )
                if mask.any():
                    assert tokens[1:].tolist() == labels[:-1].tolist()
                    edges = np.flatnonzero(np.diff(mask, prepend=0, append=0)).reshape(-1, 2)
                    replies = [self.tokenizer.decode(labels[start:stop]) for start, stop in edges]
                    found.append(([int(tokens[0]), *labels.tolist()], replies))
        return found


@pytest.fixture
def sft(tmp_path):
    return lambda records, *arguments, **settings: Run(tmp_path, records, *arguments, **settings)
