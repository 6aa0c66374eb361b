"""The features extractors that are written for one task each."""

import numpy as np
import pytest
import torch as th
from gymnasium.spaces import Box

from sb3_marl import IPPO, load, make_vec_env
from sb3_marl.tasks import ConnectFourLines, SpreadDistances
from tests.helpers import act

BOARD = Box(0, 1, (6, 7, 2))


def test_spread_distances_by_hand():
    velocity = [0.1, 0.2]
    position = [9, 9]
    landmarks = [3, 4, 0, 1]
    other = [3, 0]
    observation = th.tensor([[*velocity, *position, *landmarks, *other, 0, 0]])
    extractor = SpreadDistances(Box(-9, 9, (12,)))
    own_distances = [1, 5, 3]
    others_distances = [10**0.5, 4]
    expected = [*velocity, 0, 1, 3, 4, *other, *(np.array(own_distances + others_distances) - 1)]
    assert extractor(observation)[0].tolist() == pytest.approx(expected)
    assert extractor.features_dim == len(expected)


def test_spread_distances_ignore_the_order_of_landmarks_and_of_agents():
    observations = th.randn(50, 18, generator=th.Generator().manual_seed(0))
    shuffled = observations[:, [0, 1, 2, 3, 8, 9, 4, 5, 6, 7, 12, 13, 10, 11, 14, 15, 16, 17]]
    extractor = SpreadDistances(Box(-9, 9, (18,)))
    assert th.equal(extractor(observations), extractor(shuffled))


def test_connect_four_lines_find_the_cells_that_win_and_that_must_be_blocked():
    board = th.zeros(1, 6, 7, 2)
    board[0, 5, :3, 0] = 1  # Three of its own along the bottom, from the left.
    board[0, 3:, 6, 1] = 1  # Three of the opponent's, up the last column.
    extractor = ConnectFourLines(BOARD)
    features = extractor(board)[0]
    assert len(features) == extractor.features_dim

    _, own_threes, _, other_threes = features[2 * 42 : 6 * 42].view(4, 6, 7)
    assert own_threes.nonzero().tolist() == [[5, 3]]
    assert other_threes.nonzero().tolist() == [[2, 6]]
    _, winning_moves, _, blocking_moves = features[6 * 42 : 6 * 42 + 28].view(4, 7)
    assert winning_moves.tolist() == [0, 0, 0, 3, 0, 0, 0]
    assert blocking_moves.tolist() == [0, 0, 0, 0, 0, 0, 3]


@pytest.mark.parametrize("extractor", [ConnectFourLines, SpreadDistances])
def test_another_tasks_observations_are_refused(extractor):
    with pytest.raises(ValueError, match=f"{extractor.__name__} reads"):
        extractor(Box(-1, 1, (16,)))


def test_a_model_with_one_loads_without_being_told_its_class(tmp_path):
    env = make_vec_env("batched/simple_spread", 4)
    options = {"features_extractor_class": SpreadDistances, "normalize_observations": False}
    model = IPPO("MlpPolicy", env, n_steps=8, batch_size=16, policy_kwargs=options).learn(32)
    model.save(tmp_path / "model")
    observations = env.reset()
    assert np.array_equal(act(load(tmp_path / "model"), observations), act(model, observations))
