"""The engine that users build: it resolves their flags and finds its ranks first."""

from __future__ import annotations

import os

from torch import nn

from megatron_lite.comm import ParallelContext
from megatron_lite.config import JobConfig, JobLike, as_parsed
from megatron_lite.data import Tokenizer
from megatron_lite.engine.passes import Head, Loss
from megatron_lite.engine.rank import RankEngine
from megatron_lite.errors import ConfigError
from megatron_lite.resolution.resolve import Setup
from megatron_lite.training.placement import place_job


class Engine(RankEngine):
    """Every rank builds one from the same config, and calls its methods together with the same batches.

    `config` is a `JobConfig`, flags, or a `TransformerConfig` alone. The engine keeps a copy, and starts from its
    --load or --pretrained-checkpoint if it has one. Without `context`, it uses `parallel_state`'s if that is
    initialised, and otherwise joins torchrun's job and makes the groups that the config asks for. `loss` replaces
    the cross-entropy, and `head` the output layer.
    """

    def __init__(
        self,
        config: JobLike | Setup,
        *,
        context: ParallelContext | None = None,
        loss: Loss | None = None,
        head: Head | None = None,
        tokenizer: Tokenizer | None = None,
    ) -> None:
        if head is not None and loss is None:
            raise ConfigError("A custom head needs a loss that takes its output. Pass `loss` too.")
        if isinstance(head, nn.Module):
            raise ConfigError("`head` is a module, but must be a function that builds one: `lambda config: module`.")
        if isinstance(tokenizer, str | os.PathLike):
            raise ConfigError(f"`tokenizer` must be a Tokenizer. To name one, give --tokenizer-model {tokenizer}.")
        setup, context = place_job(config, context)
        super().__init__(setup, context=context, loss=loss, head=head, tokenizer=tokenizer)
        if setup.resume and not isinstance(config, Setup):  # `train` announces its own.
            self._announce_changes()

    @classmethod
    def from_checkpoint(
        cls,
        path: str | os.PathLike[str],
        config: JobLike | None = None,
        *,
        resume: bool = False,
        context: ParallelContext | None = None,
        loss: Loss | None = None,
        head: Head | None = None,
    ) -> Engine:
        """Architecture, weights and tokenizer come from a checkpoint, or a Hugging Face name or folder.

        The rest comes from `config`, which may add LoRA. With `resume`, the optimizer's state and the
        progress are loaded too.
        """
        parsed = as_parsed(JobConfig() if config is None else config)
        start = parsed.job.checkpoint
        start.load, start.pretrained_checkpoint = (os.fspath(path), None) if resume else (None, os.fspath(path))
        start.use_checkpoint_args = True
        return cls(parsed, context=context, loss=loss, head=head)
