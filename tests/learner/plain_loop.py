"""MADDPG as a textbook writes it: a loop over agents, each with modules and an optimiser of torch's own."""

import copy

import torch as th
from torch import nn

from sb3_marl.spaces.groups import group_numbers


class PlainNetwork(nn.Module):
    """Built from one slot's weights. A member's bias becomes a one-hot input."""

    def __init__(self, state):
        super().__init__()
        columns = [state["first.weight"]]
        self.n_members = state["member.bias"].shape[1] if "member.bias" in state else 0
        if self.n_members:
            columns.append(state["member.bias"][..., 0])
        layers = [_filled(nn.Linear(1, 1), th.cat(columns, dim=1), state["first.bias"])]
        for depth in range(sum(name.startswith("rest.linears") for name in state) // 2):
            if (name := f"rest.norms.{depth}") + ".weight" in state:
                scale = state[f"{name}.weight"][:, 0]
                layers.append(_filled(nn.LayerNorm(len(scale)), scale, state[f"{name}.bias"]))
            name = f"rest.linears.{depth}"
            layers += [nn.ReLU(), _filled(nn.Linear(1, 1), state[f"{name}.weight"], state[f"{name}.bias"])]
        self.layers = nn.Sequential(*layers)

    def forward(self, observed, member, actions=()):
        index = [th.eye(self.n_members)[member].expand(len(observed), -1)] if self.n_members else []
        return self.layers(th.cat([observed, *actions, *index], dim=1))


def _filled(layer, weight, bias):
    layer.weight, layer.bias = nn.Parameter(weight.clone()), nn.Parameter(bias[:, 0].clone())
    return layer


def plain_networks(networks_of_agents, groups):
    return [PlainNetwork(networks_of_agents.agent_state(group[0])) for group in groups]


class PlainTeam:
    def __init__(self, model):
        policy = model.policy
        self.model, self.scopes = model, policy.sharing.scopes
        self.groups = {"actor": policy.sharing.actors, "critic": policy.sharing.critics}
        self.online = {
            "actor": plain_networks(policy.actor, self.groups["actor"]),
            "critic": plain_networks(policy.critic[0], self.groups["critic"]),
        }
        self.target = copy.deepcopy(self.online)
        self.optimizers = {
            kind: [policy.optimizer_class(network.parameters(), model.learning_rate) for network in networks]
            for kind, networks in self.online.items()
        }

    def update(self, batch):
        """Returns the critics' and the actors' loss, each summed over groups."""
        now, later, agents = batch.observations, batch.next_observations, range(len(self.scopes))
        replayed = _per_agent(batch.actions)
        with th.no_grad():
            following = [self._actor(self.target, i, later).tanh() for i in agents]
            targets = [
                batch.rewards[i] + batch.discounts[i] * self._q(self.target, i, later, following) for i in agents
            ]
        errors = [(self._q(self.online, i, now, replayed) - targets[i]) ** 2 for i in agents]
        critic_loss = self._descend("critic", errors, now.acting)

        outputs = [self._actor(self.online, i, now) for i in agents]
        others = replayed if self.model.other_actions == "replay" else [out.tanh().detach() for out in outputs]
        losses = [
            self.model.preactivation_penalty * outputs[i].square().mean(1)
            - self._q(self.online, i, now, [*others[:i], outputs[i].tanh(), *others[i + 1 :]])
            for i in agents
        ]
        actor_loss = self._descend("actor", losses, now.acting)

        tau = self.model.tau
        for kind in self.online:
            for online, target in zip(self.online[kind], self.target[kind], strict=True):
                for new, old in zip(online.parameters(), target.parameters(), strict=True):
                    old.data = tau * new.data + (1 - tau) * old.data
        return critic_loss, actor_loss

    def _descend(self, kind, losses, acting):
        total = 0.0
        for group, network, optimizer in zip(self.groups[kind], self.online[kind], self.optimizers[kind], strict=True):
            loss = th.cat([losses[i][acting[i] > 0] for i in group]).mean()
            optimizer.zero_grad()
            loss.backward(inputs=list(network.parameters()))
            if self.model.max_grad_norm:
                nn.utils.clip_grad_norm_(network.parameters(), self.model.max_grad_norm)
            optimizer.step()
            total += loss.item()
        return total

    def _network(self, networks, kind, agent):
        number = group_numbers(self.groups[kind])[agent]
        return networks[kind][number], self.groups[kind][number].index(agent)

    def _actor(self, networks, agent, observations):
        network, member = self._network(networks, "actor", agent)
        return network(_per_agent(observations.vectors)[agent], member)

    def _q(self, networks, agent, observations, actions):
        network, member = self._network(networks, "critic", agent)
        view, acting, vectors = self.scopes[agent], observations.acting[..., None], _per_agent(observations.vectors)
        absent = [1 - acting[i] for i in view.agents]
        if view.uses_state:
            observed = [*absent, observations.state[0].T]
        else:
            observed = [vectors[i] * acting[i] for i in view.agents] + (absent if len(view.agents) > 1 else [])
        return network(th.cat(observed, dim=1), member, [actions[i] * acting[i] for i in view.agents])[:, 0]


def _per_agent(by_block):
    return [tensor.T for block in by_block for tensor in block]
