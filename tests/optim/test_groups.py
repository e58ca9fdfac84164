import shlex
from fnmatch import fnmatchcase

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.config import flops_per_token, parse_job
from megatron_lite.config.param_groups import parse_param_groups
from megatron_lite.errors import CheckpointError, ConfigError
from megatron_lite.models.frozen_flops import frozen_flops_per_token
from megatron_lite.resolution.globs import check_globs
from megatron_lite.resolution.resolve import resolve_job
from megatron_lite.testing import assert_matches_single_process, run_ranks
from megatron_lite.testing.selfcheck import selfcheck
from megatron_lite.training import Engine
from tests import jobs
from tests.jobs import GPT, LLAMA, MOE, ZERO, ZERO_2, ZERO_3, layout

SMALL = "--num-layers 2 --clip-grad 0"


def matches(name, *globs):
    return any(fnmatchcase(name, glob) for glob in globs)


def step_both(engine, oracle, weights, seed):
    result = engine.compute_gradients(jobs.batch(seed=seed))
    gradients = engine.gradients()
    for name, weight in weights.items():
        weight.grad = gradients.get(name)
    oracle.step()
    engine.apply_gradients(result)
    return result, gradients


def test_groups_and_freezing_equal_torchs_adamw():
    frozen = ("*.key.*", "*.experts.1.*", "embedding.*")
    groups = "--param-group decoder.layers.1.* lr_scale=0.5 weight_decay=0.2 --param-group *.query.* lr_scale=3"
    engine = Engine(jobs.job(MOE, SMALL, groups, "--freeze", *frozen[:2], "--freeze", frozen[2]))
    weights = engine.weights()
    settings = [
        {
            "params": [weight],
            "lr": 0.01 * (3 if "query" in name else 0.5 if "layers.1." in name else 1),
            "weight_decay": 0.2 if "layers.1." in name else 0.01 * (weight.dim() > 1),
        }
        for name, weight in weights.items()
    ]
    oracle = torch.optim.AdamW(settings)
    for seed in range(2):
        result, gradients = step_both(engine, oracle, weights, seed)
    assert gradients.keys() == {name for name in weights if not matches(name, *frozen)}
    assert result.grad_norm == pytest.approx(float(torch.cat([g.flatten() for g in gradients.values()]).norm()))
    assert {shard.name.split(".", 2)[2] for shard in engine.state.moments()} == gradients.keys()
    torch.testing.assert_close(engine.weights(), weights, rtol=0, atol=1e-14)


def test_a_frozen_parameter_has_no_gradient_buffer_and_no_state():
    engine = Engine(jobs.job(LLAMA, "--freeze embedding.* decoder.layers.* output_layer.*"))
    _, gradients, state = engine.state.bytes_held()
    # What is left is one norm, padded to 64 elements.
    assert (gradients, state) == (64 * 8, 2 * 64 * 8)


@pytest.mark.parametrize(
    ("flags", "ranks"),
    [
        (f"{GPT} {layout(pp=3)} {ZERO_3} --freeze embedding.* decoder.layers.[01].* *.query.weight", 6),
        (f"{GPT} {layout(pp=2, tp=2, sp=True)} {ZERO_2} --num-layers 2 --freeze decoder.layers.1.* *final* emb*", 8),
        (f"{MOE} {layout(ep=2)} {ZERO} --num-layers 2 --optimizer muon --freeze *.experts.[01].* *.value.*", 4),
    ],
    ids=["first stages", "last stage", "one rank's experts"],
)
def test_freezing_is_the_same_in_any_layout(flags, ranks):
    assert_matches_single_process(f"{flags} --param-group *.linear_proj.* lr_scale=0.3", ranks, steps=2)


def test_a_recompute_that_ends_at_the_shared_expert_leaves_no_tokens_in_flight():
    frozen = "embedding.* *norm* *attention* *.router.* *.mlp.experts.*"
    shared = "--moe-shared-expert-intermediate-size 8 --recompute-granularity full"
    assert_matches_single_process(f"{MOE} {layout(ep=2)} --num-layers 1 {shared} --freeze {frozen}", 2, steps=1)


