"""Exploration noise, per agent and env copy."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from stable_baselines3.common.noise import ActionNoise, NormalActionNoise, OrnsteinUhlenbeckActionNoise

from sb3_marl import MADDPG
from sb3_marl.noise import GaussianNoise, OrnsteinUhlenbeckNoise
from sb3_marl.spaces.roster import Roster
from sb3_marl.training.explorer import NoiseProcess
from tests.games import LINE, Game, team
from tests.helpers import ONE, act

TEAM = Roster(team("a", "b", action=Box(-1, 1, (2,))) | {"chooser": (LINE, Discrete(4))})


class Ones:
    def standard_normal(self, shape):
        return np.ones(shape)


def draw(exploration, rng, actions=0.0):
    return exploration.perturb(np.full((exploration.n_envs, TEAM.action_size), actions), rng)


@pytest.mark.parametrize(
    "noise",
    [
        OrnsteinUhlenbeckNoise(0.2, theta=0.4, dt=0.25, mu=0.5),
        OrnsteinUhlenbeckActionNoise(np.full(2, 0.5), np.full(2, 0.2), theta=0.4, dt=0.25),
    ],
)
def test_ou_follows_its_formula(noise):
    """x1 = 0.4 * 0.5 * 0.25 + 0.2 * 0.5 = 0.15, and x2 = 0.15 + 0.4 * 0.35 * 0.25 + 0.1 = 0.285."""
    exploration = NoiseProcess(TEAM, noise, 1)
    for expected in (0.15, 0.285):
        np.testing.assert_allclose(draw(exploration, Ones()), [[expected] * 4 + [0]], atol=1e-6)


def test_an_episodes_end_resets_and_decays_that_copy_only_down_to_the_floor():
    exploration = NoiseProcess(TEAM, OrnsteinUhlenbeckNoise(0.2, theta=0, decay=0.5, sigma_min=0.06), 2)
    draw(exploration, Ones())
    for expected in ([0.1, 0.4], [0.06, 0.6], [0.06, 0.8]):
        exploration.end_episodes(np.array([0]))
        np.testing.assert_allclose(draw(exploration, Ones())[:, 0], expected, atol=1e-6)


@pytest.mark.parametrize("noise", [GaussianNoise([0.1, 0.2]), NormalActionNoise(np.zeros(2), np.array([0.1, 0.2]))])
def test_gaussian_noise_is_centred_and_independent(noise):
    samples = draw(NoiseProcess(TEAM, noise, 20_000), np.random.default_rng(0))[:, :4]
    np.testing.assert_allclose(samples.mean(0), 0, atol=0.005)
    np.testing.assert_allclose(np.cov(samples.T), np.diag([0.01, 0.04] * 2), atol=0.001)


def test_the_sum_is_clipped_and_choices_are_spared():
    exploration = NoiseProcess(TEAM, GaussianNoise(0.5), 1)
    assert exploration.perturb(np.array([[0.75, -1, 0, 0, 3]]), Ones()).tolist() == [[1, -0.5, 0.5, 0.5, 3]]


class Ramp(ActionNoise):
    level = 0.0

    def __call__(self):
        self.level += 0.25
        return np.full(2, self.level)

    def reset(self):
        self.level = 0.0


def test_noise_differs_by_agent_and_may_be_a_users_own():
    exploration = NoiseProcess(TEAM, {"a": None, "b": Ramp()}, 2)
    draw(exploration, Ones())
    exploration.end_episodes(np.array([1]))
    assert draw(exploration, Ones()).tolist() == [[0, 0, 0.5, 0.5, 0], [0, 0, 0.25, 0.25, 0]]


def test_training_adds_noise_and_predict_does_not():
    game = Game()
    model = MADDPG("MlpPolicy", game, learning_starts=0, gradient_steps=0, action_noise={"b": None})
    model.learn(20)
    assert np.std(game.actions_of("a")) > 0.02
    assert np.std(game.actions_of("b")) < 1e-6
    np.testing.assert_equal(model.predict({"a": ONE})[0], act(model, {"a": ONE}))


def test_bad_noise_is_refused():
    with pytest.raises(ValueError, match="3 dimensions, but agent 'a' has 2"):
        NoiseProcess(TEAM, GaussianNoise([0.1] * 3), 1)
    with pytest.raises(ValueError, match="sigma_min must be .* at most 0.1"):
        GaussianNoise(0.1, sigma_min=0.2)
