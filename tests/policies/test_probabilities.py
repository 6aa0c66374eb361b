"""``action_probabilities`` gives the frequencies with which ``predict`` samples."""

import gymnasium
import numpy as np
import pytest
import torch as th
from gymnasium.spaces import Dict, Discrete, MultiDiscrete

from sb3_marl import IDQN, IPPO, MADDPG, MAPPO, MASAC, QMIX, League, MixedTeams, make_vec_env
from tests.games import UNIT, Game, team
from tests.helpers import ONE

N_SAMPLES = 4000
CHOICES = MultiDiscrete([3, 2])
MASK = np.int8([1, 0, 1, 1, 1])


def sharpened(policy):
    """New actors are nearly uniform, which any formula would match."""
    generator = th.Generator().manual_seed(0)
    for parameter in policy.actor.parameters():
        parameter.data.normal_(0, 0.6, generator=generator)


def assert_matches_samples(model, agents, state=None):
    seen = {agent: np.full((N_SAMPLES, 1), number - 0.5) for number, agent in enumerate(agents)}
    masks = {agents[-1]: np.tile(MASK, (N_SAMPLES, 1))}
    if state:
        state = model.predict({agent: 3 - own for agent, own in seen.items()})[1]
    probabilities = model.action_probabilities(seen, state, action_masks=masks)
    th.manual_seed(0)
    actions, _ = model.predict(seen, state, action_masks=masks)
    assert list(probabilities) == agents
    for agent, chosen in actions.items():
        counts = np.concatenate([np.bincount(chosen[:, 0], minlength=3), np.bincount(chosen[:, 1], minlength=2)])
        assert probabilities[agent].shape == (N_SAMPLES, 5)
        assert probabilities[agent][0] == pytest.approx(counts / N_SAMPLES, abs=0.03)
    assert probabilities[agents[-1]][0, 1] == 0
    if state:
        restarted = model.action_probabilities(seen, state, True, masks)[agents[0]]
        assert np.array_equal(restarted, model.action_probabilities(seen, action_masks=masks)[agents[0]])
        assert not np.allclose(restarted, probabilities[agents[0]], atol=0.01)


@pytest.mark.parametrize(
    ("algorithm", "policy", "settings"),
    [
        (MADDPG, "MlpPolicy", {}),
        (MASAC, "MlpPolicy", {}),
        (MAPPO, "MlpLstmPolicy", {}),
        (IDQN, "MlpPolicy", {"exploration_final_eps": 0.4}),
        (QMIX, "MlpPolicy", {"boltzmann_temperature": 3.0}),
    ],
)
def test_they_are_the_frequencies_of_samples(make_model, policy, settings):
    model = make_model(Game(team("a_0", "a_1", action=CHOICES)), policy, policy_groups="shared", **settings)
    sharpened(model.policy)
    assert_matches_samples(model, ["a_1", "a_0"], state="Lstm" in policy)
    assert_matches_samples(model, ["a_7", "a_0", "a_8"], state="Lstm" in policy)


def test_a_contest_asks_each_side():
    env = Game(team("red", "blue", action=CHOICES))
    teams = {"red": (IPPO, {"policy": "MlpLstmPolicy"}), "blue": (IDQN, {"buffer_size": 9})}
    for contest in (MixedTeams(teams, env), League(IPPO, env, share_sides=True, policy="MlpLstmPolicy")):
        for agent in contest.agents:
            sharpened(contest.model_for(agent)[0].policy)
        assert_matches_samples(contest, ["red", "blue"], state=True)
        assert list(contest.action_probabilities({"blue": ONE})) == ["blue"]


def test_the_answer_has_the_form_of_the_observation(make_model):
    venv = make_vec_env(lambda: Game(team("a", "b", action=Discrete(3)), stays={"b": (2, 4)}), 2)
    model = make_model(venv)
    single = model.action_probabilities({"a": ONE})["a"]
    assert single.shape == (3,)
    of_venv = model.action_probabilities(venv.reset())
    np.testing.assert_allclose(of_venv["a"], [single, single], atol=1e-6)
    assert not of_venv["b"].any()
    assert make_model(gymnasium.make("CartPole-v1")).action_probabilities(np.zeros((5, 4))).shape == (5, 2)


def test_continuous_values_have_no_entries(make_model):
    model = make_model(Game(team("a", action=Dict(push=UNIT, say=Discrete(3))) | team("b")))
    probabilities = model.action_probabilities({"a": ONE, "b": ONE})
    assert (probabilities["a"].shape, probabilities["b"].shape) == ((3,), (0,))
    with pytest.raises(ValueError, match="actions of 'b' are continuous"):
        model.action_probabilities({"b": ONE})
