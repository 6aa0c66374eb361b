"""Batched tasks with turns: the board games against PettingZoo's, and a user's own."""

import numpy as np
import pytest
from gymnasium import spaces

from sb3_marl import make_vec_env
from sb3_marl.envs.contract import roster_of
from sb3_marl.envs.driver import EnvDriver
from sb3_marl.envs.make import make_env
from sb3_marl.tasks import BatchedTask, Role
from tests.envs.forms import legal_moves

GAMES = {"batched/tictactoe": "classic/tictactoe-v3", "batched/connect_four": "classic/connect_four-v3"}


def assert_same_arrays(first, second):
    assert first.keys() == second.keys()
    for key in first:
        np.testing.assert_array_equal(first[key], second[key], err_msg=key)


def play(name, moves):
    """Both players name each move, and only the mover's counts."""
    env = make_vec_env(name)
    env.reset()
    for move in moves:
        *_, (info,) = env.step(np.array([[move, move]]))
    return env, info


@pytest.mark.parametrize("name", GAMES)
def test_every_move_matches_pettingzoo(name):
    ours = make_vec_env(name, 3)
    theirs = [make_env(GAMES[name]) for _ in range(3)]
    roster = roster_of(ours)
    assert roster.difference(roster_of(make_vec_env(GAMES[name]))) is None
    for game in theirs:
        game.reset()
    observation = ours.reset()
    rng = np.random.default_rng(0)
    results = set()
    for _ in range(150):
        actions = legal_moves(observation, rng)
        for copy, game in enumerate(theirs):
            mover = roster.index[game.agent_selection]
            assert observation["team.present"][copy].tolist() == [mover == 0, mover == 1]
            assert observation["team.waiting"][copy].tolist() == [mover == 1, mover == 0]
            assert observation["block0.mask"][copy, mover].tolist() == game.last()[0]["action_mask"].tolist()
            assert observation["block0.mask"][copy, 1 - mover].all()
            for agent in game.agents:
                assert_same_arrays(roster.unpack(observation, agent, copy), game.observe(agent))
            game.step(actions[copy, mover])
        observation, _, dones, infos = ours.step(actions)
        for game, done, info in zip(theirs, dones, infos, strict=True):
            assert info["agent_rewards"].tolist() == list(game.rewards.values())
            assert info["agent_terminated"].tolist() == list(game.terminations.values()) == [done, done]
            assert not info["agent_truncated"].any()
            if done:
                results.add(info["agent_rewards"][0])
                game.reset()
    assert results >= {1, -1}


@pytest.mark.parametrize(
    ("name", "moves", "rewards"),
    [
        ("batched/tictactoe", [0, 4, 8, 1, 7, 6, 2, 5, 3], [0, 0]),
        ("batched/tictactoe", [0, 1, 2, 3, 4, 5, 7, 6, 8], [1, -1]),
        ("batched/connect_four", [int(column) for column in "215621361416156002510550562060322333344444"], [0, 0]),
        ("batched/tictactoe", [4, 4], [0, -1]),
        ("batched/connect_four", [3] * 7, [-1, 0]),
    ],
    ids=["a draw", "a win on the last cell", "a full board", "a taken cell", "a full column"],
)
def test_rare_endings_match_pettingzoo(name, moves, rewards):
    _, info = play(name, moves)
    assert info["agent_rewards"].tolist() == play(GAMES[name], moves)[1]["agent_rewards"].tolist() == rewards
    assert info["agent_terminated"].all()
    assert not info["TimeLimit.truncated"]


def test_boards_as_text_and_as_pictures():
    assert play("batched/tictactoe", [1, 6])[0].describe(0) == "0 3 O\nX 4 7\n2 5 8"
    env, _ = play("batched/connect_four", [0, 0, 5])
    assert env.describe(0).splitlines()[-3:] == ["O . . . . . .", "X . . . . X .", "0 1 2 3 4 5 6"]
    red, green, _ = env.draw(0)[410, 34].tolist()
    assert red > green + 100


