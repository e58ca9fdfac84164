"""Continues many prompts at once, with weights that are being trained.

The prompts of a round advance position by position. One pass takes as many tokens as the shortest has, and a longer
prompt then feeds its own next token where the others feed what they drew. So nothing is padded, and any kind of mixer
can use its cache as it does for one text.
"""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from megatron_lite import readback, rng
from megatron_lite.comm import ParallelContext
from megatron_lite.config import PipelinePlan
from megatron_lite.errors import ConfigError, DataError
from megatron_lite.inference.cache import KeyValueCache
from megatron_lite.inference.generation import NOT_FINITE, room_after
from megatron_lite.inference.model import ForwardPasses, as_list, check_count
from megatron_lite.inference.sampling import Sampling
from megatron_lite.models import GPTModel
from megatron_lite.models.build import build_stages
from megatron_lite.models.output_layer import OutputLayer
from megatron_lite.pipeline import run_program
from megatron_lite.schedule.lowering import rank_program
from megatron_lite.tensor_parallel import hollow, sharded_tensors


class BatchDecoder:
    """A second set of modules for the `trained` chunks, with no weights of its own. All ranks build one together.

    One token cannot be split along the sequence. So these modules have no SP, and CP's ranks are further replicas.
    """

    def __init__(self, trained: Mapping[int, GPTModel], context: ParallelContext, plan: PipelinePlan) -> None:
        layout = context.layout
        if layout.cp > 1:
            layout = replace(layout, cp=1, dp=layout.cp * layout.dp)
            context = ParallelContext(layout, context.world, context.device, communicators=context.communicators)
        config = copy.copy(next(iter(trained.values())).config)
        config.set_layout(layout)
        config.sequence_parallel = False
        config.tp_comm_overlap = False
        config.cp_comm_type = ()
        config.linear_cp_mode = "headwise"
        config.cpu_offloading_num_layers = 0
        config.compile = False  # Each length of prompt would be a new graph.
        config.fp8 = None  # Its GEMMs take no fewer than 16 tokens.
        config.perform_initialization = False
        self._config = config
        self._context = context
        self._trained = nn.ModuleList(trained.values())
        self._chunks = build_stages(config, context, plan, hollow=True)
        self.modules = nn.ModuleList(self._chunks.values()).to(context.device).requires_grad_(False).eval()
        self._program = rank_program(
            plan.schedule, plan.pp, 1, plan.chunks, rank=context.coordinates.pp, forward_only=True, late_receives=False
        )

    @contextmanager
    def _borrowed_weights(self) -> Iterator[None]:
        own = [tensor for _, tensor in sharded_tensors(self.modules)]
        for tensor, (_, live) in zip(own, sharded_tensors(self._trained), strict=True):
            tensor.data = live.data
        try:
            yield
        finally:
            for tensor in own:
                tensor.data = hollow.placeholder(tensor.shape, tensor.dtype, tensor.device)

    @torch.no_grad()
    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        max_new_tokens: int,
        sampling: Sampling,
        *,
        stop_tokens: Collection[int],
        batch_size: int,
    ) -> list[list[int]]:
        """Each prompt's new tokens, on every rank. The trained weights must be whole. See `Engine.generate`."""
        check_count(batch_size, "batch_size", least=1)
        if not isinstance(stop_tokens, Collection) or not all(hasattr(token, "__index__") for token in stop_tokens):
            raise ConfigError(f"stop_tokens is {stop_tokens!r}, but it must be a list or a set of ids.")
        prompts = [as_list(prompt) for prompt in prompts]
        if not all(isinstance(prompt, Sequence) for prompt in prompts):
            raise DataError("`prompts` is a list of prompts, each a list of ids. For just one, give [prompt].")
        texts = [_Text(n, prompt, room_after(prompt, max_new_tokens, self._config)) for n, prompt in enumerate(prompts)]
        waiting = sorted((text for text in texts if text.is_open), key=lambda text: text.prompt_length)
        per_round = batch_size * self._context.layout.dp
        with self._borrowed_weights():
            for first in range(0, len(waiting), per_round):
                self._complete(waiting[first : first + per_round], sampling, set(map(int, stop_tokens)))
        return [text.tokens[text.prompt_length :] for text in texts]

    def _complete(self, texts: list[_Text], sampling: Sampling, stop_tokens: Collection[int]) -> None:
        """All replicas run until the last text has ended, since they may share experts."""
        context = self._context
        config = self._config
        share = -(-len(texts) // context.layout.dp)
        places = range(context.coordinates.dp * share, (context.coordinates.dp + 1) * share)
        own = [texts[min(place, len(texts) - 1)] for place in places]
        cache = KeyValueCache(max(text.longest for text in texts) - 1)
        length = texts[0].prompt_length
        while any(text.is_open for text in texts):
            known = cache.positions.stop
            # From here on every token has other angles, so all that the layers remember is stale.
            is_stale = config.rope_scaling_type == "longrope" and known == config.rope_original_max_position_embeddings
            # With the shorter texts ended, one pass over the longer prompts saves a pass for each token between.
            shortest = min(len(text.tokens) for text in texts if text.is_open)
            if is_stale or shortest >= 2 * length:
                length = shortest
                cache = KeyValueCache(cache.capacity)
                known = 0
            cache.advance(length - known)
            logits = self._next_logits([text.fed(known, length) for text in own], cache)
            chosen = torch.zeros(share * context.layout.dp, dtype=torch.int64, device=context.device)
            if logits is not None and context.coordinates.tp == 0:
                draws = [rng.derive_key(sampling.seed, "rollout", text.number, length) / 2**63 for text in own]
                tokens = sampling.choose_by_draws(logits, self._on_device(draws, torch.float64))
                chosen[places.start : places.stop] = torch.where(logits.isfinite().all(1), tokens, NOT_FINITE)
            context.world.all_reduce(chosen)
            for text, token in zip(texts, readback.read(chosen, "chosen tokens"), strict=False):
                text.offer(token, length, stop_tokens)
            length += 1

    def _on_device(self, values: list[float] | list[list[int]], dtype: torch.dtype) -> Tensor:
        device = self._context.device
        return torch.tensor(values, dtype=dtype, pin_memory=device.type == "cuda").to(device, non_blocking=True)

    def _next_logits(self, ids: list[list[int]], cache: KeyValueCache) -> Tensor | None:
        """`[b, V]`, on the last stage."""

        def last_logits(_: int, output_layer: OutputLayer, hidden: Tensor) -> Tensor:
            return output_layer(hidden[-1:], gather=True)[0]

        passes = ForwardPasses(self._chunks, self._on_device(ids, torch.int64).unsqueeze(0), last_logits, cache)
        run_program(self._program, passes, self._context.group("pp", channel="pipeline"))
        return next(iter(passes.results), None)


class _Text:
    """The prompt at place `number` of a call, and then the tokens that were drawn for it."""

    def __init__(self, number: int, prompt: Sequence[int], room: int) -> None:
        self.number = number
        self.tokens = [int(token) for token in prompt]
        self.prompt_length = len(prompt)
        self.longest = len(prompt) + room
        self.is_open = room > 0

    def fed(self, start: int, stop: int) -> list[int]:
        """Once it has ended, any id will do."""
        tokens = self.tokens[start:stop]
        return tokens + [0] * (stop - start - len(tokens))

    def offer(self, token: int, position: int, stop_tokens: Collection[int]) -> None:
        if not self.is_open or position < self.prompt_length:
            return
        if token == NOT_FINITE:
            raise DataError(
                f"A logit for prompt {self.number} is not finite. If the run diverged, go back to a checkpoint."
            ).on_all_ranks()
        self.tokens.append(token)
        self.is_open = token not in stop_tokens and len(self.tokens) < self.longest
