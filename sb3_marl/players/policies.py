"""Each kind of fixed policy behind one method: our models, bare networks, SB3's models, functions and random play."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_marl.envs.as_roster import InModelsOrder
from sb3_marl.policies.base import MultiAgentPolicy
from sb3_marl.sb3_files.model import SB3Model
from sb3_marl.spaces.layouts import ActionLayout, Path, Shape, leaves_of
from sb3_marl.spaces.roster import ACTING, AgentID, JointObservation, Roster, agent_context
from sb3_marl.spaces.sets.picks import mask_without_padding
from sb3_marl.training.algorithm import MultiAgentAlgorithm

RNNState = tuple[np.ndarray, ...]


class FixedPolicy(ABC):
    """A policy that only acts. It keeps no state of an episode: a ``Player`` does."""

    #: For each array of the RNN state, its shape after the axes of env copies and agents.
    rnn_shapes: tuple[Shape, ...] = ()
    #: Whether an agent's action depends on its teammates' observations.
    hears_others = False

    @abstractmethod
    def act(self, observation: JointObservation, rnn_state: RNNState) -> tuple[np.ndarray, RNNState]:
        """``[envs, joint action]`` in the env's units, and the next state. Only acting agents' entries are read."""


class ModelPolicy(FixedPolicy):
    """One of our models, asked through ``predict``, which a subclass may have overridden."""

    def __init__(self, model: MultiAgentAlgorithm, deterministic: bool) -> None:
        self._model = model
        self._deterministic = deterministic
        self.rnn_shapes = _rnn_shapes(model.policy)
        self.hears_others = not model.policy.actor.decentralized

    def act(self, observation: JointObservation, rnn_state: RNNState) -> tuple[np.ndarray, RNNState]:
        seen = InModelsOrder(observation)
        actions, next_state = self._model.predict(seen, rnn_state or None, deterministic=self._deterministic)
        return actions, next_state if rnn_state else ()


class SampledPolicy(FixedPolicy):
    """Networks without a model, such as a league's snapshot. They sample their actions with ``generator``."""

    def __init__(self, policy: MultiAgentPolicy, generator: th.Generator) -> None:
        self._policy = policy
        self._generator = generator
        self.rnn_shapes = _rnn_shapes(policy)

    def act(self, observation: JointObservation, rnn_state: RNNState) -> tuple[np.ndarray, RNNState]:
        actions, _, next_state = self._policy.act(observation, rnn_state, sample=True, generator=self._generator)
        return self._policy.unscale_action(actions), next_state


class SB3Policy(FixedPolicy):
    """A model of SB3, to which each agent is a single-agent env. Only sb3-contrib's MaskablePPO takes masks."""

    def __init__(
        self, model: BaseAlgorithm | SB3Model, roster: Roster, agents: Sequence[AgentID], deterministic: bool
    ) -> None:
        self._predict: Callable[..., tuple[np.ndarray, Any]] = model.predict
        self._roster = roster
        self._agents = agents
        self._deterministic = deterministic
        self._takes_masks = "action_masks" in inspect.signature(model.predict).parameters
        # sb3-contrib's RecurrentPPO has a hidden and a cell state, each ``[layers, envs, size]``.
        n_layers, _, size = getattr(getattr(model, "policy", None), "lstm_hidden_state_shape", (0, 0, 0))
        self.rnn_shapes = ((2, n_layers, size),) if size else ()
        trained = (model.observation_space, model.action_space)
        for agent in agents:
            block, _ = roster.locate(agent)
            given = (block.observation.space, block.action.space)
            same_observations = _sizes(block.observation.space) == _sizes(model.observation_space)
            if not same_observations or block.action.space != model.action_space:
                raise ValueError(
                    f"The SB3 model cannot drive agent {agent!r}: its spaces are {given} here, and were {trained} in "
                    "training. Build the env with the arguments and wrappers that the model was trained with."
                )

    def act(self, observation: JointObservation, rnn_state: RNNState) -> tuple[np.ndarray, RNNState]:
        roster = self._roster
        actions = _no_actions(roster, observation)
        next_state = tuple(part.copy() for part in rnn_state)
        for agent in self._agents:
            index = roster.index[agent]
            acting = np.flatnonzero(observation[ACTING][:, index])
            if not len(acting):
                continue
            mask = _mask(roster, observation, agent)
            options: dict[str, Any] = {}
            if mask is not None and self._takes_masks:
                options["action_masks"] = mask[acting]
            elif mask is not None and not mask[acting].all():
                raise ValueError(
                    f"Agent {agent!r} has an action mask, which an SB3 model cannot obey. Drive it with a "
                    "function that takes action_masks."
                )
            if rnn_state:
                options["state"] = tuple(np.moveaxis(rnn_state[0][acting, index], 0, 2))
            own_observation = roster.unpack(observation, agent, acting)
            action, state = self._predict(own_observation, deterministic=self._deterministic, **options)
            if rnn_state:
                next_state[0][acting, index] = np.moveaxis(np.array(state), 2, 0)
            actions[acting, roster.columns_of(agent)] = _packed(roster, action, agent, (len(acting),))
        return actions, next_state


