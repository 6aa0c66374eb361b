"""The insides of the buffers that tests reach."""

import numpy as np


def stored(model, n_steps=1):
    """Every transition in the replay buffer, oldest first."""
    return model.replay_buffer.read(np.arange(model.replay_buffer.size()), n_steps, model.gamma)


def sample(model, batch_size):
    """A batch as an update gets it."""
    return model._sample(batch_size)


def batches(model, n_batches, batch_size):
    return list(model._batches(n_batches, batch_size))


def advantages(model):
    """Of an on-policy model's full rollout."""
    result = model.rollout_buffer.advantages(model._next_step(), model.gamma, model.gae_lambda)
    return result if isinstance(result, np.ndarray) else result.values


def episode_buffer(model):
    return model._episode_buffer


def priorities(replay_buffer):
    return replay_buffer._tree.masses


def rollout_sequences(model):
    """An on-policy model's full rollout, left as it is, with advantages of 0."""
    return model.rollout_buffer._sequences({"advantages": np.zeros_like(model.rollout_buffer.arrays["values"])})


def with_return_bound(model, batch, weight):
    return model._with_return_bound(batch, weight)
