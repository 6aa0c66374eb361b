"""A ``VecEnv``'s attributes and methods reach the layer of the user's env that owns them."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Discrete, Tuple
from mpe2 import simple_spread_v4
from pettingzoo.utils.wrappers import BaseParallelWrapper, BaseWrapper
from stable_baselines3.common.monitor import Monitor

from sb3_marl import as_team, make_vec_env
from sb3_marl.wrappers import TeamReward
from tests.games import LINE, Game
from tests.processes import fork_env_workers


class Curriculum:
    level = 0

    def promote(self, by):
        self.level += by
        return self.level


class ParallelCurriculum(Curriculum, BaseParallelWrapper):
    pass


class AECCurriculum(Curriculum, BaseWrapper):
    pass


class GymnasiumCurriculum(Curriculum, gymnasium.Wrapper):
    pass


class Pair(gymnasium.Env):
    observation_space = action_space = Tuple([Discrete(2)] * 2)

    def reset(self, seed=None, options=None):
        return (0, 0), {}

    def step(self, action):
        return (0, 0), 0.0, False, False, {}


#: The curriculum is neither the outermost layer nor the innermost.
ENVS = {
    "parallel": lambda: BaseParallelWrapper(ParallelCurriculum(Game())),
    "AEC": lambda: BaseWrapper(AECCurriculum(simple_spread_v4.env())),
    "Tuple": lambda: as_team(gymnasium.Wrapper(GymnasiumCurriculum(Pair()))),
    "one agent": lambda: gymnasium.Wrapper(GymnasiumCurriculum(gymnasium.make("CartPole-v1"))),
}


def assert_reaches_the_curriculum(env):
    env.set_attr("level", 5, indices=1)
    assert env.env_method("promote", by=1) == [1, 6]
    assert env.get_attr("level") == [1, 6]
    assert env.env_is_wrapped(Curriculum) == [True, True]
    assert env.env_is_wrapped(gymnasium.wrappers.ClipAction) == [False, False]
    assert not env.has_attr("levels")


@pytest.mark.parametrize("form", ENVS)
def test_a_wrapper_in_the_middle_is_reached(form):
    assert_reaches_the_curriculum(make_vec_env(ENVS[form], 2))


def test_an_agents_spaces_are_methods_and_the_joint_spaces_attributes():
    env = make_vec_env(ENVS["Tuple"])
    assert env.env_method("action_space", "agent_1") == [Discrete(2)]
    assert env.get_attr("action_space") == [env.action_space]


def test_the_env_gets_new_names_and_those_that_a_wrapper_copies_or_passes_on():
    class Copying(BaseParallelWrapper):
        terminal = property(lambda self: self.env.terminal)

        def __init__(self, env):
            super().__init__(env)
            self.length = env.length

    game = Game()
    wrapper = Copying(game)
    env = make_vec_env(wrapper)
    for name, value in {"length": 9, "terminal": True, "weather": "rain"}.items():
        env.set_attr(name, value)
    assert (wrapper.length, game.length, game.terminal, game.weather) == (9, 9, True, "rain")
    assert env.get_attr("env") == [wrapper]


def test_a_name_that_the_adapter_also_uses_is_set_on_the_env():
    class RedTeam(Game):
        team = "red"
        _steps = 7

    game = RedTeam()
    env = make_vec_env(game)
    env.set_attr("team", "blue")
    assert game.team == "blue"
    assert env.get_attr("_steps") == [7]
    env.reset()
    assert env.step(np.zeros((1, 2)))[1] == 1


@pytest.mark.filterwarnings("error")
def test_a_monitor_inside_a_team_is_not_taken_for_the_teams():
    assert make_vec_env(lambda: as_team(Monitor(Pair()))).env_is_wrapped(Monitor) == [False]


class OnePerProcess(Game):
    """Like libsumo, whose simulation is global."""

    is_running = False

    def __init__(self):
        assert not OnePerProcess.is_running
        OnePerProcess.is_running = True
        super().__init__()


def test_workers_build_one_copy_each_and_reach_its_wrappers(monkeypatch):
    fork_env_workers(monkeypatch)
    env = TeamReward(make_vec_env(lambda: BaseParallelWrapper(ParallelCurriculum(OnePerProcess())), 2, n_workers=2))
    try:
        env.reset()
        assert env.step(np.zeros((2, 2)))[1].tolist() == [1, 1]
        assert not OnePerProcess.is_running
        assert_reaches_the_curriculum(env)
        assert env.env_method("observation_space", "a") == [LINE, LINE]
    finally:
        env.close()
