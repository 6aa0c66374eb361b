"""A rollout's advantages over each agent's own decisions, where agents wait between them or die.

``gae_lambda`` applies once per decision, and ``gamma`` once per env step.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from sb3_marl.buffers.carried import CarriedDecisions, Decisions
from sb3_marl.buffers.links import CONTINUES, TERMINATED, TRUNCATED, Links, Timing, spans_of
from sb3_marl.buffers.returns import discounted_sums, discounts_after, linked_advantages
from sb3_marl.buffers.sequences import LOSS_MASK, Sequences
from sb3_marl.buffers.store import Arrays
from sb3_marl.spaces.roster import ACTING


class RewardNames(NamedTuple):
    """The columns that belong to one kind of reward."""

    rewards: str = "rewards"
    values: str = "values"
    #: The value of an agent's last observation at a time limit, and 0 elsewhere.
    final: str = "final_values"
    advantages: str = "advantages"

    @classmethod
    def of(cls, name: str) -> "RewardNames":
        return cls(name, f"{name}_values", f"final_{name}_values", f"{name}_advantages")


class DecisionAdvantages:
    """Links the decisions of a full rollout, and those that earlier ones have left open, which come first.

    :param arrays: the rollout's ``[steps, envs, ...]`` columns.
    :param acts_next: ``[envs, agents]``: who acts after its last step.
    :param timing: is moved on to the end of the rollout.
    """

    def __init__(
        self,
        arrays: Arrays,
        acts_next: np.ndarray,
        reward_names: list[RewardNames],
        sequence_length: int,
        carried: CarriedDecisions | None,
        timing: Timing,
    ) -> None:
        self._arrays = arrays
        self._carried = carried
        self._n_envs = arrays[ACTING].shape[1]
        self._n_carried = 0 if carried is None else len(carried.decisions.ages)
        continues = arrays[CONTINUES]
        arrives = arrays[TRUNCATED] | (np.concatenate([arrays[ACTING][1:], acts_next[None]]) & continues[..., None])
        if timing.has_died is not None or (arrays[TERMINATED] & continues[..., None]).any():
            for step, acting in enumerate(arrays[ACTING]):
                rewards = [arrays[names.rewards][step] for names in reward_names]
                timing.add(acting, rewards, arrives[step], arrays[TERMINATED][step], ~continues[step])

        # A carried decision is followed from its env's first row. No search may run past the last step.
        rows, agents = _by_row(arrays[ACTING]).nonzero()
        self._decisions = self._fresh(rows, agents, sequence_length, len(reward_names))
        if carried is not None:
            rows = np.concatenate([carried.decisions.envs, rows])
            self._decisions = carried.decisions.joined(self._decisions)
        columns = {name: _by_row(array) for name, array in arrays.items()}
        columns[CONTINUES] = _by_row(np.concatenate([continues[:-1], np.zeros_like(continues[:1])]))
        links = Links(columns, _by_row(arrives), rewards_after_done=True)
        self._rows = rows
        self._transitions = transitions = links.transitions(rows, self._decisions.agents)
        self._spans = spans = spans_of(columns, rows, transitions.n_steps)
        place = spans.rows, self._decisions.agents[spans.owners]
        #: ``[steps of all transitions, kinds]``
        self._rewards = np.stack([columns[names.rewards][place] for names in reward_names], axis=1)

        self._is_open = ~transitions.is_complete & _by_row(continues)[transitions.last_rows]
        self._has_died = self._decisions.has_died | transitions.has_died
        self._is_learned = self._decisions.is_learned.copy()
        self._is_learned[spans.owners[self._rewards.any(axis=1)]] = False
        is_whole = transitions.is_complete | (self._has_died & ~(self._is_open & timing.rewards_after_done))
        #: The decisions that the next update learns from.
        self._counts = is_whole & ~self._is_learned

    def _fresh(self, rows: np.ndarray, agents: np.ndarray, sequence_length: int, n_kinds: int) -> Decisions:
        steps, envs = np.divmod(rows, self._n_envs)
        sequence_of_env, step_in_sequence = np.divmod(steps, sequence_length)
        n_earlier = 0 if self._carried is None else self._carried.sequences.shape[0]
        return Decisions(
            sequences=n_earlier + sequence_of_env * self._n_envs + envs,
            steps=step_in_sequence,
            envs=envs,
            agents=agents,
            ages=np.zeros(len(rows), np.int64),
            rewards=np.zeros((len(rows), 0, n_kinds), np.float32),
            has_died=np.zeros(len(rows), bool),
            is_learned=np.zeros(len(rows), bool),
        )

    def estimate(
        self, next_values: Mapping[RewardNames, np.ndarray], gamma: float, gae_lambda: float
    ) -> tuple[Arrays, Sequences | None]:
        """The rollout's columns of advantages with their loss mask, and the carried decisions that are now complete.

        :param next_values: for each kind of reward, the ``[steps, envs, agents]`` values that follow each step.
        """
        transitions = self._transitions
        decisions = self._decisions
        own = slice(self._n_carried, None)
        ends = transitions.last_rows, decisions.agents
        bootstraps = transitions.bootstraps & ~decisions.has_died
        discounts = discounts_after(decisions.ages + transitions.n_steps, gamma) * bootstraps
        # A successor passes its advantage back, unless it is in the next rollout or has none yet.
        acting = self._arrays[ACTING]
        indices = np.full((len(acting) + 1, *acting.shape[1:]), -1)
        indices[:-1][acting] = np.where(self._counts, np.arange(len(self._counts)), -1)[own]
        is_linked = bootstraps & ~_by_row(self._arrays[TRUNCATED])[ends]
        successors = np.where(is_linked, _by_row(indices[1:])[ends], -1)
        steps = 1 + self._rows // self._n_envs
        steps[: self._n_carried] = 0

        advantages = {}
        for kind, (names, following) in enumerate(next_values.items()):
            rewards = discounted_sums(self._rewards[:, kind], self._spans.delays, gamma)
            values = self._arrays[names.values][acting]
            if self._carried is not None:
                earlier = decisions.rewards[..., kind] @ discounts_after(np.arange(decisions.rewards.shape[1]), gamma)
                rewards = earlier + discounts_after(decisions.ages, gamma) * rewards
                values = np.concatenate([self._carried.entries(names.values), values])
            estimates = linked_advantages(
                rewards, discounts, values, _by_row(following)[ends], successors, steps, gae_lambda
            )
            advantages[names.advantages] = np.where(self._counts, estimates, 0)

        columns = {}
        for name, entries in {**advantages, LOSS_MASK: self._counts}.items():
            columns[name] = np.zeros(acting.shape, entries.dtype)
            columns[name][acting] = entries[own]
        if self._carried is None or not self._counts[: self._n_carried].any():
            return columns, None
        earlier_advantages = {name: entries[: self._n_carried] for name, entries in advantages.items()}
        return columns, self._carried.completed(self._counts[: self._n_carried], earlier_advantages)

    def left_open(self, sequences: Sequences) -> CarriedDecisions | None:
        """What to carry into the next rollout, given the sequences of this one."""
        if not self._is_open.any():
            return None
        spans = self._spans
        decisions = self._decisions
        is_kept = self._is_open[spans.owners] & self._rewards.any(axis=1)
        owners = spans.owners[is_kept]
        moved_on = decisions._replace(
            ages=decisions.ages + self._transitions.n_steps,
            has_died=self._has_died,
            is_learned=self._is_learned | self._counts,
        )
        kept = moved_on.take(self._is_open).with_rewards(
            (self._is_open.cumsum() - 1)[owners], decisions.ages[owners] + spans.delays[is_kept], self._rewards[is_kept]
        )
        return CarriedDecisions.of(kept, None if self._carried is None else self._carried.sequences, sequences)


def _by_row(array: np.ndarray) -> np.ndarray:
    """From ``[steps, envs, ...]`` to ``[rows, ...]``."""
    return array.reshape(array.shape[0] * array.shape[1], *array.shape[2:])
