"""Architectures: one file each, built from shared blocks."""

from importlib import import_module
from pkgutil import iter_modules

for _module in iter_modules(__path__):  # importing a file registers its architectures
    import_module(f".{_module.name}", __name__)
