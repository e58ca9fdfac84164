"""The one place where kernels start.

`kernel[grid](...)` spends most of its time looking up settings, hooks and its cache key, on every call. So only the
first launch of each binary goes that way. Later ones find the binary by Triton's own specialisation of the arguments,
and call its launcher directly.
"""

from typing import Any

import torch
import triton

# The direct call relies on Triton's internals, which were read in these releases. Any other takes the usual way.
_CALLS_DIRECTLY = triton.__version__.startswith(("3.6.", "3.7.", "3.8."))

_binaries: dict[tuple[Any, ...], Any] = {}


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    """Run `kernel` where its first argument is: a tensor, or a tuple of them. An empty grid runs nothing."""
    if 0 in grid:
        return
    first = args[0][0] if type(args[0]) is tuple else args[0]
    if not first.is_cuda:
        from megatron_lite.kernels.triton_backend.interpreter import interpret

        interpret(kernel, grid, args, options)
        return
    device = first.get_device()
    if device != torch._C._cuda_getDevice() or not _CALLS_DIRECTLY or _is_observed():
        # Triton launches on the thread's current device, wherever the tensors are.
        with torch.cuda.device(device):
            kernel[grid](*args, **options)
        return

    bind = kernel.device_caches[device][-1]
    arguments, specialization, compiler_options = bind(*args, **options)
    key = (kernel.fn, device, *specialization, *compiler_options.items())
    binary = _binaries.get(key)
    if binary is None:
        _binaries[key] = kernel[grid](*args, **options)
        return
    x, y, z = (*grid, 1, 1)[:3]
    stream = torch._C._cuda_getCurrentRawStream(device)
    # The three Nones are for hooks: their argument, and the ones to call before and after.
    binary.run(x, y, z, stream, binary.function, binary.packed_metadata, None, None, None, *arguments.values())


def _is_observed() -> bool:
    """Whether a profiler has set a launch hook, either by adding to Triton's chain or in its place."""
    hook = triton.knobs.runtime.launch_enter_hook
    return bool(getattr(hook, "calls", hook))
