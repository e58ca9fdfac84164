import pytest
import torch

from megatron_lite.cli.main import main
from megatron_lite.errors import ConfigError
from megatron_lite.training import Engine
from tests import jobs
from tests.jobs import LLAMA, NO_DROPOUT

MUP = "--use-mup --mup-base-hidden-size 32 --mup-base-head-dim 8"
RULES = {
    "adam": "--lr 2e-3",
    "sgd": "--optimizer sgd --lr 0.02",
    "muon": "--optimizer muon --muon-scale-mode unit_rms_norm --muon-fp32-matmul-prec highest --lr 2e-3",
}


def movement(width, flags):
    """How far three steps move the coordinates of each layer's output, and of the logits."""
    sizes = f"--num-layers 2 --hidden-size {width} --ffn-hidden-size {2 * width} --init-method-std 0.1 --clip-grad 0"
    engine = Engine(jobs.job(LLAMA, NO_DROPOUT, sizes, flags, dtype="float32"))
    # A random head adds noise to the logits, which under muP fades as the root of the width. A zero one adds none.
    engine.state.edit_weights(lambda shard: shard.name == "output_layer.weight" and shard.tensor.zero_())
    (model,) = engine.model
    batch = jobs.batch()

    @torch.no_grad()
    def coordinates():
        found = []
        hooks = [layer.register_forward_hook(lambda *call: found.append(call[2])) for layer in model.decoder.layers]
        found.append(model(torch.as_tensor(batch["tokens"])))
        for hook in hooks:
            hook.remove()
        return found

    before = coordinates()
    for _ in range(3):
        engine.train_step(batch)
    return torch.stack([(new - old).abs().mean() for old, new in zip(before, coordinates(), strict=True)])


@pytest.mark.parametrize("rule", RULES)
def test_under_mup_coordinates_move_alike_at_every_width(rule):
    growth = movement(256, f"{RULES[rule]} {MUP}") / movement(32, f"{RULES[rule]} {MUP}")
    assert len(growth) == 3
    assert growth.min() > 1 / 2 and growth.max() < 2, growth


def test_without_mup_they_move_further_the_wider_the_model():
    growth = movement(256, RULES["adam"]) / movement(32, RULES["adam"])
    assert growth.min() > 4, growth


def test_a_mup_model_is_exported_with_its_multipliers_or_refused(tmp_path, capsys):
    transformers = pytest.importorskip("transformers")
    engine = Engine(jobs.job(LLAMA, NO_DROPOUT, "--num-layers 1 --use-mup --mup-base-hidden-size 4", dtype="float32"))
    run = str(engine.save(tmp_path / "run").parent)
    assert not main(["export", run, str(tmp_path / "hf"), "--format", "hf"])
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    tokens = torch.as_tensor(jobs.batch()["tokens"])
    with torch.no_grad():
        torch.testing.assert_close(theirs(tokens).logits, engine.model[0](tokens))
    assert main(["export", run, str(tmp_path / "megatron"), "--format", "megatron"]) == 2
    assert "logit_multiplier" in capsys.readouterr().err


def test_a_base_width_needs_mup():
    with pytest.raises(ConfigError, match="need --use-mup"):
        Engine(jobs.job(LLAMA, "--mup-base-hidden-size 8"))
