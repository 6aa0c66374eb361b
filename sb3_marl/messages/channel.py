"""Who hears whom: a policy's sides, the links that its observations name, and the messages that get lost."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch as th

from sb3_marl.messages.actors import TalkingActors
from sb3_marl.messages.muting import imposed_loss_rate
from sb3_marl.messages.normalizer import SpeakersNormalizer
from sb3_marl.networks.layers import join
from sb3_marl.spaces.groups import Group, Groups, Sharing, partition
from sb3_marl.spaces.neighbors import check_neighbors, flag_columns, without_neighbors
from sb3_marl.spaces.roster import AgentID, Roster
from sb3_marl.spaces.tensors import MessageLinks, Observations
from sb3_marl.utils.validation import listing

#: The extra that tells a rollout's updates which messages its steps have lost.
MESSAGE_DRAWS = "message_draws"


class Channel:
    """A policy's part for messages. It has no weights: those are in the actors that it builds."""

    def __init__(
        self, roster: Roster, sharing: Sharing, size: int, n_rounds: int, loss_rate: float, groups: Groups | None
    ) -> None:
        check_neighbors(roster)
        self.roster = roster
        self.size = size
        self.n_rounds = n_rounds
        self.loss_rate = loss_rate
        self.sides = _default_sides(sharing) if groups is None else partition(roster, groups, "message_groups")
        self.has_named_sides = groups is not None
        #: The roster without the flags of neighbours, for which the networks are built.
        self.network_roster = without_neighbors(roster)
        self.reads_neighbors = self.network_roster is not roster
        if len(self.network_roster.blocks) != len(roster.blocks):
            raise ValueError("Some agents have 'neighbors', and others with the same spaces do not. Give it to all.")

        #: For each block, the columns of its vector that the networks read.
        self._feature_columns = []
        #: For each block, the column of each agent's flag in the latest frame, or None if it hears all.
        self._flag_columns = []
        places = roster.places_in_env(roster.agents)
        for block in roster.blocks:
            flags = flag_columns(block.observation)
            self._feature_columns.append(np.setdiff1d(np.arange(block.observation.size), flags))
            self._flag_columns.append(flags[-1, places] if flags.size else None)
        self._has_warned = False

    @classmethod
    def from_options(cls, roster: Roster, sharing: Sharing, options: Mapping[str, Any]) -> Self | None:
        """:param options: the ``policy_kwargs``. Without a ``message_size`` there is no channel."""
        if options["message_size"] is None:
            return None
        return cls(
            roster,
            sharing,
            size=options["message_size"],
            n_rounds=options["message_rounds"],
            loss_rate=options["message_loss"],
            groups=options["message_groups"],
        )

    def make_actors(self, *arguments: Any) -> TalkingActors:
        """:param arguments: those of ``Actors``."""
        return TalkingActors(*arguments, message_size=self.size, n_rounds=self.n_rounds, sides=self.sides)

    def make_normalizer(self, *arguments: Any) -> SpeakersNormalizer:
        """:param arguments: those of ``ObservationNormalizer``."""
        return SpeakersNormalizer(*arguments, columns=self._feature_columns if self.reads_neighbors else None)

    def side_of(self, agent: AgentID) -> Group:
        return next(side for side in self.sides if self.roster.index[agent] in side)

    def read(self, observations: Observations) -> Observations:
        """Raw observations in the layout of ``network_roster``, with their flags turned into links."""
        if not self.reads_neighbors:
            return observations
        features = []
        hears = []
        for vectors, own_columns, flags in zip(
            observations.vectors, self._feature_columns, self._flag_columns, strict=True
        ):
            features.append(_columns_of(vectors, own_columns))
            if flags is None:
                hears.append(vectors.new_ones(len(vectors), len(self.roster), vectors.shape[2], dtype=th.bool))
            else:
                hears.append(_columns_of(vectors > 0.5, flags))
        return observations._replace(vectors=features, links=MessageLinks(neighbor_lists(join(hears))))

    def lossy(self, observations: Observations, noise: th.Generator | None) -> Observations:
        """The observations, with new random numbers that decide which messages are lost, if any are.

        :param noise: a model's generator while it trains. Without one, the rate is that of ``losing_messages``.
        """
        rate = imposed_loss_rate.get() if noise is None else self.loss_rate
        if not rate:
            return observations
        acting = observations.acting
        if rate == 1:
            return with_draws(observations, th.zeros_like(acting), rate)
        return with_draws(observations, th.rand(acting.shape, generator=noise).to(acting.device), rate)

    def unheard(self, present: Collection[AgentID]) -> list[AgentID]:
        """The agents that are not among these, but on the side of one that is."""
        if len(present) == len(self.roster):
            return []
        indices = {self.roster.index[agent] for agent in present}
        sides = [side for side in self.sides if not indices.isdisjoint(side)]
        return [self.roster.agents[index] for side in sides for index in side if index not in indices]

    def warn_of_unheard(
        self,
        asked: Collection[AgentID],
        fleet: "Channel | None" = None,
        env_ids: Mapping[AgentID, AgentID] | None = None,
    ) -> None:
        """Say once that ``predict`` has been given only some agents of a side.

        :param fleet: the channel of a copy of the actors, if the call is about other agents than this one's.
        :param env_ids: the ids that the user knows the agents by, if those are others.
        """
        missing = [] if self._has_warned else (fleet or self).unheard(asked)
        missing = [env_ids[agent] for agent in missing] if env_ids else missing
        if missing:
            self._has_warned = True
            warnings.warn(
                f"These agents exchange messages, and hear only those in the same call, which lacks "
                f"{listing(missing)}. That is right for agents that have left the episode. Pass the observations "
                "of all others together, or use export_team to run each agent on its own.",
                stacklevel=5,
            )


