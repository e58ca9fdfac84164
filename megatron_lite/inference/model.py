"""One rank's share of a checkpoint's weights, with no gradient and no optimizer."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cache
from numbers import Integral

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite import parallel_state
from megatron_lite.checkpoint import Checkpoint
from megatron_lite.comm import ParallelContext
from megatron_lite.config import TransformerConfig
from megatron_lite.errors import CheckpointError, ConfigError, DataError
from megatron_lite.inference.cache import KeyValueCache
from megatron_lite.layout import place
from megatron_lite.models import GPTModel
from megatron_lite.models.build import build_stages
from megatron_lite.models.embedding import residual_dtype
from megatron_lite.models.output_layer import OutputLayer
from megatron_lite.models.reward_head import no_logits
from megatron_lite.models.stored import Metadata, account_for_tensors, stored_shapes
from megatron_lite.pipeline import run_program
from megatron_lite.schedule import build_program
from megatron_lite.storage import StrLocation
from megatron_lite.tensor_parallel import sharded_tensors
from megatron_lite.transformer import Frame

Head = Callable[[int, OutputLayer, Tensor], Tensor]
"""(micro-batch, the output layer, final hidden states `[s, b, h]`) -> whatever the caller wants of them."""

_program = cache(build_program)


def as_list(tokens: Sequence[int]) -> Sequence[int]:
    """Arrays and tensors become lists."""
    return tokens.tolist() if hasattr(tokens, "tolist") else tokens


def check_count(value: object, flag: str, least: int) -> None:
    if not isinstance(value, Integral):
        raise ConfigError(f"{flag} is {value!r}, but it must be a whole number.")
    if int(value) < least:
        raise ConfigError(f"{flag} is {value}, but it must be at least {least}.")


def check_tokens(tokens: Sequence[int], config: TransformerConfig) -> None:
    tokens = as_list(tokens)
    if not all(hasattr(kind, "__index__") for kind in set(map(type, tokens))):
        raise DataError("Tokens must be a flat list of whole numbers. For a text, give `tokenizer.encode(text)`.")
    if tokens and not 0 <= min(tokens) <= max(tokens) < config.vocab_size:
        outside = next(token for token in tokens if not 0 <= token < config.vocab_size)
        raise DataError(
            f"The text has the token id {outside}, but the model has ids 0 to {config.vocab_size - 1}. "
            "Give the model's own tokenizer as --tokenizer-model."
        )


class InferenceModel:
    """A checkpoint's model, for `evaluate` and `generate`. The layers of multi-token prediction are not loaded.

    Every rank builds one, and uses it together with the others on the same input.

    Args:
        source: A --save folder (its newest checkpoint) or one iter_* folder, as a path or a URL.
        context: Any layout without CP. Default: `parallel_state`'s, which with nothing initialised is one rank.
        dtype: Such as "bfloat16". Default: float32 on a CPU, and on a GPU what the model was trained in.
        progress: Is given the number of weights that this rank has read so far, and their total.
        leave_out: Globs such as "head.*". A stored tensor that the model has no place for must match one.
    """

    def __init__(
        self,
        source: Checkpoint | StrLocation,
        *,
        context: ParallelContext | None = None,
        dtype: str | None = None,
        progress: Callable[[int, int], object] | None = None,
        leave_out: Sequence[str] = (),
    ) -> None:
        self.checkpoint = source if isinstance(source, Checkpoint) else Checkpoint(source)
        self.context = context = context or parallel_state.get_context()
        if context.layout.cp > 1:
            raise ConfigError("Inference does not split sequences. Use a context with context_parallel_size=1.")
        metadata = Metadata.of(self.checkpoint)
        self.config = metadata.model()
        if self.config.reward_head:
            raise no_logits(str(self.checkpoint.path))
        account_for_tensors(self.checkpoint, stored_shapes(self.checkpoint, self.config), leave_out)
        self.config.mtp_num_layers = None  # The next token's logits do not depend on those layers.
        self.config.set_layout(context.layout)
        self.config.params_dtype = dtype or (metadata.params_dtype if context.device.type == "cuda" else "float32")
        if self.config.dtype_name in ("bfloat16", "float16"):
            self.config.fp32_residual_connection = metadata.settings.get("--fp32-residual-connection") is True
        self.config.perform_initialization = False
        (self.chunk,) = build_stages(self.config, context).values()
        self.chunk.requires_grad_(False).eval()
        self._load(progress or (lambda *_: None))

    def _load(self, progress: Callable[[int, int], object]) -> None:
        pieces = [
            (piece, tensor)
            for spec, tensor in sharded_tensors(self.chunk)
            for piece in place(spec, self.context.layout, self.context.rank)
        ]
        done = 0
        total = sum(piece.box.numel for piece, _ in pieces)
        for piece, tensor in pieces:
            self.checkpoint.read(piece.part.name, piece.box, out=tensor[piece.local.slices].view(piece.box.shape))
            done += piece.box.numel
            progress(done, total)

    @torch.no_grad()
    def run(self, ids: Tensor, head: Head, cache: KeyValueCache | None = None) -> list[Tensor]:
        """Pass micro-batches of ids `[m, b, s]` down the pipeline. Returns `head`'s results, on the last stage."""
        layout = self.context.layout
        passes = ForwardPasses({self.context.coordinates.pp: self.chunk}, ids.to(self.context.device), head, cache)
        program = _program("1f1b", layout.pp, len(ids), forward_only=True)[self.context.coordinates.pp]
        run_program(program, passes, self.context.group("pp", channel="pipeline"))
        return passes.results

    def not_finite(self, what: str) -> CheckpointError:
        narrow = self.config.dtype_name == "float16"
        advice = "Its values may overflow fp16: try --bf16." if narrow else "If its run diverged, try an earlier one."
        return CheckpointError(f"{self.checkpoint.path} gives a {what} that is not finite. {advice}")


