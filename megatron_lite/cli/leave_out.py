"""The --leave-out flag, of the commands that convert a model."""

from __future__ import annotations

from megatron_lite.config.flags import Parser


def add_leave_out_flag(parser: Parser, what: str = "stored tensors") -> None:
    parser.add_argument(
        "--leave-out",
        action="extend",
        nargs="+",
        default=[],
        metavar="GLOB",
        help=f"Drop these {what}, such as 'head.*', which the model has no place for.",
    )
