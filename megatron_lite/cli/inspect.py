"""Show what a checkpoint holds: its progress, model, layout, optimizer state and tokenizer.

It reads no tensor, so it is quick at any size; `verify` checks those.

example:
  megatron-lite inspect checkpoints/run --tensors
"""

from __future__ import annotations

import json
import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from megatron_lite.cli.some_flags import CHECKPOINT_HELP
from megatron_lite.config import JobConfig
from megatron_lite.config.flags import Parser
from megatron_lite.config.settings import all_settings
from megatron_lite.display import format_bytes

_LABEL_WIDTH = 12


def run(parser: Parser, argv: Sequence[str]) -> int:
    parser.add_argument("checkpoint", metavar="CKPT", help=CHECKPOINT_HELP)
    parser.add_argument("--tensors", action="store_true", help="Also list every tensor.")
    parser.add_argument("--json", action="store_true", help="Print everything as one JSON value.")
    args = parser.parse_args(argv)

    from megatron_lite.convert import describe_checkpoint
    from megatron_lite.convert.progress import plain_warnings

    with plain_warnings():
        found = describe_checkpoint(args.checkpoint)
    if args.json:
        print(json.dumps(found))
        return 0
    for label, text in _summary(found).items():
        lines = textwrap.wrap(text, 100, break_long_words=False, break_on_hyphens=False)
        print(label.ljust(_LABEL_WIDTH) + f"\n{'':{_LABEL_WIDTH}}".join(lines))
    if args.tensors:
        width = max(map(len, found["tensors"]), default=0)
        for name, tensor in found["tensors"].items():
            print(f"{name:{width}}  {tensor['dtype']}{tensor['shape']}")
    return 0


def _summary(found: Mapping[str, Any]) -> dict[str, str]:
    from megatron_lite.models.omissions import describe_names

    tokenizer = found["tokenizer"]
    others = [str(iteration) for iteration in found["iterations"] if iteration != found["iteration"]]
    dtypes = Counter(tensor["dtype"] for tensor in found["tensors"].values())
    stored = ", ".join(f"{count:,} {dtype}" for dtype, count in dtypes.items())
    architecture = found["architecture"]
    by_flag = {setting.flag: architecture[setting.name] for setting in all_settings() if setting.name in architecture}
    summary = {
        "Checkpoint": found["path"] + (f" (older iterations: {', '.join(others)})" if others else ""),
        "Progress": f"iteration {found['iteration']:,}, {found['consumed_samples']:,} samples consumed",
        "Model": f"{found['parameters']:,} parameters, computed in {found['params_dtype']}",
        "Shape": _as_flags(by_flag),
        "Layout": _as_flags(found["layout"]) or "no model parallelism",
        "Optimizer": _describe_optimizer(found["optimizer"]),
        "Tokenizer": "none" if tokenizer is None else f"{tokenizer['type']}, {tokenizer['vocab_size']:,} ids",
        "Storage": f"{format_bytes(found['bytes'])}: {stored} tensors in {len(found['files']):,} file(s)",
    }
    if found["unexpected_tensors"]:
        summary["Unexpected"] = f"the model has no place for {describe_names(found['unexpected_tensors'])}"
    return summary


def _describe_optimizer(optimizer: Mapping[str, Any] | None) -> str:
    if optimizer is None:
        return "not saved"
    return f"{optimizer['name']} after {optimizer['steps']:,} steps: {', '.join(optimizer['state']) or 'no state'}"


def _as_flags(values: Mapping[str, Any]) -> str:
    """Those that differ from their defaults."""
    words = []
    defaults = JobConfig().sections()
    for setting in (setting for setting in all_settings() if setting.flag in values):
        value = values[setting.flag]
        value = tuple(value) if isinstance(value, list) else value
        default = getattr(defaults[setting.section], setting.name) if setting.section in defaults else setting.default
        if value == default:
            continue
        if setting.is_switch:
            words.append(setting.flag if value != setting.details.inverted else f"--no-{setting.flag[2:]}")
        else:
            words.append(f"{setting.flag}={','.join(map(str, value)) if isinstance(value, tuple) else value}")
    return " ".join(words)
