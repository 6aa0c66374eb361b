"""IPPO on JaxMARL's spread. Its wheel has envs and no trainers, so this is ours, written in its way: one compiled
function collects a rollout and learns from it.
"""

import os

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1"

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from benchmarks.contenders import N_EPOCHS, N_MINIBATCHES, N_ROLLOUTS, Work, serve

N_FEATURES = 18
N_MOVES = 5
GAMMA = 0.99
GAE_LAMBDA = 0.95
CLIP = 0.2
OPTIMIZER = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(2.5e-4, eps=1e-5))


class Learner(NamedTuple):
    weights: dict
    optimizer_state: Any


class Samples(NamedTuple):
    obs: jax.Array
    chosen: jax.Array  # One-hot.
    log_probs: jax.Array
    values: jax.Array
    advantages: Any = None


def new_network(key: jax.Array, n_outputs: int) -> list[dict]:
    shapes = [(N_FEATURES, 64), (64, 64), (64, n_outputs)]
    draw = jax.nn.initializers.orthogonal()
    return [
        {"kernel": draw(jax.random.fold_in(key, depth), shape), "bias": jnp.zeros(shape[1], jnp.float32)}
        for depth, shape in enumerate(shapes)
    ]


def forward(network: list[dict], hidden: jax.Array) -> jax.Array:
    for depth, layer in enumerate(network):
        hidden = (jnp.tanh(hidden) if depth else hidden) @ layer["kernel"] + layer["bias"]
    return hidden


def ppo_loss(weights: dict, batch: Samples) -> jax.Array:
    log_policy = jax.nn.log_softmax(forward(weights["actor"], batch.obs))
    ratios = jnp.exp(jnp.sum(log_policy * batch.chosen, axis=1) - batch.log_probs)
    advantages = jax.nn.standardize(batch.advantages)
    surrogate = jnp.minimum(ratios * advantages, ratios.clip(1 - CLIP, 1 + CLIP) * advantages)
    entropy = -jnp.sum(jnp.exp(log_policy) * log_policy, axis=1)
    changes = forward(weights["critic"], batch.obs)[:, 0] - batch.values
    errors = jnp.maximum(
        jnp.square(changes - batch.advantages), jnp.square(changes.clip(-CLIP, CLIP) - batch.advantages)
    )
    return jnp.mean(0.25 * errors - surrogate - 0.01 * entropy)


def update(learner: Learner, batch: Samples) -> tuple[Learner, None]:
    changes, state = OPTIMIZER.update(jax.grad(ppo_loss)(learner.weights, batch), learner.optimizer_state)
    return Learner(optax.apply_updates(learner.weights, changes), state), None


def one_epoch(samples: Samples, learner: Learner, key: jax.Array) -> tuple[Learner, None]:
    rows = jax.random.permutation(key, len(samples.obs)).reshape(N_MINIBATCHES, -1)
    return jax.lax.scan(update, learner, jax.tree.map(lambda column: column[rows], samples))


def gae_step(later: tuple, step: tuple) -> tuple[tuple, jax.Array]:
    later_advantages, later_values = later
    rewards, dones, values = step
    advantages = rewards + GAMMA * ~dones * (later_values + GAE_LAMBDA * later_advantages) - values
    return (advantages, values), advantages


def ippo(n_envs: int, n_steps: int) -> Work:
    import jaxmarl  # It prints, so it waits until that cannot pass for an answer.

    env = jaxmarl.make("MPE_simple_spread_v3")

    def stacked(by_agent: dict) -> jax.Array:
        return jnp.concatenate([by_agent[agent] for agent in env.agents])

    def collect(weights: dict, world: tuple, key: jax.Array) -> tuple[tuple, tuple]:
        obs, env_state = world
        keys = jax.random.split(key, n_envs + 1)
        log_policy = jax.nn.log_softmax(forward(weights["actor"], obs))
        actions = jax.random.categorical(keys[0], log_policy)
        by_agent = dict(zip(env.agents, jnp.split(actions, len(env.agents)), strict=True))
        next_obs, env_state, rewards, dones, _ = jax.vmap(env.step)(keys[1:], env_state, by_agent)
        chosen = jax.nn.one_hot(actions, N_MOVES)
        samples = Samples(obs, chosen, jnp.sum(log_policy * chosen, axis=1), forward(weights["critic"], obs)[:, 0])
        return (stacked(next_obs), env_state), (samples, stacked(rewards), stacked(dones))

    @jax.jit
    def iteration(learner: Learner, world: tuple, key: jax.Array) -> tuple[Learner, tuple, jax.Array]:
        keys = jax.random.split(key, 1 + n_steps + N_EPOCHS)
        world, (samples, rewards, dones) = jax.lax.scan(partial(collect, learner.weights), world, keys[1 : 1 + n_steps])
        last_values = forward(learner.weights["critic"], world[0])[:, 0]
        start = (jnp.zeros_like(last_values), last_values)
        _, advantages = jax.lax.scan(gae_step, start, (rewards, dones, samples.values), reverse=True)
        samples = jax.tree.map(lambda column: jax.lax.collapse(column, 0, 2), samples._replace(advantages=advantages))
        learner, _ = jax.lax.scan(partial(one_epoch, samples), learner, keys[-N_EPOCHS:])
        return learner, world, keys[0]

    keys = jax.random.split(jax.random.PRNGKey(0), n_envs + 3)
    weights = {"actor": new_network(keys[0], N_MOVES), "critic": new_network(keys[1], 1)}
    obs, env_state = jax.jit(jax.vmap(env.reset))(keys[3:])
    state = (Learner(weights, OPTIMIZER.init(weights)), (stacked(obs), env_state), keys[2])

    def work() -> int:
        nonlocal state
        for _ in range(N_ROLLOUTS):
            state = jax.block_until_ready(iteration(*state))
        return N_ROLLOUTS * n_steps * n_envs

    return work


if __name__ == "__main__":
    serve(ippo)
