"""The ring of named columns."""

import numpy as np
import pytest

from sb3_marl.buffers.store import Store, newest_part


def ring(capacity, n_steps):
    """Two env copies, whose rows count up from 0."""
    store = Store(capacity, {"x": ((), np.int64)})
    for step in range(n_steps):
        store.add({"x": np.array([2 * step, 2 * step + 1]), "no column": None})
    return store


def oldest_first(store):
    return store.take(store.newest_rows(store.capacity))["x"].tolist()


def test_a_step_may_wrap_round_the_ring():
    store = ring(capacity=5, n_steps=3)
    assert store.arrays["x"].tolist() == [5, 1, 2, 3, 4]
    assert oldest_first(store) == [1, 2, 3, 4, 5]
    assert store.ages(np.arange(5)).tolist() == [0, 4, 3, 2, 1]


def test_a_block_is_stored_like_its_steps():
    store = ring(capacity=5, n_steps=1)
    store.add({"x": np.arange(2, 6)})
    assert oldest_first(store) == oldest_first(ring(capacity=5, n_steps=3))


def test_a_new_column_holds_zeros_in_earlier_rows():
    store = ring(capacity=4, n_steps=1)
    store.add_columns({"cost": ((), np.float32)})
    store.add({"x": np.array([2, 3]), "cost": np.array([0.5, 1.5])})
    assert store.arrays["cost"].tolist() == [0, 0, 0.5, 1.5]


@pytest.mark.parametrize(("capacity", "expected"), [(3, [5, 8, 9]), (5, [3, 4, 5, 8, 9]), (8, [1, 2, 3, 4, 5, 8, 9])])
def test_saved_rows_keep_their_order_in_a_ring_of_any_size(capacity, expected):
    store = ring(capacity, n_steps=0)
    store.load_state_dict(newest_part(ring(capacity=5, n_steps=3).state_dict(), capacity))
    store.add({"x": np.array([8, 9])})
    assert oldest_first(store) == expected
