"""Turns losses into steps of the weights: optimisers, rates, clipping, target networks and the NaN guard."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar

import torch as th
from stable_baselines3.common.utils import update_learning_rate
from torch import nn

from sb3_marl.backends.protocols import Trained
from sb3_marl.backends.updates import Batch, UpdateBackend
from sb3_marl.networks.stacks import AgentNetworks
from sb3_marl.spaces.roster import AgentID

#: Critic updates that pretrained actors wait for. Climbing an untrained critic would undo their training.
HOLD_UPDATES = 1000

Metrics = dict[str, th.Tensor]
_Network = TypeVar("_Network", bound=nn.Module)


class Loss(NamedTuple):
    """What a loss function returns."""

    #: ``[agents, batch]``, weighted so that their sum is the loss.
    terms: th.Tensor
    #: ``[agents, batch]`` values for the logs, by name.
    metrics: Mapping[str, th.Tensor] = MappingProxyType({})

    def sizes(self) -> th.Tensor:
        """How much each agent adds to the loss."""
        return self.terms.detach().abs().sum(-1)


class Regularizer(ABC):
    """A further loss for some networks, on batches of its own. It joins every update, whatever the algorithm."""

    def __init__(self, networks: AgentNetworks) -> None:
        self.networks = networks

    @abstractmethod
    def sample(self, batch_size: int) -> Any:
        """All that differs between two calls of ``losses``, since a compiled update reads nothing else anew."""

    @abstractmethod
    def losses(self, batch: Any) -> th.Tensor:
        """Terms whose sum is the loss."""


class Updater:
    """An algorithm's ``update`` says which losses to step down, and when. This does the rest."""

    def __init__(self, agents: Sequence[AgentID] = ()) -> None:
        #: Whose losses the rows of a ``Loss`` are, and how far training is. Error messages name both.
        self.agents = agents
        self.timestep = 0
        self.max_grad_norm: float | None = None
        #: The weight of the online network in a target update.
        self.tau = 1.0
        #: Runs the updates: eagerly, compiled, or together with other ranks.
        self.backend = UpdateBackend(self)
        #: Only batches of this size are compiled, since an epoch's smaller last one may differ every time.
        self.full_batch_size = 0
        self.regularizer: Regularizer | None = None

        self.n_updates = 0
        self.actors_held_until = 0
        #: The updates between which the actors' default rate rises from 0.
        self.warm_up = (0, 0)
        self.targets_updated_at = 0
        #: Whether ``stop_if`` has ended this round of updates.
        self.stopped = False
        self._round_started_at = 0
        #: The latest value of each loss, averaged over groups, and the metrics of the latest update.
        self.losses: dict[str, float] = {}
        self.metrics: Metrics = {}

        self._trained: dict[str, Trained] = {}
        self._added_losses: list[tuple[nn.Module, Callable[[], th.Tensor]]] = []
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
        n_groups = getattr(networks[0], "n_groups", 1)
        self._trained[name] = Trained(name, optimizer, networks, is_actor, owners, n_groups)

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
        for trained in self._trained.values():
            rate = actor_learning_rate if trained.is_actor and actor_learning_rate is not None else learning_rate
            update_learning_rate(trained.optimizer, rate)

    def run(self, update: Callable[[Batch], None], batch: Batch) -> Metrics:
        """Make one update, and return the metrics of its losses."""
        self.metrics = {}
        if self.regularizer is None:
            self.backend.run(update, batch)
        else:
            # A compiled backend knows an update by its function and arguments, so those must stay in plain view.
            call = partial(update)
            regularized = partial(self._run_regularized, call.func, call.args, **call.keywords)
            self.backend.run(regularized, (batch, self.regularizer.sample(self.full_batch_size)))
        return self.metrics

    def _run_regularized(self, update: Callable[..., None], args: tuple, batches: tuple, **keywords: Any) -> None:
        batch, own_batch = batches
        assert self.regularizer is not None
        with self.adding(self.regularizer.networks, partial(self.regularizer.losses, own_batch)):
            update(*args, batch, **keywords)

    @contextmanager
    def adding(self, networks: AgentNetworks, terms: Callable[[], th.Tensor]) -> Iterator[None]:
        """Meanwhile, each step that trains these networks has a further loss, whatever the algorithm."""
        self._added_losses.append((networks, terms))
        try:
            yield
        finally:
            self._added_losses.pop()

    def every(self, n_updates: int) -> bool:
        """True in one update out of ``n_updates``."""
        return self.backend.ask(lambda: self.n_updates % n_updates == 0)

    def every_timesteps(self, n_timesteps: int) -> bool:
        """Whether a multiple of ``n_timesteps`` has passed since the last target update."""
        return self.backend.ask(lambda: self.timestep // n_timesteps != self.targets_updated_at // n_timesteps)

    def actors_may_learn(self) -> bool:
        """False while pretrained actors wait for their new critics."""
        return self.backend.ask(lambda: self.n_updates > self.actors_held_until)

    def hold_actors(self, n_updates: int) -> None:
        self.actors_held_until = self.n_updates + n_updates

    def warm_up_actors(self, n_updates: int) -> None:
        self.warm_up = (self.n_updates, self.n_updates + n_updates)

    def warm_up_factor(self) -> float:
        first, last = self.warm_up
        return (self.n_updates - first) / (last - first) if self.n_updates < last else 1.0

    def stop_if(self, condition: th.Tensor) -> None:
        """If ``condition`` holds, skip the rest of this round of updates. Its first update is never skipped.

        In a distributed run, all ranks stop if it holds on any.
        """
        self.backend.stop_if(condition, is_allowed=lambda: self.n_updates > self._round_started_at)

    def agreed(self, order: Sequence[int]) -> list[int]:
        """Rank 0's numbers. Ranks draw different random numbers, and yet must step their optimisers in one order."""
        return self.backend.agreed(order)

    def step(self, name: str, loss: Loss) -> None:
        """Take one step of the optimiser ``name`` down ``loss``. A step that would spoil the weights is refused."""
        if name not in self._trained:
            raise ValueError(f"There is no optimiser {name!r}. Add it in build_networks, with add_optimizer.")
        trained = self._trained[name]
        self.metrics |= {key: value.detach() for key, value in loss.metrics.items()}
        total = loss.terms.sum()
        for owner in trained.owners:
            total = sum((terms().sum() for networks, terms in self._added_losses if networks is owner), total)
            total = sum(owner.take_auxiliary_losses(), total)
        if self.stopped:
            return

        total = self.backend.backward(trained, total)
        norm = self.backend.check_finite(trained, total, loss.sizes)
        # No network's norm is larger than that of all together.
        if self.max_grad_norm is not None and norm > self.max_grad_norm:
            clip_gradients(trained.networks, self.max_grad_norm)
        self.backend.step_optimizer(trained.optimizer)

    def update_targets(self, tau: float | None = None) -> None:
        """``target += tau * (online - target)``, for every target network. By default, ``tau`` is the algorithm's."""
        self.backend.lerp(self._target_weights, self._online_weights, lambda: self.tau if tau is None else tau)
        if self._target_statistics:  # BatchNorm's running statistics are averages already, so the targets copy them.
            self.backend.lerp(self._target_statistics, self._online_statistics, lambda: 1.0)
        self.targets_updated_at = self.timestep

    def state_dict(self) -> dict[str, Any]:
        """The counters. The optimisers' states are saved with the weights."""
        return {
            "n_updates": self.n_updates,
            "actors_held_until": self.actors_held_until,
            "warm_up": self.warm_up,
            "targets_updated_at": self.targets_updated_at,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.n_updates = state["n_updates"]
        self.actors_held_until = state["actors_held_until"]
        self.warm_up = state["warm_up"]
        self.targets_updated_at = state["targets_updated_at"]

    def not_finite(self, name: str, loss_sizes: th.Tensor) -> FloatingPointError:
        sizes = loss_sizes.nan_to_num(math.inf)
        whose = f" of agent {self.agents[int(sizes.argmax())]!r}" if sizes.shape == (len(self.agents),) else ""
        return FloatingPointError(
            f"The {name} loss{whose} or its gradient is NaN or infinite at step {self.timestep}. "
            "The update was not applied, so the model can still be saved. Lower learning_rate, set "
            "max_grad_norm, or check the scale of the env's rewards."
        )


def clip_gradients(networks: Sequence[nn.Module], max_norm: float) -> None:
    """Clip each network on its own. One that holds several agents' weights knows how to clip each agent's apart."""
    for network in networks:
        if hasattr(network, "clip_gradients"):
            network.clip_gradients(max_norm)  # type: ignore[operator]
        else:
            nn.utils.clip_grad_norm_(network.parameters(), max_norm)
