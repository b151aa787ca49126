"""Importing a folder's modules, so that a new one registers itself with no other file changed."""

import importlib
import pkgutil
from collections.abc import Container


def import_modules(package: str, skip: Container[str] = ()) -> None:
    for module in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}."):
        if module.name not in skip:
            importlib.import_module(module.name)
