"""A family's model trains and generates here as it does in `transformers`.

The gradients are matched up by the family's table. Equal logits, in test_families.py, show that the table is right.
"""

import functools

import pytest
import torch
import torch.nn.functional as F
import transformers

from megatron_lite.convert.huggingface import open_source
from megatron_lite.convert.huggingface.families import all_families
from megatron_lite.convert.importing import import_checkpoint
from megatron_lite.inference import InferenceModel, generate
from megatron_lite.layout import Box
from megatron_lite.testing import run_ranks
from megatron_lite.training import Engine
from tests import jobs
from tests.convert.huggingface import hf_models as hf

# tests/models/test_against_transformers.py has the common families.
NAMES = [name for name, (family, _) in hf.MODELS.items() if not all_families()[family].common]
NAMES += ["qwen3 listed windows"]
BATCH = {key: torch.as_tensor(ids) for key, ids in jobs.batch(size=2, length=24).items()}
RUN = "--seq-length 24 --micro-batch-size 1 --global-batch-size 2 --make-vocab-size-divisible-by 2 --lr 1e-2"


@pytest.fixture(scope="module")
def oracle(tmp_path_factory):
    @functools.cache
    def make(name):
        folder = tmp_path_factory.mktemp("family")
        hf.random_model(name).save_pretrained(folder / "source")
        model = transformers.AutoModelForCausalLM.from_pretrained(
            folder / "source", dtype=torch.float64, attn_implementation="eager", experts_implementation="eager"
        )
        model.double()  # Some families load their routers in fp32 in any case.
        return model, open_source(folder / "source"), import_checkpoint(folder / "source", folder / "imported")

    return make


def their_gradients(model, source):
    model.zero_grad()
    loss = F.cross_entropy(model(BATCH["tokens"], use_cache=False).logits.flatten(0, 1), BATCH["labels"].flatten())
    loss.backward()
    theirs = {name: parameter.grad for name, parameter in model.named_parameters()}
    family, found, used = all_families()[model.config.model_type], {}, set()
    for name, shape in source.shapes.items():
        for location in family.locations(name, source.shapes, source.config):
            if (gradient := theirs.get(location.name)) is not None:
                found[name] = location.read(lambda box, gradient=gradient: gradient[box.slices], Box.whole(shape))
                used.add(location.name)
    assert used == theirs.keys()
    return loss.item(), found


@pytest.mark.parametrize("sizes", [{}, {"tp": 2, "pp": 2, "cp": 2, "sp": True}], ids=["alone", "tp2 pp2 cp2"])
@pytest.mark.parametrize("name", NAMES)
def test_the_loss_and_every_gradient_are_those_of_transformers(name, sizes, oracle):
    model, source, checkpoint = oracle(name)
    loss, expected = their_gradients(model, source)
    job = jobs.job(RUN, jobs.NO_DROPOUT, jobs.layout(**sizes))

    def rank(_):
        engine = Engine.from_checkpoint(checkpoint, job)
        return engine.compute_gradients(BATCH).loss, engine.gradients()

    our_loss, ours = run_ranks(rank, job.model.layout().world_size)[0]
    assert our_loss == pytest.approx(loss, rel=1e-6)
    for tensor, gradient in expected.items():
        # transformers computes norms, RoPE and routing in fp32 whatever the model's dtype.
        tolerance = 1e-5 * max(float(gradient.abs().max()), 1e-2)
        torch.testing.assert_close(ours[tensor], gradient, rtol=0, atol=tolerance, msg=lambda text, t=tensor: t + text)


@pytest.mark.parametrize("name", NAMES)
def test_greedy_text_is_that_of_transformers(name, oracle):
    """The text outgrows each window, and LongRoPE's original length."""
    model, _, checkpoint = oracle(name)
    tokens = BATCH["tokens"][:1, :9]
    ours = list(generate(InferenceModel(checkpoint, dtype="float64"), tokens[0].tolist(), 10))
    with torch.no_grad():
        for _ in range(10):
            tokens = torch.cat([tokens, model(tokens, use_cache=False).logits[:, -1:].argmax(-1)], 1)
    assert ours == tokens[0, 9:].tolist()
