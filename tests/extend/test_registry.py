"""Algorithms of one's own are found by a registered name, by an entry point, or as module:Class."""

import sys

import pytest

import sb3_marl
from sb3_marl import MADDPG, CheckpointError
from sb3_marl.algorithms import ALGORITHMS, algorithm_key, find_algorithm, register_algorithm
from sb3_marl.training.off_policy import OffPolicyLearner
from tests.helpers.experiments import forget_registered_algorithms

SOURCE = """
from sb3_marl import MADDPG

class PatientMADDPG(MADDPG):
    policy_delay = 4
"""


@pytest.fixture(autouse=True)
def empty_registry(monkeypatch):
    forget_registered_algorithms(monkeypatch)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A folder on the import path, with the module Own_Algorithms."""
    (tmp_path / "Own_Algorithms.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    sys.modules.pop("Own_Algorithms", None)


def install_entry_point(folder, line):
    metadata = folder / "own-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: own\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(f"[sb3_marl.algorithms]\n{line}\n")


def test_module_and_class_keep_their_case(folder):
    assert find_algorithm(algorithm_key("Own_Algorithms:PatientMADDPG")).SETTINGS["policy_delay"].default == 4


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("Own_Algorithms:PatientMADPG", "Did you mean 'PatientMADDPG'"),
        ("no_such_module:Mine", "failed to import.*PYTHONPATH"),
        ("Own_Algorithms.py:PatientMADDPG", "not a file"),
        ("folder/file:Mine", "not a file"),
        (":Mine", "not a file"),
        ("math:pi", "must be a subclass"),
        ("sb3_marl.training.off_policy:OffPolicyLearner", "Write its build_networks and update"),
        ("mine", "write 'module:Class'"),
    ],
)
def test_a_bad_name_is_explained(folder, name, message):
    with pytest.raises(ValueError, match=message):
        find_algorithm(name)


def test_an_entry_point_is_imported_only_when_it_is_asked_for(folder):
    install_entry_point(folder, "Patient = Own_Algorithms:PatientMADDPG")
    with pytest.raises(ValueError, match="Did you mean 'patient'"):
        find_algorithm("patent")
    assert "Own_Algorithms" not in sys.modules
    assert find_algorithm("patient").__name__ == "PatientMADDPG"


def test_an_entry_point_cannot_replace_an_algorithm_of_the_package(folder):
    install_entry_point(folder, "maddpg = Own_Algorithms:PatientMADDPG")
    assert find_algorithm("maddpg") is MADDPG


def test_a_registered_class_is_found_in_any_case_and_may_be_defined_again():
    for _ in range(2):

        @register_algorithm
        class Mine(MADDPG):
            pass

        assert find_algorithm("MINE") is Mine
    assert "mine" not in ALGORITHMS


def test_registering_refuses_taken_names_paths_and_other_things():
    class Mine(MADDPG):
        pass

    class Other(MADDPG):
        pass

    register_algorithm(Other, "other")
    for name in ("maddpg", "DDPG", "other"):
        with pytest.raises(ValueError, match="is taken"):
            register_algorithm(Mine, name)
    for name in ("../up", "a:b", "", 3):
        with pytest.raises(ValueError, match="letters, digits"):
            register_algorithm(Mine, name)
    with pytest.raises(ValueError, match="must be a subclass"):
        register_algorithm("mine")
    with pytest.raises(ValueError, match="not complete"):
        register_algorithm(OffPolicyLearner)


def test_loading_imports_neither_a_checkpoints_module_nor_an_entry_point(folder):
    install_entry_point(folder, "unimported = Own_Algorithms:Unimported")
    cls = type("Unimported", (MADDPG,), {"__module__": "Own_Algorithms", "algorithm_name": "Unimported"})
    cls("MlpPolicy", "batched/simple_spread", buffer_size=100, device="cpu").save(folder / "model.zip")
    cls.__qualname__ = "Forgotten"

    with pytest.raises(CheckpointError, match="Own_Algorithms.Unimported.*Import that class first"):
        sb3_marl.load(folder / "model.zip")
    assert "Own_Algorithms" not in sys.modules
