"""The env's own numbers beside the returns: for each team that has played, and in a table of several."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from sb3_marl.diagnostics.numbers import SUMMARY_HEADER, NumberSummary
from sb3_marl.evaluation.evaluate import Evaluation
from sb3_marl.experiments.tables import Table
from sb3_marl.utils.text import printable

#: As JSON holds it: ``"numbers"`` has a ``NumberSummary``'s fields by key, and ``"limits"`` a record for each limit.
PlainInfos = dict[str, Any]


def plain_infos(result: Evaluation) -> PlainInfos:
    """Empty if the env has no numbers, and the model no limits."""
    numbers = {str(key): summary._asdict() for key, summary in result.summaries().items()}
    limits = []
    for limit in result.limits:
        cost = result.cost_under(limit)
        record = {"name": limit.name, "bound": limit.bound, "cost": None if np.isnan(cost) else cost}
        limits.append(record | {"is_kept": not limit.excess(cost), "verdict": limit.verdict(cost)})
    return {"numbers": numbers, "limits": limits} if numbers or limits else {}


def broken_limits(infos: PlainInfos) -> list[str]:
    """A sentence for each."""
    return [limit["verdict"] for limit in infos.get("limits", ()) if not limit["is_kept"]]


def in_words(infos: PlainInfos) -> str:
    """For the end of a line about one team: each number's sum per episode, and the limits that were not kept."""
    numbers = [f"; {printable(key)} {own['per_episode']:.4g}" for key, own in infos.get("numbers", {}).items()]
    return "".join(numbers) + "".join(f". {sentence.removesuffix('.')}" for sentence in broken_limits(infos))


def info_table(teams: Iterable[tuple[tuple[str, str, str], PlainInfos]]) -> Table:
    """A row for each env, algorithm, variant and number, over the runs that have those names."""
    groups: dict[tuple[str, ...], list[NumberSummary]] = {}
    for names, infos in teams:
        for key, fields in infos.get("numbers", {}).items():
            groups.setdefault((*names, key), []).append(NumberSummary(**fields))
    rows = []
    for names_and_key, runs in sorted(groups.items(), key=lambda group: (group[0][0], group[0][-1])):
        per_episode, largest, nonzero_shares = np.transpose(runs)
        rows.append([*names_and_key, *NumberSummary(per_episode.mean(), largest.max(), nonzero_shares.mean()).cells()])
    return Table(["env", "algo", "variant", "info", *SUMMARY_HEADER], rows)
