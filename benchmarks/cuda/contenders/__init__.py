"""Each framework's training step, in the fastest settings that it can have on the null GPU.

A module's `build(job, **options)` runs in a process that has joined the job's world. Every contender multiplies in
bf16, sums gradients in fp32, clips them, and updates fp32 weights with fused AdamW. None waits for its loss, and none
initialises its weights, whose values mean nothing here.
"""

from __future__ import annotations

from collections.abc import Callable

Step = Callable[[int], None]
"""Trains one step of this many micro-batches on this rank."""
