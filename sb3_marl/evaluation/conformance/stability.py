"""Checks that a game which an algorithm has solved stays solved while training goes on."""

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback

from sb3_marl.evaluation.conformance.games import MANY_ENVS, N_ENVS, Echo, Matching, Puzzle, Recall
from sb3_marl.evaluation.conformance.subject import Fault, NotApplicable, Subject
from sb3_marl.evaluation.evaluate import evaluate_agents

#: The share of right decisions from which a game counts as solved.
SOLVED = 0.95
#: New weights may decide rightly by chance, so it takes this many such scores in a row. The middle one gives the time.
_IN_A_ROW = 5
#: Training goes on for this many times the steps that solved the game.
_OVERTRAINING = 10
#: Values may exceed what the rewards allow by this factor, for an entropy bonus and the critics' errors.
_VALUE_SLACK = 2


class Overtraining(BaseCallback):
    """Scores a model as it learns a game, and stops it after ten times the steps that it took to solve it.

    :param game: a copy of the training game, with returns from -1 (all decisions wrong) to 1 (all right).
    :param interval: the fewest timesteps between two scores. There is no new score without a new update.
    :param patience: the timesteps after which a model that has not solved the game is stopped.
    """

    def __init__(self, game: Puzzle, interval: int, patience: int) -> None:
        super().__init__()
        game.rounds_levers = True
        self._game = game
        self._interval = interval
        self._patience = patience
        self._scored_at = 0
        self._scored_updates = 0
        self._streak: list[int] = []
        self.solved_at: int | None = None
        #: The lowest share of right decisions since then, and its timestep.
        self.lowest = 1.0
        self.lowest_at = 0

    def _on_step(self) -> bool:
        n_updates = self.model.updater.n_updates  # type: ignore[attr-defined]
        if n_updates > self._scored_updates and self.num_timesteps >= self._scored_at + self._interval:
            self._scored_at = self.num_timesteps
            self._scored_updates = n_updates
            self._note(self._score())
        last_step = self._patience if self.solved_at is None else _OVERTRAINING * self.solved_at
        return self.num_timesteps < last_step

    def _score(self) -> float:
        """The share of right decisions with deterministic actions, for the worst agent."""
        returns = evaluate_agents(self.model, self._game, N_ENVS, seed=0).returns
        # In some games the first agent dies before any reward.
        worst = min(returns[agent].mean() for agent in list(returns)[1:])
        return float(1 + worst) / 2

    def _note(self, score: float) -> None:
        if self.solved_at is None:
            self._streak = [*self._streak, self.num_timesteps] if score >= SOLVED else []
            if len(self._streak) == _IN_A_ROW:
                self.solved_at = self._streak[_IN_A_ROW // 2]
        elif score < self.lowest:
            self.lowest = score
            self.lowest_at = self.num_timesteps


def check_stability(subject: Subject) -> None:
    space = subject.simple_spaces[0]
    # The learning rate is constant, since one that decays to 0 would hide the fault.
    if subject.is_off_policy:
        _check_values(subject, space)
        game: Puzzle = Matching(space)
        model = subject.build(Matching(space, MANY_ENVS), learning_starts=2 * MANY_ENVS, gradient_steps=8)
    else:
        # Forgetting comes from many epochs on a rollout without a mistake. It is rare, so eight agents play.
        game = Echo(space)
        model = subject.build(Echo(space), n_epochs=20)
    run = Overtraining(game, interval=MANY_ENVS, patience=subject.long_run)
    model.learn(_OVERTRAINING * subject.long_run, run, log_interval=None)
    if run.solved_at is None:
        raise NotApplicable(f"it did not solve the game in {subject.long_run} steps")
    if run.lowest < SOLVED:
        raise Fault(
            f"The team had solved a game after {run.solved_at} steps, but at step {run.lowest_at} only "
            f"{run.lowest:.0%} of its decisions were right. Once a game is solved, advantages and TD errors are only "
            "noise, so see that nothing scales them up again. Add probability_leak_loss to a policy gradient."
        )


def _check_values(subject: Subject, space: spaces.Space) -> None:
    """No reward of ``Recall`` is larger than 1, so no value is larger than ``1 / (1 - gamma)``."""
    model = subject.solve(Recall, space, learning_rate=0.02, gradient_steps=4)
    every_state = np.array([[signal, time / Recall.LENGTH] for signal in (-1, 1) for time in range(Recall.LENGTH)])
    observations = dict.fromkeys(model.agents, every_state)
    answer = model.q_values(observations, model.predict(observations, deterministic=True)[0])
    values = answer[0] if isinstance(answer, tuple) else answer  # With LSTMs, their state comes too.
    mean_size = np.abs(list(values.values())).mean()
    allowed = 1 / (1 - model.gamma) if model.gamma < 1 else np.inf
    if mean_size > _VALUE_SLACK * allowed:
        raise Fault(
            f"The critics' values have run away to {mean_size:.3g}, where the rewards allow {allowed:.3g}. Nobody acts "
            "on the last observation before a time limit, so its value is never corrected. Pass next values through "
            "bounded_values."
        )
