"""The names that torch does not promise to keep, outside its kernels and process groups. Checked on 2.13 and 2.14.

`comm/distributed.py` has those of process groups, and a kernel's own file those of its operator.
"""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only
from torch.utils._pytree import tree_unflatten as tree_unflatten

# On a GPU, each is one launch for a whole list of tensors.
foreach_add_ = torch._foreach_add_
foreach_copy_ = torch._foreach_copy_
foreach_norm = torch._foreach_norm
foreach_zero_ = torch._foreach_zero_

# The meta device can run these, and they store no scores.
cpu_flash_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
cpu_flash_attention_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


def schema_of(operator: Any) -> Any:
    """An ATen operator's `arguments`, and whether it `is_mutable`."""
    return operator._schema


def keep_device_guard() -> None:
    """Without a GPU, the first thread that traces installs a device guard, which torch 2.11 frees with that thread."""
    if torch.__version__ < "2.13":
        torch._C._ensureCUDADeviceGuardSet()
