"""Writes Megatron-LM's two formats from their rules, with none of the importer's code."""

import argparse
import io
import itertools
import pickle
import re

import torch
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo

from tests.convert.megatron.megatron_models import PADDED

_TE = {
    "input_layernorm.": "self_attention.linear_qkv.layer_norm_",
    "pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_",
}
_LEGACY = {
    "input_layernorm": "input_norm",
    "pre_mlp_layernorm": "post_attention_norm",
    "final_layernorm": "final_norm",
    "linear_qkv": "query_key_value",
    "linear_proj": "dense",
    "linear_fc1": "dense_h_to_4h",
    "linear_fc2": "dense_4h_to_h",
}


def _renamed(key, table):
    for old, new in table.items():
        key = key.replace(old, new)
    return key


def fused(config, weights):
    """Megatron's global tensors, under local-spec names with global layer and expert numbers."""
    result = {}
    for name, tensor in weights.items():
        if ".query." in name:
            parts = [weights[name.replace("query", part)] for part in ("query", "key", "value")]
            by_group = [part.unflatten(0, (config.num_query_groups, -1)) for part in parts]
            result[name.replace("query.", "")] = torch.cat(by_group, 1).flatten(0, 1)
        elif ".gate." in name:
            result[name.replace("gate.", "")] = torch.cat([tensor, weights[name.replace("gate", "up")]])
        elif "word_embeddings" in name or "output_layer" in name:
            result[name] = torch.cat([tensor, torch.full((PADDED - len(tensor), tensor.shape[1]), 9).to(tensor)])
        elif ".shared_expert_gate." in name:
            result[name.replace("shared_expert_gate.weight", "shared_experts.gate_weight")] = tensor
        elif not re.search(r"\.(key|value|up)\.", name):
            result[name] = tensor
        if name.endswith("router.weight") and config.add_bias_linear:
            result[name.replace("weight", "bias")] = weights.get(
                name.replace("weight", "bias"), torch.zeros(len(tensor))
            )
    return result


def _split_axis(name):
    if re.search(r"word_embeddings|output_layer|(linear_qkv|linear_fc1)\.(weight|bias)", name):
        return 0
    return 1 if re.search(r"(linear_proj|linear_fc2)\.weight", name) else None


def _shard(config, name, tensor, rank, ways):
    if (axis := _split_axis(name)) is None:
        return tensor
    halves = tensor.chunk(2 if config.gated_linear_unit and "linear_fc1" in name else 1)
    return torch.cat([half.chunk(ways, axis)[rank] for half in halves])


def _nested(state):
    model = {}
    for key, tensor in state.items():
        top, _, rest = _renamed(key, _LEGACY).partition(".")
        if top == "embedding":
            model.setdefault(top, {})[rest.removesuffix(".weight")] = {"weight": tensor}
        else:
            model.setdefault("encoder" if top == "decoder" else top, {})[rest] = tensor
    return {"language_model": model}


def _with_grouped_experts(state, names):
    """Transformer Engine numbers the parameters; the older grouped GEMM joins their transposes."""
    result = {}
    for key, tensor in state.items():
        found = re.fullmatch(r"(.*experts)\.local_experts\.(\d+)\.linear_fc(\d)\.(\w+)", key)
        if not found:
            result[key] = tensor
        elif names == "te":
            result[found.expand(r"\1.linear_fc\3.\4\2")] = tensor
        else:
            joined = found.expand(r"\1.weight\3")
            flat = torch.cat([result.get(joined, torch.empty(0)).flatten(), tensor.t().flatten()])
            result[joined] = flat.view(tensor.shape[1], -1) if found[3] == "1" else flat.view(-1, len(tensor))
    return result


