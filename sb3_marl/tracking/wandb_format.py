"""Weights & Biases."""

from collections.abc import Mapping, Sequence
from typing import Any

from sb3_marl.tracking.base import DEFAULT_PROJECT, Row, Status, TrackingFormat
from sb3_marl.utils.validation import import_extra

#: The x-axis of every chart. RL Zoo's runs have the same name for their timesteps.
_TIMESTEPS = "global_step"
#: The codes that W&B itself gives a script that ends, is stopped by Ctrl-C, or raises an error.
_EXIT_CODES = {"finished": 0, "stopped": 255, "failed": 1}


def _wandb() -> Any:
    return import_extra("wandb", "wandb", "Tracking in W&B")


class WandbOutputFormat(TrackingFormat):
    """Sends the logs to a run of Weights & Biases. It needs the extra ``wandb``, and a login or ``WANDB_MODE=offline``.

    :param settings: the run's config.
    :param project: by default that of W&B's own settings, such as ``WANDB_PROJECT``, or else ``"sb3-marl"``.
    :param entity: the user or team that owns the project.
    :param name: the run's name.
    :param group: a name that runs share, such as the seeds of one setting.
    :param tags: labels of the run.
    :param run_id: the ``run_id`` of an earlier run, to go on with that.
    """

    service = "wandb"

    def __init__(
        self,
        settings: Mapping[str, Any] | None = None,
        *,
        project: str | None = None,
        entity: str | None = None,
        name: str | None = None,
        group: str | None = None,
        tags: Sequence[str] = (),
        run_id: str | None = None,
    ) -> None:
        self._entity = entity
        super().__init__(settings, project=project, name=name, group=group, tags=tags, run_id=run_id)

    @classmethod
    def prepare(cls, project: str | None) -> str:
        wandb = _wandb()
        try:
            settings = wandb.setup().settings
            if settings.mode in ("online", "shared"):
                wandb.login(verify=True)  # In a terminal, this asks for a missing key.
        except wandb.Error as error:
            raise ValueError(
                f"Cannot log in to W&B ({error}). Run wandb login, set WANDB_API_KEY, or keep the logs on this machine "
                "with WANDB_MODE=offline."
            ) from error
        return str(project or settings.project or DEFAULT_PROJECT)

    def _open(
        self, settings: dict[str, Any], name: str | None, group: str | None, tags: Sequence[str], run_id: str | None
    ) -> str:
        wandb = _wandb()
        try:
            self._run = wandb.init(
                entity=self._entity,
                project=self.project,
                name=name,
                group=group,
                tags=list(tags) or None,
                config=settings,
                id=run_id,
                resume=None if run_id is None else "allow",
                allow_val_change=True,  # A resumed run may be longer.
                reinit="create_new",  # A run that the user has started is left alone.
            )
        except wandb.Error as error:
            raise ValueError(
                f"W&B cannot start a run in the project {self.project!r} ({error}). Check the project and the entity."
            ) from error
        # W&B's own step may never go back, but the timesteps of a run that resumes from a checkpoint do.
        self._run.define_metric("*", step_metric=_TIMESTEPS)
        return str(self._run.id)

    def _send(self, row: Row) -> None:
        self._run.log(row.metrics | {_TIMESTEPS: row.timesteps})

    def _end(self, status: Status) -> None:
        self._run.finish(exit_code=_EXIT_CODES[status])
