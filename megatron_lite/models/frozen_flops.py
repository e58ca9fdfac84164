"""The arithmetic that `--freeze` takes out of what MFU counts."""

from __future__ import annotations

import math

from megatron_lite.architecture.model import HeadSpec
from megatron_lite.config import JobConfig
from megatron_lite.models.freezing import is_frozen, logical_names
from megatron_lite.models.inventory import trainable_specs


def frozen_flops_per_token(job: JobConfig) -> int:
    """Those of the frozen matrices' own gradients: 2 for each weight that a token meets."""
    model = job.model
    globs = job.optimizer.freeze
    head = "embedding.word_embeddings." if HeadSpec.of(model).tied else "output_layer."
    total = 0.0
    for spec in trainable_specs(model) if globs else ():
        for name, part in zip(logical_names(spec), spec.parts * (spec.experts or 1), strict=True):
            if len(part.shape) != 2 or not is_frozen(name, globs):
                continue
            uses = model.moe_router_topk / spec.experts if spec.experts else 1
            if name.startswith(head):
                uses = 1 + (model.mtp_num_layers or 0)
            elif name.startswith("embedding."):  # A lookup has no product.
                uses = 0
            total += 2 * uses * math.prod(part.shape)
    return round(total)
