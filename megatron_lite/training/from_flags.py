"""The engine that users build: it resolves their flags and finds its ranks first."""

from __future__ import annotations

import os
from dataclasses import replace

from torch import nn

from megatron_lite.comm import ParallelContext, shutdown_world
from megatron_lite.config import JobConfig, JobLike, as_parsed
from megatron_lite.data import Tokenizer
from megatron_lite.engine.objective import Objective
from megatron_lite.engine.passes import HeadBuilder, Loss
from megatron_lite.engine.rollouts import RolloutEngine
from megatron_lite.errors import ConfigError
from megatron_lite.notices import notify
from megatron_lite.resolution.job import ResolvedJob
from megatron_lite.storage import StrLocation, Url
from megatron_lite.training.placement import find_ranks, is_last_rank, make_groups, resolve_on_ranks
from megatron_lite.training.setup import Setup

# Counted by `close` and not by the garbage collector, so that all ranks leave the job at the same call.
_open_engines: set[object] = set()


class Engine(RolloutEngine):
    """Every rank builds one from the same config, and calls its methods together with the same batches.

    It starts from the config's --load or --pretrained-checkpoint, if that has one.

        engine = Engine("--preset llama-tiny --vocab-size 64 --lr 1e-3")
        print(engine.train_step({"tokens": ids[:, :-1], "labels": ids[:, 1:]}).loss)

    Args:
        config: A `JobConfig`, flags, or a `TransformerConfig` alone. It is left unchanged.
        context: The process groups. Default: `parallel_state`'s if that is initialised, and otherwise those that the
            config asks for, made in torchrun's job.
        loss: Replaces the cross-entropy: `loss(logits, micro_batch)` gives each token's loss, as `[b, s]`.
        head: Replaces the output layer: `head(model_config)` builds a module whose output goes to `loss`.
        objective: Replaces the cross-entropy with a loss on log-probabilities, and never holds all the logits.
        tokenizer: Is saved with each checkpoint, in place of the one that the flags name.
        trainable: With False it holds weights only, as a reference or a teacher does. ZeRO-3 shards them too.
            Several engines can share a job. Give the later ones `context=first.context` to share its groups as well.
    """

    def __init__(
        self,
        config: JobLike | ResolvedJob | Setup,
        *,
        context: ParallelContext | None = None,
        loss: Loss | None = None,
        head: HeadBuilder | None = None,
        tokenizer: Tokenizer | None = None,
        trainable: bool = True,
        objective: Objective | None = None,
    ) -> None:
        check_own_parts(loss=loss, head=head, tokenizer=tokenizer)
        if isinstance(config, Setup):
            config = config.frozen(find_ranks(config.job, context)[1])
        if isinstance(config, ResolvedJob):  # Whoever resolved it gives its notices.
            resolved = config
            world, context = find_ranks(resolved.job, context)
        else:
            parsed = as_parsed(config)
            if not trainable:
                parsed.job.checkpoint.load_optim = False
            world, context = find_ranks(parsed.job, context)
            resolved = resolve_on_ranks(parsed, world, context)
            if is_last_rank(world):
                notify(*resolved.notices)
        if tokenizer is not None:
            resolved = replace(resolved, tokenizer=tokenizer)
        context = make_groups(resolved.job, world, context)
        super().__init__(resolved, context=context, loss=loss, head=head, trainable=trainable, objective=objective)
        self._ticket = object()
        _open_engines.add(self._ticket)
        if resolved.resume and not isinstance(config, ResolvedJob):
            self._announce_changes()

    def close(self) -> None:
        """Finish what is in flight. The last engine of a script to be closed also leaves torchrun's job."""
        if self._ticket not in _open_engines:
            return
        super().close()
        _open_engines.remove(self._ticket)
        if not _open_engines:
            shutdown_world()

    @classmethod
    def from_checkpoint(
        cls,
        path: StrLocation,
        config: JobLike | None = None,
        *,
        resume: bool = False,
        context: ParallelContext | None = None,
        loss: Loss | None = None,
        head: HeadBuilder | None = None,
        trainable: bool = True,
        objective: Objective | None = None,
    ) -> Engine:
        """Architecture, weights and tokenizer come from a checkpoint, or a Hugging Face name or folder.

            engine = Engine.from_checkpoint("runs/base", "--lr 1e-4 --lora-rank 8")

        Args:
            path: Of a --save folder, its newest checkpoint is taken.
            config: Gives the rest, such as the layout and the learning rate. It may add LoRA.
            resume: Also load the optimizer's state and the progress.
            context, loss, head, trainable, objective: As for `Engine`.
        """
        parsed = as_parsed(JobConfig() if config is None else config)
        start = parsed.job.checkpoint
        name = str(path) if isinstance(path, Url) else os.fspath(path)
        start.load = name if resume else None
        start.pretrained_checkpoint = None if resume else name
        start.use_checkpoint_args = True
        return cls(parsed, context=context, loss=loss, head=head, trainable=trainable, objective=objective)


def check_own_parts(*, loss: object, head: object, tokenizer: object) -> None:
    """Refuse the likely mistakes in what a user hands to `Engine` or `train`."""
    if head is not None and loss is None:
        raise ConfigError("A custom head needs a loss that takes its output. Pass `loss` too.")
    if isinstance(head, nn.Module):
        raise ConfigError("`head` is a module, but must be a function that builds one: `lambda config: module`.")
    if isinstance(tokenizer, str | os.PathLike):
        raise ConfigError(f"`tokenizer` must be a Tokenizer. To name one, give --tokenizer-model {tokenizer}.")
    for name, function in (("loss", loss), ("head", head)):
        if function is not None and not callable(function):
            raise ConfigError(f"`{name}` is a {type(function).__name__}, but must be a function.")
