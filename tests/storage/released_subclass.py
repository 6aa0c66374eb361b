"""The subclass and the game of ``fixtures/v1/subclass.zip``, which this module has written under release 0.2."""

import numpy as np
from gymnasium.spaces import Box, Discrete

from sb3_marl import MAPPO, make_vec_env
from sb3_marl.tasks import BatchedTask, Role


class Steady(BatchedTask):
    """Every step has a reward of 1."""

    def __init__(self, n_envs):
        super().__init__(n_envs, {"agent": Role(1, Box(0, 1, (1,)), Discrete(2))}, max_cycles=9)

    def restart(self, copies):
        return

    def observe(self):
        return {"agent": np.zeros((self.num_envs, 1, 1))}

    def advance(self, actions):
        return {"agent": np.ones((self.num_envs, 1))}


class Counting(MAPPO):
    def __init__(self, *args, start=0, **kwargs):
        super().__init__(*args, **kwargs)
        self.start = self.count = start

    def learn_from(self, rollout):
        (batch,) = rollout.minibatches()
        self.seen_returns = self.policy.to_reward_units(batch.returns)[0].tolist()


def game():
    return make_vec_env(Steady, 1)


def write(path):
    model = Counting("MlpPolicy", game(), start=3, n_steps=2, gamma=0.5, gae_lambda=1, policy_kwargs={"net_arch": []})
    model.count = 7
    model.learn(9, lambda *_: model.num_timesteps < 2).save(path, include=["rollout_buffer"])
