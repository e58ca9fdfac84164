import pytest
import torch
import torch.nn.functional as F

from megatron_lite.kernels import cross_entropy_grad_, cross_entropy_stats
from megatron_lite.tensor_parallel import linear_cross_entropy
from megatron_lite.testing import run_ranks


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize(("shards", "width"), [(1, 11), (1, 16), (3, 4), (4, 5)])
def test_shards_combine_into_torchs_cross_entropy(shards, width, smoothing):
    torch.manual_seed(0)
    vocab, labels = 11, torch.arange(11)
    logits = (5 * torch.randn(11, vocab, dtype=torch.float64)).requires_grad_()
    scale = torch.randn(11, dtype=torch.float64)
    expected = F.cross_entropy(logits, labels, reduction="none", label_smoothing=smoothing)
    expected.backward(scale)

    padding = (0, shards * width - vocab)
    padded = F.pad(logits.detach(), padding, value=torch.nan)
    pieces = [
        (padded[:, start : start + width].clone(), labels, start, min(max(vocab - start, 0), width))
        for start in range(0, shards * width, width)
    ]
    stats = torch.stack([cross_entropy_stats(*piece, with_sum=smoothing > 0) for piece in pieces])
    logsumexp, hit, spread = stats[:, 0].logsumexp(0), 1 - smoothing, smoothing / vocab
    loss = logsumexp - hit * stats[:, 1].sum(0) - spread * stats[:, 2].sum(0)
    grads = [cross_entropy_grad_(*piece, logsumexp, scale, hit=hit, spread=spread) for piece in pieces]

    assert all(grad is piece[0] for grad, piece in zip(grads, pieces, strict=True))
    torch.testing.assert_close(loss, expected, rtol=1e-12, atol=1e-12)
    torch.testing.assert_close(torch.cat(grads, 1), F.pad(logits.grad, padding), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize(("ranks", "width"), [(1, 13), (4, 5)])
def test_the_fused_head_caps_its_logits(ranks, width, smoothing, monkeypatch):
    monkeypatch.setattr("megatron_lite.kernels.torch_backend.cross_entropy._CACHED_LOGITS", 26)
    torch.manual_seed(0)
    vocab, cap = 11, 2.5
    hidden = torch.randn(7, 2, 6, dtype=torch.float64, requires_grad=True)
    weight = torch.randn(ranks * width, 6, dtype=torch.float64, requires_grad=True)
    labels, token_weights = torch.randint(vocab, (7, 2)), torch.rand(7, 2, dtype=torch.float64)
    logits = cap * torch.tanh(hidden @ weight[:vocab].T / cap)
    losses = F.cross_entropy(logits.movedim(2, 1), labels, reduction="none", label_smoothing=smoothing)
    grad_hidden, grad_weight = torch.autograd.grad(losses, (hidden, weight), token_weights)

    def rank(group):
        leaves = [x.detach().requires_grad_() for x in (hidden, weight.chunk(ranks)[group.rank()])]
        total, each = linear_cross_entropy(
            *leaves, labels, token_weights, group=group, vocab_size=vocab, label_smoothing=smoothing, softcap=cap
        )
        return each, *torch.autograd.grad(total, leaves)

    for actual, shard in zip(run_ranks(rank, ranks), grad_weight.chunk(ranks), strict=True):
        torch.testing.assert_close(actual, (losses, grad_hidden, shard), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("softcap", [None, 0.7])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_logits_are_computed_in_fp32_and_rounded_once(dtype, softcap):
    logits, labels = torch.randn(4, 50).to(dtype), torch.tensor([0, 7, 47, 60])
    wide = logits.float()
    stats = cross_entropy_stats(logits, labels, 0, 48, with_sum=True, softcap=softcap)
    assert torch.equal(logits.float(), wide)
    torch.testing.assert_close(stats, cross_entropy_stats(wide, labels, 0, 48, with_sum=True, softcap=softcap))
    for tensor in (logits, wide):
        cross_entropy_grad_(tensor, labels, 0, 48, stats[0], torch.ones(4), softcap=softcap)
    assert torch.equal(logits, wide.to(dtype))


def test_logsumexp_survives_huge_and_infinite_logits():
    logits = torch.tensor([[1e30, -1e30, 0], [-torch.inf, 2, -torch.inf], [-torch.inf] * 3])
    stats = cross_entropy_stats(logits, torch.zeros(3, dtype=torch.int64), 0, 3)
    torch.testing.assert_close(stats[0], logits.logsumexp(1))
    assert not stats[2].any()


@pytest.mark.parametrize(
    ("logits", "labels", "valid", "message"),
    [(torch.ones(3, 2).t(), 2, 3, "contiguous"), (torch.ones(2, 3), 2, 4, "valid"), (torch.ones(2, 3), 1, 3, "rows")],
)
def test_shapes_that_would_send_a_kernel_out_of_bounds_are_refused(logits, labels, valid, message):
    with pytest.raises(ValueError, match=message):
        cross_entropy_stats(logits, torch.zeros(labels, dtype=torch.int64), 0, valid)
