"""A decoder-only language model."""

from __future__ import annotations

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

from megatron_lite import rng
from megatron_lite.architecture.model import HeadSpec, MTPSpec
from megatron_lite.comm import autograd
from megatron_lite.config import TransformerConfig, plan_pipeline, validate_model
from megatron_lite.errors import ConfigError
from megatron_lite.models.embedding import Embedding
from megatron_lite.models.lora import add_adapters
from megatron_lite.models.mtp import MTPBlock
from megatron_lite.models.output_layer import OutputLayer
from megatron_lite.models.reward_head import RewardHead, no_logits
from megatron_lite.tensor_parallel import Scope, sharded_tensors, vocab_parallel_cross_entropy
from megatron_lite.transformer import AttnMaskType, Frame, ParallelTransformerBlock, ParallelTransformerLayer
from megatron_lite.transformer.frame import FramedModule


class GPTModel(FramedModule):
    """One chunk of the model: its layers, with the embedding on the first stage and the head on the last.

    By default it is this pipeline rank's chunk `vp_stage`, which with no pipeline is the whole model.
    `vocab_size` and `max_sequence_length` override the config's. With `parallel_output`, each TP rank
    returns its own columns of the logits. Outside the engine, the caller sums gradients over DP and CP, and
    those of a tied weight over the first and last stage.

    The last stage also has the layers of multi-token prediction, `mtp`, and for them a tied copy of the embedding.
    Under a schedule that puts both ends on one rank it needs no copies, and uses the embedding of `first_chunk`.
    """

    def __init__(
        self,
        config: TransformerConfig,
        *,
        vocab_size: int | None = None,
        max_sequence_length: int | None = None,
        pre_process: bool | None = None,
        post_process: bool | None = None,
        parallel_output: bool = True,
        vp_stage: int | None = None,
        layers: range | None = None,
        scope: Scope | None = None,
        first_chunk: GPTModel | None = None,
    ) -> None:
        if vocab_size or max_sequence_length:
            config = copy.copy(config)
            config.vocab_size = vocab_size or config.vocab_size
            config.max_position_embeddings = max_sequence_length or config.max_position_embeddings
        super().__init__(config, scope or Scope.default(config))
        has_own_seed = scope is None
        scope = self.scope
        context = self.scope.context
        validate_model(config, context.layout)
        if not config.vocab_size:
            raise ConfigError("The model has no vocabulary. Give --vocab-size, or a tokenizer.")
        plan = plan_pipeline(config, context.layout.pp)
        stage = plan.stages_of(context.coordinates.pp)[vp_stage or 0]
        self.pre_process = stage == 0 if pre_process is None else pre_process
        self.post_process = stage == len(plan.stages) - 1 if post_process is None else post_process
        self.parallel_output = parallel_output

        mtp = MTPSpec.of(config)
        embedding_at_both_ends = bool(HeadSpec.of(config).tied or mtp)
        ends_share_a_rank = plan.pp > 1 and plan.ends_meet
        has_copies = embedding_at_both_ends and self.pre_process != self.post_process and not ends_share_a_rank
        tied_apart = has_copies and self.pre_process
        self.embedding = Embedding(config, tied_apart, scope.child("embedding")) if self.pre_process else None
        self.decoder = ParallelTransformerBlock(
            config,
            AttnMaskType.causal,
            pre_process=self.pre_process,
            post_process=self.post_process,
            layers=plan.stages[stage] if layers is None else layers,
            scope=scope.child("decoder"),
        )
        self.embedding_copy: Embedding | None = None
        self.output_layer: OutputLayer | None = None
        self.mtp: MTPBlock | None = None
        if self.post_process and config.reward_head:
            self.output_layer = RewardHead(config, scope)
        elif self.post_process:
            borrows = embedding_at_both_ends and ends_share_a_rank and not self.pre_process
            if borrows:
                self._borrow_embedding(first_chunk)
            elif mtp and not self.pre_process:
                self.embedding_copy = Embedding(
                    config, tied_across_stages=True, scope=scope.child("embedding"), words_only=True
                )
            self.output_layer = OutputLayer(config, self.embedding or self.embedding_copy, scope, borrowed=borrows)
            if mtp:
                self.mtp = MTPBlock(config, mtp, scope.child("mtp"))
        self.head: nn.Module | None = None
        if has_own_seed and has_copies:
            self._start_tied_copies_equal()
        if config.lora_rank:
            add_adapters(self, config)

    def _borrow_embedding(self, first_chunk: GPTModel | None) -> None:
        if first_chunk is None or first_chunk.embedding is None:
            raise ConfigError(
                f"Under pipeline_schedule {self.config.pipeline_schedule}, the last chunk uses the embedding of the "
                "first, which is on the same rank. Build that one first, and pass it as first_chunk."
            )
        first_chunk.embedding.lend_to_another_chunk()
        # Unregistered, so that only the first chunk lists it among its modules.
        object.__setattr__(self, "embedding_copy", first_chunk.embedding)

    def _start_tied_copies_equal(self) -> None:
        """Each stage drew its own seed, so the first hands its embedding to the last."""
        (weight,) = (tensor for spec, tensor in sharded_tensors(self) if spec.tied)
        if not weight.is_meta:
            ends = self.scope.context.group("ends")
            shared = weight.detach().to(ends.device)
            ends.broadcast(shared)
            weight.detach().copy_(shared)

    def transformer_layers(self) -> list[ParallelTransformerLayer]:
        """The decoder's, then those of multi-token prediction."""
        return [module for module in self.modules() if isinstance(module, ParallelTransformerLayer)]

    def set_input_tensor(self, input_tensor: Tensor | list[Tensor | None] | None) -> None:
        """Give a later stage the hidden states of the one before."""
        self.decoder.set_input_tensor(input_tensor)

    def replace_head(self, build: Callable[[TransformerConfig], nn.Module]) -> None:
        """On the last stage, put an ordinary module, replicated over TP, in the output layer's place.

        It is built from the run's seed. The output layer stays, untrained, so a checkpoint is still a whole model.
        """
        if self.output_layer is None:
            return
        with rng.seeded_generator(rng.derive_key(self.scope.seed, "head"), torch.device("cpu")), torch.device("cpu"):
            self.head = build(self.config).to(self.output_layer.weight.device, self.output_layer.weight.dtype)
        if any(map(nn.parameter.is_lazy, self.head.parameters())):
            raise ConfigError(
                "The head has a lazy module, but the engine needs every shape at once. Give it its sizes."
            )
        if not self.output_layer.spec.tied:
            self.output_layer.requires_grad_(False)

    def whole_outputs(self, hidden: Tensor) -> Tensor:
        """The last stage's hidden states, to logits `[b, s, V]` or the replaced head's output, on every TP rank."""
        assert self.output_layer is not None, "only the last stage has a head"
        if self.head is None:
            return self.output_layer(hidden, gather=True).transpose(0, 1)
        if self.sequence_parallel:
            hidden = autograd.gather_from(hidden, self.output_layer.tp_group)
        return self.head(hidden.transpose(0, 1))

    def scores(self, hidden: Tensor) -> Tensor:
        """A reward model's last hidden states, to each token's score `[s, b]` on every TP rank."""
        assert isinstance(self.output_layer, RewardHead), "only the last stage of a reward model has scores"
        return self.output_layer(hidden).squeeze(-1)

    def hidden_states(self, inputs: Tensor | None, frame: Frame) -> Tensor:
        """Everything but the head. `inputs` are ids `[b, s]` on the first stage, and else `[s, b, h]`."""
        return self.decoder(inputs if self.embedding is None else self.embedding(inputs, frame), frame=frame)

    def mtp_hidden_states(self, hidden: Tensor, later_tokens: Tensor, frame: Frame) -> list[Tensor]:
        """From the last stage's `hidden_states`, those of each depth. `later_tokens` is `[depths, b, s]`."""
        assert self.mtp is not None, "only the last stage of a model with multi-token prediction has its layers"
        return self.mtp(hidden, later_tokens, self.embedding or self.embedding_copy, frame)

    def forward(
        self,
        input_ids: Tensor | None,
        position_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
    ) -> Tensor:
        """Ids `[b, s]` give logits `[b, s, V]`, or with `labels` (already shifted) each token's loss `[b, s]`.

        Before the last stage the result is hidden states `[s, b, h]`. Attention is causal; a mask hides
        more, where it is True. Under CP, pass this rank's tokens, as `layout.context_spans` gives them.
        """
        if self.config.mtp_num_layers and self.training and torch.is_grad_enabled():
            raise ConfigError(
                "GPTModel.forward predicts only the next token, so the layers of mtp_num_layers would never train. "
                "Train with an Engine, set mtp_num_layers=0, or call eval() first."
            )
        received = self.decoder.input_tensor
        if not self.pre_process and received is not None:
            frame = self.frame_for(received, attention_mask)
        elif input_ids is not None and input_ids.dim() == 2:
            frame = self.new_frame(input_ids.shape[1], len(input_ids), input_ids.device, mask=attention_mask)
        else:
            raise ValueError("Expected token ids of shape [b, s], or on a later stage a call to set_input_tensor.")
        if position_ids is not None:
            frame.position_ids = position_ids.reshape(-1, position_ids.shape[-1]).t()
        hidden = self.hidden_states(input_ids if self.pre_process else None, frame)
        head = self.output_layer
        if head is None:
            return hidden
        logits = head(hidden, gather=not self.parallel_output and labels is None)
        if labels is None:
            return logits.transpose(0, 1).contiguous()
        if self.config.reward_head:
            raise no_logits("This")
        smoothing = head.label_smoothing if self.training else 0.0
        loss = vocab_parallel_cross_entropy(logits, labels.t(), smoothing, head.tp_group, vocab_size=head.vocab_size)
        return loss.t().contiguous()
