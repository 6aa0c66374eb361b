"""The work around MADDPG's losses: batches, optimiser steps, targets, logs and values."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.utils import update_learning_rate

from sb3_marl.agents import PRESENT, SOLO_AGENT, STATE, AgentID, Team, TeamObservation, blame
from sb3_marl.algorithms.ddpg.policies import MlpPolicy
from sb3_marl.base.episodes import record_per_agent
from sb3_marl.base.off_policy import OffPolicyTeamAlgorithm
from sb3_marl.batches import Batch, action_tensors, split_batch
from sb3_marl.checks import check_choice, check_number
from sb3_marl.schedules import storable_schedule

#: Envs often write the largest float for "no bound".
_AS_GOOD_AS_INFINITE = 1e30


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
        policy, team = self.policy, self.team
        if not policy.can_train:
            raise ValueError("This model was saved with exclude=['critic'], so it has no critics to ask.")
        by_agent, chosen = policy.by_agent(observations, "observation"), policy.by_agent(actions, "actions")
        if not by_agent or set(by_agent) != set(chosen):
            raise ValueError(
                f"q_values got observations for {list(by_agent)} and actions for {list(chosen)}. Pass both."
            )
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
            values = policy.to_reward_units(policy.critic[0](policy.normalized(policy.tensors(packed)), tensors))
        rows = values.cpu().numpy()
        result = {agent: rows[team.index[agent]] if batch else float(rows[team.index[agent], 0]) for agent in by_agent}
        return result if by_agent is observations else result[SOLO_AGENT]

    @classmethod
    def refusal(cls, team: Team) -> str | None:
        for block in team.blocks:
            if np.any(np.abs([block.action.low, block.action.high]) > _AS_GOOD_AS_INFINITE):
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
        self._update_learning_rate(self.critic.optimizer)
        rate = self.lr_schedule if self.actor_learning_rate is None else self.actor_learning_rate
        update_learning_rate(self.actor.optimizer, rate(self._current_progress_remaining) if callable(rate) else rate)

    def _batches(self, n_batches: int, batch_size: int) -> Iterator[Batch]:
        """Small batches are drawn several at a time, which spares most of the calls."""
        assert self.replay_buffer is not None
        at_once = self.replay_buffer.batches_per_draw(batch_size)
        for first in range(0, n_batches, at_once):
            count = min(at_once, n_batches - first)
            drawn = self._sample(count * batch_size)
            yield from split_batch(drawn, count) if count > 1 else [drawn]

    def _sample(self, batch_size: int) -> Batch:
        """A batch with normalised observations. Its rewards are still the env's."""
        assert self.replay_buffer is not None
        batch = self.replay_buffer.sample(batch_size, self._rng, self.n_steps, self.gamma)
        normalized = self.policy.normalized
        return batch._replace(
            observations=normalized(batch.observations), next_observations=normalized(batch.next_observations)
        )

    def _descend(self, name: str, losses: th.Tensor) -> None:
        """One optimiser step of the actors or the critics, unless it would spoil their weights."""
        network = getattr(self, name)
        parameters = [parameter for parameter in self._online[name] if parameter.requires_grad]
        loss = losses.sum()
        # Asking for these gradients alone spares the critics' weight gradients in the actors' step.
        gradients = th.autograd.grad(loss, parameters, allow_unused=True)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = None if gradient is None else gradient.contiguous()
        total = loss.item()
        norms = th._foreach_norm([gradient for gradient in gradients if gradient is not None])
        if not math.isfinite(total + sum(th.stack(norms).tolist())):
            agent = self.team.agents[int(losses.detach().abs().sum(1).nan_to_num(math.inf).argmax())]
            raise FloatingPointError(
                f"The {name} loss of agent {agent!r} or its gradient is NaN or infinite at step {self.num_timesteps}. "
                "The update was not applied, so the model can still be saved. Lower learning_rate, set "
                "max_grad_norm, or check the scale of the env's rewards."
            )
        if self.max_grad_norm is not None:
            for part in network if name == "critic" else [network]:
                part.clip_gradients(self.max_grad_norm)
        network.optimizer.step()
        n_networks = len(self.policy.sharing.critics if name == "critic" else self.policy.sharing.actors)
        self.logger.record(f"train/{name}_loss", total / n_networks)

    @th.no_grad()
    def _update_targets(self) -> None:
        th._foreach_lerp_(self._target_weights, self._online["actor"] + self._online["critic"], self.tau)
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
        policy = self.policy
        if policy.can_train:
            return
        policy.build_for_training()
        self.critic: Any = policy.critic
        self._online: dict[str, list[th.Tensor]] = {
            "actor": list(policy.actor.parameters()),
            "critic": list(policy.critic.parameters()),
        }
        self._target_weights: list[th.Tensor] = [*policy.actor_target.parameters(), *policy.critic_target.parameters()]
        # BatchNorm's running statistics are averages already, so the targets copy them.
        self._target_statistics = [
            (tensor, online.get_buffer(name))
            for online, target in ((policy.actor, policy.actor_target), (policy.critic, policy.critic_target))
            for name, tensor in target.named_buffers()
            if tensor.is_floating_point()
        ]

    def _can_train(self) -> bool:
        return self.policy.can_train

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "actor.optimizer", "critic.optimizer"] if self.policy.can_train else ["policy"], []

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
