"""One training run: from its settings to a model in its folder."""

import shlex
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.utils import get_device
from stable_baselines3.common.vec_env import VecEnv

from sb3_marl.backends.distributed.ranks import ALONE, RankError, Ranks
from sb3_marl.envs.make import make_vec_env
from sb3_marl.experiments.evaluations import EvaluationAbandoned, Evaluations
from sb3_marl.experiments.folders import RunFolder
from sb3_marl.experiments.logs import ProgressLog, say, tensorboard_logger, warn_once
from sb3_marl.experiments.methods import FLAGS, Method, Model, method_of
from sb3_marl.experiments.saving import Saver, load_latest
from sb3_marl.experiments.scores import EVAL_SEED_OFFSET, scoring_env
from sb3_marl.experiments.signals import StopOnSignal, StopSignals
from sb3_marl.experiments.user_algorithms import check_imported, modules_of
from sb3_marl.utils.validation import check_count, check_keys
from sb3_marl.utils.yaml_reader import parse_yaml
from sb3_marl.utils.yaml_writer import to_yaml
from sb3_marl.zoo.settings import fingerprint

DEFAULT_TIMESTEPS = 100_000


@dataclass(frozen=True)
class Run:
    """A run's algorithm, env, seed and settings, which together decide its result."""

    algo: str
    env: str
    seed: int
    settings: dict[str, Any]
    #: What a sweep calls these settings, among others for the same algorithm and env.
    variant: str = field(default="", compare=False)

    def __post_init__(self) -> None:
        if "distributed" in self.settings:
            raise ValueError("distributed is not a setting. Leave it out, and start sb3-marl train with torchrun.")
        for key in FLAGS:
            if key in self.settings:
                raise ValueError(f"{key} is not a setting. Pass it as --{key.replace('_', '-')}.")
        check_keys(self.method.model_class().algorithm_name, self.settings, self.method.setting_keys(self.settings))
        check_count("n_timesteps", self.settings.get("n_timesteps", DEFAULT_TIMESTEPS))

    @classmethod
    def read(cls, folder: RunFolder) -> "Run":
        arguments = folder.arguments()
        algo = str(arguments["algo"])
        settings = folder.settings()
        check_imported(method_of(algo).algorithm_names(settings))
        variant = str(arguments.get("variant", ""))
        return cls(algo, str(arguments["env"]), arguments["seed"], settings, variant)

    @property
    def method(self) -> Method:
        return method_of(self.algo)

    def algorithm_names(self) -> list[str]:
        return self.method.algorithm_names(self.settings)

    def identity(self) -> str:
        """Equal for runs that give the same result, in whatever order their settings are written."""
        return fingerprint([self.algo, self.env, self.seed], self.settings | {"n_timesteps": self.n_timesteps})

    def describe_in(self, folder: RunFolder, flags: dict[str, Any]) -> None:
        arguments = {"algo": self.algo, "env": self.env, "seed": self.seed, **flags}
        named = {"variant": self.variant} if self.variant else {}
        folder.describe(arguments | named, {**self.settings, "n_timesteps": self.n_timesteps})

    @property
    def n_timesteps(self) -> int:
        return int(self.settings.get("n_timesteps", DEFAULT_TIMESTEPS))

    def make_env(self) -> VecEnv:
        return make_vec_env(
            self.env,
            n_envs=self.settings.get("n_envs", 1),
            seed=self.seed,
            env_kwargs=self.settings.get("env_kwargs"),
            n_workers=self.settings.get("n_workers", 0),
        )

    def make_scoring_env(self, n_episodes: int) -> VecEnv:
        """An env for evaluation. It too gets a worker, since some simulators allow only one instance per process."""
        n_workers = min(self.settings.get("n_workers", 0), 1)
        return scoring_env(self.env, n_episodes, self.settings.get("env_kwargs"), n_workers)


@dataclass(frozen=True)
class Options:
    """What a run records and where it computes. Only the number of ranks changes the result."""

    device: str = "auto"
    tensorboard_log: str | None = None
    save_freq: int | None = None
    save_replay_buffer: bool = False
    eval_freq: int | None = None
    eval_episodes: int = 10
    progress_bar: bool = False
    verbose: int = 1
    #: In a distributed run, its ``launch_id``.
    launch: str | None = None

    def model_flags(self) -> dict[str, Any]:
        flags = {"device": self.device, "tensorboard_log": self.tensorboard_log}
        return flags if self.launch is None else flags | {"distributed": True}

    def ranks(self) -> Ranks:
        return ALONE if self.launch is None else Ranks.of_this_process(get_device(self.device).type == "cuda")

    def lasting(self) -> dict[str, Any]:
        """The options that a resumed run keeps, where they differ from the default."""
        names = ("save_freq", "save_replay_buffer", "eval_freq", "eval_episodes")
        return {name: getattr(self, name) for name in names if getattr(self, name) != getattr(Options, name)}

    def on_top_of(self, recorded: dict[str, Any]) -> "Options":
        """These options, with the lasting ones of a run's ``args.yml`` where these have the default."""
        earlier = Options(**{entry.name: recorded[entry.name] for entry in fields(self) if entry.name in recorded})
        return replace(self, **(earlier.lasting() | self.lasting()))


