"""Small models and envs, and the insides that these tests look at."""

import io

from gymnasium import spaces

from sb3_marl import make_vec_env
from sb3_marl.extend import OnPolicyLearner

CHOICE = spaces.Discrete(3)


def build(algorithm, env, policy="MlpPolicy", **settings):
    if issubclass(algorithm, OnPolicyLearner):
        own = {"n_steps": 8, "n_epochs": 1}
    else:
        own = {"buffer_size": 40, "learning_starts": 14, "train_freq": 5}
    networks = {"net_arch": [8]} | ({"lstm_hidden_size": 4} if "Lstm" in policy else {})
    common = {"batch_size": 8, "seed": 0, "device": "cpu", "policy_kwargs": networks}
    return algorithm(policy, env, **common | own | settings)


def saved(model, **parts):
    file = io.BytesIO()
    model.save(file, **parts)
    return file


def spread(n_envs=2, seed=None):
    """Its episodes are longer than a call."""
    return make_vec_env("batched/simple_spread", n_envs, seed, {"max_cycles": 7})


def kept_episodes(model):
    """GASIL's best and recent episodes, and the scores of the best."""
    return model._get_buffer_state()["episodes"]


def discriminators_of(model):
    """What the ``GAILRewardWrapper`` around the model's env has learned."""
    return model.env.state_dict()