def test_a_thawed_weight_starts_adam_afresh_and_a_newly_frozen_one_stays(tmp_path, capsys):
    engine = Engine(jobs.job(LLAMA, SMALL, "--weight-decay 0 --freeze *.key.* output_layer.*"))
    weights = engine.weights()
    oracle = torch.optim.AdamW(weights.values(), lr=0.01, weight_decay=0)
    for seed in range(2):
        step_both(engine, oracle, weights, seed)
    engine.save(tmp_path)

    later = f"--weight-decay 0 --freeze *.up.* --load {tmp_path}"
    engine = Engine(jobs.job(LLAMA, SMALL, later))
    said = capsys.readouterr().err
    assert "No longer frozen" in said and "Now frozen" in said
    step_both(engine, oracle, weights, seed=2)
    engine.save(tmp_path)
    step_both(engine, oracle, weights, seed=3)
    torch.testing.assert_close(engine.weights(), weights, rtol=0, atol=1e-14)

    def go_on(resumed):
        resumed.train_step(jobs.batch(seed=3))
        return resumed.weights()

    elsewhere = jobs.on_engines(jobs.job(LLAMA, SMALL, later, ZERO_3), go_on, 2)[0]
    torch.testing.assert_close(elsewhere, weights, rtol=0, atol=1e-10)


def test_a_weight_cannot_change_its_rule_unnoticed(tmp_path):
    Engine(jobs.job(LLAMA, SMALL, "--optimizer muon")).save(tmp_path)
    with pytest.raises(CheckpointError, match=r"another update rule for .*key.*--no-load-optim"):
        Engine(jobs.job(LLAMA, SMALL, f"--optimizer muon --param-group *.key.* optimizer=adam --load {tmp_path}"))


def test_a_custom_head_can_be_all_that_trains():
    def build(config):
        return torch.nn.Linear(config.hidden_size, 101)

    def loss(logits, batch):
        return torch.nn.functional.cross_entropy(logits.transpose(1, 2), batch["labels"], reduction="none")

    flags = "--freeze embedding.* decoder.* --param-group head.* lr_scale=2"
    engine = Engine(jobs.job(LLAMA, SMALL, flags), head=build, loss=loss)
    engine.compute_gradients(jobs.batch())
    assert engine.gradients().keys() == {"head.weight", "head.bias"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--freeze decoder.layers.9.*", "matches no parameter"),
        ("--freeze head.*", "matches no parameter"),
        ("--freeze decoder.layers.[0-15].*", r"single digit.*layers.\[0-9\].*layers.1\[0-5\]"),
        ("--param-group decoder.layers.[10,11].* lr_scale=2", r"single digit.*layers.1\[01\]"),
        ("--freeze output_layer.*", "tied to the embedding"),
        ("--freeze *", "no parameter to train"),
        ("--param-group query lr_scale=2", "must match a whole name"),
        ("--param-group *.bias", "sets nothing"),
        ("--param-group lr_scale=2", "no glob before"),
        ("--param-group *.bias lr=2", "cannot set lr=2"),
        ("--param-group *.bias lr_scale=nan", "finite number"),
        ("--param-group *.bias lr_scale=1 lr_scale=2", "twice"),
        ("--param-group *.bias optimizer=adam --optimizer sgd", "such as Muon"),
    ],
)
def test_a_mistake_is_named(flags, message):
    with pytest.raises(ConfigError, match=message):
        Engine(jobs.job(GPT, SMALL, flags))


@pytest.mark.parametrize(
    ("numbers", "meant"), [("8-21", range(8, 22)), ("0-2,5,19-20", [0, 1, 2, 5, 19, 20]), ("99-101", [99, 100, 101])]
)
def test_the_globs_offered_for_long_numbers_match_just_those(numbers, meant):
    with pytest.raises(ConfigError) as refusal:
        check_globs(jobs.job(LLAMA, f"--freeze *.layers.[{numbers}].*"))
    offered = shlex.split(str(refusal.value).partition("each ten: ")[2].removesuffix("."))
    assert [n for n in range(200) if matches(f"decoder.layers.{n}.weight", *offered)] == list(meant)


@pytest.mark.parametrize("digits", ["[01]", "[0-2]", "[0,2]", "[02-4]", "[0-13-4]"])
def test_a_choice_of_digits_is_an_ordinary_glob(digits):
    assert check_globs(jobs.job(LLAMA, f"--freeze *.layers.{digits}.*")) == []


