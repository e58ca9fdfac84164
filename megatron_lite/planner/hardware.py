"""What a cluster can do: a roofline for one rank, and latency and bandwidth between ranks."""

from __future__ import annotations

import difflib
import math
import os
from dataclasses import KW_ONLY, MISSING, dataclass, fields
from pathlib import Path
from typing import Any

from megatron_lite.config.yaml_file import read_entries
from megatron_lite.errors import ConfigError
from megatron_lite.planner import nccl

_PROFILES = Path(__file__).parent / "profiles"
# On CPUs, a collective's latency grows by this share with each step round its ring.
_LATENCY_PER_STEP = 0.15
# What a dense layer launches, forward and backward.
_KERNELS_OF_A_DENSE_LAYER = 32
HOST_TIMES = ("host_dense_layer_us", "host_moe_layer_us", "host_collective_us")
_LATENCIES = ("kernel_latency_us", "intra_node_latency_us", "inter_node_latency_us", "network_hop_us")
_MAY_BE_ZERO = ("overlap", "dropout_ns", "fp8_tflops", *_LATENCIES, *HOST_TIMES)
_COUNTS = ("ranks_per_node", "multiprocessors")
_SHARES = ("overlap", "gemm_efficiency", "attention_efficiency")


@dataclass(frozen=True)
class Hardware:
    """All figures are of one rank, and bandwidths between ranks of one direction.

    Attributes:
        memory_gib: What is left for tensors.
        peak_tflops, fp32_tflops: For 16-bit operands, and for wider ones.
        gemm_efficiency, attention_efficiency: The share of the peak that arithmetic reaches, memory traffic aside.
        overlap: The share of a transfer's time that compute beside it hides.
        intra_node_latency_us, inter_node_latency_us: To start a transfer. A collective's hops come on top.
        all_reduce_cost: An all-reduce's time over that of a reduce-scatter and an all-gather.
        dropout_ns: For each element of a mask, where no kernel fuses it.
        host_dense_layer_us, host_moe_layer_us: What the host takes to launch a layer's kernels for one micro-batch,
            forward and backward. A GPU can be no faster than that. On a CPU, `kernel_latency_us` covers it.
        host_collective_us: What the host takes more for each collective of the layer.
        offload_gb_per_s: Between the device and its host's pinned memory, in each direction at once.
        fp8_tflops: For FP8 operands. With 0, they count as 16-bit ones.
        network_hop_us: What each hop between nodes takes more than on InfiniBand.
        multiprocessors: Of a GPU. A kernel with fewer blocks of work leaves some idle.
    """

    name: str
    memory_gib: float
    peak_tflops: float
    fp32_tflops: float
    gemm_efficiency: float
    attention_efficiency: float
    memory_gb_per_s: float
    kernel_latency_us: float
    overlap: float
    ranks_per_node: int
    intra_node_gb_per_s: float
    intra_node_latency_us: float
    inter_node_gb_per_s: float
    inter_node_latency_us: float
    all_reduce_cost: float = 1.0
    dropout_ns: float = 0.0
    device: str = "cuda"
    _: KW_ONLY
    host_dense_layer_us: float = 1100.0
    host_moe_layer_us: float = 3300.0
    host_collective_us: float = 80.0
    offload_gb_per_s: float = 45.0
    fp8_tflops: float = 0.0
    network_hop_us: float = 0.0
    multiprocessors: int = 132

    @property
    def memory_bytes(self) -> int:
        return int(self.memory_gib * 2**30)

    @property
    def host_kernel_us(self) -> float:
        """What the host takes for each kernel of a layer that it has no figure for."""
        return self.host_dense_layer_us / _KERNELS_OF_A_DENSE_LAYER if self.device == "cuda" else 0.0

    def peak_flops(self, itemsize: int) -> float:
        if itemsize == 1 and self.fp8_tflops:
            return self.fp8_tflops * 1e12
        return (self.peak_tflops if itemsize <= 2 else self.fp32_tflops) * 1e12

    def memory_seconds(self, nbytes: float, kernels: float = 1) -> float:
        """Kernels that read and write this many bytes in all."""
        return kernels * self.kernel_latency_us * 1e-6 + nbytes / (self.memory_gb_per_s * 1e9)

    def gemm_seconds(self, m: float, k: float, n: float, itemsize: int, accumulate: bool = False) -> float:
        """`[m, k] @ [k, n]`. With `accumulate` the result is added to an fp32 matrix."""
        nbytes = (m + n) * k * itemsize + m * n * (2 * max(itemsize, 4) if accumulate else max(itemsize, 2))
        return 2 * m * k * n / (self.peak_flops(itemsize) * self.gemm_efficiency) + self.memory_seconds(nbytes)

    def transfer_seconds(self, op: str, nbytes: float, size: int, stride: int = 1) -> float:
        """A collective on a whole tensor of `nbytes`, among `size` ranks that lie `stride` apart; or one "send"."""
        if size == 1:
            return 0.0
        local = min(max(self.ranks_per_node // stride, 1), size)
        inside = self.intra_node_gb_per_s * 1e9
        outside = self.inter_node_gb_per_s * 1e9
        latency = (self.intra_node_latency_us if local == size else self.inter_node_latency_us) * 1e-6
        hop = 0.0 if local == size else self.network_hop_us * 1e-6
        if op == "send":
            return latency + hop + nbytes / (inside if local == size else outside)
        if op == "all_to_all":
            posts = (size - local) * nccl.POST_US * 1e-6
            return latency + hop + posts + nbytes / size * max((local - 1) / inside, (size - local) / outside)
        # A ring leaves a node through the port of each member there.
        speed = min(inside, local * outside)
        if local == size:
            speed = inside
        elif local == 1:
            speed = outside
        rounds, cost = (2, self.all_reduce_cost) if op == "all_reduce" else (1, 1.0)
        if self.device == "cuda":
            ways = nccl.ways(op, size, local, speed, self.network_hop_us)
            return cost * (latency + min(hops_us * 1e-6 + nbytes * per_byte for hops_us, per_byte in ways))
        steps = rounds * (size - 1)
        return cost * (latency * (1 + _LATENCY_PER_STEP * steps) + steps * nbytes / size / speed)

    def offload_seconds(self, nbytes: float) -> float:
        return nbytes / (self.offload_gb_per_s * 1e9)

    def exposed_seconds(self, transfer: float, compute: float) -> float:
        """What a transfer adds to the compute that runs beside it."""
        return transfer - self.overlap * min(transfer, compute)


def profile_names() -> list[str]:
    return sorted(path.stem for path in _PROFILES.glob("*.yaml"))


def load_hardware(source: Hardware | str | os.PathLike[str]) -> Hardware:
    """A shipped profile by name, or a YAML or JSON file with the fields of `Hardware`."""
    if isinstance(source, Hardware):
        return source
    path = _PROFILES / f"{str(source).lower()}.yaml" if str(source).lower() in profile_names() else Path(source)
    if not path.is_file():
        raise ConfigError(
            f"--hardware {source} is neither a file nor one of {', '.join(profile_names())}. "
            "`megatron-lite measure` writes a file for your own machines."
        )
    known = {entry.name: entry for entry in fields(Hardware)}
    values: dict[str, Any] = {"name": path.stem}
    for key, words, where in read_entries(path):
        if (name := key.replace("-", "_")) not in known:
            close = difflib.get_close_matches(name[:100], known, n=1)
            hint = f"Did you mean {close[0]}?" if close else f"The keys are {', '.join(known)}."
            raise ConfigError(f"{where}: {name[:100]} is no key of a hardware file. {hint}")
        values[name] = _read_value(name, " ".join(words or ()), where)
    if missing := [name for name, entry in known.items() if entry.default is MISSING and name not in values]:
        raise ConfigError(f"{path} lacks {', '.join(missing)}. Add them, or write it with `megatron-lite measure`.")
    return Hardware(**values)


def _read_value(name: str, text: str, where: str) -> Any:
    if name == "name" or (name == "device" and text in ("cuda", "cpu")):
        return text
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    least = 0 if name in _MAY_BE_ZERO else 1e-9
    most = 1 if name in _SHARES else 1e9
    if name == "device" or not least <= number <= most or (name in _COUNTS and number % 1):
        kind = "a whole number" if name in _COUNTS else "a number"
        wanted = "cuda or cpu" if name == "device" else f"{kind} {'above' if least else 'from'} 0, up to {most:,.0f}"
        raise ConfigError(f"{where}: {name} is {text[:40]!r}, but it must be {wanted}.")
    return int(number) if name in _COUNTS else number
