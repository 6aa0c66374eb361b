"""What a backend reads from a model and reports to its updater. Both classes lie in the layers above."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import torch as th
from torch import nn

from sb3_marl.networks.stacks import AgentNetworks
from sb3_marl.spaces.roster import Roster


class Trained(NamedTuple):
    """An optimiser, and what it steps."""

    name: str
    optimizer: th.optim.Optimizer
    #: The networks, each of which is clipped on its own.
    networks: Sequence[nn.Module]
    is_actor: bool
    #: The actors or critics that those networks are, or are part of. Their layers may leave auxiliary losses.
    owners: Sequence[AgentNetworks]
    #: The loss is a sum over this many groups of agents. The logs show their mean.
    n_groups: int

    @property
    def parameters(self) -> list[nn.Parameter]:
        """Those that are not frozen."""
        return [p for group in self.optimizer.param_groups for p in group["params"] if p.requires_grad]


class UpdaterState(Protocol):
    timestep: int
    targets_updated_at: int
    stopped: bool
    full_batch_size: int
    losses: dict[str, float]
    metrics: dict[str, th.Tensor]
    #: An ``UpdateBackend``.
    backend: Any

    @property
    def optimizers(self) -> dict[str, th.optim.Optimizer]: ...

    def state_dict(self) -> dict[str, int]: ...

    def load_state_dict(self, state: Mapping[str, int]) -> None: ...

    def not_finite(self, name: str, loss_sizes: th.Tensor) -> FloatingPointError: ...


class Learner(Protocol):
    """A model. Each name in ``SETTINGS`` is an attribute too."""

    SETTINGS: ClassVar[dict[str, Any]]
    algorithm_name: ClassVar[str]
    compile: bool
    device: th.device
    roster: Roster
    n_envs: int

    @property
    def policy(self) -> Any:
        """A torch module that is also an ``ActingPolicy``, with a list of ``backends``."""

    @property
    def updater(self) -> UpdaterState: ...
