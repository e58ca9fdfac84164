"""The one place where kernels start.

`kernel[grid](...)` spends most of its time looking up settings, hooks and its cache key, on every call. So only the
first launch of each binary goes that way, and later ones call the binary's launcher directly.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor

# The direct call relies on Triton's internals, which were read in 3.6 and 3.8. Any other release takes the usual way.
_CALLS_DIRECTLY = triton.__version__.startswith(("3.6.", "3.8."))

# By the caches of prepared launches. Experts' rows differ in every pass, and a miss costs one ordinary launch.
SHAPES_KEPT = 64

_runtime = triton.knobs.runtime
_binaries: dict[tuple[Any, ...], Any] = {}


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> Any:
    """Run `kernel` where its first argument is: a tensor, or a tuple of them. An empty grid runs nothing.

    Returns the binary, if that may be called directly.
    """
    if 0 in grid:
        return None
    first = args[0][0] if type(args[0]) is tuple else args[0]
    if not first.is_cuda:
        from megatron_lite.kernels.triton_backend.interpreter import interpret

        interpret(kernel, grid, args, options)
        return None
    device = first.get_device()
    if not (_CALLS_DIRECTLY and _is_direct(device)):
        # Triton launches on the thread's current device, wherever the tensors are.
        with torch.cuda.device(device):
            kernel[grid](*args, **options)
        return None

    bind = kernel.device_caches[device][-1]
    arguments, specialization, compiler_options = bind(*args, **options)
    key = (kernel.fn, device, *specialization, *compiler_options.items())
    binary = _binaries.get(key)
    if binary is None:
        binary = _binaries[key] = kernel[grid](*args, **options)
    else:
        stream = torch._C._cuda_getCurrentRawStream(device)
        binary.run(*(*grid, 1, 1)[:3], stream, *_handles(binary), *arguments.values())
    return binary


class PreparedLaunch:
    """A launch of which all but the tensors is settled, for the kernels that every layer runs. Cache it by shape.

    The kernel takes its tensors first, and then all of `rest`. A binary then depends only on the tensors' types and
    alignment, which is far less to look at than Triton does.

    Args:
        group: Turns the tensors into the kernel's first arguments, if those include tuples.
    """

    def __init__(
        self,
        kernel: Any,
        grid: tuple[int, ...],
        *rest: Any,
        num_warps: int,
        group: Callable[[tuple[Any, ...]], tuple[Any, ...]] | None = None,
    ) -> None:
        self._kernel = kernel
        self._grid = grid
        self._rest = rest
        self._num_warps = num_warps
        self._group = group
        self._launchers: dict[tuple[Any, ...], tuple[Any, ...]] = {}

    def __call__(self, first: Tensor, *others: Tensor | None) -> None:
        tensors = (first, *others)
        device = first.get_device()
        key = (device, *[None if x is None else (x.dtype, x.data_ptr() % 16) for x in tensors])
        if self._group is not None:
            tensors = self._group(tensors)
        known = self._launchers.get(key)
        if known is not None and _is_direct(device):
            run, grid, handles = known
            run(*grid, torch._C._cuda_getCurrentRawStream(device), *handles, *tensors, *self._rest)
        elif binary := launch(self._kernel, self._grid, *tensors, *self._rest, num_warps=self._num_warps):
            self._launchers[key] = binary.run, (*self._grid, 1, 1)[:3], _handles(binary)


def _handles(binary: Any) -> tuple[Any, ...]:
    """The three Nones are for hooks: their argument, and the ones to call before and after."""
    return binary.function, binary.packed_metadata, None, None, None


def _is_direct(device: int) -> bool:
    """Not on another device, nor if a profiler has set a launch hook, in Triton's chain or in its place."""
    hook = _runtime.launch_enter_hook
    return device == torch._C._cuda_getDevice() and not getattr(hook, "calls", hook)
