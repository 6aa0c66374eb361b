"""Only ``backends/`` and ``kernels/`` use torch's private or experimental names, which a new torch may break."""

import ast
import re

import pytest
import torch as th

from tests.helpers import ROOT

PRIVATE_PATH = re.compile(r"torch(\.\w+)*\.(_(?!_)\w+|experimental)(\.\w+)*")
_LAYER = th.nn.Linear(1, 1)
_OBJECTS = (_LAYER, th.optim.SGD(_LAYER.parameters()))
#: The private attributes and methods of torch's modules and optimisers, whichever object they are read from.
PRIVATE_MEMBERS = {name for value in _OBJECTS for name in dir(value) if re.match(r"_(?!_)", name)}


def private_names(source):
    """The lines that use such a name, each with the name."""
    nodes = list(ast.walk(ast.parse(source)))
    imported = {}
    paths = []
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imported |= {alias.asname or alias.name: prefix + alias.name for alias in node.names}
            paths += [(node.lineno, prefix + alias.name) for alias in node.names]
    members = set()
    for node in nodes:
        if isinstance(node, ast.Attribute):
            root, _, rest = ast.unparse(node).partition(".")
            paths.append((node.lineno, f"{imported.get(root, root)}.{rest}"))
            members.add((node.lineno, node.attr))
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            paths.append((node.lineno, node.value))
            members.add((node.lineno, node.value))
        elif isinstance(node, ast.FunctionDef):
            members.add((node.lineno, node.name))
    found = {(line, path) for line, path in paths if PRIVATE_PATH.fullmatch(path)}
    return sorted(found | {(line, name) for line, name in members if name in PRIVATE_MEMBERS})


@pytest.mark.parametrize(
    "source",
    [
        "import torch._inductor",
        "from torch.utils import _pytree as pytree",
        "from torch.fx.experimental.proxy_tensor import make_fx",
        "import torch as th; th._foreach_add_(a, b)",
        "from torch import nn; nn.modules.module._global_forward_hooks",
        "layer._buffers['scale']",
        "getattr(layer, '_forward_hooks')",
        "def _load_from_state_dict(self): ...",
        "preload(['torch._dynamo'])",
    ],
)
def test_each_way_to_use_one_is_found(source):
    assert private_names(source)


def test_only_the_backends_and_kernels_use_them():
    package = ROOT / "sb3_marl"
    files = [
        path for path in package.rglob("*.py") if path.relative_to(package).parts[0] not in ("backends", "kernels")
    ]
    uses = [
        f"{path.relative_to(package)}:{line}: {name}"
        for path in files
        for line, name in private_names(path.read_text(encoding="utf-8"))
    ]
    assert not uses, "\n".join(uses)
