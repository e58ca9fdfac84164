"""The sizes that one rank works with in one micro-batch, whatever its layers are."""

from __future__ import annotations

from dataclasses import dataclass

from megatron_lite.architecture.sublayer import NormSpec
from megatron_lite.config import TransformerConfig
from megatron_lite.planner.activations import EXPERT_LOAD_ALLOWED

_ITEMSIZES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}


@dataclass(frozen=True, kw_only=True)
class Shapes:
    """`model` has the parallel sizes, but for the pipeline's.

    Attributes:
        tokens: In the rank's part of a micro-batch.
        stream: Those of them that its residual stream holds: all, or under SP 1/tp.
        size, residual_size, precise_size: Bytes of an activation, of the stream's, and of a statistic.
    """

    model: TransformerConfig
    device: str
    seq_length: int
    batch: int
    tp: int
    tokens: int
    stream: int
    size: int
    residual_size: int
    precise_size: int

    @classmethod
    def of(cls, model: TransformerConfig, seq_length: int, batch: int, device: str) -> Shapes:
        tp = model.tensor_model_parallel_size
        size = _ITEMSIZES[model.dtype_name]
        tokens = batch * seq_length // model.context_parallel_size
        return cls(
            model=model,
            device=device,
            seq_length=seq_length,
            batch=batch,
            tp=tp,
            tokens=tokens,
            stream=tokens // tp if model.sequence_parallel else tokens,
            size=size,
            residual_size=max(size, 4) if model.fp32_residual_connection else size,
            precise_size=max(size, 4),
        )

    @property
    def vocabulary(self) -> int:
        unit = self.model.make_vocab_size_divisible_by
        return -(-self.model.vocab_size // (unit * self.tp)) * unit

    @property
    def message_bytes(self) -> int:
        """Of what passes between layers, and so between stages."""
        return self.stream * self.model.hidden_size * self.residual_size

    @property
    def input_bytes(self) -> int:
        """Of what a sublayer takes, and of what it gives."""
        return self.stream * self.model.hidden_size * self.size

    @property
    def whole_bytes(self) -> int:
        """As `input_bytes`, once SP has gathered it."""
        return self.tokens * self.model.hidden_size * self.size

    @property
    def expert_load(self) -> float:
        """How many times their share of the rows a rank's experts may get."""
        return EXPERT_LOAD_ALLOWED if self.model.expert_model_parallel_size > 1 else 1

    def statistics_bytes(self, norm: NormSpec, rows: int) -> int:
        """What a norm saves beside its input."""
        return rows * self.precise_size * (1 if norm.rms else 2)
