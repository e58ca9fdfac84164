"""One step's forward and backward passes, as the pipeline executor asks for them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn

from megatron_lite.comm import ParallelContext
from megatron_lite.config import TransformerConfig
from megatron_lite.engine.batch import ROUTED_EXPERTS, LocalBatch, expert_layers
from megatron_lite.engine.load_history import LoadHistory
from megatron_lite.engine.result import StepResult
from megatron_lite.errors import ConfigError
from megatron_lite.models import GPTModel
from megatron_lite.models.embedding import residual_dtype
from megatron_lite.models.output_layer import OutputLayer
from megatron_lite.optim import GradientReducer
from megatron_lite.optim.residency import Residency
from megatron_lite.torch_private import foreach_add_
from megatron_lite.transformer import Frame

Loss = Callable[[Tensor, Mapping[str, Tensor]], Tensor]
"""(logits `[b, s, V]`, the micro-batch) -> each token's loss `[b, s]`. Under CP, s is this rank's share."""

HeadBuilder = Callable[[TransformerConfig], nn.Module]
"""Builds a module from hidden states `[b, s, h]` to whatever the loss takes in place of logits."""


class StepPasses:
    """The objective is the sum of the token losses over the global count of targets.

    So every later reduction is a plain sum, and no split of the batch or the sequence changes the result.
    Each depth of multi-token prediction adds such a mean, over its own targets.

    For another objective, a subclass replaces `_mean_names`, `_prepare_head` and `_head`.
    """

    def __init__(
        self,
        chunks: Mapping[int, GPTModel],
        context: ParallelContext,
        batch: LocalBatch,
        *,
        key: int,
        loss_scale: Tensor,
        loss: Loss | None = None,
        reducer: GradientReducer | None = None,
        residency: Residency | None = None,
        load_history: LoadHistory | None = None,
        z_loss_coeff: float = 0.0,
    ) -> None:
        config = next(iter(chunks.values())).config
        self._config = config
        self._chunks = chunks
        self._context = context
        self._host_batch = batch
        self._batch = batch.to(context.device)
        self._key = key
        self._loss_scale = loss_scale
        self._loss = loss
        self._z_loss_coeff = z_loss_coeff
        self._reducer = reducer
        self._residency = residency
        self.num_stages = len(chunks) * context.layout.pp
        self.num_microbatches = len(batch.first_samples)
        self.result = StepResult.zeros(config, batch.size, batch.seq_length, context.device, means=self._mean_names())
        if context.rank == 0:
            self.result.add("loss_scale", loss_scale)
        self._balancing_costs = None
        if load_history is not None and all(chunk.training for chunk in chunks.values()):
            self._balancing_costs = load_history.token_costs(self._batch)

        if self.num_stages - 1 in chunks:
            self._prepare_head(chunks[self.num_stages - 1])

    def _mean_names(self) -> tuple[str, ...]:
        """What `result.add_to_mean` will be given. Every rank must know, whichever stages it has."""
        return ("logit_z_loss",) if self._z_loss_coeff else ()

    def _prepare_head(self, chunk: GPTModel) -> None:
        """On the last stage, before any pass: find what the loss is divided by."""
        mask = self._batch.tensors["loss_mask"]
        targets = mask.sum(dtype=torch.float64)
        self._count("tokens", targets)
        replicas = self._context.group("cp", "dp")
        replicas.all_reduce(targets)
        self._token_weights = mask.double() * (self._loss_scale / torch.where(targets > 0, targets, 1))
        if self._config.mtp_num_layers and chunk.training:
            self._mtp_token_weights = self._weigh_mtp_tokens()

    def _weigh_mtp_tokens(self) -> Tensor:
        """`[micro-batches, depths, b, s/cp]`. The fused head must have every factor of the objective in these."""
        mask = self._batch.lookahead["loss_mask"]
        targets = mask.sum((0, 2, 3), dtype=torch.float64)
        if self._context.coordinates.tp == 0:
            self.result.mtp_on_device()[1].add_(targets)
        self._context.group("cp", "dp").all_reduce(targets)
        depth_weight = self._loss_scale * (self._config.mtp_loss_scaling_factor / len(targets))
        return mask.double() * (depth_weight / torch.where(targets > 0, targets, 1)).view(-1, 1, 1)

    def new_buffer(self) -> Tensor:
        config = self._config
        layout = self._context.layout
        _, batch_size, length = self._batch.tensors["tokens"].shape
        shape = (length // layout.tp if config.sequence_parallel else length, batch_size, config.hidden_size)
        return torch.empty(shape, dtype=residual_dtype(config), device=self._context.device)

    def backward_pass(self, last: bool, deferred: list[Callable[[], object]] | None) -> AbstractContextManager[None]:
        if self._residency is not None:
            return self._residency.backward_pass(last, deferred)
        return nullcontext() if self._reducer is None else self._reducer.backward_pass(last, deferred)

    def forward(self, stage: int, microbatch: int, received: Tensor | None) -> Tensor:
        chunk = self._chunks[stage]
        inputs = self._batch.microbatch(microbatch)
        frame = self._frame(microbatch, inputs)
        is_last = microbatch == self.num_microbatches - 1
        with nullcontext() if self._reducer is None else self._reducer.forward_pass(is_last):
            hidden = chunk.hidden_states(inputs["tokens"] if received is None else received, frame)
            by_depth = []
            if chunk.mtp is not None and chunk.training:
                by_depth = chunk.mtp_hidden_states(hidden, self._batch.lookahead["tokens"][microbatch], frame)
        if frame.routing:
            self._count_routing(frame)
        if chunk.output_layer is None:
            return hidden

        if self._residency is not None:
            self._residency.enter_head(stage)
        objective = self._head(chunk, hidden, microbatch)
        for depth, later_hidden in enumerate(by_depth):
            objective = objective + self._mtp_objective(chunk.output_layer, later_hidden, microbatch, depth)
        if self._residency is not None:
            self._residency.leave_head(stage, objective)
        return objective

    def _head(self, chunk: GPTModel, hidden: Tensor, microbatch: int) -> Tensor:
        """From the last stage's hidden states to the scalar that backward starts from."""
        assert chunk.output_layer is not None
        inputs = self._batch.microbatch(microbatch)
        weights = self._token_weights[microbatch].t()
        if self._loss is None:
            cross_entropy = chunk.output_layer.cross_entropy(inputs["labels"].t(), z_loss_coeff=self._z_loss_coeff)
            objective, losses = chunk.output_layer.fused_loss(hidden, weights, cross_entropy)
            self._count_token_mean("logit_z_loss", cross_entropy.squares, microbatch)
        else:
            losses = self._custom_losses(self._loss, chunk.whole_outputs(hidden), inputs)
            objective = (losses * weights).sum()
        self._count("loss", (losses.detach() * inputs["loss_mask"].t()).sum(dtype=torch.float64))
        return objective

    def _count_token_mean(self, name: str, by_chunk: list[Tensor], microbatch: int) -> None:
        """Add what the fused head collected for each token, if anything."""
        if by_chunk and self._context.coordinates.tp == 0:
            mask = self._batch.tensors["loss_mask"][microbatch].t().flatten().double()
            self.result.add_to_mean(name, (torch.cat(by_chunk) * mask).sum(), mask.sum())

    def _mtp_objective(self, head: OutputLayer, hidden: Tensor, microbatch: int, depth: int) -> Tensor:
        labels = self._batch.lookahead["labels"][microbatch, depth].t()
        mask = self._batch.lookahead["loss_mask"][microbatch, depth].t()
        cross_entropy = head.cross_entropy(labels, z_loss_coeff=self._z_loss_coeff)
        objective, losses = head.fused_loss(hidden, self._mtp_token_weights[microbatch, depth].t(), cross_entropy)
        if self._context.coordinates.tp == 0:
            self.result.mtp_on_device()[0, depth].add_((losses * mask).sum(dtype=torch.float64))
        return objective

    def _custom_losses(self, loss: Loss, outputs: Tensor, inputs: dict[str, Tensor]) -> Tensor:
        losses = loss(outputs, inputs)
        if not isinstance(losses, Tensor):
            raise ConfigError(
                f"A custom loss must return a tensor with one value per token, but returned a {type(losses).__name__}."
            )
        if losses.shape != inputs["labels"].shape:
            raise ConfigError(
                f"A custom loss must return one value per token, {list(inputs['labels'].shape)}, but returned "
                f"{list(losses.shape)}. Use reduction='none': the engine masks and averages."
            )
        return losses.t()

    def _frame(self, microbatch: int, inputs: dict[str, Tensor]) -> Frame:
        batch = self._batch
        replayed = {}
        if ROUTED_EXPERTS in inputs:
            replayed = dict(zip(expert_layers(self._config), inputs[ROUTED_EXPERTS].permute(2, 1, 0, 3), strict=True))
        return Frame(
            self._context,
            self._context.device,
            batch.seq_length,
            len(inputs["tokens"]),
            self._key,
            batch.first_samples[microbatch],
            batch.size,
            loss_scale=self._loss_scale,
            position_ids=inputs["position_ids"].t() if "position_ids" in inputs else None,
            documents=batch.documents[microbatch] if batch.documents else None,
            lengths=None if batch.lengths is None else batch.lengths[microbatch],
            balancing_costs=self._balancing_costs,
            replayed_experts=replayed,
        )

    def _count_routing(self, frame: Frame) -> None:
        """Add the routers' reports, with the same few kernels however many layers there are."""
        reports = frame.routing.values()
        loads = torch.stack([report.load for report in reports]).double()
        foreach_add_([self.result.load_on_device(layer) for layer in frame.routing], loads.unbind())
        losses = torch.stack([loss for report in reports for loss in (report.balancing_loss, report.z_loss)])
        balancing_loss, z_loss = losses.view(-1, 2).sum(0, dtype=torch.float64).unbind()
        self.result.add("balancing_loss", balancing_loss)
        self.result.add("z_loss", z_loss)

    def _count(self, name: str, value: Tensor) -> None:
        """Add a value that all TP ranks compute alike."""
        if self._context.coordinates.tp == 0:
            self.result.add(name, value)


# Their names in the first release.
Head = HeadBuilder
Passes = StepPasses
