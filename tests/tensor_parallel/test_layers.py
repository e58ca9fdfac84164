"""The layers as a Megatron-LM script calls them, outside the engine, against plain torch."""

import copy

import pytest
import torch
import torch.nn.functional as F

from megatron_lite import TransformerConfig, parallel_state
from megatron_lite.comm import FakeProcessGroup
from megatron_lite.errors import ConfigError
from megatron_lite.sizing.memory import LiveBytes
from megatron_lite.tensor_parallel import (
    ColumnParallelLinear,
    RowParallelLinear,
    VocabParallelEmbedding,
    linear_cross_entropy,
    vocab_parallel_cross_entropy,
)
from megatron_lite.testing import run_ranks


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-11)


def config(**settings):
    return TransformerConfig(params_dtype=torch.float64, use_cpu_initialization=True, **settings)


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(sum(shape)))


def on_tensor_ranks(size, function):
    def rank(world):
        parallel_state.initialize_model_parallel(size)
        torch.manual_seed(0)
        function(world.rank())

    run_ranks(rank, size)


def fill(values):
    return lambda weight: weight.copy_(values)


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_column_then_row_gives_the_output_and_gradients_of_two_linears(sequence_parallel):
    x, first, second, first_bias, second_bias = leaves = [
        randn(*shape).requires_grad_() for shape in [(8, 2, 6), (12, 6), (5, 12), (12,), (5,)]
    ]
    expected = F.linear(F.linear(x, first, first_bias).tanh(), second, second_bias)
    grads = torch.autograd.grad(expected, leaves, randn(8, 2, 5))

    def check(rank):
        def tokens(tensor):
            return tensor.chunk(4)[rank] if sequence_parallel else tensor

        settings = config(sequence_parallel=sequence_parallel)
        column = ColumnParallelLinear(6, 12, config=settings, init_method=fill(first))
        row = RowParallelLinear(12, 5, config=settings, init_method=fill(second), input_is_parallel=True)
        column.bias.data, row.bias.data = first_bias.data.chunk(4)[rank], second_bias.data
        mine = tokens(x).detach().requires_grad_()
        output, bias = row(column(mine)[0].tanh())
        output.backward(tokens(randn(8, 2, 5)))
        assert bias is None
        close(output, tokens(expected))
        close(mine.grad, tokens(grads[0]))
        close([column.weight.grad, row.weight.grad], [grads[1].chunk(4)[rank], grads[2].chunk(4, 1)[rank]])
        close([column.bias.grad, row.bias.grad], [grads[3].chunk(4)[rank], grads[4]])

    on_tensor_ranks(4, check)


@pytest.mark.parametrize("stride", [1, 2])
def test_gathered_outputs_and_scattered_inputs_do_not_depend_on_the_layout(stride):
    def run():
        column = ColumnParallelLinear(6, 8, config=config(), gather_output=True, stride=stride)
        row = RowParallelLinear(8, 3, config=config(), init_method=torch.nn.init.xavier_normal_, skip_bias_add=True)
        x = randn(4, 2, 6).requires_grad_()
        wide, _ = column(x)
        output, bias = row(wide)
        assert bias is row.bias
        return wide, output, torch.autograd.grad(output.square().sum(), x)[0]

    torch.manual_seed(0)
    expected = run()
    on_tensor_ranks(2, lambda _: close(run(), expected))


@pytest.mark.parametrize("scatter", [False, True])
def test_an_embedding_whose_size_does_not_divide_matches_torch(scatter):
    table, ids = randn(101, 6).requires_grad_(), torch.tensor([[0, 100, 26, 25], [51, 52, 100, 78]])
    expected = F.embedding(ids, table)
    expected.square().sum().backward()

    def check(rank):
        layer = VocabParallelEmbedding(
            101, 6, config=config(), init_method=fill(table), reduce_scatter_embeddings=scatter
        )
        output = layer(ids)
        output.square().sum().backward()
        close(output, expected.transpose(0, 1).chunk(4)[rank] if scatter else expected)
        close(layer.weight.grad, F.pad(table.grad, (0, 0, 0, 3)).chunk(4)[rank])

    on_tensor_ranks(4, check)


