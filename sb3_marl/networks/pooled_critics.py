"""Critics whose cost grows linearly with the roster: each agent is embedded once, and the embeddings are averaged."""

from collections.abc import Sequence

import torch as th

from sb3_marl.networks.critics import Critics
from sb3_marl.networks.layers import LayerStyle, MemberBias, StackedLayers, StackedLinear, uniform_parameter
from sb3_marl.networks.stacks import EncoderFactory, StackNetwork, index_buffer, join, take_rows
from sb3_marl.spaces.groups import CriticScope, Group, Stack, make_stacks
from sb3_marl.spaces.roster import Roster
from sb3_marl.spaces.tensors import Observations


class PooledStack(StackNetwork):
    """The first half of the hidden layers embeds an agent. The rest reads that beside the others' mean embedding."""

    def __init__(
        self,
        stack: Stack,
        hidden: Sequence[int],
        encoder_factory: EncoderFactory,
        style: LayerStyle,
        with_actions: bool,
    ) -> None:
        super().__init__(stack, encoder_factory, style)
        n_inputs = self.n_features + encoder_factory.action_width(self.block) if with_actions else self.n_features
        middle = len(hidden) // 2
        embedding = hidden[:middle]
        head = [*hidden[middle:], 1]
        self.first = StackedLinear(self.n_slots, n_inputs, embedding[0], hidden=True)
        self.member = MemberBias(self.n_slots, self.n_members, embedding[0], n_inputs) if self.n_members > 1 else None
        self.embedder = StackedLayers(self.n_slots, embedding, style, ends_hidden=True)
        self.own = StackedLinear(self.n_slots, embedding[-1], head[0], hidden=True, fan_in=2 * embedding[-1])
        self.others_weight = uniform_parameter(
            self.n_slots, head[0], embedding[-1], fan_in=2 * embedding[-1], hidden=True
        )
        self.rest = StackedLayers(self.n_slots, head, style)

    def embed(
        self,
        features: th.Tensor,
        actions: list[th.Tensor],
        observations: Observations,
        batch_norm_mask: th.Tensor | None = None,
    ) -> th.Tensor:
        """Each agent's embedding of its own features and action: ``[slots, embedding, members * batch]``."""
        inputs = [features, self.select(actions[self.block.index])] if actions else [features]
        hidden = self.first(join([self.fold(part) for part in inputs], dim=1))
        if self.member is not None:
            hidden = self.member(hidden, features.shape[2], self.members_in(observations))
        return self.embedder(hidden, batch_norm_mask)

    def value(self, own: th.Tensor, others: th.Tensor, batch_norm_mask: th.Tensor | None = None) -> th.Tensor:
        """``[agents, 1, batch]`` values.

        :param own: the result of ``embed``.
        :param others: the mean embedding of each agent's others, ``[all agents, embedding, batch]``.
        """
        hidden = th.baddbmm(self.own(own), self.others_weight, self.fold(self.select(others[self.block.rows])))
        return self.unfold(self.rest(hidden, batch_norm_mask))


class PooledCritics(Critics[PooledStack]):
    """An agent is embedded by its own critic, and every critic that sees it reads, and trains, that embedding."""

    #: A pool is a distinct scope of several agents. Its embeddings are summed once, for all who see it.
    pool_of_agent: th.Tensor
    sees_others: th.Tensor

    def __init__(
        self,
        roster: Roster,
        groups: Sequence[Group],
        scopes: Sequence[CriticScope],
        hidden: Sequence[int],
        encoder_factory: EncoderFactory,
        style: LayerStyle,
        with_actions: bool = True,
    ) -> None:
        if any(scope.uses_state for scope in scopes):
            raise ValueError(
                "pooled_critic embeds agents' observations, so it cannot use critic_scope='state'. Use 'all'."
            )
        if len(hidden) < 2:
            raise ValueError("pooled_critic needs a critic with at least two hidden layers. Lengthen net_arch.")
        stacks = make_stacks(roster, groups)
        super().__init__(roster, [PooledStack(stack, hidden, encoder_factory, style, with_actions) for stack in stacks])
        self._encoder_factory = encoder_factory
        pools = list(dict.fromkeys(scope for scope in scopes if len(scope.agents) > 1)) or [scopes[0]]
        self._n_pools = len(pools)
        for number, pool in enumerate(pools):
            index_buffer(self, f"pool_{number}", pool.agents, len(roster))
        index_buffer(self, "pool_of_agent", [pools.index(scope) if scope in pools else 0 for scope in scopes])
        sees_others = th.tensor([len(scope.agents) > 1 for scope in scopes])
        self.register_buffer("sees_others", sees_others[:, None, None], persistent=False)

    def forward(self, observations: Observations, actions: list[th.Tensor], training: bool = False) -> th.Tensor:
        actions = self._taken(observations, actions)
        masks = [network.batch_norm_mask(observations, training) for network in self.networks]
        embeddings = [
            network.embed(network.features(observations, training), actions, observations, mask)
            for network, mask in zip(self.networks, masks, strict=True)
        ]
        others = self._mean_of_others(embeddings, observations)
        parts = zip(self.networks, embeddings, masks, strict=True)
        return self._values([network.value(embedding, others, mask) for network, embedding, mask in parts])

    def with_own_actions(self, observations: Observations, actions: list[th.Tensor], own: list[th.Tensor]) -> th.Tensor:
        actions = self._taken(observations, actions)
        own = self._encoder_factory.described(observations, own)
        with th.no_grad():
            features = [(network, network.features(observations)) for network in self.networks]
            embeddings = [network.embed(seen, actions, observations) for network, seen in features]
            others = self._mean_of_others(embeddings, observations)
        values = [network.value(network.embed(seen, own, observations), others) for network, seen in features]
        return self._values(values)

    def _taken(self, observations: Observations, actions: list[th.Tensor]) -> list[th.Tensor]:
        """The actions as a critic reads them. An agent that waits for its turn has none."""
        actions = self._encoder_factory.described(observations, actions)
        if observations.all_acting:
            return actions
        by_block = zip(self.roster.blocks, actions, strict=False)
        return [action * observations.acting[block.rows, None] for block, action in by_block]

    def _mean_of_others(self, embeddings: list[th.Tensor], observations: Observations) -> th.Tensor:
        """For each agent, the mean over the others in its scope that are alive; 0 if there are none."""
        alive = observations.alive[:, None]
        by_stack = [network.unfold(folded) for network, folded in zip(self.networks, embeddings, strict=True)]
        by_agent = join(self.by_block(by_stack))
        if not observations.all_acting:
            by_agent = by_agent * alive
        n_others = self._scope_sums(alive) - alive
        return (self._scope_sums(by_agent) - by_agent) * (self.sees_others / n_others.clamp(min=1))

    def _scope_sums(self, values: th.Tensor) -> th.Tensor:
        """For each agent, the sum over its pool. With a single pool, that is one row for all."""
        sums = [take_rows(values, self._buffers[f"pool_{n}"]).sum(0, keepdim=True) for n in range(self._n_pools)]
        return sums[0] if self._n_pools == 1 else th.cat(sums)[self.pool_of_agent]
