"""The same work in each library: MADDPG on spread, with independent actors, a central critic each, and 64x64 ReLU.

A contender is a process that reads a job per line, as ``[function, arguments...]``, and answers with seconds per unit.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path

#: While training, there is one update of ``TRAINING_BATCH`` for every ``STEPS_PER_UPDATE`` steps.
TRAINING_BATCH, STEPS_PER_UPDATE = 1024, 100
#: The work of one timing.
N_UPDATES, N_STEPS = 10, 1000
#: IPPO plays discrete spread, with one shared 64x64 tanh actor and critic. A timing has ``N_ROLLOUTS`` rollouts.
N_EPOCHS, N_MINIBATCHES, N_ROLLOUTS = 4, 4, 5
#: Building and compiling are not timed, but are reported if they take longer than this.
_NOTABLE_SECONDS = 5

#: Does the work once, and returns how many updates or steps that was.
Work = Callable[[], int]


def seconds_per_unit(work: Work) -> float:
    """By the clock, so that a library's own worker processes count."""
    started = time.perf_counter()
    units = work()
    return (time.perf_counter() - started) / units


def ask(process: subprocess.Popen, job: list) -> float:
    print(json.dumps(job), file=process.stdin, flush=True)
    return float(process.stdout.readline())


def serve(*functions: Callable[..., Work]) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What the libraries print must not pass for an answer.

    @cache
    def prepared(name: str, *arguments: int | str) -> Work:
        started = time.perf_counter()
        work = next(function for function in functions if function.__name__ == name)(*arguments)
        work()
        seconds = time.perf_counter() - started
        if seconds > _NOTABLE_SECONDS:
            print(f"  {Path(sys.argv[0]).stem}: {seconds:.0f} s to get ready for {name}{arguments}", file=sys.stderr)
        return work

    for line in sys.stdin:
        print(seconds_per_unit(prepared(*json.loads(line))), file=answers, flush=True)
