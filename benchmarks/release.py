"""The speed of this checkout against an earlier commit, row by row. Above 1, this checkout is quicker.

Both run on one core, in turns. Run it on a quiet Linux machine.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.contenders import ask

ROOT = Path(__file__).parent.parent
LATEST_RELEASE = "8eddcf6"
ROWS = {
    "update, 3 agents, batch 256": ["update", 3, 256],
    "update, 3 agents, batch 1024": ["update", 3, 1024],
    "update, 10 agents, batch 256": ["update", 10, 256],
    "update, MASAC, batch 256": ["family_update", "masac", 256, False],
    "update, QMIX, batch 256": ["family_update", "qmix", 256, False],
    "update, entity policy, batch 256": ["family_update", "entities", 256, False],
    "update, pooled critic, 50 agents": ["pooled", 4],
    "update, prioritized replay": ["prioritized"],
    "training step, mpe2, 1 copy": ["learn"],
    "training step, mpe2, 10 copies": ["train", "mpe2", 10],
    "training step, batched, 100 copies": ["train", "batched", 100],
    "training step, VMAS, 100 copies": ["train", "vmas", 100],
    "training step, PPO, 8 copies": ["ppo", 8],
    "training step, PPO, 64 copies": ["ppo", 64],
    "env step, batched, 256 copies": ["step", "batched/simple_spread", 256, 100],
    "env step, multiwalker, 8 copies": ["step", "sisl/multiwalker-v10", 8, 10],
    "predict, 3 agents": ["predict", 3],
    "predict, 1 agent": ["predict", 1],
    "collecting, mpe2, 1 copy": ["collect"],
    "compiled update, MADDPG, batch 256": ["family_update", "maddpg", 256, True],
    "compiled update, MADDPG, batch 1024": ["family_update", "maddpg", 1024, True],
    "compiled update, MASAC, batch 256": ["family_update", "masac", 256, True],
    "compiled update, QMIX, batch 256": ["family_update", "qmix", 256, True],
    "compiled update, entity policy, batch 256": ["family_update", "entities", 256, True],
    "compiled training step, IPPO, 16 copies": ["ippo", 16, 128],
}


def unpack(commit: str, folder: Path) -> None:
    """Write the package as it was at that commit into ``folder``."""
    folder.mkdir(exist_ok=True)
    files = subprocess.check_output(["git", "archive", commit, "sb3_marl"], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=files, check=True)


def contender(package_folder: Path) -> subprocess.Popen:
    # With -P, the package comes from the first entry of PYTHONPATH, and not from the current folder.
    variables = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": f"{package_folder}{os.pathsep}{ROOT}"}
    command = [sys.executable, "-P", "-m", "benchmarks.contenders.with_any_release"]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=variables)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", nargs="?", default=LATEST_RELEASE, help="default: the latest release")
    parser.add_argument("--turns", type=int, default=15)
    parser.add_argument("--rows", default="", help="only the rows whose titles match this regular expression")
    args = parser.parse_args()
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    with ExitStack() as stack:
        earlier = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        unpack(args.commit, earlier)
        processes = [stack.enter_context(contender(folder)) for folder in (ROOT, earlier)]
        for title, job in ROWS.items():
            if re.search(args.rows, title):
                timers = [partial(ask, process, job) for process in processes]
                now, before = np.array([[timer() for timer in timers] for _ in range(args.turns)]).T
                low, median, high = np.percentile(before / now, [25, 50, 75])
                print(f"{title}: {median:.2f}x (quartiles {low:.2f} and {high:.2f})", flush=True)


if __name__ == "__main__":
    main()
