"""The tasks' kernels with arrays that a user has edited. ``tests/tasks`` compares them with their originals."""

import numpy as np
import pytest

from sb3_marl import make_vec_env


def started(name):
    env = make_vec_env(f"batched/{name}", 2, seed=0)
    env.reset()
    return env.unwrapped


@pytest.mark.parametrize(("name", "array"), [("simple_spread", "velocity"), ("connect_four", "room")])
@pytest.mark.parametrize("edit", [lambda array: array[:, :1], lambda array: array[:1], lambda array: array.astype("f")])
def test_an_array_of_another_shape_or_type_never_reaches_a_kernel(name, array, edit):
    task = started(name)
    setattr(task, array, edit(getattr(task, array)))
    with pytest.raises(ValueError, match="must be"):
        task.step(np.zeros((2, len(task.possible_agents))))


def test_spreads_rewards_follow_each_radius_and_keep_a_nan():
    task = started("simple_spread")
    task.position[:] = [[0, 0], [1, 0], [2, 0]] * 2
    task.physics.radius[0] = 0.9
    task.position[1, 0] = np.nan
    # Every landmark is covered, and the first two agents now touch.
    np.testing.assert_array_equal(task.rewards()["agent"], [[-0.5, -0.5, 0], [np.nan] * 3])
