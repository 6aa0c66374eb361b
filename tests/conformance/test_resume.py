"""A run that stops and goes on equals one that never stopped."""

import numpy as np
import pytest
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecFrameStack

from sb3_marl import load, make_vec_env
from sb3_marl.algorithms import ALGORITHMS
from sb3_marl.noise import OrnsteinUhlenbeckNoise
from sb3_marl.wrappers import TeamReward
from tests.games import Game
from tests.helpers import run_python, same_weights

TOTAL, STOP = 120, 69
SETTINGS = {
    "learning_rate": lambda progress: 0.01 * progress**2,
    "action_noise": OrnsteinUhlenbeckNoise(0.4, decay=0.8),
    "buffer_size": 50,
    "learning_starts": 20,
    "batch_size": 16,
    "train_freq": 2,
    "policy_kwargs": {"net_arch": [16, 16]},
    "seed": 3,
    "device": "cpu",
}
ENVS = {
    "continuous": lambda: make_vec_env(
        "batched/simple_spread", 3, env_kwargs={"continuous_actions": True, "max_cycles": 5}
    ),
    "discrete and wrapped": lambda: VecFrameStack(
        TeamReward(make_vec_env("batched/simple_speaker_listener", 3, env_kwargs={"max_cycles": 5})), 2
    ),
}


class SaveAt(BaseCallback):
    """``STOP`` falls inside an episode, inside a rollout, and after the buffer has wrapped."""

    def __init__(self, path):
        super().__init__()
        self.path = path

    def _on_step(self):
        if self.num_timesteps == STOP:
            self.model.save(self.path, include=["replay_buffer"])
        return True


def finish_runs(folder):
    for algorithm in ALGORITHMS:
        for name, make_env in ENVS.items():
            model = load(f"{folder}/{algorithm} {name}", make_env(), device="cpu")
            model.learn(TOTAL - STOP, reset_num_timesteps=False).save(f"{folder}/{algorithm} {name} resumed")


def test_a_new_process_goes_on_bit_for_bit(tmp_path):
    """One process serves all algorithms, because starting it takes longer than they do."""
    unbroken = {
        f"{key} {name}": algorithm("MlpPolicy", make_env(), **SETTINGS).learn(TOTAL, SaveAt(tmp_path / f"{key} {name}"))
        for key, algorithm in ALGORITHMS.items()
        for name, make_env in ENVS.items()
    }
    run_python("-c", f"from {__name__} import finish_runs; finish_runs({str(tmp_path)!r})")
    for name, model in unbroken.items():
        resumed = load(tmp_path / f"{name} resumed", device="cpu")
        assert not same_weights(load(tmp_path / name, device="cpu"), model)
        assert same_weights(resumed, model), name
        assert (resumed.num_timesteps, resumed._n_updates) == (TOTAL, model._n_updates)
        assert [e["r"] for e in resumed.ep_info_buffer] == [e["r"] for e in model.ep_info_buffer]


def test_on_any_env_optimisers_counters_noise_and_schedules_go_on(algorithm, tmp_path):
    model = algorithm("MlpPolicy", Game(), **SETTINGS).learn(60)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    resumed = algorithm.load(tmp_path / "model", Game(), device="cpu")
    resumed.load_replay_buffer(tmp_path / "buffer")
    for run in (model, resumed):
        run.learn(20, reset_num_timesteps=False)
    assert resumed.num_timesteps == 80
    np.testing.assert_allclose(resumed._exploration.sigma, 0.4 * 0.8**16)
    assert resumed.critic.optimizer.state_dict()["state"][0]["step"] >= model._n_updates == 15
    assert resumed.lr_schedule(0.5) == pytest.approx(0.0025)
    assert same_weights(resumed, model)
