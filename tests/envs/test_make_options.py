"""``monitor_dir`` and ``wrapper_class`` of ``make_vec_env``."""

import csv
import json
import shutil
from pathlib import Path

import gymnasium
import numpy as np
import psutil
import pytest
import supersuit
from gymnasium.wrappers import TimeLimit
from pettingzoo.utils import BaseParallelWrapper, BaseWrapper
from stable_baselines3.common.monitor import Monitor, get_monitor_files, load_results
from stable_baselines3.common.vec_env import VecFrameStack

from sb3_marl import IDDPG, make_vec_env
from tests.games import Game, Timetable, team
from tests.helpers import same_weights
from tests.processes import fork_env_workers


def episodes_in(folder):
    """The returns and lengths of the files that SB3's ``load_results`` reads, which itself needs pandas."""
    episodes = []
    for path in get_monitor_files(str(folder)):
        header, *lines = Path(path).read_text().splitlines()
        assert header[0] == "#"
        assert "t_start" in json.loads(header[1:])
        episodes += [(float(row["r"]), int(row["l"])) for row in csv.DictReader(lines)]
    return episodes


def step(env, n_steps):
    env.reset()
    for _ in range(n_steps):
        env.step(np.zeros((env.num_envs, *env.action_space.shape), env.action_space.dtype))


def comings_and_goings():
    stays = {"dies": (0, 2), "late": (3, np.inf), "never": (9, np.inf)}
    return Game(team("stays", *stays), pay=lambda game, agent: float(game.t), stays=stays)


def test_each_agent_has_its_own_return_and_length_and_the_team_counts_once(tmp_path):
    env = make_vec_env(comings_and_goings, 2, monitor_dir=tmp_path)
    step(env, 3)  # These episodes are cut off by the next reset.
    step(env, 11)
    assert episodes_in(tmp_path / "agents/stays") == [(1 + 2 + 3 + 4 + 5, 5)] * 4
    assert episodes_in(tmp_path / "agents/dies") == [(1 + 2, 2)] * 4
    assert episodes_in(tmp_path / "agents/late") == [(4 + 5, 2)] * 4
    assert episodes_in(tmp_path / "agents/never") == []
    assert episodes_in(tmp_path) == [(27 / 4, 5)] * 4


def test_sb3_loads_the_files(tmp_path):
    pytest.importorskip("pandas")
    step(make_vec_env(comings_and_goings, monitor_dir=tmp_path), 10)
    assert load_results(str(tmp_path)).r.tolist() == [27 / 4] * 2
    assert load_results(str(tmp_path / "agents/dies")).l.tolist() == [2, 2]


@pytest.mark.parametrize("has_turns", [False, True])
def test_with_turns_an_agents_length_is_its_moves_and_all_of_its_rewards_count(has_turns, tmp_path):
    kwargs = {"movers": ["a", "b", "a"], "spaces_by_agent": team("a", "b", "c"), "has_turns": has_turns}
    step(make_vec_env(Timetable, env_kwargs=kwargs, monitor_dir=tmp_path), 3)
    assert [episodes_in(tmp_path / "agents" / agent) for agent in "abc"] == [[(6, 2)], [(6, 1)], [(6, 0)]]


def test_a_batched_task_writes_wins_losses_and_moves(tmp_path):
    env = make_vec_env("batched/tictactoe", 3, monitor_dir=tmp_path)
    env.reset()
    for square in (0, 3, 1, 4, 2):
        env.step(np.full((3, 2), square))
    first, second = env.get_attr("possible_agents")[0]
    assert episodes_in(tmp_path / "agents" / first) == [(1, 3)] * 3
    assert episodes_in(tmp_path / "agents" / second) == [(-1, 2)] * 3
    assert episodes_in(tmp_path) == [(0, 5)] * 3


def test_files_change_no_training_and_a_resumed_run_completes_its_episodes(tmp_path):
    def env(name=None):
        return make_vec_env("batched/simple_push", 2, 0, {"max_cycles": 4}, monitor_dir=name and tmp_path / name)

    def model(name=None):
        return IDDPG("MlpPolicy", env(name), learning_starts=4, batch_size=4, seed=0)

    assert same_weights(model("unbroken").learn(16), model().learn(16))
    model("first").learn(4).save(tmp_path / "model", include=["replay_buffer"])
    IDDPG.load(tmp_path / "model", env("resumed"), force_reset=False).learn(12, reset_num_timesteps=False)
    episodes = episodes_in(tmp_path / "resumed/agents/agent_0")
    assert [length for _, length in episodes] == [4] * 4
    assert episodes == episodes_in(tmp_path / "unbroken/agents/agent_0")


def test_a_single_agent_has_one_file_and_takes_gymnasiums_wrappers(tmp_path):
    wrapper = {"wrapper_class": gymnasium.wrappers.TimeLimit, "wrapper_kwargs": {"max_episode_steps": 3}}
    step(make_vec_env("CartPole-v1", 2, monitor_dir=str(tmp_path), **wrapper), 7)
    assert episodes_in(tmp_path) == [(3, 3)] * 4
    assert [path.name for path in tmp_path.iterdir()] == ["monitor.csv"]


