"""Small networks run on one thread, and whatever the user has chosen stands."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import FlattenExtractor

from sb3_marl import IDQN, MADDPG, MAPPO, MASAC, evaluate_agents
from sb3_marl.backends import threads
from tests.games import THREE_LEVELS, Game, noise, team
from tests.helpers import ONE, values_of
from tests.helpers.backends import pretend_torch_chose

TORCHS_OWN = 2


@pytest.fixture
def seen(monkeypatch):
    """The thread counts with which ``Noting`` has run, in a process where torch has picked two."""
    pretend_torch_chose(monkeypatch, TORCHS_OWN)
    monkeypatch.setattr(Noting, "seen", set())
    yield Noting.seen
    th.set_num_threads(1)


class Noting(FlattenExtractor):
    seen = set()

    def forward(self, observations):
        self.seen.add(th.get_num_threads())
        return super().forward(observations)


class NotingCnn(Noting):
    def __init__(self, observation_space):
        super().__init__(observation_space)
        self.convolution = th.nn.Conv2d(1, 1, 1)


def build(algorithm, env=None, extractor=Noting, net_arch=(8,), batch_size=8):
    own = {"n_steps": 4, "n_epochs": 1} if algorithm is MAPPO else {"learning_starts": 4, "buffer_size": 20}
    options = {"features_extractor_class": extractor, "net_arch": net_arch}
    env = env or Game(team("a", "b", action=THREE_LEVELS))
    return algorithm("MlpPolicy", env, batch_size=batch_size, policy_kwargs=options, **own)


@pytest.mark.parametrize("algorithm", [MADDPG, MASAC, IDQN, MAPPO])
def test_small_networks_use_one_thread_and_leave_torch_as_it_was(algorithm, seen):
    model = build(algorithm).learn(8)
    model.predict({"a": ONE})
    values_of(model, {"a": ONE, "b": ONE})
    evaluate_agents(model, Game(team("a", "b", action=THREE_LEVELS)), 1)
    assert seen == {1}
    assert th.get_num_threads() == TORCHS_OWN


def test_the_count_is_restored_after_an_error(seen):
    with pytest.raises(ValueError, match="reward"):
        build(MADDPG, Game(pay=lambda game, agent: np.nan)).learn(8)
    assert th.get_num_threads() == TORCHS_OWN


def test_large_updates_use_all_threads(seen):
    build(MADDPG, net_arch=(256, 256), batch_size=1024).learn(8)
    assert TORCHS_OWN in seen


def test_a_cnn_uses_all_threads(seen):
    env = Game(team("a", observed=spaces.Box(0, 255, (4, 4, 1), np.uint8)), observe=noise)
    build(MADDPG, env, NotingCnn).learn(8)
    assert seen == {TORCHS_OWN}


@pytest.mark.parametrize(("choose", "count"), [(th.set_num_threads, 3), (threads.set_threads, TORCHS_OWN)])
def test_the_users_choice_wins(choose, count, seen):
    choose(count)
    build(MADDPG).learn(8).predict({"a": ONE})
    assert seen == {count}
    assert th.get_num_threads() == count
