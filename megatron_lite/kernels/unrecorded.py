"""Keeps autograd out of a kernel, at almost no cost where it is off already."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import torch

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def unrecorded(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`torch.no_grad()` as a decorator. That one builds a context on each call, even inside an autograd function."""

    @wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if not torch.is_grad_enabled():
            return function(*args, **kwargs)
        with torch.no_grad():
            return function(*args, **kwargs)

    return call
