"""Teams to compare models with: a random one, and the user's own rules."""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pkgutil import resolve_name
from typing import NamedTuple

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_marl.evaluation.evaluate import Evaluation
from sb3_marl.experiments.scores import BeforeStep, score_model
from sb3_marl.players.lineup import RANDOM
from sb3_marl.training.scoring.opposed_sides import OpposedSides, Sides
from sb3_marl.utils.text import MAX_MESSAGE, printable, shortened

RANDOM_NAME = "random"
#: How long the random team may play in one env, unless the user has asked for it. Its episodes may never end.
SECONDS_UNASKED = 10.0


class Baseline(NamedTuple):
    name: str
    #: A function from ``{agent: observation}`` to ``{agent: action}``, or ``RANDOM``.
    policy: object
    #: False for the random team that is shown by default.
    is_asked: bool = True

    @contextmanager
    def playing(self, env: str, extra_seconds: float = 0.0) -> Iterator[BeforeStep]:
        """Explains a failure in the block. Unasked, a team is left out if it fails or is slow, and the command goes on.

        :param extra_seconds: are added to ``SECONDS_UNASKED``.
        """
        deadline = time.monotonic() + SECONDS_UNASKED + extra_seconds

        def before_step() -> bool:
            if not self.is_asked and time.monotonic() >= deadline:
                raise ValueError("It takes long. To wait for it, add --baseline random.")
            return True

        try:
            # What a rule or an env prints must not get into the table.
            with redirect_stdout(sys.stderr):
                yield before_step
        except Exception as error:
            cause = str(error) if isinstance(error, ValueError) else f"It raised {error!r}."
            if self.is_asked:
                advice = "" if isinstance(error, ValueError) else " --traceback shows where."
                raise ValueError(f"--baseline {self.name} failed on {printable(env)}. {cause}{advice}") from error
            print(f"Leaving out the random team on {printable(env)}. {shortened(cause, MAX_MESSAGE)}", file=sys.stderr)

    def score(
        self, env: VecEnv, n_episodes: int, seed: int | None, before_step: BeforeStep, sides: Sides = ()
    ) -> Evaluation:
        """:param sides: those that the model plays against random agents. A baseline then does so too."""
        return score_model(self.policy, env, n_episodes, seed, True, sides, before_step)

    def evaluation_return(self, env: VecEnv, n_episodes: int, seed: int, before_step: BeforeStep) -> float:
        """The mean over agents, as ``--eval-freq`` would score it."""
        result = self.score(env, n_episodes, seed, before_step)
        if self.policy is RANDOM:
            return result.mean
        # In a zero-sum game the runs were scored against random agents, and so must a rule be.
        sides = OpposedSides(env, before_step).for_returns(np.array(list(result.returns.values())).T)
        return self.score(env, n_episodes, seed, before_step, sides).mean if sides else result.mean


def find_baselines(names: Sequence[str], with_random: bool) -> list[Baseline]:
    """:param with_random: add the random team, unasked, if it is not among the names."""
    baselines = [Baseline(name, RANDOM if name == RANDOM_NAME else _rule(name)) for name in dict.fromkeys(names)]
    if with_random and RANDOM_NAME not in names:
        baselines.append(Baseline(RANDOM_NAME, RANDOM, is_asked=False))
    return baselines


def _rule(name: str) -> object:
    module, _, function = name.partition(":")
    if not (module and function) or module.endswith(".py"):
        raise ValueError(f"--baseline takes random or module:function, such as rules:greedy, and not {name!r}.")
    try:
        rule = resolve_name(name)
    except Exception as error:  # Importing runs the user's code.
        raise ValueError(
            f"--baseline {name} cannot be imported: {error!r}. Name a function of a module that is installed, in the "
            "working folder or on PYTHONPATH."
        ) from error
    if not callable(rule) or isinstance(rule, type):
        raise ValueError(f"--baseline {name} is no function from {{agent: observation}} to {{agent: action}}.")
    return rule
