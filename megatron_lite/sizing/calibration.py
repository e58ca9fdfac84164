"""Times this cluster with the kernels and the groups that training uses, for the planner's model of it."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from dataclasses import replace
from statistics import fmean, median
from typing import Any

import psutil
import torch
from torch import Tensor

from megatron_lite import kernels, rng
from megatron_lite.comm import Group, ParallelContext
from megatron_lite.config import JobConfig, as_parsed, parse_job
from megatron_lite.engine import hardware as device_facts
from megatron_lite.engine.rank import RankEngine
from megatron_lite.errors import ConfigError
from megatron_lite.kernels.attention import Pattern, attention
from megatron_lite.planner import Hardware, load_hardware, predict
from megatron_lite.planner.hardware import HOST_TIMES
from megatron_lite.resolution.resolve import resolve_model

# Tokens, hidden size and sequence length of a layer that keeps the device busy.
_SIZES = {"cpu": (512, 512, 256), "cuda": (8192, 4096, 4096)}
_MESSAGE_BYTES = {"cpu": 4 << 20, "cuda": 256 << 20}
# On a GPU of 80 GB, CUDA's context and NCCL's buffers take about 3 GiB, and the allocator's gaps as much again.
_USABLE_MEMORY = {"cpu": 0.8, "cuda": 0.91}
_PROFILE_OF_DEVICE = {"H100": "h100-sxm", "H200": "h100-sxm", "H800": "h100-sxm", "A100": "a100-80gb"}
_TINY_BATCH = 4
_TINY = f"""--hidden-size 16 --num-attention-heads 2 --vocab-size 16 --seq-length 8 --global-batch-size {_TINY_BATCH}
    --swiglu --ffn-hidden-size 16 --position-embedding-type rope --normalization RMSNorm --disable-bias-linear
    --hidden-dropout 0 --attention-dropout 0 --lr 0 --make-vocab-size-divisible-by 1"""


class _Clock:
    """All ranks time the same thing at once, as they would share a node in training, and get the same figure."""

    def __init__(self, world: Group, repeats: int) -> None:
        self._world = world
        self._repeats = repeats

    def __call__(self, action: Callable[[], object], times: int = 1) -> float:
        action()
        seconds = []
        for _ in range(self._repeats):
            self._world.barrier()
            start = time.perf_counter()
            for _ in range(times):
                action()
            device_facts.synchronize(self._world.device)
            seconds.append((time.perf_counter() - start) / times)
        return fmean(self._world.all_gather_json(median(seconds)))


def hardware_for(world: Group) -> Hardware:
    """The shipped profile of this GPU, or else a quick measurement."""
    if world.device.type == "cuda":
        found = torch.cuda.get_device_name(world.device)
        profile = next((profile for model, profile in _PROFILE_OF_DEVICE.items() if model in found), None)
        if profile := world.all_gather_json(profile)[0]:
            memory = min(world.all_gather_json(_memory_gib(world.device, 1)))
            return replace(load_hardware(profile), memory_gib=memory, ranks_per_node=_ranks_per_node(world))
    return measure_hardware(world, repeats=3)


def _ranks_per_node(world: Group) -> int:
    counts = set(world.all_gather_json(int(os.environ.get("LOCAL_WORLD_SIZE", world.size()))))
    if len(counts) > 1:
        raise ConfigError(f"The nodes run {sorted(counts)} ranks, but a plan needs equal ones.").on_all_ranks()
    return min(counts.pop(), world.size())


def _memory_gib(device: torch.device, local_ranks: int) -> float:
    if device.type == "cuda":
        return _USABLE_MEMORY["cuda"] * torch.cuda.get_device_properties(device).total_memory / 2**30
    return _USABLE_MEMORY["cpu"] * psutil.virtual_memory().total / local_ranks / 2**30


def measure_hardware(world: Group, repeats: int = 9) -> Hardware:
    """Every rank calls this. A link that this job has none of gets the figures of the other kind, or of memory."""
    device = world.device
    clock = _Clock(world, repeats)
    local = _ranks_per_node(world)
    on_gpu = device.type == "cuda"
    dtype = torch.bfloat16 if on_gpu else torch.float32
    peaks = [max(world.all_gather_json(device_facts.peak_flops(device, d))) / 1e12 for d in (dtype, torch.float32)]
    name = torch.cuda.get_device_name(device) if on_gpu else f"CPU, {torch.get_num_threads()} thread(s) a rank"
    memory = min(world.all_gather_json(_memory_gib(device, local)))
    ideal: dict[str, Any] = {"gemm_efficiency": 1.0, "attention_efficiency": 1.0}
    known: dict[str, Any] = {"name": name, "memory_gib": memory, "peak_tflops": peaks[0], "fp32_tflops": peaks[1]}
    # A CPU's cores do the copying too, so nothing overlaps there.
    gpu = load_hardware("h100-sxm")
    overlap = gpu.overlap if on_gpu else 0.0
    found = replace(gpu, **known | ideal, overlap=overlap, ranks_per_node=local, device=device.type)
    if on_gpu:
        found = _with_host_times(found, device, clock)
    else:
        found = replace(found, kernel_latency_us=_kernel_latency_us(found, device, clock))
    found = _with_compute(found, dtype, device, clock)

    nodes = [range(start, start + local) for start in range(0, world.size(), local)]
    inside = world.split(nodes, "node") if local > 1 else None
    across = world.split(list(zip(*nodes, strict=True)), "rail") if len(nodes) > 1 else None
    links = [_link(found, group, clock, stride=stride) for group, stride in ((inside, 1), (across, local)) if group]
    links = links or [(found.memory_gb_per_s, 0.0, 1.0)]
    return replace(
        found,
        intra_node_gb_per_s=links[0][0],
        intra_node_latency_us=links[0][1],
        inter_node_gb_per_s=links[-1][0],
        inter_node_latency_us=links[-1][1],
        all_reduce_cost=links[0][2],
    )


def _time_tiny_step(layers: int, device: torch.device, clock: _Clock) -> tuple[JobConfig, float]:
    job = parse_job([*_TINY.split(), "--num-layers", str(layers)]).job
    job.model.max_position_embeddings = job.training.seq_length
    engine = RankEngine(resolve_model(as_parsed(job)), context=ParallelContext(device=device))
    batch = engine.load_batch(dict.fromkeys(("tokens", "labels"), torch.zeros(_TINY_BATCH, 8, dtype=torch.int64)))
    return job, clock(lambda: engine.train_step(batch))


def _kernel_latency_us(found: Hardware, device: torch.device, clock: _Clock) -> float:
    """A step of a tiny model is all latency, the host's work included."""
    job, seconds = _time_tiny_step(4, device, clock)
    free = replace(found, peak_tflops=1e9, fp32_tflops=1e9, memory_gb_per_s=1e9, kernel_latency_us=1)
    return seconds / predict(job, 1, free).iteration_time


