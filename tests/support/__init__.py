"""What the tests share."""

import pkgutil
from importlib import import_module
from pathlib import Path

ROOT = Path(__file__).parents[2]


def modules_of(package):
    found = pkgutil.iter_modules(import_module(package).__path__, f"{package}.")
    return [import_module(each.name) for each in found]
