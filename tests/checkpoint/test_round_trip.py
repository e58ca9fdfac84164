import itertools
import math
import resource
import tempfile
import weakref

import psutil
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from megatron_lite.checkpoint import Checkpoint, CheckpointWriter, Shard, container
from megatron_lite.checkpoint.chunks import CHUNK_BYTES, DTYPES, cut_box
from megatron_lite.checkpoint.tiling import find_tiling_fault
from megatron_lite.errors import CheckpointError
from megatron_lite.layout import Box, Layout, ParamSpec, Part, local_shape, place, place_flat_range

shapes = st.lists(st.integers(1, 6), max_size=4).map(tuple)


@st.composite
def boxes_in(draw, shape):
    bounds = [sorted(draw(st.tuples(st.integers(0, n), st.integers(0, n)))) for n in shape]
    return Box(tuple(start for start, _ in bounds), tuple(stop for _, stop in bounds))


@st.composite
def tilings_of(draw, shape):
    boxes = [Box.whole(shape)]
    for _ in range(draw(st.integers(0, 8)) if shape else 0):
        box = boxes.pop(draw(st.integers(0, len(boxes) - 1)))
        dim = draw(st.integers(0, len(shape) - 1))
        cut = draw(st.integers(box.start[dim], box.stop[dim]))
        boxes += [box.along(dim, box.start[dim], cut), box.along(dim, cut, box.stop[dim])]
    return boxes


def whole(name, tensor):
    return Shard(name, tuple(tensor.shape), Box.whole(tensor.shape), tensor)


def write(root, shards_by_rank, metadata=None, **options):
    with CheckpointWriter(root, 1, **options) as writer:
        for rank, shards in enumerate(shards_by_rank):
            writer.write_file(rank, shards)
        return Checkpoint(writer.commit(metadata or {}))


@given(st.data(), shapes, st.integers(1, 4), st.sampled_from([4, 20, 64, 4096]))
def test_any_box_is_read_back_from_any_tiling(data, shape, ranks, chunk_bytes):
    tensor = torch.arange(math.prod(shape), dtype=torch.float32).view(shape)
    shards = [Shard("t", shape, box, tensor[box.slices]) for box in data.draw(tilings_of(shape))]
    with tempfile.TemporaryDirectory() as root:
        checkpoint = write(root, [shards[rank::ranks] for rank in range(ranks)], chunk_bytes=chunk_bytes)
        checkpoint.verify()
        assert all(chunk.box.numel * 4 <= chunk_bytes for chunk in checkpoint.tensors["t"].chunks)
        for box in [Box.whole(shape), data.draw(boxes_in(shape)), data.draw(boxes_in(shape))]:
            assert torch.equal(checkpoint.read("t", box), tensor[box.slices])


SPECS = [
    ParamSpec((Part("q", (8, 5)), Part("k", (4, 5)), Part("v", (4, 5))), split_dim=0),
    ParamSpec((Part("row", (5, 8)),), split_dim=1),
    ParamSpec((Part("embedding", (11, 3)),), split_dim=0, pad_to=4),
    ParamSpec((Part("norm", (7,)),)),
]
layouts = st.builds(Layout, tp=st.sampled_from([1, 2, 4]), dp=st.integers(1, 3))


