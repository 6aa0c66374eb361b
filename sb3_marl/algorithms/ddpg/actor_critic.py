"""The work around MADDPG's losses: batches, optimiser steps, targets, logs and values."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.utils import update_learning_rate
from torch import nn

from sb3_marl.action_scale import bounded
from sb3_marl.agents import PRESENT, SOLO_AGENT, STATE, AgentID, Team, TeamObservation, blame
from sb3_marl.algorithms.ddpg.policies import MlpPolicy
from sb3_marl.base.episodes import record_per_agent
from sb3_marl.base.off_policy import OffPolicyTeamAlgorithm
from sb3_marl.batches import Batch, action_tensors, split_batch
from sb3_marl.checks import check_choice, check_number
from sb3_marl.losses import weighted
from sb3_marl.networks.descent import descend
from sb3_marl.networks.stacks import TeamNetwork
from sb3_marl.schedules import storable_schedule


class ActorCriticAlgorithm(OffPolicyTeamAlgorithm):
    policy: MlpPolicy
    actor_learning_rate: Any
    max_grad_norm: float | None
    #: The latest batch with its values and targets, kept so that logs cost nothing until they are written.
    _last_update: tuple[Batch, th.Tensor, th.Tensor] | None = None

    def q_values(self, observations: Any, actions: Any, global_state: np.ndarray | None = None) -> Any:
        """Each agent's value of a joint action, in the env's reward units.

        :param observations: ``{agent: observation}``, single or batched. Agents that are left out count as absent.
        :param actions: ``{agent: action}`` for the same agents, as the env takes them.
        :param global_state: the env's ``state()`` as a flat array, if ``critic_scope`` uses it.
        :return: ``{agent: value}``. For a Gymnasium env, pass the bare observation and action, and get the bare value.
        """
        return self._ask_critics(lambda *inputs: self.policy.critic[0](*inputs), observations, actions, global_state)

    def _ask_critics(self, ask: Callable, observations: Any, actions: Any, global_state: np.ndarray | None) -> Any:
        """:param ask: from normalised observations and actions to ``[agents, batch]`` in the critics' units."""
        policy, team = self.policy, self.team
        if not policy.can_train:
            raise ValueError("This model was saved with exclude=['critic'], so it has no critics to ask.")
        by_agent, chosen = policy.by_agent(observations, "observation"), policy.by_agent(actions, "actions")
        if not by_agent or set(by_agent) != set(chosen):
            raise ValueError(f"Got observations for {list(by_agent)} and actions for {list(chosen)}. Pass both.")
        packed, batch = team.pack(by_agent)
        team.check_values(packed, masks=False)
        if policy.sharing.uses_state:
            if global_state is None or np.size(global_state) != packed[STATE].size:
                raise ValueError(
                    f"The critics read the env's state. Pass global_state=env.state(), of {team.state_size} numbers."
                )
            packed[STATE][:] = np.reshape(global_state, packed[STATE].shape)
        joint = np.zeros((len(packed[PRESENT]), team.action_size), np.float32)
        for agent, action in chosen.items():
            block, seat = team.seat(agent)
            with blame("action", agent):
                block.actions_in(joint)[:, seat] = block.action.pack(action, batch)
        with th.no_grad():
            tensors = action_tensors(team, policy.scale_action(joint), self.device)
            values = policy.to_reward_units(ask(policy.normalized(policy.tensors(packed)), tensors))
        rows = values.cpu().numpy()
        result = {agent: rows[team.index[agent]] if batch else float(rows[team.index[agent], 0]) for agent in by_agent}
        return result if by_agent is observations else result[SOLO_AGENT]

    @classmethod
    def refusal(cls, team: Team) -> str | None:
        for block in team.blocks:
            if not bounded(block.action).all():
                return (
                    f"The action space of agent {block.agents[0]!r} is unbounded ({block.action.space}), but a tanh "
                    "actor needs a range to cover. Give the Box finite low and high bounds."
                )
        return None

    def dump_logs(self) -> None:
        if self._last_update is not None:
            self._record_update(*self._last_update)
        super().dump_logs()

    def _prepare_updates(self) -> None:
        if self.replay_buffer is None or not self.replay_buffer.size():
            raise ValueError("The replay buffer is empty. Call learn() or load_replay_buffer() before train().")
        if not hasattr(self, "_logger"):
            self._logger = Logger(folder=None, output_formats=[])
        self.policy.refresh_statistics()
        progress = self._current_progress_remaining
        rate, own = self.lr_schedule(progress), self.actor_learning_rate
        actor_rate = rate if own is None else own(progress) if callable(own) else own
        for name, network in self._trained.items():
            update_learning_rate(network.optimizer, actor_rate if name.endswith("actor") else rate)
        self.logger.record("train/learning_rate", rate)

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
        weights = critic.loss_weights(batch.observations, batch.counted)
        return weights if batch.importance is None else weighted(weights, batch.importance.expand_as(weights))

    def _descend(self, name: str, losses: th.Tensor) -> None:
        network = self._trained[name]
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
        if self.max_grad_norm is not None:
            self.max_grad_norm = check_number("max_grad_norm", self.max_grad_norm, above=True)

    def _setup_model(self) -> None:
        super()._setup_model()
        self.actor: Any = self.policy.actor

    def _setup_training(self) -> None:
        # The buffer comes first: if it cannot fit in memory, that is better heard before networks are built.
        super()._setup_training()
        if not self.policy.can_train:
            self._build_for_training()

    def _build_for_training(self) -> None:
        policy = self.policy
        policy.build_for_training()
        self.critic: Any = policy.critic
        #: The networks that have an optimiser, by their names in the policy.
        self._trained: dict[str, Any] = {"actor": policy.actor, "critic": policy.critic}
        self._online_weights: list[th.Tensor] = [*policy.actor.parameters(), *policy.critic.parameters()]
        self._target_weights: list[th.Tensor] = [*policy.actor_target.parameters(), *policy.critic_target.parameters()]
        # BatchNorm's running statistics are averages already, so the targets copy them.
        self._target_statistics = [
            (tensor, online.get_buffer(name))
            for online, target in ((policy.actor, policy.actor_target), (policy.critic, policy.critic_target))
            for name, tensor in target.named_buffers()
            if tensor.is_floating_point()
        ]

    def _add_network(self, name: str, network: Any) -> None:
        """Train and save one more network, which has no target."""
        self.policy.add_module(name, network.to(self.device))
        network.optimizer = self.policy.make_optimizer(network)
        self._trained[name] = network
        setattr(self, name, network)

    def _after_cloning(self, hold_updates: int) -> None:
        super()._after_cloning(hold_updates)
        if self.policy.can_train:
            self.policy.actor_target.load_state_dict(self.policy.actor.state_dict())

    def _can_train(self) -> bool:
        return self.policy.can_train

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", *(f"{name}.optimizer" for name in (self._trained if self.policy.can_train else ()))], []

    def _acting_state(self) -> dict[str, th.Tensor]:
        state = self.policy.acting_actor.state_dict(prefix="actor.")
        if self.policy.normalizer is not None:
            state |= self.policy.normalizer.state_dict(prefix="normalizer.")
        return state

    def _agent_state(self, agent: AgentID, network: str) -> list[dict[str, th.Tensor]]:
        check_choice("network", network, ("actor", "critic"))
        block, index = self.team.seat(agent)[0], self.team.index[agent]
        policy: Any = self.policy
        if network == "critic":
            if not policy.can_train:
                raise ValueError("This model was saved with exclude=['critic'], so it has no critics.")
            states = [
                {
                    f"{twin}.{name}": view
                    for twin, part in enumerate(critics)
                    for name, view in part.agent_state(index).items()
                }
                for critics in (policy.critic, policy.critic_target)
            ]
            moments, groups, first_row = policy.reward_moments, policy.sharing.critics, 0
        else:
            actors = [policy.acting_actor, policy.actor] + ([policy.actor_target] if policy.can_train else [])
            states = [actor.agent_state(index) for actor in actors]
            moments = None if policy.normalizer is None else policy.normalizer.blocks[block.index]
            groups, first_row = policy.sharing.actors, block.rows.start
        if moments is not None:
            members = next(group for group in groups if index in group)
            rows = [
                _row_of(moments.state_dict(prefix="statistics."), member - first_row) for member in (index, *members)
            ]
            states = [states[0] | rows[0], *states[1:], *rows[1:]]
        return states


def _row_of(state: Mapping[str, th.Tensor], row: int) -> dict[str, th.Tensor]:
    return {name: tensor[row] for name, tensor in state.items()}
