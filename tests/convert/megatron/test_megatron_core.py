"""Real megatron-core writes what we import, and loads what we export."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from megatron_lite.convert.export import export_checkpoint
from megatron_lite.convert.megatron import open_source
from tests.convert.megatron.megatron_models import ARGS, TOKENS, VOCABULARY, config_of, logits_of, random_weights, save

pytestmark = pytest.mark.download

_AXES = {
    "tp": {"tensor_model_parallel_size": 2},
    "pp": {"pipeline_model_parallel_size": 2},
    "ep": {"expert_model_parallel_size": 2},
}
CASES = [
    *("gpt-tp", "gpt-pp", "llama-tp", "llama-pp", "one_kv_head-tp"),
    *("moe-tp", "moe-ep", "mixed-pp", "mixed-ep", "moe-ep-singleton", "biased_moe-ep"),
    *("uneven-tp", "uneven-pp"),
]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    if importlib.util.find_spec("megatron") is None:
        pytest.skip("needs megatron-core: pip install --no-deps megatron-core==0.16.1")
    root, jobs = tmp_path_factory.mktemp("megatron_core"), {}
    for case in CASES:
        model, axis, *singleton = case.split("-")
        config = config_of(model)
        save(root / case / "ours", config, random_weights(config))
        export_checkpoint(root / case / "ours", root / case / "exported", "megatron")
        layout = {"pipeline_model_parallel_size": 1, "tensor_model_parallel_size": 1} | _AXES[axis]
        metadata = {"singleton_local_shards": bool(singleton)}
        jobs[case] = {"args": ARGS[model], "layout": layout, "tokens": TOKENS, "metadata": metadata}
    torch.save((2, jobs), root / "jobs.pt")
    command = [sys.executable, "-W", "ignore", Path(__file__).with_name("megatron_core_worker.py"), root]
    environment = os.environ | {"TORCHDYNAMO_DISABLE": "1", "OMP_NUM_THREADS": "1"}
    ranks = [subprocess.Popen([*command, str(rank)], env=environment) for rank in range(2)]
    try:
        assert [rank.wait(600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return root


@pytest.mark.parametrize("ckpt_format", ["torch", "torch_dist"])
@pytest.mark.parametrize("case", CASES)
def test_what_megatron_core_saves_imports_to_the_same_logits(results, case, ckpt_format):
    source = open_source(results / case / ckpt_format)
    ours = logits_of(source.config, {shard.name: shard.tensor for shard in source.tensors()})
    theirs = torch.load(results / case / "saved_logits.pt")[..., :VOCABULARY]
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)


@pytest.mark.parametrize("case", CASES)
def test_megatron_core_loads_an_export_to_the_same_logits(results, case):
    config = config_of(case.split("-")[0])
    theirs = torch.load(results / case / "loaded_logits.pt")[..., :VOCABULARY]
    torch.testing.assert_close(logits_of(config, random_weights(config)), theirs, rtol=0, atol=1e-5)
