"""The insides of the networks that tests reach."""

import torch as th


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


def extractors_of(networks):
    """The features extractors of the stack with the most sets of weights."""
    return max(networks.networks, key=lambda stack: stack.n_slots).extractors
