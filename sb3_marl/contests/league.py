"""Self-play against a pool of past selves."""

import copy
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback

from sb3_marl.contests.checkpoints import SavableContest
from sb3_marl.contests.matchmaker import Matchmaker
from sb3_marl.contests.settings import run_settings, settings_of_all_sides
from sb3_marl.contests.side_check import SideCheck
from sb3_marl.contests.side_learner import SideLearner
from sb3_marl.contests.sides import algorithm_class, like_sides, make_sides, settings_agree, settings_for_sides
from sb3_marl.envs.transition import Transition
from sb3_marl.spaces.groups import Groups
from sb3_marl.spaces.roster import Roster
from sb3_marl.spaces.views import Side
from sb3_marl.training.algorithm import MultiAgentAlgorithm
from sb3_marl.utils.schedules import DecayingRate
from sb3_marl.utils.settings import count, flag, number, optional
from sb3_marl.utils.validation import check_keys, keyword_defaults, listing

#: The league's own settings, each with its check.
_SETTINGS = {
    "share_sides": optional(flag),
    "self_play": number(high=1.0),
    "pool_size": count(),
    "snapshot_interval": count(),
}
#: Plain self-play goes round in circles where information is hidden. Entropy and an anchor damp that.
_DAMPING = {"ent_coef": 0.05, "anchor_coef": 0.5, "anchor_tau": 0.003}
#: Ranks ask each other this often whether one of them has found that sides cannot share a model.
_STEPS_BETWEEN_MEETINGS = 32


def self_play_defaults(algorithm: type[MultiAgentAlgorithm], has_turns: bool, n_envs: int) -> dict[str, Any]:
    """The settings that differ from an algorithm's own in a league."""
    defaults: dict[str, Any] = {"gamma": 0.99} if has_turns else {}
    if _DAMPING.keys() <= algorithm.SETTINGS.keys():
        defaults |= {"learning_rate": DecayingRate(1e-3, halved_after=2000), **_DAMPING}
        # Many env copies make a large rollout. Small steps through it would only add noise to those circles.
        defaults["batch_size"] = max(n_envs, keyword_defaults(algorithm)["batch_size"])
    return defaults


def _sides_by_model(
    roster: Roster, all_sides: list[Side], share_sides: bool | None, settings: Mapping[str, Any]
) -> list[list[Side]]:
    """Which sides start out with one model."""
    may_share = roster.has_turns if share_sides is None else share_sides
    by_model = []
    for sides in like_sides(roster, all_sides):
        # One multiplier for several sides would only bound the mean of their costs.
        has_limits = len(sides) > 1 and bool(settings.get("cost_limits"))
        if may_share and settings_agree(roster, sides, settings) and not has_limits:
            by_model.append(sides)
        elif share_sides and has_limits:
            raise ValueError(
                "Each side keeps its own cost_limits, so sides cannot share a model. Leave share_sides out."
            )
        elif share_sides:
            raise ValueError(
                f"The settings differ between {listing(sides)}, so they cannot share a model. Leave share_sides out."
            )
        else:
            by_model += [[side] for side in sides]
    return by_model


