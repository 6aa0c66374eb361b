"""Reads transitions from stored steps: n-step returns, as the tensors of a ``Batch``."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch as th

from sb3_marl.buffers.batches import AgentColumn, Batch
from sb3_marl.buffers.links import (
    NEXT_STEP,
    TERMINATED,
    Links,
    Teams,
    Timing,
    for_any_member,
    spans_of,
)
from sb3_marl.buffers.on_device import DeviceCopy
from sb3_marl.buffers.returns import discounted_sums, discounts_after, n_step_returns
from sb3_marl.buffers.store import Arrays, Store
from sb3_marl.spaces.packed import PackedRoster, moved
from sb3_marl.spaces.roster import ACTING, MEMBERS, STATE, JointObservation, Roster
from sb3_marl.spaces.tensors import action_tensors, batch_last, observation_tensors, to_device

#: What the names of an observation's columns start with.
NOW = "observation/"
NEXT = "next_observation/"
#: ``[rows, agents, size]``: the state of all LSTMs before each step.
RNN_STATES = "lstm_states"
#: ``in_chunks`` gives this many agents' steps at a time.
_SAMPLES_PER_CHUNK = 2**12

#: Gives the rewards to learn from, for a batch of observations, joint actions and the env's rewards.
Relabel = Callable[[JointObservation, np.ndarray, np.ndarray], np.ndarray]


class ReturnOptions(NamedTuple):
    """How rewards are summed."""

    #: The most decisions of an agent that a transition covers.
    n_steps: int = 1
    gamma: float = 1.0
    relabel: Relabel | None = None
    #: Agents whose values are mixed into one. Their returns do not stop at their own deaths, but when no member of the
    #: team is left, so what a member earns after it respawns still counts.
    teams: Teams = ()


class NStepReturns(NamedTuple):
    """Of the transitions that start at some rows, as ``[batch, agents]`` arrays."""

    #: The discounted sum of each column of rewards.
    sums: Arrays
    discounts: np.ndarray
    #: ``[batch]``: the row at whose next observation the agents are valued.
    last_rows: np.ndarray
    #: How much each agent counts in the losses, if not once wherever it acts.
    loss_mask: np.ndarray | None = None


@dataclass(eq=False)
class ReplaySteps:
    """A store of joint steps with their next observations, and what is needed to read it."""

    store: Store
    #: That of the rows and the batches. It may be packed.
    roster: Roster
    device: th.device
    #: The keys of a joint observation that are stored.
    observation_keys: Sequence[str]
    timing: Timing
    #: The columns that the algorithm has declared.
    declared: dict[str, AgentColumn] = field(default_factory=dict)
    device_copy: DeviceCopy | None = None
    #: By a declared column of costs, the reward that a unit of it takes away.
    prices: dict[str, float] = field(default_factory=dict)

    def read(self, rows: np.ndarray, options: ReturnOptions, rng: np.random.Generator) -> tuple[Batch, np.ndarray]:
        """The n-step transitions that start at ``rows``, and the rows in which they end.

        :param rng: picks whose transition a sample is, where agents that acted together next act apart.
        """
        arrays = self.store.arrays
        device = self.device
        if self.timing.agents_wait or self.timing.rewards_after_done:
            returns = self._follow_decisions(rows, options, rng)
        else:
            returns = self._follow_steps(rows, options)

        with_state = STATE in self.observation_keys
        observations = observation_tensors(self.roster, self.observation_at(rows, NOW, True), device, with_state)
        if returns.loss_mask is not None:
            observations = observations._replace(loss_mask=batch_last(returns.loss_mask, device))
        next_observation = self.observation_at(returns.last_rows, NEXT, True)
        columns = {"rows": to_device(rows, device)}
        for name, column in self.declared.items():
            values = returns.sums[name] if column.is_reward else arrays[name].take(rows, axis=0)
            columns[name] = batch_last(values, device, column.dtype)
        batch = Batch(
            observations,
            action_tensors(self.roster, arrays["actions"].take(rows, axis=0), device),
            batch_last(returns.sums["rewards"], device),
            observation_tensors(self.roster, next_observation, device, with_state),
            batch_last(returns.discounts, device),
            columns=columns,
        )
        return batch, returns.last_rows

    def observation_at(self, rows: np.ndarray, prefix: str = NOW, from_device: bool = False) -> JointObservation:
        """:param from_device: what has a copy on the GPU comes from there, as tensors."""
        arrays = self.store.arrays
        taken: dict[str, Any] = self.device_copy.take(prefix, rows) if from_device and self.device_copy else {}
        return {
            key: taken[key] if key in taken else arrays[prefix + key].take(rows, axis=0)
            for key in self.observation_keys
        }

    def rewards_at(self, rows: np.ndarray, relabel: Relabel | None) -> np.ndarray:
        """The ``[..., agents]`` rewards to learn from, for rows of any shape."""
        arrays = self.store.arrays
        rewards = arrays["rewards"].take(rows, axis=0)
        if relabel is not None:
            flat = rows.ravel()
            relabeled = relabel(self.observation_at(flat), arrays["actions"][flat], rewards.reshape(len(flat), -1))
            rewards = relabeled.reshape(rewards.shape)
        for name, price in self.prices.items():
            rewards = rewards - price * arrays[name].take(rows, axis=0)
        return rewards

    def in_chunks(self) -> Iterator[tuple[JointObservation, np.ndarray, np.ndarray]]:
        """The observations, actions and rewards of all rows, a few at a time, with a place for every agent."""
        roster = self.roster
        full = roster.full if isinstance(roster, PackedRoster) else roster
        n_rows = max(_SAMPLES_PER_CHUNK // len(full), 1)
        for first in range(0, self.store.size, n_rows):
            rows = np.arange(first, min(first + n_rows, self.store.size))
            steps = self.observation_at(rows) | self.store.take(rows, ("actions", "rewards"))
            if isinstance(roster, PackedRoster):
                steps = moved(steps, roster, full, roster.unpacking_moves(steps.pop(MEMBERS), full))
            actions = steps.pop("actions")
            rewards = steps.pop("rewards")
            yield steps, actions, rewards

    def _follow_steps(self, rows: np.ndarray, options: ReturnOptions) -> NStepReturns:
        """The short cut for simultaneous envs, where each transition is one step."""
        n_steps, gamma, relabel, teams = options
        arrays = self.store.arrays
        steps = [rows]
        for _ in range(n_steps - 1):
            steps.append((steps[-1] + arrays[NEXT_STEP].take(steps[-1])) % self.store.capacity)
        chain = np.array(steps)
        is_step = (chain[1:] != chain[:-1])[..., None]
        goes_on = ~arrays[TERMINATED].take(chain, axis=0)
        if teams and not goes_on.all():
            goes_on = for_any_member(goes_on & arrays[NEXT + ACTING].take(chain, axis=0), teams)
        step_discounts = goes_on * np.float32(gamma)

        rewards, discounts = n_step_returns(self.rewards_at(chain, relabel), step_discounts, is_step)
        sums = {"rewards": rewards}
        for name, column in self.declared.items():
            if column.is_reward:
                sums[name], _ = n_step_returns(arrays[name].take(chain, axis=0), step_discounts, is_step)
        return NStepReturns(sums, discounts, chain[-1])

    def _follow_decisions(self, rows: np.ndarray, options: ReturnOptions, rng: np.random.Generator) -> NStepReturns:
        """Where agents wait, or the dead get rewards, each agent's transition has a length of its own."""
        n_decisions, gamma, _, teams = options
        arrays = self.store.arrays
        acting = arrays[NOW + ACTING][rows]
        follows_the_dead = self.timing.rewards_after_done
        find_agents = self._find_agents if follows_the_dead and isinstance(self.roster, PackedRoster) else None
        links = Links(arrays, arrays[NEXT + ACTING], follows_the_dead, teams, find_agents)
        # A team's transition is found once, for its first member.
        first_members = links.teammates[0]
        decides = for_any_member(acting, teams)
        samples, agents = (decides & (first_members == np.arange(len(first_members)))).nonzero()
        transitions = links.transitions(rows[samples], agents, n_decisions)

        def by_sample(values: np.ndarray) -> np.ndarray:
            result = np.zeros(acting.shape, values.dtype)
            result[samples, agents] = values
            return result[:, first_members] if teams else result

        n_steps = by_sample(transitions.n_steps)
        sums = self._sum_rewards(links, rows, n_steps, options)
        discounts = by_sample(discounts_after(transitions.n_steps, gamma) * transitions.bootstraps)
        counted = acting & by_sample(transitions.is_complete)
        last_rows = rows[:, None] + by_sample(transitions.last_rows - rows[samples])
        return NStepReturns(sums, discounts, *_one_next_observation(last_rows, counted, discounts, rng))

    def _sum_rewards(self, links: Links, rows: np.ndarray, n_steps: np.ndarray, options: ReturnOptions) -> Arrays:
        """Each column of rewards, discounted and summed over the ``[batch, agents]`` numbers of steps from ``rows``."""
        arrays = self.store.arrays
        samples, agents = n_steps.nonzero()
        origins = rows[samples]
        steps = spans_of(arrays, origins, n_steps[samples, agents])
        place = steps.rows, origins[steps.owners], agents[steps.owners]
        names = ["rewards", *(name for name, column in self.declared.items() if column.is_reward)]
        rewards = {name: links.own_entries(arrays[name], *place) for name in names}
        for name, price in self.prices.items():
            rewards["rewards"] = rewards["rewards"] - price * links.own_entries(arrays[name], *place)
        if options.relabel is not None and len(samples):
            distinct_rows, indices = np.unique(steps.rows, return_inverse=True)
            rewards["rewards"] = self.rewards_at(distinct_rows, options.relabel)[indices, agents[steps.owners]]
        sums = {name: np.zeros(n_steps.shape, np.float32) for name in names}
        for name, values in rewards.items():
            sums[name][samples, agents] = discounted_sums(values, steps.delays, options.gamma)
        return sums

    def _find_agents(self, rows: np.ndarray, origins: np.ndarray, agents: np.ndarray) -> np.ndarray:
        """Flags with a last axis of packed indices: where in ``rows`` the agents from the rows ``origins`` are."""
        assert isinstance(self.roster, PackedRoster)
        members = self.store.arrays[NOW + MEMBERS]
        groups = self.roster.group_of_index
        return np.asarray((members[rows] == members[origins, agents][..., None]) & (groups == groups[agents, None]))


def _one_next_observation(
    last_rows: np.ndarray, counted: np.ndarray, discounts: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The row in which each sample ends, and the loss mask.

    A sample has one next observation, but agents that acted together may next act at different steps. So one of them is
    picked, and counts with those that arrive when it does. Their weight makes up for when they are left out.
    """
    bootstraps = counted & (discounts > 0)
    picked = (bootstraps * (1 + rng.random(bootstraps.shape))).argmax(axis=1)
    picked_rows = last_rows[np.arange(len(last_rows)), picked]
    together = bootstraps & (last_rows == picked_rows[:, None])
    weights = bootstraps.sum(axis=1, keepdims=True) / np.maximum(together.sum(axis=1, keepdims=True), 1)
    return picked_rows, np.where(bootstraps, together * weights, counted)
