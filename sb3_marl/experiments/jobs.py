"""One run of a sweep, wherever it is carried out."""

import json
import traceback
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

from sb3_marl.algorithms import load, register_algorithm
from sb3_marl.backends.threads import set_threads
from sb3_marl.experiments.folders import RunFolder
from sb3_marl.experiments.infos import plain_infos
from sb3_marl.experiments.logs import warning_if_unwritable
from sb3_marl.experiments.runs import Options, Run, resume
from sb3_marl.experiments.scores import FIRST_SCORING_SEED, Scores, plain_returns, score_model
from sb3_marl.experiments.user_algorithms import registered_among
from sb3_marl.training.algorithm import MultiAgentAlgorithm
from sb3_marl.training.step_callbacks import BlindCallback
from sb3_marl.utils.files import write_file
from sb3_marl.utils.text import printable

_REPORTS_PER_RUN = 50


@dataclass(frozen=True)
class Ended:
    """The end of a job."""

    #: Why the run failed, in a line, if it did.
    error: str | None = None
    details: str = ""


#: Each event is a job's index, with its progress from 0 to 1, or with its end.
Events = Generator[tuple[int, float | Ended], None, None]


@dataclass(frozen=True)
class Job:
    run: Run
    folder: RunFolder
    n_episodes: int
    device: str
    n_threads: int
    #: The algorithms of ``register_algorithm``, which the job's process must register again.
    registered: dict[str, type[MultiAgentAlgorithm]] = field(default_factory=dict)

    def is_done(self) -> bool:
        with suppress(OSError, ValueError):
            counts = {len(returns) for returns in Scores.read(self.folder).returns.values()}
            return counts == {self.n_episodes} and self.folder.model.is_file()
        return False

    def carry_out(self, report: Callable[[float], object]) -> Ended:
        """Train, or go on training, and score the model."""
        run = self.run
        folder = self.folder
        try:
            set_threads(self.n_threads)
            for name, algorithm in self.registered.items():
                register_algorithm(algorithm, name)
            if not folder.is_finished():
                options = Options(self.device, verbose=0)
                signal_number = resume(run, folder, options, _Progress(run.n_timesteps, report))
                if signal_number is not None:
                    return Ended("it was stopped by a signal")
            with closing(run.make_scoring_env(self.n_episodes)) as env:
                model = load(folder.model, device=self.device)
                result = score_model(model, env, self.n_episodes, seed=FIRST_SCORING_SEED)
            if infos := plain_infos(result):
                write_file(folder.infos, json.dumps(infos))
            write_file(folder.scores, json.dumps(plain_returns(result)))
        except (Exception, SystemExit) as error:
            return Ended(f"{type(error).__name__}: {error}", traceback.format_exc())
        return Ended()

    def record(self, ended: Ended) -> str:
        """Keep an error in the run's folder, and return a line on how the run went."""
        run = self.run
        name = printable(f"{run.algo} {run.variant}".rstrip() + f" on {run.env}, seed {run.seed}")
        if ended.error is None:
            self.folder.error.unlink(missing_ok=True)
            return f"{name}: {Scores.read(self.folder)}"
        with warning_if_unwritable(self.folder.error):
            write_file(self.folder.error, ended.details or ended.error)
        return f"{name} FAILED, see {self.folder.error}: {printable(ended.error)}"


def jobs_in(runs: Sequence[Run], log_folder: str | Path, n_episodes: int, device: str, n_threads: int) -> list[Job]:
    """Each run gets the folder of an earlier one with the same algorithm, env, seed and settings, or a new one."""
    earlier = {}
    for algo, env in dict.fromkeys((run.algo, run.env) for run in runs):
        for folder in RunFolder.existing(log_folder, algo, env).values():
            with suppress(OSError, ValueError, TypeError):  # It is not a run of ours.
                identity = Run.read(folder).identity()
                if identity not in earlier or folder.is_finished():
                    earlier[identity] = folder
    jobs = []
    for run in runs:
        known = earlier.get(run.identity())
        folder = known or RunFolder.create(log_folder, run.algo, run.env)
        options = Options().on_top_of(known.arguments()) if known else Options()
        run.describe_in(folder, options.lasting())
        jobs.append(Job(run, folder, n_episodes, device, n_threads, registered_among(run.algorithm_names())))
    return jobs


class _Progress(BlindCallback):
    """Reports the share of its steps that a run has taken."""

    def __init__(self, total: int, report: Callable[[float], object]) -> None:
        super().__init__()
        self._total = total
        self._report = report
        self._reported = 0.0

    def _on_step(self) -> bool:
        share = min(self.num_timesteps / self._total, 1.0)
        if share >= self._reported + 1 / _REPORTS_PER_RUN:
            self._report(share)
            self._reported = share
        return True
