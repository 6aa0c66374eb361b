"""Critics whose cost grows linearly with the roster: each agent is embedded once, and the embeddings are averaged."""

from collections.abc import Sequence

import torch as th

from sb3_marl.networks.critics import Critics
from sb3_marl.networks.layers import (
    LayerStyle,
    MemberBias,
    StackedLayers,
    StackedLinear,
    index_buffer,
    join,
    uniform_parameter,
)
from sb3_marl.networks.mlps import AddedProduct, Layers, run_mlp
from sb3_marl.networks.stacks import Encoded, EncoderFactory, StackNetwork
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
        n_inputs = self.n_features + self.action_reader.width if with_actions else self.n_features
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
        self, features: th.Tensor, actions: list[th.Tensor], observations: Observations, training: bool = False
    ) -> th.Tensor:
        """Each agent's embedding of its own features and action: ``[slots, embedding, members * batch]``."""
        batch_norm_mask, members = self.sample_labels(observations, training)
        inputs = [features, self.select(actions[self.block.index], observations)] if actions else [features]
        folded = join([self.fold(part) for part in inputs], dim=1)
        return run_mlp([self.first, self.member, self.embedder], folded, features.shape[2], batch_norm_mask, members)

    def forward(
        self, own: th.Tensor, others: th.Tensor, observations: Observations, training: bool = False
    ) -> th.Tensor:
        """``[agents, 1, batch]`` values.

        :param own: the result of ``embed``.
        :param others: the mean embedding of each agent's others, ``[all agents, embedding, batch]``.
        """
        batch_norm_mask, _ = self.sample_labels(observations, training)
        folded = self.fold(self.select_from_all(others, observations))
        layers: Layers = [self.own, AddedProduct(self.others_weight, folded), self.rest]
        values = run_mlp(layers, own, batch_norm_mask=batch_norm_mask)
        return self.unfold(values, others.shape[2])


class PooledCritics(Critics[PooledStack]):
    """An agent is embedded by its own critic, and every critic that sees it reads, and trains, that embedding."""

    #: A pool is a distinct scope of several agents. Its embeddings are summed once, for all who see it.
    pool_of_agent: th.Tensor
    #: ``[all agents, pools]``: 1 for the pools that an agent is in.
    is_in_pool: th.Tensor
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
        if not with_actions:
            encoder_factory = encoder_factory._replace(picks={})
        stacks = make_stacks(roster, groups)
        super().__init__(roster, [PooledStack(stack, hidden, encoder_factory, style, with_actions) for stack in stacks])
        self._has_picks = bool(encoder_factory.picks)
        pools = list(dict.fromkeys(scope for scope in scopes if len(scope.agents) > 1)) or [scopes[0]]
        is_in_pool = th.zeros(len(roster), len(pools))
        for number, pool in enumerate(pools):
            is_in_pool[list(pool.agents), number] = 1
        self.register_buffer("is_in_pool", is_in_pool, persistent=False)
        self._is_one_pool = len(pools) == 1 and len(pools[0].agents) == len(roster)
        index_buffer(self, "pool_of_agent", [pools.index(scope) if scope in pools else 0 for scope in scopes])
        sees_others = th.tensor([len(scope.agents) > 1 for scope in scopes])
        self.register_buffer("sees_others", sees_others[:, None, None], persistent=False)

    def forward(
        self,
        observations: Observations,
        actions: list[th.Tensor],
        training: bool = False,
        encoded: Sequence[Encoded] | None = None,
    ) -> th.Tensor:
        encoded = encoded or self.encode(observations, training)
        actions = self._taken(observations, actions, encoded)
        by_stack = zip(self.networks, encoded, strict=True)
        embeddings = [network.embed(part.features, actions, observations, training) for network, part in by_stack]
        others = self._mean_of_others(embeddings, observations)
        return self._values(embeddings, others, observations, training)

    def with_own_actions(self, observations: Observations, actions: list[th.Tensor], own: list[th.Tensor]) -> th.Tensor:
        with th.no_grad():
            encoded = self.encode(observations)
            actions = self._taken(observations, actions, encoded)
            by_stack = list(zip(self.networks, encoded, strict=True))
            embeddings = [network.embed(part.features, actions, observations) for network, part in by_stack]
            others = self._mean_of_others(embeddings, observations)
        own = self._with_picked(observations, own, encoded)
        own_embeddings = [network.embed(part.features, own, observations) for network, part in by_stack]
        return self._values(own_embeddings, others, observations, training=False)

    def _values(
        self, embeddings: list[th.Tensor], others: th.Tensor, observations: Observations, training: bool
    ) -> th.Tensor:
        by_stack = zip(self.networks, embeddings, strict=True)
        values = [network(own, others, observations, training) for network, own in by_stack]
        return join(self.by_block(values, observations)).squeeze(1)

    def _mean_of_others(self, embeddings: list[th.Tensor], observations: Observations) -> th.Tensor:
        """For each agent, the mean over the others in its scope that are alive; 0 if there are none."""
        alive = observations.alive[:, None]
        by_stack = zip(self.networks, embeddings, strict=True)
        unfolded = [network.unfold(folded, alive.shape[2]) for network, folded in by_stack]
        by_agent = join(self.by_block(unfolded, observations))
        if not observations.all_acting:
            by_agent = by_agent * alive
        n_others = self._pool_sums(alive, observations) - alive
        shares = observations.for_rows(self.sees_others) / n_others.clamp(min=1)
        return (self._pool_sums(by_agent, observations) - by_agent) * shares

    def _pool_sums(self, values: th.Tensor, observations: Observations) -> th.Tensor:
        """For each agent, the sum over its pool. If everyone is in one pool, that is one row for all."""
        if self._is_one_pool:
            return values.sum(0, keepdim=True)
        sums = observations.for_rows(self.is_in_pool).T @ values.flatten(1)
        return sums.unflatten(1, values.shape[1:])[observations.for_rows(self.pool_of_agent)]