@settings(max_examples=40)
@given(layouts, layouts)
def test_weights_and_flat_optimizer_ranges_load_under_another_layout(saved, loaded):
    logical = {part.name: torch.randn(part.shape) for spec in SPECS for part in spec.parts}

    def local(spec, layout, rank):
        tensor = torch.zeros(local_shape(spec, layout))
        for piece in place(spec, layout, rank):
            tensor[piece.local.slices] = logical[piece.part.name][piece.box.slices]
        return tensor

    def shards(rank):
        here = saved.coordinates(rank)
        for spec in SPECS:
            tensor = local(spec, saved, rank)
            for piece in place(spec, saved, rank):
                if piece.owner:
                    yield Shard(piece.part.name, piece.part.shape, piece.box, tensor[piece.local.slices])
            if spec.split_dim is not None or here.tp == 0:
                start, stop = (tensor.numel() * index // saved.dp for index in (here.dp, here.dp + 1))
                for part, box, offset in place_flat_range(spec, saved, rank, start, stop):
                    view = tensor.view(-1)[offset : offset + box.numel].view(box.shape)
                    yield Shard(f"optimizer.exp_avg.{part.name}", part.shape, box, view)

    with tempfile.TemporaryDirectory() as root:
        checkpoint = write(root, map(shards, range(saved.world_size)))
        for spec, rank, prefix in itertools.product(SPECS, range(loaded.tp), ["", "optimizer.exp_avg."]):
            tensor = torch.zeros(local_shape(spec, loaded))
            for piece in place(spec, loaded, rank):
                checkpoint.read(prefix + piece.part.name, piece.box, out=tensor[piece.local.slices])
            assert torch.equal(tensor, local(spec, loaded, rank))


@settings(max_examples=200)
@given(st.data(), shapes)
def test_the_tiling_check_agrees_with_counting_each_element(data, shape):
    boxes = data.draw(tilings_of(shape))[data.draw(st.integers(0, 1)) :]
    boxes += data.draw(st.lists(boxes_in(shape), max_size=2))
    counts = torch.zeros(shape, dtype=torch.int64)
    for box in boxes:
        counts[box.slices] += 1
    wrong = [tuple(index) for index in (counts != 1).nonzero().tolist()]
    assert find_tiling_fault(shape, boxes) == ((wrong[0], int(counts[wrong[0]])) if wrong else None)


def test_the_tiling_check_takes_tens_of_thousands_of_boxes():
    boxes = list(cut_box(Box.whole((200, 400)), 2))
    assert find_tiling_fault((200, 400), boxes) is None
    assert find_tiling_fault((200, 400), boxes[:-1]) == ((199, 398), 0)


def test_every_dtype_comes_back_bit_for_bit_here_and_in_safetensors(tmp_path):
    tensors = {}
    for name, dtype in DTYPES.items():
        noise = torch.randint(2 if dtype == torch.bool else 256, (3, 5 * dtype.itemsize), dtype=torch.uint8)
        tensors[name] = noise.view(dtype).t()
        tensors[f"{name}.scalar"] = noise.view(dtype)[1, 1]
    checkpoint = write(tmp_path, [itertools.starmap(whole, tensors.items())])
    library = safetensors.torch.load_file(checkpoint.path / "rank_00000.safetensors")
    for name, tensor in tensors.items():
        for found in checkpoint.read(name), library[name + ("[0:5,0:3]" if tensor.dim() else "[]")]:
            assert (found.dtype, found.shape) == (tensor.dtype, tensor.shape)
            assert torch.equal(found.reshape(-1).view(torch.uint8), tensor.reshape(-1).view(torch.uint8))


def test_a_tensor_without_elements_keeps_its_shape_and_needs_no_file(tmp_path):
    checkpoint = write(tmp_path, [[whole("empty", torch.zeros(0, 3))], []])
    assert checkpoint.read("empty").shape == (0, 3)
    assert not checkpoint.files and not list(checkpoint.path.glob("rank_*"))


@pytest.mark.parametrize("small_file", [0, 1 << 20])
@pytest.mark.parametrize("room", [64, 1 << 16])
def test_a_header_fits_whatever_room_was_left_for_it(tmp_path, monkeypatch, room, small_file):
    monkeypatch.setattr(container, "HEADER_ROOM", room)
    monkeypatch.setattr(container, "SMALL_FILE_BYTES", small_file)
    monkeypatch.setattr(container, "_BLOCK_BYTES", 1000)
    tensors = {f"t{index}": torch.randn(100) for index in range(300)}
    checkpoint = write(tmp_path, [itertools.starmap(whole, tensors.items())])
    checkpoint.verify()
    library = safetensors.torch.load_file(checkpoint.path / "rank_00000.safetensors")
    for name, tensor in tensors.items():
        assert torch.equal(checkpoint.read(name), tensor)
        assert torch.equal(library[f"{name}[0:100]"], tensor)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_parameters_are_saved_and_filled_through_strided_views(tmp_path, weight, dtype, device):
    checkpoint = write(tmp_path, [[whole("w", torch.nn.Parameter(weight.to(device)))]], chunk_bytes=16)
    parameter = torch.nn.Parameter(torch.zeros(12, 4, dtype=dtype, device=device))
    view = parameter[::2].t()
    assert checkpoint.read("w", out=view) is view
    assert torch.equal(parameter[::2].t().cpu(), weight.to(dtype))
    assert not parameter[1::2].any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "bias"}, "has no tensor bias"),
        ({"name": "weight", "box": Box((0, 0), (5, 6))}, r"has shape \[4, 6\]"),
        ({"name": "weight", "box": Box((0,), (4,))}, r"has shape \[4, 6\]"),
        ({"name": "weight", "out": torch.zeros(2, 4, 6)}, r"into shape \[2, 4, 6\]"),
    ],
)
def test_a_read_that_does_not_fit_the_tensor_is_refused(tmp_path, save, arguments, message):
    with pytest.raises(CheckpointError, match=message):
        Checkpoint(save(tmp_path)).read(**arguments)


def test_metadata_comes_back_as_it_was_given(tmp_path):
    metadata = {"model": {"eps": 1e-5, "names": ["ü", None, True]}, "samples": 2**70, "clip": math.inf}
    assert write(tmp_path, [], metadata).metadata == metadata


def test_a_generated_shard_is_released_before_the_next_is_made(tmp_path):
    made = []

    def make(index):
        assert all(tensor() is None for tensor in made)
        tensor = torch.zeros(10)
        made.append(weakref.ref(tensor))
        return whole(f"t{index}", tensor)

    assert len(write(tmp_path, [map(make, range(3))]).tensors) == 3


class PeakMemory(TorchDispatchMode):
    """The most that resident memory has grown, sampled after each torch operation."""

    def __init__(self):
        super().__init__()
        self.resident = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        self.resident.append(psutil.Process().memory_info().rss)
        return result

    @property
    def growth(self):
        return max(self.resident) - self.resident[0]


def test_memory_stays_near_one_chunk_for_a_tensor_of_many(tmp_path):
    column = torch.arange(8.0)[:, None]
    with PeakMemory():  # The first operation under a dispatch mode imports a large part of torch.
        column.clone()
    with PeakMemory() as writing:
        checkpoint = write(tmp_path, [[whole("big", column.expand(8, CHUNK_BYTES // 4))]])
    with PeakMemory() as reading:
        assert torch.equal(checkpoint.read("big", Box((0, 5), (8, 6))), column)
    assert max(writing.growth, reading.growth) < 3 * CHUNK_BYTES
    (checkpoint.path / "rank_00000.safetensors").unlink()


def test_a_thousand_files_need_only_a_few_handles(tmp_path):
    tensor = torch.arange(1024)
    boxes = [Box((rank,), (rank + 1,)) for rank in range(1024)]
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 32, limits[1]))
    try:
        checkpoint = write(tmp_path, ([Shard("t", (1024,), box, tensor[box.slices])] for box in boxes))
        checkpoint.verify()
        assert torch.equal(checkpoint.read("t"), tensor)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
