"""The delta rule's launches, with our kernels and, where it is installed, with flash-linear-attention's."""

from importlib.util import find_spec

import pytest
import torch

from megatron_lite.kernels.delta_rule.documents import Documents
from megatron_lite.kernels.delta_rule.rule import gated_delta_rule, gated_delta_rule_outputs
from null_gpu.events import Kernel, of_type
from null_gpu.processes import run_as
from null_gpu.role import Role
from null_gpu.tracing import measure


def packed_passes(lengths, with_library):
    """Forward and backward of Qwen3-Next's heads at TP 2."""
    device = torch.device("cuda", 0)

    def passes(length):
        keys, heads = (length, 2, 8, 128), (length, 2, 16)
        inputs = [torch.empty(shape, device=device).bfloat16() for shape in (keys, keys, (*heads, 128))]
        inputs = [x.requires_grad_() for x in (*inputs, *(torch.empty(heads, device=device) for _ in range(2)))]
        documents = Documents(((0, 100, length), (0, length)), device)
        if with_library:
            out = gated_delta_rule_outputs(*inputs, documents=documents)
        else:
            out, _ = gated_delta_rule(*inputs, documents=documents)
        torch.autograd.grad(out, inputs, out.detach())

    return [measure(lambda length=length: passes(length)) for length in lengths]


def test_our_launches_do_not_grow_with_the_chunks_of_a_segment():
    short, long = run_as(Role(), packed_passes, (256, 4096), False)
    assert short.counts.launches == long.counts.launches
    assert long.counts.host_syncs == 0


@pytest.mark.skipif(find_spec("fla") is None, reason="needs fla-core, whose autotuner then compiles for minutes")
def test_flash_linear_attention_takes_packed_documents_without_a_wait():
    (step,) = run_as(Role(), packed_passes, (4096,), True)
    assert any("chunk_gated_delta_rule" in kernel.name for kernel in of_type(step.events, Kernel))
    assert step.counts.host_syncs == 0
