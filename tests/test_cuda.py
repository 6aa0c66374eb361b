"""On a GPU, every algorithm takes the steps that it takes on the CPU."""

import numpy as np
import pytest
import torch as th

from sb3_marl import load
from sb3_marl.algorithms import ALGORITHMS
from tests.conformance.test_spaces import MENAGERIE
from tests.games import Game, noise
from tests.helpers import act, finite, same_weights, weights

pytestmark = pytest.mark.skipif(not th.cuda.is_available(), reason="needs a GPU")


def game():
    return Game(MENAGERIE | {"twin": MENAGERIE["listener"]}, observe=noise, stays={"twin": (1, 3)})


@pytest.mark.parametrize("options", [{}, {"pooled_critic": True}, {"late_actions": True, "batch_norm": True}], ids=str)
@pytest.mark.parametrize("algorithm", ALGORITHMS.values(), ids=list(ALGORITHMS))
def test_trains_as_on_the_cpu_and_moves_between_devices(algorithm, options, tmp_path):
    settings = {"learning_starts": 20, "batch_size": 16, "buffer_size": 50, "max_grad_norm": 1.0, "seed": 0}
    plain = {"optimizer_class": th.optim.SGD, **options}
    on_cpu, on_gpu = (
        algorithm("MultiInputPolicy", game(), policy_kwargs=plain, device=device, **settings).learn(28)
        for device in ("cpu", "cuda")
    )
    assert all(tensor.is_cuda for tensor in weights(on_gpu).values())
    th.testing.assert_close(weights(on_gpu), weights(on_cpu), check_device=False, atol=2e-3, rtol=2e-3)

    model = algorithm("MultiInputPolicy", game(), policy_kwargs=options, device="cuda", **settings).learn(32)
    model.save(tmp_path / "model", include=["replay_buffer"])
    assert same_weights(load(tmp_path / "model", device="cuda"), model)
    observations = {"listener": np.ones(11)}
    for device in ("cpu", "cuda"):
        loaded = load(tmp_path / "model", game(), device=device)
        np.testing.assert_allclose(
            act(loaded, observations)["listener"], act(model, observations)["listener"], atol=1e-4
        )
        assert finite(loaded.learn(8, reset_num_timesteps=False))
