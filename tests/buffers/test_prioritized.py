"""Prioritized replay draws and weights as it says."""

import numpy as np
import pytest
import torch as th

from sb3_marl import MADDPG
from sb3_marl.buffers import PrioritizedReplayBuffer
from sb3_marl.buffers.samplers import SumTree
from tests.games import Game, clock
from tests.helpers.buffers import priorities, sample, stored
from tests.helpers.networks import actor_losses, critic_losses
from tests.learner.on_paper import linear_team, per_agent

PRIORITIZED = {"replay_buffer_class": PrioritizedReplayBuffer}


def within_chance(counts, probabilities):
    """Pearson's test, at about four standard deviations of chi-squared."""
    expected, freedom = probabilities / probabilities.sum() * counts.sum(), len(counts) - 1
    return ((counts - expected) ** 2 / expected).sum() < freedom + 4 * (2 * freedom) ** 0.5


@pytest.mark.parametrize("size", [300, 5000, 1_000_000])
def test_a_tree_draws_in_proportion_and_never_what_has_no_mass(size):
    rng, tree = np.random.default_rng(0), SumTree(size)
    # Neighbours share a branch, and the rest are spread over all branches.
    held = np.unique([*range(100), *rng.choice(size, 100), size - 1])
    tree.set(held, 1e9)
    tree.set(held, masses := rng.uniform(0.1, 2, len(held)))
    counts = np.bincount(tree.draw(100_000, rng), minlength=size)[held]
    assert counts.sum() == 100_000
    assert within_chance(counts, masses)
    assert not within_chance(counts, masses**0.9)


def filled(errors, **settings):
    """Step ``i`` shows ``i``. Agent b is absent at step 0, and its errors are three times a's."""
    game = Game(length=99, observe=clock, stays={"b": (1, 99)})
    model = MADDPG("MlpPolicy", game, device="cpu", **{"buffer_size": 8, **PRIORITIZED, **settings}).learn(len(errors))
    batch = stored(model)
    model.replay_buffer.note_errors(batch, th.zeros(2, len(errors)), th.tensor([[-1.0], [3.0]]) * th.tensor(errors))
    return model


def test_probabilities_and_weights_follow_the_errors():
    batch = sample(filled([1.0, 2.0, 0.5, 8.0], seed=0, policy_kwargs={"normalize_observations": False}), 40_000)
    steps, masses = batch.observations.vectors[0][0, 0].long().numpy(), np.array([1, 4, 1, 16]) ** 0.6
    assert within_chance(np.bincount(steps), masses)
    weights = (4 * masses / masses.sum()) ** -0.4
    np.testing.assert_allclose(batch.importance, (weights / weights.max())[steps], rtol=1e-4)


def test_a_new_step_gets_the_largest_priority_and_priorities_survive_a_file(tmp_path):
    model = filled([1.0, 8.0, 0.0], buffer_size=3).learn(1, reset_num_timesteps=False)
    model.save_replay_buffer(tmp_path / "buffer")
    larger = filled([1.0], replay_buffer_kwargs={"alpha": 1.0})
    larger.load_replay_buffer(tmp_path / "buffer")
    np.testing.assert_allclose(priorities(larger.replay_buffer), [16, 1e-6, 16, 0, 0, 0, 0, 0], rtol=1e-5)

    uniform = MADDPG("MlpPolicy", Game(), buffer_size=8)
    uniform.load_replay_buffer(tmp_path / "buffer")
    uniform.save_replay_buffer(tmp_path / "buffer")
    larger.load_replay_buffer(tmp_path / "buffer")
    assert priorities(larger.replay_buffer).tolist() == [1, 1, 1, 0, 0, 0, 0, 0]


def test_weights_reach_each_critic_sample_and_no_actor_and_errors_come_back():
    model, batch = linear_team(bound_values=False, **PRIORITIZED)  # Its hand-set critics exceed the rewards.
    unweighted, weights = actor_losses(model, batch), th.tensor([1.0, 0.5, 0.0, 0.25])
    batch = batch._replace(importance=weights)
    th.testing.assert_close(critic_losses(model, batch), th.tensor([[3.5**2], [3.0**2]]) * weights / 4)
    assert per_agent(actor_losses(model, batch)) == per_agent(unweighted)
    assert model.replay_buffer.arrays["priorities"][0] == 1  # A loss has no side effects.
    model.train(1, 4)
    assert model.replay_buffer.arrays["priorities"][0] == pytest.approx(3.25)
