"""Parameters that have a shape but no memory, so that ZeRO-3 can build a model that no rank could hold.

A hollow parameter knows how to make any run of its initial values. Its bucket asks for this rank's share only.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from megatron_lite import rng

InitialValues = Callable[[int, int], Tensor]
"""(start, stop) -> those elements of the flattened parameter."""

Built = TypeVar("Built", bound=nn.Module)


def placeholder(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """One NaN in any shape. Unlike freed memory it is safe to read, and whatever computes with it shows the mistake."""
    return torch.full((), torch.nan, dtype=dtype, device=device).expand(shape)


def make_hollow(param: Tensor, values: InitialValues) -> None:
    param.data = placeholder(param.shape, param.dtype, param.device)
    param.initial_values = values  # type: ignore[attr-defined]


def initial_values(param: Tensor, start: int = 0, stop: int | None = None) -> Tensor:
    """A run of the flattened parameter, whether it is hollow or not. Default: all of it."""
    stop = param.numel() if stop is None else stop
    values: InitialValues | None = getattr(param, "initial_values", None)
    return param.detach().reshape(-1)[start:stop] if values is None else values(start, stop)


def forget_initial_values(param: Tensor) -> None:
    vars(param).pop("initial_values", None)


def fill(param: Tensor) -> None:
    """Give a hollow parameter its memory and its values."""
    if hasattr(param, "initial_values"):
        param.data = initial_values(param).view(param.shape).to(param.device)
        forget_initial_values(param)


def build_hollow(build: Callable[[], Built]) -> Built:
    """Build a user's module, and free its matrices.

    Its code may have set them to anything, so their values come from building it again, with the same random numbers.
    """
    generator_state = torch.get_rng_state()

    def values_of(name: str, start: int, stop: int) -> Tensor:
        with rng.seeded_generator(0, torch.device("cpu")):
            torch.set_rng_state(generator_state)
            return initial_values(build().get_parameter(name), start, stop)

    module = build()
    for name, param in module.named_parameters():
        if param.dim() > 1 and param.is_floating_point():
            make_hollow(param, partial(values_of, name))
    return module
