"""Batches that are drawn together equal those drawn one by one."""

import copy

import torch as th

from sb3_marl import MADDPG
from tests.conformance.test_spaces import MENAGERIE
from tests.games import Game, noise


def test_drawing_at_once_changes_nothing():
    game = Game({name: MENAGERIE[name] for name in ("speaker", "nested")}, observe=noise, stays={"speaker": (1, 3)})
    model = MADDPG("MlpPolicy", game, buffer_size=30, seed=0, device="cpu").learn(30)
    assert model.replay_buffer.batches_per_draw(32) > 3
    rng = copy.deepcopy(model._rng)
    together = list(model._batches(3, 32))
    model._rng = rng
    for batch in together:
        th.testing.assert_close(batch, model._sample(32), rtol=0, atol=0)