def _stage_state(config, tensors, layers, ends, rank, sizes, names):
    (tp_rank, ep_rank), (tp, ep, etp), state = rank, sizes, {}
    first, last = ends
    if last and not first and config.share_embeddings_and_output_weights:
        tensors = tensors | {"output_layer.weight": tensors["embedding.word_embeddings.weight"]}
    for name, tensor in tensors.items():
        key, index, ways = name, tp_rank, tp
        if found := re.search(r"layers\.(\d+)", name):
            if (layer := int(found[1])) not in layers:
                continue
            key = key.replace(found[0], f"layers.{layers.index(layer)}")
            if names == "te" and not ("pre_mlp" in key and config.is_moe_layer(layer)):
                key = _renamed(key, _TE)
        elif not (first if name.startswith("embedding") else last):
            continue
        if found := re.search(r"experts\.(\d+)", name):
            owner, local = divmod(int(found[1]), config.num_moe_experts // ep)
            if owner != ep_rank:
                continue
            key, index, ways = key.replace(found[0], f"experts.local_experts.{local}"), tp_rank % etp, etp
        state[key] = _shard(config, name, tensor, index, ways)
    if names == "legacy":
        return _nested(state)
    if names != "local":
        state = _with_grouped_experts(state, names)
    # Under Megatron's distributed optimizer, parameters are views of one buffer.
    views = torch.cat([tensor.flatten() for tensor in state.values()]).split([t.numel() for t in state.values()])
    state = {key: view.view(tensor.shape) for (key, tensor), view in zip(state.items(), views, strict=True)}
    return state | {"decoder.layers.0.self_attention.linear_proj._extra_state": io.BytesIO(b"fp8")}


def _iteration(root):
    (folder := root / "iter_0000007").mkdir(parents=True)
    (root / "latest_checkpointed_iteration.txt").write_text("7\n")
    return folder


def write_torch(root, config, weights, args, *, tp=1, pp=1, ep=1, etp=None, split=None, names="local", **more):
    """`split` is the number of layers in each (virtual) stage, in forward order."""
    folder, tensors, etp = _iteration(root), fused(config, weights), etp or tp
    split = split or [config.num_layers // pp] * pp
    stages = [list(range(a, b)) for a, b in itertools.pairwise(itertools.accumulate(split, initial=0))]
    sizes = {"tensor_model": tp, "pipeline_model": pp, "expert_model": ep, "expert_tensor": etp}
    args = argparse.Namespace(**args, **{f"{axis}_parallel_size": size for axis, size in sizes.items()})
    for pp_rank, rank in itertools.product(range(pp), range(max(tp, ep * etp))):
        tp_rank, ep_rank = rank % tp, rank // etp % ep
        content = {"args": args, "checkpoint_version": 3.0, "iteration": 7, **more}
        for chunk, stage in enumerate(range(pp_rank, len(stages), pp)):
            ends = (stage == 0, stage == len(stages) - 1)
            state = _stage_state(config, tensors, stages[stage], ends, (tp_rank, ep_rank), (tp, ep, etp), names)
            content["model" if len(stages) == pp else f"model{chunk}"] = state
        name = f"mp_rank_{tp_rank:02d}" + f"_{pp_rank:03d}" * (pp > 1) + f"_{ep_rank:03d}" * (ep > 1)
        (folder / name).mkdir()
        torch.save(content, folder / name / "model_optim_rng.pt")
    return folder


def dist_tensors(config, weights, names="te"):
    """The global tensors of torch_dist, by key."""
    alike, stacks = config.moe_layer_freq == 1, {}
    for name, tensor in fused(config, weights).items():
        key = name
        if found := re.search(r"layers\.(\d+)\.", name):
            if not (names == "te" and "pre_mlp" in name and config.is_moe_layer(int(found[1]))):
                key = _renamed(key, _TE)
            key = key.replace(found[0], "layers.") if alike else key
        key = re.sub(r"experts\.\d+", "experts.experts", key)
        stacks.setdefault(key, []).append(tensor)
    result = {}
    for key, tensors in stacks.items():
        axes = [config.num_layers] * (alike and "layers." in key) + [config.num_moe_experts] * (".experts." in key)
        result[key] = torch.stack(tensors).view(*axes, *tensors[0].shape)
    return result


def write_dist(root, config, weights, args, *, tp=1, names="te", common_state=False):
    folder, entries, places = _iteration(root), {}, {}

    def append(index, value, rank):
        with open(folder / f"__{rank}_0.distcp", "ab") as file:
            start = file.tell()
            torch.save(value, file)
            places[index] = _StorageInfo(f"__{rank}_0.distcp", start, file.tell() - start)

    tensors = dist_tensors(config, weights, names) | {"optimizer.state.exp_avg.output_layer.weight": torch.ones(4, 4)}
    for key, tensor in tensors.items():
        axis, chunks = _split_axis(key), []
        dim = 0 if axis is None else -1 if axis or key.endswith("bias") else -2
        for rank, chunk in enumerate(tensor.chunk(1 if axis is None else tp, dim)):
            offset = [0] * tensor.dim()
            offset[dim] = rank * chunk.shape[dim]
            chunks.append(dcp.ChunkStorageMetadata(torch.Size(offset), chunk.shape))
            append(dcp.MetadataIndex(key, offset), chunk.clone(), rank)
        entries[key] = dcp.TensorStorageMetadata(dcp.TensorProperties(tensor.dtype), tensor.shape, chunks)
    common = {"args": argparse.Namespace(**args), "checkpoint_version": 3.0} if args else {}
    objects = {"decoder.layers.mlp.linear_fc2._extra_state/shard_0_4": None}
    if common_state:
        objects["common_state/shard_0_1"] = common
    else:
        torch.save(common, folder / "common.pt")
    for key, value in objects.items():
        entries[key] = dcp.BytesStorageMetadata()
        append(dcp.MetadataIndex(key), [value], 0)
    (folder / ".metadata").write_bytes(pickle.dumps(dcp.Metadata(entries, storage_data=places)))
    return folder
