"""Env copies, workers, and envs of other APIs."""

from functools import partial

import numpy as np
import pytest
from mpe2 import simple_spread_v4

from sb3_marl import HAPPO, MAPPO, make_vec_env
from tests.families import each_base
from tests.games import THREE_LEVELS, Game, Signalling, noise, team
from tests.helpers import same_weights
from tests.helpers.training import last_observation
from tests.processes import fork_env_workers

noisy = partial(Game, team("a", "b", "c", action=THREE_LEVELS), observe=lambda game, agent: game.rng.normal(size=1))


@each_base
def test_a_timestep_is_one_joint_step_of_one_copy(make_model):
    env = make_vec_env(noisy, 4)
    model = make_model(
        env, replay={"train_freq": 100, "gradient_steps": 1}, rollout={"n_steps": 130, "batch_size": 520}
    )
    assert model.learn(1200).num_timesteps == 1200
    assert [len(history) for history in env.get_attr("history")] == [300] * 4
    assert len(set(last_observation(model)["block0.vector"][:, 0, 0])) == 4


@each_base
def test_the_same_seed_repeats_and_another_does_not(make_model):
    first, again, other = (make_model(make_vec_env(noisy, 4), seed=seed).learn(40) for seed in (1, 1, 2))
    assert same_weights(first, again)
    assert not same_weights(first, other)


@pytest.mark.parametrize("n_envs", [1, 3, 12])
def test_updates_per_transition_do_not_depend_on_the_copies(make_model, n_envs):
    assert make_model(make_vec_env(Game, n_envs), learning_starts=12).learn(60).updater.n_updates == 12


@pytest.mark.parametrize(("algorithm", "n_envs"), [(MAPPO, 32), (MAPPO, 256), (HAPPO, 256)])
def test_updates_per_step_of_a_rollout_do_not_depend_on_the_copies(algorithm, n_envs):
    model = algorithm("MlpPolicy", make_vec_env(Signalling, n_envs), n_epochs=1).learn(4096)
    # In HAPPO, each optimiser makes its own passes.
    assert model.updater.n_updates == 16 * len(model.updater.optimizers)


@pytest.fixture(scope="module")
def on_workers():
    with pytest.MonkeyPatch.context() as monkeypatch:
        fork_env_workers(monkeypatch)
        env = make_vec_env(lambda: noisy(stays={"b": (1, 3)}), 3, n_workers=2)
    yield env
    env.close()


@each_base
def test_workers_give_the_same_data_as_none(make_model, on_workers):
    local = make_model(make_vec_env(lambda: noisy(stays={"b": (1, 3)}), 3)).learn(45)
    remote = make_model(on_workers).learn(45)
    np.testing.assert_equal(*(getattr(model, model.extras[0]).arrays for model in (remote, local)))
    assert same_weights(remote, local)


def test_an_aec_env_that_converts_trains_as_its_parallel_form(make_model):
    forms = (simple_spread_v4.env, simple_spread_v4.parallel_env)
    assert same_weights(*(make_model(form(max_cycles=6)).learn(18) for form in forms))


class NoSeed(Game):
    def reset(self):
        return super().reset()


class NoInfos(Game):
    def reset(self, seed=None, options=None):
        return super().reset(seed)[0]


class FourValues(Game):
    def step(self, actions):
        observations, rewards, dones, _, infos = super().step(actions)
        return observations, rewards, dones, infos


@pytest.mark.parametrize(
    ("game", "message"),
    [
        (NoSeed, r"takes no seed.*reset\(seed=None"),
        (NoInfos, r"without infos.*\(observations, infos\)"),
        (FourValues, "returned 4 values.*step returns five values"),
    ],
)
def test_the_old_api_is_refused_by_name(make_model, game, message):
    with pytest.raises(ValueError, match=message):
        make_model(game(observe=noise)).learn(1)
