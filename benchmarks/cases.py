"""Who meets whom, and in which layout."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple


class Contender(NamedTuple):
    """`builder` is a `module:function`, so that only the contender's own processes import its libraries.

    Attributes:
        peer: Its name for `--peers`. None for ours.
        packages: What must be installed.
        options: Keyword arguments of the builder.
        flags: Added to the case's.
        environment: Set before the device is first used.
    """

    label: str
    builder: str
    peer: str | None = None
    packages: tuple[str, ...] = ()
    options: Mapping[str, Any] = {}
    flags: str = ""
    environment: Mapping[str, int] = {}


class Case(NamedTuple):
    """`llama_only`: the peers' sharding plans, or their MoE models, exist for no other architecture."""

    ranks: int
    flags: str
    contenders: tuple[Contender, ...]
    experts: bool = False
    llama_only: bool = True


def _torch(peer: str, label: str, function: str, **options: Any) -> Contender:
    return Contender(label, f"benchmarks.peers.pytorch:{function}", peer, ("transformers",), options)


def _megatron_core(label: str, **options: Any) -> Contender:
    builder, overlap = "benchmarks.peers.megatron_core:build", {"CUDA_DEVICE_MAX_CONNECTIONS": 1}
    return Contender(label, builder, "megatron-core", ("megatron.core",), options, environment=overlap)


OURS = Contender("megatron_lite", "benchmarks.contenders:megatron_lite")
_ONE_PROCESS_PEERS = (
    _torch("eager", "transformers eager", "one_process"),
    _torch("compiled", "transformers compiled", "one_process", compiled=True),
)

# Where a peer's best setting depends on the device and the shape, each candidate has a row.
CASES = {
    "one": Case(
        1,
        "",
        (
            OURS,
            OURS._replace(label="megatron_lite, Engine alone", options={"as_command": False}),
            *_ONE_PROCESS_PEERS,
        ),
        llama_only=False,
    ),
    "bf16": Case(1, "--bf16", (OURS, *_ONE_PROCESS_PEERS), llama_only=False),
    "dp": Case(
        2,
        "--use-distributed-optimizer",
        (OURS, _torch("ddp", "DDP", "ddp"), _torch("fsdp2", "FSDP2", "fsdp2")),
        llama_only=False,
    ),
    "zero3": Case(
        2,
        "--data-parallel-sharding-strategy optim_grads_params",
        (OURS, _torch("fsdp2", "FSDP2, fully sharded", "fsdp2", fully_sharded=True)),
        llama_only=False,
    ),
    "tp": Case(
        2,
        "--tensor-model-parallel-size 2 --sequence-parallel",
        (OURS, _torch("dtensor", "DTensor TP", "dtensor"), _megatron_core("megatron-core")),
    ),
    "pp": Case(
        2,
        "--pipeline-model-parallel-size 2",
        (
            OURS,
            OURS._replace(label="megatron_lite zero-bubble", flags="--pipeline-schedule zero-bubble"),
            _torch("pipelining", "torch pipelining 1F1B", "pipelining"),
        ),
    ),
    "moe": Case(
        1,
        "",
        (
            OURS,
            _torch("mixtral", "Mixtral, grouped_mm experts", "one_process", experts="grouped_mm"),
            _torch("mixtral", "Mixtral, eager experts", "one_process", experts="eager"),
        ),
        experts=True,
    ),
    "ep": Case(
        2,
        "--expert-model-parallel-size 2",
        (
            OURS,
            _megatron_core("megatron-core, all-to-all", dispatcher="alltoall"),
            _megatron_core("megatron-core, all-gather", dispatcher="allgather"),
        ),
        experts=True,
    ),
}
PEERS = list(dict.fromkeys(row.peer for case in CASES.values() for row in case.contenders if row.peer))
