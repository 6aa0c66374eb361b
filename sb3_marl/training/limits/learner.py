"""Stands between a collector and a model that has ``cost_limits``."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, ClassVar, Protocol

import numpy as np
import torch as th
from stable_baselines3.common.logger import Logger

from sb3_marl.buffers.batches import AgentColumn
from sb3_marl.diagnostics.limits import CostLimits, Limit, limits_for
from sb3_marl.diagnostics.numbers import NumberReader, label_for
from sb3_marl.envs.identity import Likeness
from sb3_marl.envs.transition import Transition
from sb3_marl.spaces.roster import ACTING, WAITING, JointObservation, Roster
from sb3_marl.training.collector import Learner
from sb3_marl.training.limits.multiplier import Multiplier, moments_of
from sb3_marl.training.limits.probes import Probes
from sb3_marl.utils.text import printable
from sb3_marl.utils.validation import suggest

_COLUMN_PREFIX = "cost: "


class LimitedModel(Protocol):
    """What this part asks of a model, beside the methods of a ``Learner``."""

    roster: Roster
    policy: Any
    updater: Any
    trainer: Any
    generator: th.Generator
    cost_limits: CostLimits
    #: Whether it can learn from actions that it has not sampled itself.
    is_off_policy: ClassVar[bool]

    def take_actions(self, copies: np.ndarray, scaled_actions: np.ndarray) -> None: ...

    def set_cost_prices(self, prices: Mapping[str, float]) -> None: ...


class _Constraint:
    """One limit in training: its multiplier, and its costs in the probes."""

    def __init__(self, limit: Limit, roster: Roster) -> None:
        self.limit = limit
        self.is_member = np.isin(np.arange(len(roster)), [roster.index[agent] for agent in limit.agents])
        self.multiplier = Multiplier()
        #: The members that have ever reported the cost. A mean over the others too would hide it.
        self.reports = np.zeros(len(roster), bool)
        #: Since the multiplier's last update: the probes' total cost, their agents' episodes, their episodes, and the
        #: multiplier's ``moments`` of all steps.
        self.totals = np.zeros(8)

    def charges(self, costs: np.ndarray, is_alive: np.ndarray) -> np.ndarray:
        """``[envs, agents]``: half a member's own cost, and half the members' mean.

        The own cost tells an agent best what it has done. The mean also reaches one that causes another's cost.
        """
        own = costs * self.is_member
        mean = own.sum(axis=1, keepdims=True) / max(self.reports.sum(), 1)
        return np.asarray((own + mean) / 2 * (self.is_member & is_alive))


class CostLimiter(Learner):
    """Takes each step's priced costs off its rewards, plays the probes, and moves the multipliers."""

    def __init__(self, model: LimitedModel) -> None:
        self._model: Any = model
        self._constraints: list[_Constraint] = []
        self._probes = Probes()
        #: For each limit, the ``[envs, agents]`` costs of the episodes in progress, and who has taken part in those.
        self._running = np.zeros((0, 0, 0))
        self._took_part = np.zeros((0, 0), bool)
        self.follow_settings()

    def follow_settings(self) -> None:
        """Take over the model's limits as they are now. One whose bound has changed keeps its multiplier."""
        roster = self._model.roster
        earlier = {(own.limit.key, own.limit.pattern): own for own in self._constraints}
        self._constraints = [_Constraint(limit, roster) for limit in limits_for(self._model.cost_limits, roster.agents)]
        for constraint in self._constraints:
            if (former := earlier.get(constraint.limit[:2])) is not None:
                constraint.multiplier = former.multiplier
                if former.limit.agents == constraint.limit.agents and len(former.reports) == len(roster):
                    constraint.reports, constraint.totals = former.reports, former.totals
        if list(earlier) != [constraint.limit[:2] for constraint in self._constraints]:
            self._running = np.zeros((0, 0, 0))
        self._reader = NumberReader(roster, self._model.cost_limits, only_costs=True)

    def take_multipliers(self, former: "CostLimiter", new_pattern: Callable[[Any], Any]) -> None:
        """Go on from the multipliers of the same model with other agents. Its updates are counted anew.

        :param new_pattern: what a former limit's pattern has become.
        """
        earlier = {(own.limit.key, new_pattern(own.limit.pattern)): own.multiplier for own in former._constraints}
        for constraint in self._constraints:
            if (multiplier := earlier.get(constraint.limit[:2])) is not None:
                constraint.multiplier = replace(multiplier, measured_at=0, moments=multiplier.moments.copy())

    def start_episodes(self, n_envs: int) -> None:
        self._start_measuring(n_envs, are_probes_due=self._model.updater.n_updates > 0)
        self._model.start_episodes(n_envs)

    def _start_measuring(self, n_envs: int, are_probes_due: bool) -> None:
        self._probes.start_episodes(self._model.policy, n_envs, are_probes_due)
        self._took_part = np.zeros((n_envs, len(self._model.roster)), bool)
        self._running = np.zeros((len(self._constraints), *self._took_part.shape))

    def act(self, observation: JointObservation, actions: np.ndarray) -> None:
        if self._running.shape != (len(self._constraints), *observation[ACTING].shape):
            self._start_measuring(len(actions), are_probes_due=False)  # The limits are newer than the episodes.
        model = self._model
        model.act(self._shown(observation), actions)
        if self._probes.is_probe.any():
            scaled = self._probes.act(model.policy, observation, model.generator)
            actions[self._probes.is_probe] = model.policy.unscale_action(scaled)
            model.take_actions(self._probes.is_probe, scaled)

    def observe(self, transition: Transition) -> None:
        step = transition.step
        numbers = (
            self._reader.read(transition.observation, step.infos) if transition.costs is None else transition.costs
        )
        is_alive = transition.observation[ACTING] | transition.observation.get(WAITING, False)
        self._took_part |= is_alive
        charges = {}
        for constraint, running in zip(self._constraints, self._running, strict=True):
            costs = self._costs_of(constraint, numbers, is_alive)
            running += costs
            charges[column_of(constraint.limit)] = charged = constraint.charges(costs, is_alive)
            counted = is_alive & constraint.is_member
            constraint.totals[3:] += moments_of(step.rewards[counted], charged[counted])
        if len(transition.ended):
            self._end_episodes(transition)

        prices = self.prices()
        step = step._replace(rewards=step.rewards - sum(prices[name] * charges[name] for name in prices))
        self._model.observe(self._shown_transition(transition._replace(step=step, costs=charges)))
        self._probes.end_step(transition.step, are_due=self._model.updater.n_updates > 0)

    def update_if_due(self) -> None:
        model = self._model
        if model.update_is_due():
            self._update_multipliers()
            model.set_cost_prices(self.prices())
            model.update_if_due()

    def update_is_due(self) -> bool:
        return bool(self._model.update_is_due())

    def review_steps(self, likeness: Likeness) -> bool:
        return bool(self._model.review_steps(likeness))

    def catch_up(self) -> None:
        self._model.catch_up()

    def record(self, logger: Logger) -> None:
        labels: dict[Any, str] = {}
        for constraint in self._constraints:
            label = label_for(constraint.limit.name, labels)
            logger.record(f"multiplier/{label}", constraint.multiplier.value(constraint.limit.bound))
            if not np.isnan(constraint.multiplier.cost):
                logger.record(f"deterministic_cost/{label}", constraint.multiplier.cost)

    def warn_if_exceeded(self) -> None:
        if self._model.trainer.ranks.rank:
            return
        for constraint in self._constraints:
            limit, cost = constraint.limit, constraint.multiplier.cost
            if np.isnan(cost):
                warnings.warn(
                    f"The limit on {printable(limit.name)} was NOT CHECKED, since no episode without exploration has "
                    "ended yet. Those start after the first update. Train for longer, or give the env a time limit.",
                    stacklevel=1,
                )
            elif limit.excess(cost):
                warnings.warn(
                    f"{limit.verdict(cost)} That is the deterministic team's mean over its latest training episodes. "
                    "Check it with evaluate_agents. If it holds, train for longer, or ask if any team can keep it.",
                    stacklevel=1,
                )

    def require_measurements(self) -> None:
        """Only episodes in an env move a multiplier."""
        for constraint in self._constraints:
            if np.isnan(constraint.multiplier.cost):
                raise ValueError(
                    f"Without an env, nothing would enforce the limit on {printable(constraint.limit.name)}. Call "
                    "learn() first, or leave cost_limits out."
                )

    def columns(self) -> dict[str, AgentColumn]:
        """Those in which a replay buffer keeps what the agents are charged, so that it can price that anew."""
        return {column_of(constraint.limit): AgentColumn() for constraint in self._constraints}

    def prices(self) -> dict[str, float]:
        return {column_of(own.limit): own.multiplier.value(own.limit.bound) for own in self._constraints}

    def _costs_of(self, constraint: _Constraint, numbers: Mapping, is_alive: np.ndarray) -> np.ndarray:
        if constraint.limit.key not in numbers:
            return np.zeros(is_alive.shape)
        is_reported = ~np.isnan(numbers[constraint.limit.key]) & is_alive & constraint.is_member
        constraint.reports |= is_reported.any(axis=0)
        return np.where(is_reported, numbers[constraint.limit.key], 0.0)

    def _end_episodes(self, transition: Transition) -> None:
        dones = transition.step.dones
        for constraint, running in zip(self._constraints, self._running, strict=True):
            if not constraint.reports.any() and (self._took_part[dones] & constraint.is_member).any():
                raise self._missing_cost(constraint.limit, transition)
            # As in evaluations, an agent that sits an episode out counts with a cost of 0.
            is_measured = dones & self._probes.is_probe & self._took_part.any(axis=1)
            counted = constraint.reports & is_measured[:, None]
            constraint.totals[:3] += running[counted].sum(), counted.sum(), counted.any(axis=1).sum()
        self._running[:, dones] = 0
        self._took_part[dones] = False

    def _missing_cost(self, limit: Limit, transition: Transition) -> ValueError:
        others = list(NumberReader(self._model.roster).read(transition.observation, transition.step.infos))
        return ValueError(
            f"cost_limits names {limit.name!r}, but an episode has ended in which no agent's info held {limit.key!r}. "
            f"Put it into the infos at every step, also where it is 0. {suggest(limit.key, others) if others else ''}"
        )

    def _update_multipliers(self) -> None:
        """All ranks pool their steps, and so keep equal multipliers."""
        ranks = self._model.trainer.ranks
        totals = np.array([constraint.totals for constraint in self._constraints])
        if not ranks.is_alone:
            totals = ranks.sum(th.from_numpy(totals)).numpy()
        for constraint, (cost, n_agents, n_episodes, *moments) in zip(self._constraints, totals, strict=True):
            constraint.totals[:] = 0
            multiplier = constraint.multiplier
            multiplier.moments += moments
            if n_episodes:
                multiplier.update(constraint.limit.bound, cost / n_agents, n_episodes, self._model.updater.n_updates)
        self.record(self._model.logger)

    def _shown(self, observation: JointObservation) -> JointObservation:
        """To an on-policy model, the agents of a probe are absent, since it has not sampled their actions."""
        if self._model.is_off_policy or not self._probes.is_probe.any():
            return observation
        is_shown = ~self._probes.is_probe[:, None]
        return observation | {key: observation[key] & is_shown for key in (ACTING, WAITING) if key in observation}

    def _shown_transition(self, transition: Transition) -> Transition:
        if self._model.is_off_policy or not self._probes.is_probe.any():
            return transition
        step = transition.step
        is_shown = ~self._probes.is_probe[:, None]
        step = step._replace(
            outcome=self._shown(step.outcome),
            rewards=step.rewards * is_shown,
            terminated=step.terminated & is_shown,
            truncated=step.truncated & is_shown,
        )
        return transition._replace(observation=self._shown(transition.observation), step=step)

    def state_dict(self) -> dict[str, Any]:
        constraints = {
            column_of(own.limit): {**vars(own.multiplier), "reports": own.reports, "totals": own.totals}
            for own in self._constraints
        }
        episodes = {"running": self._running, "took_part": self._took_part, "probes": self._probes.state_dict()}
        return {"constraints": constraints, **episodes}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The saved limits may be others. Those that are not among them start anew."""
        for constraint in self._constraints:
            if (saved := state["constraints"].get(column_of(constraint.limit))) is not None:
                constraint.multiplier = Multiplier(**{name: saved[name] for name in vars(constraint.multiplier)})
                if len(saved["reports"]) == len(constraint.reports):
                    constraint.reports, constraint.totals = np.array(saved["reports"]), np.array(saved["totals"])
        if list(state["constraints"]) == [column_of(own.limit) for own in self._constraints]:
            self._running = np.array(state["running"])
            self._took_part = np.array(state["took_part"])
            self._probes.load_state_dict(state["probes"])


def column_of(limit: Limit) -> str:
    return _COLUMN_PREFIX + limit.name


def cost_columns(names: Iterable[str]) -> set[str]:
    """Those among the names of a buffer's columns that hold the costs of limits."""
    return {name for name in names if name.startswith(_COLUMN_PREFIX)}
