"""The folder of an exported team: what it holds, what may replace it, and what it needs to run."""

import json
import os
import shutil
import sys
from pathlib import Path

import onnxruntime
import pytest

import sb3_marl
from sb3_marl import IPPO, export_team, runtime
from sb3_marl.cli import main
from tests.games import Game
from tests.helpers import ONE, ROOT, run_python

#: Runs the rest of a program as if only NumPy and onnxruntime were installed.
ON_A_SERVER = """
import sys

class Only:
    def find_spec(name, path, target=None):
        if name.partition(".")[0] not in {*sys.stdlib_module_names, "numpy", "onnxruntime", *sys.argv[1:]}:
            raise ModuleNotFoundError(name)

sys.meta_path.insert(0, Only)
observations = {"a": [1.0]}
"""


def tiny(groups):
    return IPPO("MlpPolicy", Game(), policy_groups=groups, policy_kwargs={"net_arch": []}, seed=0)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    model = tiny("independent")
    return model, export_team(model, tmp_path_factory.mktemp("original") / "new" / "team")


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original[1], tmp_path / "team")


def test_it_runs_with_numpy_and_onnxruntime_alone(original, folder):
    expected = original[0].predict({"a": ONE}, deterministic=True)[0]["a"][0]
    readme = (folder / "README.md").read_text().split("```")[1].removeprefix("python")
    from_package = readme.replace("from runtime", "from sb3_marl.runtime")
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    for code, module in ((readme, "runtime"), (from_package, "sb3_marl")):
        program = f"{ON_A_SERVER}{code}print(actions['a'][0])"
        assert float(run_python("-c", program, module, cwd=folder, env=environment)) == pytest.approx(
            expected, abs=1e-6
        )
    assert not any(str(ROOT).encode() in file for file in contents(original[1]).values())


def test_loading_runs_no_code_and_switches_telemetry_off(folder, monkeypatch):
    (folder / "runtime.py").write_text("raise SystemExit")
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    assert sys.modules["onnxruntime"] is onnxruntime  # It has started already, without telemetry.
    first, second, other = (runtime.load(folder, seed=seed).predict({"a": ONE})[0]["a"] for seed in (0, 0, 1))
    assert first == second != other
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"


def test_an_export_is_replaced_whole_or_not_at_all(folder, monkeypatch):
    monkeypatch.setattr("sb3_marl.export.to_onnx", lambda *_: b"Exporting takes a second.")
    (folder / "__pycache__").mkdir()
    (folder / "__pycache__" / "runtime.cpython-311.pyc").touch()
    before = contents(folder)
    assert Path("actor_1.onnx") in before

    def fail_to_move_in(source, target, rename=os.rename):
        if Path(source).name == "new":
            raise KeyboardInterrupt
        rename(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "rename", fail_to_move_in)
        with pytest.raises(KeyboardInterrupt):
            export_team(tiny("shared"), folder)
    assert contents(folder) == before

    tiny("shared").save(folder.parent / "model")
    monkeypatch.chdir(folder.parent)
    assert main(["export", "model.zip", "--team"]) == 0
    assert sorted(os.listdir(folder)) == ["README.md", "actor_0.onnx", "runtime.py", "team.json"]
    assert sorted(os.listdir()) == ["model.zip", "team"]


@pytest.mark.parametrize("name", ["notes.txt", "actor_9.onnx", "logs/run.csv", "__pycache__/mine.pyc", "team.json"])
def test_a_folder_with_other_things_is_never_emptied(original, folder, name):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text("{}")
    before = contents(folder)
    for path in (folder, folder / name, folder.parent):
        with pytest.raises(FileExistsError, match="Choose"):
            export_team(original[0], path)
    assert contents(folder) == before


def test_other_refusals(original, folder, monkeypatch, capsys):
    monkeypatch.chdir(folder)
    with pytest.raises(ValueError, match="working folder"):
        export_team(original[0], ".")
    with pytest.raises(ValueError, match="Cannot export a dict"):
        export_team({}, "../other")
    for flags, message in (([], "Add --team"), (["--team", "--action-mask"], "Leave the flag for masks out")):
        assert main(["export", "--zoo", "--env", "simple_spread", *flags]) == 1
        assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda team: team.update(format_version=2), "version is 2.*Upgrade sb3_marl"),
        (lambda team: team.pop("format"), "not written by export_team"),
        (lambda team: team.pop("agents"), "is damaged"),
        (lambda team: team["networks"]["actor_0"].update(file="../actor_0.onnx"), "not in the folder"),
        (lambda team: team["networks"]["actor_0"].update(file="actor_1.onnx"), "from another export"),
    ],
)
def test_a_damaged_folder_is_refused(folder, change, message):
    description = json.loads((folder / "team.json").read_text())
    change(description)
    (folder / "team.json").write_text(json.dumps(description))
    with pytest.raises(ValueError, match=message):
        runtime.load(folder)
    with pytest.raises(FileNotFoundError, match="Pass the folder that export_team wrote"):
        runtime.load(folder.parent)


def test_public_names_are_listed_before_their_first_use():
    program = "import sb3_marl, sys; print(set(sb3_marl.__all__) <= set(dir(sb3_marl)), 'numpy' in sys.modules)"
    assert run_python("-c", program) == "True False\n"
    assert not hasattr(sb3_marl, "MAPO")
