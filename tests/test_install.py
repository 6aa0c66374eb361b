"""Installed outside the checkout, the package trains, saves, loads, predicts, and shows a team of its zoo."""

import os
import runpy
import shutil
import subprocess
from itertools import product

import setuptools
from packaging import tags
from packaging.requirements import Requirement

from tests.helpers import ROOT, run_python

PROGRAM = """
import os
import sys

sys.modules["supersuit"] = None  # Importing it now fails, as it does where it has no wheels.
from mpe2 import simple_spread_v4
import sb3_marl
from sb3_marl.cli import main

assert sb3_marl.__file__.startswith(os.environ["PYTHONPATH"]), sb3_marl.__file__
assert main("train --env batched/simple_spread -n 60 -params n_envs:2 learning_starts:50".split()) == 0
model = sb3_marl.load("logs/maddpg/batched-simple_spread_1/batched-simple_spread")
env = simple_spread_v4.parallel_env(continuous_actions=True)
env.step(model.predict(env.reset()[0])[0])
assert main("enjoy --env simple_tag -n 2 --gif tag.gif".split()) == 0
print(sb3_marl.zoo.preset("coach")["batch_size"])
"""


def install(requirement, site):
    """Return the contents of the package's installed files."""
    flags = ["--no-deps", "--no-index", "--no-build-isolation", "--no-compile"]
    run_python("-m", "pip", "install", *flags, "--target", site, requirement)
    files = [site / "bin" / "sb3-marl", *(path for path in (site / "sb3_marl").rglob("*") if path.is_file())]
    return {path.relative_to(site): path.read_bytes() for path in files}


def test_a_wheel_and_a_git_url_install_the_same_working_package(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "sb3_marl", source / "sb3_marl", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "--message", "Test"]):
        subprocess.run([*git, *command], cwd=source, check=True, capture_output=True)
    run_python("-m", "build", "--wheel", "--no-isolation", cwd=source)
    (wheel,) = source.glob("dist/*.whl")

    site = tmp_path / "site"
    assert install(wheel, site) == install(f"git+{source.as_uri()}", tmp_path / "from git")
    assert run_python("-c", PROGRAM, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}).endswith("64\n")


#: The wheels on PyPI of tinyscaler 1.2.8, which SuperSuit needs, for the Pythons that this package supports.
TINYSCALER_WHEELS = [
    "cp311-cp311-macosx_10_9_universal2",
    "cp311-cp311-manylinux_2_17_x86_64.manylinux2014_x86_64",
    "cp311-cp311-win_amd64",
    "cp312-cp312-macosx_10_9_universal2",
    "cp312-cp312-manylinux_2_17_x86_64.manylinux2014_x86_64",
    "cp312-cp312-win_amd64",
]
#: By ``sys.platform`` and ``platform.machine()``, the platform tags that pip accepts there.
MACHINES = {
    ("linux", "x86_64"): ["manylinux2014_x86_64"],
    ("linux", "aarch64"): ["manylinux2014_aarch64"],
    ("win32", "AMD64"): ["win_amd64"],
    ("win32", "ARM64"): ["win_arm64"],
    ("darwin", "arm64"): list(tags.mac_platforms((14, 0), "arm64")),
    ("darwin", "x86_64"): list(tags.mac_platforms((14, 0), "x86_64")),
}


def test_supersuit_is_required_exactly_where_pip_finds_wheels(monkeypatch):
    """Anywhere else, installing it takes a C compiler."""
    declared = {}
    monkeypatch.setattr(setuptools, "setup", declared.update)
    runpy.run_path(str(ROOT / "setup.py"))
    (supersuit,) = (Requirement(line) for line in declared["install_requires"] if line.startswith("supersuit"))
    published = {tag for wheel in TINYSCALER_WHEELS for tag in tags.parse_tag(wheel)}

    for minor, ((system, machine), platforms) in product(range(11, 15), MACHINES.items()):
        has_wheel = not published.isdisjoint(tags.cpython_tags((3, minor), [f"cp3{minor}"], platforms))
        environment = {"python_version": f"3.{minor}", "sys_platform": system, "platform_machine": machine}
        assert supersuit.marker.evaluate(environment) == has_wheel, environment
