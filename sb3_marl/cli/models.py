"""The flags that name trained models: by path, by algorithm and env, or in the zoo."""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from stable_baselines3.common.vec_env import VecEnv

from sb3_marl import zoo
from sb3_marl.algorithms import algorithm_key, load
from sb3_marl.cli.arguments import ENV_HELP, add_env_flags, add_import_flag, check_trusted
from sb3_marl.envs.contract import roster_of
from sb3_marl.envs.make import BATCHED_TASKS
from sb3_marl.evaluation.in_training import NO_BEST_MODEL
from sb3_marl.experiments.folders import RunFolder
from sb3_marl.experiments.methods import method_of
from sb3_marl.experiments.pooling import runs_within, variants_of
from sb3_marl.experiments.scores import scoring_env
from sb3_marl.experiments.user_algorithms import check_imported, import_named
from sb3_marl.hub.download import download, is_hub_address
from sb3_marl.players.lineup import RANDOM
from sb3_marl.training.algorithm import MultiAgentAlgorithm
from sb3_marl.training.fleets.resizing import resized_actors
from sb3_marl.zoo.teams import envs_of, path_of, task_for, without_library

#: The zoo's team for a command without --algo and --env.
_DEFAULT_TEAM = ("maddpg", "simple_spread")


@dataclass(frozen=True)
class Saved:
    """A model's file, and what is known of its training."""

    #: The command's flags, which may choose another env or device.
    args: argparse.Namespace
    #: None for the random player.
    path: Path | None
    name: str
    algo: str = ""
    env: str | None = None
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    seed: int | None = None
    #: The algorithms that opening it needs.
    algorithm_names: Sequence[str] = ()
    variant: str = ""

    @property
    def env_name(self) -> str:
        """The env to play in."""
        name = _full_name(self.args.env) if self.args.env else self.env
        if name is None:
            raise ValueError(
                f"{self.name} is not in the folder of a run with an env, so its env is unknown. Add --env."
            )
        check_trusted(name, self.args.env)
        return name

    @property
    def all_env_kwargs(self) -> dict[str, Any]:
        return {**self.env_kwargs, **self.args.env_kwargs}

    def make_env(self, n_episodes: int = 1, **more_kwargs: Any) -> VecEnv:
        return scoring_env(self.env_name, n_episodes, self.all_env_kwargs | more_kwargs)

    def load(self, env: VecEnv | None = None) -> Any:
        """:param env: an entity policy is fitted to its numbers of agents and entities."""
        if self.path is None:
            return RANDOM
        import_named(self.args.algo)
        check_imported(self.algorithm_names)
        options = {"vec_normalize": self.args.vec_normalize} if self.args.vec_normalize else {}
        model = load(self.path, None, self.args.device, **options)
        resizable = isinstance(model, MultiAgentAlgorithm) and model.policy.reads_entities
        if env is not None and resizable and model.roster.difference(roster_of(env)):
            return resized_actors(model, roster_of(env))
        return model


def add_model_flags(
    parser: argparse.ArgumentParser, several: bool = False, default_algo: str = "maddpg", plays: bool = True
) -> None:
    """:param plays: whether the command builds an env."""
    what = "checkpoints, runs' folders or log folders" if several else "a checkpoint, a run's folder or hf://owner/name"
    parser.add_argument("model", nargs="*" if several else "?", help=f"{what}; default: found by --algo and --env")
    parser.add_argument("--algo", type=_algo_name, help=f"a name or module:Class (default: {default_algo})")
    if plays:
        add_env_flags(parser, "; with a model given, the env to play in")
    else:
        parser.add_argument("--env", help=ENV_HELP)
    parser.add_argument("-f", "--folder", "--log-folder", help="where runs are (default: logs, and then the zoo)")
    parser.add_argument("--exp-id", type=int, default=0, help="the run's number (default: the latest)")
    parser.add_argument("--load-best", action="store_true", help="the best model of --eval-freq, not the last")
    parser.add_argument("--vec-normalize", metavar="FILE", help="the statistics that go with a model of SB3")
    parser.add_argument("--zoo", action="store_true", help="a pretrained team, even if there is a run of yours")
    add_import_flag(parser)
    parser.set_defaults(default_algo=default_algo)


def _algo_name(text: str) -> str:
    """An alias stays as it is, since RL Zoo's folders have such names."""
    return text if ":" in text else text.lower()


def find_model(args: argparse.Namespace) -> Saved:
    found = find_models(args, [args.model] if args.model else [])
    if len(found) > 1:
        raise ValueError(f"{args.model} holds {len(found)} runs. Name one, such as {found[0].name}.")
    return found[0]


