"""The local halves of cross-entropy on one shard of the vocabulary. The caller combines the shards.

`logits` is contiguous `[n, v_local]`, and `labels` holds `n` global ids in int64. Column 0 is the id
`vocab_start`. Only the first `valid` columns are real; the rest are padding, whose values are ignored.
With a `softcap`, both work on cap * tanh(logits / cap), which they never store. Neither is recorded by autograd.
"""

from torch import Tensor

from megatron_lite.kernels.backend import backend_for
from megatron_lite.kernels.unrecorded import unrecorded


def _check_shapes(logits: Tensor, valid: int, *per_row: Tensor) -> None:
    if logits.dim() != 2 or not logits.is_contiguous():
        raise ValueError("logits must be a contiguous matrix")
    if not 0 <= valid <= logits.shape[1]:
        raise ValueError(f"valid is {valid}, but the logits have {logits.shape[1]} columns")
    for tensor in per_row:
        if tensor.shape != logits.shape[:1]:
            raise ValueError(f"expected one value for each of {len(logits)} rows, not {list(tensor.shape)}")


@unrecorded
def cross_entropy_stats(
    logits: Tensor,
    labels: Tensor,
    vocab_start: int,
    valid: int,
    *,
    with_sum: bool = False,
    softcap: float | None = None,
    with_expectation: bool = False,
) -> Tensor:
    """Three statistics of each row's real columns, as `[3, n]` in at least fp32.

    They are the logsumexp (minus infinity if there is no column), the label's logit (0 if another shard
    has it), and the sum of the logits, which label smoothing needs (0 unless `with_sum`). With
    `with_expectation` the third is instead their mean under this shard's own softmax, which the entropy needs.
    """
    _check_shapes(logits, valid, labels)
    if with_sum and with_expectation:
        raise ValueError("the third statistic is either the sum or the expectation")
    backend = backend_for(logits)
    return backend.cross_entropy_stats(logits, labels, vocab_start, valid, with_sum, softcap, with_expectation)


@unrecorded
def cross_entropy_grad_(
    logits: Tensor,
    labels: Tensor,
    vocab_start: int,
    valid: int,
    logsumexp: Tensor,
    scale: Tensor,
    *,
    hit: float = 1.0,
    spread: float = 0.0,
    softcap: float | None = None,
    softmax_terms: Tensor | None = None,
) -> Tensor:
    """Overwrite `logits` with `scale * (softmax - hit * onehot - spread)`, and its padding with 0.

    `logsumexp` is over the whole vocabulary. It and `scale` have one value for each row. With a `softcap`, the
    result is multiplied by the cap's slope, so it is the gradient of the logits as they were given.

    `softmax_terms` is `[2, n]`: each row's a and b. They add `softmax * (a + b * log softmax)`, which is the form of
    the z-loss's gradient and of the entropy's.
    """
    _check_shapes(logits, valid, labels, logsumexp, scale, *(() if softmax_terms is None else softmax_terms))
    backend = backend_for(logits)
    backend.cross_entropy_grad_(
        logits, labels, vocab_start, valid, logsumexp, scale, hit, spread, softcap, softmax_terms
    )
    return logits
