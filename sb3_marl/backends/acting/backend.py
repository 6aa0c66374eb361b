"""The ``RolloutBackend`` for the built-in MLPs and heads on a CPU."""

from typing import cast

import numpy as np
import torch as th
from torch import nn

from sb3_marl.backends.acting.heads import HEADS, choose, log_density
from sb3_marl.backends.acting.networks import ArrayMlp, ArrayMlps, ArrayMoments, Watch, why_not_plain
from sb3_marl.backends.rollouts import Acted, ActingPolicy, Request, RnnState
from sb3_marl.backends.threads import LARGE_WORK, threads_for
from sb3_marl.kernels.conditions import why_never
from sb3_marl.networks.actors import Actors
from sb3_marl.networks.critics import ConcatCritics
from sb3_marl.networks.normalizers import Moments
from sb3_marl.spaces.layouts import VECTOR
from sb3_marl.spaces.roster import ACTING, STATE, WAITING, AgentID, Block, JointObservation, all_set
from sb3_marl.utils.declines import Declines


class KernelActing:
    """It keeps views of the policy's weights, and makes new ones whenever the policy has changed."""

    def __init__(self) -> None:
        self._declines = Declines()
        self._team: _Team | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy of a policy makes views of its own weights."""
        return KernelActing, ()

    def act(
        self, policy: ActingPolicy, observation: JointObservation, rnn_state: RnnState, request: Request
    ) -> Acted | None:
        with_extras = request.with_critics and bool(policy.extras)
        team = self._current_team(policy, with_critics=with_extras and request.with_values)
        reason = team.obstacle or why_never()
        if reason is None and (rnn_state or (with_extras and team.critics is None)):
            reason = "this step needs LSTMs, or other extras than a critic's values"
        if reason is None and not 0 < policy.acting_cost * len(observation[ACTING]) < LARGE_WORK:
            reason = "the batch is empty or large"
        if reason is not None:
            self._declines.log(f"The policy acts through torch, because {reason}.")
            return None
        if not (request.with_values or team.has_plain_critics):
            return None  # torch's values depend on their batch by rounding, so they cannot wait for a block.
        if request.only is not None:
            return team.act_alone(policy, observation, request), {}, rnn_state
        return *team.act(policy, observation, request, with_extras), rnn_state

    def values(self, policy: ActingPolicy, observation: JointObservation) -> np.ndarray | None:
        """The extra ``"values"`` alone, or None if the kernel cannot give them. Each is the same in any batch."""
        team = self._current_team(policy, with_critics=True)
        if team.obstacle or why_never() or not team.has_plain_critics:
            return None
        return team.values(policy, observation, team.standardized(policy, observation)).T

    def _current_team(self, policy: ActingPolicy, with_critics: bool) -> "_Team":
        team = self._team
        if team is None or not team.is_current(policy, with_critics):
            team = self._team = _Team(policy)
        return team


class _Team:
    """A policy's networks and statistics as they are now, ready to run on arrays unless there is an ``obstacle``."""

    def __init__(self, policy: ActingPolicy) -> None:
        self.actors = policy.acting_actor
        self.critics = critics = policy.acting_critics
        normalizer = policy.normalizer
        value_moments = None if critics is None else policy.value_moments
        moments = [] if normalizer is None else [part for part in (*normalizer.moments, normalizer.state) if part]
        self._watch = Watch(cast(nn.Module, policy), [self.actors, normalizer])
        self._critics_watch = Watch(cast(nn.Module, policy), [critics, value_moments])

        self.obstacle: str | None
        if self._watch.has_hooks:
            self.obstacle = "a forward hook is set"
        elif type(self.actors) is not Actors or type(policy.action_head) not in HEADS:
            self.obstacle = "its actors or its head are not the built-in ones"
        elif policy.blank_hidden is not None or any(type(part) is not Moments for part in moments):
            self.obstacle = "its observations are not just standardised"
        elif critics is not None and policy.extras != ("values", "log_probs"):
            self.obstacle = "it has extras of its own"
        else:
            self.obstacle = why_not_plain(self.actors)
        if self.obstacle is not None:
            return

        self._actors = ArrayMlps(self.actors)
        #: None leaves the critics to torch.
        self._critics = None
        if type(critics) is ConcatCritics and not (self._critics_watch.has_hooks or why_not_plain(critics)):
            self._critics = ArrayMlps(critics)
        self.has_plain_critics = self._critics is not None
        #: For each block, and then for the env's state.
        self._moments = [ArrayMoments(part) for part in moments] or [ArrayMoments(None)] * len(policy.roster.blocks)
        self._value_moments = ArrayMoments(None if self._critics is None else value_moments)
        self._alone: dict[AgentID, tuple[Block, slice, ArrayMoments, ArrayMlp]] = {}

    def is_current(self, policy: ActingPolicy, with_critics: bool) -> bool:
        if with_critics and (policy.acting_critics is not self.critics or self._critics_watch.has_changed()):
            return False
        return policy.acting_actor is self.actors and not self._watch.has_changed()

    def act(
        self, policy: ActingPolicy, observation: JointObservation, request: Request, with_extras: bool
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        blocks = policy.roster.blocks
        batch_size = len(observation[ACTING])
        vectors = self.standardized(policy, observation)
        actions = []
        log_probs = []
        for block, outputs in zip(blocks, self._outputs(vectors, batch_size), strict=True):
            chosen, log_prob = choose(policy.action_head, block.action, outputs, _mask(block, observation), request)
            if with_extras and block.action.n_continuous:
                log_prob += log_density(block.action, outputs, chosen)
            actions.append(chosen.reshape(-1, batch_size))
            log_probs.append(log_prob)
        joint = np.ascontiguousarray(_join(actions).T)
        if not with_extras:
            return joint, {}
        extras = {"values": self.values(policy, observation, vectors).T} if request.with_values else {}
        return joint, extras | {"log_probs": _join(log_probs).T}

    def standardized(self, policy: ActingPolicy, observation: JointObservation) -> list[np.ndarray]:
        """Each block's ``[agents, features, batch]``."""
        by_block = zip(self._moments, policy.roster.blocks, strict=False)
        return [moments.standardized(observation[block.keys[VECTOR]]) for moments, block in by_block]

    def act_alone(self, policy: ActingPolicy, observation: JointObservation, request: Request) -> np.ndarray:
        """One agent's ``[batch, action]``. No other actor runs."""
        if request.only not in self._alone:
            self._alone[request.only] = _parts_of_agent(policy, request.only)
        block, rows, moments, mlp = self._alone[request.only]
        vector = moments.standardized(observation[block.keys[VECTOR]][:, rows])
        outputs = mlp(vector, vector.shape[2])
        actions, _ = choose(policy.action_head, block.action, outputs, _mask(block, observation, rows), request)
        return actions[0].T

    def _outputs(self, vectors: list[np.ndarray], batch_size: int) -> list[np.ndarray]:
        """What ``Actors`` gives."""
        by_stack = []
        for mlp in self._actors.stacks:
            network = mlp.network
            inputs = vectors[network.block.index] if mlp.rows is None else vectors[network.block.index][mlp.rows]
            if network.n_members == 1:
                by_stack.append(mlp(inputs, batch_size))
                continue
            n_rows, width, _ = inputs.shape
            folded = inputs.reshape(network.n_slots, -1, width, batch_size).swapaxes(1, 2)
            outputs = mlp(folded.reshape(network.n_slots, width, -1), batch_size)
            by_member = outputs.reshape(network.n_slots, -1, network.n_members, batch_size).swapaxes(1, 2)
            by_stack.append(by_member.reshape(n_rows, -1, batch_size))
        return self._actors.by_block(by_stack)

    def values(self, policy: ActingPolicy, observation: JointObservation, vectors: list[np.ndarray]) -> np.ndarray:
        """The critics' ``[all agents, batch]`` values, in the env's reward units."""
        if self._critics is None:
            assert self.critics is not None
            with th.inference_mode(), threads_for(policy.training_cost * vectors[0].shape[2]):
                observations = policy.normalized(policy.tensors(observation))
                return policy.to_reward_units(self.critics(observations, [])).numpy()

        # The joint input, which ``JointRows`` describes.
        alive = (observation[ACTING] | observation[WAITING] if WAITING in observation else observation[ACTING]).T
        batch_size = alive.shape[1]
        if not all_set(alive):
            by_block = zip(vectors, policy.roster.blocks, strict=True)
            vectors = [part * alive[block.rows, None] for part, block in by_block]
        state = [self._moments[-1].standardized(observation[STATE][:, None])[0]] if policy.uses_state else []
        joint = np.concatenate([*(part.reshape(-1, batch_size) for part in vectors), ~alive, *state])

        by_stack = []
        for mlp in self._critics.stacks:
            inputs = joint if mlp.rows is None else joint.take(mlp.rows, axis=0)
            if not mlp.network.has_common_scope:
                inputs = inputs.reshape(mlp.network.n_slots, -1, mlp.network.n_members * batch_size)
            by_stack.append(mlp(inputs, batch_size).reshape(-1, batch_size))
        return self._value_moments.restored(_join(self._critics.by_block(by_stack)))


def _parts_of_agent(policy: ActingPolicy, agent: AgentID) -> tuple[Block, slice, ArrayMoments, ArrayMlp]:
    """The agent's block and its row there, its observation statistics, and its actor."""
    block, row = policy.roster.locate(agent)
    network, slot, member = policy.acting_actor.locate(policy.roster.index[agent])
    rows = slice(row, row + 1)
    moments = None if policy.normalizer is None else policy.normalizer.moments[block.index]
    return block, rows, ArrayMoments(moments, rows), ArrayMlp(network, slice(slot, slot + 1), slice(member, member + 1))


def _mask(block: Block, observation: JointObservation, rows: slice = slice(None)) -> np.ndarray | None:
    """``[agents, logits, batch]``, or None if nothing is forbidden."""
    mask = observation[block.mask_key] if block.mask_key else None
    return None if mask is None or all_set(mask) else mask[:, rows].transpose(1, 2, 0)


def _join(arrays: list[np.ndarray]) -> np.ndarray:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
