"""Turns losses into steps of the weights: optimisers, rates, clipping, target networks and the NaN guard."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch as th
from stable_baselines3.common.utils import update_learning_rate
from torch import nn

from sb3_marl.backends.distributed.gradients import average_gradients
from sb3_marl.backends.distributed.ranks import updating_ranks
from sb3_marl.networks.stacks import AgentNetworks
from sb3_marl.spaces.roster import AgentID

if TYPE_CHECKING:
    from sb3_marl.backends.compiling.compiler import Compiler

#: Critic updates that pretrained actors wait for. Climbing an untrained critic would undo their training.
HOLD_UPDATES = 1000

Metrics = dict[str, th.Tensor]
_Network = TypeVar("_Network", bound=nn.Module)
_Batch = TypeVar("_Batch")


class Loss(NamedTuple):
    """What a loss function returns."""

    #: ``[agents, batch]``, weighted so that their sum is the loss.
    terms: th.Tensor
    #: ``[agents, batch]`` figures for the logs, by name.
    metrics: Mapping[str, th.Tensor] = MappingProxyType({})

    def sizes(self) -> th.Tensor:
        """How much each agent adds to the loss."""
        return self.terms.detach().abs().sum(-1)


class Trained(NamedTuple):
    """An optimiser, and what it steps."""

    optimizer: th.optim.Optimizer
    #: The networks, each of which is clipped on its own.
    networks: Sequence[nn.Module]
    is_actor: bool
    #: The actors or critics that those networks are, or are part of. Their layers may leave auxiliary losses.
    owners: Sequence[AgentNetworks]

    def total_of(self, loss: Loss) -> th.Tensor:
        total = loss.terms.sum()
        for owner in self.owners:
            total = sum(owner.take_auxiliary_losses(), total)
        return total


class Updater:
    """An algorithm's ``update`` says which losses to step down, and when. This does the rest."""

    def __init__(self, agents: Sequence[AgentID] = ()) -> None:
        #: Whose losses the rows of a ``Loss`` are, and how far training is. Error messages name both.
        self.agents = agents
        self.timestep = 0
        self.max_grad_norm: float | None = None
        #: The weight of the online network in a target update.
        self.tau = 1.0
        #: With ``compile=True``, it runs the updates whose batches have the full size.
        self.compiler: Compiler | None = None
        self.full_batch_size = 0

        self.n_updates = 0
        self.actors_held_until = 0
        self.targets_updated_at = 0
        #: Whether ``stop_if`` has ended this round of updates.
        self.stopped = False
        self._round_started_at = 0
        #: The latest value of each loss, averaged over groups, and the metrics of the latest update.
        self.losses: dict[str, float] = {}
        self.metrics: Metrics = {}

        self._trained: dict[str, Trained] = {}
        self._online_weights: list[th.Tensor] = []
        self._target_weights: list[th.Tensor] = []
        self._online_statistics: list[th.Tensor] = []
        self._target_statistics: list[th.Tensor] = []

    @property
    def optimizers(self) -> dict[str, th.optim.Optimizer]:
        return {name: trained.optimizer for name, trained in self._trained.items()}

    @property
    def has_targets(self) -> bool:
        return bool(self._target_weights)

    def add_optimizer(
        self,
        name: str,
        optimizer: th.optim.Optimizer,
        networks: Sequence[nn.Module],
        is_actor: bool = False,
        part_of: AgentNetworks | None = None,
    ) -> None:
        """Add an optimiser that ``step`` can name.

        :param is_actor: it follows the actors' learning rate.
        :param part_of: the actors, if the networks are only some of their groups.
        """
        owners = [network for network in (*networks, part_of) if isinstance(network, AgentNetworks)]
        self._trained[name] = Trained(optimizer, networks, is_actor, owners)

    def add_target(self, online: _Network, shared: Sequence[object] = ()) -> _Network:
        """A frozen copy of ``online``, which ``update_targets`` moves towards it.

        :param shared: objects that describe the network and are no part of it. The copy refers to the same ones.
        """
        target = copy.deepcopy(online, {id(description): description for description in shared})
        target.requires_grad_(False)
        self._online_weights += online.parameters()
        self._target_weights += target.parameters()
        for name, buffer in target.named_buffers():
            if buffer.is_floating_point():
                self._online_statistics.append(online.get_buffer(name))
                self._target_statistics.append(buffer)
        return target

    def start_round(self, timestep: int, learning_rate: float, actor_learning_rate: float | None = None) -> None:
        self.timestep = timestep
        self.stopped = False
        self._round_started_at = self.n_updates
        for optimizer, _, is_actor, _ in self._trained.values():
            has_own_rate = is_actor and actor_learning_rate is not None
            update_learning_rate(optimizer, actor_learning_rate if has_own_rate else learning_rate)  # type: ignore[arg-type]

    def run(self, update: Callable[[_Batch], None], batch: _Batch) -> Metrics:
        """Make one update, and return the metrics of its losses."""
        self.metrics = {}
        if self.compiler is None or not self.compiler.run(update, batch, self.full_batch_size):
            update(batch)
        return self.metrics

    def end_round(self) -> None:
        if self.compiler is not None:
            self.compiler.end_round()

    def changing(self, present_value: Callable[[], float]) -> float | th.Tensor:
        """A number that differs from update to update. To a compiled update it is an input, and so a tensor."""
        return present_value()

    def every(self, n_updates: int) -> bool:
        """True in one update out of ``n_updates``."""
        return self.n_updates % n_updates == 0

    def every_timesteps(self, n_timesteps: int) -> bool:
        """Whether a multiple of ``n_timesteps`` has passed since the last target update."""
        return self.timestep // n_timesteps != self.targets_updated_at // n_timesteps

    def actors_may_learn(self) -> bool:
        """False while pretrained actors wait for their new critics."""
        return self.n_updates > self.actors_held_until

    def hold_actors(self, n_updates: int) -> None:
        self.actors_held_until = self.n_updates + n_updates

    def stop_if(self, condition: th.Tensor) -> None:
        """If ``condition`` holds, skip the rest of this round of updates. Its first update is never skipped.

        In a distributed run, all ranks stop if it holds on any.
        """
        if self.may_stop() and updating_ranks().any("update", bool(condition)):
            self.stopped = True

    def agreed(self, order: Sequence[int]) -> list[int]:
        """Rank 0's numbers. Ranks draw different random numbers, and yet must step their optimisers in one order."""
        numbers = th.tensor(order)
        updating_ranks().copy_from_first([numbers])
        return numbers.tolist()

    def may_stop(self) -> bool:
        return self.n_updates > self._round_started_at

    def step(self, name: str, loss: Loss) -> None:
        """Take one step of the optimiser ``name`` down ``loss``. A step that would spoil the weights is refused."""
        trained = self.trained(name)
        self.metrics |= {key: value.detach() for key, value in loss.metrics.items()}
        total = trained.total_of(loss)
        if self.stopped:
            return

        parameters = set_gradients(trained.optimizer, total)
        ranks = updating_ranks()
        if not ranks.is_alone:
            total = average_gradients(ranks, parameters, total, [other == name for other in self._trained])
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        value = total.item()
        if gradients:
            norm = math.hypot(*th.stack(th._foreach_norm(gradients)).tolist())
            if not math.isfinite(value + norm):
                raise self.not_finite(name, loss.sizes())
            # No network's norm is larger than that of all together.
            if self.max_grad_norm is not None and norm > self.max_grad_norm:
                clip_gradients(trained.networks, self.max_grad_norm)
            trained.optimizer.step()
        self.note_loss(name, value)

    @th.no_grad()
    def update_targets(self, tau: float | None = None) -> None:
        """``target += tau * (online - target)``, for every target network. By default, ``tau`` is the algorithm's."""
        th._foreach_lerp_(self._target_weights, self._online_weights, self.tau if tau is None else tau)
        # BatchNorm's running statistics are averages already, so the targets copy them.
        for target, online in self.statistic_pairs():
            target.copy_(online)
        self.targets_updated_at = self.timestep

    def trained(self, name: str) -> Trained:
        if name not in self._trained:
            raise ValueError(f"There is no optimiser {name!r}. Add it in build_networks, with add_optimizer.")
        return self._trained[name]

    def weight_pairs(self) -> Iterator[tuple[th.Tensor, th.Tensor]]:
        """Each target network's weights, with those that they follow."""
        return zip(self._target_weights, self._online_weights, strict=True)

    def statistic_pairs(self) -> Iterator[tuple[th.Tensor, th.Tensor]]:
        return zip(self._target_statistics, self._online_statistics, strict=True)

    def note_loss(self, name: str, total: float) -> None:
        self.losses[name] = total / getattr(self._trained[name].networks[0], "n_groups", 1)

    def state_dict(self) -> dict[str, Any]:
        """The counters. The optimisers' states are saved with the weights."""
        return {
            "n_updates": self.n_updates,
            "actors_held_until": self.actors_held_until,
            "targets_updated_at": self.targets_updated_at,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.n_updates = state["n_updates"]
        self.actors_held_until = state.get("actors_held_until", 0)
        self.targets_updated_at = state.get("targets_updated_at", 0)

    def not_finite(self, name: str, loss_sizes: th.Tensor) -> FloatingPointError:
        sizes = loss_sizes.nan_to_num(math.inf)
        whose = f" of agent {self.agents[int(sizes.argmax())]!r}" if sizes.shape == (len(self.agents),) else ""
        return FloatingPointError(
            f"The {name} loss{whose} or its gradient is NaN or infinite at step {self.timestep}. "
            "The update was not applied, so the model can still be saved. Lower learning_rate, set "
            "max_grad_norm, or check the scale of the env's rewards."
        )


def set_gradients(optimizer: th.optim.Optimizer, loss: th.Tensor) -> list[nn.Parameter]:
    """Fill in ``.grad`` of the optimiser's parameters, and return them. It is None if the loss does not depend on one.

    Unlike ``backward``, this computes no other gradients, so an actor's step spares those of the critic's weights.
    """
    parameters = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
    gradients = th.autograd.grad(loss, parameters, allow_unused=True) if parameters else ()
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = None if gradient is None else gradient.contiguous()
    return parameters


def clip_gradients(networks: Sequence[nn.Module], max_norm: float) -> None:
    """Clip each network on its own. One that holds several agents' weights knows how to clip each agent's apart."""
    for network in networks:
        if hasattr(network, "clip_gradients"):
            network.clip_gradients(max_norm)  # type: ignore[operator]
        else:
            nn.utils.clip_grad_norm_(network.parameters(), max_norm)
