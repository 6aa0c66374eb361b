"""The time and the memory that a large CSV file takes: ``python -m benchmarks.offline.large_tables``."""

import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd
import psutil

from sb3_marl.imitation import Demonstrations

N_AGENTS = 4
STEPS_PER_EPISODE = 25
SENSORS = [f"sensor_{number}" for number in range(5)]


def write(path: Path, n_rows: int) -> None:
    """Shuffled rows of short episodes, with dates as steps: the costly case."""
    rng = np.random.default_rng(0)
    for number, rows in enumerate(np.array_split(rng.permutation(n_rows), max(n_rows // 500_000, 1))):
        steps, agents = np.divmod(rows, N_AGENTS)
        keys = {
            "episode": steps // STEPS_PER_EPISODE,
            "step": np.datetime64("2020-01-01T00:00:00") + steps * np.timedelta64(1, "m"),
            "agent": pd.Categorical.from_codes(agents, [f"unit_{agent}" for agent in range(N_AGENTS)]),
        }
        values = {name: rng.normal(size=len(rows)).round(4) for name in [*SENSORS, "power", "profit"]}
        pd.DataFrame(keys | values).to_csv(path, mode="a", header=number == 0, index=False)


def read(path: Path) -> tuple[float, int, int]:
    """In a new process: the CPU seconds, the most memory that reading adds, and the size of the arrays."""
    before = psutil.Process().memory_info().rss
    started = time.process_time()
    logs = Demonstrations.from_table(path, observation=SENSORS, action="power", reward="profit")
    seconds = time.process_time() - started
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    size = sum(array.nbytes for entry in logs.by_agent() for array in entry.values() if isinstance(array, np.ndarray))
    return seconds, peak - before, size


def main() -> None:
    print("| Rows | File | Seconds | Arrays | Memory at the peak | Ratio |\n" + "|---" * 6 + "|")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool,
    ):
        for n_rows in (1_000_000, 10_000_000):
            path = Path(folder, f"{n_rows}.csv")
            pool.submit(write, path, n_rows).result()
            seconds, memory, size = pool.submit(read, path).result()
            file, arrays, peak = (f"{n_bytes / 1e6:,.0f} MB" for n_bytes in (path.stat().st_size, size, memory))
            print(f"| {n_rows:,} | {file} | {seconds:.1f} | {arrays} | {peak} | {memory / size:.1f} |", flush=True)


if __name__ == "__main__":
    main()
