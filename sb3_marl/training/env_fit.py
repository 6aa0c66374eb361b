"""Refuses an env that a model cannot act or train in."""

from sb3_marl.policies.base import MultiAgentPolicy
from sb3_marl.spaces.roster import Roster


def check_agents(policy: MultiAgentPolicy, roster: Roster) -> None:
    difference = policy.roster.difference(roster)
    if difference is not None:
        raise ValueError(f"The env does not fit this model: {difference}. {policy.roster.how_to_fit}")


def check_state(policy: MultiAgentPolicy, roster: Roster) -> None:
    """Only training needs the env's state, and only if the critics read it."""
    if not policy.sharing.uses_state:
        return
    if policy.roster.state_is_others and not roster.state_is_others:
        raise ValueError(
            "This model was one side of a League or of MixedTeams, and its critics read the other sides' "
            "observations. Load and train that contest, or take over the actors alone with load_agent."
        )
    if roster.state_size != policy.roster.state_size:
        raise ValueError(
            f"The critics read a state of {policy.roster.state_size} numbers, but this env's state() has "
            f"{roster.state_size}. Use an env with the same state."
        )
