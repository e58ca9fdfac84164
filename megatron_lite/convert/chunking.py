"""Whole weights, cut into the shards that tensor- and expert-parallel ranks hold."""

from __future__ import annotations

from torch import Tensor

from megatron_lite.errors import ConfigError


def chunk_weight(
    weight: Tensor, parallel_mode: str, tp_size: int = 1, ep_size: int = 1, *, gated: bool = False
) -> Tensor:
    """Every rank's shard, stacked.

    | Input           | "column"                    | "row"                       |
    |-----------------|-----------------------------|-----------------------------|
    | `[out, in]`     | `[tp, out/tp, in]`          | `[tp, out, in/tp]`          |
    | `[E, out, in]`  | `[ep, tp, E/ep, out/tp, in]`| `[ep, tp, E/ep, out, in/tp]`|

    Args:
        weight: A linear layer's, or those of `E` experts.
        parallel_mode: "column" splits the outputs, and "row" the inputs.
        tp_size, ep_size: The tensor- and expert-parallel ranks.
        gated: The outputs are `[gate|up]`, and so are each shard's.
    """
    _check(parallel_mode, tp_size, ep_size)
    if weight.dim() not in (2, 3):
        raise ConfigError(f"A weight is [out, in] or [experts, out, in], but this is {list(weight.shape)}.")
    if parallel_mode == "column":
        shards = _split(weight, weight.dim() - 2, tp_size, "tp_size", "outputs", gated=gated)
    else:
        shards = _split(weight, weight.dim() - 1, tp_size, "tp_size", "inputs")
    return (shards if weight.dim() == 2 else _split(shards, 1, ep_size, "ep_size", "experts")).contiguous()


def chunk_bias(bias: Tensor, parallel_mode: str, tp_size: int = 1, ep_size: int = 1, *, gated: bool = False) -> Tensor:
    """As `chunk_weight`. A row-parallel bias is added after the sum, so tensor parallelism leaves it whole.

    | Input      | "column"                 | "row"             |
    |------------|--------------------------|-------------------|
    | `[out]`    | `[tp, out/tp]`           | unchanged         |
    | `[E, out]` | `[ep, tp, E/ep, out/tp]` | `[ep, E/ep, out]` |
    """
    _check(parallel_mode, tp_size, ep_size)
    if bias.dim() not in (1, 2):
        raise ConfigError(f"A bias is [out] or [experts, out], but this is {list(bias.shape)}.")
    if parallel_mode == "column":
        return chunk_weight(bias.unsqueeze(-1), parallel_mode, tp_size, ep_size, gated=gated).squeeze(-1)
    return bias if bias.dim() == 1 else _split(bias, 0, ep_size, "ep_size", "experts").contiguous()


def _check(parallel_mode: str, tp_size: int, ep_size: int) -> None:
    if parallel_mode not in ("column", "row"):
        raise ConfigError(f"parallel_mode is {parallel_mode!r}, but it must be 'column' or 'row'.")
    if min(tp_size, ep_size) < 1:
        raise ConfigError(f"tp_size is {tp_size} and ep_size is {ep_size}, but each must be at least 1.")


def _split(tensor: Tensor, dim: int, ranks: int, name: str, what: str, *, gated: bool = False) -> Tensor:
    """Cut `dim` into one run for each rank, or one of each half if `gated`. The ranks become dimension 0."""
    parts = 2 if gated else 1
    length = tensor.shape[dim]
    if length % (parts * ranks):
        halves = ", half gate and half up," if gated else ""
        raise ConfigError(f"{length} {what}{halves} cannot be split evenly by {name}={ranks}. Choose a divisor.")
    return (
        tensor.unflatten(dim, (parts, ranks, length // (parts * ranks))).movedim(dim + 1, 0).flatten(dim + 1, dim + 2)
    )
