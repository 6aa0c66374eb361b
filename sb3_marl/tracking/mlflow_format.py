"""MLflow."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from sb3_marl.tracking.base import DEFAULT_PROJECT, Row, Status, TrackingFormat
from sb3_marl.utils.validation import import_extra

_STATUSES = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
#: MLflow's limits for a key, and for a parameter's value.
_LONGEST_KEY = 250
_LONGEST_VALUE = 6000


def _mlflow() -> Any:
    return import_extra("mlflow", "mlflow", "Tracking in MLflow")


class MLflowOutputFormat(TrackingFormat):
    """Sends the logs to a run of MLflow. It needs the extra ``mlflow``.

    The store is that of ``MLFLOW_TRACKING_URI`` or ``mlflow.set_tracking_uri``, and by default ``mlflow.db`` in the
    working folder.

    :param settings: the run's settings.
    :param project: the experiment. By default it is ``MLFLOW_EXPERIMENT_NAME``, or else ``"sb3-marl"``.
    :param name: the run's name.
    :param group: a name that runs share, such as the seeds of one setting.
    :param tags: labels of the run.
    :param run_id: the ``run_id`` of an earlier run, to go on with that.
    """

    service = "mlflow"

    @classmethod
    def prepare(cls, project: str | None) -> str:
        mlflow = _mlflow()
        project = project or os.environ.get("MLFLOW_EXPERIMENT_NAME") or DEFAULT_PROJECT
        with _refusing(f"open the experiment {project!r}"):
            _experiment_id(mlflow.MlflowClient(), project)
        return project

    def _open(
        self, settings: dict[str, Any], name: str | None, group: str | None, tags: Sequence[str], run_id: str | None
    ) -> str:
        mlflow = _mlflow()
        # Unlike ``mlflow.start_run``, a client leaves a run that the user has started alone.
        self._client = client = mlflow.MlflowClient()
        with _refusing("start a run" if run_id is None else f"go on with the run {run_id}"):
            if run_id is None:
                labels = {_key(tag): "" for tag in tags} | ({"group": group} if group else {})
                run = client.create_run(_experiment_id(client, self.project), tags=labels, run_name=name)
            else:
                run = client.get_run(run_id)
                client.update_run(run_id, status="RUNNING")
            # A parameter cannot change, so the new length of a resumed run becomes a tag.
            new = []
            changed = []
            for key, text in dict(_flattened(settings)).items():
                if key not in run.data.params:
                    new.append(mlflow.entities.Param(key, text))
                elif text != run.data.params[key]:
                    changed.append(mlflow.entities.RunTag(key, text))
            client.log_batch(run.info.run_id, params=new, tags=changed, synchronous=True)
        return str(run.info.run_id)

    def _send(self, row: Row) -> None:
        metric = _mlflow().entities.Metric
        milliseconds = int(row.time * 1000)
        metrics = [metric(_key(key), value, milliseconds, row.timesteps) for key, value in row.metrics.items()]
        self._client.log_batch(self.run_id, metrics, synchronous=True)

    def _end(self, status: Status) -> None:
        self._client.set_terminated(self.run_id, _STATUSES[status])


@contextmanager
def _refusing(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Those of a database's driver pass through MLflow.
        raise ValueError(
            f"MLflow cannot {action} ({error}). Point MLFLOW_TRACKING_URI at the right store or server. A server may "
            "need MLFLOW_TRACKING_TOKEN, or MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD."
        ) from error


def _experiment_id(client: Any, name: str) -> str:
    """That of the experiment with this name, which is made if it is missing."""
    if client.get_experiment_by_name(name) is None:
        try:
            client.create_experiment(name)
        except _mlflow().MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":  # Another run may have been quicker.
                raise
    experiment = client.get_experiment_by_name(name)
    if experiment.lifecycle_stage != "active":
        raise ValueError("it has been deleted: restore it, or choose another")
    return str(experiment.experiment_id)


def _key(name: str) -> str:
    """A key that MLflow takes on every system. Each part must also do as a file's name."""
    # A label's "#" keeps two agents apart, and must not turn it into a third agent's.
    parts = re.sub(r"[^\w./ -]", "_", name.replace("#", " "))[: _LONGEST_KEY - 1].split("/")
    return "/".join(re.sub(r"^\.|[. ]$", "_", part) or "_" for part in parts)


def _flattened(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Parameters are text, and do not nest: one is called ``policy_kwargs.net_arch``."""
    for name, value in settings.items():
        if isinstance(value, Mapping) and value:
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield _key(f"{prefix}{name}"), str(value)[:_LONGEST_VALUE]
