"""Each newer preset, cut down, is fine-tuned on chats."""

import pytest
import torch
import transformers

from megatron_lite.architecture.shrinking import keep_each_sort_of_layer, narrow
from megatron_lite.layout import Layout
from megatron_lite.models import count_parameters
from megatron_lite.testing import run_ranks
from megatron_lite.training import Engine, train
from tests import jobs
from tests.processes import ROOT, read_metrics

HEADS = "--num-attention-heads 4 --num-query-groups 2"
EXPERTS = "--num-experts 16 --moe-router-topk 4"
PRESETS = {
    "deepseek-v3": f"--num-attention-heads 4 {EXPERTS} --moe-router-num-groups 4 --moe-router-group-topk 2",
    "glm-4.5": f"{HEADS} {EXPERTS}",
    "gpt-oss-20b": f"{HEADS} {EXPERTS}",
    "qwen3.5-35b": f"{HEADS} {EXPERTS} --linear-num-key-heads 2 --linear-num-value-heads 4",
}


@pytest.mark.parametrize("preset", PRESETS)
def test_lora_on_chats_is_the_same_run_under_tensor_parallelism(preset, tmp_path):
    base = jobs.job(f"--preset {preset} {PRESETS[preset]} --vocab-size 257 --tokenizer-model bytes", dtype="float32")
    keep_each_sort_of_layer(base.model, least=2)
    narrow(base.model, Layout(tp=2, etp=2), base.training.seq_length)
    Engine(base).save(tmp_path / "base")

    def losses(tp):
        flags = f"""--pretrained-checkpoint {tmp_path}/base --sft-data-path {ROOT}/examples/chats.jsonl --lora-rank 2
            --chat-template chatml --seq-length 256 --split 1,0,0 --global-batch-size 1 --train-iters 3 --lr 3e-2
            --log-interval 1 --peak-tflops 1 --metrics-file {tmp_path}/{tp} {jobs.NO_DROPOUT} {jobs.layout(tp=tp)}"""
        run_ranks(lambda _: train(jobs.job(flags)), tp)
        return [record["lm_loss"] for record in read_metrics(tmp_path / str(tp))]

    alone = losses(1)
    assert losses(2) == pytest.approx(alone, rel=1e-9) and alone[-1] < alone[0]


@pytest.mark.parametrize(("preset", "family"), [("qwen3.5-9b", "qwen3_5_text"), ("qwen3.5-35b", "qwen3_5_moe_text")])
def test_a_qwen_preset_has_the_parameters_of_transformers_default_model(preset, family):
    with torch.device("meta"):
        theirs = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family))
    assert count_parameters(jobs.job(f"--preset {preset}").model) == theirs.num_parameters()
