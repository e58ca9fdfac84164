"""What a loop of reinforcement learning asks of an engine, beside its steps. Each job's own file has the work."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from megatron_lite import rng
from megatron_lite.config import JobConfig
from megatron_lite.convert.export_options import FLOAT_DTYPES
from megatron_lite.data.digests import Digest
from megatron_lite.engine.batch import GlobalBatch, LocalBatch
from megatron_lite.engine.host_copy import HostCopy
from megatron_lite.engine.live_weights import LiveCheckpoint, huggingface_tensors
from megatron_lite.engine.objective import check_temperature
from megatron_lite.engine.rank import RankEngine
from megatron_lite.engine.result import StepResult
from megatron_lite.engine.routing_replay import RecordingPasses
from megatron_lite.engine.token_budget import PackedBatch, pack_for
from megatron_lite.errors import ConfigError
from megatron_lite.inference.batched import BatchDecoder
from megatron_lite.inference.sampling import Sampling
from megatron_lite.models.lora import adapters_off
from megatron_lite.models.reward_head import no_logits
from megatron_lite.models.stored import Metadata
from megatron_lite.resolution.changes import run_settings


class RolloutEngine(RankEngine):
    """As with steps, every rank calls each of these methods together with the others, with the same arguments."""

    _has_unapplied_gradients = False
    _decoder: BatchDecoder | None = None
    _host_copies: list[HostCopy] | None = None
    _unseeded_calls = (0, 0)  # An iteration, and how often `generate` has chosen a seed in it.

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        max_new_tokens: int,
        *,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
        stop_tokens: Collection[int] | None = None,
        batch_size: int = 64,
    ) -> list[list[int]]:
        """Continue each prompt with the live weights. Returns the new tokens, the same on every rank.

            replies = engine.generate([tokenizer.encode("2+2=")] * 8, 16, temperature=1.0)

        Args:
            prompts: Lists of ids, of any lengths.
            max_new_tokens: For each prompt. There are fewer if a position table ends first.
            temperature: Divides the logits. 0 takes the likeliest token.
            top_p: Draw from the fewest likeliest tokens that have this much probability.
            seed: A draw depends on this, the prompt's place in the list and the token's position, and on no layout.
                Default: a new one for each call, from --seed, the iteration and the calls so far in it.
            stop_tokens: One of these ends a reply, and is its last token. Default: the tokenizer's.
            batch_size: The prompts that a replica continues at a time. It bounds the memory of their keys and values.
        """
        if self.job.model.reward_head:
            raise no_logits("This")
        if self._has_custom_head:
            raise ConfigError("A custom head predicts no tokens. Generate with an engine that has none.")
        if seed is None:
            seed = self._next_seed() if temperature else 0
        if stop_tokens is None:
            stop_tokens = self.tokenizer.stop_tokens if self.tokenizer else ()
        sampling = Sampling(temperature, top_p, seed)
        self.synchronize()
        if self._decoder is None:
            self._decoder = BatchDecoder(self._chunks, self.context, self.plan)
        decoder = self._decoder
        with ExitStack() as stack:
            if self.residency is not None:  # Gathering each layer again for each token would take far too long.
                stack.callback(self.residency.release_all)
                self.residency.gather_all()
            if self._adapters_are_off:
                stack.enter_context(adapters_off(decoder.modules))
            return decoder.generate(prompts, max_new_tokens, sampling, stop_tokens=stop_tokens, batch_size=batch_size)

    def _next_seed(self) -> int:
        """A loop that asks for one reply to each prompt, several times, must not get the same replies each time."""
        iteration, calls = self._unseeded_calls
        if iteration != self.iteration:
            calls = 0
        self._unseeded_calls = (self.iteration, calls + 1)
        return rng.derive_key(self.job.training.seed, "generate", self.iteration) + calls

    def begin_phase(self, job: JobConfig, *, digests: Sequence[Digest] | None = None) -> None:
        super().begin_phase(job, digests=digests)
        self._decoder = None  # It has the last phase's RoPE and windows.

    def huggingface_weights(
        self, *, dtype: str | None = None, leave_out: Sequence[str] = ()
    ) -> Iterator[tuple[str, Tensor]]:
        """The tensors of `export --format hf`, with LoRA merged: each name with its whole tensor, one at a time.

        Each is new, and is on every rank's device. All ranks must take all of them, before the next step.

        Args:
            dtype: "float32", "bfloat16" or "float16". Default: what the model computes in.
            leave_out: Globs of our tensors that the format has no place for, such as "head.*" or "mtp.*".
        """
        if dtype not in (None, *FLOAT_DTYPES):
            raise ConfigError(f"dtype is {dtype!r}. Give one of the names {', '.join(FLOAT_DTYPES)}.")
        if self._adapters_are_off:
            raise ConfigError("huggingface_weights merges the adapters. Call it outside adapters_off().")
        self.synchronize()
        model = self.job.model
        metadata = Metadata(
            model.architecture(), params_dtype=model.dtype_name, settings=run_settings(self.job), origin=self._origin
        )
        weights = LiveCheckpoint(self._shards(optimizer=False), metadata, self.context, iteration=self.iteration)
        source = self.source

        def check_unchanged() -> None:
            self._check_is_on_device()
            if self.iteration != weights.iteration or self.source is not source:
                raise ConfigError(
                    "The weights have changed since huggingface_weights() was called, so its tensors would be of two "
                    "models. Take them all before the next step or load."
                )

        return huggingface_tensors(
            weights, self.context.device, dtype=dtype, leave_out=leave_out, before_each=check_unchanged
        )

    def pack(
        self, samples: Sequence[Mapping[str, Any]], max_tokens: int | None = None, *, together: int = 1
    ) -> PackedBatch:
        """Samples of any lengths as one batch, with rows of about equal work and as many for each rank.

            batch = engine.pack([{"tokens": ids[:-1], "labels": ids[1:], "advantage": 0.5} for ids in texts])
            by_sample = batch.unpack(engine.log_probs(batch))

        Args:
            samples: Each has `tokens` and `labels`. Any other key has a value for each token, or one number, which all
                its tokens then get. An objective names both sorts in its `token_fields`.
            max_tokens: The most in a row; a micro-batch has --micro-batch-size rows. Default: --seq-length.
            together: So many consecutive samples stay side by side in one row.
        """
        max_tokens = max_tokens or self.job.training.seq_length
        if not max_tokens:
            raise ConfigError("Packing needs a budget. Give max_tokens, or --seq-length.")
        if (objective := self._objective) is not None:
            name = type(objective).__name__
            if objective.sample_fields:
                raise ConfigError(
                    f"A packed row holds several samples, so each of its tokens has its own "
                    f"{objective.sample_fields[0]!r}. Name that in {name}.token_fields, not in sample_fields."
                )
            if objective.group_size > 1:
                raise ConfigError(
                    f"{name}.group_size counts rows, but packing mixes the samples of a row. Set it to 1, and keep a "
                    f"group's samples side by side with together={objective.group_size}."
                )
        if self.job.objective.reads_pairs and together % 2:
            raise ConfigError(
                f"--objective {self.job.objective.objective} takes each chosen sample with the rejected one after it, "
                "and packing would part them. Give together=2."
            )
        return pack_for(self.job, self.context.layout, samples, max_tokens, together=together)

    def record_routing(self, batch: GlobalBatch, *, temperature: float = 1.0) -> tuple[Tensor, Tensor]:
        """`log_probs`, and from the same pass each token's experts, as `[batch, s, MoE layers, k]`.

        Under --moe-enable-routing-replay, a batch that has them as "routed_experts" uses the same experts again.

        Args:
            batch, temperature: As for `log_probs`.
        """
        if not self.job.model.moe_enable_routing_replay:
            raise ConfigError("Recording the routers' choices needs --moe-enable-routing-replay. Add it.")
        check_temperature(temperature)
        local = self._load_to_score(batch)
        passes = self.forward_passes(RecordingPasses, local, temperature=temperature)
        return passes.whole_batch(), passes.routed_experts()

    def to_host(self) -> None:
        """Move the weights, the optimizer's state and any `second` model to the host's memory, until `to_device`."""
        if self._is_on_host:
            return
        engines = self._with_second()
        if self._host_copies is None:
            self._host_copies = [HostCopy(engine.state) for engine in engines]
        for engine, host_copy in zip(engines, self._host_copies, strict=True):
            engine.synchronize()
            engine._follow_the_model()
            if engine.residency is not None:
                engine.residency.release_all()
            host_copy.move_to_host(keep_gradients=self._has_unapplied_gradients)
            engine._is_on_host = True

    def to_device(self) -> None:
        """Undo `to_host`. Training goes on with the same bits."""
        if not self._is_on_host:
            return
        for engine, host_copy in zip(self._with_second(), self._host_copies or (), strict=True):
            host_copy.move_to_device()
            engine._is_on_host = False

    def _with_second(self) -> list[RankEngine]:
        return [self] if self.second is None else [self, self.second]

    def compute_gradients(self, batch: GlobalBatch | LocalBatch) -> StepResult:
        result = super().compute_gradients(batch)
        self._has_unapplied_gradients = True
        return result

    def apply_gradients(self, result: StepResult) -> None:
        self._check_is_on_device()
        super().apply_gradients(result)
        self._has_unapplied_gradients = False
