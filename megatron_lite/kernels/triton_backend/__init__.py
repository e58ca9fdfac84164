"""The kernels in Triton. Each function computes what its namesake in `torch_backend` does.

Kernels compute in fp32, form offsets in 64 bits, use no atomics, and start through `launch.launch`.
Arguments that change from step to step are listed in `do_not_specialize`, so that they compile nothing.
"""

from megatron_lite.kernels.triton_backend.activations import activation_backward, activation_forward
from megatron_lite.kernels.triton_backend.cross_entropy import cross_entropy_grad_, cross_entropy_stats
from megatron_lite.kernels.triton_backend.delta_rule import (
    convolution_backward,
    convolution_forward,
    gated_norm_backward,
    gated_norm_forward,
    invert_unit_lower,
    scan_chunks,
)
from megatron_lite.kernels.triton_backend.divergence import divergence_grad_, divergence_stats
from megatron_lite.kernels.triton_backend.dropout import bias_dropout_add_forward, dropout_backward
from megatron_lite.kernels.triton_backend.fp8 import cast_to_fp8, transpose_fp8
from megatron_lite.kernels.triton_backend.grouped_gemm import (
    accumulate_grouped_bias_grad,
    accumulate_grouped_weight_grad,
    grouped_linear,
    grouped_linear_input_grad,
)
from megatron_lite.kernels.triton_backend.joint_norm import (
    joint_norm_backward,
    joint_norm_forward,
    joint_norm_projections,
    joint_norm_squares,
)
from megatron_lite.kernels.triton_backend.latent_heads import join_keys_and_values, rotate_tails, split_keys_and_values
from megatron_lite.kernels.triton_backend.norms import norm_backward, norm_forward
from megatron_lite.kernels.triton_backend.permutation import (
    combine_backward,
    combine_forward,
    permute_forward,
)
from megatron_lite.kernels.triton_backend.rotary import (
    join_heads_first,
    rotate,
    rotate_qkv,
    split_heads_first,
    split_qkv_backward,
)
from megatron_lite.kernels.triton_backend.routing import choose_experts, weigh_backward, weigh_forward
from megatron_lite.kernels.triton_backend.sorting import count_by_sample, regroup, sorted_places

__all__ = [
    "accumulate_grouped_bias_grad",
    "accumulate_grouped_weight_grad",
    "activation_backward",
    "activation_forward",
    "bias_dropout_add_forward",
    "cast_to_fp8",
    "choose_experts",
    "combine_backward",
    "combine_forward",
    "convolution_backward",
    "convolution_forward",
    "count_by_sample",
    "cross_entropy_grad_",
    "cross_entropy_stats",
    "divergence_grad_",
    "divergence_stats",
    "dropout_backward",
    "gated_norm_backward",
    "gated_norm_forward",
    "grouped_linear",
    "grouped_linear_input_grad",
    "invert_unit_lower",
    "join_heads_first",
    "join_keys_and_values",
    "joint_norm_backward",
    "joint_norm_forward",
    "joint_norm_projections",
    "joint_norm_squares",
    "norm_backward",
    "norm_forward",
    "permute_forward",
    "regroup",
    "rotate",
    "rotate_qkv",
    "rotate_tails",
    "scan_chunks",
    "sorted_places",
    "split_heads_first",
    "split_keys_and_values",
    "split_qkv_backward",
    "transpose_fp8",
    "weigh_backward",
    "weigh_forward",
]
