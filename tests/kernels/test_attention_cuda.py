from dataclasses import replace
from importlib import import_module
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings

from megatron_lite.kernels.attention import Pattern, attention, flash
from megatron_lite.kernels.attention.flash import Flash
from megatron_lite.kernels.attention.varlen import VarlenFlash
from megatron_lite.kernels.attention.whole import as_one_ungrouped_sample
from tests.kernels.test_attention import (
    assert_equal,
    assert_near_oracle,
    each_kind,
    examples,
    make_dropout,
    make_inputs,
    oracle,
    problems,
    run,
    saved_by,
    through,
    unfused,
)

# The CUDA routes, without a GPU


def varlen_model(q, k, v, query_bounds, key_bounds, max_queries, max_keys, probability, causal, **options):
    """What the variable-length flash kernel asks of its arguments, and what it computes."""
    assert q.shape[-1] % 8 == 0 and all(x.stride(-1) == 1 for x in (q, k, v))
    assert query_bounds.dtype == key_bounds.dtype == torch.int32
    assert (query_bounds[-1], key_bounds[-1]) == (len(q), len(k))
    outputs = []
    for queries, keys in zip(pairwise(query_bounds.tolist()), pairwise(key_bounds.tolist()), strict=True):
        parts = q[slice(*queries), None], k[slice(*keys), None], v[slice(*keys), None]
        rows, columns = len(parts[0]), len(parts[1])
        assert 0 < rows <= max_queries and columns <= max_keys
        bottom_right = Pattern(columns, ((columns - rows, columns),), causal, options.get("window_size_left"))
        outputs.append(oracle(*parts, bottom_right, scale=options["scale"]).view(rows, *q.shape[1:]))
    return torch.cat(outputs)


def varlen_model_forward(*arguments, **options):
    out = varlen_model(*arguments[:-1], **options)
    return out, out.sum(-1), torch.empty(2), torch.empty(()), None


def varlen_model_backward(grad, q, k, v, out, lse, *arguments, **options):
    inputs = [x.detach().requires_grad_() for x in (q, k, v)]
    with torch.enable_grad():
        again = varlen_model(*inputs, *arguments[:-2], **options)
    assert_equal((out, lse), (again, again.sum(-1)))
    return torch.autograd.grad(again, inputs, grad)


@settings(max_examples=80)
@given(problems())
def test_the_packed_batch_shows_each_query_the_keys_of_its_pattern(problem):
    pattern, inputs = problem
    actual = run(through(VarlenFlash, flash=Flash(varlen_model_forward, varlen_model_backward)), inputs, pattern)
    assert_equal(actual, run(oracle, inputs, pattern))


@pytest.mark.parametrize(
    ("load", "adapter", "importer"),
    [(flash._load_flash_3, "_fa3", "_fa3_import_module"), (flash._load_flash_4, "_fa4", "_fa4_import_module")],
)
def test_torchs_adapters_for_newer_flash_attentions_take_our_arguments(load, adapter, importer, monkeypatch):
    """They get as far as their own check of the device. The packages themselves need a GPU."""
    module = import_module(f"torch.nn.attention.{adapter}")
    monkeypatch.setattr(module, importer, lambda name: None)
    monkeypatch.setattr(module, "_get_device_major", lambda device: 9)
    monkeypatch.setattr(import_module("torch.nn.attention._fa4"), "_FA4_MODULE_PATH", None)
    pattern = Pattern(8, window=3)
    q, k, v = make_inputs(pattern, size=8, dtype=torch.bfloat16)
    kernel = VarlenFlash(pattern, 1.0, flash=load())
    with pytest.raises(RuntimeError, match="forward unsupported: inputs must be CUDA"):
        kernel.forward(q, k, v)
    with pytest.raises(RuntimeError, match="backward unsupported: inputs must be CUDA"):
        VarlenFlash(Pattern(8), 1.0, flash=load()).backward(q, q, k, v, (q, torch.zeros(4, 16), None, None))