def test_a_single_agents_own_monitor_hides_no_episode(tmp_path):
    step(make_vec_env(TimeLimit(Monitor(gymnasium.make("CartPole-v1")), 3), monitor_dir=tmp_path), 7)
    assert episodes_in(tmp_path) == [(3, 3)] * 2


def test_workers_wrap_each_copy_and_monitors_see_the_wrapped_rewards(tmp_path, monkeypatch):
    fork_env_workers(monkeypatch)
    wrapper = {"wrapper_class": supersuit.clip_reward_v0, "wrapper_kwargs": {"upper_bound": 0.25}}
    env = make_vec_env(Game, 2, n_workers=1, monitor_dir=tmp_path, **wrapper)
    step(env, 5)
    env.close()
    assert episodes_in(tmp_path) == episodes_in(tmp_path / "agents/b") == [(1.25, 5)] * 2


def test_an_env_that_is_built_is_wrapped_too():
    assert make_vec_env(Game(), wrapper_class=BaseParallelWrapper).env_is_wrapped(BaseParallelWrapper) == [True]


def test_ids_neither_leave_the_folder_nor_collide(tmp_path):
    ids = ["ok", "../../up", "..", "", "Red", "red", 7, "7", "a/b", "a_b", "NUL", "é", "x" * 300, "[a]\n"]
    game = Game(team(*ids), length=1, pay=lambda game, agent: float(ids.index(agent)))
    step(make_vec_env(game, monitor_dir=tmp_path / "logs"), 1)
    names = ["ok", "______up#1", "__#2", "#3", "Red#4", "red#5", "7#6", "7#7", "a_b#8", "a_b", "NUL#10", "é#11"]
    names += ["x" * 48 + "#12", "_a__#13"]
    assert [episodes_in(tmp_path / "logs/agents" / name) for name in names] == [[(n, 1)] for n in range(len(ids))]
    assert len(list(tmp_path.rglob("*.csv"))) == len(ids) + 1


def test_no_file_stays_open(tmp_path):
    env = make_vec_env(Game, monitor_dir=tmp_path)
    step(env, 5)
    assert [file for file in psutil.Process().open_files() if file.path.endswith("monitor.csv")] == []


def test_a_second_env_adds_its_rows_to_those_of_the_first(tmp_path):
    first = make_vec_env(Game, monitor_dir=tmp_path)
    step(first, 5)
    step(make_vec_env(Game, env_kwargs={"length": 2}, monitor_dir=tmp_path), 2)
    step(first, 5)
    assert episodes_in(tmp_path) == episodes_in(tmp_path / "agents/a") == [(5, 5), (2, 2), (5, 5)]
    assert load_results(tmp_path)["l"].tolist() == [5, 2, 5]  # It sorts by time.


@pytest.mark.parametrize("text", ['#{"t_start": 1}\nr,l,t,won\n1,1,1,1\n', '#{"t_start": 1}\nr,l,t\n1,', "notes"])
def test_a_file_that_takes_no_more_rows_is_left_alone(text, tmp_path):
    (tmp_path / "monitor.csv").write_text(text)
    step(make_vec_env(Game, monitor_dir=tmp_path), 5)
    assert (tmp_path / "monitor.csv").read_text() == text
    (tmp_path / "monitor.csv").unlink()
    assert episodes_in(tmp_path) == [(5, 5)]


def test_rows_that_cannot_be_written_are_written_later(tmp_path):
    env = make_vec_env(Game, monitor_dir=tmp_path)
    shutil.rmtree(tmp_path / "agents/a")
    (tmp_path / "agents/a").touch()
    with pytest.warns(UserWarning, match="cannot be written"):
        step(env, 10)
    (tmp_path / "agents/a").unlink()
    env.close()
    assert episodes_in(tmp_path / "agents/a") == episodes_in(tmp_path / "agents/b") == [(5, 5)] * 2


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("batched/simple_push", {"wrapper_class": BaseParallelWrapper}, "a batched task is one object"),
        (Game, {"wrapper_class": gymnasium.wrappers.ClipAction}, "for Gymnasium's API, but the env has PettingZoo's"),
        (Game, {"wrapper_class": BaseWrapper}, "AEC API, but the env has PettingZoo's parallel"),
        ("CartPole-v1", {"wrapper_class": BaseParallelWrapper}, "but the env has Gymnasium's"),
        (Game, {"wrapper_class": VecFrameStack}, r"Write VecFrameStack\(make_vec_env"),
        (Game, {"wrapper_class": "supersuit.clip_reward_v0"}, "must be a class or a function"),
        (Game, {"wrapper_class": lambda env: None}, "returned None"),
        (Game, {"wrapper_kwargs": {"n": 1}}, "needs a wrapper_class"),
        (Game, {"wrapper_class": BaseParallelWrapper, "wrapper_kwargs": [1]}, "must be a dict"),
        (Game, {"monitor_dir": True}, "the path of a folder"),
        (Game, {"monitor_dir": __file__}, "is a file"),
    ],
)
def test_bad_options_are_refused(env, options, message):
    with pytest.raises(ValueError, match=message):
        make_vec_env(env, **options)
