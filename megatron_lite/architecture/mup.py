"""Maximal-update parametrisation (arXiv 2203.03466): the scalings under which one learning rate suits every width."""

from __future__ import annotations

from megatron_lite.architecture.config import TransformerConfig


def width_ratio(model: TransformerConfig) -> float:
    """How many times wider the model is than the one that its settings were tuned on. 1 without muP."""
    if not model.use_mup or model.mup_base_hidden_size is None:
        return 1.0
    return model.hidden_size / model.mup_base_hidden_size


def rebase(model: TransformerConfig, *, ratio: int) -> None:
    """After a change of width: under muP, make `model` so many times wider than its base."""
    if model.use_mup:
        model.mup_base_hidden_size = model.hidden_size // ratio


def hidden_std(model: TransformerConfig) -> float:
    """Of the initial matrices between the embedding and the head."""
    return float(model.init_method_std / width_ratio(model) ** 0.5)


def score_scale(model: TransformerConfig, head_size: int) -> float:
    """Trained queries and keys are correlated, so under muP their product is divided by its length, not by the root."""
    if not model.use_mup:
        return float(head_size**-0.5)
    return float((model.mup_base_head_dim or 1) ** 0.5 / head_size)
