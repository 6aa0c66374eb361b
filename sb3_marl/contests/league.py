"""Self-play against a pool of past selves."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any, ClassVar

import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_marl.algorithms import MAPPO
from sb3_marl.contests.contest import Contest
from sb3_marl.contests.matchmaker import Matchmaker
from sb3_marl.contests.seat_check import SeatCheck
from sb3_marl.contests.side_learner import SideLearner, algorithm_class
from sb3_marl.contests.sides import Side, like_sides, make_sides, settings_agree, settings_for_seats
from sb3_marl.spaces.groups import Groups
from sb3_marl.spaces.roster import Roster
from sb3_marl.training.algorithm import MultiAgentAlgorithm
from sb3_marl.training.collector import Transition
from sb3_marl.training.opposed_sides import Sides
from sb3_marl.utils.schedules import DecayingRate
from sb3_marl.utils.validation import check_count, check_flag, check_keys, check_number, keyword_defaults, listing

_OWN_ARGUMENTS = ("sides", "share_seats", "self_play", "pool_size", "snapshot_interval")


def self_play_defaults(algorithm: type[MultiAgentAlgorithm], has_turns: bool, n_envs: int) -> dict[str, Any]:
    """The settings that differ from an algorithm's own in a league."""
    defaults: dict[str, Any] = {"gamma": 0.99} if has_turns else {}
    if issubclass(algorithm, MAPPO):
        # Plain self-play goes round in circles where information is hidden. Entropy and an anchor damp that.
        defaults |= {
            "learning_rate": DecayingRate(1e-3, halved_after=2000),
            "ent_coef": 0.05,
            "anchor_coef": 0.5,
            "anchor_tau": 0.003,
        }
        # Many env copies make a large rollout. Small steps through it would only add noise to those circles.
        defaults["batch_size"] = max(n_envs, keyword_defaults(algorithm)["batch_size"])
    return defaults


def _seats_by_model(
    roster: Roster, sides: list[Side], share_seats: bool | None, settings: Mapping[str, Any]
) -> list[list[Side]]:
    """Which sides start out with one model."""
    may_share = roster.has_turns if share_seats is None else share_seats
    by_model = []
    for seats in like_sides(roster, sides):
        if may_share and settings_agree(roster, seats, settings):
            by_model.append(seats)
        elif share_seats:
            raise ValueError(
                f"The settings differ between {listing(seats)}, so they cannot share a model. Leave share_seats out."
            )
        else:
            by_model += [[seat] for seat in seats]
    return by_model


