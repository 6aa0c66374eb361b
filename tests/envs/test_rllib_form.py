"""Envs in RLlib's form, and those half ported from it."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import ParallelEnv

from sb3_marl import IDQN, check_env, evaluate_agents, make_vec_env
from tests.envs.forms import THREE, Relay, only, outcomes, seen
from tests.games import LINE
from tests.helpers.buffers import stored

OBSERVED = dict.fromkeys("abc", LINE)
ACTIONS = dict.fromkeys("abc", THREE)
NOBODY = [False, False, False]


class MultiAgentEnv(gymnasium.Env):
    """The defaults of RLlib's base class."""

    agents = possible_agents = []
    observation_space = action_space = observation_spaces = action_spaces = None


def relay(base, **attributes):
    return type("Env", (Relay, base), attributes)()


SHARED = {"observation_space": LINE, "action_space": THREE}
BY_AGENT = {"observation_spaces": OBSERVED, "action_spaces": ACTIONS}
DICTS = {"observation_space": spaces.Dict(OBSERVED), "action_space": spaces.Dict(ACTIONS)}
GETTERS = {"get_observation_space": lambda self, agent: LINE, "get_action_space": lambda self, agent: THREE}
METHODS = {"observation_space": lambda self, agent: LINE, "action_space": lambda self, agent: THREE}
LISTED = {"possible_agents": list("abc")}
VARIANTS = {
    "dicts of spaces": relay(MultiAgentEnv, **LISTED, **BY_AGENT),
    "getters": relay(MultiAgentEnv, **LISTED, **GETTERS),
    "old, one space for all": relay(MultiAgentEnv, _agent_ids=set("cba"), possible_agents=list("cab"), **SHARED),
    "old, Dict spaces": relay(MultiAgentEnv, _agent_ids=set("abc"), **DICTS),
    "Dict spaces alone": relay(gymnasium.Env, **DICTS),
    "wrapped": gymnasium.wrappers.OrderEnforcing(relay(MultiAgentEnv, **LISTED, **BY_AGENT)),
    "no base class": relay(object, **BY_AGENT),
    "ported, with RLlib's spaces": relay(ParallelEnv, **LISTED, **SHARED),
    "ported, with getters": relay(ParallelEnv, **LISTED, **GETTERS),
    "ported, without agents": relay(ParallelEnv, **LISTED, **METHODS),
}


@pytest.mark.parametrize("env", VARIANTS.values(), ids=VARIANTS)
def test_observations_say_who_acts_and_all_ends_the_episode(env):
    episode = [
        ([1, 2, 0], [True, False, False], NOBODY),
        ([0, 2, 0], NOBODY, NOBODY),
        ([0, 2, 3], NOBODY, [False, True, True]),
    ]
    assert outcomes(env, 6) == episode * 2
    assert check_env(env, 9, verbose=False).warnings == []


def test_a_ported_env_that_never_updates_its_agents():
    env = relay(ParallelEnv, possible_agents=["a", "b"], agents=["a", "b"], CAST=["ab", "b", "b", "b"], **METHODS)
    assert [truncated for _, _, truncated in outcomes(env, 6)] == [[False, False], [False, False], [False, True]] * 2


def test_a_termination_of_all_is_not_bootstrapped():
    assert outcomes(relay(MultiAgentEnv, terminal=True, **BY_AGENT), 3)[2] == ([0, 2, 3], [False, True, True], NOBODY)


def test_an_agents_own_flag_comes_before_all():
    class Mixed(Relay, MultiAgentEnv):
        observation_spaces, action_spaces = OBSERVED, ACTIONS

        def step(self, actions):
            return dict.fromkeys("ab", seen(1)), {}, {"__all__": True}, {"b": True}, {}

    assert outcomes(Mixed(), 1) == [([0, 0, 0], [True, False, False], [False, True, False])]


def test_it_trains_and_keeps_the_common_info(capsys):
    env = make_vec_env(VARIANTS["dicts of spaces"])
    model = IDQN("MlpPolicy", env, learning_starts=4, batch_size=4, buffer_size=20).learn(9)
    assert stored(model).observations.acting.sum(1).tolist() == [3, 9, 3]
    returns = evaluate_agents(model, env, 1).returns
    assert {agent: values.item() for agent, values in returns.items()} == {"a": 1, "b": 6, "c": 3}
    assert env.step(np.zeros((1, 3), int))[3][0]["agent_infos"] == {"__common__": {"t": 1}}
    check_env(VARIANTS["dicts of spaces"], 3)
    assert "Form: RLlib" in capsys.readouterr().out


class Stations(gymnasium.Env):
    """As in mobile-env: Dict spaces, bare flags and one info for all."""

    observation_space = spaces.Dict({0: LINE, 1: LINE})
    action_space = spaces.Dict({0: THREE, 1: THREE})
    reward = {0: 1.0, 1: 2.0}

    def reset(self, seed=None, options=None):
        return {0: seen(0), 1: seen(0)}, {"action_mask": np.concatenate([only(1), only(2)])}

    def step(self, actions):
        assert actions == {0: 1, 1: 2}
        return {0: seen(1), 1: seen(1)}, self.reward, False, True, {"load": 0.5}


def test_dict_spaces_are_a_team_only_with_a_reward_for_each():
    env = Stations()
    model = IDQN("MlpPolicy", env, buffer_size=10)
    assert model.agents == [0, 1]
    assert evaluate_agents(model, env, 1).mean == 1.5
    env.reward = 1.0
    with pytest.warns(UserWarning, match="read as one agent.*as_team"):
        assert IDQN("MlpPolicy", env, buffer_size=10).agents == ["agent_0"]


class Turns(MultiAgentEnv):
    observation_spaces, action_spaces = OBSERVED, ACTIONS

    def __init__(self, order):
        self.order = order

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return {"a": seen(0)}, {}

    def step(self, actions):
        self.t += 1
        observations = dict.fromkeys(self.order[self.t : self.t + 1], seen(self.t))
        rewards = {} if observations else {"a": 1.0, "b": -1.0}
        return observations, rewards, {"__all__": not observations}, {}, {}


@pytest.mark.parametrize("order", ["abab", "abba", "ab"])
def test_agents_wait_for_their_turns_and_are_paid_at_the_end(order):
    *moves, last = outcomes(Turns(order), len(order))
    assert moves == [([0, 0, 0], NOBODY, NOBODY)] * len(moves)
    assert last == ([1, -1, 0], [True, True, False], NOBODY)


def test_a_step_after_which_nobody_can_act_is_refused():
    class Stalls(Turns):
        def step(self, actions):
            return {}, {}, {"__all__": False}, {}, {}

    with pytest.raises(ValueError, match="nobody can act"):
        outcomes(Stalls("a"), 1)
