"""One rank of real megatron-core on a CPU: `python megatron_core_worker.py FOLDER RANK`.

FOLDER/jobs.pt lists models and layouts. For each, this saves a random model in both of Megatron's formats with
its logits, and then loads our export, building the model from the `args` in it, and saves those logits too.
"""

import argparse
import dataclasses
import importlib
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F


def run_on_cpu():
    """megatron-core names the CUDA device outright."""
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda *_: None
    torch.cuda.get_rng_state = lambda *_, **__: torch.get_rng_state()
    torch.Tensor.cuda = lambda self, *_, **__: self
    ones = torch.ones  # It makes the window's mask.
    torch.ones = lambda *size, device=None, **more: ones(*size, device="cpu" if device == "cuda" else device, **more)
    # Without Transformer Engine, the router reads this name and nothing defines it.
    importlib.import_module("megatron.core.transformer.moe.moe_utils").te_general_gemm = None


def build(args, layout):
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
    from megatron.core.transformer import TransformerConfig

    names = {field.name for field in dataclasses.fields(TransformerConfig)}
    settings = {name: value for name, value in args.items() if name in names} | layout
    settings |= {
        "layernorm_epsilon": args["norm_epsilon"],
        "num_moe_experts": args.get("num_experts"),
        "gated_linear_unit": args.get("swiglu", False),
        "activation_func": F.silu if args.get("swiglu") else F.gelu,
        "bias_activation_fusion": args.get("bias_gelu_fusion", False),
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "use_cpu_initialization": True,
        "pipeline_dtype": torch.float32,
    }
    config = TransformerConfig(**settings)
    return GPTModel(
        config,
        get_gpt_decoder_block_spec(config, use_transformer_engine=False, normalization=config.normalization),
        vocab_size=128 * config.tensor_model_parallel_size,
        max_sequence_length=args["max_position_embeddings"],
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        parallel_output=False,
        share_embeddings_and_output_weights=not args.get("untie_embeddings_and_output_weights"),
        position_embedding_type=args.get("position_embedding_type", "learned_absolute"),
        rotary_base=args.get("rotary_base", 10000),
        rotary_percent=args.get("rotary_percent", 1.0),
        rope_scaling=args.get("use_rope_scaling", False),
        rope_scaling_factor=args.get("rope_scaling_factor", 8.0),
        seq_len_interpolation_factor=args.get("rotary_seq_len_interpolation_factor"),
    ).eval()


def randomize(model):
    """By the global key and offset of each shard, so that replicas agree. Our router has no bias."""
    for shard in model.sharded_state_dict().values():
        for part in shard.build() if hasattr(shard, "build") else [shard]:
            if isinstance(part.data, torch.Tensor) and part.key.endswith("router.bias"):
                part.data.zero_()
            elif isinstance(part.data, torch.Tensor):
                seed = sum(n * ord(letter) for n, letter in enumerate(f"{part.key}{part.global_offset}"))
                part.data.normal_(0, 0.3, generator=torch.Generator().manual_seed(seed))


def save_logits(model, tokens, path):
    batch, length = tokens.shape
    if not model.pre_process:
        hidden = torch.empty(length, batch, model.config.hidden_size)
        dist.recv(hidden, 0)
        model.set_input_tensor(hidden)
    mask = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
    output = model(tokens, torch.arange(length).expand(batch, -1), mask)
    if not model.post_process:
        dist.send(output.contiguous(), 1)
    if dist.get_rank() == dist.get_world_size() - 1:
        torch.save(output, path)


@torch.no_grad()
def run(folder, args, layout, tokens, metadata):
    from megatron.core import dist_checkpointing, parallel_state, tensor_parallel

    parallel_state.initialize_model_parallel(**layout)
    if not (tracker := tensor_parallel.get_cuda_rng_tracker()).is_initialized():
        tracker.fork = lambda *_: torch.no_grad()
    model = build(args, layout)
    randomize(model)
    save_logits(model, tokens, folder / "saved_logits.pt")
    saved_args = argparse.Namespace(**args, **layout, attention_backend=model.config.attention_backend)
    common = {"args": saved_args, "checkpoint_version": 3.0, "iteration": 1}
    (folder / "torch_dist").mkdir(exist_ok=True)
    dist.barrier()
    dist_checkpointing.save(common | {"model": model.sharded_state_dict(metadata=metadata)}, folder / "torch_dist")

    rank_folder = folder / "torch" / f"mp_rank_{parallel_state.get_tensor_model_parallel_rank():02d}"
    if layout["tensor_model_parallel_size"] == 1:
        rank_folder = rank_folder.with_name(f"{rank_folder.name}_{dist.get_rank():03d}")
    rank_folder.mkdir(parents=True)
    torch.save(common | {"model": model.state_dict_for_save_checkpoint()}, rank_folder / "model_optim_rng.pt")

    exported = str(folder / "exported" / "release")
    model = build(vars(dist_checkpointing.load_common_state_dict(exported)["args"]), layout)
    metadata = dist_checkpointing.load_content_metadata(exported)
    state = dist_checkpointing.load(
        {"model": model.sharded_state_dict(metadata=metadata)}, exported, strict="raise_unexpected"
    )
    model.load_state_dict(state["model"])
    save_logits(model, tokens, folder / "loaded_logits.pt")
    parallel_state.destroy_model_parallel()


if __name__ == "__main__":
    root, rank = Path(sys.argv[1]), int(sys.argv[2])
    world_size, jobs = torch.load(root / "jobs.pt")
    run_on_cpu()
    dist.init_process_group("gloo", init_method=f"file://{root}/store", rank=rank, world_size=world_size)
    for name, job in jobs.items():
        run(root / name, **job)
    dist.destroy_process_group()
