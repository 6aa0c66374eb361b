"""Lets models and functions drive some or all of a ``VecEnv``'s agents. Internal."""

import inspect
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_marl.algorithms import load
from sb3_marl.spaces.groups import per_agent
from sb3_marl.spaces.layouts import leaves_of
from sb3_marl.spaces.roster import PRESENT, AgentID, JointObservation, Roster, agent_context, same_space
from sb3_marl.storage.sb3.model import SB3Model
from sb3_marl.training.algorithm import MultiAgentAlgorithm
from sb3_marl.training.collector import Learner, Transition
from sb3_marl.utils.validation import listing


@contextmanager
def sampling_from(seed: int | None) -> Iterator[None]:
    """``predict`` samples from torch's global generator. Seed that for a while, and then put it back."""
    if seed is None:
        yield
        return
    with th.random.fork_rng(devices=[]):
        th.default_generator.manual_seed(seed)
        yield


class Controller(Learner):
    """Chooses the actions of ``agents``.

    :param policy: a model, a checkpoint's path, or a function from ``{agent: observation}`` to ``{agent: action}``.
    """

    def __init__(
        self, policy: Any, roster: Roster, agents: Sequence[AgentID], deterministic: bool, n_envs: int
    ) -> None:
        self.policy: Any = load(policy, device="cpu") if isinstance(policy, str | os.PathLike) else policy
        self.roster, self.agents, self.deterministic = roster, list(agents), deterministic
        self._is_model = isinstance(self.policy, MultiAgentAlgorithm)
        self._same_roster = self._is_model and self.policy.roster.difference(roster) is None
        self._is_sb3s = isinstance(self.policy, SB3Model | BaseAlgorithm) and not self._is_model
        if self._is_sb3s:
            self._check_sb3_model()
        elif self._is_model and not self._same_roster:
            self._check_model()
        elif not self._is_model and not callable(self.policy):
            raise ValueError(
                f"Cannot drive {listing(agents)} with a {type(policy).__name__}. Pass a model, the path of a "
                "checkpoint, or a function from {agent: observation} to {agent: action}."
            )
        self._wants_masks = callable(self.policy) and "action_masks" in inspect.signature(self.policy).parameters
        self._columns = roster.columns_of_all(agents)
        shape = (len(self.policy.roster), self.policy.policy.memory_size) if self._is_model else (0, 0)
        #: A model's LSTM state in each env copy.
        self.memory = np.zeros((n_envs, *shape), np.float32)

    def start_episodes(self, n_envs: int) -> None:
        self.memory[:] = 0

    def observe(self, transition: Transition) -> None:
        step = transition.step
        self.forget(step.dones, step.terminated | step.truncated)

    def forget(self, dones: np.ndarray, ended: np.ndarray) -> None:
        """Zero the LSTM state where an episode has ended, and of the ``[envs, agents]`` whose own lives have."""
        if self.memory.size:
            self.memory[dones] = 0
            for agent in self.agents:
                self.memory[ended[:, self.roster.index[agent]], self.policy.roster.index[agent]] = 0

    def act(self, observation: JointObservation, joint: np.ndarray) -> None:
        """Fill in these agents' part of ``joint``, in the env's units."""
        roster, present, state = self.roster, observation[PRESENT], (self.memory,)
        if self._is_sb3s:
            return self._ask_sb3_model(observation, joint)
        if not self._is_model:
            return self._call_function(observation, joint)
        if self._same_roster:
            policy = self.policy.policy
            memory = policy.recall(state, None, len(joint), policy.memory_size) if policy.memory_size else None
            joint[:, self._columns] = policy.joint_actions(observation, self.deterministic, memory)[:, self._columns]
            state = (memory.next_state(),) if memory else state
        else:
            observations = {agent: roster.unpack(observation, agent) for agent in self.agents}
            masks = {a: mask | ~present[:, roster.index[a], None] for a, mask in self._masks(observation).items()}
            actions, state = self.policy.predict(observations, state, None, self.deterministic, masks)
            self._write(joint, actions, self.agents)
        if self.memory.size:
            rows = [self.policy.roster.index[agent] for agent in self.agents]
            acted = present[:, [roster.index[agent] for agent in self.agents], None]
            self.memory[:, rows] = np.where(acted, state[0][:, rows], self.memory[:, rows])

    def _ask_sb3_model(self, observation: JointObservation, joint: np.ndarray) -> None:
        """Each agent is a single-agent env to it. Only sb3-contrib's MaskablePPO takes masks."""
        masks = self._masks(observation)
        takes_masks = "action_masks" in inspect.signature(self.policy.predict).parameters
        for agent in self.agents:
            options = {}
            if agent in masks:
                absent = ~observation[PRESENT][:, self.roster.index[agent], None]
                allowed = masks[agent] | absent
                if takes_masks:
                    options["action_masks"] = allowed
                elif not allowed.all():
                    raise ValueError(
                        f"Agent {agent!r} has an action mask, which an SB3 model cannot obey. Drive it with a "
                        "function that takes action_masks."
                    )
            seen = self.roster.unpack(observation, agent)
            action, _ = self.policy.predict(seen, deterministic=self.deterministic, **options)
            self._write(joint, {agent: action}, [agent])

    def _call_function(self, observation: JointObservation, joint: np.ndarray) -> None:
        roster, masks = self.roster, self._masks(observation)
        for copy, row in enumerate(joint):
            if acting := [agent for agent in self.agents if observation[PRESENT][copy, roster.index[agent]]]:
                observations, options = {agent: roster.unpack(observation, agent, copy) for agent in acting}, {}
                if self._wants_masks:
                    options["action_masks"] = {a: masks[a][copy].astype(np.int8) for a in acting if a in masks}
                self._write(row, self.policy(observations, **options), acting)

    def _masks(self, observation: JointObservation) -> dict[AgentID, np.ndarray]:
        seats = {agent: self.roster.locate(agent) for agent in self.agents}
        return {agent: observation[block.mask_key][:, seat] for agent, (block, seat) in seats.items() if block.mask_key}

    def _write(self, joint: np.ndarray, actions: Any, agents: Sequence[AgentID]) -> None:
        for agent in agents:
            if not isinstance(actions, Mapping) or agent not in actions:
                raise ValueError(
                    f"The policy gave no action for agent {agent!r}. Return a dict with one for each agent."
                )
            with agent_context("action", agent):
                packed = self.roster.locate(agent)[0].action.pack(actions[agent], joint.shape[:-1])
                if not np.isfinite(packed).all():
                    raise ValueError("holds NaN or infinity")
            joint[..., self.roster.columns_of(agent)] = packed

    def _check_sb3_model(self) -> None:
        trained = self.policy.observation_space, self.policy.action_space
        for agent in self.agents:
            block = self.roster.locate(agent)[0]
            given = block.observation.space, block.action.space
            if given[1] != trained[1] or _sizes(given[0]) != _sizes(trained[0]):
                raise ValueError(
                    f"The SB3 model cannot drive agent {agent!r}: its spaces are {given} here, and were {trained} in "
                    "training. Build the env with the arguments and wrappers that the model was trained with."
                )

    def _check_model(self) -> None:
        own = self.policy.roster
        if len(self.agents) == len(self.roster) and (
            set(own.agents) < set(self.agents) or own.n_frames != self.roster.n_frames
        ):
            self.policy.check_roster(self.roster)
        for agent in self.agents:
            if agent not in own.index:
                raise ValueError(f"The model cannot drive agent {agent!r}: it was trained for {listing(own.agents)}.")
            (theirs, _), (ours, _) = own.locate(agent), self.roster.locate(agent)
            for kind in ("observation", "action"):
                trained, given = getattr(theirs, kind).space, getattr(ours, kind).space
                if not same_space(trained, given):
                    raise ValueError(
                        f"The model cannot drive agent {agent!r}: its {kind} space is {given} here, and was {trained} "
                        "in training. Build the env with the arguments and wrappers that the model was trained with."
                    )


def _sizes(space: spaces.Space) -> Any:
    """Whatever the bounds, which change between an env's versions, and wherever SB3 has moved the channels."""
    return {leaf.path: (sorted(leaf.shape), leaf.categories.tolist()) for leaf in leaves_of(space)}


def make_controllers(
    policies: Mapping[Any, Any], roster: Roster, deterministic: bool, n_envs: int, argument: str
) -> list[Controller]:
    """One controller for each entry of ``{agent or pattern: policy}``."""
    pattern_of = per_agent(roster.agents, {pattern: pattern for pattern in policies}, argument)
    return [
        Controller(
            policy, roster, [agent for agent, own in pattern_of.items() if own == pattern], deterministic, n_envs
        )
        for pattern, policy in policies.items()
    ]
