"""Self-attention, split by heads."""

from __future__ import annotations

from enum import Enum
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from megatron_lite import kernels, rng
from megatron_lite.architecture.kinds.attention import AttentionSpec
from megatron_lite.architecture.registry import MIXER
from megatron_lite.comm import autograd
from megatron_lite.config import TransformerConfig
from megatron_lite.errors import ConfigError
from megatron_lite.kernels import Rotary, traceable
from megatron_lite.kernels.attention import Pattern, attention, dropout_is_hashed
from megatron_lite.kernels.attention.cuda import cudnn_hides_padding, has_cuda_flash
from megatron_lite.kernels.attention.heads import SplitHeadsFirst
from megatron_lite.kernels.attention.joint_norm import JointlyNormedSplit, fuses_joint_norm
from megatron_lite.kernels.attention.products import sequence_first
from megatron_lite.kernels.attention.qk_norm import NormedSplit, fuses_qk_norm
from megatron_lite.kernels.attention.whole import sdpa
from megatron_lite.kernels.operands import JointNorm
from megatron_lite.layout import ParamSpec, Part
from megatron_lite.tensor_parallel import ColumnParallelLinear, Scope
from megatron_lite.tensor_parallel.matmul import Recompute
from megatron_lite.tensor_parallel.module import init_rule
from megatron_lite.transformer.compiling import compiles, maybe_compile, with_tensor_key
from megatron_lite.transformer.context_parallel import KeyValueGather, attend_across_ranks
from megatron_lite.transformer.frame import Frame, GenerationCache
from megatron_lite.transformer.norm import Norm, SplitNorm
from megatron_lite.transformer.recompute import maybe_recompute
from megatron_lite.transformer.rotary import RotaryTable
from megatron_lite.transformer.sublayer import Slot, Sublayer, output_projection, register_mixer


class AttnMaskType(Enum):
    """`causal` hides later tokens. Under the others, only an explicit mask hides anything."""

    padding = 1
    causal = 2
    no_mask = 3


class AttentionInputs(NamedTuple):
    """What a layer's attention takes from a frame. Inside a whole layer's graph, `frame` is None."""

    rotary: Rotary | None
    dropout: rng.Dropout | None
    frame: Frame | None


def is_causal(mask_type: AttnMaskType | str) -> bool:
    name = getattr(mask_type, "name", mask_type)
    if name not in AttnMaskType.__members__:
        raise ConfigError(f"The mask type is {mask_type!r}. Use one of {list(AttnMaskType.__members__)}.")
    return name == "causal"


