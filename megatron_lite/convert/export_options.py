"""The choices that a user has in an export."""

from __future__ import annotations

from dataclasses import dataclass

FLOAT_DTYPES = ("float32", "float16", "bfloat16")


@dataclass(frozen=True)
class ExportOptions:
    """What the user asked of an export. None leaves the choice to the format.

    Attributes:
        dtype: float32, float16 or bfloat16; for GGUF also q8_0.
        tensor_model_parallel_size: For TurboMind, the ranks to split the weights for. Default: 1.
        turbomind_layout: "A" (the default) or "B".
        max_shard_bytes: For Hugging Face, the most weights in one file. Default: 5 GB.
    """

    dtype: str | None = None
    tensor_model_parallel_size: int | None = None
    turbomind_layout: str | None = None
    max_shard_bytes: int | None = None
