"""Brings the checkpoint of a league or of mixed teams to the current layout. Its models' files upgrade themselves."""

from collections.abc import Mapping
from typing import Any

from sb3_marl.storage.upgrades.checkpoints import upgraded_progress
from sb3_marl.storage.upgrades.players import upgraded_env_snapshot


def upgraded_contest(data: Mapping[str, Any]) -> dict[str, Any]:
    """:param data: the decoded content of a version 1 file."""
    upgraded: dict[str, Any] = {**data, "attributes": {}, "settings": data["settings"] | {"distributed": False}}
    upgraded["sides"] = [{"agents": side["seats"], "checkpoint": side["checkpoint"]} for side in data["sides"]]
    upgraded["env"] = upgraded_env_snapshot(data["env"])
    is_league = data["algorithm"] == "League"
    if is_league:
        upgraded["contest_settings"] = data["contest_settings"] | {"share_sides": None}
    if data["progress"] is not None:
        upgraded["progress"] = progress = upgraded_progress(data["progress"])
        if is_league:
            matchmaker = progress["matchmaker"]
            matchmaker["pools"] = [_upgraded_pool(population) for population in matchmaker.pop("populations")]
            progress["side_checks"] = {}
    return upgraded


def _upgraded_pool(population: Mapping[str, Any]) -> dict[str, Any]:
    rnn_state = population["memory"]
    return population["pool"] | {
        "drawn": population["featured"],
        "in_charge": population["players"],
        "rnn_state": (rnn_state,) if rnn_state.size else (),
    }
