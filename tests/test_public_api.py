"""What has been public stays: names, arguments, flags, tasks, presets and pretrained teams."""

import numpy as np
import pytest
import stable_baselines3

import sb3_marl
from sb3_marl.algorithms import ALGORITHMS
from sb3_marl.extend import OnPolicyLearner
from sb3_marl.imitation import Demonstrations
from tests import public_api
from tests.games import Signalling


@pytest.fixture(scope="module")
def offered():
    return public_api.offered()


def test_nothing_public_has_gone(offered):
    gone = public_api.as_lines(public_api.listed() - offered)
    assert not gone, f"Programs that use these would break. Bring them back:\n{gone}"


def test_all_that_is_public_is_listed(offered):
    new = public_api.as_lines(offered - public_api.listed())
    assert not new, f"If these are to stay for ever, list them with `python -m tests.public_api`:\n{new}"


@pytest.mark.parametrize("algorithm", ALGORITHMS.values())
def test_settings_pasted_from_sb3_may_ask_for_what_we_do_anyway(algorithm):
    """No signature has to show these."""
    settings = {"use_sde": False, "policy_kwargs": {"share_features_extractor": False, "normalize_images": True}}
    if issubclass(algorithm, OnPolicyLearner):
        settings["rollout_buffer_class"] = None
    else:
        settings["optimize_memory_usage"] = False
        settings["replay_buffer_kwargs"] = {"handle_timeout_termination": True}
    assert len(algorithm("MlpPolicy", "batched/simple_spread", device="cpu", **settings).agents) == 3


def test_attributes_that_only_instances_have(tmp_path):
    stable_baselines3.PPO("MlpPolicy", "CartPole-v1", device="cpu").save(tmp_path / "ppo.zip")
    model = sb3_marl.load(tmp_path / "ppo.zip", device="cpu")
    assert model.algorithm_name == "PPO"
    assert model.observation_space.shape == (4,)
    assert model.action_space.n == 2
    task = Signalling(2)
    assert isinstance(task.rng, np.random.Generator)
    assert task.num_envs == 2
    demonstrations = Demonstrations([{"scout": (np.zeros((3, 1)), np.zeros((3, 1)))}])
    assert demonstrations.agents == ["scout"]
    assert len(demonstrations.episodes) == 1
