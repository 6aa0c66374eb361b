"""How each kind of policy is asked for actions: our models, SB3's, functions and the random one. Internal."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_marl.spaces.layouts import ActionLayout, Path, leaves_of
from sb3_marl.spaces.roster import ACTING, AgentID, JointObservation, Roster, agent_context
from sb3_marl.storage.sb3.model import SB3Model
from sb3_marl.training.algorithm import MultiAgentAlgorithm


class Player(ABC):
    """One policy that acts for some agents of an env."""

    def __init__(self, roster: Roster, agents: Sequence[AgentID]) -> None:
        self.roster = roster
        self.drive_only(agents)
        #: An LSTM's state, ``[envs, agents, ...]``. It is empty for other policies.
        self.memory = np.zeros((0, 0, 0), np.float32)

    def drive_only(self, agents: Sequence[AgentID]) -> None:
        self.agents = list(agents)
        self._rows = [self.roster.index[agent] for agent in agents]
        self._columns = self.roster.columns_of_all(agents)
        #: The index of the agent that each of those columns belongs to.
        self._owners = np.repeat(self._rows, [self._action_layout(agent).size for agent in agents])

    def act(self, observation: JointObservation, joint: np.ndarray, in_charge: np.ndarray | None = None) -> None:
        """Write the actions of the agents that act now into ``joint``. The policy sees no other env copies.

        :param in_charge: for each env copy, whether this player plays there. By default it plays in all.
        """
        is_asked = observation[ACTING][:, self._rows].any(axis=1)
        if in_charge is not None:
            is_asked &= in_charge
        env_indices = np.flatnonzero(is_asked)
        if not len(env_indices):
            return
        if len(env_indices) < len(joint):
            observation = {key: array[env_indices] for key, array in observation.items()}
        actions = self.choose(observation, env_indices)
        is_acting = observation[ACTING][:, self._owners]
        joint[env_indices[:, None], self._columns] = np.where(is_acting, actions[:, self._columns], 0)

    @abstractmethod
    def choose(self, observation: JointObservation, env_indices: np.ndarray) -> np.ndarray:
        """``[len(env_indices), joint action]`` in the env's units. Only the columns of acting agents are read."""

    def forget(self, dones: np.ndarray, ended: np.ndarray) -> None:
        """Hear in which env copies an episode has ended, and which ``[envs, agents]`` have ended their own lives."""
        return

    def _action_layout(self, agent: AgentID) -> ActionLayout:
        block, _ = self.roster.locate(agent)
        return block.action

    def _no_actions(self, n_envs: int) -> np.ndarray:
        return np.zeros((n_envs, self.roster.action_size), np.float32)

    def _mask(self, observation: JointObservation, agent: AgentID) -> np.ndarray | None:
        block, index_in_block = self.roster.locate(agent)
        return None if block.mask_key is None else observation[block.mask_key][:, index_in_block]

    def _packed(self, action: object, agent: AgentID, batch: tuple[int, ...] = ()) -> np.ndarray:
        with agent_context("action", agent):
            packed = self._action_layout(agent).pack(action, batch)
            if not np.isfinite(packed).all():
                raise ValueError("holds NaN or infinity")
        return packed


class ModelPlayer(Player):
    """One of our models. Its LSTM moves on only when its agent acts, so the state stays as it is during a wait.

    :param seats: for each agent of the env that it drives, the model's agent that plays it. None plays twice.
    """

    def __init__(
        self,
        model: MultiAgentAlgorithm,
        roster: Roster,
        seats: Mapping[AgentID, AgentID],
        deterministic: bool,
        n_envs: int,
    ) -> None:
        super().__init__(roster, list(seats))
        self._model = model
        self._seats = seats
        self._deterministic = deterministic
        in_own_seats = all(agent == seat for agent, seat in seats.items())
        self._reads_env_as_it_is = in_own_seats and model.roster.difference(roster) is None
        self.memory = np.zeros((n_envs, len(model.roster), model.policy.rnn_size), np.float32)

    def choose(self, observation: JointObservation, env_indices: np.ndarray) -> np.ndarray:
        model = self._model
        model_obs = observation if self._reads_env_as_it_is else self._in_models_seats(observation)
        state = (self.memory[env_indices],) if self.memory.size else None
        model_actions, next_state = model.predict(model_obs, state, deterministic=self._deterministic)
        if self.memory.size:
            for agent in self.agents:
                acted = observation[ACTING][:, self.roster.index[agent]]
                row = model.roster.index[self._seats[agent]]
                self.memory[env_indices[acted], row] = next_state[0][acted, row]
        if self._reads_env_as_it_is:
            return model_actions
        actions = self._no_actions(len(env_indices))
        for agent in self.agents:
            actions[:, self.roster.columns_of(agent)] = model_actions[:, model.roster.columns_of(self._seats[agent])]
        return actions

    def forget(self, dones: np.ndarray, ended: np.ndarray) -> None:
        if self.memory.size:
            self.memory[dones] = 0
            for agent in self.agents:
                self.memory[ended[:, self.roster.index[agent]], self._model.roster.index[self._seats[agent]]] = 0

    def _in_models_seats(self, observation: JointObservation) -> JointObservation:
        """The observation as the model's own env would give it, with its other agents absent."""
        trained = self._model.roster
        model_obs = trained.blank((len(observation[ACTING]),))
        for agent in self.agents:
            seat = self._seats[agent]
            source, source_index = self.roster.locate(agent)
            target, target_index = trained.locate(seat)
            model_obs[ACTING][:, trained.index[seat]] = observation[ACTING][:, self.roster.index[agent]]
            for field, key in target.keys.items():
                model_obs[key][:, target_index] = observation[source.keys[field]][:, source_index]
            if target.mask_key is not None:
                model_obs[target.mask_key][:, target_index] = self._mask(observation, agent)
        return model_obs


