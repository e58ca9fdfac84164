"""What a GPU's attention kernels can do, and which of them torch would choose."""

from __future__ import annotations

import logging
import os
from functools import cache

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_cudnn_attention
from torch.nn.attention import SDPBackend

_logger = logging.getLogger(__name__)

HEAD_SIZE_MULTIPLE = 8

# Some of cuDNN's kernels round the dropout probability to this many steps. torch 2.11 does not check for that.
_CUDNN_DROPOUT_STEPS = 16
_CUDNN_KEY_TILE = 128


def has_cuda_flash(q: Tensor) -> bool:
    """Whether FlashAttention can run forward and backward for this device, dtype and head size."""
    return q.shape[-1] <= _widest_flash_head(q.device, q.dtype)


@cache
def _widest_flash_head(device: torch.device, dtype: torch.dtype) -> int:
    if device.type != "cuda" or dtype not in (torch.float16, torch.bfloat16):
        return 0
    capability = torch.cuda.get_device_capability(device)
    if capability < (8, 0) or not torch.backends.cuda.is_flash_attention_available():
        return 0
    # The backward of wider heads needs the shared memory of a data-centre GPU.
    return 256 if capability == (8, 0) or capability[0] in (9, 10) else 192


def cudnn_keeps(probability: float) -> bool:
    """Whether every kernel of cuDNN's drops with exactly this probability."""
    return (probability * _CUDNN_DROPOUT_STEPS) % 1 == 0


def cudnn_hides_padding(keys: int, *, causal: bool) -> bool:
    """Whether cuDNN's backward is safe for so many keys. torch does not check for this.

    On Hopper it can leave the padding of its last tile of keys unmasked, unless a causal mask hides it. A query whose
    logsumexp is below -88.7, as some of Qwen2.5's are, then gets a gradient of NaN. See pull request 628 of
    NVIDIA/cudnn-frontend.
    """
    return causal or keys % _CUDNN_KEY_TILE == 0


def cudnn_takes_blocks(run: int, head_size: int) -> bool:
    """What torch's checks of the causal block leave out. Every other block has a multiple of `run` keys.

    torch 2.11 offers cuDNN heads wider than 128, which torch 2.14 holds back until 9.23.
    """
    if not cudnn_hides_padding(run, causal=False):
        return False
    return head_size <= 128 or (torch.backends.cudnn.version() or 0) >= 92300


def cudnn_can_run(q: Tensor, k: Tensor, v: Tensor, probability: float, *, causal: bool) -> bool:
    """Whether cuDNN is enabled and takes these `[b, heads, s, d]` tensors, in backward too if they need that."""
    if not cudnn_keeps(probability) or not cudnn_hides_padding(k.shape[2], causal=causal):
        return False
    grouped = q.shape[1] != k.shape[1]
    return can_use_cudnn_attention(SDPAParams(q, k, v, None, probability, causal, grouped))


def torch_prefers_cudnn(q: Tensor, k: Tensor, v: Tensor, probability: float, *, causal: bool) -> bool:
    """Whether `scaled_dot_product_attention` would run cuDNN on these `[b, heads, s, d]` tensors.

    By default it does on Hopper and Blackwell. The answer follows `sdpa_kernel`, torch's deterministic mode, and
    torch's list of faulty cuDNN releases. No public function tells the order of preference.
    """
    choice = torch._fused_sdp_choice(q, k, v, None, probability, causal, enable_gqa=q.shape[1] != k.shape[1])
    return choice == SDPBackend.CUDNN_ATTENTION.value


def fused_kernels_repeat() -> bool:
    """Whether torch makes its fused kernels add up their gradients in a fixed order. It then avoids cuDNN."""
    return torch.are_deterministic_algorithms_enabled() and not torch.is_deterministic_algorithms_warn_only_enabled()


@cache
def warn_once(message: str) -> None:
    """Every layer of every step would say the same, and so would every rank of a node."""
    if os.environ.get("LOCAL_RANK", "0") == "0":
        _logger.warning("Warning: %s", message)
