"""Checkpoints for the tests of the exports to inference engines."""

import tracemalloc

import torch

from megatron_lite.checkpoint import CheckpointWriter, Shard
from megatron_lite.config import TransformerConfig
from megatron_lite.convert.export import export_checkpoint
from megatron_lite.convert.export_options import ExportOptions
from megatron_lite.layout import Box
from megatron_lite.models import logical_tensors
from megatron_lite.models.stored import TOKENIZER_FOLDER, Metadata

LLAMA = {
    "num_layers": 2,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_query_groups": 2,
    "ffn_hidden_size": 96,
    "vocab_size": 257,
    "max_position_embeddings": 256,
    "normalization": "RMSNorm",
    "activation_func": "silu",
    "gated_linear_unit": True,
    "add_bias_linear": False,
    "position_embedding_type": "rope",
    "share_embeddings_and_output_weights": False,
}
GPT2 = {
    "num_query_groups": 4,
    "normalization": "LayerNorm",
    "activation_func": "gelu_tanh",
    "gated_linear_unit": False,
    "add_bias_linear": True,
    "position_embedding_type": "learned_absolute",
    "share_embeddings_and_output_weights": True,
}


def save_model(folder, tokenizer=None, origin=None, edit=None, config=None, **settings):
    """Save `config`, or a Llama with other `settings`, and return its weights. All are random, norms too."""
    config = config or TransformerConfig(**LLAMA | settings)
    generator = torch.Generator().manual_seed(0)
    weights = {}
    for part in logical_tensors(config):
        weights[part.name] = torch.randn(part.shape, generator=generator) * 0.15
        if part.name.endswith("layernorm.weight") and not config.layernorm_zero_centered_gamma:
            weights[part.name] += 1
    if edit:
        edit(weights)
    shards = [Shard(name, tuple(w.shape), Box.whole(w.shape), w) for name, w in weights.items()]
    extras = tokenizer and (lambda path: tokenizer.save(path / TOKENIZER_FOLDER))
    with CheckpointWriter(folder, 0) as writer:
        writer.write_file(0, shards)
        writer.commit(Metadata(config.architecture(), origin=origin or {}).to_json(), extras=extras)
    return weights


def export(source, dest, format, **options):
    return export_checkpoint(source, dest, format, ExportOptions(**options))


def peak_bytes(function):
    """The most that torch held at once, plus the most that Python and numpy did."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        tracemalloc.start()
        try:
            function()
            outside_torch = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(torch.tensor(changes).cumsum(0).max()) + outside_torch