def test_what_never_trains_is_not_announced_as_thawed(tmp_path, capsys):
    flags = f"{MOE} {SMALL} --moe-router-enable-expert-bias --lora-rank 1 --lora-target-modules linear_proj"
    Engine(jobs.job(flags, "--freeze decoder.layers.0.*")).save(tmp_path)
    engine = Engine(jobs.job(flags, f"--load {tmp_path}"))
    adapters = [f"decoder.layers.0.self_attention.linear_proj.lora_{half}.weight" for half in "ab"]
    assert f"fresh optimizer state: {', '.join(adapters)}." in capsys.readouterr().err
    assert list(engine.optimizer.first_steps) == adapters


@pytest.mark.parametrize(
    ("flags", "notice"),
    [("--use-mup", "scales no rate"), (f"{ZERO_3} --num-distributed-optimizer-instances 4", "nothing is sharded")],
)
def test_a_setting_that_comes_to_nothing_is_reported(flags, notice):
    resolved = resolve_job(parse_job(f"{LLAMA} {flags}".split()), 4, choose_layout=None)
    assert any(notice in line for line in resolved.notices)


def test_groups_can_be_listed_in_yaml(tmp_path):
    path = tmp_path / "job.yaml"
    path.write_text("freeze: ['embedding.*']\nparam-group:\n- '*.a lr_scale=2 weight_decay=0'\n- '*.b lr_scale=1e-1'\n")
    settings = parse_job(["--config", str(path)]).job.optimizer
    assert settings.freeze == ("embedding.*",)
    assert parse_param_groups(settings.param_group) == [
        ("*.a", {"lr_scale": 2, "weight_decay": 0}),
        ("*.b", {"lr_scale": 0.1}),
    ]


@given(st.lists(st.sampled_from(["*", "a", "=", "lr_scale=", "weight_decay=", "1", "-", "inf", " "])).map("".join))
def test_any_text_gives_groups_or_one_error(text):
    try:
        groups = parse_param_groups([text])
    except ConfigError:
        return
    assert sum(1 + len(group.settings) for group in groups) == len(text.split())


def test_frozen_weights_count_no_gradient_of_their_own():
    job = jobs.job(MOE, "--freeze *")
    lora = jobs.job(MOE, "--lora-rank 1")
    lora.model.lora_target_modules = ()
    assert flops_per_token(job.model, 16) - frozen_flops_per_token(job) == flops_per_token(lora.model, 16)


def test_selfcheck_keeps_the_rule_the_groups_and_mup():
    flags = f"""{LLAMA} {layout(tp=2)} --num-layers 2 --optimizer muon --freeze *.key.* --use-mup
        --mup-base-hidden-size 8 --param-group *.up.* lr_scale=2"""
    verdict = run_ranks(lambda world: selfcheck(flags, world, lambda _: None), 2)[0]
    assert not verdict.failures


def test_selfcheck_trains_layers_though_shrinking_leaves_only_frozen_ones(monkeypatch):
    frozen = []
    compute_gradients = Engine.compute_gradients

    def note(engine, batch):
        frozen.append(engine.job.optimizer.freeze)
        return compute_gradients(engine, batch)

    monkeypatch.setattr(Engine, "compute_gradients", note)
    flags = "--preset llama3-8b --freeze embedding.* decoder.layers.[0-9].* *.key.*"
    verdict = run_ranks(lambda world: selfcheck(flags, world, lambda _: None), 1)[0]
    assert verdict.shrunk
    assert set(frozen) == {("embedding.*", "*.key.*")}


def test_the_norms_of_queries_and_keys_can_be_decayed():
    def stepped(flags):
        engine = Engine(jobs.job(GPT, SMALL, "--qk-layernorm --weight-decay 0.5", flags))
        engine.train_step(jobs.batch())
        return engine.weights()

    plain, decayed = stepped(""), stepped("--apply-wd-to-qk-layernorm")
    for name, weight in plain.items():
        # The scales start at 1, and the rate is 0.01.
        decay = 0.005 if matches(name, "*.[qk]_layernorm.weight") else 0.0
        torch.testing.assert_close(decayed[name], weight - decay, rtol=0, atol=1e-12)
