"""``sb3-marl``, from its flags to its files."""

import signal

import pytest
from PIL import Image

from sb3_marl import evaluate_agents, load, make_vec_env
from sb3_marl.cli import main
from tests.helpers import same_weights
from tests.helpers.training import n_rollouts
from tests.processes import ForkedPython

ENV = "batched/simple_spread"
SMALL = [
    "-params",
    "n_envs:4",
    "learning_starts:40",
    "batch_size:8",
    "buffer_size:500",
    "gradient_steps:1",
    "train_freq:1",
]
RUN = "maddpg/batched-simple_spread_1"


def train(folder, *flags):
    return main(["train", "--algo", "MADDPG", "--env", ENV, "--seed", "1", "-f", str(folder), *SMALL, *flags])


def model_in(run):
    return load(run / "batched-simple_spread")


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")
    assert train(folder, "-n", "4e2", "--eval-freq", "200", "--eval-episodes", "1") == 0
    return folder


def test_train_writes_rl_zoos_layout(logs):
    files = {str(path.relative_to(logs / RUN)) for path in (logs / RUN).rglob("*.*")}
    assert files == {
        "batched-simple_spread.zip",
        "batched-simple_spread/args.yml",
        "batched-simple_spread/config.yml",
        "best_model.zip",
        "evaluations.npz",
        "progress.csv",
    }
    assert (model_in(logs / RUN).num_timesteps, model_in(logs / RUN).batch_size) == (400, 8)
    assert (logs / RUN / "progress.csv").read_text().splitlines()[-1].startswith("400,")


def test_eval_finds_the_run_and_can_score_it_on_the_real_env(logs, capsys):
    env = make_vec_env("mpe/simple_spread-v4", env_kwargs={"continuous_actions": True})
    expected = str(evaluate_agents(model_in(logs / RUN), env, 2, seed=9))
    for flags in (["--env", ENV, "-f", str(logs)], [str(logs / RUN), "--env", "mpe/simple_spread-v4"]):
        assert main(["eval", *flags, "--episodes", "2", "--seed", "9"]) == 0
        assert capsys.readouterr().out.strip() == expected


def test_enjoy_shows_a_window_or_writes_a_gif(logs, tmp_path):
    assert main(["enjoy", str(logs / RUN), "-n", "2", "--load-best"]) == 0
    assert main(["enjoy", str(logs / RUN), "-n", "6", "--gif", str(tmp_path / "team.gif")]) == 0
    with Image.open(tmp_path / "team.gif") as gif:
        assert gif.size == (360, 360)
        assert gif.n_frames > 3


def test_an_entity_team_resumes_plays_at_another_size_and_samples_repeatably(tmp_path, capsys):
    flags = ["--algo", "mappo", "--env", "batched/hide_and_seek", "-f", str(tmp_path)]
    assert main(["train", *flags, "-n", "12", "-params", "n_envs:2", "n_steps:4", "--save-replay-buffer"]) == 0
    assert main(["train", *flags, "-n", "16", "--resume"]) == 0
    assert n_rollouts(load(tmp_path / "mappo/batched-hide_and_seek_1/batched-hide_and_seek")) == 2
    capsys.readouterr()
    printed = []
    for _ in range(2):
        assert (
            main(["enjoy", *flags, "--env-kwargs", "n_hiders:3", "--stochastic", "--no-render", "--episodes", "1"]) == 0
        )
        printed.append(capsys.readouterr().out)
    assert printed[0] == printed[1]
    assert "hider_2" in printed[0]


def test_both_names_of_ddpg_share_their_runs(tmp_path):
    flags = ["--env", "Pendulum-v1", "-f", str(tmp_path)]
    assert main(["train", "--algo", "ddpg", *flags, "-n", "2"]) == 0
    assert main(["eval", "--algo", "iddpg", *flags, "--episodes", "1"]) == 0


def test_check_fails_only_on_errors(capsys):
    assert main(["check", "--env", "tests.games:Game"]) == 0
    assert main(["check", "--env", "tests.envs.test_vector_envs:FourValues"]) == 1
    assert "error: The env's step() returned 4 values" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--algo", "madpg"], "Did you mean 'maddpg'"),
        (["--env", "batched/spread"], "Did you mean 'batched/simple_spread'"),
        (["-params", "gama:0.9"], "Did you mean 'gamma'"),
        (["-params", "gamma", "0.9"], "takes KEY:VALUE"),
        (["--env-kwargs", "curriculum:True"], "does not support curriculum"),
        (["--conf-file", "missing.yml"], "missing.yml"),
        (["--resume"], "holds no maddpg run"),
    ],
)
def test_a_refused_run_says_why_and_leaves_nothing(tmp_path, capsys, flags, message):
    assert train(tmp_path, *flags) == 1
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_resume_refuses_other_settings(logs, capsys):
    assert train(logs, "--resume", "-params", "gamma:0.5") == 1
    assert "these flags change gamma" in capsys.readouterr().err


def test_a_runs_folder_cannot_choose_code_to_import(tmp_path, capsys):
    assert main(["train", "--env", "tests.games:Game", "-n", "5", "-f", str(tmp_path)]) == 0
    assert main(["eval", str(tmp_path / "maddpg/tests.games-Game_1")]) == 1
    assert "imports code. If you trust it, pass it as --env" in capsys.readouterr().err


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    assert train(folder, "-n", "800") == 0
    return model_in(folder / RUN)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_a_stopped_run_resumes_to_the_same_weights(unbroken, tmp_path, number):
    flags = ["--env", ENV, "--seed", "1", "-f", str(tmp_path), *SMALL, "-n", "800"]
    periodic = ["--save-freq", "60"] if number == signal.SIGKILL else []
    with ForkedPython("-m", "sb3_marl", "train", *flags, *periodic) as process:
        next(line for line in process.stdout if "return while exploring" in line)
        process.send_signal(number)
        output = process.stdout.read()
    if number != signal.SIGKILL:
        assert process.returncode == 128 + number
        assert "--resume" in output
    assert 0 < load(tmp_path / RUN / "checkpoint").num_timesteps < 800
    assert main(["train", "--resume", str(tmp_path / RUN)]) == 0
    assert same_weights(model_in(tmp_path / RUN), unbroken)
    assert not (tmp_path / RUN / "checkpoint.zip").exists()


def test_resume_keeps_the_flags_for_saving_and_evaluating(tmp_path, capsys):
    assert train(tmp_path, "-n", "40", "--save-replay-buffer", "--eval-freq", "40", "--eval-episodes", "1") == 0
    assert "ended before its first update" in capsys.readouterr().out
    assert main(["train", "--resume", str(tmp_path / RUN), "-n", "80"]) == 0
    assert "Eval num_timesteps=80" in capsys.readouterr().out
    assert load(tmp_path / RUN / "checkpoint").num_timesteps == 80
    assert main(["train", "--resume", str(tmp_path / RUN), "-n", "10"]) == 1
    assert "taken 80 steps already" in capsys.readouterr().err
