"""Megatron-Bridge saves no `args`, but a run_config.yaml. This reads its model as the `args` that mean the same."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import yaml

from megatron_lite.errors import CheckpointError

RUN_CONFIG_FILE = "run_config.yaml"
MAX_BYTES = 4 << 20
MAX_DEPTH = 32

# Other classes change the model in code, as Gemma's scales its embedding.
_PLAIN_MODELS = re.compile(
    r"megatron\.(bridge|training)\.[\w.]+\.("
    r"(Bridge)?GPTModelConfig|GPTProvider\d+[MB]|TransformerConfig|"
    r"(GPT|Llama(2|3|31|32)?|CodeLlama|Mistral(Small3)?|Qwen(2|25|3|3MoE))ModelProvider(\d\w*)?)"
    r"|megatron\.core\.transformer\.transformer_config\.TransformerConfig"
)
_PLAIN_LAYERS = re.compile(
    r"megatron\.[\w.]+\.((default|local|transformer_engine|transformer_engine_full)_layer_spec"
    r"|get_gpt_decoder_block_spec)"
)
_RENAMED = {
    "num_moe_experts": "num_experts",
    "seq_length": "max_position_embeddings",
    "rope_scaling": "use_rope_scaling",
    "seq_len_interpolation_factor": "rotary_seq_len_interpolation_factor",
    "bias_activation_fusion": "bias_gelu_fusion",
}
# Up to Bridge 0.3, the classes of Llama 3.1 and 3.2 scale RoPE themselves, by `scale_factor` and these.
_LLAMA3_CONSTANTS = {"low_freq_factor": 1, "high_freq_factor": 4, "old_context_len": 8192}


def read_run_config(path: Path) -> dict[str, Any]:
    """A key that has no counterpart keeps its name, so that `Arguments` judges it. No `_target_` is imported."""
    content = _load(path)
    if not isinstance(content, dict) or not isinstance(content.get("model"), dict):
        raise _unusable(path, "it has no model section")
    if content.get("peft"):
        raise CheckpointError(f"{path} describes a run of adapters. Merge them in Megatron-Bridge, and import that.")
    model = dict(content["model"])
    classes = [model.get("_target_")]
    if isinstance(model.get("transformer"), dict):
        classes.append(model["transformer"].get("_target_"))
        model |= model.pop("transformer")

    args = {_RENAMED.get(name, name): value for name, value in model.items()}
    if custom := [name for name in classes if name is not None and not _is_plain(_PLAIN_MODELS, name)]:
        args["model_class"] = custom[0]
    layers = _target(args.pop("transformer_layer_spec", None))
    if layers is not None and not _is_plain(_PLAIN_LAYERS, layers):
        args["spec"] = layers
    # With no activation named, nothing could tell SwiGLU from GeGLU.
    args["activation_func"] = _target(args.get("activation_func"))
    if args["activation_func"] is None:
        raise _unusable(path, "its model has no activation_func")
    tied = args.pop("share_embeddings_and_output_weights", True)
    args["untie_embeddings_and_output_weights"] = not tied
    args["group_query_attention"] = args.get("num_query_groups") is not None
    args["use_legacy_models"] = False
    _read_llama3_scaling(args)
    _read_tokenizer(args, content.get("tokenizer"))
    return args


def _load(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
        depth = 0
        for event in yaml.parse(content, yaml.SafeLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise ValueError(f"it nests deeper than {MAX_DEPTH} levels")
            if isinstance(event, yaml.ScalarEvent) and event.value == "<<" and event.style is None:
                raise ValueError("it has a merge key, which Megatron-Bridge does not write")
        return yaml.safe_load(content)
    except OSError as error:
        raise _unusable(path, str(error.strerror)) from None
    except (yaml.YAMLError, ValueError) as error:
        raise _unusable(path, " ".join(str(error).split())[:200]) from None


def _unusable(path: Path, cause: str) -> CheckpointError:
    return CheckpointError(
        f"Cannot use {path}: {cause}. Restore it from a copy, or describe the whole model with --config FILE.yaml."
    )


def _target(value: Any) -> Any:
    """A function is stored as a mapping, with its import path."""
    return value.get("_target_") if isinstance(value, dict) else value


def _is_plain(pattern: re.Pattern[str], name: Any) -> bool:
    return isinstance(name, str) and pattern.fullmatch(name) is not None


def _read_llama3_scaling(args: dict[str, Any]) -> None:
    """Other constants than Llama's stay in `args`, and are refused there."""
    if args.get("scale_factor") is None or args.get("use_rope_scaling"):
        return
    args["use_rope_scaling"] = True
    args["rope_scaling_factor"] = args.pop("scale_factor")
    for name, usual in _LLAMA3_CONSTANTS.items():
        if args.get(name) == usual:
            del args[name]


def _read_tokenizer(args: dict[str, Any], tokenizer: Any) -> None:
    """The model's own `vocab_size` counts every id. Only a NullTokenizer that fits it can be rebuilt."""
    if not isinstance(tokenizer, dict) or tokenizer.get("tokenizer_type") != "NullTokenizer":
        return
    size = tokenizer.get("vocab_size")
    if type(size) is int and args.get("vocab_size") in (size, size + 1):
        args["tokenizer_type"] = "NullTokenizer"
        args["null_tokenizer_eod_id"] = tokenizer.get("null_tokenizer_eod_id")