def _with_host_times(found: Hardware, device: torch.device, clock: _Clock) -> Hardware:
    """A GPU runs a tiny layer as fast as its host launches it. The host's other times are scaled to match."""
    few = 2
    many = 10
    _, short = _time_tiny_step(few, device, clock)
    _, long = _time_tiny_step(many, device, clock)
    layer_us = 1e6 * max(long - short, long / 4) / ((many - few) * _TINY_BATCH)
    scaled = {name: getattr(found, name) * layer_us / found.host_dense_layer_us for name in HOST_TIMES}
    return replace(found, **scaled)


def _with_compute(found: Hardware, dtype: torch.dtype, device: torch.device, clock: _Clock) -> Hardware:
    tokens, hidden, length = _SIZES[device.type]
    size = dtype.itemsize

    def new(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=device, requires_grad=True)

    def both_ways(function: Callable[..., Tensor], *inputs: Tensor) -> float:
        grad = torch.ones_like(function(*inputs))
        return clock(lambda: torch.autograd.grad(function(*inputs), inputs, grad), times=4)

    def net(seconds: float, overhead: float) -> float:
        return max(seconds - overhead, seconds / 4)

    width = 3 * hidden
    x = new(tokens, hidden)
    wide = new(tokens, 2 * width)
    scale = new(hidden)
    seconds = both_ways(lambda x: kernels.activation(x, "silu", gated=True), wide)
    seconds += both_ways(lambda x, weight: kernels.add_norm(x, x, weight, None, eps=1e-5, rms=True)[0], x, scale)
    nbytes = tokens * (8 * width + 7 * hidden) * size
    found = replace(found, memory_gb_per_s=nbytes / net(seconds, found.memory_seconds(0, 4)) / 1e9)

    # Several weights in turn, since a model's do not stay in the cache.
    weights = [(new(2 * width, hidden), torch.zeros(2 * width, hidden, device=device)) for _ in range(4)]

    def linears() -> None:
        for weight, target in weights:
            kernels.linear(x, weight)
            kernels.linear_input_grad(wide, weight)
            kernels.accumulate_weight_grad(target, wide, x)

    arithmetic = 6 * tokens * hidden * 2 * width / found.peak_flops(size)
    ideal = 2 * found.gemm_seconds(tokens, hidden, 2 * width, size)
    ideal += found.gemm_seconds(2 * width, tokens, hidden, size, accumulate=True)
    gemm = arithmetic / net(clock(linears) / len(weights), ideal - arithmetic)

    head = 128 if device.type == "cuda" else 64
    qkv = [new(length, tokens // length, hidden // head, head) for _ in range(3)]
    seconds = both_ways(lambda q, k, v: attention(q, k, v, Pattern(length), scale=0.1), *qkv) / 3.5
    keys = length / 2 if device.type == "cuda" else length  # A CPU's block is longer than this sequence.
    flash = 4 * tokens * keys * hidden / found.peak_flops(size) / net(seconds, found.memory_seconds(4 * x.nbytes))

    mask = rng.Dropout(0.1, 1, torch.arange(tokens, device=device))
    dropout = 0.0 if device.type == "cuda" else clock(lambda: kernels.bias_dropout_add(wide, None, None, mask))
    # An efficiency is a share, so a kernel that beats the measured peak raises that.
    excess = max(gemm, flash, 1)
    return replace(
        found,
        peak_tflops=found.peak_tflops * excess,
        fp32_tflops=found.fp32_tflops * excess,
        gemm_efficiency=gemm / excess,
        attention_efficiency=flash / excess,
        dropout_ns=1e9 * dropout / wide.numel(),
    )


def _link(found: Hardware, group: Group, clock: _Clock, *, stride: int) -> tuple[float, float, float]:
    """GB/s, the latency in microseconds, and the relative cost of an all-reduce. The ranks lie `stride` apart."""
    ranks = group.size()

    def seconds(nbytes: int, times: int) -> tuple[float, float]:
        whole = torch.zeros(ranks, max(nbytes // 4 // ranks, 1), device=group.device)
        shard = whole[0].clone()
        pair = clock(lambda: (group.reduce_scatter(shard, whole), group.all_gather(whole, shard)), times)
        return pair / 2, clock(lambda: group.all_reduce(whole), times)

    nbytes = _MESSAGE_BYTES[found.device]
    small, _ = seconds(0, 16)
    large, reduced = seconds(nbytes, 4)

    def modelled(latency_us: float) -> float:
        links = replace(found, intra_node_latency_us=latency_us, inter_node_latency_us=latency_us)
        return links.transfer_seconds("all_gather", 0, ranks, stride)

    latency_us = max(small - modelled(0), 0) / (modelled(1) - modelled(0))
    speed = nbytes * (ranks - 1) / ranks / max(large - small, large / 4) / 1e9
    return speed, latency_us, reduced / (2 * large)
