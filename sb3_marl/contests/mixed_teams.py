"""An algorithm for each side of one env."""

from collections.abc import Mapping
from typing import Any

import torch as th

from sb3_marl.contests.checkpoints import SavableContest
from sb3_marl.contests.settings import model_settings, run_settings
from sb3_marl.spaces.groups import per_agent
from sb3_marl.utils.validation import listing


class MixedTeams(SavableContest):
    """Each side learns with an algorithm and settings of its own, and all learn from the same steps.

    :param teams: ``{id or pattern: algorithm}``, or ``(algorithm, settings)`` in place of an algorithm. A key may also
        be a tuple of ids. The settings may name a ``"policy"``, which is otherwise ``"MlpPolicy"``.
    :param env: anything that an algorithm takes as its env.
    :param seed: seeds the sides, the env and the global generators.
    :param verbose: 1 prints the logs.
    :param tensorboard_log: a folder for TensorBoard logs.
    :param device: where the networks go.
    :param distributed: under ``torchrun``, the processes train all sides together.
    """

    algorithm_name = "MixedTeams"

    def __init__(
        self,
        teams: Mapping[Any, Any],
        env: Any,
        *,
        seed: int | None = None,
        verbose: int = 0,
        tensorboard_log: str | None = None,
        device: th.device | str = "auto",
        distributed: bool = False,
    ) -> None:
        if not isinstance(teams, Mapping) or not teams:
            raise ValueError(f"teams must be a dict such as {{'adversary_*': MADDPG, 'agent_*': IPPO}}, not {teams!r}.")
        early_attributes = set(vars(self))
        super().__init__(env, seed, verbose, tensorboard_log, device, distributed)
        pattern_of = per_agent(self.roster.agents, {pattern: pattern for pattern in teams}, "teams")
        left_out = [agent for agent in self.roster.agents if agent not in pattern_of]
        if left_out:
            raise ValueError(
                f"teams has no algorithm for {listing(left_out)}. Add one, or fix their policies with FixedAgents."
            )
        for pattern, entry in teams.items():
            algorithm, settings = _algorithm_and_settings(pattern, entry)
            side = tuple(agent for agent in self.roster.agents if pattern_of[agent] == pattern)
            self._add_model(algorithm, settings, [side])
        self._finish(early_attributes)
        self._seed_run(self.seed)

    def get_settings(self) -> dict[str, Any]:
        """The settings as they are now, with ``teams``. ``MixedTeams(env=env, **settings)`` builds equal teams."""
        run = run_settings(self)
        teams = {}
        for number, learner in enumerate(self.learners):
            # What a side gets from the contest is left out, so that it follows a change to the contest's setting.
            seed = None if self.seed is None else self.seed + number
            inherited = {"seed": seed, "device": run["device"], "distributed": self.distributed}
            own = model_settings(learner)
            own = {name: value for name, value in own.items() if name not in inherited or value != inherited[name]}
            teams[learner.view.sides[0]] = type(learner.model), own
        return {"teams": teams, **run}


def _algorithm_and_settings(pattern: object, entry: Any) -> tuple[Any, Mapping[str, Any]]:
    if not isinstance(entry, tuple | list):
        return entry, {}
    if len(entry) != 2 or not isinstance(entry[1], Mapping):
        raise ValueError(f"teams[{pattern!r}] must be an algorithm, or one with a dict of settings, not {entry!r}.")
    return entry[0], entry[1]
