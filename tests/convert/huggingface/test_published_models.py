import gc
import math

import psutil
import pytest
import torch
import transformers

from megatron_lite.convert.huggingface import open_source
from megatron_lite.convert.importing import import_checkpoint
from megatron_lite.inference import InferenceModel
from megatron_lite.training import Engine
from tests import jobs
from tests.convert.huggingface import hf_models as hf

pytestmark = pytest.mark.download

TEXT = "The river rose all night, and by morning the ferryman had tied his boat to the roof of the old mill."


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"])
def test_a_published_model_keeps_its_perplexity_and_comes_back_bit_for_bit(name, tmp_path):
    imported = import_checkpoint(name, tmp_path / "imported")
    exported = hf.export(imported, tmp_path / "exported")
    original = {key: t for key, t in hf.tensors_in(open_source(name).path).items() if not key.endswith(".attn.bias")}
    hf.assert_same_bits({key.removeprefix("transformer."): t for key, t in hf.tensors_in(exported).items()}, original)

    ids = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    assert transformers.AutoTokenizer.from_pretrained(exported)(TEXT).input_ids == ids[0].tolist()
    with torch.no_grad():
        expected = transformers.AutoModelForCausalLM.from_pretrained(name).float()(ids, labels=ids).loss
        assert hf.load(exported).float()(ids, labels=ids).loss == expected
    engine = Engine.from_checkpoint(imported, jobs.job("--optimizer sgd --lr 0", dtype="float32"))
    loss = engine.eval_step({"tokens": ids[:, :-1], "labels": ids[:, 1:]}).loss
    assert math.exp(loss) == pytest.approx(math.exp(expected), rel=1e-3)


def test_a_chat_models_export_alone_has_its_template_and_stop_tokens(tmp_path):
    name, chat = "HuggingFaceTB/SmolLM2-135M-Instruct", [{"role": "user", "content": TEXT}]
    exported = hf.export(import_checkpoint(name, tmp_path / "imported"), tmp_path / "exported")

    def behaviour(source):
        tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        generation = transformers.GenerationConfig.from_pretrained(source).to_dict()
        return prompt, tokenizer.eos_token_id, sorted(tokenizer.all_special_ids), generation

    assert behaviour(exported) == behaviour(name)


@pytest.mark.skipif(psutil.virtual_memory().total < 20 * 2**30, reason="needs 20 GiB of memory")
def test_smollm3_gives_the_logits_of_transformers_and_comes_back_bit_for_bit(tmp_path):
    """It has 3B parameters, so only one copy is in memory at a time."""
    name = "HuggingFaceTB/SmolLM3-3B"
    imported = import_checkpoint(name, tmp_path / "imported")
    ids = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    (ours,) = InferenceModel(imported).run(ids[None], lambda _, head, hidden: head(hidden, gather=True))
    gc.collect()
    with torch.no_grad():
        expected = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)(ids).logits
    torch.testing.assert_close(ours.transpose(0, 1), expected, rtol=0, atol=1e-3)

    exported = hf.export(imported, tmp_path / "exported")
    hf.assert_same_bits(hf.tensors_in(exported), hf.tensors_in(open_source(name).path))
    assert transformers.AutoTokenizer.from_pretrained(exported)(TEXT).input_ids == ids[0].tolist()
    assert transformers.AutoConfig.from_pretrained(exported).no_rope_layers == [1, 1, 1, 0] * 9
