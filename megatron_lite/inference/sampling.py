"""Chooses a token from logits."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_lite import rng
from megatron_lite.errors import ConfigError


@dataclass(frozen=True)
class Sampling:
    """How a token is chosen.

    Attributes:
        temperature: Divides the logits. 0 is greedy.
        top_p: Keep the fewest likeliest tokens that have this much probability.
        seed: One seed gives one text, under any layout.
    """

    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 1234

    def __post_init__(self) -> None:
        for flag, value in (("--temperature", self.temperature), ("--top-p", self.top_p)):
            if not hasattr(value, "__float__"):
                raise ConfigError(f"{flag} is {value!r}, but it must be a number.")
        if not 0 <= self.temperature < math.inf:
            raise ConfigError(f"--temperature is {self.temperature:g}, but it must be 0 (greedy) or a positive number.")
        if not 0 < self.top_p <= 1:
            raise ConfigError(f"--top-p is {self.top_p:g}, but it must be above 0 and at most 1.")

    def choose(self, logits: Tensor, step: int) -> Tensor:
        """`[V] ->` the token, on the device.

        It takes the largest of the scores plus Gumbel noise, which is a draw from their softmax. The noise
        depends only on the seed, the step and the token. So the rounding that differs between layouts
        changes the choice only if the two best are all but equal.
        """
        if self.temperature == 0:
            return logits.argmax()
        scores = self._scores(logits)
        generator = torch.Generator().manual_seed(rng.derive_key(self.seed, "sampling", step))
        uniform = torch.rand(len(scores), generator=generator, dtype=torch.float64).to(scores.device)
        return (scores - (-uniform.log()).log()).argmax()

    def choose_by_draws(self, logits: Tensor, draws: Tensor) -> Tensor:
        """`[b, V] -> [b]`: each row's token at which the summed probability reaches 1 minus its uniform draw.

        For a batch, noise for every token would cost more than the model's pass.
        """
        if self.temperature == 0:
            return logits.argmax(1)
        sums = self._scores(logits).exp_().cumsum_(1)
        # A level above 0 and at most the total never lands on a token that has no probability.
        levels = (1 - draws.unsqueeze(1)).clamp(min=2**-53) * sums[:, -1:]
        return torch.searchsorted(sums, levels).squeeze(1)

    def _scores(self, logits: Tensor) -> Tensor:
        """In float64, with a largest of 0, and -inf beyond `top_p`."""
        scores = (logits.double() - logits.amax(-1, keepdim=True)) / self.temperature
        if self.top_p == 1:
            return scores
        shares, order = scores.softmax(-1).sort(descending=True, stable=True)
        beyond = shares.cumsum(-1) - shares >= self.top_p
        return scores.masked_fill(torch.empty_like(beyond).scatter_(-1, order, beyond), -torch.inf)
