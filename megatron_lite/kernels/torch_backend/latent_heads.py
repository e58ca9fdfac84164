"""Latent attention's heads in torch."""

from __future__ import annotations

import torch
from torch import Tensor

from megatron_lite.kernels.operands import Rotary
from megatron_lite.kernels.precision import compute_dtype
from megatron_lite.kernels.torch_backend.rotary import _rotate_into


def rotate_tails(x: Tensor, rotary: Rotary, inverse: bool) -> Tensor:
    content = x.shape[3] - 2 * rotary.cos.shape[2]
    out = x.new_empty(x.shape)
    out[..., :content] = x[..., :content]
    _rotate_into(out[..., content:], x[..., content:], rotary, inverse)
    return out


def split_keys_and_values(by_head: Tensor, shared_key: Tensor, content: int) -> tuple[Tensor, Tensor]:
    repeated = shared_key.unsqueeze(2).expand(-1, -1, by_head.shape[2], -1)
    # The values are copied too: as a view they would keep the keys' content alive a second time.
    return torch.cat([by_head[..., :content], repeated], dim=3), by_head[..., content:].contiguous()


def join_keys_and_values(grad_k: Tensor, grad_v: Tensor, content: int) -> tuple[Tensor, Tensor]:
    grad_shared = grad_k[..., content:].sum(2, dtype=compute_dtype(grad_k.dtype)).to(grad_k.dtype)
    return torch.cat([grad_k[..., :content], grad_v], dim=3), grad_shared
