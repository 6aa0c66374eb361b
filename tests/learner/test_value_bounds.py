"""The range that targets bootstrap within, on paper."""

import pytest
import torch as th
from gymnasium.spaces import Discrete

from sb3_marl import IDQN, load
from sb3_marl.extend import bounded_values
from tests.games import Game, team
from tests.helpers.buffers import sample
from tests.storage.make_fixtures import FOLDER, spread

FAR = th.tensor([[-99.0], [99.0]])


@pytest.fixture
def model():
    """With a discount of 0.5, the rewards -1 and 3 allow values from -2 to 6."""
    game = Game(team("a", "b", action=Discrete(2)), pay=lambda game, agent: {"a": -1, "b": 3}[agent])
    return IDQN("MlpPolicy", game, gamma=0.5, buffer_size=9, policy_kwargs={"normalize_rewards": False}).learn(4)


def first_batch(model):
    batches = []
    model.update = batches.append
    model.train(1, 1)
    return batches[0]


def test_the_range_is_that_of_all_rewards_so_far_and_is_saved(model, tmp_path):
    model.save(tmp_path / "model")
    for trained in (model, load(tmp_path / "model", model.env)):
        batch = first_batch(trained)
        without_rewards = batch._replace(rewards=0 * batch.rewards)
        assert bounded_values(FAR, without_rewards).flatten().tolist() == [-2, 6]


def test_rewards_that_an_update_adds_and_a_margin_widen_the_range(model):
    batch = sample(model, 1)._replace(
        rewards=th.tensor([[0.0], [6.0]]),
        discounts=th.full((2, 1), 0.25),
        columns={"value_bounds": th.tensor([-2.0, 6.0])},
    )
    assert bounded_values(FAR, batch).flatten().tolist() == [-2, 8]
    assert bounded_values(FAR, batch, margin=1.0).flatten().tolist() == [-3, 9]


@pytest.mark.parametrize(("name", "value"), [("gamma", 1.0), ("bound_values", False)])
def test_no_value_is_clipped_without_a_discount_or_on_request(model, name, value):
    setattr(model, name, value)
    assert th.equal(bounded_values(FAR, first_batch(model)), FAR)


def test_a_released_model_is_bounded_once_its_range_stands_for_its_buffer():
    model = load(FOLDER / "v1" / "resumable", spread())
    assert "value_bounds" not in first_batch(model).columns
    model.learn(model.buffer_size, reset_num_timesteps=False)
    assert first_batch(model).columns["value_bounds"][1] == 0