def test_an_id_beyond_the_vocabulary_does_not_read_as_zeros():
    layer = VocabParallelEmbedding(10, 4, config=config(), tp_group=FakeProcessGroup(0, 2))
    with pytest.raises(RuntimeError, match="outside the vocabulary of 10"):
        layer(torch.tensor([[10]]))


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("width", [26, 64], ids=["little padding", "ranks of padding alone"])
def test_cross_entropy_at_tp4_is_plain_cross_entropy(smoothing, width):
    logits, target = (5 * randn(3, 2, 101)).requires_grad_(), torch.tensor([[0, 100], [26, -100], [63, 64]])
    expected = F.cross_entropy(logits.movedim(2, 1), target, reduction="none", label_smoothing=smoothing)
    expected.backward(randn(3, 2))

    def check(rank):
        def shard(tensor, padding):
            return F.pad(tensor.detach(), (0, 4 * width - 101), value=padding).chunk(4, -1)[rank]

        mine = shard(logits, 50.0).requires_grad_()
        loss = vocab_parallel_cross_entropy(mine, target, smoothing, vocab_size=101)
        loss.backward(randn(3, 2))
        close((loss, mine.grad), (expected, shard(logits.grad, 0.0)))

    on_tensor_ranks(4, check)


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_the_fused_head_at_tp4_is_a_linear_and_a_smoothed_cross_entropy(sequence_parallel):
    hidden, weight = randn(4, 3, 6).requires_grad_(), randn(101, 6).requires_grad_()
    labels, weights = torch.arange(12).view(4, 3) * 9, randn(4, 3)
    losses = F.cross_entropy((hidden @ weight.t()).movedim(2, 1), labels, reduction="none", label_smoothing=0.1)
    (3 * (losses * weights).sum()).backward()

    def check(rank):
        def split(x, w):
            return x.chunk(4)[rank] if sequence_parallel else x, F.pad(w, (0, 0, 0, 27)).chunk(4)[rank]

        x, w = (tensor.detach().requires_grad_() for tensor in split(hidden, weight))
        options = {"vocab_size": 101, "sequence_parallel": sequence_parallel, "label_smoothing": 0.1}
        total, each = linear_cross_entropy(x, w, labels, weights, group=parallel_state.get_world(), **options)
        (3 * total).backward()
        close((each, x.grad, w.grad), (losses, *split(hidden.grad, weight.grad)))

    on_tensor_ranks(4, check)


def test_the_fused_head_never_holds_all_the_logits():
    tokens, vocabulary = 4096, 8192
    hidden, weight = torch.ones(tokens, 1, 8, requires_grad=True), torch.ones(vocabulary, 8, requires_grad=True)
    labels, weights = torch.zeros(tokens, 1, dtype=torch.long), torch.ones(tokens, 1)
    with LiveBytes() as live:
        linear_cross_entropy(hidden, weight, labels, weights, group=FakeProcessGroup(), vocab_size=vocabulary)[
            0
        ].backward()
    assert live.peak < tokens * vocabulary * 4 / 7


def test_shards_on_fake_groups_are_slices_of_the_one_process_weight():
    def weight(group):
        torch.manual_seed(3)
        return ColumnParallelLinear(5, 12, config=config(), tp_group=group).weight

    assert torch.equal(torch.cat([weight(FakeProcessGroup(rank, 3)) for rank in range(3)]), weight(None))


def test_a_layer_keeps_its_specs_through_deepcopy_and_to_empty():
    layer = RowParallelLinear(8, 3, config=config(), tp_group=FakeProcessGroup(1, 2))
    twin = copy.deepcopy(layer).to_empty(device="cpu")
    twin.reset_parameters()
    assert torch.equal(twin.weight, layer.weight)


def test_a_size_that_does_not_divide_is_refused():
    with pytest.raises(ConfigError, match="3 tensor-parallel ranks cannot split its 8"):
        ColumnParallelLinear(4, 8, config=config(), tp_group=FakeProcessGroup(0, 3))
