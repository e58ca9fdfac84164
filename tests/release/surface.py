"""Everything that users' programs may rely on, one fact a line.

`python -m tests.release.surface > tests/release/surface.txt` records additions. A line may never go.
"""

import argparse
import contextlib
import importlib
import inspect
import keyword
import re
from pathlib import Path

import megatron_lite
from megatron_lite.cli.main import COMMANDS
from megatron_lite.config.flags import Parser
from megatron_lite.config.settings import WITHOUT_EFFECT, all_settings

# Those with no `__all__` whose own public names are released.
_WITHOUT_ALL = ["megatron_lite.parallel_state"]


def _exporting_modules():
    """Each module that has an `__all__`. The sources are searched, since some modules need a GPU's libraries."""
    package = Path(megatron_lite.__file__).parent
    for path in sorted(package.rglob("*.py")):
        if re.search(r"^__all__\b", path.read_text(), re.MULTILINE):
            yield ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__")


def _signature(name, function):
    """A line for each parameter, so that a new optional one at the end removes nothing."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return
    for index, parameter in enumerate(parameters):
        if not parameter.name.startswith("_") and parameter.name != "self":
            place = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else index
            plain = isinstance(parameter.default, int | float | str | tuple | None)
            default = "" if parameter.default is parameter.empty else f"={parameter.default!r}" if plain else "=..."
            yield f"{name}({parameter.name}{default}) at {place}"


def _python():
    for module in [*_exporting_modules(), *_WITHOUT_ALL]:
        package = importlib.import_module(module)
        own = [name for name, value in vars(package).items() if getattr(value, "__module__", "") == package.__name__]
        for name in getattr(package, "__all__", [name for name in own if not name.startswith("_")]):
            value, path = getattr(package, name), f"{package.__name__}.{name}"
            yield path
            if not getattr(value, "__module__", "").startswith("megatron_lite"):
                continue
            yield from _signature(path, value)
            for owner in getattr(value, "__mro__", ()):
                members = vars(owner) if owner.__module__.startswith("megatron_lite") else {}
                for member in [member for member in members if not member.startswith("_")]:
                    if inspect.isroutine(found := getattr(value, member, None)) or isinstance(found, property):
                        yield f"{path}.{member}"
                        yield from _signature(f"{path}.{member}", found)


class _Listed(Exception):
    pass


class _ListingParser(Parser):
    def parse_known_args(self, *_):
        raise _Listed


def _commands():
    training = {setting.flag for setting in all_settings()}
    for command in COMMANDS:
        parser = _ListingParser(prog=command)
        with contextlib.suppress(_Listed):
            importlib.import_module(f"megatron_lite.cli.{command}{'_' * keyword.iskeyword(command)}").run(parser, [])
        yield command
        actions = [action for action in parser._actions if action.help is not argparse.SUPPRESS]
        flags = {flag for action in actions for flag in action.option_strings}
        yield from (f"{command} {flag}" for flag in (flags - training if training <= flags else flags))
    for setting in all_settings():
        yield f"train {setting.flag} = {setting.default!r}"
        yield from (f"train {setting.flag} {choice}" for choice in setting.details.choices)
    yield from (f"train --{name}" for name in WITHOUT_EFFECT)
    # These were released without effect, and so without a default.
    yield from (
        f"train {setting.flag}" for setting in all_settings() if setting.flag.startswith(("--wandb-", "--data-cache-"))
    )


def surface():
    return sorted({*_python(), *_commands()})


if __name__ == "__main__":
    print("\n".join(surface()))
