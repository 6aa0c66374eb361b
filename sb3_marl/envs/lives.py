"""Tracks which agents act next, which wait, and which have terminated or been truncated."""

from collections.abc import Callable, Collection, Mapping
from enum import Enum, auto

from sb3_marl.spaces.roster import AgentID


class Ending(Enum):
    TERMINATED = auto()
    TRUNCATED = auto()


class Lives:
    """The agents' lives in one episode. A life lasts until a termination or a truncation, and an agent may respawn.

    An agent that leaves ``env.agents`` without being reported as terminated or truncated is waiting.

    PettingZoo removes an agent from ``env.agents`` when it is reported. Game engines keep it listed, for one of two
    reasons, and only the steps that follow tell which::

        reported as ended    no   YES  no   no         no   YES  YES  YES  no
        acts next            yes  yes  yes  yes        yes  yes  no   no   yes
                             it respawns at once       it lies dead for a while

    So an agent's first report begins a new life, and a second in a row means that it lies dead. Once a life has
    begun at once and gone on, the env is known to be of the first kind, and a second report is just another death.

    :param lists_the_dead: False if everyone in ``env.agents`` is known to act, whatever has been reported.
    """

    def __init__(self, listed: list[AgentID], lists_the_dead: bool = True) -> None:
        self._lists_the_dead = lists_the_dead
        #: The agents whose actions are chosen and learned from.
        self.acting = listed
        #: The other agents in ``env.agents``.
        self.dead: list[AgentID] = []
        #: The agents that are alive without acting, each with whether it has had an observation since it last acted.
        self.waiting: dict[AgentID, bool] = {}
        self._ever_reported: set[AgentID] = set()
        self._just_respawned: set[AgentID] = set()
        self._respawns_at_once = False

    def admit(self, observers: Collection[AgentID], players: Collection[AgentID]) -> None:
        """Let agents wait that have not moved yet.

        :param players: the agents that are known to be alive, whether or not they have an observation.
        """
        if not self.acting:
            return
        for agent in players:
            if agent not in self.acting:
                self.waiting.setdefault(agent, False)
        for agent in observers:
            if agent not in self.acting and agent not in self._ever_reported:
                self.waiting[agent] = True

    def advance(
        self,
        listed: list[AgentID],
        reports: Mapping[AgentID, Ending],
        observers: Collection[AgentID],
        has_legal_action: Callable[[AgentID], bool],
    ) -> dict[AgentID, Ending]:
        """Take in a step, and return the lives that it has ended.

        :param listed: ``env.agents`` after the step.
        :param reports: the agents that the step reported as terminated or truncated.
        :param observers: the agents that the step gave an observation.
        """
        were_alive = [*self.acting, *self.waiting]
        endings = {agent: reports[agent] for agent in were_alive if agent in reports}
        self._ever_reported.update(reports)
        self._choose_acting(listed, reports, lambda agent: agent in observers and has_legal_action(agent))
        acting = set(self.acting)
        self.waiting = {
            agent: agent in observers or self.waiting.get(agent, False)
            for agent in were_alive
            if agent not in acting and agent not in endings
        }
        if not acting:
            # An env that stops without reporting anyone is taken to have run out of time.
            timed_out = not endings or Ending.TRUNCATED in endings.values()
            for agent, has_observed in self.waiting.items():
                # A value can only be bootstrapped from an observation that is newer than the last action.
                endings[agent] = Ending.TRUNCATED if timed_out and has_observed else Ending.TERMINATED
            self.waiting = {}
        return endings

    def _choose_acting(
        self, listed: list[AgentID], ended: Collection[AgentID], can_act: Callable[[AgentID], bool]
    ) -> None:
        alive = {agent for agent in listed if agent not in ended or not self._lists_the_dead}
        if not alive:
            # Many envs do not empty ``env.agents`` at the end of an episode.
            self.acting = []
            self.dead = []
            return
        if alive & self._just_respawned:
            self._respawns_at_once = True
        lying_dead = set(self.dead) if self._respawns_at_once else {*self.dead, *self._just_respawned}
        respawned = {agent for agent in listed if agent not in alive and agent not in lying_dead and can_act(agent)}
        acting = alive | respawned
        self.acting = [agent for agent in listed if agent in acting]
        self.dead = [agent for agent in listed if agent not in acting]
        self._just_respawned = respawned
