"""The head of a reward model: hidden states to one score for each token."""

from __future__ import annotations

import copy

from torch import Tensor

from megatron_lite.architecture.model import HeadSpec
from megatron_lite.comm import autograd
from megatron_lite.config import TransformerConfig
from megatron_lite.errors import ConfigError
from megatron_lite.layout import ParamSpec, Part
from megatron_lite.models.output_layer import OutputLayer
from megatron_lite.tensor_parallel import Scope, ShardedModule
from megatron_lite.tensor_parallel.module import init_rule
from megatron_lite.transformer.moe.logits import router_logits

SCORE_WEIGHT = "score.weight"


class RewardHead(OutputLayer):
    """`[s, b, h] -> [s, b, 1]`, in at least fp32 and on every TP rank. A text's reward is its last token's score.

    It takes the output layer's place, so the model has no logits. Under SP each rank scores its own tokens.
    """

    def __init__(self, config: TransformerConfig, root: Scope) -> None:
        config = copy.copy(config)
        config.perform_initialization = True  # A language model has no values for it.
        ShardedModule.__init__(self, config, root.child("score"))
        self.tp_group = root.context.group("tp")
        self.sequence_parallel = config.sequence_parallel and self.tp_group.size() > 1
        self.vocab_size = config.vocab_size
        self.label_smoothing = 0.0
        self.spec = HeadSpec.of(config)
        part = Part(SCORE_WEIGHT, (1, config.hidden_size), init_rule(config.init_method, config.init_method_std))
        self.weight = self.add_parameter("weight", ParamSpec((part,), partial=self.sequence_parallel))

    def forward(self, hidden: Tensor, gather: bool = True) -> Tensor:
        scores = self._multiplied(router_logits(hidden, self.use("weight")))
        return autograd.gather_from(scores, self.tp_group) if self.sequence_parallel else scores

    def _adapted_weight(self) -> Tensor:
        """Everything that needs logits asks for this."""
        raise no_logits("This")


def no_logits(holder: str) -> ConfigError:
    return ConfigError(
        f"{holder} is a reward model (--reward-head), which scores a text and predicts no tokens. Train it with "
        "--objective reward, export it with --format hf, or use a language model."
    )
