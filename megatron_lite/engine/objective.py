"""What a user writes to train on something other than the next token's cross-entropy."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from megatron_lite.errors import ConfigError

SAMPLE_KEYS = ("tokens", "labels", "loss_mask", "position_ids", "document_ids")

Sums = Mapping[str, Tensor | tuple[Tensor, Tensor | float]]


class MicroBatch(Mapping[str, Tensor]):
    """Whole samples, in every layout: `tokens`, `labels`, `loss_mask`, any `position_ids`, and the objective's fields.

    Attributes:
        documents: For each sample, its documents' boundaries, (0, ..., s). Without `document_ids` that is (0, s).
    """

    def __init__(self, tensors: Mapping[str, Tensor], documents: Sequence[tuple[int, ...]]) -> None:
        self._tensors = tensors
        self.documents = documents

    def __getitem__(self, key: str) -> Tensor:
        return self._tensors[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def sum_by_document(self, values: Tensor) -> Tensor:
        """`[b, s] -> [documents]`: those of the first sample in order, then those of the second, and so on."""
        length = values.shape[1]
        ends = [row * length + end for row, bounds in enumerate(self.documents) for end in bounds[1:]]
        offsets = torch.tensor([0, *ends], pin_memory=values.is_cuda).to(values.device, non_blocking=True)
        # Unlike index_add, this adds in a fixed order on a GPU, so ranks that must agree do.
        return torch.segment_reduce(values.flatten(), "sum", offsets=offsets, unsafe=True)


class Objective(ABC):
    """A loss on the labels' log-probabilities. It sees whole samples, so it is the same in every layout.

        class Reinforce(Objective):
            sample_fields = ("advantage",)

            def sums(self, outputs, batch):
                return {"loss": -(outputs["log_probs"].sum(1) * batch["advantage"]).sum()}

        engine = Engine(flags, objective=Reinforce())

    Attributes:
        token_fields: Further keys of the batch, each `[batch, s, ...]`.
        sample_fields: Further keys of the batch, each `[batch, ...]`.
        metrics: The names that `sums` gives beside "loss". They come back as `StepResult.metrics`.
        group_size: So many consecutive samples stay together in one micro-batch.
        needs_entropy: Adds "entropy" to the outputs.
        temperature: Divides the logits.
    """

    token_fields: tuple[str, ...] = ()
    sample_fields: tuple[str, ...] = ()
    metrics: tuple[str, ...] = ()
    group_size: int = 1
    needs_entropy: bool = False
    temperature: float = 1.0

    def count(self, batch: MicroBatch) -> Tensor | float:
        """What this micro-batch adds to the number that the step's sums are divided by. Default: its targets.

        It is asked before any forward pass, with the batch still on the host.
        """
        return batch["loss_mask"].sum(dtype=torch.float64)

    @abstractmethod
    def sums(self, outputs: Mapping[str, Tensor], batch: MicroBatch) -> Sums:
        """The "loss" and each metric, summed over this micro-batch. A metric may be a pair, (sum, its own count).

        Args:
            outputs: "log_probs" and any "entropy", or from a reward model "scores". Each is `[b, s]` in at least
                fp32, and is 0 where the loss mask is 0.
            batch: The same samples, on the model's device.
        """


def check_objective(objective: object, micro_batch_size: int) -> None:
    """Refuse the likely mistakes in what an objective declares."""
    if not isinstance(objective, Objective):
        raise ConfigError(f"`objective` is {objective!r}, but must be an instance of a subclass of Objective.")
    name = type(objective).__name__
    for attribute in ("token_fields", "sample_fields", "metrics"):
        names = getattr(objective, attribute)
        if not isinstance(names, tuple | list) or not all(isinstance(entry, str) for entry in names):
            raise ConfigError(f"{name}.{attribute} is {names!r}, but must be a tuple of names, such as ('one',).")
    for names in ([*SAMPLE_KEYS, *objective.token_fields, *objective.sample_fields], ["loss", *objective.metrics]):
        if taken := [entry for entry in names if names.count(entry) > 1]:
            raise ConfigError(f"{name} declares {taken[0]!r}, but that name is taken. Rename or remove it.")
    check_temperature(objective.temperature)
    if objective.group_size < 1 or micro_batch_size % objective.group_size:
        raise ConfigError(
            f"{name} keeps groups of {objective.group_size} samples in one micro-batch, but --micro-batch-size is "
            f"{micro_batch_size}. Make that a multiple of the group's size."
        )


def check_temperature(temperature: float) -> None:
    if not 0 < temperature < float("inf"):
        raise ConfigError(f"The temperature is {temperature}, but it divides the logits. Give a positive number.")
