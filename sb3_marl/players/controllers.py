"""Lets a user's policy, in any of its forms, drive some or all of a ``VecEnv``'s agents. Internal."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_marl.algorithms import load
from sb3_marl.players.players import FunctionPlayer, ModelPlayer, Player, RandomPlayer, SB3Player
from sb3_marl.players.seats import assign_seats
from sb3_marl.spaces.groups import per_agent
from sb3_marl.spaces.roster import AgentID, JointObservation, Roster
from sb3_marl.storage.sb3.model import SB3Model
from sb3_marl.training.algorithm import MultiAgentAlgorithm
from sb3_marl.training.collector import Learner, Transition
from sb3_marl.training.contest_protocol import Contest
from sb3_marl.utils.validation import listing

#: The policy that ``"random"`` stands for.
RANDOM = object()


@contextmanager
def sampling_from(seed: int | None) -> Iterator[None]:
    """``predict`` samples from torch's global generator. Seed that for a while, and then put it back."""
    if seed is None:
        yield
        return
    with th.random.fork_rng(devices=[]):
        th.default_generator.manual_seed(seed)
        yield


def load_policy(policy: object) -> object:
    """Open the checkpoint that ``policy`` names, if it names one."""
    if isinstance(policy, tuple) and len(policy) == 2:
        model, seats = policy
        return load_policy(model), seats
    if isinstance(policy, str) and policy == "random":
        return RANDOM
    if isinstance(policy, str | os.PathLike):
        return load(policy, device="cpu")
    return policy


class Controller(Learner):
    """Chooses the actions of ``agents``.

    :param policy: a model, a checkpoint's path, ``"random"``, or a function from ``{agent: observation}`` to
        ``{agent: action}``. ``(model, seats)`` says which of the model's agents play.
    """

    def __init__(
        self, policy: object, roster: Roster, agents: Sequence[AgentID], deterministic: bool, n_envs: int
    ) -> None:
        policy = load_policy(policy)
        seats = None
        if isinstance(policy, tuple) and len(policy) == 2:
            policy, seats = policy
        self.policy = policy
        self.agents = list(agents)
        #: Whether ``act`` draws from torch's global generator.
        self.samples = policy is RANDOM or not deterministic
        self._players = _make_players(policy, seats, roster, agents, deterministic, n_envs)

    def act(self, observation: JointObservation, joint: np.ndarray, in_charge: np.ndarray | None = None) -> None:
        """Fill in these agents' part of ``joint``, in the env's units.

        :param in_charge: for each env copy, whether to play there. By default, it plays in all.
        """
        for player in self._players:
            player.act(observation, joint, in_charge)

    def start_episodes(self, n_envs: int) -> None:
        for player in self._players:
            player.memory[:] = 0

    def observe(self, transition: Transition) -> None:
        step = transition.step
        self.forget(step.dones, step.terminated | step.truncated)

    def forget(self, dones: np.ndarray, ended: np.ndarray) -> None:
        """Zero the LSTM state where an episode has ended, and of the ``[envs, agents]`` whose own lives have."""
        for player in self._players:
            player.forget(dones, ended)

    def release(self, agents: Collection[AgentID]) -> None:
        """Stop driving these agents. The others keep their seats and their LSTM state."""
        self.agents = [agent for agent in self.agents if agent not in agents]
        self._players = [player for player in self._players if set(player.agents) & set(self.agents)]
        for player in self._players:
            player.drive_only([agent for agent in player.agents if agent not in agents])

    def running_arrays(self) -> list[np.ndarray]:
        """What a resumed run must restore, in place."""
        return [player.memory for player in self._players if player.memory.size]