class League(SavableContest):
    """Trains by playing against itself, and against snapshots of its past.

    Each side has a model and a pool of its own, except that the players of a board game share them.

    :param algorithm: a class such as ``IPPO``.
    :param env: anything that an algorithm takes as its env, with turns or without.
    :param sides: who plays together, written like ``policy_groups``. By default each role is a side or, if there is
        only one role, each agent.
    :param share_sides: whether sides with equal spaces share one model, which is not told which it plays. By default
        they do in a turn-based game, for as long as their observations show the side. True suits a symmetric game.
    :param self_play: the share of episodes in which the latest model plays all sides. In the others it plays one,
        against snapshots: in half of them any, and in half one that it still does badly against.
    :param pool_size: the most snapshots that are kept of each model.
    :param snapshot_interval: timesteps between snapshots.
    :param seed: seeds the league, its env and the global generators.
    :param verbose: 1 prints the logs.
    :param tensorboard_log: a folder for TensorBoard logs.
    :param device: where the networks go.
    :param distributed: under ``torchrun``, the processes train this one league together.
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
        share_sides: bool | None = None,
        self_play: float = 0.8,
        pool_size: int = 20,
        snapshot_interval: int = 20_000,
        seed: int | None = None,
        verbose: int = 0,
        tensorboard_log: str | None = None,
        device: th.device | str = "auto",
        distributed: bool = False,
        **settings: Any,
    ) -> None:
        algorithm = algorithm_class(algorithm)
        for name in settings.keys() - {"policy", *keyword_defaults(algorithm)}:
            # The algorithm refuses what it does not know, but could not suggest one of the league's own arguments.
            if get_close_matches(name, ["sides", *_SETTINGS], cutoff=0.75):
                check_keys("League", [name], ["sides", *_SETTINGS])
        early_attributes = set(vars(self))
        super().__init__(env, seed, verbose, tensorboard_log, device, distributed)
        all_sides = make_sides(self.roster, sides)
        if len(all_sides) < 2:
            raise ValueError("sides puts all agents on one side, so there is nobody to play against. Name two or more.")
        settings = self_play_defaults(algorithm, self.roster.has_turns, self.n_envs) | settings
        for own in _sides_by_model(self.roster, all_sides, share_sides, settings):
            self._add_model(algorithm, settings_for_sides(self.roster, own, settings, own[0]), own)
        self._finish(early_attributes, share_sides, self_play, pool_size, snapshot_interval)
        self._seed_run(self.seed)

    def _finish(  # type: ignore[override]
        self,
        early_attributes: Iterable[str],
        share_sides: bool | None,
        self_play: float,
        pool_size: int,
        snapshot_interval: int,
    ) -> None:
        self._share_sides = share_sides
        self.self_play = self_play
        self.pool_size = pool_size
        self.snapshot_interval = snapshot_interval
        self._own_settings()
        if share_sides and len(like_sides(self.roster, self._opposed_sides)) < len(self.learners):
            raise ValueError("This league has a model for each side, which cannot be merged. Leave share_sides out.")
        shared = [learner for learner in self.learners if len(learner.view.sides) > 1 and not share_sides]
        self._side_checks = {learner: SideCheck(learner.view) for learner in shared}
        for learner, check in self._side_checks.items():
            # An entity policy ignores the entities' order and the hidden ones, which may be all that shows the side.
            if share_sides is False or learner.model.policy.reads_entities:
                check.passes = False
        #: The learners whose sides must stop sharing a model before the next step.
        self._to_split: list[SideLearner] = []
        self._matchmaker = Matchmaker(self.learners)
        self._seed_matchmaker(self.seed)
        super()._finish(early_attributes)

    @property
    def share_sides(self) -> bool | None:
        """It cannot change, since the models were built from it."""
        return self._share_sides

    @property
    def _opposed_sides(self) -> tuple[Side, ...]:
        """Evaluations let it play each of these against random agents."""
        return tuple(tuple(side) for _, _, side in self._sides())

    def get_settings(self) -> dict[str, Any]:
        """The settings as they are now, with the sides'. ``League(algorithm, env, **settings)`` is an equal league."""
        sides = {f"side_{number}": list(side) for number, side in enumerate(self._opposed_sides)}
        return {"sides": sides, **self._own_settings(), **run_settings(self), **settings_of_all_sides(self.learners)}

    def _own_settings(self) -> dict[str, Any]:
        """As they are now, after their checks."""
        return {name: check(name, getattr(self, name)) for name, check in _SETTINGS.items()}

    def _enlist(self) -> None:
        super()._enlist()
        # New episodes get their players before the models look at them.
        self.collector.learners = [self, self._matchmaker, *self.learners]

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        self._check_equal_on_ranks("start training")
        self._matchmaker.self_play = self.self_play
        result = super()._setup_learn(*args, **kwargs)
        for learner, check in self._side_checks.items():
            # With a replay buffer for each side, each step gets the reward of its own side's discriminators.
            if learner.why_not_relabeled:
                check.passes = False
        self._find_splits()
        return result

    def _check_equal_on_ranks(self, topic: str) -> None:
        if not self.trainer.ranks.all_equal(topic, repr(self._own_settings())):
            raise ValueError(f"The ranks differ in one of {listing(_SETTINGS)}. Run the same script on each.")

    def _seed_run(self, seed: int | None) -> None:
        super()._seed_run(seed)
        self._seed_matchmaker(seed)

    def _seed_matchmaker(self, seed: int | None) -> None:
        self._matchmaker.seed(int(np.random.randint(2**31)) if seed is None else seed, self.trainer.ranks.rank)

    # What the collector calls.

    def observe(self, transition: Transition) -> None:
        self._matchmaker.self_play = self.self_play
        before = self._lifetime_timesteps  # The models have not counted this step yet.
        if (before + transition.n_timesteps) // self.snapshot_interval > before // self.snapshot_interval:
            self._check_equal_on_ranks("go on training")
            self._matchmaker.take_snapshots(self.pool_size)
        for check in self._side_checks.values():
            check.add(transition.observation)
        if self.trainer.ranks.is_alone or self._matchmaker.n_steps % _STEPS_BETWEEN_MEETINGS == 0:
            self._find_splits()

    def _find_splits(self) -> None:
        ranks = self.trainer.ranks
        checks = self._side_checks.items()
        self._to_split = [learner for learner, check in checks if not ranks.all("go on training", check.passes)]

    def update_is_due(self) -> bool:
        return bool(self._to_split)

    def update_if_due(self) -> None:
        """Give each side a model of its own, where one model can no longer tell its sides apart."""
        if not self._to_split:
            return
        while self._to_split:
            self._split(self._to_split.pop(0))
        self._enlist()
        self.collector.reset()

    def _split(self, shared: SideLearner) -> None:
        """The first side keeps the model, and each other gets a copy with a seed of its own."""
        shared.update_if_due()
        model = shared.model
        model._drop_steps()  # They mix the sides.
        for name in model.extras:
            setattr(model, name, None)  # Each model builds a new buffer. A copy of this one would fill its memory.
        models = [model]
        for _ in shared.view.sides[1:]:
            models.append(copy.deepcopy(model))
            models[-1].seed_generators(model.trainer.draw_seed())
        learners = [SideLearner(own, self.roster, [side]) for own, side in zip(models, shared.view.sides, strict=True)]
        for learner in learners:
            learner.connect(self.collector.attached_driver())
            learner.model.prepare_run()
        index = self.learners.index(shared)
        self.learners[index : index + 1] = learners
        self._matchmaker.split_pool(index, learners)
        del self._side_checks[shared]

    # Logs and files.

    def dump_logs(self) -> None:
        sides_are_alike = len(like_sides(self.roster, self._opposed_sides)) == 1
        for pool, label in zip(self._matchmaker.pools, self._log_labels(), strict=True):
            self.logger.record(f"pool{label}/snapshots", len(pool.snapshots))
            tried = [snapshot for snapshot in pool.snapshots if snapshot.n_episodes]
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

    def _get_progress(self) -> dict[str, Any]:
        checks = {learner.name: check.state_dict() for learner, check in self._side_checks.items()}
        return super()._get_progress() | {"matchmaker": self._matchmaker.state_dict(), "side_checks": checks}

    def _set_progress(self, progress: Mapping[str, Any]) -> None:
        super()._set_progress(progress)
        self._matchmaker.load_state_dict(progress["matchmaker"])
        for learner, check in self._side_checks.items():
            # A league that was saved with share_sides=True had no checks.
            if check.passes and learner.name in progress["side_checks"]:
                check.load_state_dict(progress["side_checks"][learner.name])

    def _leave_borrowed_run(self) -> None:
        super()._leave_borrowed_run()
        self._seed_matchmaker(self.trainer.draw_seed())
