"""What the kernel costs a new process in time and memory: ``python -m benchmarks.start_up [COMMIT]``.

The other side is that commit, by default the latest release. Run it on a quiet Linux machine.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.release import LATEST_RELEASE, ROOT, unpack

#: Each run ends with its first update, so that only its start counts.
LEARN = "sb3_marl.{}('MlpPolicy', '{}', seed=0, device='cpu', {}).learn(8).save('model')"
PROGRAMS = {
    "MAPPO learns on batched spread": LEARN.format("MAPPO", "batched/simple_spread", "n_steps=8"),
    "MADDPG learns on mpe2": LEARN.format("MADDPG", "mpe/simple_spread-v4", "learning_starts=4"),
    "load and predict": "sb3_marl.load('model').predict({'agent_0': numpy.zeros(18, 'float32')})",
}
TURNS = 5


def cost(program: str, package_folder: Path, folder: Path, cache: Path) -> tuple[float, float]:
    """The seconds and the peak megabytes of a new process."""
    variables = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(package_folder), "NUMBA_CACHE_DIR": str(cache)}
    variables.pop("PYTHONDONTWRITEBYTECODE", None)
    folder.mkdir(exist_ok=True)
    source = f"import resource, time, numpy, sb3_marl; {program}; print(time.time(), resource.getrusage(0).ru_maxrss)"
    started = time.time()
    output = subprocess.run([sys.executable, "-c", source], cwd=folder, env=variables, capture_output=True, check=True)
    ended, kibibytes = map(float, output.stdout.split())
    return ended - started, kibibytes * 1024 / 1e6


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        earlier = scratch / "earlier"
        unpack(sys.argv[1] if sys.argv[1:] else LATEST_RELEASE, earlier)
        for number, (title, program) in enumerate(PROGRAMS.items()):
            cache = scratch / f"cache{number}"
            sides = [(ROOT, scratch / "ours", cache), (earlier, scratch / "theirs", cache)]
            cost(program, *sides[1])  # This leaves Python's bytecode on disk.
            turns = np.array([[cost(program, *side) for side in sides] for _ in range(1 + TURNS)])
            extra = turns[:, 0] - turns[:, 1]
            for run, (seconds, megabytes) in {"first run": extra[0], "later": np.median(extra[1:], axis=0)}.items():
                print(f"{title}, {run}: {seconds:+.1f} s, {megabytes:+.0f} MB", flush=True)


if __name__ == "__main__":
    main()
