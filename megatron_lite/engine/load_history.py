"""What `global_aux_loss` remembers of the last two steps: the tokens that each expert got.

The loss of a layer is `E x sum over experts of f x P`. P is the expert's mean score over the real tokens of the global
batch, which each micro-batch adds to on its own. f is the expert's share of the tokens of a global batch too, but it is
needed in the first backward pass, before the rest of the batch is routed. The counts so far would depend on the
micro-batches, and counting ahead would cost one more forward pass. So f is forecast from the last two steps
that were applied, as `2 x last - the one before`. The last step's alone would come a step late, and with the
optimizer's momentum that delay makes the loads swing.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_lite import readback
from megatron_lite.architecture.model import model_spec
from megatron_lite.comm import ParallelContext
from megatron_lite.config import TransformerConfig
from megatron_lite.engine.batch import LocalBatch
from megatron_lite.engine.result import StepResult
from megatron_lite.errors import CheckpointError
from megatron_lite.resolution.weight_source import WeightSource

EXPERT_LOADS = "expert_loads"
"""The history's key in a checkpoint's record of the optimizer."""


class LoadHistory:
    """`[2 steps, MoE layers, E]`, newest first, and alike on all ranks. Zeros stand for a step not yet taken."""

    def __init__(self, model: TransformerConfig, context: ParallelContext, layers: Sequence[int]) -> None:
        self._context = context
        self._layers = layers
        self._logits_dtype = torch.promote_types(getattr(torch, model.dtype_name), torch.float32)
        shape = (2, len(layers), model.num_moe_experts or 0)
        self._loads = torch.zeros(shape, dtype=torch.float64, device=context.device)

    @classmethod
    def of(cls, model: TransformerConfig, context: ParallelContext) -> LoadHistory | None:
        """None for a run that needs none."""
        if model.moe_router_load_balancing_type != "global_aux_loss" or not model.moe_aux_loss_coeff:
            return None
        layers = model_spec(model).moe_layers
        return cls(model, context, layers) if layers else None

    def token_costs(self, batch: LocalBatch) -> dict[int, Tensor]:
        """By layer, `[1, E]`: what a real token adds to the loss for each unit of score that it gives an expert.

        That is E x f over the global count of real tokens. All ranks of a stage call this together.
        """
        if batch.lengths is None:
            samples = batch.tensors["tokens"].shape[:2].numel()
            tokens = self._loads.new_full((), samples * batch.seq_length)
        else:
            tokens = batch.lengths.sum(dtype=torch.float64)
        # The targets are summed over this group too, so it needs no new communicator. CP ranks have the same lengths.
        self._context.group("cp", "dp").all_reduce(tokens)
        tokens = (tokens / self._context.layout.cp).clamp(min=1)
        costs = self._forecast() / tokens
        return dict(zip(self._layers, costs.to(self._logits_dtype).split(1), strict=True))

    def _forecast(self) -> Tensor:
        """E x f. With no history it is even, which gives the loss no gradient; with one step's, it is that step's."""
        means = self._loads.mean(-1, keepdim=True)
        last, before = self._loads / means
        has_last, has_before = means > 0
        return torch.where(has_last, torch.where(has_before, 2 * last - before, last), 1.0)

    def update(self, result: StepResult, skip: Tensor) -> None:
        """A skipped step may have routed by logits that were not finite, and one of padding alone says nothing."""
        loads = result.loads_on_device()
        usable = ~skip & (loads.sum(1, keepdim=True) > 0)
        self._loads = torch.where(usable, torch.stack((loads, self._loads[0])), self._loads)

    def to_json(self) -> list[list[list[int]]]:
        return readback.read(self._loads.long(), "expert loads")

    def reset(self) -> None:
        self._loads.zero_()

    def restore(self, loads: Any, source: WeightSource) -> None:
        """Take over what `to_json` gave."""
        if not _are_counts(loads, self._loads.shape):
            raise CheckpointError(
                f"The expert loads in {source.path} are not counts of the shape {list(self._loads.shape)}. Check that "
                "its manifest was not edited, or add --no-load-optim to go on without them."
            ).on_all_ranks()
        self._loads.copy_(torch.tensor(loads, dtype=torch.float64))


def _are_counts(value: Any, shape: Sequence[int]) -> bool:
    if not shape:
        return type(value) is int and 0 <= value < 2**53
    return isinstance(value, list) and len(value) == shape[0] and all(_are_counts(item, shape[1:]) for item in value)


def restore_load_history(history: LoadHistory | None, source: WeightSource, *, optimizer: bool) -> list[str]:
    """The history comes and goes with the `optimizer`'s state. Returns the notices."""
    record = source.metadata.optimizer if optimizer else None
    loads = record.get(EXPERT_LOADS) if record else None
    if history is None:
        if loads is None:
            return []
        return ["The checkpoint's expert loads are not loaded: only global_aux_loss reads them."]
    if loads is not None:
        history.restore(loads, source)
        return []
    history.reset()
    if record:
        return ["The checkpoint has no expert loads, so global_aux_loss takes them to be even for one step."]
    return []