@pytest.mark.parametrize("function", [attention, unfused, through(VarlenFlash, dropout_probability=0.1)])
@each_kind
def test_kernels_run_on_the_meta_device(kind, function):
    pattern = examples(32)[kind]
    inputs = make_inputs(pattern, dtype=torch.bfloat16, device="meta")
    out, *gradients = run(function, inputs, pattern)
    assert out.is_meta and out.shape == inputs[0].flatten(2).shape
    assert [(x.shape, x.dtype) for x in gradients] == [(x.shape, x.dtype) for x in inputs]


@pytest.mark.parametrize("group", [1, 3])
def test_folding_samples_and_groups_into_heads_changes_nothing(group):
    def folded(q, k, v, pattern, *, scale):
        return attention(*as_one_ungrouped_sample(q, k, v), pattern, scale=scale).view(*q.shape[:2], -1)

    pattern = Pattern(8)
    inputs = make_inputs(pattern, group=group)
    assert_equal(run(folded, inputs, pattern), run(oracle, inputs, pattern))


# On a GPU

each_cuda_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])


@pytest.mark.gpu
@pytest.mark.parametrize("size", [3, 64])
@each_cuda_dtype
@each_kind
def test_cuda_kernels_match_a_dense_mask(kind, dtype, size):
    pattern = examples(1100)[kind]
    inputs = make_inputs(pattern, size=size, dtype=dtype, device="cuda")
    if dtype == torch.float64:
        assert_equal(run(attention, inputs, pattern), run(oracle, inputs, pattern))
    else:
        assert_near_oracle(attention, inputs, pattern)


@pytest.mark.gpu
@each_cuda_dtype
@each_kind
def test_cuda_kernels_save_no_scores_and_never_wait_for_the_device(kind, dtype):
    pattern = examples(1024)[kind]
    inputs = make_inputs(pattern, size=64, dtype=dtype, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        out, saved = saved_by(attention, inputs, pattern)
        out.sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert max(x.numel() for x in saved) <= out.numel()


@pytest.mark.gpu
@each_cuda_dtype
@each_kind
def test_cuda_dropout_repeats_for_a_key_and_leaves_the_generator_alone(kind, dtype):
    pattern = examples(256)[kind]
    inputs = make_inputs(pattern, size=64, dtype=dtype, device="cuda")
    state = torch.cuda.get_rng_state()
    first, again, other = (
        run(attention, inputs, pattern, dropout=make_dropout(inputs[0], key))[0] for key in (1, 1, 2)
    )
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(state, torch.cuda.get_rng_state())


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["flash", "fused"])
@each_kind
def test_each_cuda_backend_matches_a_dense_mask(kind, backend):
    pattern = examples(1100)[kind]
    inputs = make_inputs(pattern, size=64, dtype=torch.bfloat16, device="cuda")
    assert_near_oracle(attention, inputs, pattern, backend=backend)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["auto", "flash", "fused"])
def test_cuda_dropout_has_the_probability_that_was_asked_for(backend):
    # Every weight is 1/128, and the values show each one alone. cuDNN would round 0.1 to 2/16.
    q = torch.zeros(128, 4, 16, 128, dtype=torch.bfloat16, device="cuda")
    v = torch.eye(128).to(q)[:, None, None].expand_as(q).contiguous()
    dropout = replace(make_dropout(q), probability=0.1)
    out = attention(q, q, v, Pattern(128, causal=False), scale=1.0, dropout=dropout, backend=backend)
    # FlashAttention resolves it to 1/256.
    assert (out == 0).float().mean().item() == pytest.approx(0.1, abs=0.006)


@pytest.mark.gpu
@pytest.mark.parametrize("torch_is_deterministic", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@each_kind
def test_deterministic_gradients_repeat_bit_for_bit(kind, dtype, torch_is_deterministic, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    pattern = examples(2048)[kind]
    inputs = make_inputs(pattern, size=64, dtype=dtype, device="cuda")
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(torch_is_deterministic)
    try:
        first, again = (run(attention, inputs, pattern, deterministic=True) for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(before)
    assert all(map(torch.equal, first, again))
