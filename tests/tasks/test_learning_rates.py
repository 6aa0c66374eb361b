"""The learning-rate task against autograd and its own definition."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_marl import make_vec_env
from tests.helpers.envs import classifier_loss_and_gradient

pytest.importorskip("sklearn")


def test_loss_and_gradient_equal_torchs():
    rng = np.random.default_rng(0)
    parameters, images, labels = rng.normal(size=(1, 30)), rng.random((1, 7, 3)), rng.integers(10, size=(1, 7))
    weight = th.tensor(parameters.reshape(3, 10), requires_grad=True)
    expected = th.nn.functional.cross_entropy(th.tensor(images[0]) @ weight, th.tensor(labels[0]))
    expected.backward()
    loss, gradient = classifier_loss_and_gradient(parameters, images, labels)
    np.testing.assert_allclose([loss[0], *gradient[0]], [expected.item(), *weight.grad.flatten()])


def test_each_parameter_steps_at_its_own_rate_and_sees_its_ratios():
    env = make_vec_env("batched/learning_rates", 2, seed=0)
    task, exponents = env.unwrapped, np.tile(np.linspace(-3, 1, 500, dtype=np.float32), (2, 1))
    history = env.reset()["block0.vector"]
    assert history.shape == (2, 500, 10)
    assert not history.any()
    for _ in range(3):
        parameters, gradient, loss = task.parameters.copy(), task.gradient.copy(), task.loss.copy()
        observation, rewards, _, _ = env.step(exponents)
        seen = observation["block0.vector"]
        np.testing.assert_allclose(task.parameters, parameters - 10.0**exponents * gradient)
        np.testing.assert_allclose(rewards, -task.loss / (loss + 1), rtol=1e-5)
        np.testing.assert_allclose(seen[:, 7, 0], -rewards, rtol=1e-5)
        np.testing.assert_allclose(seen[..., 5], task.gradient / (abs(gradient) + 0.001), rtol=1e-5)
        np.testing.assert_equal(seen[..., [1, 2, 6, 7]], history[..., [0, 1, 5, 6]])
        history = seen


def test_a_diverging_loss_ends_that_copy_at_a_cost():
    env = make_vec_env("batched/learning_rates", 2, seed=0, env_kwargs={"n_pixels": 4})
    env.reset()
    env.unwrapped.parameters[1] *= 1e5
    observation, rewards, dones, infos = env.step(np.zeros((2, 50)))
    assert dones.tolist() == [False, True]
    assert infos[1]["agent_terminated"].all()
    assert rewards[1] == -100
    assert np.isfinite([observation["block0.vector"][1], infos[1]["terminal_observation"]["block0.vector"]]).all()


@pytest.mark.parametrize(("arguments", "exponents"), [({}, (-3, 1)), ({"rate_range": [0.1, 100]}, (-1, 2))])
def test_actions_span_the_logarithms_of_the_range(arguments, exponents):
    env = make_vec_env("batched/learning_rates", env_kwargs={"n_pixels": 4, **arguments})
    assert env.action_space == spaces.Box(*exponents, (50,))


def test_the_highest_rate_of_the_widest_range_diverges_with_finite_numbers():
    env = make_vec_env("batched/learning_rates", seed=0, env_kwargs={"n_pixels": 4, "rate_range": (1, 1e6)})
    env.reset()
    _, rewards, _, infos = env.step(env.action_space.high[None])
    assert rewards[0] == -100
    assert np.isfinite(infos[0]["terminal_observation"]["block0.vector"]).all()


@pytest.mark.parametrize(
    ("rate_range", "message"),
    [
        (10, "rate_range must be two learning rates"),
        ((-3, 1), "lowest rate of rate_range must be a finite number above 0"),
        ((10, 1), "highest rate of rate_range must be a finite number above 10"),
        ((1, 1e40), "highest rate of rate_range must be .* at most 1e"),
    ],
)
def test_a_bad_range_is_refused(rate_range, message):
    with pytest.raises(ValueError, match=message):
        make_vec_env("batched/learning_rates", env_kwargs={"rate_range": rate_range})
