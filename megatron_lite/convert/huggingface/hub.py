"""Finds a model's folder, and downloads only the files that an import reads."""

from __future__ import annotations

import glob
import os
import re
from pathlib import Path

from megatron_lite.convert.huggingface.config_file import CONFIG_FILE, GENERATION_FILE
from megatron_lite.convert.huggingface.weight_files import INDEX_SUFFIX, WEIGHT_FILES, files_in_index
from megatron_lite.data.downloads import local_copy
from megatron_lite.data.tokenizer.base import first_line
from megatron_lite.errors import CheckpointError
from megatron_lite.extras import import_extra
from megatron_lite.storage import StrLocation, Url, locate

VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_SMALL_FILES = [
    CONFIG_FILE,
    GENERATION_FILE,
    *VOCABULARY_FILES,
    *("tokenizer_config.json", "merges.txt", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
    *(name + INDEX_SUFFIX for name in WEIGHT_FILES),
]
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


class ModelFolder:
    """For a name on the hub, `path` holds everything but the weights until `fetch_weights` is called."""

    def __init__(self, source: StrLocation) -> None:
        self.name = str(source) if isinstance(source, Url) else os.fspath(source)
        self.path = local_copy(source)
        self._on_hub = isinstance(source, str) and not os.path.lexists(self.path) and bool(_HUB_NAME.fullmatch(source))
        if self._on_hub:
            self.path = self._download(_SMALL_FILES)
        elif os.path.isfile(self.path) and self.path.name in (CONFIG_FILE, *WEIGHT_FILES):
            self.path = self.path.parent
        elif not os.path.isdir(self.path):
            state = "is not a folder" if os.path.exists(self.path) else "does not exist"
            raise CheckpointError(f"{source} {state}. Give a model's folder, or its name on the Hugging Face hub.")
        if not os.path.isfile(self.path / CONFIG_FILE):
            adapter = os.path.isfile(self.path / "adapter_config.json")
            raise CheckpointError(
                f"{source} is a PEFT adapter. Merge it into its base model, and import the result."
                if adapter
                else f"{source} has no {CONFIG_FILE}. Give a folder that save_pretrained or Megatron-LM wrote."
            )

    @property
    def address(self) -> str:
        """What finds this model again from any working directory."""
        return self.name if self._on_hub or isinstance(locate(self.name), Url) else os.path.abspath(self.path)

    def fetch_weights(self) -> None:
        for name in WEIGHT_FILES if self._on_hub else ():
            index = self.path / (name + INDEX_SUFFIX)
            names = files_in_index(index) if index.exists() else [name]
            # The cache names a folder after its commit, so these are the weights of the config that was read.
            self._download([glob.escape(name) for name in names], revision=self.path.name)
            if index.exists() or (self.path / name).exists():
                return

    def _download(self, patterns: list[str], revision: str | None = None) -> Path:
        hub = import_extra("huggingface_hub", f"Downloading {self.name}")
        try:
            return Path(hub.snapshot_download(self.name, revision=revision, allow_patterns=patterns))
        except Exception as error:  # The hub's client and its HTTP library raise many kinds.
            raise CheckpointError(
                f"{self.name} is not a folder here, and cannot be downloaded from the Hugging Face hub: "
                f"{first_line(error)}. Check the path or the name, the network, and for a gated model HF_TOKEN."
            ) from error
