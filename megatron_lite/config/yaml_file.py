"""Reads settings from a YAML file.

Keys are flag or field names, with dashes or underscores, and may be grouped under any headings.
Values are read as the text that a flag would take, so YAML's own typing (`1e-4` as a string, `010`
as eight) never applies, and no tag constructs anything.
"""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import yaml

from megatron_lite.config.job import JobConfig
from megatron_lite.config.settings import spellings
from megatron_lite.errors import ConfigError

MAX_BYTES = 1 << 20
MAX_DEPTH = 16
MAX_NODES = 100_000

# Before any comment or quote, where it would be part of a name or a number.
_ODD_SPACE = re.compile("[^#\"']*?([\u00a0\u2000-\u200b\u202f\u3000])")

_NULL = "tag:yaml.org,2002:null"
_MERGE = "tag:yaml.org,2002:merge"


class Entry(NamedTuple):
    """`words` is None for a key with no value, which restores the default.

    A key of the first of the file's phases is named `phases.0.KEY`.
    """

    name: str
    words: list[str] | None
    where: str


def read_entries(path: Path) -> list[Entry]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read the settings file {path}: {error.strerror}. Check --config.") from None
    if len(content) > MAX_BYTES:
        raise ConfigError(f"{path} is larger than {MAX_BYTES >> 20} MiB, so it is no settings file. Check --config.")
    try:
        _check_depth(content, path)
        root = yaml.compose(content, yaml.SafeLoader)
    except yaml.reader.ReaderError as error:
        raise ConfigError(f"{path} is not readable text near byte {error.position}. Save it as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        _blame_odd_space(content, path)
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(
            f"{path}{line} is not valid YAML: {error.problem}. Write one 'name: value' per line, indented with spaces."
        ) from None
    if root is None or root.tag == _NULL:
        return []
    try:
        return list(_Walker(path).entries(root, 0).values())
    except ConfigError:
        _blame_odd_space(content, path)
        raise


def _blame_odd_space(content: bytes, path: Path) -> None:
    """Text pasted from a web page often has no-break spaces, which look like spaces and are letters to YAML."""
    for number, line in enumerate(yaml.reader.Reader(content).buffer.splitlines(), 1):
        if found := _ODD_SPACE.match(line):
            space = found[1]
            raise ConfigError(
                f"{path}, line {number} has a {unicodedata.name(space).lower()} (U+{ord(space):04X}), which YAML does "
                "not take for a space. Type an ordinary space in its place."
            ) from None


def _check_depth(content: bytes, path: Path) -> None:
    depth = 0
    for count, event in enumerate(yaml.parse(content, yaml.SafeLoader)):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH or count > MAX_NODES:
            raise _too_large(path)


def _too_large(path: Path) -> ConfigError:
    return ConfigError(f"{path} nests deeper than {MAX_DEPTH} levels or has over {MAX_NODES} values. Flatten it.")


def _is_path(text: str) -> bool:
    return any(os.path.exists(text + suffix) for suffix in ("", ".idx"))


class _Walker:
    """Counts what it visits, since aliases let a small file stand for a huge or endless one."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._visited = 0

    def entries(self, node: yaml.Node, depth: int) -> dict[str, Entry]:
        self._visit(depth)
        if not isinstance(node, yaml.MappingNode):
            raise ConfigError(f"{self._where(node)}: expected 'name: value' lines, such as 'num-layers: 12'.")
        merged: dict[str, Entry] = {}
        found: dict[str, Entry] = {}
        for key, value in node.value:
            if key.tag == _MERGE:
                for source in value.value[::-1] if isinstance(value, yaml.SequenceNode) else [value]:
                    merged |= self.entries(source, depth + 1)
                continue
            for entry in self._read_pair(key, value, depth):
                earlier = found.setdefault(entry.name, entry)
                if earlier.words != entry.words:
                    raise ConfigError(f"{entry.where}: {entry.name} was already set at {earlier.where}. Keep one.")
        return merged | found

    def _read_pair(self, key: yaml.Node, value: yaml.Node, depth: int) -> Iterator[Entry]:
        if isinstance(key, yaml.ScalarNode) and key.value.lower() == "phases":
            yield from self._phases(value, depth)
            return
        if isinstance(value, yaml.MappingNode):
            yield from self.entries(value, depth + 1).values()
            return
        name = self._text(key).strip().lstrip("-").replace("_", "-").lower()
        setting = spellings().get(name)
        if value.tag == _NULL:
            if setting or name not in JobConfig().sections():  # Otherwise it is a heading with nothing under it.
                yield Entry(name, None, self._where(key))
        elif isinstance(value, yaml.SequenceNode):
            if any(isinstance(item, yaml.MappingNode) for item in value.value):
                raise ConfigError(
                    f"{self._where(key)}: {name[:100]} lists 'name: value' entries, which only 'phases' may. Correct "
                    "the key, or list plain values, as in 'data-path: [0.7, web, 0.3, code]'."
                )
            words = [self._text(item) for item in value.value]
            if setting and (setting[0].details.parse or setting[0].name == "split"):
                # These read one text, in which a comma tells a list of one from a number.
                words = [f"{words[0]},"] if len(words) == 1 else [",".join(words)]
            yield Entry(name, words, self._where(key))
        else:
            text = self._text(value)
            # Several values may share a line, as after a flag, unless together they name one file.
            several = setting and setting[0].many and not (" " in text and _is_path(text))
            yield Entry(name, text.split() if several else [text], self._where(key))

    def _phases(self, node: yaml.Node, depth: int) -> Iterator[Entry]:
        if node.tag == _NULL:
            return
        if not isinstance(node, yaml.SequenceNode):
            raise ConfigError(f"{self._where(node)}: phases is a list. Start each with '- after-iteration: N'.")
        for number, item in enumerate(node.value):
            for entry in self.entries(item, depth + 1).values():
                yield entry._replace(name=f"phases.{number}.{entry.name}")

    def _text(self, node: yaml.Node) -> str:
        self._visit(0)
        if not isinstance(node, yaml.ScalarNode) or not node.tag.removeprefix("tag:yaml.org,2002:").isalpha():
            raise ConfigError(f"{self._where(node)}: expected a plain number, word or path, with no tag.")
        return str(node.value)

    def _visit(self, depth: int) -> None:
        self._visited += 1
        if depth > MAX_DEPTH or self._visited > MAX_NODES:
            raise _too_large(self._path)

    def _where(self, node: yaml.Node) -> str:
        return f"{self._path}, line {node.start_mark.line + 1}"
