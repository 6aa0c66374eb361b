"""Shows the algorithms' arguments in the site's API reference.

mkdocstrings reads source files, but an algorithm's constructor is generated from its settings when it is imported.
"""

import inspect
import re
from collections.abc import Callable
from pkgutil import resolve_name

import griffe

from sb3_marl.training.algorithm import MultiAgentAlgorithm


class GeneratedConstructors(griffe.Extension):
    def on_class_members(self, *, cls: griffe.Class, **_: object) -> None:
        if not cls.path.startswith(("sb3_marl.algorithms.", "sb3_marl.training.")) or not cls.parent.is_module:
            return
        algorithm = resolve_name(cls.path)
        if not issubclass(algorithm, MultiAgentAlgorithm) or algorithm is MultiAgentAlgorithm:
            return
        # Some methods get their code or their docstring by assignment, which source files do not show either.
        undocumented = [name for name, member in cls.members.items() if not (name[0] == "_" or member.docstring)]
        for name in ["__init__", *undocumented]:
            method = getattr(algorithm, name, None)
            if inspect.isroutine(method) and method.__doc__:
                _set_method(cls, name, method)


def _set_method(cls: griffe.Class, name: str, method: Callable) -> None:
    parameters = inspect.signature(method).parameters.values()
    public = [_described(parameter) for parameter in parameters if not parameter.name.startswith("_")]
    function = griffe.Function(name, parameters=griffe.Parameters(*public))
    cls.set_member(name, function)
    function.docstring = griffe.Docstring(
        method.__doc__, parent=function, parser="sphinx", parser_options={"warnings": False}
    )


def _described(parameter: inspect.Parameter) -> griffe.Parameter:
    annotation = None
    if parameter.annotation is not parameter.empty:
        # ``collections.abc.Callable`` reads better as ``Callable``.
        annotation = re.sub(r"(\w+\.)+", "", inspect.formatannotation(parameter.annotation))
    default = None if parameter.default is parameter.empty else repr(parameter.default)
    kind = griffe.ParameterKind[parameter.kind.name.lower()]
    return griffe.Parameter(parameter.name, annotation=annotation, kind=kind, default=default)