class League(Contest):
    """Trains by playing against itself, and against snapshots of its past.

    Each side has a model and a pool of its own, except that the players of a board game share them.

    :param algorithm: a class such as ``IPPO``.
    :param env: anything that an algorithm takes as its env, with turns or without.
    :param sides: who plays together, written like ``policy_groups``. By default each role is a side or, if there is
        only one role, each agent.
    :param share_seats: whether sides with equal spaces share one model, which is not told its seat. By default they do
        in a game of turns, for as long as their observations show the seat. True suits a symmetric game.
    :param self_play: the share of episodes in which the latest model plays all sides. In the others it plays one,
        against snapshots: in half of them any, and in half one that it still does badly against.
    :param pool_size: the most snapshots that are kept of each model.
    :param snapshot_interval: timesteps between snapshots.
    :param seed: seeds the league, its env and the global generators.
    :param verbose: 1 prints the logs.
    :param tensorboard_log: a folder for TensorBoard logs.
    :param device: where the networks go.
    :param settings: the algorithm's arguments, and a ``policy`` if that is not ``"MlpPolicy"``.
    """

    algorithm_name = "League"
    _is_self_play = True
    _former_settings: ClassVar[dict[str, Any]] = {"share_seats": None}

    def __init__(
        self,
        algorithm: type[MultiAgentAlgorithm] | str,
        env: Any,
        *,
        sides: Groups | None = None,
        share_seats: bool | None = None,
        self_play: float = 0.8,
        pool_size: int = 20,
        snapshot_interval: int = 20_000,
        seed: int | None = None,
        verbose: int = 0,
        tensorboard_log: str | None = None,
        device: th.device | str = "auto",
        **settings: Any,
    ) -> None:
        algorithm = algorithm_class(algorithm)
        for name in settings.keys() - {"policy", *keyword_defaults(algorithm)}:
            # The algorithm refuses what it does not know, but could not suggest one of the league's own arguments.
            if get_close_matches(name, _OWN_ARGUMENTS, cutoff=0.75):
                check_keys("League", [name], _OWN_ARGUMENTS)
        self._start(seed, verbose, tensorboard_log, device)
        self._first_env(env)
        all_sides = make_sides(self.roster, sides)
        if len(all_sides) < 2:
            raise ValueError("sides puts all agents on one side, so there is nobody to play against. Name two or more.")
        settings = self_play_defaults(algorithm, self.roster.has_turns, self.n_envs) | settings
        for seats in _seats_by_model(self.roster, all_sides, share_seats, settings):
            own = self._side_settings(settings_for_seats(self.roster, seats, settings, seats[0]))
            self._add_side(SideLearner.build(algorithm, own, self.roster, seats, self.n_envs))
        BaseAlgorithm.set_random_seed(self, self.seed)  # The sides have their seeds.
        self._take_own_settings(
            share_seats=share_seats, self_play=self_play, pool_size=pool_size, snapshot_interval=snapshot_interval
        )
        self._built()

    @property
    def share_seats(self) -> bool | None:
        """It cannot change, since the models were built from it."""
        return self._share_seats

    def set_random_seed(self, seed: int | None = None) -> None:
        super().set_random_seed(seed)
        self._matchmaker.seed(seed)

    def observe(self, transition: Transition) -> None:
        interval = self.snapshot_interval
        timesteps_before = self._lifetime_timesteps  # The sides have not counted this step yet.
        self._matchmaker.self_play = self.self_play
        if (timesteps_before + transition.n_timesteps) // interval > timesteps_before // interval:
            for population in self._matchmaker.populations:
                population.pool.take_snapshot(self.pool_size)
                self._matchmaker.feature_snapshots(population)
        for check in self._seat_checks.values():
            check.add(transition.observation)

    def update_is_due(self) -> bool:
        return not all(check.passes for check in self._seat_checks.values())

    def update_if_due(self) -> None:
        """Give each seat a model of its own, where one model can no longer tell its seats apart."""
        if not self.update_is_due():
            return
        for side, check in list(self._seat_checks.items()):
            if not check.passes:
                self._separate_seats(side)
        self._check_memory()
        self.collector.learners = [self, self._matchmaker, *self.sides]
        self._enlist_models()
        self._share_logger()
        self.collector.reset()

    def _separate_seats(self, shared: SideLearner) -> None:
        shared.update_if_due()
        sides = shared.one_for_each_seat(self.roster)
        for side in sides:
            side.attach(self.n_envs)
            side.model._setup_training()
        index = self.sides.index(shared)
        self.sides[index : index + 1] = sides
        self._matchmaker.replace_side(shared, sides)
        del self._seat_checks[shared]

    def dump_logs(self) -> None:
        populations = self._matchmaker.populations
        sides_are_alike = len(like_sides(self.roster, [side.view.seats[0] for side in self.sides])) == 1
        for population, label in zip(populations, self._side_labels(), strict=True):
            self.logger.record(f"pool{label}/snapshots", len(population.pool.snapshots))
            tried = self._matchmaker.tried_snapshots(population)
            if not tried:
                continue
            returns = [snapshot.learner_return for snapshot in tried]
            self.logger.record(f"pool{label}/return_against", float(np.mean(returns)))
            self.logger.record(f"pool{label}/return_against_hardest", min(returns))
            # The returns of unlike sides cannot be compared, so nobody wins there.
            if sides_are_alike:
                scores = [snapshot.learner_score for snapshot in tried]
                self.logger.record(f"pool{label}/score_against", float(np.mean(scores)))
                self.logger.record(f"pool{label}/score_against_hardest", min(scores))
        super().dump_logs()

    @property
    def _opposed_sides(self) -> Sides:
        """Evaluations let it play each of these against random agents."""
        return tuple(tuple(seat) for side in self.sides for seat in side.view.seats)

    def _own_settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("share_seats", "self_play", "pool_size", "snapshot_interval")}

    def _take_own_settings(self, **settings: Any) -> None:
        self.self_play = check_number("self_play", settings["self_play"], high=1.0)
        self.pool_size = check_count("pool_size", settings["pool_size"])
        self.snapshot_interval = check_count("snapshot_interval", settings["snapshot_interval"])
        self._share_seats = settings["share_seats"]
        if self.share_seats is not None:
            check_flag("share_seats", self.share_seats)
        if self.share_seats and len(like_sides(self.roster, self._opposed_sides)) < len(self.sides):
            raise ValueError("This league has a model for each side, which cannot be merged. Leave share_seats out.")
        shared = [side for side in self.sides if len(side.view.seats) > 1 and not self.share_seats]
        self._seat_checks = {side: SeatCheck(self.roster, side.view) for side in shared}
        for side, check in self._seat_checks.items():
            # An entity policy ignores the entities' order and the hidden ones, which may be all that shows the seat.
            if self.share_seats is False or side.model.policy.reads_entities:
                check.passes = False
        self._matchmaker = Matchmaker(self.sides, self.seed)
        self._matchmaker.self_play = self.self_play
        # The seats of new episodes are drawn before the sides look at them.
        self.collector.learners.insert(1, self._matchmaker)

    def _get_progress(self) -> dict[str, Any]:
        seat_checks = {str(self.sides.index(side)): check.state_dict() for side, check in self._seat_checks.items()}
        return super()._get_progress() | {"matchmaker": self._matchmaker.state_dict(), "seat_checks": seat_checks}

    def _set_progress(self, progress: Mapping[str, Any]) -> None:
        super()._set_progress(progress)
        self._matchmaker.load_state_dict(progress["matchmaker"])
        for side, check in self._seat_checks.items():
            saved = progress.get("seat_checks", {}).get(str(self.sides.index(side)))
            if saved is not None and check.passes:
                check.load_state_dict(saved)
