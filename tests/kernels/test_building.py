"""Building kernels, and their cache. A small function stands in for the passes, which take seconds to build."""

import os
import subprocess
import sys

import numpy as np
import pytest

from sb3_marl.kernels.building import Kernel
from tests.helpers import ROOT
from tests.helpers.backends import forget_builds

SOURCE = "def double(values):\n    values[0] *= 2\n"
#: It leaves out the package's own ``__init__``, which would import torch.
PROGRAM = f"""
import sys, types, numpy
sys.modules["sb3_marl"] = package = types.ModuleType("sb3_marl")
package.__path__ = [{str(ROOT / "sb3_marl")!r}]
from sb3_marl.kernels.building import Kernel
from own import double
values = numpy.ones(1)
Kernel("void(float64[::1])", double).run(values)
print(values[0])
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    (tmp_path / "own.py").write_text(SOURCE)
    return tmp_path / "cache"


@pytest.fixture
def build(tmp_path, cache, capsys):
    """Builds the function as a new process would. Returns what it makes of 1, and what is said meanwhile."""

    def run():
        forget_builds()
        path = tmp_path / "own.py"
        namespace = {"__name__": __name__}
        exec(compile(path.read_text(), path, "exec"), namespace)
        values = np.ones(1)
        Kernel("void(float64[::1])", namespace["double"]).run(values)
        return values[0], capsys.readouterr().err

    return run


def test_the_first_build_says_why_it_waits_and_later_ones_use_its_files(build):
    result, said = build()
    assert result == 2
    assert "building kernels for this CPU" in said
    assert build() == (2, "")


def test_a_change_in_any_file_beside_the_function_builds_it_anew(build, tmp_path):
    build()
    (tmp_path / "helpers.py").write_text("FACTOR = 2")
    assert "building" in build()[1]


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_damaged_file_is_replaced(build, cache, suffix):
    build()
    (path,) = cache.rglob(f"*.{suffix}")
    path.write_bytes(path.read_bytes()[:40])
    assert [build()[0], build()[0], build()] == [2, 2, (2, "")]


def test_without_a_folder_to_write_to_it_is_built_each_time(build, cache):
    cache.write_text("A file is in the way.")
    for _ in range(2):
        result, said = build()
        assert result == 2
        assert "set NUMBA_CACHE_DIR" in said


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such modes")
def test_a_folder_that_others_can_write_to_is_not_read(build, cache):
    build()
    (cache / "sb3_marl").chmod(0o777)
    assert "set NUMBA_CACHE_DIR" in build()[1]


def test_a_full_disk_does_no_harm(build, monkeypatch):
    def refuse(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("numba.core.caching.IndexDataCacheFile.save", refuse)
    assert build()[0] == 2


def test_the_users_folder_is_used_and_numbas_setting_is_left_alone(build, cache, tmp_path, monkeypatch):
    import numba

    before = numba.config.CACHE_DIR
    build()
    assert before == numba.config.CACHE_DIR
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "theirs"))
    build()
    assert list((tmp_path / "theirs").rglob("*.nbc"))


def test_a_kernel_refuses_other_types(cache):
    def double(values):
        values[0] *= 2

    run = Kernel("void(float64[::1])", double).run
    for values in (np.ones(1, np.float32), np.ones((1, 1)), np.ones(4)[::2]):
        with pytest.raises(TypeError, match="No matching definition"):
            run(values)


def test_processes_may_fill_the_cache_at_once(tmp_path, cache):
    def start():
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([sys.executable, "-c", PROGRAM], cwd=tmp_path, **pipes)

    assert [process.communicate()[0] for process in [start(), start()]] == ["2.0\n"] * 2
    assert start().communicate() == ("2.0\n", "")
