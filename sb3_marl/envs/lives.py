"""Who acts next, also in an env whose agents stay in ``env.agents`` when they die."""

from collections.abc import Callable, Collection

from sb3_marl.spaces.roster import AgentID


class Lives:
    """Follows one episode.

    PettingZoo removes an agent from ``env.agents`` when it is terminated or truncated. Game engines keep it listed,
    for one of two reasons, and only the steps that follow tell which::

        reported as ended    no   YES  no   no         no   YES  YES  YES  no
        acts next            yes  yes  yes  yes        yes  yes  no   no   yes
                             it respawns at once       it lies dead for a while

    So an agent's first report begins a new life, and a second in a row means that it lies dead. Once a life has
    begun at once and gone on, the env is known to be of the first kind, and a second report is just another death.
    """

    def __init__(self, listed: list[AgentID]) -> None:
        #: The agents whose actions are chosen and learned from.
        self.acting = listed
        #: The other agents in ``env.agents``.
        self.dead: list[AgentID] = []
        self._just_respawned: set[AgentID] = set()
        self._respawns_at_once = False

    def advance(self, listed: list[AgentID], ended: Collection[AgentID], can_act: Callable[[AgentID], bool]) -> None:
        """Take in a step.

        :param listed: ``env.agents`` after the step.
        :param ended: the agents that the step reported as terminated or truncated.
        :param can_act: whether the step gave an agent an observation, and left it an allowed action.
        """
        alive = {agent for agent in listed if agent not in ended}
        if not alive:
            # Many envs do not empty ``env.agents`` at the end of an episode.
            self.acting = []
            self.dead = []
            return
        if alive & self._just_respawned:
            self._respawns_at_once = True
        lying_dead = set(self.dead) if self._respawns_at_once else {*self.dead, *self._just_respawned}
        respawned = {agent for agent in listed if agent in ended and agent not in lying_dead and can_act(agent)}
        acting = alive | respawned
        self.acting = [agent for agent in listed if agent in acting]
        self.dead = [agent for agent in listed if agent not in acting]
        self._just_respawned = respawned
