"""Supervised fine-tuning data: conversations, rendered by a chat template and packed into samples."""

from typing import TYPE_CHECKING, Any

from megatron_lite.data.chat.install import with_chat_template
from megatron_lite.data.chat.template import ChatTemplate

if TYPE_CHECKING:
    from megatron_lite.data.chat.build import build_chat_datasets

__all__ = ["ChatTemplate", "build_chat_datasets", "with_chat_template"]


def __getattr__(name: str) -> Any:
    """Packing needs torch, which the workers that tokenize start without."""
    if name != "build_chat_datasets":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from megatron_lite.data.chat.build import build_chat_datasets

    return build_chat_datasets
