"""The pretrained teams score what they are said to, and serve as opponents, experts and starting points."""

import imageio_ffmpeg
import numpy as np
import pytest

from benchmarks.board_games import exploitability, losing_lines
from sb3_marl import IDQN, MADDPG, MAPPO, MASAC, make_vec_env, zoo
from sb3_marl.algorithms import find_algorithm
from sb3_marl.cli import main
from sb3_marl.envs.make import BATCHED_TASKS
from sb3_marl.experiments.scores import FIRST_SCORING_SEED, roles, score_model
from sb3_marl.imitation import GAILRewardWrapper, record_demonstrations
from sb3_marl.wrappers import FixedAgents
from sb3_marl.zoo.catalogue import tuned_settings
from sb3_marl.zoo.teams import FOLDER
from tests.helpers import act, same_weights, weights
from tests.helpers.training import n_updates


def env_of(algo, task, n_envs):
    record = zoo.describe(algo, task)
    return make_vec_env(record["env"], n_envs, env_kwargs=record["env_kwargs"])


def test_every_task_and_family_is_there_within_five_megabytes():
    envs = {zoo.describe(algo, task)["env"] for algo, task in zoo.available()}
    others = {"openspiel/leduc_poker", "jaxmarl/2s3z", "jaxmarl/6h_vs_8z", "jaxmarl/overcooked"}
    assert envs == BATCHED_TASKS.keys() - {"batched/learning_rates"} | others
    for family in (MADDPG, MASAC, IDQN, MAPPO):
        assert any(issubclass(find_algorithm(algo), family) for algo, _ in zoo.available() if algo != "league")
    assert sum(path.stat().st_size for path in FOLDER.rglob("*.*")) < 5e6


#: JAX takes many seconds to compile each map of SMAX.
SLOW_TASKS = ("2s3z", "6h_vs_8z")
TEAMS = [
    pytest.param(algo, task, marks=pytest.mark.slow if task in SLOW_TASKS else ()) for algo, task in zoo.available()
]


@pytest.mark.parametrize(("algo", "task"), TEAMS)
def test_a_team_scores_as_recorded_and_its_command_still_means_its_settings(algo, task):
    record = zoo.describe(algo, task)
    result = score_model(zoo.load(algo, task), env_of(algo, task, 100), 100, seed=FIRST_SCORING_SEED)
    for role, agents in roles(result.returns).items():
        returns = np.mean([result.returns[agent] for agent in agents], axis=0)
        # Another CPU rounds differently, which can turn a few episodes. This is one standard error.
        # A team that has won every battle shows no spread, so it may lose three.
        slack = 0.005 if result.success_rate is None else 0.04
        assert returns.mean() == pytest.approx(record["score"][role], abs=slack + returns.std() / 10)
    if not record["command"].startswith("sb3-marl train"):
        return  # Its settings are from recommend.
    settings = {"env_kwargs": {}} | tuned_settings(algo, record["env"])
    _, _, length = record["command"].partition(" -n ")
    if length:
        settings["n_timesteps"] = int(length)
    assert settings == {"env_kwargs": record["env_kwargs"]} | record["settings"]


def test_no_line_of_play_beats_the_tic_tac_toe_player():
    assert losing_lines(zoo.load("league", "tictactoe")) == 0


def test_the_leduc_player_is_hard_to_exploit():
    assert exploitability(zoo.load("league", "openspiel/leduc_poker"), "leduc_poker") < 0.25


def test_names():
    assert same_weights(zoo.load("MADDPG", "mpe/simple_spread-v4"), zoo.load("maddpg", "batched/simple_spread"))
    assert zoo.describe("league", "classic/connect_four-v3")["env"] == "batched/connect_four"
    assert zoo.describe("mappo", "jaxmarl/2s3z") == zoo.describe("mappo", "2s3z")
    with pytest.raises(ValueError, match="no team for 'openspiel/connect_four'"):  # Its observations differ.
        zoo.load("league", "openspiel/connect_four")
    with pytest.raises(ValueError, match="Did you mean 'simple_tag'"):
        zoo.load("maddpg", "simple_tog")
    with pytest.raises(ValueError, match="For that task, it has 'gasil'"):
        zoo.load("maddpg", "rescue")


def test_a_team_as_an_opponent_and_as_an_expert():
    env, team = env_of("maddpg", "simple_tag", 2), zoo.load("maddpg", "simple_tag")
    before, settings = weights(team), {"learning_starts": 4, "batch_size": 4, "buffer_size": 100}
    assert MADDPG("MlpPolicy", FixedAgents(env, {"adversary_*": team}), **settings).learn(12).agents == ["agent_0"]
    assert (
        MADDPG("MlpPolicy", GAILRewardWrapper(env, record_demonstrations(team, env, 2), cloning_steps=2), **settings)
        .learn(12)
        .updater.n_updates
    )
    assert same_weights(before, team)


def test_a_warm_start_plays_well_from_its_first_step_and_its_actors_wait_for_the_new_critics():
    team, env = zoo.load("maddpg", "simple_spread"), env_of("maddpg", "simple_spread", 100)
    before = act(team, seen := env.reset())
    team.set_env(env)
    team.learn(5300)
    assert n_updates(team) >= 12
    assert np.mean([episode["r"] for episode in team.ep_info_buffer]) > -12  # Random actions score -25.
    assert np.abs(act(team, seen) - before).mean() < 0.01


def test_an_algorithms_first_team_needs_no_extra(tmp_path, capsys):
    assert main(["enjoy", "--algo", "mappo", "-n", "1", "--gif", str(tmp_path / "team.gif")]) == 0
    assert "team for hide_and_seek" in capsys.readouterr().err


def test_the_commands_fall_back_on_the_zoo(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["enjoy", "--env", "simple_tag", "-n", "3", "--mp4", "pipe:tag"]) == 0
    assert "the zoo's maddpg team for simple_tag" in capsys.readouterr().err
    assert imageio_ffmpeg.count_frames_and_secs(tmp_path / "pipe:tag")[0] == 3

    assert main(["train", "--env", "batched/simple_spread", "-n", "2", "-params", "n_envs:1"]) == 0
    for flags, of_the_zoo in (([], False), (["--zoo"], True)):
        assert main(["eval", "--env", "batched/simple_spread", "--episodes", "1", *flags]) == 0
        assert ("the zoo's" in capsys.readouterr().err) == of_the_zoo
    assert main(["eval", "--env", "batched/simple_tag", "-f", "logs"]) == 1
    assert "holds no such maddpg run" in capsys.readouterr().err
