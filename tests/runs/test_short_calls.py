"""Many short calls of ``learn`` train as one long call does, also with ``save`` and ``load`` in between."""

import numpy as np
import pytest

from sb3_marl import GASIL, IDQN, IPPO, MADDPG, MAPPO, MASAC, QMIX, load, make_vec_env
from sb3_marl.training import replay_files
from tests.games import Game, Timetable, clock, team
from tests.helpers import same_weights, values_of
from tests.helpers.buffers import read, stored
from tests.helpers.training import n_updates
from tests.runs.small import CHOICE, build, saved, spread

pytestmark = pytest.mark.filterwarnings("ignore:Nothing has been learned")


def tictactoe():
    return make_vec_env("batched/tictactoe", 2)


@pytest.mark.parametrize(
    ("algorithm", "make_env", "settings"),
    [
        (MADDPG, spread, {"return_bound": 1.0}),
        (MASAC, spread, {"policy": "MlpLstmPolicy", "sequence_length": 4}),
        (GASIL, spread, {"ramp_episodes": 4}),
        (IDQN, tictactoe, {"target_update_interval": 16}),
        (QMIX, spread, {"exploration_decay": 0.7}),
        (MAPPO, spread, {"policy": "MlpLstmPolicy", "sequence_length": 3}),
        (IPPO, tictactoe, {}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_the_weights_do_not_depend_on_how_a_run_is_cut(algorithm, make_env, settings):
    unbroken = build(algorithm, make_env(), **settings).learn(54)
    in_memory = build(algorithm, make_env(), **settings)
    reloaded = build(algorithm, make_env(), **settings)
    for call in range(9):
        in_memory.learn(6)
        reloaded.learn(6, reset_num_timesteps=call % 3 > 0)
        reloaded = load(saved(reloaded), make_env(), device="cpu")
    assert n_updates(unbroken) > 0
    assert same_weights(in_memory, unbroken)
    assert same_weights(reloaded, unbroken)


@pytest.mark.parametrize("algorithm", [MADDPG, IPPO])
def test_on_an_env_that_cannot_be_saved_short_runs_make_as_many_updates(algorithm):
    model = build(algorithm, Game(length=3))
    for _ in range(10):
        # A model that is opened without an env, and saved again, keeps its steps too.
        model = load(saved(load(saved(model.learn(4)))), Game(length=3), device="cpu")
    assert n_updates(model) == n_updates(build(algorithm, Game(length=3)).learn(40)) > 0


def test_a_trained_model_never_goes_back_to_random_actions():
    model = build(MADDPG, Game(), action_noise=None).learn(20)
    game = Game()
    model = load(saved(model, exclude=["replay_buffer"]), game, device="cpu")
    assert model.replay_buffer.size() == 0
    chosen = model.predict({"a": np.ones(1, np.float32)}, deterministic=True)[0]["a"]
    model.learn(4)
    np.testing.assert_allclose(game.actions_of("a"), [chosen] * 4, atol=1e-6)


def timetable():
    return Timetable(["a", "b", "b", "ab", "b"], team("a", "b", action=CHOICE))


@pytest.mark.parametrize("n_steps", [30, 53])
def test_a_checkpoint_holds_only_the_newest_steps_and_goes_on_updating(monkeypatch, n_steps):
    monkeypatch.setattr(replay_files, "RECENT_BYTES", 0)
    monkeypatch.setattr(replay_files, "FEWEST_RECENT_STEPS", 7)
    model = build(IDQN, timetable()).learn(n_steps)
    loaded = load(saved(model), timetable(), device="cpu")
    newest = read(model, np.arange(n_steps - 7, n_steps) % 40, 2)
    assert loaded.replay_buffer.size() == 7
    assert stored(loaded, 2).rewards.tolist() == newest.rewards.tolist()
    assert stored(loaded, 2).discounts.tolist() == newest.discounts.tolist()
    assert load(saved(model), timetable(), buffer_size=4).replay_buffer.size() == 4
    assert load(saved(model, include=["replay_buffer"])).replay_buffer.size() == min(n_steps, 40)
    assert n_updates(loaded.learn(5)) > n_updates(model)


def test_a_checkpoint_opens_for_acting_where_its_buffer_would_not_fit(monkeypatch):
    file = saved(build(MADDPG, Game()).learn(8))
    monkeypatch.setattr("sb3_marl.buffers.store.total_memory", lambda: 100)
    assert load(file).replay_buffer is None


def test_a_cut_episode_bootstraps_from_the_observation_that_came_next():
    model = build(IPPO, Game(length=9, observe=clock)).learn(11)
    expected = values_of(model, {"a": np.float32([2]), "b": np.float32([2])})
    assert expected["a"] != model.rollout_buffer.arrays["values"][2, 0, 0]
    loaded = load(saved(model), Game(length=9, observe=clock), device="cpu").learn(1)
    np.testing.assert_allclose(loaded.rollout_buffer.arrays["final_values"][2, 0], [*expected.values()], rtol=1e-5)


@pytest.mark.parametrize("policy", ["MlpPolicy", "MlpLstmPolicy"])
@pytest.mark.parametrize(
    ("n_envs", "changes", "n_steps"), [(3, {}, 24), (2, {"n_steps": 2}, 4), (2, {"sequence_length": 2}, 16)]
)
def test_an_unfinished_rollout_is_learned_from_when_its_shape_changes(policy, n_envs, changes, n_steps):
    model = build(IPPO, spread(), policy, sequence_length=3, batch_size=64).learn(10)
    model = load(saved(model), spread(n_envs), device="cpu", **changes)
    n_samples = []
    model.update = lambda batch: n_samples.append(int(batch.observations.counted[0].sum()))
    model.learn(n_steps)
    # Without LSTMs, the rollout can simply go on under another sequence_length.
    goes_on = policy == "MlpPolicy" and "sequence_length" in changes
    assert sum(n_samples) == (n_steps if goes_on else 10 + n_steps)


@pytest.mark.parametrize("seed", [None, 0])
def test_an_env_that_is_seeded_alike_for_each_call_does_not_repeat_its_episodes(seed):
    def make_env():
        return make_vec_env(lambda: Game(length=1, observe=lambda game, _: game.rng.random(1, np.float32)), seed=7)

    model = build(MADDPG, make_env(), seed=seed)
    for _ in range(3):
        model = load(saved(model.learn(1)), make_env())
    assert len(set(stored(model).observations.vectors[0][0, 0].tolist())) == 3


def test_runs_from_one_unseeded_checkpoint_follow_the_seeds_of_their_envs():
    file = saved(build(MADDPG, spread(), seed=None, learning_starts=99).learn(6))
    runs = [stored(load(file, spread(seed=seed)).learn(12)).observations.vectors[0] for seed in (1, 1, 2)]
    assert runs[0].equal(runs[1])
    assert runs[0][..., :14].equal(runs[2][..., :14])
    assert not runs[0].equal(runs[2])


def test_episodes_that_no_call_finishes_are_reported_and_one_env_carries_them_on():
    game = Game(length=20)
    venv = make_vec_env(game)
    model = build(MADDPG, venv)
    for _ in range(5):
        model = load(saved(model.learn(4)), venv, force_reset=False)
    assert [step for step, _ in game.history] == list(range(20))
    for _ in range(4):
        model = load(saved(model), game, force_reset=False).learn(4)
    with pytest.warns(UserWarning, match="none has reached its end"):
        load(saved(model), game).learn(4)