class PoolController:
    """Several controllers for the same agents, of which one is in charge in each env copy."""

    def __init__(self, members: Sequence[Controller], n_envs: int) -> None:
        self._members = members
        self.agents = members[0].agents
        self.samples = any(member.samples for member in members)
        #: ``[members, envs]``, with one True in each column once ``draw`` has been called.
        self._in_charge = np.zeros((len(members), n_envs), bool)

    def draw(self, env_indices: np.ndarray, rng: np.random.Generator) -> None:
        """Choose the member that plays in each of these env copies."""
        self._in_charge[:, env_indices] = False
        self._in_charge[rng.integers(len(self._members), size=len(env_indices)), env_indices] = True

    def act(self, observation: JointObservation, joint: np.ndarray) -> None:
        for member, in_charge in zip(self._members, self._in_charge, strict=True):
            member.act(observation, joint, in_charge)

    def start_episodes(self, n_envs: int) -> None:
        for member in self._members:
            member.start_episodes(n_envs)

    def forget(self, dones: np.ndarray, ended: np.ndarray) -> None:
        for member in self._members:
            member.forget(dones, ended)

    def release(self, agents: Collection[AgentID]) -> None:
        for member in self._members:
            member.release(agents)
        self.agents = self._members[0].agents

    def running_arrays(self) -> list[np.ndarray]:
        return [self._in_charge, *(array for member in self._members for array in member.running_arrays())]


def agents_by_policy(
    policies: Mapping[Any, object], roster: Roster, argument: str
) -> list[tuple[object, list[AgentID]]]:
    """Each entry of ``{agent or pattern: policy}``, as its policy and the agents that it names."""
    pattern_of = per_agent(roster.agents, {pattern: pattern for pattern in policies}, argument)
    return [
        (policy, [agent for agent, own_pattern in pattern_of.items() if own_pattern == pattern])
        for pattern, policy in policies.items()
    ]


def make_controllers(policy: object, roster: Roster, deterministic: bool, n_envs: int) -> list[Controller]:
    """Controllers for all agents, from one policy or from ``{agent or pattern: policy}``."""
    if not isinstance(policy, Mapping):
        return [Controller(policy, roster, roster.agents, deterministic, n_envs)]
    entries = agents_by_policy(policy, roster, "model")
    driven = {agent for _, agents in entries for agent in agents}
    idle = [agent for agent in roster.agents if agent not in driven]
    if idle:
        raise ValueError(f"No model drives {listing(idle)}. Add an entry for them.")
    return [Controller(own_policy, roster, agents, deterministic, n_envs) for own_policy, agents in entries]


def _make_players(
    policy: object, seats: object, roster: Roster, agents: Sequence[AgentID], deterministic: bool, n_envs: int
) -> Sequence[Player]:
    if isinstance(policy, MultiAgentAlgorithm | Contest):
        return _model_players(policy, seats, roster, agents, deterministic, n_envs)
    if seats is not None:
        raise ValueError(
            f"The policy for {listing(agents)} is a tuple, which stands for (model, seat) with a model of sb3_marl. "
            "Other policies have no seats, and a pool is a list."
        )
    if policy is RANDOM:
        return [RandomPlayer(roster, agents)]
    if isinstance(policy, SB3Model | BaseAlgorithm):
        return [SB3Player(policy, roster, agents, deterministic, n_envs)]
    if callable(policy):
        return [FunctionPlayer(policy, roster, agents)]
    raise ValueError(
        f"Cannot drive {listing(agents)} with a {type(policy).__name__}. Pass a model, the path of a "
        "checkpoint, 'random', or a function from {agent: observation} to {agent: action}."
    )


def _model_players(
    policy: MultiAgentAlgorithm | Contest,
    chosen_seats: object,
    roster: Roster,
    agents: Sequence[AgentID],
    deterministic: bool,
    n_envs: int,
) -> list[ModelPlayer]:
    """As few players as can be. A model's agent that plays several seats needs a player, and a memory, for each."""
    if isinstance(policy, MultiAgentAlgorithm) and chosen_seats is None and len(agents) == len(roster):
        # For a whole env with more agents or frames, other env_kwargs or wrappers are the likely cause.
        has_more_agents = set(policy.roster.agents) < set(agents)
        if has_more_agents or policy.roster.n_frames != roster.n_frames:
            policy.check_roster(roster)

    groups: list[tuple[MultiAgentAlgorithm, dict[AgentID, AgentID]]] = []
    for agent, seat in assign_seats(policy.roster, roster, agents, chosen_seats).items():
        if isinstance(policy, MultiAgentAlgorithm):
            model = policy
        else:
            model, seat = policy.model_for(seat)
        for group_model, seats in groups:
            if group_model is model and seat not in seats.values():
                seats[agent] = seat
                break
        else:
            groups.append((model, {agent: seat}))
    return [ModelPlayer(model, roster, seats, deterministic, n_envs) for model, seats in groups]
