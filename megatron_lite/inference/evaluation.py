"""The loss of a model on a run of tokens."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_lite import readback
from megatron_lite.config import TransformerConfig, validate_sequence
from megatron_lite.errors import DataError
from megatron_lite.inference.model import InferenceModel, as_list, check_count, check_tokens
from megatron_lite.layout import Layout
from megatron_lite.models.output_layer import OutputLayer

# Tokens in a micro-batch: enough for the GEMMs to run at full speed.
_MICRO_BATCH_TOKENS = {"cpu": 1024, "cuda": 8192}
# The pipeline drains after each round, and idles for 1 micro-batch in this many plus 1.
_MICRO_BATCHES_PER_BUBBLE = 8


class Evaluation(NamedTuple):
    """`loss` is the mean, in nats, over the `tokens` that were predicted."""

    loss: float
    perplexity: float
    tokens: int


def count_windows(tokens: Sequence[int], seq_length: int, config: TransformerConfig) -> int:
    """The whole windows of `seq_length + 1` tokens at stride `seq_length`. Raises unless they can be scored."""
    check_count(seq_length, "--seq-length", least=1)
    validate_sequence(config, Layout(), seq_length)
    if len(tokens) <= seq_length:
        shorter = f", or --seq-length {len(tokens) - 1}" if len(tokens) > 1 else ""
        raise DataError(
            f"The text has {len(tokens):,} token(s), but one window of --seq-length {seq_length} takes "
            f"{seq_length + 1:,}. Give more text{shorter}."
        )
    check_tokens(tokens, config)
    return (len(tokens) - 1) // seq_length


def evaluate(
    model: InferenceModel,
    tokens: Sequence[int],
    seq_length: int,
    *,
    micro_batch_size: int | None = None,
    progress: Callable[[int], object] | None = None,
) -> Evaluation:
    """The loss on a text. Data-parallel ranks share out its windows, and every rank gets the result.

    Args:
        model: This rank's.
        tokens: The text's ids. A last, partial window is left out.
        seq_length: The tokens that each window predicts.
        micro_batch_size: Windows in one pass. Default: by their length.
        progress: Is given the number of windows in each round.

    Example:
        evaluate(InferenceModel("runs/first"), tokenizer.encode(text), 1024).perplexity
    """
    context = model.context
    layout = model.context.layout
    if micro_batch_size:
        check_count(micro_batch_size, "--micro-batch-size", least=1)
    tokens = as_list(tokens)
    count = count_windows(tokens, seq_length, model.config)
    windows = torch.tensor(tokens).unfold(0, seq_length + 1, seq_length)
    largest = micro_batch_size or max(_MICRO_BATCH_TOKENS[context.device.type] // seq_length, 1)
    most = max(_MICRO_BATCHES_PER_BUBBLE * (layout.pp - 1), 1)
    total = torch.zeros(1, dtype=torch.float64, device=context.device)
    done = 0
    while left := count - done:
        size = min(largest, -(-left // layout.dp))
        microbatches = min(max(left // (size * layout.dp), 1), most)
        numbers = torch.arange(done, done + microbatches * layout.dp * size).view(microbatches, layout.dp, size)
        mine = numbers[:, context.coordinates.dp]
        # A rank that has run out repeats the last window without counting it: its experts serve the others.
        total += _summed_loss(model, windows[mine.clamp(max=count - 1)], mine < count)
        scored = min(numbers.numel(), left)
        done += scored
        if progress:
            progress(scored)
    if context.coordinates.tp:
        total.zero_()
    context.world.all_reduce(total)
    loss = readback.read(total[0], "summed loss") / (count * seq_length)
    if not math.isfinite(loss):
        raise model.not_finite("loss")
    return Evaluation(loss, math.exp(min(loss, math.log(sys.float_info.max))), count * seq_length)


def _summed_loss(model: InferenceModel, windows: Tensor, counts: Tensor) -> Tensor | int:
    """`windows` is `[m, b, s + 1]`, and `counts` is `[m, b]`. The sum is 0 before the last stage."""
    windows = windows.to(model.context.device)
    counts = counts.to(model.context.device)

    def head(microbatch: int, output_layer: OutputLayer, hidden: Tensor) -> Tensor:
        labels = windows[microbatch, :, 1:].t().contiguous()
        summed, _ = output_layer.loss(hidden, labels, counts[microbatch].double().expand_as(labels))
        return summed

    return sum(model.run(windows[..., :-1], head))
