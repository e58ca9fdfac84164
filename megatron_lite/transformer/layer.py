"""One transformer layer."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from megatron_lite import kernels
from megatron_lite.architecture.model import BranchSpec, layer_spec
from megatron_lite.architecture.sublayer import NormSpec
from megatron_lite.config import TransformerConfig, validate_model
from megatron_lite.errors import ConfigError
from megatron_lite.rng import Dropout
from megatron_lite.tensor_parallel import Scope
from megatron_lite.tensor_parallel.hollow import build_hollow
from megatron_lite.tensor_parallel.matmul import Recompute
from megatron_lite.transformer.compiling import compiles, maybe_compile, with_tensor_key
from megatron_lite.transformer.frame import Frame, FramedModule
from megatron_lite.transformer.mixers.attention import AttnMaskType, is_causal
from megatron_lite.transformer.norm import Norm
from megatron_lite.transformer.offload import call_again
from megatron_lite.transformer.recompute import maybe_recompute
from megatron_lite.transformer.sublayer import Slot, Sublayer

_DROPOUT_SITES = ("attention_output", "mlp_output")


class ParallelTransformerLayer(FramedModule):
    """A mixer and a feed-forward, each between its norms and added to the residual stream: `[s, b, h] -> [s, b, h]`.

    Under SP the stream is `[s/tp, b, h]`, and under CP s is this rank's share. `layer_number` is global
    and starts at 1. `attention_mask` is bool, broadcasts to `[b, heads, s, s]`, and hides where True.

    Whatever their kinds, the mixer is called `self_attention` and the feed-forward `mlp`, as in Megatron-LM.
    """

    def __init__(
        self,
        config: TransformerConfig,
        layer_number: int = 1,
        self_attn_mask_type: AttnMaskType | str = AttnMaskType.padding,
        *,
        scope: Scope | None = None,
    ) -> None:
        if scope is None:
            scope = Scope.default(config)
            validate_model(config, scope.context.layout)
        super().__init__(config, scope)
        if layer_number < 1:
            raise ConfigError(f"layer_number starts at 1, but is {layer_number}.")
        self.layer_number = layer_number
        self.spec = spec = layer_spec(config, layer_number - 1)
        self.hidden_dropout = config.hidden_dropout
        self.residual_after_norm = spec.residual_after_norm
        self._multipliers = spec.mixer.multiplier, spec.feed_forward.multiplier
        self._dtype = getattr(torch, config.dtype_name)

        causal = is_causal(self_attn_mask_type)
        self.input_layernorm = self._norm(spec.mixer.norm_before, "input_layernorm")
        self.self_attention = self._sublayer(spec.mixer, "self_attention", causal=causal)
        self.post_attention_layernorm = self._norm(spec.mixer.norm_after, "post_attention_layernorm")
        self.pre_mlp_layernorm = self._norm(spec.feed_forward.norm_before, "pre_mlp_layernorm")
        self.mlp = self._sublayer(spec.feed_forward, "mlp", causal=causal)
        self.post_mlp_layernorm = self._norm(spec.feed_forward.norm_after, "post_mlp_layernorm")

        self.recompute_norms = config.recomputes("layernorm")
        self.recompute_mlp = config.recomputes(self.mlp.recompute_name or "")
        self.compiles = compiles(config, scope.context)
        # Otherwise a linear, with its collective or its own way to recompute, runs between graphs.
        self.is_one_graph = (
            self.compiles
            and scope.context.layout.tp == 1
            and self.self_attention.is_one_graph
            and self.mlp.is_one_graph
            and not (self.recompute_norms or self.recompute_mlp)
        )

    def follow_reach(self, config: TransformerConfig) -> None:
        """Take the RoPE and the window that `config` gives this layer. All else in it must be as it was."""
        spec = layer_spec(config, self.layer_number - 1)
        if spec != self.spec:
            self.spec = spec
            self.self_attention.follow_reach(spec.mixer.sublayer)

    def _norm(self, spec: NormSpec | None, name: str) -> Norm | None:
        if spec is None:
            return None
        width = self.config.hidden_size
        return Norm(self.config, width, partial=self.sequence_parallel, scope=self.scope.child(name), spec=spec)

    def _sublayer(self, branch: BranchSpec, name: str, *, causal: bool) -> Sublayer:
        slot = Slot(self.config, self.scope.child(name), self.layer_number, causal)
        if self.scope.hollow and not branch.kind.built_in:
            slot = slot._replace(scope=replace(slot.scope, hollow=False))
            return build_hollow(partial(branch.kind.module.build, branch.sublayer, slot))
        return branch.kind.module.build(branch.sublayer, slot)

    def forward(
        self, hidden_states: Tensor, attention_mask: Tensor | None = None, *, frame: Frame | None = None
    ) -> Tensor:
        frame = frame or self.frame_for(hidden_states, attention_mask)
        masks = self._masks(frame)
        mixer = self.self_attention
        if self.is_one_graph and mixer.is_traceable(frame):
            inputs = mixer.graph_inputs(frame)
            return maybe_compile(True, ParallelTransformerLayer._compute, self, hidden_states, inputs, None, masks)
        return self._compute(hidden_states, mixer.inputs(frame), frame, masks)

    def _masks(self, frame: Frame) -> list[Dropout | None]:
        if not (self.training and self.hidden_dropout):
            return [None, None]
        names = map(self.scope.qualify, _DROPOUT_SITES)
        masks = [frame.dropout(self.hidden_dropout, name, self.sequence_parallel) for name in names]
        return [with_tensor_key(mask) for mask in masks] if self.compiles else masks

    def _compute(self, x: Tensor, mixer_inputs: Any, frame: Frame | None, masks: list[Dropout | None]) -> Tensor:
        fuse = partial(maybe_compile, self.compiles)
        norm = self.input_layernorm
        normed, stream = (x.to(self._dtype), x) if norm is None else fuse(_start, norm, x)
        output, bias = self._mix(normed, mixer_inputs, self._norm_again(norm, stream))
        output, bias = self._finish_branch(self.post_attention_layernorm, self._multipliers[0], output, bias)
        residual = normed.to(x.dtype) if self.residual_after_norm else stream

        norm = self.pre_mlp_layernorm
        if norm is None or (self.recompute_mlp and self.recompute_norms):
            stream = fuse(kernels.bias_dropout_add, output, bias, residual, masks[0])
            normed, output, bias = maybe_recompute(self.recompute_mlp, self._norm_and_feed_forward, stream, frame)
        else:
            normed, stream = fuse(_add_and_norm, norm, output, bias, residual, masks[0])
            again = self._norm_again(norm, stream)
            output, bias = maybe_recompute(self.recompute_mlp, self._feed_forward, normed, frame, again)
        output, bias = self._finish_branch(self.post_mlp_layernorm, self._multipliers[1], output, bias)
        residual = normed.to(x.dtype) if self.residual_after_norm else stream
        return fuse(kernels.bias_dropout_add, output, bias, residual, masks[1])

    def _finish_branch(
        self, norm: Norm | None, multiplier: float, output: Tensor, bias: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        if norm is None and multiplier == 1:
            return output, bias
        return maybe_compile(self.compiles, _norm_and_multiply, norm, multiplier, output, bias), None

    def _norm_again(self, norm: Norm | None, stream: Tensor) -> Recompute | None:
        return call_again(norm, stream) if self.recompute_norms and norm is not None else None

    def _mix(self, x: Tensor, inputs: Any, again: Recompute | None) -> tuple[Tensor, Tensor | None]:
        mixer = self.self_attention
        # A script may have wrapped attention in an ordinary module, whose own forward must run.
        return mixer.run(x, inputs, again) if isinstance(mixer, Sublayer) else mixer(x, inputs, again)

    def _feed_forward(self, x: Tensor, frame: Frame | None, again: Recompute | None) -> tuple[Tensor, Tensor | None]:
        mlp = self.mlp
        # A script may have put an ordinary module in the MLP's place, which is called as an MLP is.
        return mlp.run(x, frame, again) if isinstance(mlp, Sublayer) else mlp(x, again)

    def _norm_and_feed_forward(self, stream: Tensor, frame: Frame | None) -> tuple[Tensor, Tensor, Tensor | None]:
        norm = self.pre_mlp_layernorm
        normed = stream.to(self._dtype) if norm is None else norm(stream)
        return normed, *self._feed_forward(normed, frame, None)


def _start(norm: Norm, x: Tensor) -> tuple[Tensor, Tensor]:
    return norm.with_residual(x)


def _add_and_norm(
    norm: Norm, output: Tensor, bias: Tensor | None, residual: Tensor, dropout: Dropout | None
) -> tuple[Tensor, Tensor]:
    if bias is None and dropout is None:
        return norm.with_residual(output, residual)
    return norm.with_residual(kernels.bias_dropout_add(output, bias, residual, dropout))


def _norm_and_multiply(norm: Norm | None, multiplier: float, output: Tensor, bias: Tensor | None) -> Tensor:
    output = kernels.bias_dropout_add(output, bias, None, None)
    if norm is not None:
        output = norm(output)
    return output if multiplier == 1 else output * multiplier
