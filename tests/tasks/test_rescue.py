"""The rescue task's rules."""

from itertools import product

import numpy as np
import pytest

from sb3_marl.tasks.rescue import Rescue

PREY = np.array([[-1.0, 1.0], [1.0, 1.0], [0.0, -1.0]])
STILL = np.zeros((1, 4))
TABLE = [[11, -30, 0, -30], [-30, 7, 6, -20], [0, 6, 5, 0], [-30, -20, 0, 0]]


def placed(first, second):
    """Each hunter is on a prey, or (3) far from all."""
    task = Rescue(1, render_mode="rgb_array")
    task.seed(0), task.reset()
    spots = np.vstack([PREY, [1.5, -1.5]])
    task.position[0] = np.vstack([spots[[first, second]], PREY])
    return task


def play_out(task):
    rewards = []
    while True:
        _, _, (done,), (info,) = task.step(STILL)
        rewards.append(info["agent_rewards"].tolist())
        if done:
            return rewards, info


@pytest.mark.parametrize(("first", "second"), list(product(range(4), repeat=2))[:-1])
def test_pays_the_table_when_both_touch_or_one_has_held_for_more_than_eight_steps(first, second):
    rewards, info = play_out(placed(first, second))
    assert rewards == [[0, 0]] * (8 if 3 in (first, second) else 0) + [[TABLE[first][second]] * 2]
    assert info["agent_terminated"].all()


def test_a_timeout_pays_nothing_and_is_no_termination():
    rewards, info = play_out(placed(3, 3))
    assert rewards == [[0, 0]] * 60
    assert info["agent_truncated"].all()


def test_touched_prey_freeze_and_near_ones_flee():
    task = placed(0, 3)
    task.position[0, 1] = 0.3, -1.0
    for _ in range(4):
        observation = task.step(STILL)[0]
    assert task.position[0, 2].tolist() == [-1, 1]
    assert task.position[0, 4, 0] < -0.1
    seen = observation["block0.vector"][0, 1]
    np.testing.assert_allclose(seen[:8], [0, 0, 0.3, -1, -1.3, 2, -1.3, 2], atol=1e-6)
    np.testing.assert_allclose(seen[12:], task.velocity[0, 2:].ravel(), atol=1e-6)


def test_speeds_and_places_stay_within_their_limits():
    task = placed(3, 3)
    for action in [[1, 1, -1, 0]] * 40:
        task.step(np.array([action], float))
        assert np.all(np.linalg.norm(task.velocity[0], axis=1) <= np.array([1, 1, 1.3, 1.3, 1.3]) + 1e-9)
        assert np.abs(task.position[0, 2:]).max() <= 1
    assert task.position[0, :2].tolist() == [[1.5, 1.5], [-1.5, -1.5]]
    assert task.render().shape == (480, 480, 3)
