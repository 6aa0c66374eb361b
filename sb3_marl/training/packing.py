"""Decides whether a model's updates get packed batches, which hold only the agents that are alive."""

from collections.abc import Callable

from sb3_marl.buffers.sequences import Sequences
from sb3_marl.policies.base import MultiAgentPolicy
from sb3_marl.spaces.packed import PackedRoster
from sb3_marl.utils.declines import Declines

#: Below this many agents, packing costs more than it saves.
FEWEST_PACKED_AGENTS = 32


class Packing:
    """One model's choice. With many agents, each reason against packing is logged once."""

    def __init__(self, algorithm_name: str) -> None:
        #: The narrowest packed roster, or None if batches keep a row for every agent.
        self.narrowest: PackedRoster | None = None
        self._algorithm_name = algorithm_name
        self._declines = Declines()

    def decide(self, policy: MultiAgentPolicy, why_not_packed: Callable[[], str | None]) -> PackedRoster | None:
        """Set and return ``narrowest``, for the networks and the settings as they are now."""
        if len(policy.roster) < FEWEST_PACKED_AGENTS:
            return None
        reason = why_not_packed() or policy.why_not_packed()
        if reason is None:
            # A compiled update recognises the object that it has seen.
            self.narrowest = self.narrowest or PackedRoster(policy.roster, policy.sharing.actors)
            reason = None if self.narrowest.is_worth_it else "its groups are too small"
        if reason is not None:
            self.narrowest = None
            self._decline(reason)
        return self.narrowest

    def roster_for(self, sequences: Sequences) -> PackedRoster | None:
        """The packed roster for a rollout, if so few agents take part in each sequence that packing saves time."""
        assert self.narrowest is not None
        widths = self.narrowest.widths_for(sequences.takes_part())
        # Each width is a graph of its own to a compiled update, so they are rounded up, by a quarter at most.
        packed = self.narrowest.with_widths([width + -width % 2 ** max(width.bit_length() - 3, 0) for width in widths])
        if packed.is_worth_it:
            return packed
        self._decline("more than half of them take part in one sequence of steps")
        return None

    def _decline(self, reason: str) -> None:
        self._declines.log(f"{self._algorithm_name} does not pack its agents, because {reason}.")
