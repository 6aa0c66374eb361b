"""What an update learns from: a ``Batch`` of replayed transitions, or a ``Minibatch`` of a rollout."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch as th

from sb3_marl.spaces.tensors import Observations


class AgentColumn(NamedTuple):
    """Something that an algorithm stores for each agent at each step, and gets back in ``batch.columns``."""

    #: Whether it is a further reward, such as a cost. Off-policy, a batch then holds its n-step sum. On-policy, it
    #: holds ``"<name>_advantages"`` and ``"<name>_returns"``, and ``policy.act`` must give ``"<name>_values"``.
    is_reward: bool = False
    #: The shape of one agent's entry. A reward is one number.
    shape: tuple[int, ...] = ()
    dtype: type = np.float32


class Batch(NamedTuple):
    """Transitions of one or more steps. The batch is the last axis."""

    observations: Observations
    #: Per block, ``[agents, width, batch]``: continuous values in [-1, 1], then one-hot choices
    actions: list[th.Tensor]
    #: Discounted sums, ``[all agents, batch]``. An update gets them in the critics' units
    rewards: th.Tensor
    next_observations: Observations
    #: The weight of the value at ``next_observations``: gamma to the number of steps, or 0 after a termination
    discounts: th.Tensor
    #: From prioritized replay: the ``[batch]`` weights in the critics' losses
    importance: th.Tensor | None = None
    #: Further tensors, by name. Those that the algorithm has declared are ``[all agents, ..., batch]``
    columns: Mapping[str, th.Tensor] = {}
    #: Whether the steps are from logs, and not ones that the model has collected
    is_logged: bool = False


class Minibatch(NamedTuple):
    """Steps of a rollout. The batch is the last axis."""

    #: Normalised.
    observations: Observations
    #: Per block, ``[agents, width, batch]``: continuous values as they were sampled, then one-hot choices.
    actions: list[th.Tensor]
    #: For the actors and for the critics, the LSTMs' first state and the episode starts. Empty without LSTMs.
    lstm_inputs: list[list[th.Tensor]]
    #: ``[agents, batch]``, as are the next three: the log-probabilities that the actions had when they were taken.
    #: It has no rows if the policy gives none.
    old_log_probs: th.Tensor
    advantages: th.Tensor
    #: In the critics' units: the returns, and the values that the critics gave during the rollout.
    returns: th.Tensor
    old_values: th.Tensor
    #: ``[batch]``: each step's number within the rollout.
    steps: th.Tensor
    #: ``[agents, ..., batch]``, by name: the policy's other extras, and the columns that the algorithm has declared.
    columns: Mapping[str, th.Tensor] = {}