class FunctionPolicy(FixedPolicy):
    """A function from ``{agent: observation}`` to ``{agent: action}``, which is called for one env copy at a time."""

    def __init__(self, function: Callable[..., object], roster: Roster, agents: Sequence[AgentID]) -> None:
        self._function = function
        self._roster = roster
        self._agents = agents
        self._takes_masks = "action_masks" in inspect.signature(function).parameters

    def act(self, observation: JointObservation, rnn_state: RNNState) -> tuple[np.ndarray, RNNState]:
        roster = self._roster
        actions = _no_actions(roster, observation)
        masks = {agent: _mask(roster, observation, agent) for agent in self._agents}
        for env_index, acting in enumerate(observation[ACTING]):
            movers = [agent for agent in self._agents if acting[roster.index[agent]]]
            observations = {agent: roster.unpack(observation, agent, env_index) for agent in movers}
            options = {}
            if self._takes_masks:
                options["action_masks"] = {
                    agent: mask[env_index].astype(np.int8)
                    for agent, mask in masks.items()
                    if mask is not None and agent in observations
                }
            answers = self._function(observations, **options)
            for agent in movers:
                if not isinstance(answers, Mapping) or agent not in answers:
                    raise ValueError(
                        f"The policy gave no action for agent {agent!r}. Return a dict with one for each agent."
                    )
                actions[env_index, roster.columns_of(agent)] = _packed(roster, answers[agent], agent)
        return actions, ()


class RandomPolicy(FixedPolicy):
    """Takes each legal action with equal probability. Like a model, it draws from torch's global generator."""

    def __init__(self, roster: Roster, agents: Sequence[AgentID]) -> None:
        self._roster = roster
        self._agents = agents

    def act(self, observation: JointObservation, rnn_state: RNNState) -> tuple[np.ndarray, RNNState]:
        roster = self._roster
        rng = np.random.default_rng(int(th.randint(2**62, ())))
        actions = _no_actions(roster, observation)
        masks = {block: mask_without_padding(block, observation) for block in roster.blocks if block.mask_key}
        for agent in self._agents:
            block, index_in_block = roster.locate(agent)
            layout = block.action
            parts = [_random_values(layout, len(actions), rng)]
            if block in masks:
                mask = masks[block][:, index_in_block]
                # The legal option with the highest of independent draws is a uniform choice among the legal ones.
                draws = np.where(mask, rng.random(mask.shape), -1.0)
                parts += [draws[:, choice].argmax(axis=1) for choice in layout.choices]
            actions[:, roster.columns_of(agent)] = np.column_stack(parts)
        return actions, ()


def _rnn_shapes(policy: MultiAgentPolicy) -> tuple[Shape, ...]:
    return tuple(part.shape[2:] for part in policy.initial_rnn_state(1))


def _no_actions(roster: Roster, observation: JointObservation) -> np.ndarray:
    return np.zeros((len(observation[ACTING]), roster.action_size), np.float32)


def _mask(roster: Roster, observation: JointObservation, agent: AgentID) -> np.ndarray | None:
    block, index_in_block = roster.locate(agent)
    return None if block.mask_key is None else observation[block.mask_key][:, index_in_block]


def _packed(roster: Roster, action: object, agent: AgentID, batch: Shape = ()) -> np.ndarray:
    """A user's action as the agent's part of a joint action."""
    with agent_context("action", agent):
        packed = roster.locate(agent)[0].action.pack(action, batch)
        if not np.isfinite(packed).all():
            raise ValueError("holds NaN or infinity")
    return packed


def _random_values(layout: ActionLayout, n_envs: int, rng: np.random.Generator) -> np.ndarray:
    """Continuous actions: uniform between finite bounds, and otherwise standard normal, clipped to any bound."""
    shape = (n_envs, layout.n_continuous)
    values = np.clip(rng.standard_normal(shape), layout.low, layout.high)
    # Envs also write the largest float for "no bound".
    bounded = np.maximum(abs(layout.low), abs(layout.high)) < np.finfo(np.float32).max
    values[:, bounded] = rng.uniform(layout.low[bounded], layout.high[bounded], (n_envs, bounded.sum()))
    return values


def _sizes(space: spaces.Space) -> dict[Path, tuple[list[int], list[int]]]:
    """A space without its bounds, which change between an env's versions, and wherever SB3 has moved the channels."""
    return {leaf.path: (sorted(leaf.shape), leaf.categories.tolist()) for leaf in leaves_of(space)}
