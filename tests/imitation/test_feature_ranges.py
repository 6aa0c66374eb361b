"""GAIL's reward falls where a feature leaves the range that the demonstrations show."""

import numpy as np
import pytest
from gymnasium.spaces import Box

from sb3_marl.imitation import GAILRewardWrapper
from tests.games import Game, team


def penalty(episodes, seen):
    """What agent a's reward loses under the default, if it sees these two features."""
    demonstrations = [{"a": (np.float32(own), np.zeros((len(own), 1)))} for own in episodes]
    rewards = []
    for settings in ({"range_penalty": 0}, {}):
        game = Game(team("a", observed=Box(-np.inf, np.inf, (2,))), observe=lambda *_: np.float32(seen))
        wrapper = GAILRewardWrapper(game, demonstrations, seed=0, **settings)
        wrapper.reset()
        rewards.append(wrapper.step(np.zeros((1, 1), np.float32))[1].item())
    return rewards[0] - rewards[1]


#: The first feature has a deviation of 2 in each episode. The second is like the weather, and differs between them.
EPISODES = [[[-2, 10], [2, 10]], [[2, 20], [-2, 20]]]


@pytest.mark.parametrize(("first", "expected"), [(-2, 0), (1, 0), (5, 0.5), (-4, 2 / 9), (100, 2)])
def test_the_penalty_grows_with_the_square_over_three_deviations(first, expected):
    assert penalty(EPISODES, [first, 15]) == pytest.approx(expected, abs=1e-5)


def test_a_range_that_other_episodes_do_not_confirm_costs_nothing():
    assert penalty(EPISODES, [0, 100]) == 0
    assert penalty(EPISODES[:1], [100, 100]) == 0


def test_the_experts_own_excess_in_a_new_episode_is_given_back():
    """One of 100 steps is far outside the other episode's range. So an expert loses nothing on average."""
    episodes = [[[0, 0]] * 50, [[0, 0]] * 49 + [[5, 0]]]
    assert penalty(episodes, [0, 0]) == pytest.approx(-2 / 100, abs=1e-5)
