"""The specs of the built-in mixers and feed-forwards. Each file declares its kind, and a new file is a new kind."""

import pkgutil
from importlib import import_module

for _module in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
