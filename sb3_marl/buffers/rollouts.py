"""The steps of one on-policy rollout."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from sb3_marl.buffers import links
from sb3_marl.buffers.advantages import DecisionAdvantages, RewardNames
from sb3_marl.buffers.batches import AgentColumn
from sb3_marl.buffers.carried import CarriedDecisions, Decisions
from sb3_marl.buffers.links import CONTINUES, DONES, N_ENVS, TERMINATED, TRUNCATED, Timing
from sb3_marl.buffers.returns import generalized_advantages
from sb3_marl.buffers.sequences import LIFE_STARTS, LOSS_MASK, Sequences
from sb3_marl.buffers.store import Arrays, Column, Store, columns_of
from sb3_marl.spaces.roster import ACTING, STATE, JointObservation, Roster
from sb3_marl.spaces.tensors import BYTES_PER_DRAW

#: Gives the policy's ``[envs, agents]`` extras, such as ``"values"``, for the observation after the latest step.
#: There are none if nobody acts on it.
ValuesOf = Callable[[JointObservation], Arrays]


class RolloutBuffer:
    """Its columns are the keys of a joint observation, the actions, rewards and flags, and the policy's extras.

    :param rnn_sizes: the size of each part of the LSTMs' state.
    :param sequence_length: LSTMs are trained on this many consecutive steps, so their state is kept that often.
    """

    def __init__(
        self,
        n_steps: int,
        n_envs: int,
        sequence_length: int,
        roster: Roster,
        with_state: bool,
        rnn_sizes: tuple[int, ...],
        declared: Mapping[str, AgentColumn],
    ) -> None:
        self.n_steps = n_steps
        self.n_envs = n_envs
        self._layout = roster, with_state, rnn_sizes, declared
        self._is_recurrent = any(rnn_sizes)
        self.sequence_length = min(sequence_length, n_steps) if self._is_recurrent else 1
        #: The env's reward comes first.
        self.reward_names = [RewardNames(), *(RewardNames.of(name) for name, c in declared.items() if c.is_reward)]
        #: What the latest step led to.
        self.last_outcome: JointObservation | None = None
        #: The steps of a rollout that was cut short by a change of its shape. They join the next one.
        self._leftover: Sequences | None = None
        self._carried: CarriedDecisions | None = None
        self._timing = Timing()
        #: How many of the latest rows still lack their values, and what will give those.
        self._n_unvalued = 0
        self._values_of: ValuesOf | None = None

        n_agents = len(roster)
        sampled = {key: field for key, field in roster.fields.items() if with_state or key != STATE}
        sampled["actions"] = (roster.action_size,), np.float32
        sampled |= {name: ((n_agents, *column.shape), column.dtype) for name, column in declared.items()}
        sampled |= {names.values: ((n_agents,), np.float32) for names in self.reward_names}
        flags = dict.fromkeys([TERMINATED, TRUNCATED], Column((n_agents,), np.bool_))
        numbers = dict.fromkeys(["rewards", *(n.final for n in self.reward_names)], Column((n_agents,), np.float32))
        outcomes = {**links.COLUMNS, **flags, **numbers}
        #: The columns that no minibatch holds.
        self._outcome_names = set(outcomes)
        what = f"A rollout of {n_steps * n_envs:,} steps for {n_agents} agents"
        self.store = Store(n_steps * n_envs, {**sampled, **outcomes}, what, "n_steps")
        self.declared = declared
        states = {str(part): ((n_agents, size), np.float32) for part, size in enumerate(rnn_sizes)}
        n_sequences = math.ceil(n_steps / self.sequence_length) * n_envs
        self._rnn_states = Store(n_sequences, states if self._is_recurrent else {}, what, "n_steps")

    @property
    def pos(self) -> int:
        """The number of steps so far."""
        return self.store.size // self.n_envs

    @property
    def full(self) -> bool:
        return self.store.size == self.store.capacity

    @property
    def n_bytes(self) -> int:
        return self.store.row_bytes * self.store.capacity

    @property
    def arrays(self) -> Arrays:
        """``[steps, envs, ...]`` views of the columns."""
        self.fill_in_values()
        return {name: a.reshape(self.n_steps, self.n_envs, *a.shape[1:]) for name, a in self.store.arrays.items()}

    def has_shape(self, n_steps: int, n_envs: int, sequence_length: int) -> bool:
        same_sequences = not self._is_recurrent or self.sequence_length == min(sequence_length, n_steps)
        return (self.n_steps, self.n_envs) == (n_steps, n_envs) and same_sequences

    def add(
        self,
        step: Arrays,
        extras: Arrays,
        finals: Arrays,
        rnn_state: tuple[np.ndarray, ...],
        outcome: JointObservation,
        values_of: ValuesOf | None = None,
    ) -> None:
        """Store one step of every env.

        :param extras: the policy's. Each becomes a column.
        :param finals: its extras for the last observations of the truncated agents, if there are any.
        :param rnn_state: from before this step.
        :param outcome: the next observation, from before any reset.
        :param values_of: if the extras lack ``"values"``, this gives them once they are read, for many steps at a time.
        """
        if values_of is None:
            self.fill_in_values()
        else:
            extras = {**extras, "values": self.store.arrays["values"][: self.n_envs]}  # Any numbers will do.
        if not self.store.n_written:
            self._check_extras(extras)
            self._add_missing_columns(extras)
        row: dict[str, Any] = {**step, **extras, N_ENVS: self.n_envs, CONTINUES: ~step[DONES]}
        for names in self.reward_names:
            row[names.final] = np.where(step[TRUNCATED], finals[names.values], 0) if finals else 0
        if self._is_recurrent and self.pos % self.sequence_length == 0:
            self._rnn_states.add(dict(zip(self._rnn_states.arrays, rnn_state, strict=True)))
        self.store.add(row)
        if values_of is not None:
            self._n_unvalued += self.n_envs
            self._values_of = values_of
        self.last_outcome = outcome

    def fill_in_values(self) -> None:
        """Give the latest steps the values that ``add`` has left out. Call it before the critics change."""
        store = self.store
        roster = self._layout[0]
        block_size = max(BYTES_PER_DRAW // store.row_bytes, self.n_envs)
        while self._n_unvalued and self._values_of is not None:
            start = store.size - self._n_unvalued
            rows = slice(start, min(start + block_size, store.size))
            observation = {key: store.arrays[key][rows] for key in roster.fields if key in store.arrays}
            store.arrays["values"][rows] = self._values_of(observation)["values"]
            self._n_unvalued = store.size - rows.stop
        self._values_of = None

    def _check_extras(self, extras: Arrays) -> None:
        for name in extras.keys() & {*self._outcome_names, "actions", "advantages", "returns"}:
            raise ValueError(f"policy.act gives an extra named {name!r}, which the rollout uses itself. Rename it.")
        for names in self.reward_names:
            if names.values not in extras:
                raise ValueError(
                    f"The advantages of {names.rewards!r} need {names.values!r} among the extras of policy.act, which "
                    f"gives only {list(extras)}."
                )

    def _add_missing_columns(self, arrays: Arrays) -> None:
        self.store.add_columns(columns_of({name: a for name, a in arrays.items() if name not in self.store.arrays}))

    def clear(self) -> None:
        self._n_unvalued = 0
        self.store.clear()
        self._rnn_states.clear()
        self._leftover = None
        self._carried = None

    def break_episodes(self, values_of: ValuesOf) -> None:
        """The env is reset in the middle of its episodes, which counts as a time limit.

        Agents that would have acted next bootstrap from their next values, and those that have just acted and now
        wait from their last ones. The open decisions of the other waiting agents are lost.
        """
        if not self.pos:
            self._carried = None
            self._timing.has_died = None
            return
        last = {name: array[self.pos - 1] for name, array in self.arrays.items()}
        goes_on = ~(last[TERMINATED] | last[TRUNCATED])
        cut_off = [(last[ACTING] & goes_on, last)]
        if self.last_outcome is not None:
            cut_off.append((self.last_outcome[ACTING] & goes_on, last | values_of(self.last_outcome)))
        for agents, values in cut_off:
            last[TRUNCATED] |= agents
            for names in self.reward_names:
                last[names.final][agents] = values[names.values][agents]
        last[CONTINUES][:] = False
        self.last_outcome = None

    def finish(self, values_of: ValuesOf, gamma: float, gae_lambda: float) -> Sequences:
        """Empty the full rollout, and return the sequences that hold a complete decision, with their advantages."""
        arrays = self.arrays
        acts_next = np.zeros_like(arrays[ACTING][-1])
        following = {names.values: np.zeros(acts_next.shape, np.float32) for names in self.reward_names}
        if self.last_outcome is None:
            self.break_episodes(values_of)
        else:
            acts_next = self.last_outcome[ACTING]
            following |= values_of(self.last_outcome)
        ends = arrays[TERMINATED] | arrays[TRUNCATED]
        next_values = {}
        for names in self.reward_names:
            later = np.concatenate([arrays[names.values][1:], following[names.values][None]])
            next_values[names] = np.where(ends, arrays[names.final], later)

        is_settled = acts_next | arrays[TRUNCATED][-1] | (ends[-1] & ~arrays[CONTINUES][-1, :, None])
        if arrays[ACTING].all() and is_settled.all() and self._carried is None:
            # The short cut for simultaneous envs, where each transition is one step.
            self._timing.has_died = None
            for names, values in next_values.items():
                arrays[names.advantages] = generalized_advantages(
                    arrays[names.rewards], arrays[names.values], values, ends, gamma, gae_lambda
                )
            sequences = self._sequences(arrays)
        else:
            sequences = self._finish_decisions(acts_next, next_values, gamma, gae_lambda)

        if self._leftover is not None:
            sequences = sequences.joined(self._leftover)
        self._leftover = None
        self.store.clear()
        self._rnn_states.clear()
        return sequences

    def _finish_decisions(
        self, acts_next: np.ndarray, next_values: dict[RewardNames, np.ndarray], gamma: float, gae_lambda: float
    ) -> Sequences:
        """Where agents wait or die. Decisions of earlier rollouts may be completed, and others left open."""
        arrays = self.arrays
        carried = self._carried
        linked = DecisionAdvantages(arrays, acts_next, self.reward_names, self.sequence_length, carried, self._timing)
        columns, completed = linked.estimate(next_values, gamma, gae_lambda)
        sequences = self._sequences(arrays | columns)
        self._carried = linked.left_open(sequences)

        acting = arrays[ACTING]
        if completed is None and np.array_equal(columns[LOSS_MASK], acting) and acting.any(axis=2).all():
            del sequences.steps[LOSS_MASK]
            return sequences
        sequences = sequences.take(np.flatnonzero(sequences.steps[LOSS_MASK].any(axis=(1, 2))))
        return sequences if completed is None else sequences.joined(completed)

    def _sequences(self, arrays: Arrays) -> Sequences:
        """From ``[steps, envs, ...]`` columns. Sequence ``i * n_envs + j`` is the ``i``-th of env ``j``."""
        columns = {name: array for name, array in arrays.items() if name not in self._outcome_names}
        if self._is_recurrent:
            # An LSTM is reset once its episode or its own agent has ended.
            has_ended = arrays[TERMINATED] | arrays[TRUNCATED] | ~arrays[CONTINUES][..., None]
            columns[LIFE_STARTS] = np.concatenate([np.zeros_like(has_ended[:1]), has_ended[:-1]])
        length = self.sequence_length
        n_missing = -self.n_steps % length
        steps = {}
        for name, array in columns.items():
            if n_missing:  # Nobody acts in the last sequences' padding.
                array = np.concatenate([array, np.zeros((n_missing, *array.shape[1:]), array.dtype)])
            by_sequence = array.reshape(len(array) // length, length, *array.shape[1:]).swapaxes(1, 2)
            steps[name] = by_sequence.reshape(self._rnn_states.capacity, length, *array.shape[2:])
        return Sequences(steps, dict(self._rnn_states.arrays))

    def get_state(self) -> dict[str, Any]:
        carried = self._carried
        return {
            "arrays": {name: array[: self.pos] for name, array in self.arrays.items()},
            "rnn_states": self._rnn_states.state_dict()["arrays"],
            "sequence_length": self.sequence_length,
            "declared": list(self.declared),
            "last_outcome": self.last_outcome if self.pos else None,
            "leftover": None if self._leftover is None else self._leftover._asdict(),
            "carried": None if carried is None else {name: part._asdict() for name, part in carried._asdict().items()},
            "timing": self._timing.state_dict(),
        }

    def resume(self, state: Mapping[str, Any], values_of: ValuesOf, gamma: float, gae_lambda: float) -> None:
        """Go on from a saved part of a rollout. If it has another shape, it is finished, and joins the next update.

        If its columns do not fit, this raises a ``ValueError``, and the buffer must not be used.
        """
        pos, n_envs = state["arrays"][DONES].shape
        if state["declared"] != list(self.declared):
            if pos or state["leftover"] or state["carried"]:
                raise ValueError(f"its declared columns are {state['declared']}, and not {list(self.declared)}")
            return
        length = state["sequence_length"]
        is_cut_alike = length == self.sequence_length or pos <= min(length, self.sequence_length)
        if n_envs == self.n_envs and pos <= self.n_steps and is_cut_alike:
            self._set_state(state)
        elif pos:
            shorter = RolloutBuffer(pos, n_envs, length, *self._layout)
            shorter._set_state(state)
            shorter.break_episodes(values_of)
            self._leftover = shorter.finish(values_of, gamma, gae_lambda)
        elif state["leftover"]:
            self._leftover = Sequences(**state["leftover"])
        self._timing.rewards_after_done |= state["timing"]["rewards_after_done"]

    def _set_state(self, state: Mapping[str, Any]) -> None:
        rows = {name: a.reshape(math.prod(a.shape[:2]), *a.shape[2:]) for name, a in state["arrays"].items()}
        self._add_missing_columns(rows)
        self.store.load_state_dict({"arrays": rows, "position": 0})
        if self._is_recurrent:
            self._rnn_states.load_state_dict({"arrays": state["rnn_states"], "position": 0})
        self.store.arrays[N_ENVS][:] = self.n_envs
        self.last_outcome = state["last_outcome"]
        self._leftover = Sequences(**state["leftover"]) if state["leftover"] else None
        carried = state["carried"]
        if carried:
            self._carried = CarriedDecisions(Decisions(**carried["decisions"]), Sequences(**carried["sequences"]))
        self._timing.load_state_dict(state["timing"])
