"""``--track``: sends a run's settings, logs and final score to W&B or MLflow."""

import zlib
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, fields, replace
from types import TracebackType
from typing import Any, Self

import numpy as np
from stable_baselines3.common.logger import KVWriter

from sb3_marl.algorithms import load
from sb3_marl.diagnostics.episodes import log_labels
from sb3_marl.evaluation.evaluate import Evaluation
from sb3_marl.experiments.folders import RunFolder
from sb3_marl.experiments.logs import say, warn_once, warning_if_unwritable
from sb3_marl.experiments.methods import Model
from sb3_marl.experiments.runs import Options, Run
from sb3_marl.experiments.scores import FIRST_SCORING_SEED, score_model
from sb3_marl.experiments.shown_settings import shown_settings
from sb3_marl.offline.evaluation import OfflineEvaluation
from sb3_marl.tracking import MLflowOutputFormat, WandbOutputFormat
from sb3_marl.tracking.base import TrackingFormat, status_after
from sb3_marl.utils.files import write_file
from sb3_marl.utils.yaml_reader import read_yaml
from sb3_marl.utils.yaml_writer import to_yaml
from sb3_marl.version import __version__

SERVICES: dict[str, type[TrackingFormat]] = {"wandb": WandbOutputFormat, "mlflow": MLflowOutputFormat}
#: A grid's labels can be long. This leaves room for a seed within 128 characters.
_LONGEST_GROUP = 110
#: The settings of a run that its model does not know.
_RUN_SETTINGS = ("n_timesteps", "n_envs", "n_workers", "env_kwargs")


@dataclass(frozen=True)
class Tracking:
    """Where a run is tracked. Its folder keeps this, so that it can go on there."""

    service: str
    project: str | None = None
    #: Only W&B has one.
    entity: str | None = None
    group: str | None = None
    tags: Sequence[str] = ()
    #: The service's id, once the run has started.
    run_id: str | None = None

    @classmethod
    def recorded_in(cls, folder: RunFolder) -> "Tracking | None":
        if not folder.tracking.is_file():
            return None
        record = read_yaml(folder.tracking)
        names = {entry.name for entry in fields(cls)}
        if not (isinstance(record, dict) and record.keys() == names and record["service"] in list(SERVICES)):
            raise ValueError(f"{folder.tracking} is not as sb3-marl train wrote it. Restore it, or remove it.")
        return cls(**record)

    def continuing(self, folder: RunFolder) -> "Tracking":
        """The folder's own tracked run, if it has one in this service."""
        earlier = Tracking.recorded_in(folder)
        if earlier is None or earlier.service != self.service:
            return self
        moves_project = self.project not in (None, earlier.project)
        moves_entity = self.entity not in (None, earlier.entity)
        if moves_project or moves_entity:
            raise ValueError(
                f"{folder.path} goes on in its tracked run, in the project {earlier.project!r}. Name no other project "
                f"or entity, or remove {folder.tracking} to start a new tracked run."
            )
        return earlier

    def prepare(self) -> None:
        """Refuse a missing library, login or store."""
        SERVICES[self.service].prepare(self.project)

    def open(self, settings: Mapping[str, Any], name: str) -> TrackingFormat:
        options = {key: value for key, value in asdict(self).items() if key != "service" and value is not None}
        return SERVICES[self.service](settings, name=name, **options)


def group_name(run: Run) -> str:
    """What the seeds of one setting share."""
    name = "__".join(part for part in (run.env, run.algo, run.variant) if part)
    if len(name) <= _LONGEST_GROUP:
        return name
    return f"{name[: _LONGEST_GROUP - 9]}-{zlib.crc32(name.encode()):08x}"


class TrackedRun(KVWriter):
    """A context around a run and its scoring. It outlives the run's logger, to which ``start`` adds it.

    :param tracking: with None, nothing is sent.
    """

    def __init__(self, run: Run, tracking: Tracking | None, verbose: int = 0) -> None:
        self._run = run
        self._tracking = tracking
        self._verbose = verbose
        self._format: TrackingFormat | None = None
        self._model: Model | None = None
        self._is_finished = False

    def __enter__(self) -> Self:
        return self

    def start(self, model: Model, folder: RunFolder) -> None:
        """Open the tracked run, and note its id in the folder."""
        if self._tracking is None:
            return
        run = self._run
        recorded = folder.settings()
        settings = {"algo": run.algo, "env": run.env, "seed": run.seed, "sb3_marl_version": __version__}
        settings |= {"variant": run.variant} if run.variant else {}
        settings |= {key: recorded[key] for key in _RUN_SETTINGS if key in recorded}
        self._format = self._tracking.open(settings | shown_settings(model), f"{group_name(run)}__{run.seed}")
        self._model = model
        model.logger.output_formats.append(self)
        record = replace(self._tracking, project=self._format.project, run_id=self._format.run_id)
        with warning_if_unwritable(folder.tracking):
            write_file(folder.tracking, to_yaml(asdict(record)))
        if self._verbose:
            say(f"Tracking in {record.service}, as the run {record.run_id} of {record.project}")

    def write(self, key_values: dict[str, Any], key_excluded: dict[str, tuple[str, ...]], step: int = 0) -> None:
        if self._format is not None:
            self._format.write(key_values, key_excluded, step)

    def close(self) -> None:
        """The logger closes when training ends, but the final score is still to come."""

    def score_and_finish(self, folder: RunFolder, options: Options) -> None:
        """Score the saved model as a sweep does, on as many episodes as an evaluation has."""
        if self._model is None:
            return
        self._is_finished = True
        if not self._model.ep_info_buffer:  # This env's episodes may never end.
            warn_once("No episode has ended in training, so the tracked run gets no final score.")
            return
        n_episodes = options.on_top_of(folder.arguments()).eval_episodes
        with closing(self._run.make_scoring_env(n_episodes)) as env:
            result = score_model(load(folder.model, device=options.device), env, n_episodes, FIRST_SCORING_SEED)
        self.finish_with_returns(result)

    def finish_with_returns(self, result: Evaluation) -> None:
        by_agent = np.mean(list(result.returns.values()), axis=1)
        scores = {
            "mean_reward": result.mean,
            "std_reward": np.mean(list(result.returns.values()), axis=0).std(),
            "mean_ep_length": result.lengths.mean(),
            "success_rate": result.success_rate,
            "n_episodes": len(result.lengths),
        }
        summaries = result.summaries()
        for label, summary in zip(log_labels(list(summaries)), summaries.values(), strict=True):
            scores[f"env/{label}"] = summary.per_episode
        if result.limits:
            scores["keeps_limits"] = result.keeps_limits
        labels = [f"ep_rew/{label}" for label in log_labels(list(result.returns))]
        self._finish(scores | dict(zip(labels, by_agent, strict=True)))

    def finish_with_estimate(self, estimate: OfflineEvaluation) -> None:
        low, high = estimate.interval
        self._finish({"estimate": estimate.mean, "low": low, "high": high, "logged_mean": estimate.logged_mean})

    def _finish(self, scores: Mapping[str, Any]) -> None:
        self._is_finished = True
        if self._model is not None:
            self.write({f"final/{name}": score for name, score in scores.items()}, {}, self._model.num_timesteps)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._format is not None:
            was_signalled = error is None and not self._is_finished
            self._format.close("stopped" if was_signalled else status_after(error))
