"""What the layers below ``contests/`` know of a league or of mixed teams."""

from typing import Protocol, runtime_checkable

from sb3_marl.spaces.roster import AgentID, Roster
from sb3_marl.training.algorithm import MultiAgentAlgorithm


@runtime_checkable
class Contest(Protocol):
    """A ``League`` or ``MixedTeams``, whose agents are played by the models within it."""

    roster: Roster

    def model_for(self, agent: AgentID) -> tuple[MultiAgentAlgorithm, AgentID]:
        """The model that plays this agent, and the id that the agent has there."""
