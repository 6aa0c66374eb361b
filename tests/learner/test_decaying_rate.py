"""The default learning rates fall with the updates. A rate that the user gives does not."""

import copy

import pytest

from sb3_marl import IDQN, MADDPG, MAPPO, MASAC
from tests.games import THREE_LEVELS, Game, team


def build(algorithm=MADDPG, **settings):
    brief = {"n_steps": 4} if algorithm is MAPPO else {"learning_starts": 2, "batch_size": 4}
    return algorithm("MlpPolicy", Game(team("a", "b", action=THREE_LEVELS)), seed=0, **brief, **settings)


def rates_after(model, n_updates):
    """The optimisers' rates in the round that follows so many updates."""
    model.learn(8)
    model.updater.n_updates = n_updates
    if isinstance(model, MAPPO):
        model.learn(4)
    else:
        model.train(1, 4)
    return [optimizer.param_groups[0]["lr"] for optimizer in model.updater.optimizers.values()]


@pytest.mark.parametrize(
    ("algorithm", "start", "halved_after"),
    [(MADDPG, 2e-3, 3000), (MASAC, 3e-3, 3000), (IDQN, 3e-3, 2000), (MAPPO, 2e-3, 2000)],
)
def test_a_default_rate_halves_and_then_falls_to_a_tenth(algorithm, start, halved_after):
    model = build(algorithm)
    assert model.learning_rate == start
    for n_updates, share in ((0, 1), (halved_after, 1 / 2), (3 * halved_after, 1 / 4), (10**6, 1 / 10)):
        rates = rates_after(model, n_updates)
        assert rates == pytest.approx([start * share] * len(rates))


def test_a_users_rate_is_used_as_it_is(tmp_path):
    assert rates_after(build(learning_rate=2e-3), 3000) == [2e-3, 2e-3]
    assert rates_after(build(actor_learning_rate=5e-4), 3000) == [5e-4, 1e-3]

    model = build()
    model.learning_rate *= 2
    assert rates_after(model, 3000) == [4e-3, 4e-3]

    model = build()
    model.save(tmp_path / "model")
    model.lr_schedule = lambda progress: 0.25
    assert rates_after(model, 3000) == [0.25, 0.25]
    assert rates_after(MADDPG.load(tmp_path / "model", model.env, learning_rate=2e-3), 3000) == [2e-3, 2e-3]


def test_the_decay_outlasts_saving_and_copying(tmp_path):
    model = build()
    model.save(tmp_path / "model")
    assert rates_after(MADDPG.load(tmp_path / "model", model.env), 3000) == [1e-3, 1e-3]
    assert rates_after(copy.deepcopy(model), 3000) == [1e-3, 1e-3]