def find_models(args: argparse.Namespace, paths: list[str]) -> list[Saved]:
    if paths and args.zoo:
        raise ValueError("--zoo takes its team from --algo and --env. Leave the model's path out.")
    if paths:
        return at_paths(paths, args)
    if args.zoo:
        return [of_zoo(args, args.algo)]

    algo = args.algo or args.default_algo
    log_folder = args.folder or "logs"
    runs = _saved_runs(log_folder, algo, _full_name(args.env)) if args.env else {}
    folder = runs.get(args.exp_id or max(runs, default=0))
    if folder is not None:
        return [_of_run(args, folder)]
    own_run_meant = args.folder or args.exp_id or args.load_best
    zoo_has_env = not args.env or task_for(args.env) in {task for _, task in zoo.available()}
    if zoo_has_env and not own_run_meant:
        return [of_zoo(args, args.algo)]
    if not args.env:
        raise ValueError("Name a checkpoint or a run's folder, or give --algo and --env.")
    advice = f"It has the runs {list(runs)}." if runs else "Train one, point -f at the right folder, or add --zoo."
    raise ValueError(f"{log_folder} holds no such {algo} run on {args.env}. {advice}")


def _saved_runs(log_folder: str, algo: str, env: str) -> dict[int, RunFolder]:
    """The runs that have saved a model, by number. A sweep makes its folders before its runs start."""
    # RL Zoo's folder is called "ddpg", where ours is "iddpg".
    runs = RunFolder.existing(log_folder, algorithm_key(algo), env) or RunFolder.existing(log_folder, algo, env)
    return {number: run for number, run in runs.items() if run.latest_save()}


def _full_name(env: str) -> str:
    """Put back the prefix that the zoo leaves out of the name of a batched task, or of another library's env."""
    if f"batched/{env}" in BATCHED_TASKS:
        return f"batched/{env}"
    return next((name for name in envs_of(env) if without_library(name) == env), env)


def at_paths(paths: list[str], args: argparse.Namespace) -> list[Saved]:
    files = []
    folders = []
    for path in paths:
        if path == "random":
            files.append(Saved(args, None, "random", algo="random"))
        elif is_hub_address(path):
            files.append(Saved(args, download(path), path, variant=path))
        elif Path(path).is_dir() and not Path(f"{path}.zip").is_file():
            folders += runs_within(path, args.algo, args.env and _full_name(args.env))
        else:
            folder = RunFolder.at(Path(path).parent)
            saved = _of_run(args, folder, Path(path)) if folder else Saved(args, Path(path), path)
            files.append(replace(saved, name=path, variant=path))
    empty = [folder for folder in folders if folder.latest_save() is None]
    if empty:
        names = ", ".join(str(folder.path) for folder in empty)
        if len(empty) == len(folders):
            raise ValueError(f"No model has been saved in {names}. Train it first.")
        print(f"Leaving out what has no model yet: {names}", file=sys.stderr)
    variants = variants_of([folder for folder in folders if folder not in empty])
    return files + [replace(_of_run(args, folder), variant=variant) for folder, variant in variants.items()]


def _of_run(args: argparse.Namespace, folder: RunFolder, path: Path | None = None) -> Saved:
    """:param path: by default the run's latest model, or with ``--load-best`` its best."""
    if path is None and args.load_best and not folder.best_model.is_file():
        if folder.evaluations.is_file() and folder.settings().get("cost_limits"):
            raise ValueError(f"{folder.path}: {NO_BEST_MODEL}")
        raise ValueError(f"{folder.path} has no best model. Train with --eval-freq to keep one.")
    path = path or (folder.best_model if args.load_best else folder.latest_save() or folder.model)
    arguments = folder.arguments()
    algo = str(arguments["algo"])
    names = method_of(algo).algorithm_names(folder.settings())
    env = None if "table" in arguments else str(arguments["env"])
    return Saved(args, path, str(folder.path), algo, env, folder.env_kwargs(), arguments["seed"], names)


def of_zoo(args: argparse.Namespace, algo: str | None) -> Saved:
    """The zoo's team for this algorithm and ``--env``. Whichever is not given is that of the first team that fits."""
    teams = [team for team in [_DEFAULT_TEAM, *zoo.available()] if algo in (None, team[0])]
    teams.sort(key=lambda team: f"batched/{team[1]}" not in BATCHED_TASKS)  # Those that need an extra come last.
    _, first_task = teams[0] if teams else _DEFAULT_TEAM
    task = task_for(args.env) if args.env else first_task
    algo = algo or next((team_algo for team_algo, team_task in teams if team_task == task), "maddpg")
    record = zoo.describe(algo, task)
    print(f"This is the zoo's {algo} team for {task}, from: {record['command']}", file=sys.stderr)
    name = f"zoo/{algo}/{task}"
    return Saved(args, path_of(algo, task), name, algo, record["env"], record["env_kwargs"], record["seed"])
