"""The flags for W&B and MLflow. RL Zoo's spellings work too."""

import argparse

from sb3_marl.experiments.folders import RunFolder
from sb3_marl.experiments.tracked_runs import SERVICES, Tracking

_OFF = "none"


def add_tracking_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("tracking")
    group.add_argument(
        "--track",
        nargs="?",
        const="wandb",
        choices=[*SERVICES, _OFF],
        help="send the settings, logs and final score there; alone, the flag means wandb",
    )
    group.add_argument(
        "--track-project",
        "--wandb-project-name",
        metavar="NAME",
        help="W&B's project or MLflow's experiment (default: sb3-marl)",
    )
    group.add_argument("--track-group", "--wandb-group", metavar="NAME", help="a name that runs share")
    group.add_argument("--track-tags", "-tags", "--wandb-tags", nargs="+", default=[], metavar="TAG", help="labels")
    group.add_argument("--wandb-entity", metavar="NAME", help="the user or team that owns W&B's project")


def chosen_tracking(args: argparse.Namespace, resumed: RunFolder | None = None) -> Tracking | None:
    """:param resumed: the folder of a run that goes on. It stays tracked, unless the flags say otherwise."""
    if args.track == _OFF:
        return None
    earlier = None if resumed is None or args.track else Tracking.recorded_in(resumed)
    service = args.track if earlier is None else earlier.service
    if service is None:
        if args.track_project or args.track_group or args.track_tags or args.wandb_entity:
            raise ValueError("A project, group, tag or entity is only used with --track. Add --track wandb or mlflow.")
        return None
    if args.wandb_entity and service != "wandb":
        raise ValueError(f"Only W&B has entities, and this run is tracked in {service}. Leave --wandb-entity out.")
    tracking = Tracking(service, args.track_project, args.wandb_entity, args.track_group, args.track_tags)
    return tracking if resumed is None else tracking.continuing(resumed)
