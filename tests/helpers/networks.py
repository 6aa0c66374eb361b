"""The insides of the networks that tests reach."""

import numpy as np
import torch as th

from sb3_marl.spaces.layouts import VECTOR
from sb3_marl.spaces.packed import PackedRoster
from sb3_marl.spaces.roster import ACTING, MEMBERS
from sb3_marl.spaces.tensors import RnnSequence, observation_tensors


def critic_losses(model, batch):
    if hasattr(model, "double_q"):
        return model.compute_loss(batch).terms
    return model.compute_critic_loss(batch, model.generator).terms


def actor_losses(model, batch):
    return model.compute_actor_loss(batch, model.generator).terms


def td_targets(model, batch):
    return model.compute_targets(batch) if hasattr(model, "double_q") else model.compute_targets(batch, model.generator)


def automatic_entropy_target(model, observations):
    return model._automatic_target(observations)


def set_sb3_sigma(noise, sigma):
    """Edit one of SB3's noises in place, as users' callbacks do."""
    noise._sigma[...] = sigma


def linear_layers(networks, stack=0):
    """The layers of actors or critics, whose weights are ``[agents, outputs, inputs]``.

    :param stack: agents whose networks have other shapes are in other stacks.
    """
    network = networks.networks[stack]
    return [network.first, *network.rest.linears]


def first_layer(networks, stack=0):
    return linear_layers(networks, stack)[0]


def last_layer(networks):
    return linear_layers(networks)[-1]


def make_constant(layer, outputs):
    """Make a layer ignore its inputs. ``outputs`` is one number, or has one for each agent and output."""
    layer.weight.data.zero_()
    outputs = th.as_tensor(outputs)
    layer.bias.data[...] = outputs.view_as(layer.bias) if outputs.ndim else outputs


def stack_of(networks, stack):
    return networks.networks[stack]


def late_action_weights(critics):
    return critics.networks[0].action_weight


def encoder_of(networks):
    return networks.networks[0].encoder


def encode_step(network, observations, rnn_state):
    """One stack's features of a step, and the RNN state of all networks with that stack's part moved on."""
    encoded = network.encode(observations._replace(sequence=RnnSequence(rnn_state)))
    rnn_state = rnn_state.clone()
    rnn_state[network.stack.agents, network.rnn_start : network.rnn_start + network.rnn_size] = encoded.next_state
    return encoded.features, rnn_state


def full_and_packed(policy, agents, acting, batch_size=3):
    """The same random, normalised observations for the full roster, and with these agents in a packed one's rows.

    :param acting: the rows whose agents act. All other agents are absent.
    """
    full = policy.roster
    packed = PackedRoster(full, policy.sharing.actors)
    indices = [full.index[agent] for agent in agents]
    rng = np.random.default_rng(0)
    of_full, of_packed = full.blank((batch_size,)), packed.blank((batch_size,))
    for block, packed_block in zip(full.blocks, packed.blocks, strict=True):
        key = block.keys[VECTOR]
        of_full[key] = rng.normal(size=of_full[key].shape).astype(np.float32)
        of_packed[key] = of_full[key][:, np.array(indices[packed_block.rows]) - block.rows.start]
    of_full[ACTING][:] = np.isin(np.arange(len(full)), np.take(indices, acting))
    of_packed[ACTING] = of_full[ACTING][:, indices]
    members = [next(group.index(index) for group in policy.sharing.actors if index in group) for index in indices]
    of_packed[MEMBERS] = np.tile(np.float32(members), (batch_size, 1))
    state = th.randn(len(full), sum(policy.rnn_sizes), batch_size)
    return [
        policy.normalized(observation_tensors(roster, observation, policy.device))._replace(sequence=RnnSequence(own))
        for roster, observation, own in ((full, of_full, state), (packed, of_packed, state[indices]))
    ]


def extractors_of(networks):
    """The features extractors of the stack with the most sets of weights."""
    return max(networks.networks, key=lambda stack: stack.n_slots).extractors