class SB3Player(Player):
    """A model of SB3, to which each agent is a single-agent env. Only sb3-contrib's MaskablePPO takes masks."""

    def __init__(
        self,
        model: BaseAlgorithm | SB3Model,
        roster: Roster,
        agents: Sequence[AgentID],
        deterministic: bool,
        n_envs: int,
    ) -> None:
        super().__init__(roster, agents)
        self._predict: Callable[..., tuple[np.ndarray, Any]] = model.predict
        self._deterministic = deterministic
        self._takes_masks = "action_masks" in inspect.signature(model.predict).parameters
        # sb3-contrib's RecurrentPPO has a hidden and a cell state, each ``[layers, envs, size]``.
        n_layers, _, size = getattr(getattr(model, "policy", None), "lstm_hidden_state_shape", (0, 0, 0))
        self.memory = np.zeros((n_envs, len(roster), 2, n_layers, size), np.float32)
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

    def choose(self, observation: JointObservation, env_indices: np.ndarray) -> np.ndarray:
        actions = self._no_actions(len(env_indices))
        for agent in self.agents:
            acting = np.flatnonzero(observation[ACTING][:, self.roster.index[agent]])
            if not len(acting):
                continue
            mask = self._mask(observation, agent)
            options: dict[str, Any] = {}
            if mask is not None and self._takes_masks:
                options["action_masks"] = mask[acting]
            elif mask is not None and not mask[acting].all():
                raise ValueError(
                    f"Agent {agent!r} has an action mask, which an SB3 model cannot obey. Drive it with a "
                    "function that takes action_masks."
                )
            obs = self.roster.unpack(observation, agent, acting)
            own_memory = env_indices[acting], self.roster.index[agent]
            if self.memory.size:
                options["state"] = tuple(np.moveaxis(self.memory[own_memory], 0, 2))
            action, state = self._predict(obs, deterministic=self._deterministic, **options)
            if self.memory.size:
                self.memory[own_memory] = np.moveaxis(np.array(state), 2, 0)
            actions[acting, self.roster.columns_of(agent)] = self._packed(action, agent, (len(acting),))
        return actions

    def forget(self, dones: np.ndarray, ended: np.ndarray) -> None:
        self.memory[ended | dones[:, None]] = 0


class FunctionPlayer(Player):
    """A function from ``{agent: observation}`` to ``{agent: action}``, which is called for one env copy at a time."""

    def __init__(self, function: Callable[..., object], roster: Roster, agents: Sequence[AgentID]) -> None:
        super().__init__(roster, agents)
        self._function = function
        self._takes_masks = "action_masks" in inspect.signature(function).parameters

    def choose(self, observation: JointObservation, env_indices: np.ndarray) -> np.ndarray:
        roster = self.roster
        actions = self._no_actions(len(env_indices))
        masks = {agent: self._mask(observation, agent) for agent in self.agents}
        for index, acting in enumerate(observation[ACTING]):
            movers = [agent for agent in self.agents if acting[roster.index[agent]]]
            observations = {agent: roster.unpack(observation, agent, index) for agent in movers}
            options = {}
            if self._takes_masks:
                options["action_masks"] = {
                    agent: mask[index].astype(np.int8)
                    for agent, mask in masks.items()
                    if mask is not None and agent in observations
                }
            answers = self._function(observations, **options)
            for agent in movers:
                if not isinstance(answers, Mapping) or agent not in answers:
                    raise ValueError(
                        f"The policy gave no action for agent {agent!r}. Return a dict with one for each agent."
                    )
                actions[index, roster.columns_of(agent)] = self._packed(answers[agent], agent)
        return actions


class RandomPlayer(Player):
    """Takes each legal action with equal probability. Like a model, it draws from torch's global generator."""

    def choose(self, observation: JointObservation, env_indices: np.ndarray) -> np.ndarray:
        n_envs = len(env_indices)
        rng = np.random.default_rng(int(th.randint(2**62, ())))
        actions = self._no_actions(n_envs)
        for agent in self.agents:
            layout = self._action_layout(agent)
            parts = [_random_values(layout, n_envs, rng)]
            mask = self._mask(observation, agent)
            if mask is not None:
                # The legal option with the highest of independent draws is a uniform choice among the legal ones.
                draws = np.where(mask, rng.random(mask.shape), -1.0)
                parts += [choice.argmax(axis=1) for choice in np.split(draws, layout.offsets[1:], axis=1)]
            actions[:, self.roster.columns_of(agent)] = np.column_stack(parts)
        return actions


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
