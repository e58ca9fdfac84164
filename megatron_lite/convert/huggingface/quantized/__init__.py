"""Models that are published quantised. Import widens their weights, and then treats them as any others."""

from __future__ import annotations

from collections.abc import Callable

from megatron_lite.convert.huggingface.config_file import ConfigFile
from megatron_lite.convert.huggingface.quantized import block_fp8, mxfp4
from megatron_lite.convert.huggingface.weight_files import FileTensor

Dequantizer = Callable[[dict[str, FileTensor]], dict[str, FileTensor]]
"""From the tensors in the files, to those that the same model would have if it were not quantised."""

_KEY = "quantization_config"
# By `quant_method`. Each checks the rest of the quantization_config.
_METHODS: dict[str, Callable[[ConfigFile], Dequantizer]] = {"fp8": block_fp8.dequantizer, "mxfp4": mxfp4.dequantizer}


def split_quantization(file: ConfigFile) -> tuple[ConfigFile, Dequantizer]:
    """config.json without its quantization_config, and the function that undoes that."""
    if not file.values.get(_KEY):
        return file, dict
    settings = file.inside(_KEY)
    method = settings.get("quant_method", str)
    if method not in _METHODS:
        file.refuse(
            _KEY, f"Import reads only {' and '.join(_METHODS)}. Import the model that this one was quantized from."
        )
    return file.without(_KEY), _METHODS[method](settings)