class ForwardPasses:
    """An MoE layer splits its tokens over TP, so the sequence is padded until that divides.

    The padding comes last, where causal attention hides it from every real token.
    """

    def __init__(self, chunks: Mapping[int, GPTModel], ids: Tensor, head: Head, cache: KeyValueCache | None) -> None:
        chunk = next(iter(chunks.values()))
        self._chunks = chunks
        self._config = chunk.config
        self._head = head
        self._context = chunk.scope.context
        self.num_stages = len(chunks) * self._context.layout.pp
        self.num_microbatches, batch_size, self._length = ids.shape
        self.results: list[Tensor] = []

        padding = -self._length % self._context.layout.tp if chunk.config.num_moe_experts else 0
        self._ids = F.pad(ids, (0, padding))
        rows = self._length + padding
        start = 0 if cache is None else cache.positions.start
        positions = torch.arange(start, start + rows, device=ids.device).clamp_(max=start + self._length - 1)
        self._frame = Frame(
            self._context,
            ids.device,
            rows,
            batch_size,
            key=0,
            first_sample=0,
            step_samples=batch_size,
            position_ids=positions.unsqueeze(1),
            cache=cache,
            tokens_so_far=start + self._length,
        )

    def new_buffer(self) -> Tensor:
        frame = self._frame
        config = self._config
        shape = (frame.seq_length, frame.batch_size, config.hidden_size)
        return torch.empty(shape, dtype=residual_dtype(config), device=frame.device)

    def forward(self, stage: int, microbatch: int, received: Tensor | None) -> Tensor:
        chunk = self._chunks[stage]
        hidden = chunk.hidden_states(self._ids[microbatch] if received is None else received, self._frame)
        if chunk.output_layer is not None:
            self.results.append(self._head(microbatch, chunk.output_layer, hidden[: self._length]))
        return hidden

    def backward_pass(self, last: bool, deferred: list[Callable[[], object]] | None) -> AbstractContextManager[None]:
        raise AssertionError("a forward-only program has no backward pass")
