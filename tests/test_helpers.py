"""Test modules reach the package's insides, and each other's fixtures, only through helper modules.

A refactoring then changes one helper, and no test.
"""

import ast

import pytest

from tests.helpers import ROOT

#: Private names on these are the test's own, or another library's.
NOT_THE_PACKAGE = {"self", "super()", "os", "th"}
NAMED_TUPLE_METHODS = {"_replace", "_asdict", "_fields"}
#: These lead into the stacked layers.
NETWORK_INSIDES = {"networks", "stacks"}


def is_private(name):
    return name.startswith("_") and not name.startswith("__") and name not in NAMED_TUPLE_METHODS


def breaks_the_rule(node, own_names):
    match node:
        case ast.ImportFrom(module=str(module), names=names) if module.split(".")[0] == "tests":
            return any(part.startswith("test_") for part in [*module.split("."), *(alias.name for alias in names)])
        case ast.ImportFrom(module=str(module), names=names) if module.split(".")[0] == "sb3_marl":
            return any(is_private(alias.name) for alias in names)
        case ast.Subscript(value=ast.Attribute(attr=name)):
            return name in NETWORK_INSIDES
        case ast.Attribute(value=owner, attr=name):
            return is_private(name) and name not in own_names and ast.unparse(owner) not in NOT_THE_PACKAGE
        case ast.Call(func=ast.Attribute(attr="setattr"), args=[_, ast.Constant(value=str(name)), *_]):
            return is_private(name)
    return False


def offences(source):
    nodes = list(ast.walk(ast.parse(source)))
    assigned = [node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)]
    own_names = {node.attr for node in assigned if ast.unparse(node.value) == "self"}
    return [f"line {node.lineno}: {ast.unparse(node)}" for node in nodes if breaks_the_rule(node, own_names)]


def test_no_test_module_reaches_past_the_helpers():
    found = [
        f"{path.relative_to(ROOT)}, {offence}"
        for path in sorted(ROOT.glob("tests/**/test_*.py"))
        for offence in offences(path.read_text("utf-8"))
    ]
    assert not found, "Move these into a helper module, such as those in tests/helpers/:\n" + "\n".join(found)


@pytest.mark.parametrize(
    "source",
    [
        "model._sample(4)",
        "policy.critic[0].networks[0].first",
        "monkeypatch.setattr(threads, '_default_threads', 2)",
        "from sb3_marl.zoo.catalogue import _FOLDER",
        "from tests.learner.test_losses import HALF",
    ],
)
def test_each_kind_of_reach_is_found(source):
    assert len(offences(source)) == 1
