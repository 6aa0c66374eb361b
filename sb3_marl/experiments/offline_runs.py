"""One run that learns from logs: from its settings to a model and a report in its folder."""

from collections import defaultdict
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from sb3_marl.datasets.demonstrations import Demonstrations
from sb3_marl.experiments.folders import RunFolder
from sb3_marl.experiments.logs import say, tensorboard_logger
from sb3_marl.experiments.report.page import render
from sb3_marl.experiments.report.sections import COLOURS, Chart
from sb3_marl.experiments.runs import Options, Run
from sb3_marl.experiments.signals import StopOnSignal, StopSignals
from sb3_marl.experiments.tracked_runs import TrackedRun
from sb3_marl.offline.evaluation import evaluate_offline
from sb3_marl.training.algorithm import MultiAgentAlgorithm
from sb3_marl.training.step_callbacks import BlindCallback
from sb3_marl.utils.figures import Line
from sb3_marl.utils.files import write_file

_POINTS_PER_CHART = 100


class _Losses(BlindCallback):
    """Keeps each loss of every update."""

    def __init__(self) -> None:
        super().__init__()
        self._points: dict[str, list[tuple[int, float]]] = defaultdict(list)

    def _on_step(self) -> bool:
        for name, loss in self.model.updater.losses.items():  # type: ignore[attr-defined]
            self._points[name].append((self.num_timesteps, loss))
        return True

    def charts(self) -> list[Chart]:
        charts = []
        for name, points in self._points.items():
            stretches = np.array_split(points, min(len(points), _POINTS_PER_CHART))
            updates, losses = np.transpose([stretch.mean(axis=0) for stretch in stretches])
            charts.append(Chart(f"train/{name}_loss", [Line("", updates, losses, COLOURS[0])]))
        return charts


def train_offline(
    run: Run,
    logs: Demonstrations,
    source: dict[str, Any],
    log_folder: str | Path,
    options: Options,
    tracked: TrackedRun,
) -> tuple[RunFolder, int | None]:
    """Returns the new folder, with the number of the signal that stopped the run, if one did.

    :param run: its ``env`` only names the folder, and its ``n_timesteps`` counts updates.
    :param source: the flags that say where the logs are from.
    """
    model = run.method.build(run.settings, logs, seed=run.seed, **options.model_flags())  # type: ignore[arg-type]
    assert isinstance(model, MultiAgentAlgorithm)
    default_n_updates = model.default_n_updates()  # This also refuses what cannot learn from these logs.
    n_updates = int(run.settings.get("n_timesteps", default_n_updates))
    folder = RunFolder.create(log_folder, run.algo, run.env)
    arguments = {"algo": run.algo, "env": run.env, "seed": run.seed, **source}
    folder.describe(arguments, run.settings | {"n_timesteps": n_updates})
    if options.verbose:
        say(f"{type(model).__name__} from {logs}, seed {run.seed}, {n_updates:,} updates\nWriting to {folder.path}")

    losses = _Losses()
    logger = tensorboard_logger(options.tensorboard_log, model.algorithm_name, True)
    with StopSignals() as signals, closing(logger):
        model.set_logger(logger)
        tracked.start(model, folder)
        try:
            log_interval = max(n_updates // _POINTS_PER_CHART, 1)
            model.learn_offline(n_updates, [losses, StopOnSignal(signals)], log_interval, options.progress_bar)
        finally:
            model.save(folder.model, exclude=["replay_buffer"])  # The logs stay where the user keeps them.
    if signals.received is not None:
        return folder, signals.received

    estimate = evaluate_offline(model, logs, seed=run.seed)
    tracked.finish_with_estimate(estimate)
    del arguments["env"]
    details = {"n_updates": n_updates, "n_episodes": len(logs), "estimate": estimate, "charts": losses.charts()}
    page = render("from_logs.html", n_updates, arguments=arguments, settings=run.settings, **details)
    write_file(folder.path / "report.html", page)
    if options.verbose:
        print(estimate, flush=True)
    return folder, None
