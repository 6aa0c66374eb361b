from functools import partial

import numpy as np
import torch as th
from agilerl.algorithms import MADDPG
from agilerl.components.data import MultiAgentTransition, transition_to_tensordict
from agilerl.components.replay_buffer import ReplayBuffer
from agilerl.modules import EvolvableMLP
from agilerl.vector.pz_async_vec_env import AsyncPettingZooVecEnv
from mpe2 import simple_spread_v4

from benchmarks.contenders import N_STEPS, N_UPDATES, STEPS_PER_UPDATE, TRAINING_BATCH, Work, serve

PLAIN = {"hidden_size": [64, 64], "layer_norm": False}


class Actor(EvolvableMLP):
    """AgileRL's own networks have further layers and norms. These bare ones match ours, and are quicker."""

    def rescale_output_action(self, action: th.Tensor) -> th.Tensor:
        return (action + 1) / 2


class Critic(EvolvableMLP):
    def forward(self, observations: dict, actions: th.Tensor) -> th.Tensor:
        return super().forward(th.cat([*observations.values(), actions], dim=1))


def _learner(n_agents: int, batch_size: int, n_envs: int) -> MADDPG:
    """Agents whose names differ only after the last underscore would share weights."""
    env = simple_spread_v4.parallel_env(N=n_agents, continuous_actions=True)
    observed, action = env.observation_space("agent_0"), env.action_space("agent_0")
    return MADDPG(
        [observed] * n_agents,
        [action] * n_agents,
        [f"agent{number}_0" for number in range(n_agents)],
        O_U_noise=False,
        vect_noise_dim=n_envs,
        batch_size=batch_size,
        actor_networks=[Actor(observed.shape[0], 5, output_activation="Tanh", **PLAIN) for _ in range(n_agents)],
        critic_networks=[Critic(n_agents * (observed.shape[0] + 5), 1, **PLAIN) for _ in range(n_agents)],
    )


def _store(memory: ReplayBuffer, n_rows: int, **fields: dict) -> None:
    transition = transition_to_tensordict(MultiAgentTransition(**fields))
    transition.batch_size = th.Size([n_rows])
    memory.add(transition)


def update(n_agents: int, batch_size: int) -> Work:
    learner, memory, rng = _learner(n_agents, batch_size, 1), ReplayBuffer(100_000), np.random.default_rng(0)
    shapes = {"obs": [6 * n_agents], "next_obs": [6 * n_agents], "action": [5], "reward": []}
    fields = {
        key: {a: rng.random((1100, *shape), np.float32) for a in learner.agent_ids} for key, shape in shapes.items()
    }
    _store(memory, 1100, done={agent: np.zeros(1100) for agent in learner.agent_ids}, **fields)
    return lambda: len([learner.learn(memory.sample(batch_size)) for _ in range(N_UPDATES)])


def train(env: str, n_envs: int) -> Work:
    """The steps of AgileRL's off-policy loop, without its evaluation, evolution and logs."""
    learner, memory = _learner(3, TRAINING_BATCH, n_envs), ReplayBuffer(100_000)
    venv = AsyncPettingZooVecEnv([partial(simple_spread_v4.parallel_env, continuous_actions=True)] * n_envs)

    def renamed(values: dict, names: list[str] = learner.agent_ids) -> dict:
        return dict(zip(names, values.values(), strict=True))

    observations = renamed(venv.reset(seed=0)[0])

    def work() -> int:
        nonlocal observations
        for step in range(0, N_STEPS, n_envs):
            actions, raw = learner.get_action(observations)
            following, rewards, ended = map(renamed, venv.step(renamed(actions, venv.agents))[:3])
            _store(memory, n_envs, obs=observations, action=raw, reward=rewards, next_obs=following, done=ended)
            observations = following
            if step % STEPS_PER_UPDATE == 0 and len(memory) >= TRAINING_BATCH:
                learner.learn(memory.sample(TRAINING_BATCH))
        return N_STEPS

    work()
    return work


if __name__ == "__main__":
    serve(update, train)
