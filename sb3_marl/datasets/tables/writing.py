"""From each agent's episodes to a table."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from sb3_marl.datasets.agent_steps import AgentSteps, episode_of_each_row, has_rewards, step_of_each_row
from sb3_marl.datasets.packing import nested_like
from sb3_marl.datasets.trajectories import Nested
from sb3_marl.spaces.layouts import ActionLayout, ObservationLayout
from sb3_marl.spaces.roster import Roster
from sb3_marl.utils.files import replacing
from sb3_marl.utils.text import as_text_cell
from sb3_marl.utils.validation import import_extra


def write_table(entries: Sequence[AgentSteps], roster: Roster, path: str | os.PathLike | None) -> pd.DataFrame:
    suffix = None if path is None else Path(path).suffix.lower()
    if suffix not in (None, ".csv", ".parquet"):
        raise ValueError(f"to_table writes a .csv or a .parquet file, not {path}. Give it one of those endings.")
    table = pd.concat([_rows_of(entry, roster) for entry in entries], ignore_index=True)
    table = table.sort_values(["episode", "step"], kind="stable", ignore_index=True)
    # A column that only some agents have has been put last.
    parts = ["episode", "step", "agent", "observation", "action", "reward", "terminated", "mask"]
    table = table[sorted(table.columns, key=lambda name: parts.index(name.partition("_")[0]))]
    if path is None:
        return table
    with replacing(Path(path).expanduser()) as file:
        if suffix == ".csv":
            table.assign(agent=table["agent"].map(as_text_cell)).to_csv(file, index=False)
        else:
            import_extra("pyarrow", "tables", "A Parquet file")
            table.to_parquet(file, index=False)
    return table


def _rows_of(entry: AgentSteps, roster: Roster) -> pd.DataFrame:
    agent = entry["agent"]
    block, _ = roster.locate(agent)
    columns = {
        "episode": episode_of_each_row(entry),
        "step": step_of_each_row(entry),
        "agent": agent if all(isinstance(own, int) for own in roster.agents) else str(agent),
        **_numbered("observation", _columns(block.observation, entry["observations"])),
        **_numbered("action", _columns(block.action, entry["actions"])),
    }
    if has_rewards(entry):
        columns["reward"] = entry["rewards"]
    if "terminated" in entry:
        columns["terminated"] = entry["terminated"]
    if "action_masks" in entry:
        columns |= _numbered("mask", list(entry["action_masks"].T.astype(np.int8)))
    return pd.DataFrame(columns)


def _columns(layout: ObservationLayout | ActionLayout, steps: Nested) -> list[np.ndarray]:
    """One for each entry of the space, in its order."""
    arrays = [leaf.find(nested_like(layout.space, steps)) for leaf in layout.leaves]
    return [column for array in arrays for column in array.reshape(len(array), -1).T]


def _numbered(part: str, columns: list[np.ndarray]) -> dict[str, np.ndarray]:
    return {f"{part}_{number}": column for number, column in enumerate(columns)}
