"""The bytes and FLOPs of a call of one of torch's operators, from its arguments and results."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor
from torch._ops import OpOverload

from benchmarks.cuda.activities import Kind, Work

# The names of each GEMM's two factors.
_GEMMS = {
    "mm": ("self", "mat2"),
    "bmm": ("self", "mat2"),
    "_grouped_mm": ("self", "mat2"),
    "addmm": ("mat1", "mat2"),
    "_addmm_activation": ("mat1", "mat2"),
    "baddbmm": ("batch1", "batch2"),
}
# Each attention operator's kernel, and the dimension of its sequences: [b, n, s, d] or [b, s, n, d].
_ATTENTION: dict[str, tuple[Kind, int]] = {
    "_scaled_dot_product_cudnn_attention": ("cudnn_attention", 2),
    "_scaled_dot_product_flash_attention": ("flash_attention", 2),
    "_scaled_dot_product_efficient_attention": ("efficient_attention", 2),
    "_cudnn_attention": ("cudnn_attention", 2),
    "_flash_attention": ("flash_attention", 1),
    "_efficient_attention": ("efficient_attention", 1),
}
# These do not read what they change.
_OVERWRITES = {"copy", "fill", "zero", "normal", "uniform", "bernoulli", "random", "_foreach_copy", "_foreach_zero"}
# These read no more of their first argument than they return, and no element of it at all.
_GATHERS = {"embedding", "index", "index_select", "gather", "take"}
_TAKE_ONLY_A_SHAPE = {"zeros_like", "ones_like", "full_like", "rand_like", "new_zeros", "new_ones", "new_full"}
# In place, these touch no more of their first argument than the values that they are given.
_SCATTERS = {"index_put", "_index_put_impl", "index_add", "index_copy", "scatter", "scatter_add", "scatter_reduce"}


def touched_bytes(tensor: Tensor, most_elements: float = math.inf) -> float:
    """The device memory that a view covers. A broadcast dimension covers one element."""
    if not tensor.is_cuda or tensor.numel() == 0:
        return 0
    elements = math.prod(size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return min(elements, most_elements) * tensor.element_size()


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


def is_gemm_or_attention(operator: OpOverload) -> bool:
    name = _name(operator)
    return name in _GEMMS or _without_direction(name) in _ATTENTION


def operator_work(operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Work:
    """What the launches of this call do in all."""
    name = _name(operator)
    schema = operator._schema.arguments
    given = {argument.name: value for argument, value in zip(schema, args, strict=False)} | kwargs
    nbytes = _bytes(operator, given, result)
    if name in _GEMMS:
        left, right = (given[factor] for factor in _GEMMS[name])
        # A grouped GEMM with a flat factor divides that factor among its groups.
        batch = left.shape[0] if left.dim() == right.dim() == 3 else 1
        flops = 2 * batch * left.shape[-2] * left.shape[-1] * right.shape[-1]
        return Work("gemm" if left.element_size() <= 2 else "fp32_gemm", nbytes, flops)
    if _without_direction(name) in _ATTENTION:
        kind, sequence_dim = _ATTENTION[_without_direction(name)]
        key_size = given["key"].shape[-1]
        value_size = given["value"].shape[-1]
        flops = attention_flops(_scores(given, kind, sequence_dim), key_size, value_size, backward="backward" in name)
        return Work(kind, nbytes, flops)
    return Work("memory", nbytes)


def attention_flops(scores: float, key_size: int, value_size: int, *, backward: bool) -> float:
    """Forward has two products. Backward has five, one of which makes the scores again."""
    channels = 3 * key_size + 2 * value_size if backward else key_size + value_size
    return 2 * scores * channels


def _name(operator: OpOverload) -> str:
    """The same for an operator's in-place form."""
    return operator.overloadpacket.__name__.removesuffix("_")


def _without_direction(name: str) -> str:
    return name.removesuffix("_forward").removesuffix("_backward")


def _bytes(operator: OpOverload, given: dict[str, Any], result: Any) -> float:
    name = _name(operator)
    read: list[Tensor] = []
    written = list(tensors_in(result))
    for argument in operator._schema.arguments:
        tensors = list(tensors_in(given.get(argument.name)))
        # A fused optimizer declares that it changes the gradients, but does so only to unscale them.
        keeps_gradients = argument.name == "grads" and given.get("grad_scale") is None
        changed = argument.is_write and not keeps_gradients
        if changed:
            written += tensors
        overwritten = changed and (argument.is_out or name in _OVERWRITES)
        ignored = argument.name == "self" and given.get("beta") == 0
        if not overwritten and not ignored:
            read += tensors
    if name in _TAKE_ONLY_A_SHAPE:
        return _distinct_bytes(written)
    if name in _GATHERS:
        return touched_bytes(read[0], written[0].numel()) + _distinct_bytes(read[1:]) + _distinct_bytes(written)
    if name in _SCATTERS and written and written[0] is read[0]:
        values = max(tensor.numel() for tensor in read[1:])
        return 2 * touched_bytes(read[0], values) + _distinct_bytes(read[1:])
    if name in ("nll_loss_forward", "nll_loss_backward"):
        # Of the log-probabilities, they need at most one for each target.
        read = [tensor for tensor in read if tensor is not given["self"]]
    return _distinct_bytes(read) + _distinct_bytes(written)


def _distinct_bytes(tensors: Iterable[Tensor]) -> float:
    views = {(tensor.data_ptr(), tensor.shape, tensor.stride()): tensor for tensor in tensors if tensor.is_cuda}
    return sum(touched_bytes(tensor) for tensor in views.values())


def _scores(given: dict[str, Any], kind: Kind, sequence_dim: int) -> float:
    """Of all heads, without those that a causal mask or a window lets the kernel skip."""
    query = given["query"]
    key = given["key"]
    if query.dim() == 3:
        # Packed sequences. Their bounds are values on the device, so they are taken to be equally long.
        sequences = given["cum_seq_q"].numel() - 1
        queries = query.shape[0] / sequences
        keys = min(key.shape[0] / sequences, given["max_k"])
    else:
        queries = query.shape[sequence_dim]
        keys = key.shape[sequence_dim]
    scores = queries * keys
    if given.get("is_causal") or given.get("custom_mask_type") or given.get("window_size_right") == 0:
        triangle = min(queries, keys) ** 2 / 2
        # Where there are more keys than queries, the diagonal ends in the last corner or starts in the first.
        ends_in_last_corner = kind == "flash_attention" or given.get("custom_mask_type") == 2
        whole_part_is_seen = (keys > queries) == ends_in_last_corner
        scores = scores - triangle if whole_part_is_seen else triangle
        window = given.get("window_size_left")
        if window is not None and 0 <= window < keys:
            # What lies before the window is a triangle too, cut short if the first queries are missing.
            scores -= ((keys - window) ** 2 - max(keys - window - queries, 0) ** 2) / 2
    return query.shape[:-1].numel() / queries * scores
