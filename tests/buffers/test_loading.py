"""Loading a replay buffer does not hold its steps twice."""

import io
import tracemalloc

import numpy as np
import pytest
from gymnasium.spaces import Box

from sb3_marl import GASIL, IDDPG, MADDPG
from sb3_marl.buffers import PrioritizedReplayBuffer, ReplayBuffer, store
from sb3_marl.spaces.roster import MEMBERS
from tests.games import Game, noise, team
from tests.helpers.buffers import Road, episode_buffer

N_STEPS = 50


def wide_model(buffer_class, buffer_size):
    game = Game(team("a", observed=Box(-1, 1, (5000,))), observe=noise)
    settings = {"replay_buffer_class": buffer_class, "policy_kwargs": {"net_arch": []}, "seed": 0}
    return MADDPG("MlpPolicy", game, buffer_size=buffer_size, **settings)


@pytest.mark.parametrize("buffer_size", [N_STEPS, 2 * N_STEPS])
@pytest.mark.parametrize("buffer_class", [ReplayBuffer, PrioritizedReplayBuffer])
def test_what_was_read_is_freed_as_the_buffer_fills(buffer_class, buffer_size, monkeypatch):
    source = wide_model(buffer_class, N_STEPS).learn(N_STEPS + 7)
    file = io.BytesIO()
    source.save_replay_buffer(file)
    model = wide_model(buffer_class, buffer_size)
    monkeypatch.setattr(store, "BYTES_PER_MOVE", 60_000)

    # A buffer's untouched rows take no memory, so the peak is the most that was ever read and filled at once.
    totals = []

    class Watched(np.ndarray):
        def __setitem__(self, rows, values):
            super().__setitem__(rows, values)
            filled = sum(np.count_nonzero(array) * array.itemsize for array in arrays.values())
            totals.append(tracemalloc.get_traced_memory()[0] + filled)

    arrays = dict(model.replay_buffer.arrays)
    model.replay_buffer.store.arrays = {name: array.view(Watched) for name, array in arrays.items()}
    tracemalloc.start()
    try:
        model.load_replay_buffer(file)
    finally:
        tracemalloc.stop()
    assert 0.9 < max(totals) / source.replay_buffer.n_bytes < 1.2

    # With room to spare, the ring is unrolled: its oldest step, in row 7, comes first.
    shift = 0 if buffer_size == N_STEPS else -7
    for name, array in source.replay_buffer.arrays.items():
        np.testing.assert_array_equal(arrays[name][:N_STEPS], np.roll(array, shift, axis=0))


def test_a_buffer_that_gives_its_state_to_another_keeps_its_steps():
    source = wide_model(ReplayBuffer, 4).learn(4).replay_buffer
    other = wide_model(ReplayBuffer, 4).replay_buffer
    other.set_state(source.get_state())
    np.testing.assert_equal(other.arrays, source.arrays)
    assert source.arrays["rewards"].tolist() == [[1]] * 4


@pytest.mark.parametrize(("column", "value"), [("continues", True), ("n_envs", 0), ("n_envs", 3), ("next_step", 2)])
def test_links_that_lead_nowhere_are_refused(column, value):
    """A search along them might never end."""
    buffer = wide_model(ReplayBuffer, 4).learn(4).replay_buffer
    state = buffer.get_state()
    state["arrays"][column] = np.full_like(state["arrays"][column], value)
    with pytest.raises(ValueError, match="links between steps|numbers of envs"):
        buffer.set_state(state)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: state.update(n_open_rows=3), "links between steps"),
        (lambda state: state["timing"].update(has_died=np.ones((2, 3), bool)), "who has died"),
        (lambda state: state["packing"]["places"].fill(9), "within their groups"),
        (lambda state: state["arrays"][f"observation/{MEMBERS}"].fill(np.nan), "within their groups"),
    ],
)
def test_damaged_episodes_in_progress_are_refused(damage, message):
    buffer = IDDPG("MlpPolicy", Road(), policy_groups="by_role", buffer_size=9).learn(2).replay_buffer
    state = buffer.get_state()
    damage(state)
    with pytest.raises(ValueError, match=message):
        buffer.set_state(state)


def test_a_best_episode_that_never_ends_is_refused_and_nothing_changes():
    source, model = (GASIL("MlpPolicy", Game(), buffer_size=9) for _ in range(2))
    episode_buffer(source.learn(5)).best[0]["continues"][:] = True
    source.save_replay_buffer(file := io.BytesIO())
    with pytest.raises(ValueError, match="links between steps"):
        model.load_replay_buffer(file)
    assert model.replay_buffer.size() == 0


def test_best_episodes_from_a_model_with_an_lstm_join_those_of_one_without():
    settings = {"buffer_size": 20, "batch_size": 8}
    GASIL("MlpLstmPolicy", Game(), **settings).learn(5).save_replay_buffer(file := io.BytesIO())
    model = GASIL("MlpPolicy", Game(), **settings)
    model.load_replay_buffer(file)
    model.learn(5).train(4, 8)
    assert len(episode_buffer(model).best) == 2
