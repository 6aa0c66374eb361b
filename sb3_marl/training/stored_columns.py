"""What an algorithm may say about the steps that it stores: columns of its own, and whether they may be packed."""

import re
from collections.abc import Mapping

import numpy as np

from sb3_marl.buffers.batches import AgentColumn
from sb3_marl.buffers.store import Arrays
from sb3_marl.envs.transition import Transition
from sb3_marl.spaces.packed import PackedRoster
from sb3_marl.training.algorithm import MultiAgentAlgorithm
from sb3_marl.utils.declines import Declines

#: Below this many agents, packing costs more than it saves.
FEWEST_PACKED_AGENTS = 32
#: The buffers and the batches use these themselves.
_TAKEN_NAMES = re.compile(
    "actions|rewards|terminated|truncated|dones|continues|n_envs|next_step|lstm_states|priorities|segments|rows|values|"
    "final_.*values|log_probs|.*advantages|returns|loss_mask|life_starts|successors|trace_weights|value_bounds|"
    "return_bounds|bound_weights"
)


class StoringAlgorithm(MultiAgentAlgorithm):
    """The part that the off-policy and the on-policy base have in common."""

    def declare_columns(self) -> Mapping[str, AgentColumn]:
        """Further columns to store at each step, by name. Updates find them in ``batch.columns``.

        Their entries come from ``read_columns``, unless ``policy.act`` gives an extra of that name. It is not asked
        during an off-policy warm-up.
        """
        return {}

    def read_columns(self, transition: Transition) -> Mapping[str, np.ndarray]:
        """The ``[envs, agents, ...]`` entries of declared columns for one step, such as costs from its infos."""
        return {}

    def why_not_packed(self) -> str | None:
        """A reason why each agent must keep its own row in a batch, or None if updates may take packed batches."""
        return None

    def _init_parts(self) -> None:
        #: What ``act`` chose last, with continuous values in [-1, 1], the policy's extras, and the LSTMs' next state.
        self._scaled_actions = np.zeros(0, np.float32)
        self._policy_extras: Arrays = {}
        self._next_rnn_state: tuple[np.ndarray, ...] = ()
        self._packing_declines = Declines()

    def _checked_columns(self) -> dict[str, AgentColumn]:
        columns = dict(self.declare_columns())
        for name, column in columns.items():
            if _TAKEN_NAMES.fullmatch(name) or not name.isidentifier():
                raise ValueError(f"{name!r} cannot name a column. Choose an identifier that the library does not use.")
            if not isinstance(column, AgentColumn) or (column.is_reward and column != AgentColumn(is_reward=True)):
                raise ValueError(f"Column {name!r} must be an AgentColumn, and a reward one float32, not {column!r}.")
        return columns

    def _column_entries(self, columns: Mapping[str, AgentColumn], transition: Transition, extras: Arrays) -> Arrays:
        given = {**self.read_columns(transition), **extras}
        entries: Arrays = {}
        for name, column in columns.items():
            shape = (*transition.step.rewards.shape, *column.shape)
            if name not in given or np.shape(given[name]) != shape:
                found = f"it has the shape {np.shape(given[name])}" if name in given else "it is missing"
                raise ValueError(f"read_columns must give {name!r} as an array of the shape {shape}, but {found}.")
            entries[name] = np.asarray(given[name], column.dtype)
            if not np.isfinite(entries[name]).all():
                raise ValueError(f"The column {name!r} got NaN or infinity. Check what read_columns gives.")
        return entries

    def _narrowest_packing(self) -> PackedRoster | None:
        """None if this model's batches keep a row for every agent. With many agents, the reason is logged once."""
        if len(self.roster.agents) < FEWEST_PACKED_AGENTS:
            return None
        reason = self.why_not_packed() or self.policy.why_not_packed()
        if reason is None:
            packed = PackedRoster(self.roster, self.policy.sharing.actors)
            if packed.is_worth_it:
                return packed
            reason = "its groups are too small"
        self._decline_packing(reason)
        return None

    def _decline_packing(self, reason: str) -> None:
        self._packing_declines.log(f"{self.algorithm_name} does not pack its agents, because {reason}.")
