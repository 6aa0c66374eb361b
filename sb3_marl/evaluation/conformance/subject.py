"""The algorithm that is being checked, and the ways in which the checks train it."""

import inspect
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.utils import LinearSchedule

from sb3_marl.envs.batched import BatchedTask, Role
from sb3_marl.evaluation.conformance.games import CHOICE, LEVER, MANY_ENVS, N_ENVS, Lottery, Puzzle, vector
from sb3_marl.spaces.roster import Roster
from sb3_marl.training.algorithm import MultiAgentAlgorithm
from sb3_marl.training.off_policy import OffPolicyLearner

#: Timesteps of a run that only has to include some updates, and of one that has to learn a game.
SHORT_RUN = 8 * N_ENVS
_LONG_RUN = 120 * N_ENVS

_COMMON: dict[str, Any] = {"learning_rate": 0.01, "batch_size": 64, "gamma": 0.9, "seed": 0, "device": "cpu"}
_OFF_POLICY = {"buffer_size": 2000, "learning_starts": 4 * N_ENVS, "gradient_steps": 2, "n_steps": 1, "tau": 0.5}
_ON_POLICY = {"n_steps": 4, "n_epochs": 3}

#: What differs in a run that has to learn a game. The penalty keeps actors from saturating on their first critics.
_TO_SOLVE = {"learning_rate": LinearSchedule(0.01, 0.005, 1.0), "batch_size": 128, "preactivation_penalty": 0.1}
_TO_SOLVE_OFF_POLICY = {"learning_starts": 6 * MANY_ENVS, "gradient_steps": 6, "tau": 1.0}
_TO_SOLVE_ON_POLICY = {"n_steps": 2, "n_epochs": 4}


class Fault(Exception):
    """A check has failed. The message names the cause and the fix."""


class NotApplicable(Exception):
    """A check does not apply to this algorithm. The message says why."""


class Subject:
    """Builds and trains small models of one algorithm.

    :param settings: the user's, which replace those of the checks.
    """

    def __init__(self, cls: type[MultiAgentAlgorithm], settings: Mapping[str, Any], effort: float) -> None:
        self.cls = cls
        self.is_off_policy = issubclass(cls, OffPolicyLearner)
        self._settings = settings
        self._effort = effort
        #: The timesteps in which it must learn a game.
        self.long_run = round(_LONG_RUN * effort)

    def takes(self, action_space: spaces.Space, observation_space: spaces.Space) -> bool:
        agent_spaces = dict.fromkeys(("agent_0", "agent_1"), (observation_space, action_space))
        return self.cls.unsupported_reason(Roster(agent_spaces)) is None

    def skip_if_refused(self, env: BatchedTask, what: str) -> None:
        if self.cls.unsupported_reason(env.sb3_marl_roster) is not None:
            raise NotApplicable(f"it refuses {what}")

    @cached_property
    def simple_spaces(self) -> list[spaces.Space]:
        """Those of ``CHOICE`` and ``LEVER`` that the algorithm takes."""
        taken: list[spaces.Space] = [space for space in (CHOICE, LEVER) if self.takes(space, vector(2))]
        if not taken:
            raise Fault(f"unsupported_reason refuses both {CHOICE} and {LEVER}, and the games need one. Allow one.")
        return taken

    def lottery(self, deaths: bool = False) -> Lottery:
        return Lottery({"agent": Role(3, vector(2), self.simple_spaces[-1])}, deaths)

    @cached_property
    def trained(self) -> Any:
        """A model after a short run on ``lottery()``. Several checks share it, so none may change it."""
        return self.run(self.build(self.lottery()))

    def build(self, env: BatchedTask, **changes: Any) -> Any:
        ours = _COMMON | (_OFF_POLICY if self.is_off_policy else _ON_POLICY) | changes
        parameters = inspect.signature(self.cls).parameters
        settings: dict[str, Any] = {name: value for name, value in ours.items() if name in parameters}
        settings |= self._settings
        if "policy_kwargs" in parameters:
            settings["policy_kwargs"] = {"net_arch": [32], **settings.get("policy_kwargs", {})}
        return self.cls(settings.pop("policy", "MlpPolicy"), env, **settings)

    def run(self, model: Any, callback: MaybeCallback = None) -> Any:
        """Train briefly."""
        model.learn(round(SHORT_RUN * max(self._effort, 1)), callback, log_interval=None)
        if not model.updater.n_updates:
            raise Fault(
                f"No update was made in {model.num_timesteps} steps. Pass settings under which learning starts sooner."
            )
        return model

    def run_wrapped(self, model: Any, wrapper: Callable[[Callable, Any], None]) -> Any:
        """Train briefly, with ``wrapper(update, batch)`` in place of every ``update(batch)``."""
        if self.is_off_policy:
            model.update = partial(wrapper, model.update)
        else:
            # An algorithm's learn_from may pass other functions than its update.
            run_update = model.run_update
            model.run_update = lambda update, batch: run_update(partial(wrapper, update), batch)
        return self.run(model)

    def run_altered(self, env: BatchedTask, alter: Callable[[Any], Any]) -> Any:
        """Train briefly, with ``alter(batch)`` in place of every batch."""
        return self.run_wrapped(self.build(env), lambda update, batch: update(alter(batch)))

    def solve(self, game: type[Puzzle], action_space: spaces.Space, **changes: Any) -> Any:
        """Train for long enough to learn a game."""
        settings = _TO_SOLVE | (_TO_SOLVE_OFF_POLICY if self.is_off_policy else _TO_SOLVE_ON_POLICY) | changes
        model = self.build(game(action_space, n_envs=MANY_ENVS), **settings)
        return model.learn(self.long_run, log_interval=None)


def differing_parts(model: Any, other: Any) -> list[str]:
    """The parts of two models' policies whose weights differ, such as ``"actor"``."""
    weights = dict(other.policy.named_parameters())
    changed = [name for name, weight in model.policy.named_parameters() if not th.equal(weight, weights[name])]
    return list(dict.fromkeys(name.partition(".")[0] for name in changed))
