"""Time limits, terminations, and agents that come and go."""

from functools import partial

import numpy as np
import pytest
from gymnasium.spaces import Discrete

from sb3_marl import IDQN, VDN
from sb3_marl.extend import OnPolicyLearner
from tests.games import Game, clock, team
from tests.helpers import ONE, finite, same_weights, values_of
from tests.helpers.buffers import advantages, stored
from tests.helpers.networks import first_layer

#: With nothing to choose, no actor can climb a critic's errors, and values are exact.
IDLE = team("a", "b", action=Discrete(1))


BOTH = {"a": ONE, "b": ONE}
FAR_SIGHTED = {"replay": {"n_steps": 5, "tau": 1.0}, "rollout": {"n_steps": 2, "n_epochs": 5, "gae_lambda": 1.0}}


@pytest.mark.parametrize(("game", "value"), [({"length": 5}, 10), ({"length": 1, "terminal": True}, 1)])
def test_a_time_limit_is_bootstrapped_and_a_termination_is_not(solve, game, value):
    model = solve(partial(Game, IDLE, **game), updates=200 if value == 10 else 100, gamma=0.9, **FAR_SIGHTED)
    assert values_of(model, BOTH) == pytest.approx({"a": value, "b": value}, rel=0.1)


@pytest.mark.parametrize(
    ("n_steps", "following", "discounts"),
    [(1, [1, 2, 3], [0.5, 0.5, 0.5]), (2, [2, 3, 3], [0.25, 0.25, 0.5]), (5, [3, 3, 3], [0.125, 0.25, 0.5])],
)
@pytest.mark.only("off-policy")
def test_the_last_step_is_kept_with_its_own_observation(make_model, n_steps, following, discounts):
    model = make_model(Game(length=3, observe=clock), gamma=0.5, n_steps=n_steps).learn(6)
    batch = stored(model, n_steps)
    assert batch.observations.vectors[0][0, 0].tolist() == [0, 1, 2] * 2
    assert batch.next_observations.vectors[0][0, 0].tolist() == following * 2
    assert batch.discounts[0].tolist() == discounts * 2


@pytest.mark.only("off-policy")
def test_a_death_counts_its_last_reward_once_and_the_others_go_on(make_model):
    game = Game(length=10, stays={"a": (0, 3)}, pay=lambda game, agent: game.t)
    batch = stored(make_model(game, gamma=0.5).learn(10), n_steps=2)
    assert batch.observations.acting.tolist() == [[1] * 3 + [0] * 7, [1] * 10]
    assert batch.rewards[0].tolist() == [1 + 2 / 2, 2 + 3 / 2, 3] + [0] * 7
    assert batch.discounts[0, :3].tolist() == [0.25, 0, 0]
    assert batch.rewards[1].tolist() == [t + (t + 1) / 2 for t in range(1, 10)] + [10]
    assert batch.discounts[1].tolist() == [0.25] * 9 + [0.5]


def test_one_that_dies_is_worth_its_last_reward_and_the_survivor_more(solve, algorithm):
    model = solve(partial(Game, IDLE, length=4, stays={"a": (0, 1)}), gamma=0.8, **FAR_SIGHTED)
    # A mixer values the mean of the two.
    expected = {"a": 3, "b": 3} if issubclass(algorithm, VDN) else {"a": 1, "b": 5}
    assert values_of(model, BOTH) == pytest.approx(expected, rel=0.1)


@pytest.mark.every_variant
def test_a_late_agent_acts_and_is_counted_only_while_present(make_model, algorithm):
    game = Game(length=6, observe=clock, stays={"b": (2, 4)}, pay=lambda game, agent: 3.0)
    model = make_model(game, replay={"train_freq": 6}).learn(36)
    assert {t for t, actions in game.history if "b" in actions} == {2, 3}
    assert model.policy.normalizer.blocks[0].shift.flatten().tolist() == [2.5, 2.5]
    assert model.policy.normalizer.blocks[0].scale[1].item() == pytest.approx(2.0)
    if not issubclass(algorithm, OnPolicyLearner):
        assert model.policy.reward_moments.scale.flatten().tolist() == pytest.approx([1 / 3, 1 / 3])
    assert finite(model)


