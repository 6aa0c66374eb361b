"""A set among the settings is the same setting in any order."""

import io

from sb3_marl import MADDPG
from sb3_marl.storage.values import Encoder
from tests.games import Game, team
from tests.helpers import same_weights


def test_equal_sets_are_saved_alike():
    # 0 and 8 compete for one slot of a small set, so the one that is added first comes first.
    one, other = {0} | {8}, frozenset({8} | {0})
    assert list(one) != list(other)
    assert Encoder().encode(one) == Encoder().encode(other) == [0, 8]
    assert Encoder().encode({"scout", ("red", 1), 8}) == Encoder().encode(["scout", 8, ("red", 1)])


def test_a_model_with_a_set_in_policy_groups_trains_and_loads():
    # 7 and 15 compete for the last slot. The loser wraps around, so each copy of this set has the other order.
    groups = {"pair": {7, 15}, "mixed": {"scout", ("red", 1)}}
    game = Game(team(7, 15, "scout", ("red", 1)))
    model = MADDPG("MlpPolicy", game, policy_groups=groups, buffer_size=9).learn(2)
    file = io.BytesIO()
    model.save(file)
    loaded = MADDPG.load(file, game)
    assert loaded.policy.sharing.actors == [(0, 1), (2, 3)]
    assert same_weights(loaded, model)
    assert loaded.learn(2).num_timesteps == 2
