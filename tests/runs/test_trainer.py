"""A model needs no env, and a trainer can run it from stored steps alone."""

import io

import numpy as np
import pytest
from gymnasium.spaces import Discrete

from sb3_marl import IDQN, IPPO, make_vec_env
from sb3_marl.diagnostics.actions import ActionStats
from tests.games import Game, team
from tests.helpers import ONE, act, capture_logs, same_weights
from tests.helpers.training import n_updates, targets_equal_actors

SMALL = {"batch_size": 64, "buffer_size": 400, "seed": 0, "policy_kwargs": {"net_arch": [32]}}


def aiming():
    """The best action is 3."""
    return make_vec_env(lambda: Game(team("a", action=Discrete(5)), 1, pay=lambda game, _: game.actions["a"] == 3), 4)


@pytest.fixture
def without_env():
    """A new model that holds another's random steps."""
    source = IDQN("MlpPolicy", aiming(), learning_starts=999, **SMALL).learn(400)
    file = io.BytesIO()
    source.save_replay_buffer(file)
    model = IDQN("MlpPolicy", source.roster, 0.01, gamma=0, **SMALL)
    model.load_replay_buffer(file)
    return model


def test_a_model_without_an_env_learns_from_stored_steps(without_env):
    model = without_env
    logs = capture_logs(model)
    assert act(model, {"a": ONE})["a"] != 3
    model.trainer.run_offline(60, log_interval=20)
    assert act(model, {"a": ONE})["a"] == 3
    assert (model.get_env(), n_updates(model), logs["time/total_timesteps"]) == (None, 60, 60)


def test_a_callback_stops_an_offline_run_and_the_model_goes_on_online(without_env):
    model = without_env
    model.trainer.run_offline(150, lambda *_: model.num_timesteps < 3)
    assert n_updates(model) == 3
    model.set_env(aiming())
    assert model.learn(8).num_timesteps == 8


def test_an_offline_run_counts_updates_for_an_interval_in_timesteps(without_env):
    model = without_env
    model.target_update_interval = 4
    model.tau = 1.0
    copied = []
    model.trainer.run_offline(9, lambda *_: copied.append(targets_equal_actors(model)) or True)
    assert np.flatnonzero(copied).tolist() == [4, 8]


def test_a_model_from_a_roster_seeds_the_env_that_it_gets():
    settings = SMALL | {"learning_starts": 8}
    direct = IDQN("MlpPolicy", make_vec_env("batched/simple_spread"), **settings)
    late = IDQN("MlpPolicy", direct.roster, **settings)
    late.set_env(make_vec_env("batched/simple_spread"))
    assert same_weights(direct.learn(12), late.learn(12))


def test_a_seed_decides_the_new_critics_of_a_warm_start():
    IPPO("MlpPolicy", aiming(), seed=0).save(file := io.BytesIO(), exclude=["critic"])
    first, again, other = (IPPO.load(file, aiming(), seed=seed).learn(0) for seed in (1, 1, 2))
    assert same_weights(first, again)
    assert not same_weights(first, other)


def test_an_on_policy_model_refuses_to_learn_offline():
    model = IPPO("MlpPolicy", Game())
    with pytest.raises(ValueError, match="own fresh steps"):
        model.trainer.run_offline(1)


def test_metrics_are_only_gathered_for_logs_that_are_read(monkeypatch):
    gathered = []
    monkeypatch.setattr(ActionStats, "add", lambda self, observation, actions: gathered.append(np.copy(actions)))
    model = IDQN("MlpPolicy", aiming(), **SMALL).learn(20)
    assert not gathered
    capture_logs(model)
    model.learn(20)
    assert gathered
