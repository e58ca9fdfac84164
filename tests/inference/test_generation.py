import numpy as np
import pytest
import torch

from megatron_lite.errors import UserError
from megatron_lite.inference import Decoder, InferenceModel, KeyValueCache, Sampling, generate
from tests.checkpoints import full_logits, on_models, random_checkpoint
from tests.jobs import GPT, GPT_OSS, LATENT, LLAMA, MOE

TOKENS = torch.randint(101, (15,), generator=torch.Generator().manual_seed(1)).tolist()
MLA = f"{LLAMA} --no-group-query-attention --multi-latent-attention {LATENT}"
SCALED = "--rope-scaling-factor 4 --rope-original-max-position-embeddings 8 --rope-scaling-type"


@pytest.mark.parametrize(
    ("flags", "prompt_length", "sizes"),
    [
        (GPT, 5, {}),
        (GPT, 1, {"tp": 2, "pp": 2}),
        (f"{LLAMA} --qk-layernorm --add-qkv-bias", 5, {"tp": 4}),
        (f"{LLAMA} --window-size 3", 2, {}),
        (f"{LLAMA} --window-size 3", 7, {"pp": 4}),
        (f"{LLAMA} {SCALED} llama3", 5, {}),
        (f"{LLAMA} {SCALED} yarn --rotary-interleaved", 5, {"tp": 2}),
        (MOE, 5, {"tp": 4}),
        (f"{MLA} --q-lora-rank 9 --qk-layernorm --rotary-scaling-factor 4", 5, {"tp": 2}),
        (f"{MLA} --window-size 3 --attn-logit-softcapping 1.5", 1, {}),
        (f"{MOE} --window-size 4 --moe-shared-expert-intermediate-size 8", 7, {"tp": 2, "dp": 2, "ep": 2, "pp": 2}),
        (f"{GPT} --num-experts 4 --max-position-embeddings 15", 3, {"tp": 2, "etp": 1, "ep": 2}),
        (GPT_OSS, 7, {"tp": 4}),
        (f"{LLAMA} --softmax-type off-by-one --attn-logit-softcapping 1 --final-logit-softcapping 2", 3, {"tp": 2}),
    ],
    ids=[
        *("gpt", "tied", "few KV heads", "window", "long prompt", "llama3", "yarn", "MoE"),
        *("MLA", "MLA window", "MoE 4D", "full table", "sinks", "soft caps"),
    ],
)
def test_cached_decoding_equals_the_full_forward(tmp_path, flags, prompt_length, sizes):
    path = random_checkpoint(tmp_path, flags)

    def decode(model):
        decoder = Decoder(model, len(TOKENS))
        return [decoder.feed(TOKENS[:prompt_length]), *(decoder.feed([token]) for token in TOKENS[prompt_length:])]

    found = torch.stack(on_models(path, decode, **sizes)[-1])
    torch.testing.assert_close(found, full_logits(path, TOKENS)[prompt_length - 1 :], rtol=1e-10, atol=1e-10)


def test_a_decoder_takes_an_array_as_it_takes_a_list(tmp_path):
    model = InferenceModel(random_checkpoint(tmp_path, GPT))
    assert torch.equal(Decoder(model, 3).feed(np.array(TOKENS[:3])), Decoder(model, 3).feed(TOKENS[:3]))


@pytest.mark.parametrize("prompt_length", [5, 7, 8])
def test_longrope_starts_afresh_when_the_text_outgrows_the_original_length(tmp_path, prompt_length):
    """Experts pad a pass to a multiple of TP, which must not count as text."""
    factors = "--longrope-short-factors 1.5 2 --longrope-long-factors 3 7"
    path = random_checkpoint(tmp_path, f"{MOE} {SCALED} longrope {factors} --rope-original-max-position-embeddings 7")

    def decode(model):
        decoder = Decoder(model, 10)
        return [decoder.feed(TOKENS[:prompt_length]), *(decoder.feed([token]) for token in TOKENS[prompt_length:10])]

    expected = [full_logits(path, TOKENS[:length])[-1] for length in range(prompt_length, 11)]
    torch.testing.assert_close(on_models(path, decode, tp=2, pp=2)[-1], expected, rtol=1e-10, atol=1e-10)