@register_mixer("attention")
class SelfAttention(Sublayer):
    """`[s, b, h] -> [Q|K|V] of heads/tp -> attention -> row-parallel projection -> ([s, b, h], bias)`.

    With more TP ranks than KV heads, the ranks that need a head each hold a slice of its channels, and
    exchange the activations. No weight is replicated, so no gradient is left partial.

    Without `spec`, it is the attention of the config's first layer.
    """

    role = MIXER
    spec_class = AttentionSpec
    is_one_graph = True

    def __init__(
        self,
        config: TransformerConfig,
        attn_mask_type: AttnMaskType | str,
        scope: Scope,
        *,
        spec: AttentionSpec | None = None,
        layer_number: int = 1,
    ) -> None:
        super().__init__(config, scope)
        self.spec = spec = spec or AttentionSpec.of(config, 0, "attention")
        context = scope.context
        layout = scope.context.layout
        self.tp_group = context.group("tp")
        self.all_heads = spec.heads
        self.heads = spec.heads // layout.tp
        self.kv_heads = spec.local_kv_heads(layout)
        self.kv_sharers = max(layout.tp // spec.kv_heads, 1)
        self.head_size = spec.head_size
        self.dropout = config.attention_dropout
        self.fused = config.fused_attention
        self.causal = is_causal(attn_mask_type)
        self.follow_reach(spec)
        # A subclass with a `core_attention` of its own passes this to the kernel.
        self.expand = KeyValueGather(context.group("cp")) if layout.cp > 1 else None
        self.cp_comm_type = config.cp_comm_type_of(layer_number - 1)
        self.recompute_core = config.recomputes("core_attn")
        self.compiles = compiles(config, context)
        self._scale = spec.scale
        self._norms_each_head = spec.qk_norm == "head"
        self._norms_all_heads = spec.qk_norm == "all heads"
        self._kernel_choice = kernel_choice(config)
        self._has_plain_softmax = spec.softcap is None and spec.softmax_type == "vanilla"
        self._may_fuse_norms = spec.norm.rms and self.library.norm is kernels.norm
        self._may_take_shortcut = (
            self.fused
            and self.causal
            and self._has_plain_softmax
            and not self._kernel_choice
            and not (self.recompute_core or self.compiles or spec.qk_norm)
        )

        parts = spec.input_parts
        self.linear_qkv = ColumnParallelLinear(
            spec.hidden_size,
            sum(parts.values()),
            config=config,
            bias=spec.qkv_bias,
            parts=parts,
            scope=scope.child("linear_qkv"),
        )
        self.q_layernorm = self._qk_norm("q_layernorm", parts["query"])
        self.k_layernorm = self._qk_norm("k_layernorm", parts["key"])
        self.softmax_offset: nn.Parameter | None = None
        if spec.softmax_type == "learnable":
            init = init_rule(config.init_method, config.init_method_std)
            sinks = Part(scope.qualify("softmax_offset"), (spec.heads,), init)
            self.softmax_offset = self.add_parameter("softmax_offset", ParamSpec((sinks,), split_dim=0))
        self.linear_proj = output_projection(config, parts["query"], scope.child("linear_proj"), bias=spec.output_bias)

    @classmethod
    def build(cls, spec: AttentionSpec, slot: Slot) -> Self:
        mask_type = AttnMaskType.causal if slot.causal else AttnMaskType.padding
        return cls(slot.config, mask_type, slot.scope, spec=spec, layer_number=slot.layer_number)

    def follow_reach(self, spec: AttentionSpec) -> None:
        self.spec = spec
        self.window = spec.window
        if self.window is not None and not self.causal:
            raise ConfigError("window_size needs causal attention. Pass self_attn_mask_type='causal'.")
        self.rotary = None if spec.rotary is None else RotaryTable.of_spec(spec.rotary)
        # Layers share the table's angles. A string keeps its hash, while the table would hash every frequency.
        self._rotary_key = repr(self.rotary)

    def _qk_norm(self, name: str, width_of_all_heads: int) -> Norm | None:
        spec = self.spec
        scope = self.scope.child(name)
        if self._norms_all_heads:
            return SplitNorm(self.config, width_of_all_heads, scope, spec=spec.norm)
        if self._norms_each_head:
            return Norm(self.config, spec.head_size, partial=self.tp_group.size() > 1, scope=scope, spec=spec.norm)
        return None

    def inputs(self, frame: Frame) -> AttentionInputs:
        table = self.rotary
        rotary = None
        if table is not None:
            rotary = frame.once(
                self._rotary_key,
                lambda: table.at(frame.positions, self.linear_proj.weight.dtype, text_length=frame.text_length),
            )
        return AttentionInputs(rotary, self._dropout(frame) if self.training and self.dropout else None, frame)

    def graph_inputs(self, frame: Frame) -> AttentionInputs:
        rotary, dropout, _ = self.inputs(frame)
        return AttentionInputs(rotary, with_tensor_key(dropout), frame=None)

    def is_traceable(self, frame: Frame) -> bool:
        """Whether `traceable.attention` computes what this frame asks for."""
        if not self._has_plain_softmax:
            return False
        if frame.device.type == "cuda":
            drops = self.training and self.dropout > 0
            if drops or not self.fused or self._kernel_choice:
                return False
            if not cudnn_hides_padding(frame.seq_length, causal=self.causal):
                return False
        return frame.documents is None and self._is_plain(frame)

    def forward(
        self, x: Tensor, inputs: AttentionInputs, recompute: Recompute | None = None
    ) -> tuple[Tensor, Tensor | None]:
        qkv, gate = self._project(x, recompute)
        rotary, dropout, frame = inputs
        if self._norms_all_heads and self.kv_sharers == 1:
            q, k, v = self._norm_all_heads_and_split(qkv, rotary)
        elif self._may_take_shortcut and dropout is None and self._is_usual(frame):
            # Host time counts here: this is what `core_attention` would run, with fewer steps on the way.
            q, k, v = SplitHeadsFirst.apply(qkv, self.heads, self.kv_heads, rotary)
            if q.is_cpu or has_cuda_flash(q):
                return self.linear_proj(self._gated(sdpa(q, k, v, self._scale, causal=self.causal), gate))
            q, k, v = map(sequence_first, (q, k, v))
        else:
            q, k, v = maybe_compile(self.compiles, SelfAttention._split_heads, self, qkv, rotary)
        heads = maybe_recompute(self.recompute_core, self.core_attention, q, k, v, frame, dropout)
        return self.linear_proj(self._gated(heads, gate))

    def _project(self, x: Tensor, recompute: Recompute | None) -> tuple[Tensor, Tensor | None]:
        """`[Q|K|V]`, of this rank's query heads and of the whole KV heads that they use; and the output's gate."""
        qkv, _ = self.linear_qkv(x, recompute=recompute)
        gate = None
        if self.spec.output_gate:
            width = self.heads * self.head_size
            qkv, gate = qkv.split([qkv.shape[-1] - width, width], dim=-1)
            # A view that is saved for backward would keep the gate's columns alive too.
            qkv = qkv.contiguous()
        if self.kv_sharers > 1:
            if self._norms_all_heads:  # While each channel is still on exactly one rank.
                qkv = self._norm_all_heads(qkv)
            qkv = self._complete_kv_head(qkv)
        return qkv, gate

    def _norm_all_heads(self, qkv: Tensor) -> Tensor:
        assert self.q_layernorm is not None and self.k_layernorm is not None
        key_width = len(self.k_layernorm.weight)
        q, k, v = qkv.split([len(self.q_layernorm.weight), key_width, key_width], dim=-1)
        return torch.cat([self.q_layernorm(q), self.k_layernorm(k), v], dim=-1)

    def _norm_all_heads_and_split(self, qkv: Tensor, rotary: Rotary | None) -> tuple[Tensor, Tensor, Tensor]:
        q_norm = self.q_layernorm
        k_norm = self.k_layernorm
        assert q_norm is not None and k_norm is not None
        may_fuse = self._may_fuse_norms and not is_dynamo_compiling()
        if may_fuse and rotary and fuses_joint_norm(qkv, q_norm.weight, self.heads, rotary):
            norm = JointNorm(
                heads=self.heads,
                kv_heads=self.kv_heads,
                ranks=self.tp_group.size(),
                eps=q_norm.spec.epsilon,
                zero_centered=q_norm.spec.zero_centered,
            )
            weights = q_norm.use("weight"), k_norm.use("weight")
            return JointlyNormedSplit.apply(qkv, *weights, rotary, norm, self.tp_group.all_reduce)
        return maybe_compile(self.compiles, SelfAttention._split_heads, self, self._norm_all_heads(qkv), rotary)

    @staticmethod
    def _gated(heads: Tensor, gate: Tensor | None) -> Tensor:
        return heads if gate is None else heads * gate.sigmoid()

    def _split_heads(self, qkv: Tensor, rotary: Rotary | None) -> tuple[Tensor, Tensor, Tensor]:
        q_norm = self.q_layernorm
        k_norm = self.k_layernorm
        if q_norm is None or k_norm is None or self._norms_all_heads:
            return kernels.split_qkv(qkv, self.heads, self.kv_heads, rotary)
        if self._may_fuse_norms and not is_dynamo_compiling() and rotary and fuses_qk_norm(qkv, q_norm.weight, rotary):
            weights = q_norm.use("weight"), k_norm.use("weight")
            eps, zero_centered = q_norm.options["eps"], q_norm.options["zero_centered"]
            return NormedSplit.apply(qkv, *weights, self.heads, rotary, eps, zero_centered)
        q, k, v = kernels.split_qkv(qkv, self.heads, self.kv_heads, None)
        q = q_norm(q)
        k = k_norm(k)
        return (kernels.rope(q, rotary), kernels.rope(k, rotary), v) if rotary else (q, k, v)

    def _complete_kv_head(self, qkv: Tensor) -> Tensor:
        """`[Q | K slice | V slice] -> all-to-all among the head's sharers -> [Q|K|V]`."""
        sharers = self.kv_sharers
        width = self.heads * self.head_size
        mine = self.tp_group.rank() // sharers
        splits = [int(rank // sharers == mine) for rank in range(self.tp_group.size())]
        query, slices = qkv.split([width, qkv.shape[-1] - width], dim=-1)
        received = autograd.all_to_all(slices.expand(sharers, *slices.shape), self.tp_group, splits, splits)
        return torch.cat([query, received.unflatten(-1, (2, -1)).permute(1, 2, 3, 0, 4).flatten(2)], dim=-1)

    def core_attention(
        self, q: Tensor, k: Tensor, v: Tensor, frame: Frame | None, dropout: rng.Dropout | None
    ) -> Tensor:
        if frame is None:
            return traceable.attention(q, k, v, self.causal, self._scale, dropout)
        changes = self._softmax_changes(q)
        if frame.cache is not None:
            if self._must_tell_window(frame.cache):
                changes["window"] = self.window
            return frame.cache.attend(self.scope.name, q, k, v, self._scale, **changes)
        # Another library's kernels make no promise to repeat, and change no scores.
        own_kernels = "deterministic" in self._kernel_choice or changes
        attend = attention if own_kernels else self.library.attention
        options: dict[str, Any] = {"scale": self._scale, "dropout": dropout, "fused": self.fused, **self._kernel_choice}
        return attend_across_ranks(
            self.cp_comm_type, attend, q, k, v, self._pattern(frame), frame, **options, **changes
        )

    def _must_tell_window(self, cache: GenerationCache) -> bool:
        """A cache written for the first release takes no `window`: it has no `state`, or was made with the model's."""
        if self.window is None or getattr(cache, "window", None) == self.window:
            return False
        return hasattr(cache, "state") or self.config.window_attn_skip_freq is not None

    def _softmax_changes(self, q: Tensor) -> dict[str, Any]:
        """The cap and the sinks, if there are any, as arguments of `attention`."""
        changes: dict[str, Any] = {}
        if self.spec.softcap is not None:
            changes["softcap"] = self.spec.softcap
        if self.spec.softmax_type == "learnable":
            changes["sinks"] = self.softmax_offset
        elif self.spec.softmax_type == "off-by-one":
            changes["sinks"] = q.new_zeros(self.heads)
        return changes

    def _is_plain(self, frame: Frame) -> bool:
        """Whether this rank's queries see whole sequences, with nothing hidden but by `causal`."""
        if frame.cache is not None or frame.mask is not None or self.expand is not None:
            return False
        return (self.window is None and frame.documents is None) or self._pattern(frame).is_plain

    def _is_usual(self, frame: Frame | None) -> bool:
        # A subclass or a script may have replaced `core_attention`, on the class or on this module.
        if getattr(self.core_attention, "__func__", None) is not _CORE_ATTENTION:
            return False
        return frame is not None and self.library.attention is attention and self._is_plain(frame)

    def _pattern(self, frame: Frame) -> Pattern:
        return attention_pattern(frame, self.window, causal=self.causal)

    def _dropout(self, frame: Frame) -> rng.Dropout:
        return attention_dropout(frame, self.dropout, self.scope.name, self.all_heads, fused=self.fused)


_CORE_ATTENTION = SelfAttention.core_attention


def attention_pattern(frame: Frame, window: int | None, *, causal: bool) -> Pattern:
    """Which of the whole sequence's keys this rank's queries see."""

    def make() -> Pattern:
        spans = frame.spans if frame.context.layout.cp > 1 else None
        return Pattern(frame.seq_length, spans, causal, window, frame.documents)

    return frame.once((Pattern, causal, window), make)


def attention_dropout(frame: Frame, probability: float, site: str, all_heads: int, *, fused: bool) -> rng.Dropout:
    """The mask of this rank's share of `all_heads`."""
    own_heads = all_heads // frame.context.layout.tp
    first = frame.context.coordinates.tp * own_heads
    key = rng.derive_key(frame.key, site)
    if not dropout_is_hashed(frame.device, fused, frame.mask is not None):
        # The kernel numbers its own elements, so each shard needs a key of its own.
        key = rng.derive_key(key, frame.first_sample, first, frame.spans[0][0])

    def rows() -> Tensor:
        heads = torch.arange(first, first + own_heads, device=frame.device)
        return frame.rows.t().unsqueeze(1) * all_heads + heads.unsqueeze(1)

    return rng.Dropout(probability, key, frame.once(("attention rows", all_heads), rows))


def kernel_choice(config: TransformerConfig) -> dict[str, Any]:
    """The arguments of `attention` that leave their defaults. A user's `Library` may not know them."""
    choice: dict[str, Any] = {}
    if config.attention_backend in ("flash", "fused"):
        choice["backend"] = config.attention_backend
    if config.deterministic_mode:
        choice["deterministic"] = True
    return choice
