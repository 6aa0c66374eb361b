"""Entity observations of the particle tasks, and the rules of hide-and-seek."""

import numpy as np
import pytest

from sb3_marl import MAPPO, make_vec_env
from sb3_marl.envs.make import BATCHED_TASKS
from sb3_marl.tasks.hide_and_seek import HideAndSeek
from tests.helpers import finite
from tests.helpers.networks import encoder_of


@pytest.mark.parametrize("name", [name for name in BATCHED_TASKS if "simple" in name])
def test_entities_tell_what_the_vector_tells_and_no_secret(name):
    """Each is a linear function of the other, once hidden entities are zeroed."""
    env = make_vec_env(name, 400, 0, {"entity_observations": True, "continuous_actions": True})
    env.reset()
    rng = np.random.default_rng(0)
    for _ in range(2):
        env.step(rng.random((400, *env.action_space.shape)))
    vectors = env.unwrapped.vectors()
    for role, scene in env.unwrapped.entities().items():
        if (mask := scene.pop("others_mask", None)) is not None:
            scene["others"] = scene["others"][..., [0, 1, -2, -1]] * mask[..., None]
        flat = np.hstack([part[:, -1].reshape(400, -1) for part in scene.values()])
        for given, wanted in ((flat, vectors[role][:, -1]), (vectors[role][:, -1], flat)):
            inputs = np.column_stack([given, np.ones(400)])
            np.testing.assert_allclose(inputs @ np.linalg.lstsq(inputs, wanted, 1e-6)[0], wanted, atol=1e-3)


def staged(hiders, seeker, boxes, **options):
    task = HideAndSeek(1, n_boxes=len(boxes) + 1, render_mode="rgb_array", **options)
    task.reset()
    task.position[0], task.exists[0, -1] = [*hiders, seeker, *boxes, [100, 100]], False
    return task


def step(task, grabs=(0, 0, 0), moves=(0, 0, 0)):
    return task.step(np.column_stack([moves, grabs]).reshape(1, -1))[3][0]["agent_rewards"].tolist()


def test_a_box_blocks_sight_and_lidar():
    task = staged([[0.5, 0], [-0.5, 0.8]], [-0.5, 0], [[0, 0]], preparation=0)
    assert step(task) == [1, -1, 0]
    seen = {key: array[0, 0] for key, array in task.observe()["seeker"].items()}
    assert (seen["others_mask"].tolist(), seen["boxes_mask"].tolist(), seen["boxes_exists"].tolist()) == (
        [0, 1],
        [1, 0],
        [1, 0],
    )
    np.testing.assert_allclose(seen["lidar"][::2, 0], [0.5 - 0.22, 1, 0.5, 1], atol=1e-6)
    np.testing.assert_allclose(seen["others"][0], [1, 0, 0, 0, 0], atol=1e-6)
    assert task.render().shape == (480, 480, 3)


def test_sight_has_a_range_and_seekers_wait_without_rewards_at_first():
    task = staged([[0.9, 0.9], [-0.5, -0.5]], [-0.9, -0.9], [[0.7, -0.7]], preparation=2)
    assert [step(task, moves=(0, 0, 2)) for _ in range(3)] == [[0, 0, 0], [0, 0, 0], [1, -1, 0]]
    assert task.position[0, 2].tolist() == [-0.9, -0.9]
    assert task.velocity[0, 2, 0] > 0


@pytest.mark.parametrize(
    ("grab", "distance", "follows"), [(1, 0.4, True), (0, 0.4, False), (2, 0.4, False), (1, 0.6, False)]
)
def test_a_grabbed_box_within_reach_is_pulled_along(grab, distance, follows):
    task = staged([[distance, 0], [-0.9, 0.9]], [-0.9, -0.9], [[0, 0]])
    for _ in range(3):
        step(task, grabs=(grab, 0, 0), moves=(2, 0, 0))
    assert (task.position[0, 3, 0] > 0.01) == follows


def test_the_default_entity_policy_uses_every_part_of_hide_and_seek():
    model = MAPPO(
        "EntityLstmPolicy", make_vec_env("batched/hide_and_seek", 4), n_steps=45, n_epochs=1, policy_groups="by_role"
    ).learn(180)
    layers = {name for name, _, _ in encoder_of(model.policy.actor).wiring}
    assert {"lidar", "embed_boxes", "embed_others", "grab_boxes", "attention", "lstm"} <= layers
    assert finite(model)
