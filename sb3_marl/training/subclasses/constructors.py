"""Gives every algorithm class a constructor that lists all of its arguments, and that notes how it was called.

The note lets a checkpoint rebuild a user's subclass, whatever its constructor does with its own arguments.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping
from functools import wraps
from inspect import Parameter, Signature
from typing import Any

from sb3_marl.utils.settings import Setting

_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
#: The only setting that may be passed by position, as in SB3.
_POSITIONAL_SETTING = "learning_rate"


def install_constructor(cls: type[Any], base: type, table: Mapping[str, Setting]) -> None:
    """Wrap ``cls.__init__``. Once the outermost constructor has returned, the model's ``additions`` hear of it.

    :param base: the class whose constructor takes the settings in ``table``.
    """
    own: Callable[..., None] | None = vars(cls).get("__init__")
    cls._own_constructor = own
    signature = _full_signature(cls, base, table)

    @wraps(own or vars(base)["__init__"])
    def constructor(self: Any, *args: Any, **kwargs: Any) -> None:
        if own is None:
            super(cls, self).__init__(*args, **kwargs)
        else:
            own(self, *args, **kwargs)
        if type(self) is cls:
            self.additions.note_construction(dict(zip(signature.parameters, args, strict=False)) | kwargs)

    this = Parameter("self", Parameter.POSITIONAL_ONLY)
    constructor.__signature__ = signature.replace(parameters=[this, *signature.parameters.values()])  # type: ignore[attr-defined]
    if own is None:
        constructor.__doc__ = _documented(vars(base)["__init__"].__doc__, table)
    cls.__init__ = constructor


def written_constructors(cls: type, base: type) -> list[list[Parameter]]:
    """The parameters of each ``__init__`` that a subclass of ``base`` has written out, from the outermost in."""
    written = []
    for owner in cls.__mro__[: cls.__mro__.index(base)]:
        constructor = vars(owner).get("_own_constructor", vars(owner).get("__init__"))
        if constructor is not None:
            written.append(list(inspect.signature(constructor).parameters.values())[1:])
    return written


def _full_signature(cls: type, base: type, table: Mapping[str, Setting]) -> Signature:
    parameters = _table_parameters(base, table)
    for own in reversed(written_constructors(cls, base)):
        parameters = _with_inherited(own, parameters)
    return Signature(parameters, return_annotation=None, __validate_parameters__=False)


def _table_parameters(base: type, table: Mapping[str, Setting]) -> list[Parameter]:
    fixed = inspect.signature(vars(base)["__init__"]).parameters
    parameters = [fixed["policy"], fixed["env"]]
    for name, entry in table.items():
        kind = Parameter.POSITIONAL_OR_KEYWORD if name == _POSITIONAL_SETTING else Parameter.KEYWORD_ONLY
        parameters.append(Parameter(name, kind, default=entry.default, annotation=entry.annotation))
    return _by_kind([*parameters, fixed["_init_setup_model"]])


def _with_inherited(own: list[Parameter], inherited: list[Parameter]) -> list[Parameter]:
    """A constructor's parameters, with its ``*args`` and ``**kwargs`` replaced by what they stand for."""
    kinds = {parameter.kind for parameter in own}
    merged = {parameter.name: parameter for parameter in own if parameter.kind not in _VARIADIC}
    for parameter in inherited:
        if parameter.kind is Parameter.POSITIONAL_OR_KEYWORD and Parameter.VAR_POSITIONAL in kinds:
            merged.setdefault(parameter.name, parameter)
        elif Parameter.VAR_KEYWORD in kinds:
            merged.setdefault(parameter.name, parameter.replace(kind=Parameter.KEYWORD_ONLY))
    return _by_kind(merged.values())


def _by_kind(parameters: Iterable[Parameter]) -> list[Parameter]:
    return sorted(parameters, key=lambda parameter: parameter.kind)


def _documented(docstring: str | None, table: Mapping[str, Setting]) -> str:
    lines = [f":param {name}: {entry.description}" for name, entry in table.items()]
    return "\n".join([inspect.cleandoc(docstring or ""), *lines])