class Plan(NamedTuple):
    """What rank 0 tells the other ranks, which have neither its random seed nor its files."""

    run: Run
    options: Options
    #: Whether it goes on from a saved model.
    loads: bool

    def announce(self) -> None:
        if self.options.launch is None:
            return
        message = {"run": asdict(self.run), "save_freq": self.options.save_freq, "loads": self.loads}
        self.options.ranks().bytes_of_first("start a run", to_yaml(message).encode())

    @classmethod
    def receive(cls, options: Options) -> "Plan":
        message = parse_yaml(options.ranks().bytes_of_first("start a run", b"").decode(), "Rank 0's plan")
        check_imported(method_of(message["run"]["algo"]).algorithm_names(message["run"]["settings"]))
        return cls(Run(**message["run"]), replace(options, save_freq=message["save_freq"]), message["loads"])


def start(run: Run, log_folder: str | Path, options: Options) -> tuple[RunFolder, int | None]:
    """Train in a new folder. Returns it, with the number of the signal that stopped the run, if one did."""
    Plan(run, options, loads=False).announce()
    with StopSignals() as signals, closing(run.make_env()) as env:
        model = new_model(run, env, options)
        # The folder is made only now, so that a refused run leaves none behind.
        folder = RunFolder.create(log_folder, run.algo, run.env)
        with folder.claimed():
            return folder, _train(model, run, folder, options, signals)


def resume(run: Run, folder: RunFolder, options: Options, *extra: BaseCallback) -> int | None:
    """Go on until ``run.n_timesteps``. Returns the number of the signal that stopped the run, if one did."""
    options = options.on_top_of(folder.arguments())
    Plan(run, options, loads=folder.checkpoint.is_file() or folder.model.is_file()).announce()
    with StopSignals() as signals, folder.claimed(), closing(run.make_env()) as env:
        saved = load_latest(run.method.model_class(), folder, env, **options.model_flags())
        model = saved or new_model(run, env, options)
        if model.num_timesteps >= run.n_timesteps + model.collector.step_size:
            raise ValueError(f"This run has taken {model.num_timesteps:,} steps already. -n is the total: raise it.")
        return _train(model, run, folder, options, signals, *extra)


def new_model(run: Run, env: VecEnv, options: Options) -> Model:
    return run.method.build(run.settings, env, seed=run.seed, **options.model_flags())


def how_to_resume(run: Run, folder: RunFolder) -> str:
    command = ["sb3-marl", "train", "--env", run.env, "--resume", str(folder.path)]
    for module in modules_of(run.algorithm_names()):
        command += ["--import", module]
    return f"Stopped and saved. To go on: {shlex.join(command)}"


def _train(
    model: Model, run: Run, folder: RunFolder, options: Options, signals: StopSignals, *extra: BaseCallback
) -> int | None:
    total = run.n_timesteps
    saver = Saver(model, folder, total, options.save_freq)
    ranks = model.collector.ranks
    progress = ProgressLog(folder.progress, total, model.agents, 0 if options.progress_bar else options.verbose)
    progress.take_over_earlier_rows(model.num_timesteps)

    def save_without_the_env() -> None:
        if ranks.is_alone:  # Other ranks would not answer, and the last checkpoint has their buffers.
            saver.save(with_checkpoint=True)
            say(how_to_resume(run, folder))

    with signals.deferred(save_without_the_env), ExitStack() as stack:
        folder.scores.unlink(missing_ok=True)  # Any scores are those of a shorter run.
        folder.infos.unlink(missing_ok=True)
        run.describe_in(folder, options.lasting() | ({} if options.launch is None else {"launch": options.launch}))
        if options.verbose:
            say(f"{type(model).__name__} on {run.env}, seed {run.seed}, steps {model.num_timesteps:,} to {total:,}")
            if not ranks.is_alone:
                say(f"{ranks.world_size} ranks, each with {model.n_envs} env copies")
            say(f"Writing to {folder.path}")
        is_new = model.num_timesteps == 0
        logger = tensorboard_logger(options.tensorboard_log, model.algorithm_name, is_new)
        model.set_logger(stack.enter_context(closing(logger)))
        callbacks: list[BaseCallback] = [progress]
        if options.eval_freq:
            env = stack.enter_context(closing(run.make_scoring_env(options.eval_episodes)))
            seed = run.seed + EVAL_SEED_OFFSET
            callbacks.append(
                Evaluations(env, seed, folder, options.eval_freq, options.eval_episodes, signals, options.verbose)
            )
        try:
            model.learn(
                max(total - model.num_timesteps, 0),
                [*callbacks, *extra, saver, StopOnSignal(signals)],
                log_interval=None,
                reset_num_timesteps=is_new,
                progress_bar=options.progress_bar,
            )
        except EvaluationAbandoned:
            pass
        except RankError:  # The last checkpoint is the one to go on from.
            raise
        except Exception:
            _save_after_failure(model, folder, total, saver)
            raise
        unfinished = model.num_timesteps < total or signals.received is not None
        saver.save(with_checkpoint=ranks.any("finish training", unfinished or options.save_replay_buffer))
    if not (unfinished or model._n_updates) and hasattr(model, "learning_starts"):
        say(f"The run ended before its first update. Raise -n, or lower learning_starts ({model.learning_starts}).")
    return signals.received


def _save_after_failure(model: Model, folder: RunFolder, total_timesteps: int, saver: Saver) -> None:
    """Save what has been learned. The weights are sound, because a bad step or update is refused before it counts."""
    if model.num_timesteps == 0:
        return
    try:
        if model.num_timesteps < total_timesteps and model.collector.ranks.is_alone:
            path = folder.model
            saver.save(with_checkpoint=True)
        else:
            # Under its usual name it would look finished, or be resumed in place of a checkpoint with all buffers.
            path = folder.path / "failed.zip"
            model.save(path)
    except OSError as error:  # The error to raise is the one that ended training.
        warn_once(str(error))
    else:
        say(f"Training failed. The model so far is saved as {path}")
