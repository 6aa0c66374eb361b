"""Clones people's Overcooked games: ``python -m benchmarks.offline.human_games overcooked_ai-1.1.0.tar.gz``.

The games are those of Carroll et al. (2019, arXiv 1910.05789). To get the file, run
``pip download --no-deps overcooked-ai==1.1.0``. Each logged state of the cramped room is shown as JaxMARL's env would
show it, and two clones then play in that env.
"""

import argparse
import ast
import pickle
import tarfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch as th

from benchmarks.twins import overcooked
from benchmarks.untuned.tasks import TASKS
from sb3_marl import IPPO, make_vec_env
from sb3_marl.imitation import Trajectory, behavior_cloning

FILES = "overcooked_ai-1.1.0/src/overcooked_ai_py/data/human_data/clean_{}_trials.pickle"
TASK = TASKS["overcooked-cramped-room"]
WIDTH = len(overcooked.LAYOUTS["cramped_room"][0])
#: As (x, y), in the order of JaxMARL's actions.
MOVES = [[0, -1], [0, 1], [1, 0], [-1, 0], [0, 0]]
ITEMS = {"onion": overcooked.ONION, "dish": overcooked.PLATE, "soup": overcooked.SOUP}


class _Record:
    """Stands in for each of pandas' objects, and only keeps what it is given."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _ArraysOnly(pickle.Unpickler):
    """A pickle may call any function. This one can build NumPy's arrays, and nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("pandas."):
            return _Record
        allowed = {"_reconstruct": np.zeros(0).__reduce__()[0], "ndarray": np.ndarray, "dtype": np.dtype}
        if not module.startswith("numpy") or name not in allowed:
            raise pickle.UnpicklingError(f"The file asks for {module}.{name}, which is no part of a table.")
        return allowed[name]


def read_table(archive: Path, part: str) -> pd.DataFrame:
    with tarfile.open(archive) as files:
        frame = _ArraysOnly(files.extractfile(FILES.format(part))).load()
    _, blocks, names, _ = frame.state["_data"].state
    by_block = zip(names, blocks, strict=True)
    return pd.DataFrame(
        {name: column for own, block in by_block for name, column in zip(own.arguments[1]["data"], block, strict=True)}
    )


def kitchens_in(states: list[dict]) -> overcooked.Overcooked:
    """An env with a copy for each logged state."""
    env = overcooked.Overcooked(len(states))
    env.reset()
    for copy, state in enumerate(states):
        for cook, player in enumerate(state["players"]):
            x, y = player["position"]
            env.cells[copy, cook] = y * WIDTH + x
            env.directions[copy, cook] = MOVES.index(player["orientation"])
            if "held_object" in player:
                env.held[copy, cook] = ITEMS[player["held_object"]["name"]]
        for item in state["objects"].values():
            x, y = item["position"]
            cell = y * WIDTH + x
            if env.grid[copy, cell] == overcooked.POT:
                _, n_onions, steps_cooked = item["state"]
                env.pots[copy, cell] = max(overcooked.POT_EMPTY - n_onions - steps_cooked, overcooked.POT_READY)
            else:
                env.grid[copy, cell] = ITEMS[item["name"]]
    return env


def action_number(action: list[int] | str) -> int:
    return overcooked.INTERACT if action == "INTERACT" else MOVES.index(action)


def read_games(archive: Path) -> list[dict[str, Trajectory]]:
    """Also prints the people's own score, and how well our kitchen's rules explain their games."""
    games = []
    scores = []
    matches = []
    for part in ("train", "test"):
        table = read_table(archive, part)
        for _, rows in table[table.layout_name == "cramped_room"].groupby("workerid_num"):
            env = kitchens_in(list(map(ast.literal_eval, rows.state)))
            actions = np.array([list(map(action_number, ast.literal_eval(joint))) for joint in rows.joint_action])
            seen = env.observe()["agent"].copy()
            games.append({f"agent_{cook}": Trajectory(seen[:, cook], actions[:, cook]) for cook in range(2)})
            scores.append(np.mean(rows.reward > 0) * overcooked.SOUP_REWARD * overcooked.MAX_CYCLES)
            env.advance({"agent": actions})
            matches += (env.observe()["agent"][:-1] == seen[1:]).all(axis=(1, 2, 3, 4)).tolist()
    print(f"{len(games)} games, in which people score {np.mean(scores):.0f} in {overcooked.MAX_CYCLES} steps.")
    print(f"{np.mean(matches):.1%} of their {len(matches):,} steps lead to the same observation here.")
    return games


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archive", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=(0, 1, 2))
    args = parser.parse_args()
    th.set_num_threads(1)
    games = read_games(args.archive)
    for seed in args.seeds:
        env = make_vec_env(TASK.twin, 1, env_kwargs=TASK.env_kwargs)
        clone = behavior_cloning(IPPO("MlpPolicy", env, policy_groups="shared", seed=seed, device="cpu"), games)
        print(f"Seed {seed}: two clones score {TASK.score(clone):.1f}", flush=True)


if __name__ == "__main__":
    main()
