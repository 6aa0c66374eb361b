"""No module of the package imports itself through others. Deferred and type-only imports count too."""

import graphlib

import grimp
import pytest


def import_cycle(package):
    """The modules of one cycle, or an empty list."""
    graph = grimp.build_graph(package, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        # graphlib lists each module before the one that imports it.
        return error.args[1][::-1]
    return []


def test_the_package_has_no_import_cycle():
    cycle = import_cycle("sb3_marl")
    assert not cycle, " imports ".join(cycle)


@pytest.mark.parametrize(
    "closing_import",
    [
        "import planted.first",
        "def later():\n    from planted import first",
        "from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    from .first import Name",
    ],
    ids=["plain", "deferred", "type-only"],
)
def test_a_planted_cycle_is_found(closing_import, tmp_path, monkeypatch):
    package = tmp_path / "planted"
    package.mkdir()
    sources = {"__init__": "", "first": "import planted.second", "second": "import planted.third", "third": ""}
    for name, source in sources.items():
        (package / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    assert import_cycle("planted") == []

    (package / "third.py").write_text(closing_import)
    assert set(import_cycle("planted")) == {"planted.first", "planted.second", "planted.third"}
