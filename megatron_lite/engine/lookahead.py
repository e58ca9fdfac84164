"""The tokens and targets of multi-token prediction: a batch's own, from further along each document."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np


def look_ahead(
    arrays: Mapping[str, np.ndarray], depths: int, *, padding_starts: np.ndarray, document_ids: np.ndarray | None
) -> dict[str, np.ndarray]:
    """At place i, depth d gets the token, the label and the loss mask of place i + d.

    Where that lies in another document, in the padding or beyond the sample, all three are 0. So a document is treated
    alike whatever follows it. Give whole samples: the last places of a CP rank's runs look into another rank's.

    Args:
        arrays: `tokens`, `labels` and `loss_mask`, each `[samples, s]`.
        depths: The first looks one place ahead.
        padding_starts: `[samples]`.
        document_ids: `[samples, s]`. Each change starts a document.

    Returns:
        The three arrays, each `[samples, depths, s]`.
    """
    length = arrays["tokens"].shape[1]
    later = np.arange(1, depths + 1)[:, None] + np.arange(length)
    inside = later < padding_starts[:, None, None]
    later = np.minimum(later, length - 1)
    if document_ids is not None:
        # Numbered anew, since a user's ids may come back after a short document.
        numbers = np.cumsum(np.diff(document_ids, prepend=document_ids[:, :1]) != 0, axis=1)
        inside &= numbers[:, later] == numbers[:, None]
    return {key: arrays[key][:, later] * inside for key in ("tokens", "labels", "loss_mask")}
