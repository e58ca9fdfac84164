import json
import subprocess
import sys

import pytest
import torch

from megatron_lite.checkpoint import Checkpoint, CheckpointWriter, Shard
from megatron_lite.cli import main
from megatron_lite.convert import reshard_checkpoint
from megatron_lite.data import ByteTokenizer
from megatron_lite.layout import Box
from megatron_lite.models.stored import Metadata, stored_tokenizer
from tests.checkpoints import full_logits, on_models, random_checkpoint
from tests.jobs import GPT, LLAMA, MOE, ZERO, batch, job, layout, on_engines

BALANCED = f"{MOE} --num-layers 2 --moe-router-enable-expert-bias --moe-router-score-function sigmoid"


def train(flags, world_size=None, load=None, save=None, steps=1):
    def run(engine):
        if load:
            engine.load(load)
        for _ in range(steps):
            engine.train_step(batch(size=12, seed=engine.iteration))
        return engine.save(save)

    return on_engines(job(flags, "--global-batch-size 12 --micro-batch-size 2"), run, world_size)[0]


def assert_same_state(found, expected):
    found, expected = Checkpoint(found), Checkpoint(expected)
    assert found.iteration == expected.iteration
    assert found.metadata | {"settings": None} == expected.metadata | {"settings": None}
    assert found.tensors.keys() == expected.tensors.keys()
    for name in expected.tensors:
        torch.testing.assert_close(found.read(name), expected.read(name), rtol=0, atol=0, msg=name)


def placement(path):
    return {name: {(c.file, c.box) for c in info.chunks} for name, info in Checkpoint(path).tensors.items()}


@pytest.fixture(scope="module")
def saved_in_3d(tmp_path_factory):
    return train(f"{BALANCED} {layout(tp=2, pp=2)} {ZERO}", 8, save=tmp_path_factory.mktemp("3d"))


@pytest.mark.parametrize(
    ("flags", "world_size"),
    [
        (ZERO, 3),
        (layout(pp=4), 4),
        (layout(ep=4, tp=2, etp=1, sp=True), 4),
        ("", 1),
        (f"{layout(pp=2)} --pipeline-schedule zero-bubble-v", 2),
    ],
    ids=["DP3", "PP4", "EP4", "one process", "V"],
)
def test_training_resumes_from_a_resharded_checkpoint_bit_for_bit(saved_in_3d, tmp_path, flags, world_size):
    flags = f"{BALANCED} {flags}"
    resharded = reshard_checkpoint(saved_in_3d, tmp_path / "resharded", job(flags), world_size)
    assert_same_state(resharded, saved_in_3d)
    direct = train(flags, world_size, load=saved_in_3d, save=tmp_path / "direct")
    assert_same_state(train(flags, world_size, load=resharded, save=tmp_path / "resumed"), direct)
    assert placement(resharded) == placement(direct)


@pytest.mark.parametrize(
    ("flags", "world_size"),
    [(f"{layout(pp=2)} {ZERO}", 4), (f"{layout(pp=2, cp=2)} --num-layers-per-virtual-pipeline-stage 1", 4)],
    ids=["ZeRO", "interleaved"],
)
def test_tied_weights_land_in_the_files_that_training_writes(tmp_path, flags, world_size):
    source = train(GPT, save=tmp_path / "source", steps=0)
    resharded = reshard_checkpoint(source, tmp_path / "resharded", job(GPT, flags), world_size)
    assert len(Checkpoint(resharded).files) == world_size
    assert placement(resharded) == placement(train(f"{GPT} {flags}", world_size, save=tmp_path / "saved", steps=0))


