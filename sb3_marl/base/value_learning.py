"""The work around an off-policy algorithm's losses: batches, optimiser steps, targets, logs and values."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.utils import update_learning_rate
from torch import nn

from sb3_marl.action_scale import bounded
from sb3_marl.agents import PRESENT, Team, TeamObservation, blame
from sb3_marl.base.episodes import record_per_agent
from sb3_marl.base.off_policy import OffPolicyTeamAlgorithm
from sb3_marl.base.queries import Query, by_agent
from sb3_marl.base.value_policies import ValuePolicy
from sb3_marl.batches import Batch, action_tensors, split_batch
from sb3_marl.losses import weighted
from sb3_marl.networks.descent import descend
from sb3_marl.networks.stacks import TeamNetwork
from sb3_marl.schedules import storable_schedule


class ValueLearner(OffPolicyTeamAlgorithm):
    policy: ValuePolicy
    actor_learning_rate: Any = None
    #: The latest batch with its values and targets, kept so that logs cost nothing until they are written.
    _last_update: tuple[Batch, th.Tensor, th.Tensor] | None = None

    def q_values(self, observations: Any, actions: Any, global_state: np.ndarray | None = None) -> Any:
        """Each agent's value of a joint action, in the env's reward units.

        :param observations: ``{agent: observation}``, single or batched. Agents that are left out count as absent.
        :param actions: ``{agent: action}`` for the same agents, as the env takes them.
        :param global_state: the env's ``state()`` as a flat array, if ``critic_scope`` uses it.
        :return: ``{agent: value}``. For a Gymnasium env, pass the bare observation and action, and get the bare value.
        """
        return self._ask_critics(self.policy.values, observations, actions, global_state)

    def _ask_critics(self, ask: Callable, observations: Any, actions: Any, global_state: np.ndarray | None) -> Any:
        """:param ask: from normalised observations and actions to ``[agents, batch]`` in the critics' units."""
        policy, team = self.policy, self.team
        if not policy.can_train:
            raise ValueError("This model was saved with exclude=['critic'], so it has no critics to ask.")
        query, chosen = Query(team, observations, must_act=False), by_agent(team, actions, "actions")
        if not query.agents or set(query.agents) != set(chosen):
            raise ValueError(f"Got observations for {query.agents} and actions for {list(chosen)}. Pass both.")
        if policy.sharing.uses_state:
            query.add_state(global_state)
        joint = np.zeros((len(query.observation[PRESENT]), team.action_size), np.float32)
        for agent, action in chosen.items():
            block, seat = team.seat(agent)
            with blame("action", agent):
                block.actions_in(joint)[:, seat] = block.action.pack(action, query.batch)
        with th.no_grad(), self._threads_for(len(joint)):
            tensors = action_tensors(team, policy.scale_action(joint), self.device)
            values = policy.to_reward_units(ask(policy.normalized(policy.tensors(query.observation)), tensors))
        return query.numbers(values.cpu().numpy())

    @classmethod
    def refusal(cls, team: Team) -> str | None:
        for block in team.blocks:
            if not bounded(block.action).all():
                return (
                    f"The action space of agent {block.agents[0]!r} is unbounded ({block.action.space}), but a tanh "
                    "actor needs a range to cover. Give the Box finite low and high bounds, or use MAPPO or IPPO."
                )
        return None

    def dump_logs(self) -> None:
        if self._last_update is not None:
            self._record_update(*self._last_update)
        super().dump_logs()

    def _prepare_updates(self) -> None:
        if self.replay_buffer is None or not self.replay_buffer.size():
            raise ValueError("The replay buffer is empty. Call learn() or load_replay_buffer() before train().")
        self.policy.refresh_statistics()
        rate = self._current_rate()
        actor_rate = rate if self.actor_learning_rate is None else self._scheduled(self.actor_learning_rate)
        for name, network in self.policy.trained.items():
            update_learning_rate(network.optimizer, actor_rate if name.endswith("actor") else rate)

    def _batches(self, n_batches: int, batch_size: int) -> Iterator[Batch]:
        """Small batches are drawn several at a time, which spares most of the calls."""
        assert self.replay_buffer is not None
        at_once = self.replay_buffer.batches_per_draw(batch_size)
        for first in range(0, n_batches, at_once):
            count = min(at_once, n_batches - first)
            drawn = self._sample(count * batch_size)
            yield from split_batch(drawn, count) if count > 1 else [drawn]

    def _sample(self, batch_size: int) -> Batch:
        assert self.replay_buffer is not None
        learned = self._worlds and self._worlds.learned_reward
        relabel = learned._rewards if learned else None
        return self._normalized(self.replay_buffer.sample(batch_size, self._rng, self.n_steps, self.gamma, relabel))

    def _normalized(self, batch: Batch) -> Batch:
        """With normalised observations. The rewards stay in the env's units."""
        normalized = self.policy.normalized
        return batch._replace(
            observations=normalized(batch.observations), next_observations=normalized(batch.next_observations)
        )

    def _note_values(self, batch: Batch, values: th.Tensor, targets: th.Tensor) -> None:
        assert self.replay_buffer is not None
        self._last_update = batch, values, targets
        self.replay_buffer.note_errors(batch, values, targets)

    def _critic_weights(self, critic: TeamNetwork, batch: Batch) -> th.Tensor:
        return self._with_importance(critic.loss_weights(batch.observations, batch.counted), batch)

    @staticmethod
    def _with_importance(weights: th.Tensor, batch: Batch) -> th.Tensor:
        return weights if batch.importance is None else weighted(weights, batch.importance.expand_as(weights))

    def _descend(self, name: str, losses: th.Tensor) -> None:
        network = self.policy.trained[name]
        parts: Any = list(network) if isinstance(network, nn.ModuleList) else [network]
        loss = descend(name, parts, network.optimizer, losses, self.max_grad_norm, self.num_timesteps)
        self.logger.record(f"train/{name}_loss", loss)

    @th.no_grad()
    def _update_targets(self) -> None:
        th._foreach_lerp_(self._target_weights, self._online_weights, self.tau)
        for target, online in self._target_statistics:
            target.copy_(online)

    def _update_statistics(self, observation: TeamObservation, rewards: np.ndarray) -> None:
        policy = self.policy
        if policy.normalizer is not None:
            policy.normalizer.update(observation)
        if policy.reward_moments is not None:
            policy.reward_moments.update(rewards[..., None], observation[PRESENT])

    def _record_update(self, batch: Batch, values: th.Tensor, targets: th.Tensor) -> None:
        present = batch.observations.present
        for name, tensor in (("q", values), ("td_target", targets)):
            sums = (self.policy.to_reward_units(tensor) * present).sum(1)
            self.logger.record(f"train/{name}_mean", (sums.sum() / present.sum()).item())
            if name == "q":
                record_per_agent(self.logger, "train/q", self._labels, (sums / present.sum(1)).cpu().numpy())
        continuous = th.cat(
            [
                actions[:, : block.action.n_continuous].mT[present[block.rows] > 0].flatten()
                for block, actions in zip(self.team.blocks, batch.actions, strict=True)
            ]
        )
        if len(continuous) > 1:
            self.logger.record("train/action_mean", continuous.mean().item())
            self.logger.record("train/action_std", continuous.std().item())

    def _check_settings(self) -> None:
        super()._check_settings()
        if self.actor_learning_rate is not None:
            self.actor_learning_rate = storable_schedule("actor_learning_rate", self.actor_learning_rate)

    def _setup_model(self) -> None:
        super()._setup_model()
        self.actor: Any = self.policy.actor

    def _setup_training(self) -> None:
        # The buffer comes first: if it cannot fit in memory, that is better heard before networks are built.
        super()._setup_training()
        policy = self.policy
        if policy.can_train:
            return
        self._build_for_training()
        for name, network in policy.trained.items():
            setattr(self, name, network)  # SB3 finds the optimisers as ``<name>.optimizer``.
        self._online_weights: list[th.Tensor] = [p for online, _ in policy.followed for p in online.parameters()]
        self._target_weights: list[th.Tensor] = [p for _, target in policy.followed for p in target.parameters()]
        # BatchNorm's running statistics are averages already, so the targets copy them.
        self._target_statistics = [
            (tensor, online.get_buffer(name))
            for online, target in policy.followed
            for name, tensor in target.named_buffers()
            if tensor.is_floating_point()
        ]

    def _build_for_training(self) -> None:
        self.policy.build_for_training()

    def _add_network(self, name: str, network: Any) -> None:
        """Train and save one more network, which has no target."""
        self.policy.add_module(name, network)
        self.policy.add_trained(name, network)

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", *(f"{name}.optimizer" for name in (self.policy.trained if self.policy.can_train else ()))], []
