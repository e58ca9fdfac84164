"""Hugging Face models, read and written without `transformers`' model code. `families/` has a table for each."""

from megatron_lite.convert.huggingface.importer import HuggingFaceSource, open_source
from megatron_lite.convert.huggingface.target import huggingface_config
from megatron_lite.convert.huggingface.tokenizer import write_tokenizer_files

__all__ = ["HuggingFaceSource", "huggingface_config", "open_source", "write_tokenizer_files"]
