"""Importing a folder's modules, so that a new one registers itself with no other file changed."""

import importlib
import pkgutil


def import_modules(package: str) -> None:
    for module in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}."):
        importlib.import_module(module.name)
