"""The peak memory of distillation's head, forward and backward, against that of one model's whole logits.

The weights, the student's gradient buffer and both models' hidden states exist beforehand, as they do in a run. On a
GPU the peak is the allocator's. On a CPU it is the growth of the process, so it includes what the libraries take.
"""

from __future__ import annotations

import argparse
import sys
from types import SimpleNamespace

import torch

from megatron_lite.comm import FakeProcessGroup
from megatron_lite.display import format_bytes
from megatron_lite.process import peak_resident_bytes
from megatron_lite.tensor_parallel.cross_entropy import CrossEntropy, VocabularyShard, fused_head_loss
from megatron_lite.tensor_parallel.distillation import Distillation, TeacherLogits


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--vocabulary", type=int, default=128_000)
    parser.add_argument("--seq-length", type=int, default=8192)
    # Llama-3 8B and 70B would take a CPU many minutes, and the width changes little but the time.
    parser.add_argument("--student-width", type=int, default=4096 if on_gpu else 256)
    parser.add_argument("--teacher-width", type=int, default=8192 if on_gpu else 512)
    arguments = parser.parse_args()
    vocabulary = arguments.vocabulary
    length = arguments.seq_length
    device = torch.device("cuda" if on_gpu else "cpu")
    dtype = torch.bfloat16 if on_gpu else torch.float32

    def normal(*shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=device).normal_(0, shape[-1] ** -0.25)

    hidden = normal(length, 1, arguments.student_width).requires_grad_()
    weight = normal(vocabulary, arguments.student_width)
    weight.grad_sink = SimpleNamespace(target=torch.ones_like(weight, dtype=torch.float32))
    teacher = TeacherLogits(normal(length, arguments.teacher_width), normal(vocabulary, arguments.teacher_width), None)
    group = FakeProcessGroup()
    labels = torch.randint(vocabulary, (length,), device=device)
    cross_entropy = CrossEntropy(VocabularyShard(group, vocabulary, vocabulary), labels)
    loss = Distillation(teacher=teacher, cross_entropy=cross_entropy, temperature=2.0, alpha=0.9)
    token_weights = torch.full((length, 1), 1 / length, device=device)

    peak_so_far = torch.cuda.max_memory_allocated if on_gpu else peak_resident_bytes
    before = peak_so_far()
    total, _ = fused_head_loss(hidden, weight, token_weights, loss, group=group, sequence_parallel=False)
    total.backward()
    peak = peak_so_far() - before
    whole = length * vocabulary * dtype.itemsize
    print(
        f"Vocabulary {vocabulary:,}, {length:,} tokens, widths {arguments.student_width:,} and "
        f"{arguments.teacher_width:,}, {str(dtype).removeprefix('torch.')} on {device.type}:\n"
        f"  the head's peak           {format_bytes(peak)}\n"
        f"  one model's whole logits  {format_bytes(whole)}\n"
        f"  ratio                     {peak / whole:.2f}"
    )
    sys.exit(peak >= whole)


if __name__ == "__main__":
    main()
