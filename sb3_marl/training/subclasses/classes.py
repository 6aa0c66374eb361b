"""Finds the class that wrote a checkpoint, among those that the program has imported."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from sb3_marl.storage.archive import CheckpointError

_Class = TypeVar("_Class", bound=type[Any])


def is_built_in(cls: type) -> bool:
    return cls.__module__.partition(".")[0] == "sb3_marl"


def class_to_build(cls: _Class, data: Mapping[str, Any]) -> _Class:
    subclass = find_subclass(cls, data) if "subclass" in data else None
    if subclass is not None:
        return subclass
    if data["algorithm"] != cls.algorithm_name:
        name = data["subclass"]["name"] if "subclass" in data else data["algorithm"]
        raise CheckpointError(
            f"it holds a {name} model, and not a {cls.algorithm_name} one. "
            f"Use {name}.load, or sb3_marl.load for any algorithm"
        )
    if "subclass" in data and is_built_in(cls):
        warnings.warn(
            f"This checkpoint opens as a plain {cls.__name__}: {missing_class(data)}. Import that class first.",
            stacklevel=4,
        )
    return cls


def find_subclass(base: _Class, data: Mapping[str, Any]) -> _Class | None:
    """The class that wrote a checkpoint, among the imported subclasses of ``base``. Nothing is imported."""
    saved = data["subclass"]
    named = [cls for cls in _with_subclasses(base) if cls.__qualname__ == saved["name"] and not is_built_in(cls)]
    exact = [cls for cls in named if cls.__module__ == saved["module"]]
    if exact:
        # A notebook cell that runs again leaves the older class behind.
        return base if base in exact else exact[-1]
    # A script is ``__main__`` while it runs, and has its file's name when it is imported.
    moved = {cls for cls in named if cls is base or "__main__" in (cls.__module__, saved["module"])}
    return moved.pop() if len(moved) == 1 else None


def missing_class(data: Mapping[str, Any]) -> str:
    saved = data["subclass"]
    return f"it holds a model of the class {saved['module']}.{saved['name']}, and loading never imports code"


def _with_subclasses(cls: type[Any]) -> Iterator[Any]:
    yield cls
    for subclass in cls.__subclasses__():
        yield from _with_subclasses(subclass)
