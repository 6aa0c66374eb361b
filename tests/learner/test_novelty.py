"""PPO's exploration bonus, against values worked out on paper."""

import numpy as np
import pytest
from gymnasium import spaces

from sb3_marl import MAPPO, load
from sb3_marl.algorithms.ppo.novelty import novelty
from tests.games import Game, team

#: A flag that is set in one of four steps standardises to the root of 3 there, and to the root of 1/3 elsewhere.
RARE_FLAG = np.array([-0.25, -0.25, -0.25, 0.75]) * (3**0.5 - 3**-0.5)


@pytest.mark.parametrize(("unit", "offset"), [(1, 0), (1e-9, 0), (1e9, 0), (1, 1000.1)])
def test_a_rare_flag_is_novel_in_any_units_and_a_constant_is_ignored(unit, offset):
    observations = np.float32([[0, 0.1], [0, 0.1], [0, 0.1], [1, 0.1]]) * unit + offset
    np.testing.assert_allclose(novelty(observations), RARE_FLAG, rtol=1e-4)


def test_equal_observations_are_not_novel():
    assert not novelty(np.full((3, 2), 0.1, np.float32)).any()


class RecordingMAPPO(MAPPO):
    def learn_from(self, rollout):
        (batch,) = rollout.minibatches()
        self.rewards = np.sort(self.policy.to_reward_units(batch.returns).numpy()[0])


def rewards_that_ppo_learns(model):
    """Without a discount, a step's return is its reward."""
    return model.learn(4).rewards


def flag_game(reward):
    agents = team("bot", observed=spaces.Box(0, 1, (1,)))
    return Game(agents, length=4, observe=lambda game, _: np.float32([game.t == 3]), pay=lambda game, _: reward)


@pytest.mark.parametrize("reward", [-20.0, 1e-6])
@pytest.mark.filterwarnings("ignore:Nothing has been learned")
def test_the_bonus_is_in_units_of_the_largest_reward_and_stays_out_of_the_logs(reward):
    model = RecordingMAPPO("MlpPolicy", flag_game(reward), n_steps=4, gamma=0, novelty_coef=0.5, device="cpu")
    np.testing.assert_allclose(rewards_that_ppo_learns(model), reward + 0.5 * abs(reward) * RARE_FLAG, rtol=1e-4)
    assert model.ep_info_buffer[0]["r"] == pytest.approx(4 * reward)


@pytest.mark.filterwarnings("ignore:Nothing has been learned")
def test_the_bonus_guides_before_any_reward():
    model = RecordingMAPPO("MlpPolicy", flag_game(0.0), n_steps=4, gamma=0, novelty_coef=0.5, device="cpu")
    rewards = rewards_that_ppo_learns(model)
    np.testing.assert_allclose(rewards / rewards[-1], RARE_FLAG / RARE_FLAG[-1], rtol=1e-4)
    assert 0 < rewards[-1] < 1e-9


def test_a_checkpoint_keeps_the_unit(tmp_path):
    MAPPO("MlpPolicy", flag_game(8.0), n_steps=4, gamma=0, novelty_coef=0.5).learn(4).save(tmp_path / "model")
    model = RecordingMAPPO.load(tmp_path / "model", flag_game(0.0), device="cpu")
    np.testing.assert_allclose(rewards_that_ppo_learns(model), 4 * RARE_FLAG, rtol=1e-4)
    assert load(tmp_path / "model").novelty_coef == 0.5
