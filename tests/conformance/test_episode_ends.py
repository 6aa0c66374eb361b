"""Time limits, terminations, and agents that come and go."""

from functools import partial

import numpy as np
import pytest
import torch as th
from gymnasium.spaces import Discrete

from tests.games import Game, clock, team
from tests.helpers import ONE, act, finite, same_weights, stored

#: With nothing to choose, no actor can climb a critic's errors, and values are exact.
IDLE = team("a", "b", action=Discrete(1))


def values(model, agents):
    observations = dict.fromkeys(agents, ONE)
    return model.q_values(observations, act(model, observations))


@pytest.mark.parametrize(("game", "value"), [({"length": 5}, 10), ({"length": 1, "terminal": True}, 1)])
def test_a_time_limit_is_bootstrapped_and_a_termination_is_not(solve, game, value):
    model = solve(partial(Game, IDLE, **game), updates=200 if value == 10 else 100, gamma=0.9, n_steps=5, tau=1.0)
    assert values(model, "ab") == pytest.approx({"a": value, "b": value}, rel=0.1)


@pytest.mark.parametrize(
    ("n_steps", "following", "discounts"),
    [(1, [1, 2, 3], [0.5, 0.5, 0.5]), (2, [2, 3, 3], [0.25, 0.25, 0.5]), (5, [3, 3, 3], [0.125, 0.25, 0.5])],
)
def test_the_last_step_is_kept_with_its_own_observation(make_model, n_steps, following, discounts):
    model = make_model(Game(length=3, observe=clock), gamma=0.5, n_steps=n_steps).learn(6)
    batch = stored(model, n_steps)
    assert batch.observations.vectors[0][0, 0].tolist() == [0, 1, 2] * 2
    assert batch.next_observations.vectors[0][0, 0].tolist() == following * 2
    assert batch.discounts[0].tolist() == discounts * 2


def test_a_death_counts_its_last_reward_once_and_the_others_go_on(make_model):
    game = Game(length=10, stays={"a": (0, 3)}, pay=lambda game, agent: game.t)
    batch = stored(make_model(game, gamma=0.5).learn(10), n_steps=2)
    assert batch.observations.present.tolist() == [[1] * 3 + [0] * 7, [1] * 10]
    assert batch.rewards[0].tolist() == [1 + 2 / 2, 2 + 3 / 2, 3] + [0] * 7
    assert batch.discounts[0, :3].tolist() == [0.25, 0, 0]
    assert batch.rewards[1].tolist() == [t + (t + 1) / 2 for t in range(1, 10)] + [10]
    assert batch.discounts[1].tolist() == [0.25] * 9 + [0.5]


def test_one_that_dies_is_worth_its_last_reward_and_the_survivor_more(solve):
    model = solve(partial(Game, IDLE, length=4, stays={"a": (0, 1)}), gamma=0.8, n_steps=4, tau=1.0)
    assert values(model, "ab") == pytest.approx({"a": 1, "b": 5}, rel=0.1)


def test_a_late_agent_acts_and_is_counted_only_while_present(make_model):
    game = Game(length=6, observe=clock, stays={"b": (2, 4)}, pay=lambda game, agent: 3.0)
    model = make_model(game, train_freq=6).learn(36)
    assert {t for t, actions in game.history if "b" in actions} == {2, 3}
    assert model.policy.normalizer.blocks[0].shift.flatten().tolist() == [2.5, 2.5]
    assert model.policy.normalizer.blocks[0].scale[1].item() == pytest.approx(2.0)
    assert model.policy.reward_moments.scale.flatten().tolist() == pytest.approx([1 / 3, 1 / 3])
    assert finite(model)


@pytest.mark.parametrize("options", [{}, {"batch_norm": True}, {"pooled_critic": True}], ids=str)
def test_what_is_stored_for_an_absent_agent_changes_nothing(make_model, options):
    def trained(filler):
        game = Game(team("a", "b", "c"), length=6, observe=clock, stays={"b": (2, 4)})
        model = make_model(game, policy_kwargs=options, learning_starts=100).learn(12)
        arrays = model.replay_buffer.arrays
        absent = ~arrays["observation/team.present"][:, 1]
        for name in ("observation/block0.vector", "actions", "rewards"):
            arrays[name][absent, 1] = filler
        model.train(4, 16)
        return model

    assert same_weights(trained(0.0), trained(0.7))


def test_an_agent_that_never_appears_keeps_its_first_actor(make_model):
    model = make_model(Game(stays={"b": (99, 100)}))
    before = act(model, {"a": ONE * 0, "b": ONE * 0})
    first = {name: tensor.clone() for name, tensor in model.policy.actor.agent_state(1).items()}
    model.learn(30)
    assert all(th.equal(tensor, first[name]) for name, tensor in model.policy.actor.agent_state(1).items())
    assert not np.array_equal(act(model, {"a": ONE * 0})["a"], before["a"])