def warn_of_lone_agents(channels: Sequence[Channel | None]) -> None:
    """Say if nobody in a run hears anybody, or if the default sides have left an agent alone.

    :param channels: those of all models that train together.
    """
    talking = list(filter(None, channels))
    if talking and all(len(side) == 1 for channel in talking for side in channel.sides):
        warnings.warn(
            "message_size has no effect, since every agent is alone on its side. Name the agents that should hear each "
            "other with policy_kwargs={'message_groups': ...}, or with a league's sides.",
            stacklevel=1,
        )
        return
    for channel in talking:
        lone = [channel.roster.agents[side[0]] for side in channel.sides if len(side) == 1]
        if lone and len(channel.sides) > 1 and not channel.has_named_sides:
            warnings.warn(
                f"No messages pass to or from {listing(lone)}, since critic_scope makes teams of the other roles. If "
                "all should hear each other, pass policy_kwargs={'message_groups': 'shared'}. If not, pass 'by_role'.",
                stacklevel=1,
            )


def draws_of(observations: Observations) -> th.Tensor:
    """The extra ``MESSAGE_DRAWS`` of a step."""
    links = observations.links
    return th.zeros_like(observations.acting) if links is None or links.draws is None else links.draws


def with_draws(observations: Observations, draws: th.Tensor, loss_rate: float) -> Observations:
    links = observations.links or MessageLinks()
    return observations._replace(links=links._replace(draws=draws, loss_rate=loss_rate))


def neighbor_lists(hears: th.Tensor) -> th.Tensor:
    """From ``[agents, agents, batch]`` flags to ``[agents, links, batch]`` indices, padded with the agent's own."""
    n_agents, _, batch_size = hears.shape
    listeners, senders, samples = hears.nonzero(as_tuple=True)
    # One list for each listener and sample. A link's place there is its number, less that of the list's first link.
    lists, order = (listeners * batch_size + samples).sort(stable=True)
    lengths = lists.bincount(minlength=max(n_agents * batch_size, 1))
    places = th.arange(len(lists), device=hears.device) - (lengths.cumsum(0) - lengths)[lists]
    # Powers of two keep the shapes few, which a compiled update needs.
    n_links = min(1 << max(int(lengths.max()) - 1, 0).bit_length(), n_agents)
    neighbors = th.arange(n_agents, device=hears.device)[:, None, None].repeat(1, n_links, batch_size)
    neighbors[listeners[order], places, samples[order]] = senders[order]
    return neighbors


def _columns_of(vectors: th.Tensor, columns: np.ndarray) -> th.Tensor:
    return vectors.index_select(1, th.as_tensor(columns, device=vectors.device))


def _default_sides(sharing: Sharing) -> Sequence[Group]:
    """All agents are one side, except where ``critic_scope="role"`` has made a team of a role."""
    n_agents = len(sharing.scopes)
    sides: dict[int | None, list[int]] = {}
    for index, scope in enumerate(sharing.scopes):
        is_own_team = 1 < len(scope.agents) < n_agents
        sides.setdefault(scope.agents[0] if is_own_team else None, []).append(index)
    return [tuple(side) for side in sides.values()]
