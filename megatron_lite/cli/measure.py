"""Time these machines, and write a hardware file for `plan` and `--auto-parallel`.

Launch it as you would launch training: with one rank for each GPU, and on two nodes to time the network too.

example:
  torchrun --nproc-per-node 2 -m megatron_lite measure cluster.yaml
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from megatron_lite.cli.some_flags import parse_some_flags
from megatron_lite.cli.world import joined_world
from megatron_lite.config.flags import Parser
from megatron_lite.notices import notify


def run(parser: Parser, argv: Sequence[str]) -> int:
    parser.add_argument("dest", type=Path, metavar="FILE", help="A new YAML file.")
    parser.add_argument("--json", action="store_true", help="Print the figures as one JSON value.")
    refusal = "is a training flag that measure has no use for. Leave it out."
    args, job = parse_some_flags(parser, argv, lambda setting: setting.name.startswith("distributed_"), refusal)

    import yaml

    from megatron_lite.comm import together
    from megatron_lite.convert.destination import check_destination, new_destination
    from megatron_lite.engine.hardware import tune_process
    from megatron_lite.errors import ConfigError
    from megatron_lite.sizing.calibration import measure_hardware

    tune_process(deterministic=False)
    with joined_world(job) as world:
        speaks = world.rank() == 0
        together(world, lambda: speaks and bool(check_destination(args.dest, is_file=True)), "", ConfigError)
        if speaks:
            notify(f"Timing kernels and links on {world.size()} rank(s).")
        hardware = measure_hardware(world)
        figures = {key: float(f"{v:.4g}") if isinstance(v, float) else v for key, v in asdict(hardware).items()}
        if speaks:
            text = yaml.safe_dump(figures, sort_keys=False)
            with new_destination(args.dest, is_file=True) as path:
                path.write_text(text)
            print(json.dumps(figures) if args.json else f"{text}Wrote {args.dest}.")
            if world.size() == hardware.ranks_per_node:
                notify("There was no second node, so the inter_node figures are only copies.")
    return 0
