"""Batches that are drawn together equal those drawn one by one."""

import copy

import torch as th

from sb3_marl import MADDPG
from tests.games import Game, noise
from tests.helpers.buffers import batches, sample
from tests.samples import MENAGERIE


def test_drawing_at_once_changes_nothing():
    game = Game({name: MENAGERIE[name] for name in ("speaker", "nested")}, observe=noise, stays={"speaker": (1, 3)})
    model = MADDPG("MlpPolicy", game, buffer_size=30, seed=0, device="cpu").learn(30)
    assert model.replay_buffer.batches_per_draw(32) > 3
    rng = copy.deepcopy(model.rng)
    together = batches(model, 3, 32)
    model.rng = rng
    for batch in together:
        th.testing.assert_close(batch, sample(model, 32), rtol=0, atol=0)
