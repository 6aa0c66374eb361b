"""The units of rewards and observations do not matter.

Scaling by a power of two changes no rounding, so two runs that differ only in such units must end with equal weights.
"""

import numpy as np
import pytest
import torch as th
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

from sb3_marl import GASIL, IDQN, MADDPG, MAPPO, MASAC, QMIX, CounterfactualMADDPG
from sb3_marl.buffers import PrioritizedReplayBuffer
from sb3_marl.imitation import Demonstrations, GAILRewardWrapper, behavior_cloning
from sb3_marl.networks.losses import standardized
from sb3_marl.networks.normalizers import Moments
from tests.games import Game, team
from tests.helpers import act, same_weights, weights

#: About 1e-9 and 1e9.
TINY = 2.0**-30
HUGE = 2.0**30
SCENE = Dict(own=Box(-np.inf, np.inf, (4,)), food=Box(-np.inf, np.inf, (3, 2)), food_mask=MultiBinary(3))


class Measured(Game):
    """Its features are a noisy one, a constant, and two that start to vary late. The rewards start late too."""

    state_space = Box(-np.inf, np.inf, (2,))

    def __init__(self, length_unit, reward_unit):
        super().__init__(team("a", "b", observed=SCENE, action=Discrete(3)), observe=Measured.see, pay=Measured.earn)
        self.length_unit = length_unit
        self.reward_unit = reward_unit

    def see(self, agent):
        late = self.rng.normal() if len(self.history) > 18 else 0.0
        return {
            "own": np.float32([self.rng.normal(), 0.3, late, 5 + late]) * np.float32(self.length_unit),
            "food": np.float32(self.rng.normal(size=(3, 2)) * self.length_unit),
            "food_mask": self.rng.integers(2, size=3),
        }

    def earn(self, agent):
        return self.reward_unit * (self.actions[agent] + self.rng.normal()) if len(self.history) > 14 else 0.0

    def state(self):
        return np.float32([self.t, 1.0]) * np.float32(self.length_unit)


def build(algorithm, policy, env, **settings):
    if algorithm is MAPPO:
        settings |= {"n_steps": 12, "n_epochs": 2}
    else:
        settings |= {"learning_starts": 10, "buffer_size": 100}
    return algorithm(policy, env, batch_size=8, seed=0, device="cpu", **settings)


def learned(model):
    """The weights without the statistics, which are in the env's units."""
    return {name: tensor for name, tensor in weights(model).items() if not name.endswith(("sums", "shift", "scale"))}


def assert_units_do_not_matter(train):
    plain = learned(train(1.0, 1.0))
    assert same_weights(learned(train(TINY, HUGE)), plain)
    assert same_weights(learned(train(HUGE, TINY)), plain)


@pytest.mark.filterwarnings("ignore:This policy reads all")
@pytest.mark.parametrize(
    ("algorithm", "policy", "settings"),
    [
        (MADDPG, "MlpPolicy", {"critic_scope": "state", "replay_buffer_class": PrioritizedReplayBuffer}),
        (MADDPG, "EntityPolicy", {}),
        (CounterfactualMADDPG, "MlpPolicy", {}),
        (GASIL, "MlpPolicy", {"ramp_episodes": 1, "n_best_episodes": 2}),
        (MASAC, "MlpPolicy", {"policy_groups": "shared"}),
        (IDQN, "MlpPolicy", {"boltzmann_temperature": 0.5}),
        (QMIX, "MlpPolicy", {"critic_scope": "state"}),
        (MAPPO, "MlpPolicy", {"critic_scope": "state", "clip_range_vf": 0.2}),
        (MAPPO, "EntityLstmPolicy", {"sequence_length": 4}),
    ],
)
def test_training_ends_with_the_same_weights_in_any_units(algorithm, policy, settings):
    assert_units_do_not_matter(lambda *units: build(algorithm, policy, Measured(*units), **settings).learn(48))


def demonstrations(length_unit):
    """The experts hold three of their features constant."""
    game = Measured(length_unit, 1.0)
    episode = {agent: ([game.see(agent) for _ in range(5)], np.arange(5) % 3) for agent in ("a", "b")}
    return Demonstrations([episode])


def test_cloning_and_gail_end_with_the_same_weights_in_any_units():
    def train(length_unit, reward_unit):
        shown = demonstrations(length_unit)
        env = GAILRewardWrapper(Measured(length_unit, reward_unit), shown, batch_size=8, steps_per_update=4, seed=0)
        model = build(MAPPO, "EntityPolicy", env)
        return behavior_cloning(model, shown, gradient_steps=3, batch_size=8).learn(36)

    assert_units_do_not_matter(train)


