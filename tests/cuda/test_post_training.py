"""Each objective steps Llama-3 8B, reads nothing on the host, and takes the memory that the planner predicts."""

import json
import math
import struct

import pytest

from megatron_lite.config import as_parsed
from megatron_lite.planner import predict
from megatron_lite.resolution.resolve import resolve_model
from tests.cuda.commands import waits
from tests.cuda.jobs import ZERO_3, Job

GPUS = 8
LLAMA_8B = f"--preset llama3-8b --bf16 --seq-length 4096 --global-batch-size 8 --lr 1e-6 --train-iters 9 {ZERO_3}"


def write_llama_of_zeros(folder, *, layers, width, heads, ffn):
    """In Hugging Face's format. The weights are a hole in their file, which takes no room."""
    shapes = {"model.embed_tokens": (128256, width), "lm_head": (128256, width), "model.norm": (width,)}
    keys = width // heads * 8
    in_layer = {"input_layernorm": (width,), "post_attention_layernorm": (width,), "mlp.down_proj": (width, ffn)}
    in_layer |= {f"mlp.{name}_proj": (ffn, width) for name in ("gate", "up")}
    in_layer |= {f"self_attn.{name}_proj": (keys if name in "kv" else width, width) for name in "qkvo"}
    shapes |= {f"model.layers.{n}.{name}": shape for n in range(layers) for name, shape in in_layer.items()}
    header = {}
    end = 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[f"{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with open(folder / "model.safetensors", "wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + end)
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "num_attention_heads": heads, "intermediate_size": ffn}
    config = {"model_type": "llama", "vocab_size": 128256, "num_key_value_heads": 8, **sizes}
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("objective", ["dpo", "reward", "distill --distill-alpha 0.9"])
def test_an_objective_steps_llama_3_8b_in_the_planned_memory(objective, tmp_path):
    flags = f"{LLAMA_8B} --objective {objective}"
    if "distill" in objective:  # A small teacher, since its weights are really read.
        write_llama_of_zeros(tmp_path, layers=2, width=2048, heads=16, ffn=8192)
        flags += f" --teacher-checkpoint {tmp_path}"
    run = Job(flags, GPUS, GPUS - 1).run()
    assert waits(run.third_step) == ["step result"]
    predicted = predict(resolve_model(as_parsed(flags)).job, GPUS, "h100-sxm").peak_memory_bytes
    print(f"{objective}: {run.peak_reserved_bytes / 2**30:.2f} GiB reserved, {predicted / 2**30:.2f} predicted")
    assert 0.9 * predicted <= run.peak_reserved_bytes <= 1.05 * predicted
