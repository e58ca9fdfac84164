"""A plug-in that uses each way to make a weight, in each place where a careless rule would get its gradient wrong."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

from megatron_lite.plugin import (
    Attention,
    FeedForward,
    Init,
    Mixer,
    SublayerSpec,
    option,
    register_feed_forward,
    register_mixer,
)


@dataclass(frozen=True, kw_only=True)
class ConvolutionSpec(SublayerSpec):
    conv_taps: int = option(3, "Tokens that the convolution sees.", minimum=1)
    ffn_hidden_size: int


@register_mixer("convolution", ConvolutionSpec)
class Convolution(Mixer):
    def setup(self):
        hidden, width = self.spec.hidden_size, self.spec.ffn_hidden_size
        self.shift = nn.Linear(hidden, hidden)
        self.up = self.add_column("up", hidden, width, bias=True)
        self.taps = self.add_weight("taps", (width, 1, self.spec.conv_taps), split=0, init=Init(std=0.5))
        self.norm = self.add_norm("norm", width, split=True)
        self.down = self.add_row("down", width, hidden, bias=True)

    def forward(self, x):
        x = x + self.shift(F.pad(x, (0, 0, 0, 0, 1, 0))[:-1])
        wide = F.pad(self.up(x).permute(1, 2, 0), (self.spec.conv_taps - 1, 0))
        return self.down(self.norm(F.conv1d(wide, self.taps, groups=len(self.taps)).permute(2, 0, 1)))


@register_feed_forward("bilinear")
class Bilinear(FeedForward):
    def setup(self):
        hidden = self.spec.hidden_size
        self.gate = self.add_column("gate", hidden, 2 * hidden)
        self.up = self.add_column("up", hidden, 2 * hidden)
        self.down = self.add_row("down", 2 * hidden, hidden)
        self.sharpness = nn.Parameter(torch.tensor(0.7))
        self.after = self.add_norm("after", hidden)
        self.mix = self.add_weight("mix", (hidden,))

    def forward(self, x):
        # `sharpness` and x each meet both split channels and whole ones.
        wide = (self.sharpness * self.gate(x)).tanh() * self.up(x) * x.mean(-1, keepdim=True)
        return self.after(self.down(wide)) * self.sharpness + self.mix * x


@register_mixer("value_norm")
class ValueNorm(Attention):
    def setup(self):
        self.value_norm = self.add_norm("value_norm", self.spec.head_size)
        self.temperature = self.add_weight("temperature", (self.spec.heads, 1), split=0, init=Init(mean=1.0, std=0.1))
        self.key_shift = nn.Linear(self.spec.hidden_size, self.spec.head_size)

    def before_attention(self, x, q, k, v):
        return q * self.temperature, k + self.key_shift(x).unsqueeze(2), self.value_norm(v)


@dataclass(frozen=True, kw_only=True)
class RunningMeanSpec(SublayerSpec):
    cannot_split = ("cp", "sp")


@register_mixer("running_mean", RunningMeanSpec)
class RunningMean(Mixer):
    def forward(self, x):
        return x.cumsum(0) / torch.arange(1, len(x) + 1, device=x.device).view(-1, 1, 1)
