"""How a policy acts on a step: the interface of the ways to do so, and the reference, which runs torch's operators.

``policy.act`` asks each of ``policy.backends`` in turn, and takes the first answer. All of them must choose the same
actions from the same random numbers, up to rounding. One that declines says why, once.
"""

from typing import NamedTuple, Protocol

import numpy as np
import torch as th
from torch import nn

from sb3_marl.backends.threads import threads_for
from sb3_marl.networks.actors import Actors
from sb3_marl.networks.critics import Critics
from sb3_marl.networks.heads import GREEDY, Exploration, Head
from sb3_marl.networks.layers import join
from sb3_marl.networks.normalizers import Moments, ObservationNormalizer
from sb3_marl.spaces.roster import ACTING, AgentID, JointObservation, Roster
from sb3_marl.spaces.tensors import Observations, batch_last, observation_tensors

#: An ``[envs, agents, size]`` array for each kind of network. It is empty without LSTMs.
RnnState = tuple[np.ndarray, ...]
#: The ``[envs, joint action]`` actions, the ``[envs, agents]`` extras by name, and the next RNN state.
Acted = tuple[np.ndarray, dict[str, np.ndarray], RnnState]


class Request(NamedTuple):
    """What is asked of a step. All but the last are the keyword arguments of ``policy.act``."""

    sample: bool
    generator: th.Generator | None = None
    with_critics: bool = False
    exploration: Exploration = GREEDY
    only: AgentID | None = None
    lose_messages: bool = False
    #: False leaves out the extra ``"values"``. Only ``KernelActing`` is asked to.
    with_values: bool = True


class Choice(NamedTuple):
    """``Acted``, as tensors with the batch last. The actions are per block."""

    actions: list[th.Tensor]
    extras: dict[str, th.Tensor]
    rnn_state: tuple[th.Tensor, ...]

    def table(self) -> th.Tensor:
        """``[envs, columns]``: the joint action and then the extras, which so take one transfer from a device."""
        return join([*(actions.flatten(0, 1) for actions in self.actions), *self.extras.values()]).T


class ActingPolicy(Protocol):
    """What backends know of a policy. ``MultiAgentPolicy`` describes these."""

    roster: Roster
    action_head: Head
    normalizer: ObservationNormalizer | None
    blank_hidden: nn.ModuleList | None
    uses_state: bool
    acting_cost: float
    training_cost: float

    @property
    def device(self) -> th.device: ...
    @property
    def extras(self) -> tuple[str, ...]: ...
    @property
    def acting_actor(self) -> Actors: ...
    @property
    def acting_critics(self) -> Critics | None: ...
    @property
    def value_moments(self) -> Moments | None: ...
    def tensors(self, observation: JointObservation) -> Observations: ...
    def normalized(self, observations: Observations) -> Observations: ...
    def to_reward_units(self, values: th.Tensor) -> th.Tensor: ...
    def choose(self, observations: Observations, rnn_state: tuple[th.Tensor, ...], request: Request) -> Choice: ...


class RolloutBackend(Protocol):
    def act(
        self, policy: ActingPolicy, observation: JointObservation, rnn_state: RnnState, request: Request
    ) -> Acted | None:
        """What ``policy.act`` returns, or None to leave this step to the next backend."""


class TorchActing:
    """Runs ``policy.choose``. It never declines."""

    def act(self, policy: ActingPolicy, observation: JointObservation, rnn_state: RnnState, request: Request) -> Acted:
        device = policy.device
        with_extras = request.with_critics and bool(policy.extras)
        cost = policy.training_cost if with_extras else policy.acting_cost
        with threads_for(cost * len(observation[ACTING])), th.inference_mode():
            observations = observation_tensors(policy.roster, observation, device, with_extras and policy.uses_state)
            choice = policy.choose(observations, tuple(batch_last(part, device) for part in rnn_state), request)
            actions, extras = split_table(choice.table(), policy.roster, list(choice.extras))
            if request.only is not None:
                actions = actions[:, policy.roster.columns_of(request.only)]
            return actions, extras, tuple(part.permute(2, 0, 1).cpu().numpy() for part in choice.rnn_state)


def split_table(table: th.Tensor, roster: Roster, names: list[str]) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The actions and the extras of these names, from ``Choice.table``."""
    columns = table.cpu().numpy()
    starts = range(roster.action_size, columns.shape[1], len(roster))
    extras = {name: columns[:, start : start + len(roster)] for name, start in zip(names, starts, strict=True)}
    return np.ascontiguousarray(columns[:, : roster.action_size]), extras
