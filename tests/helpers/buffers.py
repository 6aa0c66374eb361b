"""The insides of the buffers that tests reach."""

import copy

import numpy as np

from sb3_marl.buffers.transitions import ReturnOptions
from sb3_marl.buffers.whole_returns import ReplayReturns


def read(model, rows, n_steps=1, gamma=None):
    """The transitions that start at these rows of the replay buffer, in the env's units."""
    options = ReturnOptions(n_steps, model.gamma if gamma is None else gamma, None, model.mixed_teams)
    return model.replay_buffer.steps.read(np.asarray(rows), options, np.random.default_rng(0))[0]


def stored(model, n_steps=1):
    """Every transition in the replay buffer, in the order of its rows."""
    return read(model, np.arange(model.replay_buffer.size()), n_steps)


def whole_returns(model, batch):
    """``[agents, batch]``: the return that followed each sample, and the steps that were left, or -1."""
    returns = vars(model).setdefault("_replay_returns", ReplayReturns())
    return tuple(array.T for array in returns.of(batch, model.replay_buffer.steps, model.gamma, model.relabel))


def sample(model, batch_size):
    """A batch as an update gets it."""
    return model._sample(batch_size)


def batches(model, n_batches, batch_size):
    """Those that ``train`` would learn from."""
    drawn = []
    model._learn_from = drawn.append
    model.train(n_batches, batch_size)
    del model._learn_from
    return drawn


def rollout_sequences(model):
    """An on-policy model's full rollout, left as it is, with advantages of 0."""
    buffer = model.rollout_buffer
    return buffer._sequences(buffer.arrays | {"advantages": np.zeros_like(buffer.arrays["values"])})


def advantages(model):
    """``[steps, envs, agents]``, of an on-policy model's full rollout, which is left as it is."""
    roster = model.roster
    buffer = copy.deepcopy(model.rollout_buffer, {id(roster): roster})
    columns = {}
    cut_into_sequences = buffer._sequences
    buffer._sequences = lambda arrays: columns.update(arrays) or cut_into_sequences(arrays)
    buffer.finish(model._values_of, model.gamma, model.gae_lambda)
    return columns["advantages"]


def episode_buffer(model):
    return model._episode_buffer


def priorities(replay_buffer):
    return replay_buffer._tree.masses


def best_episodes_batch(model, batch_size):
    """What GASIL learns from in the update on its best episodes."""
    selection = model._select(batch_size, *model._episode_buffer.draw_best(model.episodes_per_update, model.rng))
    return model._with_imitation_reward(selection, batch_size)
