"""``sb3-marl tune``"""

import re
from pathlib import Path

import pytest

from sb3_marl import load
from sb3_marl.algorithms import ALGORITHMS
from sb3_marl.cli import main
from sb3_marl.experiments.runs import Run
from sb3_marl.experiments.search_spaces import default_space
from sb3_marl.experiments.tuning import Search
from sb3_marl.utils.yaml_reader import read_yaml
from tests.helpers.experiments import shorten_wait_for_stale_lock

ENV = ["--env", "tests.experiments.envs:hunt"]
SMALL = ["-n", "24", "-params", "learning_starts:4", "batch_size:4", "buffer_size:100", "tau:1"]


def tune(
    folder, *flags, space="learning_rate: {low: 1e-3, high: 0.05, log: true}\npolicy_kwargs.net_arch: [[4], [4, 4]]"
):
    (folder / "space.yml").write_text(space)
    search = ["--space", str(folder / "space.yml"), "--n-startup-trials", "3", "--n-evaluations", "2"]
    return main(
        ["tune", *ENV, *SMALL, "-f", str(folder), *search, "--eval-episodes", "1", "--score-by", "hunter_*", *flags]
    )


def test_a_study_prunes_resumes_and_writes_settings_that_train_takes(tmp_path, capsys):
    assert tune(tmp_path, "--n-trials", "2") == 0
    assert tune(tmp_path, "--n-trials", "10") == 0
    printed = capsys.readouterr().out
    trials = re.findall(r'\[(\d+)/\d+] (scored \S+|pruned).* with {"learning_rate": (\S+),', printed)
    assert [int(number) for number, _, _ in trials] == list(range(1, 11))
    assert len({rate for _, _, rate in trials}) == 10
    assert "pruned after 12 steps" in printed

    _, best_rate = max((float(end.split()[1]), float(rate)) for _, end, rate in trials if end != "pruned")
    (best_file,) = tmp_path.rglob("best.yml")
    assert read_yaml(best_file)["learning_rate"] == best_rate
    assert main(["train", *ENV, "--conf-file", str(best_file), "-f", str(tmp_path)]) == 0
    model = load(tmp_path / "maddpg/tests.experiments.envs-hunt_1")
    assert (model.learning_rate, model.num_timesteps, model.tau) == (best_rate, 24, 1)

    assert tune(tmp_path, "-n", "30") == 1
    assert "choose another --study-name" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:The value of `grace_period`")
@pytest.mark.parametrize("lock", ["file", "link"])
def test_a_study_goes_on_after_a_kill_in_the_middle_of_a_write(lock, tmp_path, monkeypatch, capsys):
    """The first release locked with a link, which pointed nowhere if the log folder was given as a relative path."""
    shorten_wait_for_stale_lock(monkeypatch, 0.2)
    monkeypatch.chdir(tmp_path)
    assert tune(Path("."), "--n-trials", "1") == 0
    (journal,) = Path(".").rglob("trials.log")
    journal.write_bytes(journal.read_bytes() + b'{"op_code":4,"wor')
    if lock == "link":
        journal.with_name("trials.log.lock").symlink_to(journal)
    else:
        journal.with_name("trials.log.lock").touch()
    monkeypatch.setattr("os.symlink", None)  # Windows gives it to few users.
    assert tune(Path("."), "--n-trials", "2") == 0
    assert re.findall(r"\[(\d)/\d] scored", capsys.readouterr().out) == ["1", "2"]


def test_a_trial_that_diverges_does_not_end_the_study(tmp_path, capsys):
    assert tune(tmp_path, "--n-trials", "3", "--n-startup-trials", "3", space="learning_rate: [1e30, 0.001]") == 0
    assert "diverged" in capsys.readouterr().out
    assert read_yaml(next(tmp_path.rglob("best.yml")))["learning_rate"] == 0.001


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ("gama: [0.9]", "Did you mean 'gamma'"),
        ("gamma: {low: 0.9, high: 1.5}", "gamma must be a finite number of at least 0 and at most 1"),
        ("gamma: {low: 0, high: 1, log: true}", "gamma's low must be a finite number above 0"),
        ("gamma: 0.9", "must be a list of choices"),
        ("tau: [0.1]", "fixes every setting"),
    ],
)
def test_a_bad_space_is_refused_before_any_trial(space, message, tmp_path, capsys):
    assert tune(tmp_path, space=space) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "maddpg").exists()


def test_the_default_space_leaves_out_what_a_temperature_replaces():
    plain, softmax = default_space("idqn", {}), default_space("idqn", {"boltzmann_temperature": 0.1})
    assert plain.keys() - softmax.keys() == {"exploration_fraction"}


def test_every_algorithm_takes_its_default_space_and_keeps_a_falling_rate():
    for algo in ALGORITHMS:
        settings = {"learning_rate": "lin_0.1", "policy_kwargs": {"net_arch": [2]}}
        search = Search(Run(algo, "CartPole-v1", 0, settings), default_space(algo, settings), 1, 1, None)
        search.check("cpu")
    assert search.run_at({"learning_rate": 0.5}).settings["learning_rate"] == "lin_0.5"