def test_logits_and_moments_survive_tp1_to_tp4_to_tp2(tmp_path):
    path = first = train(LLAMA, save=tmp_path / "tp1", steps=2)
    tokens = list(range(90, 101))
    for tp in (4, 2):
        source, path = path, tmp_path / f"tp{tp}"
        assert main(["reshard", str(source), str(path), *layout(tp=tp).split()]) == 0
        assert len(Checkpoint(path).files) == tp
        assert_same_state(path, first)
        shards = on_models(path, lambda model: model.chunk(torch.tensor([tokens]))[0], tp=tp)
        torch.testing.assert_close(torch.cat(shards, -1)[:, :101], full_logits(first, tokens), rtol=1e-12, atol=1e-12)


def test_tokenizer_and_origin_come_along(tmp_path):
    source = random_checkpoint(tmp_path / "source", GPT, tokenizer=ByteTokenizer(), origin={"made": "elsewhere"})
    checkpoint = Checkpoint(reshard_checkpoint(source, tmp_path / "dest", job(layout(tp=2))))
    assert isinstance(stored_tokenizer(checkpoint), ByteTokenizer)
    assert Metadata.of(checkpoint).origin == {"made": "elsewhere"}


def test_tensors_of_any_dtype_come_along_even_if_they_belong_to_no_weight(tmp_path):
    plain = Checkpoint(random_checkpoint(tmp_path / "plain", GPT))
    tensors = {name: plain.read(name).bfloat16() for name in plain.tensors} | {"counter": torch.tensor(7)}
    with CheckpointWriter(tmp_path / "source", 0) as writer:
        writer.write_file(0, (Shard(name, tuple(t.shape), Box.whole(t.shape), t) for name, t in tensors.items()))
        source = writer.commit(plain.metadata)
    assert_same_state(reshard_checkpoint(source, tmp_path / "dest", job(layout(tp=2)), 4), source)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--hidden-size 32", "--hidden-size is not a layout flag"),
        ("--bf16", "--bf16 is not a layout flag"),
        ("--tensor-parallel-size 2", "Did you mean --"),
        ("--tensor-model-parallel-size 3", "not divisible"),
        ("--tensor-model-parallel-size 0", "at least 1"),
        ("--tensor-model-parallel-size 2 --world-size 3", "The world size is 3"),
        ("--world-size 0", "--world-size is 0"),
        ("--expert-model-parallel-size 2", "--num-experts"),
    ],
)
def test_a_bad_layout_is_refused_and_leaves_nothing(tmp_path, capsys, flags, cause):
    source = random_checkpoint(tmp_path / "source", GPT)
    assert main(["reshard", str(source), str(tmp_path / "dest"), *flags.split()]) == 2
    assert cause in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def test_an_altered_source_leaves_nothing_and_an_existing_destination_is_kept(tmp_path, capsys):
    source = random_checkpoint(tmp_path / "source", GPT)
    assert main(["reshard", str(source), str(tmp_path / "source")]) == 2
    assert "already exists" in capsys.readouterr().err
    file = source / "rank_00000.safetensors"
    file.write_bytes(file.read_bytes()[:-4] + b"oops")
    assert main(["reshard", str(source), str(tmp_path / "new" / "dest"), *layout(pp=2).split()]) == 2
    assert "fails its checksum" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def test_reshard_and_verify_need_memory_for_a_few_weights_however_many_layers_there_are(tmp_path):
    random_checkpoint(tmp_path / "tiny", LLAMA)
    random_checkpoint(tmp_path / "deep", LLAMA, "--hidden-size 256 --ffn-hidden-size 4096 --num-layers 8")
    commands = [
        # The first loads the code, which is start-up.
        ["reshard", "tiny", "tiny-out", "--json"],
        ["reshard", "deep", "deep-out", "--json", *layout(tp=2, pp=2).split()],
        ["verify", "deep-out", "--json"],
    ]
    script = f"from megatron_lite.cli import main\nfor command in {commands}: main(command)"
    output = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, check=True).stdout
    start_up, _, last = (json.loads(line)["peak_memory_bytes"] for line in output.splitlines())
    assert last - start_up < 3 * (4 * 256 * 4096)
