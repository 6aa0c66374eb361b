"""The serving side of ``benchmarks.export``: ``python export_server.py FOLDER``, with only NumPy and onnxruntime.

The folder holds ``team`` and ``observations.npy``. This plays those, and then times them again at each line of input.
"""

import sys
import time
from pathlib import Path

import numpy as np

EPISODE_LENGTH = 25


def by_agent(agents: list, observations: np.ndarray) -> list[dict]:
    """:param observations: ``[steps, agents, features]``"""
    return [dict(zip(agents, step, strict=True)) for step in observations]


def play(team, steps: list[dict]) -> tuple[list[dict], float]:
    """The deterministic actions of a model or an exported team, and the CPU seconds of one call."""
    actions = []
    start = time.process_time()
    for number, observations in enumerate(steps):
        if number % EPISODE_LENGTH == 0:
            state = None
        chosen, state = team.predict(observations, state, deterministic=True)
        actions.append(chosen)
    return actions, (time.process_time() - start) / len(steps)


def as_array(actions: list[dict]) -> np.ndarray:
    return np.array([list(step.values()) for step in actions])


def peak_megabytes() -> float:
    """From Linux. ``getrusage`` would count the parent process too."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def main(folder: Path) -> None:
    sys.path.insert(0, str(folder))
    from team.runtime import load

    team = load(folder / "team")
    steps = by_agent(team.agents, np.load(folder / "observations.npy"))
    np.save(folder / "actions.npy", as_array(play(team, steps)[0]))
    for _ in sys.stdin:
        print(play(team, steps)[1], peak_megabytes(), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
