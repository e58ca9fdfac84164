"""Calls operators on the meta device, and remembers the shapes of their results.

torch works most of those out in Python, which is four fifths of a measurement's time. A search asks for the same ones
again and again, and so does a module that loops over chunks.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

_RESULTS_KEPT = 1 << 16
_PLAIN_VALUES = (bool, int, float, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)


class _NewTensor(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class _UnknowableError(Exception):
    """The call's result may depend on more than shapes, or is more than new tensors and its own arguments."""


# For each result of a call: a new tensor, the place of the argument that it is, or None.
_results: dict[object, tuple[bool, list[_NewTensor | int | None]]] = {}


def call_operator(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`operator(*args, **kwargs)`, for one that is no view."""
    arguments = [*args, *kwargs.values()]
    try:
        signature = _signature(arguments)
    except _UnknowableError:
        return operator(*args, **kwargs)
    key = operator, signature, tuple(kwargs), torch.get_default_dtype()
    if key in _results:
        is_tuple, descriptions = _results[key]
        results = tuple(_make(description, arguments) for description in descriptions)
        return results if is_tuple else results[0]

    result = operator(*args, **kwargs)
    is_tuple = isinstance(result, tuple)
    try:
        descriptions = [_describe(item, arguments) for item in (result if is_tuple else [result])]
    except _UnknowableError:
        return result
    # An operator may also change an argument's shape, or only write to tensors on the host.
    if _signature(arguments) == signature and result is not None:
        if len(_results) >= _RESULTS_KEPT:
            _results.clear()
        _results[key] = is_tuple, descriptions
    return result


def _signature(value: Any) -> object:
    if isinstance(value, Tensor) and value.is_meta:
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    if isinstance(value, _PLAIN_VALUES):
        return type(value), value  # 1, 1.0 and True are equal, but give different dtypes.
    raise _UnknowableError


def _describe(result: Any, arguments: list[Any]) -> _NewTensor | int | None:
    if result is None:
        return None
    if not (isinstance(result, Tensor) and result.is_meta):
        raise _UnknowableError
    for place, argument in enumerate(arguments):
        if argument is result:
            return place
    storage = result.untyped_storage()
    is_alias = any(isinstance(argument, Tensor) and argument.untyped_storage() is storage for argument in arguments)
    if is_alias or storage.nbytes() != result.nbytes:
        raise _UnknowableError
    return _NewTensor(result.shape, result.stride(), result.dtype)


def _make(description: _NewTensor | int | None, arguments: list[Any]) -> Any:
    if isinstance(description, _NewTensor):
        return torch.empty_strided(description.shape, description.strides, dtype=description.dtype, device="meta")
    return None if description is None else arguments[description]
