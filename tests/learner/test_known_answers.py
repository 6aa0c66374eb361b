"""What each family's losses converge to, on tiny games whose values and best actions are known."""

from functools import partial

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from stable_baselines3.common.utils import LinearSchedule

from sb3_marl import IDQN, MADDPG, MAPPO, MASAC, QMIX, VDN, evaluate_agents, make_vec_env
from sb3_marl.wrappers import TeamReward
from tests.families import action_for, each_family, each_of
from tests.games import THREE_LEVELS, Game, Signalling, one_shot, team
from tests.helpers import ONE, act, values_of

#: With nothing to choose, no actor can climb a critic's errors, and values are exact.
IDLE = team("a", "b", action=Discrete(1))


BOTH = {"a": ONE, "b": ONE}


FAR_SIGHTED = {"replay": {"n_steps": 5, "tau": 1.0}, "rollout": {"n_steps": 2, "n_epochs": 5, "gae_lambda": 1.0}}


@each_family
def test_a_time_limit_is_bootstrapped_and_a_death_is_not(solve, algorithm):
    """Every step's reward is 1. Agent a dies after one, and b is cut off after four: 1 / (1 - 0.8) is 5."""
    model = solve(partial(Game, IDLE, length=4, stays={"a": (0, 1)}), gamma=0.8, **FAR_SIGHTED)
    # A mixer values the mean of the two.
    expected = {"a": 3, "b": 3} if issubclass(algorithm, VDN) else {"a": 1, "b": 5}
    assert values_of(model, BOTH) == pytest.approx(expected, rel=0.1)


@each_of(MADDPG, MASAC, MAPPO)
def test_under_a_shared_critic_each_agent_learns_its_own_reward(solve):
    def pay(game, agent):
        return {"a": 1 + game.actions["a"][0], "b": -3 - game.actions["b"][0]}[agent]

    model = solve(partial(one_shot, team("a", "b"), pay), critic_groups="shared", replay={"actor_learning_rate": 0.02})
    (a,), (b,) = act(model, BOTH).values()
    np.testing.assert_allclose([a, b], [1, -1], atol=0.3)
    assert values_of(model, BOTH) == pytest.approx({"a": 1 + a, "b": -3 - b}, abs=0.25)


@each_family
def test_a_team_reward_reaches_the_agent_that_earns_it(solve, algorithm):
    def pay(game, agent):
        return -game.actions["b"][0] if agent == "a" else 0

    spaces = team("a", "b", action=action_for(algorithm))
    quick = {} if issubclass(algorithm, IDQN) else {"actor_learning_rate": 0.02}
    model = solve(TeamReward(make_vec_env(partial(one_shot, spaces, pay), 8)), updates=90, replay=quick)
    assert act(model, BOTH)["b"] == pytest.approx(-1, abs=0.3)
    assert values_of(model, BOTH, {"a": ONE, "b": -ONE})["b"] == pytest.approx(0.5, abs=0.1)


@each_of(IDQN, QMIX)
def test_agents_that_share_a_q_network_learn_their_own_rewards_if_it_knows_them(solve):
    def pay(game, agent):
        return {"a": 1 + game.actions["a"][0], "b": -3 - game.actions["b"][0]}[agent]

    sharing = {"policy_groups": "shared", "policy_kwargs": {"net_arch": [32], "agent_index": True}}
    model = solve(
        partial(one_shot, team("a", "b", action=THREE_LEVELS), pay), updates=90, critic_scope="self", **sharing
    )
    assert model.q_values(BOTH, act(model, BOTH)) == pytest.approx({"a": 2, "b": -2}, abs=0.25)


@each_of(MADDPG, MASAC, MAPPO)
def test_learns_a_point_in_an_uneven_range(solve):
    spaces = team("a", action=Box(np.float32([-2, 0]), np.float32([1, 5])))
    model = solve(partial(one_shot, spaces, lambda game, agent: -np.abs(game.actions["a"] - [-1.2, 3.5]).sum()))
    np.testing.assert_allclose(act(model, {"a": ONE})["a"], [-1.2, 3.5], atol=0.5)


@each_family
def test_solves_the_signalling_game(make_model, algorithm):
    """In about one seed of five, the pair settles on two words for the three goals."""
    assert any(finds_three_words(make_model, algorithm, seed) for seed in range(4))


def finds_three_words(make_model, algorithm, seed):
    """Soft choices, fresh data and an actor that is a plain table make that likelier."""
    replay = {"learning_starts": 1024, "buffer_size": 1024, "gradient_steps": 2}
    if issubclass(algorithm, IDQN):
        replay |= {"learning_rate": 0.03, "boltzmann_temperature": LinearSchedule(0.6, 0.1, 1)}
    else:
        softness = {"ent_coef": 0.2} if issubclass(algorithm, MASAC) else {"preactivation_penalty": 0.05}
        replay |= {"learning_rate": 0.01, "actor_learning_rate": 0.1, "policy_delay": 1, **softness}
    model = make_model(
        make_vec_env(Signalling, 128),
        seed=seed,
        batch_size=256,
        policy_kwargs={"net_arch": {"pi": [], "qf": [64]}} | ({"n_critics": 1} if issubclass(algorithm, MASAC) else {}),
        replay=replay,
        rollout={"learning_rate": 0.05, "n_steps": 4, "n_epochs": 2, "ent_coef": 0.2},
    )
    scores = []

    def until_solved(_locals, _globals):
        if model.num_timesteps % 2560 == 0:
            scores.append(evaluate_agents(model, make_vec_env(Signalling, 30), 30, seed=0).mean)
        return scores[-2:] != [1, 1]

    model.learn(51_200, until_solved, log_interval=None)
    return scores[-2:] == [1, 1]


@each_family
def test_solves_a_multi_discrete_choice_and_sends_integers(solve):
    spaces = team("a", action=MultiDiscrete([5, 10]))
    model = solve(partial(one_shot, spaces, lambda game, agent: np.sum(game.actions["a"] == [3, 7])), updates=90)
    assert act(model, {"a": ONE})["a"].tolist() == [3, 7]
    assert {action.dtype.kind for action in model.env.env_method("actions_of", "a")[0]} == {"i"}
