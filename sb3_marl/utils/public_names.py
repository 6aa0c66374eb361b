"""The package imports each public name on its first use. Saved files must not depend on which were used."""

from functools import cache
from importlib import import_module


@cache
def import_public_names() -> None:
    """Import them all, and with them every class of the package that a saved file can name."""
    package = import_module("sb3_marl")
    for name in package.__all__:
        getattr(package, name)
