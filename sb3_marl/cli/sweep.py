"""``sb3-marl sweep``"""

import argparse
import sys
from contextlib import closing
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from sb3_marl.cli.arguments import add_compute_flags, add_import_flag, count
from sb3_marl.experiments.cluster import on_cluster
from sb3_marl.experiments.jobs import Ended, Job, jobs_in
from sb3_marl.experiments.logs import say, warning_if_unwritable
from sb3_marl.experiments.processes import in_processes
from sb3_marl.experiments.scores import Scores, info_summary, summary
from sb3_marl.experiments.signals import StopSignals
from sb3_marl.experiments.sweep_files import read_sweep
from sb3_marl.utils.validation import usable_cores


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", help="algorithms, envs, seeds and settings")
    parser.add_argument("-f", "--log-folder", default="logs", help="where runs go (default: logs)")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("-j", "--n-jobs", type=count, help="runs at a time (default: as many as the cores allow)")
    where.add_argument("--scheduler", metavar="ADDRESS", help="run on this Dask cluster")
    parser.add_argument("--episodes", type=count, default=100, help="episodes to score each run on (default: 100)")
    add_import_flag(parser)
    add_compute_flags(parser, "cpu")


def main(args: argparse.Namespace) -> int:
    runs = read_sweep(args.file, on_this_machine=not args.scheduler)
    n_threads = args.num_threads or 1  # The runs share the cores among them.
    jobs = jobs_in(runs, args.log_folder, args.episodes, args.device, n_threads)
    waiting = [job for job in jobs if not job.is_done()]
    print(f"{len(jobs)} runs, of which {len(jobs) - len(waiting)} are finished.", flush=True)
    try:
        n_failed = _work_through(waiting, args) if waiting else 0
    except KeyboardInterrupt:
        print("Stopped. The same command goes on from here.", file=sys.stderr)
        raise
    scores = [Scores.read(job.folder) for job in jobs if job.is_done()]
    if scores:
        _summarize(scores, Path(args.log_folder, f"{Path(args.file).stem}-scores.csv"))
    if n_failed:
        print(f"{n_failed} of {len(jobs)} runs failed. The same command tries them again.", file=sys.stderr)
    return 1 if n_failed else 0


def _summarize(scores: list[Scores], csv_path: Path) -> None:
    table = summary(scores)
    say(str(table))
    if infos := str(info_summary(scores)):
        say(f"\n{infos}")
    with warning_if_unwritable(csv_path):
        table.write_csv(csv_path)
        say(f"Wrote {csv_path}")
    json_path = csv_path.with_suffix(".json")
    with warning_if_unwritable(json_path):
        table.write_json(json_path, runs=[run.record() for run in scores])
        say(f"Wrote {json_path}")


def _work_through(jobs: list[Job], args: argparse.Namespace) -> int:
    """Carry out the jobs, and return the number of those that failed."""
    if args.scheduler:
        events = on_cluster(jobs, args.scheduler)
    else:
        events = in_processes(jobs, args.n_jobs or max(usable_cores() // jobs[0].n_threads, 1))
    shares_done = [0.0] * len(jobs)
    ended: list[Ended] = []
    console = Console()
    with StopSignals(), closing(events), Progress(console=console, disable=not console.is_terminal) as bar:
        task = bar.add_task("Sweep", total=len(jobs))
        for number, event in events:
            shares_done[number] = 1.0 if isinstance(event, Ended) else event
            bar.update(task, completed=sum(shares_done))
            if isinstance(event, Ended):
                ended.append(event)
                say(f"[{len(ended)}/{len(jobs)}] {jobs[number].record(event)}")
    return sum(event.error is not None for event in ended)
