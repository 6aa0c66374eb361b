import torch as th

from benchmarks.contenders import (
    N_EPOCHS,
    N_MINIBATCHES,
    N_ROLLOUTS,
    N_STEPS,
    N_UPDATES,
    STEPS_PER_UPDATE,
    TRAINING_BATCH,
    Work,
    serve,
)
from sb3_marl import IPPO, MADDPG, make_vec_env

ENVS = {
    "mpe2": ("mpe/simple_spread-v4", {"continuous_actions": True}),
    "batched": ("batched/simple_spread", {"continuous_actions": True}),
    "vmas": ("vmas/simple_spread", {"max_steps": 25}),
}


def _model(env: str, n_envs: int, batch_size: int, **env_kwargs: int) -> MADDPG:
    """Normalisation and three-step returns, which the peers do without, stay on."""
    venv = make_vec_env(ENVS[env][0], n_envs, env_kwargs=ENVS[env][1] | env_kwargs)
    schedule = {"train_freq": STEPS_PER_UPDATE // n_envs, "gradient_steps": 1, "buffer_size": 100_000}
    return MADDPG("MlpPolicy", venv, batch_size=batch_size, seed=0, device="cpu", **schedule).learn(1100)


def update(n_agents: int, batch_size: int) -> Work:
    model = _model("batched", 10, batch_size, N=n_agents)
    return lambda: model.train(N_UPDATES, batch_size) or N_UPDATES


def train(env: str, n_envs: int) -> Work:
    model = _model(env, n_envs, TRAINING_BATCH)
    return lambda: model.learn(N_STEPS, reset_num_timesteps=False) and N_STEPS


def ippo(n_envs: int, n_steps: int, compile: bool = True) -> Work:
    """Our normalisers, which JaxMARL does without, stay on."""
    model = IPPO(
        "MlpPolicy",
        make_vec_env("batched/simple_spread", n_envs),
        n_steps=n_steps,
        n_epochs=N_EPOCHS,
        batch_size=n_envs * n_steps // N_MINIBATCHES,
        clip_range_vf=0.2,
        policy_groups="shared",
        policy_kwargs={"net_arch": [64, 64], "activation_fn": th.nn.Tanh},
        seed=0,
        device="cpu",
        compile=compile,
    )
    total = N_ROLLOUTS * n_envs * n_steps
    return lambda: model.learn(total, reset_num_timesteps=False) and total


if __name__ == "__main__":
    serve(update, train, ippo)
