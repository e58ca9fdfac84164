"""Multi-head latent attention, split by heads."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_lite import kernels
from megatron_lite.architecture.kinds.latent_attention import LatentAttentionSpec
from megatron_lite.architecture.registry import MIXER
from megatron_lite.comm import autograd
from megatron_lite.errors import ConfigError
from megatron_lite.kernels import Rotary
from megatron_lite.kernels.attention import Pattern, attention
from megatron_lite.kernels.attention.decode import decode_attention
from megatron_lite.kernels.attention.function import Rebuild
from megatron_lite.kernels.latent_heads import rotate_tails, split_keys_and_values
from megatron_lite.tensor_parallel import ColumnParallelLinear
from megatron_lite.tensor_parallel.local_linear import HeadwiseLinear, ReplicatedLinear
from megatron_lite.tensor_parallel.matmul import Recompute
from megatron_lite.transformer.context_parallel import attend_across_ranks, gather_sequence
from megatron_lite.transformer.frame import Frame, GenerationCache
from megatron_lite.transformer.mixers.attention import attention_dropout, attention_pattern, kernel_choice
from megatron_lite.transformer.norm import Norm
from megatron_lite.transformer.recompute import maybe_recompute
from megatron_lite.transformer.rotary import RotaryTable
from megatron_lite.transformer.sublayer import Slot, Sublayer, output_projection, register_mixer


@register_mixer("latent_attention")
class LatentAttention(Sublayer):
    """`[s, b, h] -> latents -> Q, K and V of heads/tp -> attention -> row-parallel projection -> ([s, b, h], bias)`.

    Only latents travel. TP has one collective on them: under SP an all-gather, whose backward reduce-scatters, and
    otherwise an all-reduce in backward. Everything after it serves only this rank's heads and sums nothing, so the
    gradients of the latents and of the shared rotated key are each summed once.

    CP all-gathers the latent and the rotated key, and each rank expands the whole sequence's keys and values. Those
    are not saved: backward expands them again. Under another --cp-comm-type, a rank expands only its own tokens, and
    the keys and values travel as ordinary attention's do.
    """

    role = MIXER
    spec_class = LatentAttentionSpec

    def __init__(self, spec: LatentAttentionSpec, slot: Slot) -> None:
        config = slot.config
        scope = slot.scope
        super().__init__(config, scope)
        self.spec = spec
        self.causal = slot.causal
        self.tp_group = scope.context.group("tp")
        self.cp_group = scope.context.group("cp")
        self.cp_comm_type = config.cp_comm_type_of(slot.layer_number - 1)
        self._gathers_latents = self.cp_group.size() > 1 and self.cp_comm_type == "all_gather"
        self.heads = spec.heads // self.tp_group.size()
        self.dropout = config.attention_dropout
        self.fused = config.fused_attention
        self.recompute_core = config.recomputes("core_attn")
        self.recompute_heads = config.recomputes("mla_up_proj")
        self._options: dict[str, Any] = {"fused": self.fused, **kernel_choice(config)}
        self.follow_reach(spec)
        if spec.softcap is not None:
            self._options["softcap"] = spec.softcap

        self.linear_qkv_down_proj = ReplicatedLinear(
            spec.hidden_size,
            spec.down_parts,
            config=config,
            bias=spec.down_bias,
            scope=scope.child("linear_qkv_down_proj"),
        )
        queries = spec.heads * spec.key_size
        if spec.q_lora_rank:
            self.q_layernorm = self._latent_norm("q_layernorm", spec.q_lora_rank)
            self.linear_q_up_proj = self._up_projection("linear_q_up_proj", spec.q_lora_rank, queries)
        else:
            self.linear_q_proj = ColumnParallelLinear(
                spec.hidden_size, queries, config=config, bias=False, scope=scope.child("linear_q_proj")
            )
        self.kv_layernorm = self._latent_norm("kv_layernorm", spec.kv_lora_rank)
        keys_and_values = spec.heads * (spec.qk_head_dim + spec.v_head_dim)
        self.linear_kv_up_proj = self._up_projection("linear_kv_up_proj", spec.kv_lora_rank, keys_and_values)
        self.linear_proj = output_projection(
            config, spec.heads * spec.v_head_dim, scope.child("linear_proj"), bias=spec.output_bias
        )

    def follow_reach(self, spec: LatentAttentionSpec) -> None:
        if spec.window is not None and not self.causal:
            raise ConfigError("window_size needs causal attention. Pass self_attn_mask_type='causal'.")
        self.spec = spec
        self.rotary = None if spec.rotary is None else RotaryTable.of_spec(spec.rotary)
        self._rotary_key = repr(self.rotary)
        self._options["scale"] = spec.scale  # YaRN has a part in it.

    @classmethod
    def build(cls, spec: LatentAttentionSpec, slot: Slot) -> Self:
        return cls(spec, slot)

    def _latent_norm(self, name: str, width: int) -> nn.Module:
        if self.spec.latent_norm is None:
            return nn.Identity()
        is_split = self.tp_group.size() > 1
        return Norm(self.config, width, partial=is_split, scope=self.scope.child(name), spec=self.spec.latent_norm)

    def _up_projection(self, name: str, inputs: int, outputs: int) -> HeadwiseLinear:
        return HeadwiseLinear(inputs, outputs, config=self.config, scope=self.scope.child(name))

    def lora_targets(self) -> Iterator[tuple[str, nn.Module]]:
        """Every projection on the way to the queries, keys and values counts as `linear_qkv`."""
        for name, layer in super().lora_targets():
            yield name if layer is self.linear_proj else "linear_qkv", layer

    def forward(self, x: Tensor, frame: Frame, recompute: Recompute | None = None) -> tuple[Tensor, Tensor | None]:
        rotary = self._angles(frame)
        query, latent, shared_key = self._compress(x, rotary, recompute)
        if frame.cache is not None:
            return self.linear_proj(self._attend_with_cache(query, latent, shared_key, rotary, frame.cache))
        if self._gathers_latents:
            gathered = gather_sequence(torch.cat([latent, shared_key], dim=-1), self.cp_group)
            latent, shared_key = (part.contiguous() for part in gathered.split(self.spec.latent_and_key, dim=-1))
        heads = maybe_recompute(self.recompute_core, self._attend, query, latent, shared_key, rotary, frame)
        return self.linear_proj(heads)

    def _angles(self, frame: Frame) -> Rotary | None:
        table = self.rotary
        if table is None:
            return None
        return frame.once(self._rotary_key, lambda: table.at(frame.positions, self.linear_proj.weight.dtype))

    def _compress(self, x: Tensor, rotary: Rotary | None, recompute: Recompute | None) -> tuple[Tensor, Tensor, Tensor]:
        """The queries' latent, or without one the queries; the latent of keys and values; and the rotated key."""
        spec = self.spec
        down = self.linear_qkv_down_proj(x, recompute=recompute)
        share = autograd.gather_shared if self.sequence_parallel else autograd.copy_to
        down = share(down, self.tp_group)
        if spec.q_lora_rank:
            query, latent, shared_key = down.split([spec.q_lora_rank, *spec.latent_and_key], dim=-1)
            query = self.q_layernorm(query)
        else:
            latent, shared_key = down.split(spec.latent_and_key, dim=-1)
            query = self._rotated_queries(self.linear_q_proj(x, recompute=recompute)[0], rotary)
        if rotary is not None:
            shared_key = kernels.rope(shared_key.unsqueeze(2), rotary).squeeze(2)
        return query, self.kv_layernorm(latent), shared_key

    def _rotated_queries(self, flat: Tensor, rotary: Rotary | None) -> Tensor:
        q = flat.unflatten(-1, (self.heads, -1))
        return q if rotary is None else rotate_tails(q, rotary)

    def _queries(self, query: Tensor, rotary: Rotary | None) -> Tensor:
        return self._rotated_queries(self.linear_q_up_proj(query), rotary) if self.spec.q_lora_rank else query

    def _keys_and_values(self, latent: Tensor, shared_key: Tensor) -> tuple[Tensor, Tensor]:
        by_head = self.linear_kv_up_proj(latent).unflatten(-1, (self.heads, -1))
        return split_keys_and_values(by_head, shared_key, self.spec.qk_head_dim)

    def _expand(self, rotary: Rotary | None, query: Tensor, latent: Tensor, shared_key: Tensor) -> tuple[Tensor, ...]:
        return self._queries(query, rotary), *self._keys_and_values(latent, shared_key)

    def _expand_keys(self, q: Tensor, latent: Tensor, shared_key: Tensor) -> tuple[Tensor, ...]:
        return q, *self._keys_and_values(latent, shared_key)

    def _attend(self, query: Tensor, latent: Tensor, shared_key: Tensor, rotary: Rotary | None, frame: Frame) -> Tensor:
        q, k, v = self._expand(rotary, query, latent, shared_key)
        rebuild = None
        # Under core_attn all of this runs again in backward anyway.
        if self.recompute_heads and not self.recompute_core:
            rebuild = Rebuild(partial(self._expand, rotary), (query, latent, shared_key))
        elif self._gathers_latents and not self.recompute_core:
            rebuild = Rebuild(self._expand_keys, (q, latent, shared_key))
        dropout = None
        if self.training and self.dropout:
            dropout = attention_dropout(frame, self.dropout, self.scope.name, self.spec.heads, fused=self.fused)
        pattern = attention_pattern(frame, self.spec.window, causal=self.causal)
        options = {"dropout": dropout, "rebuild": rebuild, **self._options}
        if self._gathers_latents:
            return attention(q, k, v, pattern, mask=frame.mask, **options)
        return attend_across_ranks(self.cp_comm_type, attention, q, k, v, pattern, frame, **options)

    def _attend_with_cache(
        self, query: Tensor, latent: Tensor, shared_key: Tensor, rotary: Rotary | None, cache: GenerationCache
    ) -> Tensor:
        """The cache holds `[latent | rotated key]` for each token, and nothing for each head."""
        spec = self.spec
        positions = cache.positions
        count = len(positions)
        batch_size = latent.shape[1]
        q = self._queries(query, rotary)[:count]
        width = sum(spec.latent_and_key)
        past = cache.state(self.scope.name, lambda: latent.new_empty(batch_size, 1, cache.capacity, width))
        past[:, 0, positions.start : positions.stop] = torch.cat([latent, shared_key], dim=-1)[:count].transpose(0, 1)
        if positions.start == 0:
            k, v = self._keys_and_values(latent[:count], shared_key[:count])
            heads = attention(q, k, v, Pattern(count, window=spec.window), **self._options)
        else:
            first = 0 if spec.window is None else max(positions.start - spec.window, 0)
            up = cache.state(f"{self.scope.name} up-projection", self.linear_kv_up_proj.merged_weight)
            heads = self._decode(q, past[:, :, first : positions.stop], up)
        return F.pad(heads, (0, 0, 0, 0, 0, len(latent) - count))

    def _decode(self, q: Tensor, past: Tensor, up: Tensor) -> Tensor:
        """One token attends to the latents themselves, as if they were one KV head, so that none is expanded.

        q . (K c) is (K^T q) . c, and the sum of p (V c) is V times the sum of p c.
        """
        spec = self.spec
        to_keys, to_values = up.unflatten(0, (self.heads, -1)).split([spec.qk_head_dim, spec.v_head_dim], dim=1)
        content, rotated = q.split([spec.qk_head_dim, spec.qk_pos_emb_head_dim], dim=-1)
        absorbed = torch.cat([torch.einsum("sbhd,hdr->sbhr", content, to_keys), rotated], dim=-1)
        latents = past[..., : spec.kv_lora_rank]
        mixed = decode_attention(absorbed, past, latents, scale=spec.scale, softcap=spec.softcap)
        return torch.einsum("sbhr,hdr->sbhd", mixed.unflatten(-1, (self.heads, -1)), to_values).flatten(2)
