"""The rows of the speed benchmark, through public names only, so that any release can run them."""

import inspect

import numpy as np

from benchmarks.contenders import N_UPDATES, Work, serve
from benchmarks.contenders.with_sb3_marl import ENVS, ippo, train, update
from sb3_marl import MADDPG, MAPPO, MASAC, QMIX, make_vec_env
from sb3_marl.buffers import PrioritizedReplayBuffer

SPREAD = {"continuous_actions": True}
FAMILIES = {
    "maddpg": (MADDPG, "MlpPolicy", SPREAD),
    "masac": (MASAC, "MlpPolicy", SPREAD),
    "qmix": (QMIX, "MlpPolicy", {}),
    "entities": (MADDPG, "EntityPolicy", SPREAD | {"entity_observations": True}),
}


def repeated(action, repeats: int) -> Work:
    def work() -> int:
        for _ in range(repeats):
            action()
        return repeats

    return work


def step(name: str, n_envs: int, repeats: int) -> Work:
    env = make_vec_env(name, n_envs, seed=0, env_kwargs=SPREAD if "spread" in name else {})
    env.reset()
    env.action_space.seed(0)  # What a walker does decides what its physics costs.
    actions = np.array([env.action_space.sample() for _ in range(n_envs)])
    return repeated(lambda: env.step(actions), repeats)


def family_update(name: str, batch_size: int, compile: bool) -> Work:
    """With sampling. A release that cannot compile makes its plain update."""
    algorithm, policy, env_kwargs = FAMILIES[name]
    settings = {"compile": compile} if "compile" in inspect.signature(algorithm).parameters else {}
    if algorithm is MASAC:
        settings["policy_delay"] = 1  # The releases' defaults differ, and both must do the same work.
    if algorithm is QMIX:
        settings["policy_kwargs"] = {"layer_norm": False}
    env = make_vec_env("batched/simple_spread", 100, env_kwargs=env_kwargs)
    model = algorithm(policy, env, gradient_steps=0, seed=0, device="cpu", **settings).learn(20_000, log_interval=None)
    return repeated(lambda: model.train(N_UPDATES, batch_size), 2)


def collect() -> Work:
    """MADDPG acts and stores, and makes no update."""
    env = make_vec_env(ENVS["mpe2"][0], env_kwargs=SPREAD)
    model = MADDPG("MlpPolicy", env, learning_starts=0, gradient_steps=0, seed=0, device="cpu")
    return repeated(lambda: model.learn(300, reset_num_timesteps=False), 1)


def learn() -> Work:
    """MADDPG with its defaults, once its warm-up is over."""
    model = MADDPG("MlpPolicy", make_vec_env(ENVS["mpe2"][0], env_kwargs=SPREAD), seed=0, device="cpu").learn(2000)
    return repeated(lambda: model.learn(200, reset_num_timesteps=False), 1)


def predict(n_agents: int) -> Work:
    model = MADDPG("MlpPolicy", make_vec_env(ENVS["batched"][0], env_kwargs=SPREAD), device="cpu")
    observations = dict.fromkeys(model.agents[:n_agents], np.ones(18, np.float32))
    return repeated(lambda: model.predict(observations, deterministic=True), 500)


def pooled(n_pixels: int) -> Work:
    env = make_vec_env("batched/learning_rates", 4, env_kwargs={"n_pixels": n_pixels})
    settings = {"policy_groups": "shared", "policy_kwargs": {"pooled_critic": True}, "buffer_size": 200}
    model = MADDPG("MlpPolicy", env, device="cpu", **settings).learn(200)
    return repeated(lambda: model.train(1, 256), 2)


def prioritized() -> Work:
    env = make_vec_env("batched/simple_spread", 2000, env_kwargs=SPREAD)
    model = MADDPG("MlpPolicy", env, gradient_steps=0, replay_buffer_class=PrioritizedReplayBuffer, device="cpu")
    model.learn(100_000, log_interval=None)
    return repeated(lambda: model.train(10, 256), 2)


def ppo(n_envs: int) -> Work:
    env = make_vec_env("batched/simple_spread", n_envs)
    model = MAPPO("MlpPolicy", env, n_steps=2048 // n_envs, n_epochs=10, policy_groups="shared", device="cpu")
    return repeated(lambda: model.learn(2048), 1)


if __name__ == "__main__":
    serve(update, family_update, collect, learn, train, step, predict, pooled, prioritized, ppo, ippo)