@pytest.mark.only("off-policy")
@pytest.mark.parametrize("options", [{}, {"batch_norm": True}, {"pooled_critic": True}], ids=str)
def test_what_is_stored_for_an_absent_agent_changes_nothing(make_model, algorithm, options):
    if issubclass(algorithm, IDQN) and "pooled_critic" in options:
        options = {"layer_norm": True}

    def trained(filler):
        game = Game(team("a", "b", "c"), length=6, observe=clock, stays={"b": (2, 4)})
        model = make_model(game, policy_kwargs=options, learning_starts=100).learn(12)
        arrays = model.replay_buffer.arrays
        absent = ~arrays["observation/team.present"][:, 1]
        # A mixer adds up rewards, and relies on an absent agent's being stored as 0.
        for name in ("observation/block0.vector", "actions", "rewards")[: 2 if issubclass(algorithm, VDN) else 3]:
            arrays[name][absent, 1] = filler
        model.train(4, 16)
        return model

    assert same_weights(trained(0.0), trained(1.0))


def test_an_agent_that_never_appears_keeps_its_first_actor(make_model):
    model = make_model(Game(stays={"b": (99, 100)}))
    first = [{name: view.clone() for name, view in model.policy.actor.agent_state(index).items()} for index in (0, 1)]
    model.learn(30)
    assert [same_weights(model.policy.actor.agent_state(index), first[index]) for index in (0, 1)] == [False, True]


@pytest.mark.only("on-policy")
def test_advantages_end_with_each_agents_own_episode(make_model):
    """V is the step count plus 10. b joins at 1 and dies at 3; a is cut off at 4, and then by the rollout's end."""
    game = Game(length=4, observe=clock, stays={"b": (1, 3)}, pay=lambda game, agent: game.t)
    plain = {"net_arch": [], "normalize_observations": False, "normalize_values": False}
    model = make_model(game, policy_kwargs=plain, critic_scope="self", gamma=0.5, gae_lambda=0.5, n_steps=5)
    layer = first_layer(model.policy.critic[0])
    layer.weight.data.fill_(1)
    layer.bias.data.fill_(10)
    model.learn(5, lambda _locals, _globals: not model.rollout_buffer.full)
    errors = [1 + 11 / 2 - 10, 2 + 12 / 2 - 11, 3 + 13 / 2 - 12, 4 + 14 / 2 - 13]
    a = [sum(error / 4**ahead for ahead, error in enumerate(errors[step:])) for step in range(4)] + errors[:1]
    b = [0, errors[1] + (3 - 12) / 4, 3 - 12, 0, 0]
    np.testing.assert_allclose(advantages(model)[:, 0].T, [a, b])


@pytest.mark.only("on-policy")
@pytest.mark.parametrize("policy", ["MlpPolicy", "MlpLstmPolicy"])
def test_what_a_rollout_holds_for_an_absent_agent_changes_nothing(make_model, policy):
    def trained(filler):
        def spoil(_locals, _globals):
            arrays = model.rollout_buffer.arrays
            for name in ("block0.vector", "actions", "log_probs", "values"):
                arrays[name][~arrays["team.present"][..., 1], 1] = filler
            # A reward after its death belongs to an agent's last decision, but one before its arrival to none.
            if model.num_timesteps == 2:
                arrays["rewards"][:2, :, 1] = filler
            return True

        model = make_model(Game(team("a", "b", "c"), length=6, observe=clock, stays={"b": (2, 4)}), policy)
        return model.learn(12, spoil)

    assert same_weights(trained(0.0), trained(1.0))