def test_a_seed_gives_the_same_tokens_on_every_rank_of_every_layout(tmp_path):
    path = random_checkpoint(tmp_path, MOE)

    def sampled(seed, **sizes):
        sampling = Sampling(1.5, 0.9, seed)
        return on_models(path, lambda model: list(generate(model, TOKENS[:3], 8, sampling)), "float32", **sizes)

    (expected,) = sampled(7)
    for sizes in ({"tp": 2, "pp": 2}, {"dp": 2, "ep": 2}):
        assert all(tokens == expected for tokens in sampled(7, **sizes))
    assert sampled(8) != [expected]


@pytest.mark.parametrize(("tp", "known"), [(1, None), (2, None), (4, None), (2, 40)])
def test_padding_and_ids_beyond_the_tokenizer_are_never_sampled(tmp_path, tp, known):
    path = random_checkpoint(tmp_path, LLAMA, "--num-layers 1")
    uniform = Sampling(temperature=1e6)
    tokens = on_models(path, lambda model: list(generate(model, [1], 20, uniform, vocab_size=known)), tp=tp)[0]
    assert (known or 101) / 2 < max(tokens) < (known or 101)


def test_generation_ends_with_the_first_stop_token(tmp_path):
    model = InferenceModel(random_checkpoint(tmp_path, LLAMA))
    free = list(generate(model, TOKENS, 8, Sampling(2.0)))
    assert list(generate(model, TOKENS, 8, Sampling(2.0), stop_tokens={free[3]})) == free[: free.index(free[3]) + 1]


def test_generation_uses_the_whole_position_table_and_no_more(tmp_path):
    model = InferenceModel(random_checkpoint(tmp_path, GPT, "--max-position-embeddings 12"))
    assert len(list(generate(model, TOKENS[:10], 50))) == 3
    assert list(generate(model, TOKENS[:1], 0)) == []
    with pytest.raises(UserError, match="position table ends at 12"):
        next(generate(model, TOKENS, 1))


def test_a_cache_that_cannot_fit_is_refused(tmp_path):
    with pytest.raises(UserError, match="Lower --max-new-tokens"):
        next(generate(InferenceModel(random_checkpoint(tmp_path, LLAMA)), [1], 10**14))


def test_a_window_bounds_the_cache():
    assert KeyValueCache(10**9, window=3).slots == 4


def test_logits_that_are_not_finite_stop_every_rank(tmp_path):
    path = random_checkpoint(tmp_path, LLAMA, edit=lambda name, tensor: "final" in name and tensor.fill_(torch.nan))

    def attempt(model):
        with pytest.raises(UserError, match="not finite"):
            next(generate(model, [1], 1))

    on_models(path, attempt, pp=2)


def test_a_model_for_inference_has_no_gradients_and_computes_in_fp32_on_a_cpu(tmp_path):
    model = InferenceModel(random_checkpoint(tmp_path, GPT))
    assert {(weight.requires_grad, weight.grad, weight.dtype) for weight in model.chunk.parameters()} == {
        (False, None, torch.float32)
    }


def test_sampling_follows_the_tempered_distribution_within_the_nucleus():
    shares = torch.tensor([0.1, 0.5, 0.05, 0.3, 0.05])
    sampling = Sampling(temperature=2.0, top_p=0.85)
    counts = torch.stack([sampling.choose(2 * shares.log(), step) for step in range(3000)]).bincount(minlength=5)
    assert counts[2] == counts[4] == 0
    torch.testing.assert_close(counts / 3000, torch.tensor([1, 5, 0, 3, 0]) / 9, rtol=0, atol=0.03)


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(1e-300), Sampling(1.0, 1e-9)])
def test_the_coldest_settings_are_greedy(sampling):
    assert {int(sampling.choose(torch.tensor([1.0, 3.0, 2.9]), step)) for step in range(20)} == {1}
