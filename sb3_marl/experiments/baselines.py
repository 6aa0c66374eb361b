"""Teams to compare models with: a random one, and the user's own rules."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pkgutil import resolve_name
from typing import NamedTuple

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_marl.envs.driver import EnvDriver
from sb3_marl.evaluation.evaluate import Evaluation, play
from sb3_marl.experiments.scores import each_side_against_random
from sb3_marl.players.controllers import RANDOM, make_controllers, sampling_from
from sb3_marl.training.collector import Collector
from sb3_marl.training.eval_envs import warn_if_endless
from sb3_marl.training.opposed_sides import OpposedSides, Sides
from sb3_marl.utils.text import printable
from sb3_marl.utils.typed_text import shortened
from sb3_marl.zoo.settings import MAX_MESSAGE

RANDOM_NAME = "random"
#: How long a team that nobody asked for may play in one env. Random actions may never end an episode.
SECONDS_UNASKED = 10.0

#: It is called before each step of an env.
BeforeStep = Callable[[], bool]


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
        """On the episodes of ``score_model``.

        :param sides: those that the model plays against random agents. A baseline then does so too.
        """
        if sides:
            return each_side_against_random(self.policy, sides, env, n_episodes, seed, before_step)
        return play(self.policy, env, n_episodes, True, seed, before_step)

    def evaluation_return(self, env: VecEnv, n_episodes: int, seed: int, before_step: BeforeStep) -> float:
        """The mean over agents, on the episodes of ``--eval-freq``: one copy is seeded once, and then plays on."""
        driver = EnvDriver(env)
        driver.report_waiting(False)
        collector = Collector(make_controllers(self.policy, driver.roster, True, n_envs=1), driver)
        env.seed(seed)
        collector.reset()
        returns = np.zeros((n_episodes, len(driver.roster)))
        n_finished = 0
        episode_length = 0
        with sampling_from(seed):
            while n_finished < n_episodes and before_step():
                step = collector.step().step
                returns[n_finished] += step.rewards[0]
                n_finished += int(step.dones[0])
                episode_length = 0 if step.dones[0] else episode_length + 1
                warn_if_endless(episode_length)
        # In a zero-sum game the runs were scored against random agents. A random team has met those already.
        sides = None if self.policy is RANDOM else OpposedSides(env, before_step).for_returns(returns)
        return self.score(env, n_episodes, seed, before_step, sides).mean if sides else float(returns.mean())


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
