"""Feeds mutated files to our own readers, with time and memory capped. Each must read, or raise a clear error.

python -m tests.release.fuzz 20000
"""

import argparse
import json
import os
import pickle
import random
import re
import resource
import shutil
import signal
import sys
import tempfile
import warnings
from pathlib import Path

import psutil
import torch

from megatron_lite import storage
from megatron_lite.checkpoint import Checkpoint, CheckpointWriter, Shard
from megatron_lite.config import parse_job, validate_job
from megatron_lite.convert.megatron.pickles import read_pickle
from megatron_lite.convert.stored_model import StoredModel
from megatron_lite.data import IndexedDataset, IndexedDatasetWriter
from megatron_lite.errors import UserError
from megatron_lite.layout import Box
from megatron_lite.planner import load_hardware
from megatron_lite.training import Engine
from tests.checkpoint.rewriting import FirstPart

ROOT = Path(__file__).parents[2]
SECONDS, EXTRA_BYTES = 20, 1 << 30
NUMBERS = [b"0", b"-1", b"1", b"1e999", b"0.5", b"9" * 11, b"9" * 30, b"null", b"true", b'"x"', b"[]", b"{}", b"NaN"]
PIECES = [*NUMBERS, b"\xff" * 8, b"\0" * 8, b"\xff\xff\xff\x7f", b"[" * 3000, b"&a [*a]", b"!!python/none ", b"../"]


def mutate(data, chance):
    for _ in range(chance.choice((1, 1, 2, 4))):
        start, kind = chance.randrange(len(data) + 1), chance.randrange(7)
        if kind < 2 and (words := list(re.finditer(rb'-?\d[\d.e-]*|true|false|null|"\w*"', data))):
            word = chance.choice(words)
            data = data[: word.start()] + chance.choice(NUMBERS) + data[word.end() :]
        elif kind < 5:
            piece = chance.choice(PIECES) if kind == 2 else chance.randbytes(1)
            data = data[:start] + piece + data[start + len(piece) * (chance.random() < 0.8) :]
        else:
            data = data[:start] + data[chance.choice((len(data), chance.randrange(len(data) + 1))) :]
    return data


def index_targets(folder):
    """Those of format version 2. Each file's checksums are made right again, so that a mutation reaches its reader."""
    weight = torch.arange(24.0).view(4, 6)
    with CheckpointWriter(folder, 1, chunk_bytes=48) as writer:
        shards = [Shard("w", (4, 6), Box.whole((4, 6)), weight), Shard("step", (), Box((), ()), torch.tensor(3))]
        writer.write_file(0, shards)
        saved = writer.commit({})
    part = FirstPart(saved)
    part.rewrite()
    for piece in ("page", "tables", "file_list"):
        (folder / piece).write_bytes(getattr(part, piece))
    shutil.copytree(saved, folder / "edited")

    def read(path):
        checkpoint = Checkpoint(path)
        for name in checkpoint.tensors:
            checkpoint.read(name)
        checkpoint.verify()

    def read_with(piece):
        part.rewrite(**{piece: (folder / piece).read_bytes()})
        read(saved)

    return {
        "manifest of version 2": (folder / "edited/manifest.json", lambda: read(folder / "edited")),
        "catalog page": (folder / "page", lambda: read_with("page")),
        "chunk tables": (folder / "tables", lambda: read_with("tables")),
        "list of files": (folder / "file_list", lambda: read_with("file_list")),
    }


def targets(folder):
    """By name: the file to mutate, and the function that reads it."""
    with IndexedDatasetWriter(folder / "text", 100) as writer:
        for length in (3, 0, 7):
            writer.add_document(list(range(length)))
    shutil.copytree(Path(__file__).parent / "version_1", folder / "run")
    (manifest,) = (folder / "run").glob("*/manifest.json")
    # Without its own checksum, a mutation reaches everything that uses the values.
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"checksum": None}))
    small = json.loads(manifest.read_text())
    (folder / "metadata.json").write_text(json.dumps(small["metadata"]))
    shutil.copy(ROOT / "examples/mixtral_8x7b.yaml", folder / "job.yaml")
    shutil.copy(ROOT / "megatron_lite/planner/profiles/h100-sxm.yaml", folder / "hardware.yaml")
    sample = argparse.Namespace(a=[1, (2.0, "b")], c={"d": torch.Size([3])}, e=torch.float32)
    (folder / "pickle").write_bytes(pickle.dumps(sample, 2))
    shutil.copytree(folder / "run", folder / "resumed")

    shutil.copy(folder / "text.idx", folder / "stored.idx")
    storage.copy(folder / "text.bin", storage.locate("memory://fuzz/text.bin"))
    os.environ["MEGATRON_LITE_CACHE"] = str(folder / "cache")
    os.environ["MEGATRON_LITE_RANGE_CACHE_GIB"] = "0.001"

    def index():
        dataset = IndexedDataset(folder / "text")
        return [dataset[n].sum() for n in range(len(dataset))]

    def stored_index():
        storage.copy(folder / "stored.idx", storage.locate("memory://fuzz/text.idx"))
        dataset = IndexedDataset("memory://fuzz/text")
        return [dataset[n].sum() for n in range(len(dataset))]

    def checkpoint():
        Checkpoint(folder / "run").verify()
        model = StoredModel(folder / "run")
        return [model.read(name) for name in model.shapes], model.tokenizer

    def metadata():
        text = (
            json.dumps(small | {"metadata": "HERE"})
            .encode()
            .replace(b'"HERE"', (folder / "metadata.json").read_bytes())
        )
        next((folder / "resumed").glob("*/manifest.json")).write_bytes(text)
        Engine.from_checkpoint(folder / "resumed", resume=True)

    def settings():
        job = parse_job(["--config", str(folder / "job.yaml")]).job
        validate_job(job, job.training.world_size)

    def unpickle():
        try:
            read_pickle((folder / "pickle").read_bytes())
        except ValueError as error:  # Its callers add the file's name.
            raise UserError(error) from None

    return {
        "dataset index": (folder / "text.idx", index),
        "dataset index in a store": (folder / "stored.idx", stored_index),
        "manifest": (manifest, checkpoint),
        **index_targets(folder / "indexed"),
        "metadata": (folder / "metadata.json", metadata),
        "settings": (folder / "job.yaml", settings),
        "hardware": (folder / "hardware.yaml", lambda: load_hardware(folder / "hardware.yaml")),
        "pickle": (folder / "pickle", unpickle),
    }


def out_of_time(*_):
    raise TimeoutError(f"more than {SECONDS} s")


def main(count):
    failures = {}
    warnings.simplefilter("ignore")
    signal.signal(signal.SIGALRM, out_of_time)
    with tempfile.TemporaryDirectory() as folder:
        readers = targets(Path(folder))
        for _, read in readers.values():
            read()
        limit = psutil.Process().memory_info().vms + EXTRA_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        for name, (path, read) in readers.items():
            original = path.read_bytes()
            for seed in range(count):
                path.write_bytes(mutate(original, random.Random(seed)))
                signal.alarm(SECONDS)
                try:
                    read()
                except UserError:
                    pass
                except Exception as error:
                    failures.setdefault(f"{name}: {type(error).__name__}: {str(error)[:80]}", seed)
                signal.alarm(0)
    for failure, seed in failures.items():
        print(f"{failure} (seed {seed})")
    return len(failures)


if __name__ == "__main__":
    sys.exit(bool(main(int(sys.argv[1]))))
