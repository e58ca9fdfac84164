"""Runs the code that a user asked for: the files and modules of `--plugin`, and installed entry points.

Nothing else loads code. A checkpoint names kinds, never where to find them, and a settings file cannot name a plug-in.
"""

from __future__ import annotations

import hashlib
import os
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from importlib.metadata import entry_points
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path

from megatron_lite.errors import ConfigError, UserError

ENTRY_POINT_GROUP = "megatron_lite.plugins"
PLUGIN_HELP = "Python files or modules that register your own layers or Hugging Face families."

# Threaded ranks read their flags at the same time.
_LOCK = threading.RLock()
_installed_are_loaded = False


def load_plugin(name: str | os.PathLike[str]) -> None:
    """Run a plug-in, as `--plugin` does. A second call for the same one does nothing.

    Args:
        name: The path of a `.py` file, or the name of a module that Python can import.
    """
    name = os.path.expanduser(name)
    with _LOCK, _explaining_failure(f"--plugin {name}"):
        if name.endswith(".py") and os.path.isfile(name):
            _run_file(Path(name))
        elif _is_module(name):
            import_module(name)
        else:
            raise ConfigError("There is no such .py file, and no such module. Check the path, or install the package.")


def load_installed_plugins() -> None:
    global _installed_are_loaded
    with _LOCK:
        if _installed_are_loaded:
            return
        _installed_are_loaded = True
        for entry in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda entry: entry.name):
            with _explaining_failure(f"The installed plug-in {entry.name} ({entry.value})"):
                entry.load()


def take_plugins(argv: Sequence[str]) -> list[str]:
    """Load the plug-ins of a command line, and return its other words. This comes first, since plug-ins add flags."""
    load_installed_plugins()
    words = list(argv)
    rest = []
    while words:
        word = words.pop(0)
        if word.startswith("--plugin="):
            load_plugin(word.removeprefix("--plugin="))
        elif word == "--plugin":
            if not words or words[0].startswith("-"):
                raise ConfigError("--plugin needs a .py file or the name of a module.")
            load_plugin(words.pop(0))
            # A checkpoint's folder may follow, which Python could take for a package.
            while words and (words[0].endswith(".py") or (not os.path.exists(words[0]) and _is_module(words[0]))):
                load_plugin(words.pop(0))
        else:
            rest.append(word)
    return rest


def _is_module(name: str) -> bool:
    parts = name.split(".")
    return all(part.isidentifier() for part in parts) and parts[-1] != "py" and find_spec(parts[0]) is not None


def _run_file(path: Path) -> None:
    """Under a name made from its content, so that it shadows no module, and a copy of it is the same plug-in."""
    name = f"megatron_lite_plugin_{hashlib.sha256(path.read_bytes()).hexdigest()[:16]}"
    if name in sys.modules:
        return
    spec = spec_from_file_location(name, path.resolve())
    assert spec and spec.loader, "a .py file has a loader"
    sys.modules[name] = module = module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise


@contextmanager
def _explaining_failure(plugin: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise ConfigError(f"{plugin}: {error}") from error
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        where = f" at {frames[-1].filename}, line {frames[-1].lineno}" if frames else ""
        raise ConfigError(f"{plugin} failed{where}: {type(error).__name__}: {error}. Mend or remove it.") from error
