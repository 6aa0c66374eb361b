"""A model so small that its targets and losses can be worked out on paper."""

import math

import torch as th

from sb3_marl import MADDPG
from tests.games import Game, clock
from tests.helpers.buffers import sample
from tests.helpers.networks import first_layer, make_constant

HALF = math.atanh(0.5)


def set_critic(critic, observation_weights, action_weights, biases):
    layer = first_layer(critic)
    absence_weights = th.zeros(2, 2)
    weights = th.cat([th.tensor(observation_weights), absence_weights, th.tensor(action_weights)], dim=1)
    layer.weight.data = weights[:, None]
    layer.bias.data = th.tensor(biases).view(2, 1, 1)


def linear_team(algorithm=MADDPG, terminal=False, **settings):
    """One stored step, from observations (0, 0) to (1, 1), with actions (0.2, -0.4) and rewards (1, 2).

    Online: both actors give 0.5; Q_a = o_a + 2 u_a + u_b and Q_b = 3 u_a - u_b + 1.
    Target: the actors give (0.5, -0.5); Q'_a = 2 o_a + o_b + 4 u_a and Q'_b = 2 u_b + 7.
    """
    game = Game(length=1, terminal=terminal, observe=clock, pay=lambda game, agent: {"a": 1, "b": 2}[agent])
    plain = {"net_arch": [], "normalize_observations": False, "normalize_rewards": False}
    settings = {"preactivation_penalty": 0, "target_policy_noise": 0, **settings}
    model = algorithm("MlpPolicy", game, gamma=0.5, buffer_size=1, policy_kwargs=plain, device="cpu", **settings)
    model.learn(1).replay_buffer.arrays["actions"][0] = 0.2, -0.4
    policy = model.policy
    make_constant(first_layer(policy.actor), [HALF, HALF])
    make_constant(first_layer(policy.actor_target), [HALF, -HALF])
    for critic, target in zip(policy.critic, policy.critic_target, strict=True):
        set_critic(critic, [[1.0, 0.0], [0.0, 0.0]], [[2.0, 1.0], [3.0, -1.0]], [0.0, 1.0])
        set_critic(target, [[2.0, 1.0], [0.0, 0.0]], [[4.0, 0.0], [0.0, 2.0]], [0.0, 7.0])
    return model, sample(model, 4)


def per_agent(losses):
    return losses.sum(1).tolist()
