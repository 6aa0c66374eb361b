"""Shows the algorithms' arguments in the site's API reference.

mkdocstrings reads source files, but an algorithm's constructor is generated from its settings when it is imported.
"""

import inspect
import re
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
        parameters = inspect.signature(algorithm.__init__).parameters.values()
        public = [_described(parameter) for parameter in parameters if not parameter.name.startswith("_")]
        constructor = griffe.Function("__init__", parameters=griffe.Parameters(*public))
        cls.set_member("__init__", constructor)
        constructor.docstring = griffe.Docstring(
            algorithm.__init__.__doc__ or "", parent=constructor, parser="sphinx", parser_options={"warnings": False}
        )


def _described(parameter: inspect.Parameter) -> griffe.Parameter:
    annotation = None
    if parameter.annotation is not parameter.empty:
        # ``collections.abc.Callable`` reads better as ``Callable``.
        annotation = re.sub(r"(\w+\.)+", "", inspect.formatannotation(parameter.annotation))
    default = None if parameter.default is parameter.empty else repr(parameter.default)
    kind = griffe.ParameterKind[parameter.kind.name.lower()]
    return griffe.Parameter(parameter.name, annotation=annotation, kind=kind, default=default)
