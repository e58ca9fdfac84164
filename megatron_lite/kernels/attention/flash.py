"""The newest FlashAttention that is installed and can run a problem: 3, 4, or torch's own, which is 2.

`torch.nn.attention.activate_flash_attention_impl` would replace the kernels of the whole process, after which any
call with dropout raises. So this calls the adapters that it would register, which take the arguments of ATen's
operators. They are private: checked on torch 2.11 and 2.14, and tried once before they are used.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from importlib import import_module, metadata
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import current_flash_attention_impl

from megatron_lite.kernels.attention.cuda import HEAD_SIZE_MULTIPLE, has_cuda_flash, warn_once


class Flash(NamedTuple):
    """Functions with the arguments and results of `aten._flash_attention_forward` and `_backward`."""

    forward: Callable[..., tuple[Tensor, ...]]
    backward: Callable[..., tuple[Tensor, Tensor, Tensor]]


TORCH_FLASH = Flash(torch.ops.aten._flash_attention_forward.default, torch.ops.aten._flash_attention_backward.default)


class _Problem(NamedTuple):
    """What decides whether an implementation refuses a call."""

    device: torch.device
    dtype: torch.dtype
    head_size: int
    group: int
    windowed: bool


def _load_flash_3() -> Flash:
    adapter = import_module("torch.nn.attention._fa3")
    adapter._fa3_import_module("flash_attn_interface")
    return Flash(adapter._fa3_flash_attention_forward_impl_default, adapter._fa3_flash_attention_backward_impl)


def _load_flash_4() -> Flash:
    adapter: Any = import_module("torch.nn.attention._fa4")
    adapter._FA4_MODULE_PATH = "flash_attn.cute.interface"
    return Flash(adapter._fa4_flash_attention_forward_impl, adapter._fa4_flash_attention_backward_impl)


_LOADERS = {"flash-attn-3": _load_flash_3, "flash-attn-4": _load_flash_4}
# By major compute capability, in order of preference.
_PACKAGES = {9: ("flash-attn-3", "flash-attn-4"), 10: ("flash-attn-4",)}


def flash_for(q: Tensor, k: Tensor, *, windowed: bool = False, drops: bool = False) -> Flash | None:
    """The kernels for these `[s, b, heads, d]` tensors, or None if there are none."""
    if not has_cuda_flash(q):
        return None
    activated = current_flash_attention_impl()
    if drops:
        # Only version 2 has dropout, and one that the user has activated stands in its place.
        return TORCH_FLASH if activated is None else None
    # Versions 3 and 4 have a deterministic backward for only some GPUs and head sizes.
    if activated is None and torch.are_deterministic_algorithms_enabled():
        return TORCH_FLASH
    return _choose(_Problem(q.device, q.dtype, q.shape[3], q.shape[2] // k.shape[2], windowed), activated)


@cache
def _choose(problem: _Problem, activated: str | None) -> Flash | None:
    if activated is not None:
        return _if_it_runs(activated, lambda: TORCH_FLASH, problem)
    major, _ = torch.cuda.get_device_capability(problem.device)
    for package in _PACKAGES.get(major, ()):
        if _is_installed(package) and (flash := _if_it_runs(package, _LOADERS[package], problem)):
            return flash
    return TORCH_FLASH


def _is_installed(package: str) -> bool:
    """By the package's name, since version 2 holds an unfinished module with the name of version 4's."""
    try:
        metadata.version(package)
    except metadata.PackageNotFoundError:
        return False
    return torch.version.hip is None


def _if_it_runs(name: str, load: Callable[[], Flash], problem: _Problem) -> Flash | None:
    """What each release refuses differs, and some refuse only in backward."""
    try:
        flash = load()
        _run_small(flash, problem)
    except Exception as error:
        warn_once(f"{name} cannot run this model's attention, so a slower kernel does. It said: {error!r}")
        return None
    return flash


def _run_small(flash: Flash, problem: _Problem) -> None:
    length = 256
    size = problem.head_size + -problem.head_size % HEAD_SIZE_MULTIPLE
    q = torch.zeros(length, problem.group, size, dtype=problem.dtype, device=problem.device)
    k = q.new_zeros(length, 1, size)
    bounds = torch.arange(0, length + 1, length, dtype=torch.int32, device=problem.device)
    arguments = bounds, bounds, length, length, 0.0, True
    window = {"window_size_left": length // 2, "window_size_right": 0} if problem.windowed else {}
    out, lse, seed, offset, _ = flash.forward(q, k, k, *arguments, False, scale=1.0, **window)
    flash.backward(out, q, k, k, out, lse, *arguments, seed, offset, scale=1.0, **window)
