"""One transformer layer."""

from __future__ import annotations

from functools import partial

from torch import Tensor

from megatron_lite import kernels
from megatron_lite.config import TransformerConfig, validate_model
from megatron_lite.errors import ConfigError
from megatron_lite.rng import Dropout
from megatron_lite.tensor_parallel import Scope
from megatron_lite.tensor_parallel.matmul import Recompute
from megatron_lite.transformer.attention import AttentionInputs, AttnMaskType, SelfAttention
from megatron_lite.transformer.compiling import compiles, maybe_compile, with_tensor_key
from megatron_lite.transformer.frame import Frame, FramedModule
from megatron_lite.transformer.mlp import MLP
from megatron_lite.transformer.moe import MoELayer
from megatron_lite.transformer.norm import Norm
from megatron_lite.transformer.recompute import maybe_recompute

_DROPOUT_SITES = ("attention_output", "mlp_output")


class ParallelTransformerLayer(FramedModule):
    """Pre-norm attention and MLP, each added to the residual stream: `[s, b, h] -> [s, b, h]`.

    Under SP the stream is `[s/tp, b, h]`, and under CP s is this rank's share. `layer_number` is global
    and starts at 1. `attention_mask` is bool, broadcasts to `[b, heads, s, s]`, and hides where True.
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
        self.hidden_dropout = config.hidden_dropout
        self.residual_after_norm = config.apply_residual_connection_post_layernorm
        is_moe = config.is_moe_layer(layer_number - 1)
        self.recompute_norms = config.recomputes("layernorm")
        self.recompute_mlp = config.recomputes("moe" if is_moe else "mlp")
        self.compiles = compiles(config, scope.context)
        # Otherwise a linear, with its collective or its own way to recompute, runs between graphs.
        recomputes = self.recompute_norms or self.recompute_mlp or config.recomputes("mlp_act")
        self.is_one_graph = self.compiles and scope.context.layout.tp == 1 and not (is_moe or recomputes)

        width, split = config.hidden_size, self.sequence_parallel
        self.input_layernorm = Norm(config, width, split, scope.child("input_layernorm"))
        self.self_attention = SelfAttention(config, self_attn_mask_type, scope.child("self_attention"))
        self.pre_mlp_layernorm = Norm(config, width, split, scope.child("pre_mlp_layernorm"))
        self.mlp: MLP | MoELayer = (
            MoELayer(config, layer_number, scope.child("mlp"))
            if is_moe
            else MLP(config, config.ffn_hidden_size, scope.child("mlp"))
        )

    def forward(
        self, hidden_states: Tensor, attention_mask: Tensor | None = None, *, frame: Frame | None = None
    ) -> Tensor:
        frame = frame or self.frame_for(hidden_states, attention_mask)
        masks = self._masks(frame)
        attention = self.self_attention
        inputs = attention.inputs(frame)
        if not (self.is_one_graph and attention.is_traceable(frame)):
            return self._compute(hidden_states, inputs, masks)
        inputs = inputs._replace(dropout=with_tensor_key(inputs.dropout), frame=None)
        return maybe_compile(True, ParallelTransformerLayer._compute, self, hidden_states, inputs, masks)

    def _masks(self, frame: Frame) -> list[Dropout | None]:
        if not (self.training and self.hidden_dropout):
            return [None, None]
        names = map(self.scope.qualify, _DROPOUT_SITES)
        masks = [frame.dropout(self.hidden_dropout, name, self.sequence_parallel) for name in names]
        return [with_tensor_key(mask) for mask in masks] if self.compiles else masks

    def _compute(self, x: Tensor, inputs: AttentionInputs, masks: list[Dropout | None]) -> Tensor:
        stretch, frame = partial(maybe_compile, self.compiles), inputs.frame
        normed, stream = stretch(_start, self.input_layernorm, x)
        output, bias = self.self_attention(normed, inputs, self._norm_again(self.input_layernorm, stream))
        residual = normed.to(x.dtype) if self.residual_after_norm else stream

        if self.recompute_mlp and self.recompute_norms:
            stream = stretch(kernels.bias_dropout_add, output, bias, residual, masks[0])
            normed, output, bias = maybe_recompute(True, self._norm_and_feed_forward, stream, frame)
        else:
            normed, stream = stretch(_add_and_norm, self.pre_mlp_layernorm, output, bias, residual, masks[0])
            again = self._norm_again(self.pre_mlp_layernorm, stream)
            output, bias = maybe_recompute(self.recompute_mlp, self._feed_forward, normed, frame, again)
        residual = normed.to(x.dtype) if self.residual_after_norm else stream
        return stretch(kernels.bias_dropout_add, output, bias, residual, masks[1])

    def _norm_again(self, norm: Norm, stream: Tensor) -> Recompute | None:
        return partial(norm, stream.detach()) if self.recompute_norms else None

    def _feed_forward(self, x: Tensor, frame: Frame | None, again: Recompute | None) -> tuple[Tensor, Tensor | None]:
        return self.mlp(x, frame, again) if isinstance(self.mlp, MoELayer) else self.mlp(x, again)

    def _norm_and_feed_forward(self, stream: Tensor, frame: Frame | None) -> tuple[Tensor, Tensor, Tensor | None]:
        normed = self.pre_mlp_layernorm(stream)
        return normed, *self._feed_forward(normed, frame, None)


def _start(norm: Norm, x: Tensor) -> tuple[Tensor, Tensor]:
    return norm.with_residual(x)


def _add_and_norm(
    norm: Norm, output: Tensor, bias: Tensor | None, residual: Tensor, dropout: Dropout | None
) -> tuple[Tensor, Tensor]:
    if bias is None and dropout is None:
        return norm.with_residual(output, residual)
    return norm.with_residual(kernels.bias_dropout_add(output, bias, residual, dropout))
