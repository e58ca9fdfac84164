"""Layers that make measuring hard."""

import random
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from megatron_lite.plugin import FeedForward, Mixer, SublayerSpec, option, register_feed_forward, register_mixer


@register_feed_forward("reads_a_value")
class ReadsAValue(FeedForward):
    def setup(self):
        self.linear = nn.Linear(self.spec.hidden_size, self.spec.hidden_size, bias=False)

    def forward(self, x):
        return self.linear(x) if x.isfinite().all().item() else x


@register_feed_forward("draws_numbers")
class DrawsNumbers(FeedForward):
    def setup(self):
        self.linear = nn.Linear(self.spec.hidden_size, self.spec.hidden_size, bias=False)

    def forward(self, x):
        noise = random.random() + np.random.rand() + torch.rand(()).item()
        return self.linear(x) * noise


@register_mixer("two_heads")
class TwoHeads(Mixer):
    """Torch's own attention. Nothing says that more than two ranks cannot share out its heads."""

    def setup(self):
        hidden = self.spec.hidden_size
        self.qkv = self.add_column("qkv", hidden, 3 * hidden)
        self.out = self.add_row("out", hidden, hidden)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (2 // self.tp_size, 3, -1)).permute(3, 1, 2, 0, 4)
        return self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).permute(2, 0, 1, 3).flatten(2))


@dataclass(frozen=True, kw_only=True)
class OneStageSpec(SublayerSpec):
    cannot_split = ("pp",)


@register_feed_forward("one_stage", OneStageSpec)
class OneStage(FeedForward):
    def forward(self, x):
        return x.tanh()


@dataclass(frozen=True, kw_only=True)
class OneReplicaSpec(SublayerSpec):
    cannot_split = ("dp", "tp", "cp")


@register_feed_forward("one_replica", OneReplicaSpec)
class OneReplica(FeedForward):
    def forward(self, x):
        return x.tanh()


@register_feed_forward("fp32_buffer")
class Fp32Buffer(FeedForward):
    def setup(self):
        hidden = self.spec.hidden_size
        self.register_buffer("gain", torch.ones(1))
        self.up = self.add_column("up", hidden, hidden)
        self.down = self.add_row("down", hidden, hidden)

    def forward(self, x):
        return self.down(self.up(x * self.gain) * self.gain)


@dataclass(frozen=True, kw_only=True)
class PowersSpec(SublayerSpec):
    powers: tuple[int, ...] = option((1,), "The powers of x to add up.")


@register_feed_forward("powers", PowersSpec)
class Powers(FeedForward):
    def forward(self, x):
        return sum(x**power for power in self.spec.powers)