def test_gail_notices_a_feature_that_only_the_experts_hold_at_zero():
    def mean_reward(drift):
        game = Game(
            team("a", action=Discrete(1)), observe=lambda game, agent: np.float32([drift * (1 + game.rng.random())])
        )
        shown = Demonstrations([{"a": (np.zeros((5, 1)), np.zeros(5, int))}])
        env = GAILRewardWrapper(game, shown, batch_size=16, steps_per_update=1, learning_rate=0.01, seed=0)
        env.reset()
        rewards = [env.step(np.zeros((1, 1), int))[1] for _ in range(40)]
        return np.mean(rewards[-5:])

    assert mean_reward(1e-9) < mean_reward(0.0) - 0.5


def test_ppo_learns_from_the_observations_of_its_first_rollout():
    def observe(game, agent):
        if game.t == 0:
            game.cue = game.rng.integers(2)
        return np.float32([game.cue * 1e-9])

    game = Game(team("a", action=Discrete(2)), 1, observe, lambda game, agent: 1e-9 * (game.actions["a"] == game.cue))
    model = MAPPO("MlpPolicy", game, n_steps=128, n_epochs=20, seed=0, device="cpu").learn(128)
    assert act(model, {"a": np.float32([[0], [1e-9]])})["a"].tolist() == [0, 1]


def normalized(values, moments=None):
    """One agent's one feature, after it has seen ``values`` one at a time."""
    moments = moments or Moments([0], np.ones(1, bool))
    values = np.float32(values)
    for value in values:
        moments.update(value.reshape(1, 1, 1), np.ones((1, 1), bool))
    moments.refresh()
    return moments(th.from_numpy(values).view(1, 1, -1)).flatten().numpy()


@pytest.mark.parametrize("size", [1e-9, 0.3, 1e9])
def test_rounding_noise_on_a_constant_is_ignored(size):
    constant = np.float32(size)
    assert not normalized([constant, np.nextafter(constant, 0), np.nextafter(constant, np.inf)] * 50).any()


def test_rounding_noise_on_zero_is_ignored():
    assert not normalized(np.sin(np.pi * np.arange(4))).any()


@pytest.mark.parametrize("size", [1e-9, 1.0, 1e9])
def test_a_small_spread_on_a_large_offset_is_standardised(size):
    spread = np.random.default_rng(0).normal(size=2000)
    np.testing.assert_allclose(normalized(size * (1e5 + spread)), (spread - spread.mean()) / spread.std(), atol=0.03)


def test_the_sums_do_not_depend_on_when_they_are_read():
    """A save reads them, and must not change the run."""
    rng = np.random.default_rng(0)
    steps = [(rng.normal(size=(5, 2, 1)).astype(np.float32), rng.random((5, 2)) < 0.7) for _ in range(60)]
    at_the_end, at_each_step = (Moments([0, 1], np.ones(1, bool)) for _ in range(2))
    for values, acting in steps:
        at_the_end.update(values, acting)
        at_each_step.update(values, acting)
        at_each_step.state_dict()
    sums = at_the_end.state_dict()["sums"]
    assert th.equal(sums, at_each_step.state_dict()["sums"])

    seen = np.concatenate([values[acting[:, 1], 1, 0] for values, acting in steps]).astype(float)
    assert sums[1, 0].tolist() == pytest.approx([len(seen), seen.sum(), np.square(seen).sum()])


def test_a_feature_is_ignored_until_it_varies():
    moments = Moments([0], np.ones(1, bool))
    normalized([7.0] * 3, moments)
    assert moments(th.full((1, 1, 1), 9.0)).item() == 0
    assert normalized([9.0] * 3, moments).tolist() == [1, 1, 1]


@pytest.mark.filterwarnings("ignore:This policy reads all")
@pytest.mark.parametrize(("policy", "old_scale"), [("MlpPolicy", 1.0), ("EntityPolicy", 10.0)])
def test_weights_that_were_trained_under_the_old_variance_floor_keep_their_scales(policy, old_scale):
    model = build(MADDPG, policy, Measured(1e-6, 1.0)).learn(24)
    parameters = model.get_parameters()
    scale = parameters["policy"]["normalizer.blocks.0.scale"]
    scale[scale > 1e5] = old_scale
    model.set_parameters(parameters)
    model.learn(8, reset_num_timesteps=False)
    assert weights(model)["normalizer.blocks.0.scale"].max() == old_scale


def test_advantages_that_differ_by_rounding_alone_are_zero():
    advantages = th.tensor([[0.1] * 6 + [0.10000001]])
    assert not standardized(advantages, th.ones_like(advantages), th.tensor([0]), th.tensor(1e-12)).any()
