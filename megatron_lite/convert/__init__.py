"""Checkpoints to and from other formats and layouts."""

from megatron_lite.convert.chunking import chunk_bias, chunk_weight
from megatron_lite.convert.destination import new_destination
from megatron_lite.convert.export import export_checkpoint
from megatron_lite.convert.export_options import ExportOptions
from megatron_lite.convert.importing import import_checkpoint
from megatron_lite.convert.inspection import describe_checkpoint, verify_checkpoint
from megatron_lite.convert.reshard import reshard_checkpoint

__all__ = [
    "ExportOptions",
    "chunk_bias",
    "chunk_weight",
    "describe_checkpoint",
    "export_checkpoint",
    "import_checkpoint",
    "new_destination",
    "reshard_checkpoint",
    "verify_checkpoint",
]
