"""A run that stops and goes on equals one that never stopped."""

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecFrameStack

from sb3_marl import GASIL, IDQN, MAPPO, load, make_vec_env
from sb3_marl.algorithms import ALGORITHMS
from sb3_marl.buffers import PrioritizedReplayBuffer
from sb3_marl.extend import OnPolicyLearner
from sb3_marl.imitation import GAILRewardWrapper, record_demonstrations
from sb3_marl.noise import OrnsteinUhlenbeckNoise
from sb3_marl.wrappers import FixedAgents, TeamReward
from tests.families import action_for, each_family
from tests.games import Game, team
from tests.helpers import same_weights
from tests.helpers.training import n_updates
from tests.processes import run_forked

TOTAL, STOP = 90, 69


SETTINGS = {
    "learning_rate": lambda progress: 0.01 * progress**2,
    "batch_size": 16,
    "policy_kwargs": {"net_arch": [16, 16]},
    "seed": 3,
    "device": "cpu",
}


REPLAY = {
    "action_noise": OrnsteinUhlenbeckNoise(0.4, decay=0.8),
    "buffer_size": 50,
    "learning_starts": 20,
    "train_freq": 2,
}


ROLLOUT = {"n_steps": 5, "n_epochs": 2, "sequence_length": 2}


def spread(algorithm, **options):
    options |= {"continuous_actions": not issubclass(algorithm, IDQN), "max_cycles": 5}
    return make_vec_env("batched/simple_spread", 3, env_kwargs=options)


def wrapped(algorithm):
    return VecFrameStack(
        TeamReward(make_vec_env("batched/simple_speaker_listener", 3, env_kwargs={"max_cycles": 5})), 2
    )


def elaborate(algorithm):
    """Entities, an opponent with an LSTM, and a learned reward."""
    rival = MAPPO("EntityLstmPolicy", spread(algorithm, entity_observations=True), seed=0, device="cpu")
    env = FixedAgents(spread(algorithm, entity_observations=True), {"agent_2": rival})
    if algorithm is GASIL:
        return env
    learners = ["agent_0", "agent_1"]
    demos = record_demonstrations(rival, spread(algorithm, entity_observations=True), 2, agents=learners, seed=0)
    return GAILRewardWrapper(env, demos, batch_size=8, buffer_size=100, net_arch=[8], cloning_steps=2)


def with_lstm(algorithm):
    """The model gets an LSTM here."""
    return spread(algorithm)


ENVS = spread, wrapped, elaborate, with_lstm


def build(algorithm, make_env):
    settings, policy = SETTINGS | (ROLLOUT if issubclass(algorithm, OnPolicyLearner) else REPLAY), "MlpPolicy"
    if make_env is elaborate and issubclass(algorithm, OnPolicyLearner):
        policy = "EntityLstmPolicy"
    elif make_env in (elaborate, with_lstm) and not issubclass(algorithm, OnPolicyLearner):
        settings["replay_buffer_class"] = PrioritizedReplayBuffer
    if make_env is with_lstm and algorithm is not GASIL:
        policy = "MlpLstmPolicy"
        settings["policy_kwargs"] = {"net_arch": [8], "lstm_hidden_size": 4}
        settings |= {} if issubclass(algorithm, OnPolicyLearner) else {"sequence_length": 4, "td_lambda": 0.5}
    return algorithm(policy, make_env(algorithm), **settings)


class SaveAt(BaseCallback):
    """``STOP`` falls inside an episode, inside a rollout, and after the buffer has wrapped."""

    def __init__(self, path):
        super().__init__()
        self.path = path

    def _on_step(self):
        if self.num_timesteps == STOP:
            self.model.save(self.path, include=self.model.extras)
        return True


def finish_runs(folder, keys):
    for key in keys:
        for make_env in ENVS:
            name = f"{folder}/{key} {make_env.__name__}"
            model = load(name, make_env(ALGORITHMS[key]), device="cpu")
            model.learn(TOTAL - STOP, reset_num_timesteps=False).save(f"{name} resumed")


def test_a_new_process_goes_on_bit_for_bit(tmp_path):
    keys = ["maddpg", "counterfactualmaddpg", "gasil", "masac", "idqn", "qmix", "mappo"]
    unbroken = {f"{key} {env.__name__}": build(ALGORITHMS[key], env) for key in keys for env in ENVS}
    for name, model in unbroken.items():
        model.learn(TOTAL, SaveAt(tmp_path / name))
    run_forked("-c", f"from {__name__} import finish_runs; finish_runs({str(tmp_path)!r}, {keys})")
    for name, model in unbroken.items():
        resumed = load(tmp_path / f"{name} resumed", device="cpu")
        assert not same_weights(load(tmp_path / name, device="cpu"), model)
        assert same_weights(resumed, model), name
        assert (resumed.num_timesteps, n_updates(resumed)) == (TOTAL, n_updates(model))
        assert [e["r"] for e in resumed.ep_info_buffer] == [e["r"] for e in model.ep_info_buffer]


@each_family
def test_on_any_env_optimisers_counters_noise_and_schedules_go_on(algorithm, tmp_path):
    spaces = team("a", "b", action=action_for(algorithm))
    model = build(algorithm, lambda algorithm: Game(spaces)).learn(60)
    model.save(tmp_path / "model")
    resumed = algorithm.load(tmp_path / "model", Game(spaces), device="cpu")
    if not issubclass(algorithm, OnPolicyLearner):
        model.save_replay_buffer(tmp_path / "buffer")
        resumed.load_replay_buffer(tmp_path / "buffer")
    before = n_updates(model)
    for run in (model, resumed):
        run.learn(20, reset_num_timesteps=False)
    assert (resumed.num_timesteps, n_updates(resumed)) == (80, n_updates(model))
    assert n_updates(model) > before
    if not issubclass(algorithm, OnPolicyLearner | IDQN):
        np.testing.assert_allclose(resumed.explorer.noise.sigma, 0.4 * 0.8**16)
    assert resumed.lr_schedule(0.5) == pytest.approx(0.0025)
    th.testing.assert_close(
        *({name: part.get("state", part) for name, part in run.get_parameters().items()} for run in (resumed, model)),
        rtol=0,
        atol=0,
    )
