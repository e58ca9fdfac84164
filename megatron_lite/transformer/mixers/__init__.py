"""The built-in mixers: the sublayers through which a token sees others. Each file registers its module."""

import pkgutil
from importlib import import_module

for _module in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
