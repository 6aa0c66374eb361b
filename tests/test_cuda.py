"""On a GPU, every algorithm takes the steps that it takes on the CPU."""

import numpy as np
import pytest
import torch as th
from gymnasium.spaces import Dict, Discrete

from sb3_marl import MADDPG, MAPPO, load
from sb3_marl.algorithms import ALGORITHMS
from tests.conformance.test_spaces import spaces_for
from tests.games import Game, noise
from tests.helpers import act, finite, same_weights, weights
from tests.learner.test_entities import SCENE

pytestmark = pytest.mark.skipif(not th.cuda.is_available(), reason="needs a GPU")


def game(algorithm, policy):
    spaces = spaces_for(algorithm)
    if "Entity" in policy:
        spaces = {"listener": spaces["listener"], "picker": (SCENE, Dict(eat_food=Discrete(5)))}
    return Game(spaces | {"twin": spaces["listener"]}, observe=noise, stays={"twin": (1, 3)})


CASES = [
    *((algorithm, policy, {}) for algorithm in ALGORITHMS.values() for policy in ("MultiInputPolicy", "EntityPolicy")),
    (MADDPG, "MlpPolicy", {"pooled_critic": True}),
    (MADDPG, "MlpPolicy", {"late_actions": True, "batch_norm": True}),
    (MAPPO, "EntityLstmPolicy", {}),
]


@pytest.mark.parametrize(("algorithm", "policy", "options"), CASES)
def test_trains_as_on_the_cpu_and_moves_between_devices(algorithm, policy, options, tmp_path):
    settings = {"batch_size": 16, "max_grad_norm": 1.0, "seed": 0}
    settings |= {"n_steps": 14} if issubclass(algorithm, MAPPO) else {"learning_starts": 20, "buffer_size": 50}
    plain = {"optimizer_class": th.optim.SGD, **options}
    on_cpu, on_gpu = (
        algorithm(policy, game(algorithm, policy), policy_kwargs=plain, device=device, **settings).learn(28)
        for device in ("cpu", "cuda")
    )
    assert all(tensor.is_cuda for tensor in weights(on_gpu).values())
    th.testing.assert_close(weights(on_gpu), weights(on_cpu), check_device=False, atol=2e-3, rtol=2e-3)

    model = algorithm(policy, game(algorithm, policy), policy_kwargs=options, device="cuda", **settings).learn(32)
    model.save(tmp_path / "model", include=model.extras)
    assert same_weights(load(tmp_path / "model", device="cuda"), model)
    observations = {"listener": np.ones(11)}
    for device in ("cpu", "cuda"):
        loaded = load(tmp_path / "model", game(algorithm, policy), device=device)
        th.testing.assert_close(act(loaded, observations), act(model, observations), atol=1e-4, rtol=0)
        assert finite(loaded.learn(8, reset_num_timesteps=False))
