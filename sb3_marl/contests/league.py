"""Self-play against a pool of past selves."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.utils import LinearSchedule

from sb3_marl.algorithms import MAPPO
from sb3_marl.contests.contest import Contest
from sb3_marl.contests.matchmaker import Matchmaker
from sb3_marl.contests.side_learner import SideLearner, algorithm_class
from sb3_marl.contests.sides import like_sides, make_sides, settings_for_seats
from sb3_marl.spaces.groups import Groups
from sb3_marl.training.algorithm import MultiAgentAlgorithm
from sb3_marl.training.collector import Transition
from sb3_marl.utils.validation import check_count, check_keys, check_number, keyword_defaults

_OWN_ARGUMENTS = ("sides", "self_play", "pool_size", "snapshot_interval")


def self_play_defaults(algorithm: type[MultiAgentAlgorithm], has_turns: bool, n_envs: int) -> dict[str, Any]:
    """The settings that differ from an algorithm's own in a league."""
    defaults: dict[str, Any] = {"gamma": 0.99} if has_turns else {}
    if issubclass(algorithm, MAPPO):
        # Plain self-play goes round in circles where information is hidden. Entropy and an anchor damp that.
        defaults |= {
            "learning_rate": LinearSchedule(1e-3, 0.0, 1.0),
            "ent_coef": LinearSchedule(0.1, 0.045, 1.0),
            "anchor_coef": 0.5,
            "anchor_tau": 0.003,
        }
        # Many env copies make a large rollout. Small steps through it would only add noise to those circles.
        defaults["batch_size"] = max(n_envs, keyword_defaults(algorithm)["batch_size"])
    return defaults


class League(Contest):
    """Trains by playing against itself, and against snapshots of its past.

    Sides whose agents have equal spaces share one model, which can take any of their seats. Unlike sides have one each.

    :param algorithm: a class such as ``IPPO``.
    :param env: anything that an algorithm takes as its env, with turns or without.
    :param sides: who plays together, written like ``policy_groups``. By default each role is a side or, if there is
        only one role, each agent.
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

    def __init__(
        self,
        algorithm: type[MultiAgentAlgorithm] | str,
        env: Any,
        *,
        sides: Groups | None = None,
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
        super().__init__(seed, verbose, tensorboard_log, device)
        self._first_env(env)
        all_sides = make_sides(self.roster, sides)
        if len(all_sides) < 2:
            raise ValueError("sides puts all agents on one side, so there is nobody to play against. Name two or more.")
        settings = self_play_defaults(algorithm, self.roster.has_turns, self.n_envs) | settings
        for seats in like_sides(self.roster, all_sides):
            own = self._side_settings(settings_for_seats(self.roster, seats, settings))
            self._add_side(SideLearner.build(algorithm, own, self.roster, seats, self.n_envs))
        self.set_random_seed(self.seed)
        self._take_own_settings(self_play=self_play, pool_size=pool_size, snapshot_interval=snapshot_interval)

    def observe(self, transition: Transition) -> None:
        interval = self.snapshot_interval
        snapshots_before = self.num_timesteps // interval
        super().observe(transition)
        self._matchmaker.self_play = self.self_play
        if self.num_timesteps // interval > snapshots_before:
            for population in self._matchmaker.populations:
                population.pool.take_snapshot(self.pool_size)
                self._matchmaker.feature_snapshots(population)

    def dump_logs(self) -> None:
        populations = self._matchmaker.populations
        for population, label in zip(populations, self._side_labels(), strict=True):
            self.logger.record(f"pool{label}/snapshots", len(population.pool.snapshots))
            tried = self._matchmaker.tried_snapshots(population)
            if not tried:
                continue
            returns = [snapshot.learner_return for snapshot in tried]
            self.logger.record(f"pool{label}/return_against", float(np.mean(returns)))
            self.logger.record(f"pool{label}/return_against_hardest", min(returns))
            # The returns of unlike sides cannot be compared, so nobody wins there.
            if len(populations) == 1:
                scores = [snapshot.learner_score for snapshot in tried]
                self.logger.record("pool/score_against", float(np.mean(scores)))
                self.logger.record("pool/score_against_hardest", min(scores))
        super().dump_logs()

    def _own_settings(self) -> dict[str, Any]:
        return {"self_play": self.self_play, "pool_size": self.pool_size, "snapshot_interval": self.snapshot_interval}

    def _take_own_settings(self, **settings: Any) -> None:
        self.self_play = check_number("self_play", settings["self_play"], high=1.0)
        self.pool_size = check_count("pool_size", settings["pool_size"])
        self.snapshot_interval = check_count("snapshot_interval", settings["snapshot_interval"])
        self._matchmaker = Matchmaker(self.sides, self.seed)
        self._matchmaker.self_play = self.self_play
        # The seats of new episodes are drawn before the sides look at them.
        self.collector.learners.insert(1, self._matchmaker)

    def _get_progress(self) -> dict[str, Any]:
        return super()._get_progress() | {"matchmaker": self._matchmaker.state_dict()}

    def _set_progress(self, progress: Mapping[str, Any]) -> None:
        super()._set_progress(progress)
        self._matchmaker.load_state_dict(progress["matchmaker"])
