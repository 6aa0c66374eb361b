"""Worker processes that fail."""

import multiprocessing
import os

import numpy as np
import pytest

from sb3_marl import make_vec_env
from tests.games import Game
from tests.processes import fork_env_workers


def explode(game, agent):
    raise KeyError("the reactor")


@pytest.mark.parametrize(
    ("pay", "message"),
    [
        (explode, r"(?s)Env worker 0 failed.*in explode.*KeyError: 'the reactor'"),
        (lambda game, agent: os._exit(7), "Env worker 0 died with exit code 7.*n_workers=0"),
    ],
    ids=["raises", "dies"],
)
def test_a_failure_surfaces_and_leaves_no_process(pay, message, monkeypatch):
    if pay is not explode:  # One case starts its worker as users' programs do, which takes seconds.
        fork_env_workers(monkeypatch)
    before = set(multiprocessing.active_children())
    env = make_vec_env(lambda: Game(pay=pay), 2, n_workers=1)
    env.reset()
    env.set_attr("length", 9, indices=1)
    assert env.get_attr("length") == [5, 9]
    assert not env.has_attr("missing")
    with pytest.raises(RuntimeError, match=message):
        env.step(np.zeros((2, 2)))
    assert set(multiprocessing.active_children()) == before
    with pytest.raises(RuntimeError, match="closed, or one of its workers has failed"):
        env.reset()


def test_a_factory_that_cannot_travel_is_refused():
    lock = multiprocessing.Lock()
    with pytest.raises(ValueError, match="cannot be sent to a worker.*n_workers=0"):
        make_vec_env(lambda: lock and Game(), n_workers=1)
