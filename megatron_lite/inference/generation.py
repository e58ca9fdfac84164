"""Continues a prompt, one token at a time."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence

import psutil
import torch
from torch import Tensor

from megatron_lite import readback
from megatron_lite.architecture.model import EmbeddingSpec, model_spec
from megatron_lite.config import TransformerConfig, plan_pipeline
from megatron_lite.display import format_bytes
from megatron_lite.errors import ConfigError, DataError
from megatron_lite.inference.cache import KeyValueCache
from megatron_lite.inference.model import InferenceModel, as_list, check_count, check_tokens
from megatron_lite.inference.sampling import Sampling
from megatron_lite.models.output_layer import OutputLayer

NOT_FINITE = -1


class Decoder:
    """One sequence of up to `capacity` tokens, fed to the model as a prompt and then one by one."""

    def __init__(self, model: InferenceModel, capacity: int) -> None:
        self.model = model
        self._tokens: list[int] = []
        self.cache = KeyValueCache(capacity)
        _check_cache_fits(model, capacity)

    def feed(self, tokens: Sequence[int]) -> Tensor | None:
        """The logits `[V]` of the next token, on the last stage. They have no padding."""

        def last_logits(_: int, output_layer: OutputLayer, hidden: Tensor) -> Tensor:
            return output_layer(hidden[-1:], gather=True)[0, 0]

        tokens = as_list(tokens)
        check_tokens(tokens, self.model.config)
        self.cache.advance(len(tokens))
        known = len(self._tokens)
        self._tokens += tokens
        config = self.model.config
        if config.rope_scaling_type == "longrope" and known == config.rope_original_max_position_embeddings:
            # From here on every token has other angles, so all that the layers remember is stale.
            tokens = self._tokens
            self.cache = KeyValueCache(self.cache.capacity, self.cache.window)
            self.cache.advance(len(tokens))
        return next(iter(self.model.run(torch.tensor([[list(tokens)]]), last_logits, self.cache)), None)


def room_after(prompt: Sequence[int], max_new_tokens: int, config: TransformerConfig) -> int:
    """How many tokens may follow: fewer than asked if a position table ends first. Raises for a bad prompt."""
    check_count(max_new_tokens, "--max-new-tokens", least=0)
    if not len(prompt):
        raise DataError("The prompt has no tokens. Give --prompt some text.")
    check_tokens(prompt, config)
    table = EmbeddingSpec.of(config).positions
    if table is None:
        return max_new_tokens
    if len(prompt) > table:
        raise DataError(
            f"The prompt has {len(prompt):,} tokens, but the position table ends at {table:,}. Shorten --prompt."
        )
    # The last token is never fed back, so it needs no position.
    return min(max_new_tokens, table + 1 - len(prompt))


def generate(
    model: InferenceModel,
    prompt: Sequence[int],
    max_new_tokens: int,
    sampling: Sampling | None = None,
    *,
    stop_tokens: Container[int] = (),
    vocab_size: int | None = None,
) -> Iterator[int]:
    """Yield the tokens that follow a prompt, on every rank.

    Args:
        model: This rank's.
        prompt: At least one id.
        max_new_tokens: There are fewer if a stop token comes, or a learned position table ends.
        sampling: Default: greedy.
        stop_tokens: One of these ends the text, and is its last token.
        vocab_size: Only lower ids are chosen. Give the tokenizer's, if the model has more rows.

    Example:
        new = generate(InferenceModel("runs/first"), tokenizer.encode("High tide is at"), 20, Sampling(0.8))
        print(tokenizer.decode(new))
    """
    context = model.context
    sampling = sampling or Sampling()
    if not isinstance(stop_tokens, Container):
        raise ConfigError(f"stop_tokens is {stop_tokens!r}, but it must be a list or a set of ids.")
    if vocab_size is not None:
        check_count(vocab_size, "vocab_size", least=1)
    room = room_after(prompt, max_new_tokens, model.config)
    decoder = Decoder(model, len(prompt) + room - 1)
    # One rank chooses for all, so that replicas cannot drift apart.
    chooser = context.layout.rank_at(pp=context.layout.pp - 1)
    chosen = torch.zeros(1, dtype=torch.int64, device=context.device)
    pending = as_list(prompt)
    for step in range(room):
        logits = decoder.feed(pending)
        if logits is not None and context.rank == chooser:
            logits = logits[:vocab_size]
            chosen[0] = torch.where(logits.isfinite().all(), sampling.choose(logits, step), NOT_FINITE)
        context.world.broadcast(chosen, chooser)
        if (token := readback.read(chosen[0], "chosen token")) == NOT_FINITE:
            raise model.not_finite("logit")
        yield token
        if token in stop_tokens:
            return
        pending = [token]


def _check_cache_fits(model: InferenceModel, tokens: int) -> None:
    config = model.config
    layout = model.context.layout
    device = model.context.device
    by_layer = [layer.mixer.sublayer.cache_elements(layout, tokens) for layer in model_spec(config).layers]
    elements = max(sum(by_layer[stage.start : stage.stop]) for stage in plan_pipeline(config, layout.pp).stages)
    needed = elements * getattr(torch, config.dtype_name).itemsize
    memory = torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else psutil.virtual_memory().total
    if needed > memory:
        raise ConfigError(
            f"The keys and values of {tokens:,} tokens take {format_bytes(needed)}, but the device has "
            f"{format_bytes(memory)}. Lower --max-new-tokens, or split the model over more ranks."
        )