class Countdown(BatchedTask):
    """Three players move in a circle, and all are paid 1 a step. The second drops out at step 2. Time is up at 4."""

    def __init__(self, n_envs, passes_to_the_dead=False):
        players = Role(3, spaces.Box(0, 9, (1,)), spaces.Discrete(2))
        super().__init__(n_envs, {"player": players}, max_cycles=4, has_turns=True)
        self.order = np.array([0, 1, 1 if passes_to_the_dead else 2, 0, 2])
        self.steps = np.zeros(n_envs, int)

    def restart(self, copies):
        self.steps[copies] = 0

    def acting(self):
        return {"player": self.order[self.steps, None] == np.arange(3)}

    def observe(self):
        return {"player": np.tile(self.steps[:, None, None], (1, 3, 1))}

    def advance(self, actions):
        self.steps += 1
        return {"player": np.ones((self.num_envs, 1))}

    def terminated(self):
        return {"player": (self.steps[:, None] >= 2) & (np.arange(3) == 1)}


def test_a_users_task_with_turns():
    env = make_vec_env(Countdown)
    env.reset()
    steps = [env.step(np.zeros((1, 3), int)) for _ in range(4)]
    infos = [step[3][0] for step in steps]
    assert [step[0]["team.present"][0].tolist() for step in steps] == [[0, 1, 0], [0, 0, 1], [1, 0, 0], [1, 0, 0]]
    assert [step[0]["team.waiting"][0].tolist() for step in steps] == [[1, 0, 1], [1, 0, 0], [0, 0, 1], [0, 1, 1]]
    assert [info["agent_rewards"].tolist() for info in infos] == [[1, 1, 1]] * 4
    assert np.argwhere([info["agent_terminated"] for info in infos]).tolist() == [[1, 1]]
    assert np.argwhere([info["agent_truncated"] for info in infos]).tolist() == [[3, 0], [3, 2]]
    assert infos[3]["terminal_observation"]["block0.vector"].ravel().tolist() == [4, 0, 4]


def test_a_turn_that_is_nobodys_is_refused():
    env = make_vec_env(Countdown, env_kwargs={"passes_to_the_dead": True})
    env.reset()
    env.step(np.zeros((1, 3), int))
    with pytest.raises(ValueError, match="names no living agent in env 0"):
        env.step(np.zeros((1, 3), int))


def test_a_task_without_turns_may_use_the_hooks_names():
    class Named(BatchedTask):
        def __init__(self, n_envs):
            super().__init__(n_envs, {"player": Role(2, spaces.Box(0, 1, (1,)), spaces.Discrete(2))}, max_cycles=3)
            self.acting = np.zeros((n_envs, 2))
            self.has_turns = self.describe = True

        def restart(self, copies):
            self.acting[copies] = 0

        def observe(self):
            return {"player": self.acting[..., None]}

        def advance(self, actions):
            return {"player": self.acting}

    env = make_vec_env(Named)
    env.reset()
    observation = env.step(np.zeros((1, 2), int))[0]
    assert observation["team.present"].all()
    assert "team.waiting" not in observation


@pytest.mark.parametrize("task", ["batched/tictactoe", Countdown])
def test_stepping_by_arrays_gives_what_the_vec_env_does(task):
    by_arrays, by_infos = (EnvDriver(make_vec_env(task, 4)) for _ in range(2))
    observation = by_arrays.reset()
    by_infos.reset()
    rng = np.random.default_rng(0)
    for timestep in range(20):
        actions = legal_moves(observation, rng)
        quick = by_arrays.step(actions, timestep)
        plain = by_infos.take_in(by_infos.venv.step(actions), timestep)
        for info in [*quick.infos, *plain.infos]:
            info.get("episode", {}).pop("t", None)
        np.testing.assert_equal(quick._replace(infos=quick.infos[:])._asdict(), plain._asdict())
        observation = quick.new_obs
    assert by_arrays.venv.episode_count == by_infos.venv.episode_count > 4
