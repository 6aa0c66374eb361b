"""A run's folder, laid out as RL Zoo does it: ``<log folder>/<algo>/<env>_<number>/``."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock

from sb3_marl.storage.archive import CheckpointError, open_zip
from sb3_marl.utils.files import write_file
from sb3_marl.utils.text import natural_order
from sb3_marl.utils.yaml_reader import read_yaml
from sb3_marl.utils.yaml_writer import to_yaml
from sb3_marl.zoo.settings import plain_settings


def folder_name(name: str) -> str:
    """The name of an env or an algorithm as one harmless part of a path."""
    return re.sub(r"[^\w.-]", "-", name).lstrip(".")[:120] or "env"


def timesteps_in(path: Path) -> int | None:
    """How long a saved model has trained. None if the file does not say, as SB3's and damaged ones do not."""
    with suppress(CheckpointError), open_zip(path, "checkpoint") as archive:
        return int(archive.data["progress"]["num_timesteps"])
    return None


@dataclass(unsafe_hash=True)
class RunFolder:
    path: Path
    #: The env's ``folder_name``.
    name: str

    def __post_init__(self) -> None:
        self.model = self.path / f"{self.name}.zip"
        self.best_model = self.path / "best_model.zip"
        #: The model with its buffer, for ``--resume``.
        self.checkpoint = self.path / "checkpoint.zip"
        self.progress = self.path / "progress.csv"
        self.evaluations = self.path / "evaluations.npz"
        #: A sweep writes it last, so it marks a finished run.
        self.scores = self.path / "scores.json"
        self.infos = self.path / "infos.json"
        self.error = self.path / "error.txt"

    @classmethod
    def create(cls, log_folder: str | Path, algo: str, env: str) -> "RunFolder":
        """Make the folder with the next free number, also when several runs start at once."""
        parent = Path(log_folder, folder_name(algo))
        parent.mkdir(parents=True, exist_ok=True)
        number = max(cls.existing(log_folder, algo, env), default=0)
        while True:
            number += 1
            path = parent / f"{folder_name(env)}_{number}"
            with suppress(FileExistsError):
                path.mkdir()
                return cls(path, folder_name(env))

    @classmethod
    def existing(cls, log_folder: str | Path, algo: str, env: str) -> dict[int, "RunFolder"]:
        """The runs of an algorithm on an env, by number, in ascending order."""
        name = folder_name(env)
        runs = {}
        for path in Path(log_folder, folder_name(algo)).glob(f"{name}_*"):
            number = path.name.removeprefix(f"{name}_")
            if number.isdecimal():
                runs[int(number)] = cls(path, name)
        return dict(sorted(runs.items()))

    @classmethod
    def at(cls, path: str | Path) -> "RunFolder | None":
        """The run in this folder, if there is one, whatever the folder is called now."""
        file = next(Path(path).glob("*/args.yml"), None)
        return None if file is None else cls(Path(path), file.parent.name)

    @classmethod
    def within(cls, path: str | Path) -> "list[RunFolder]":
        """The runs in a log folder, or in one algorithm's part of it."""
        files = list(Path(path).glob("*/*/args.yml")) or list(Path(path).glob("*/*/*/args.yml"))
        return [cls(file.parents[1], file.parent.name) for file in sorted(files, key=natural_order)]

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keeps a second process from training in this folder. The lock ends with its process."""
        lock = filelock.FileLock(self.path / self.name / "lock")
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise ValueError(f"Another process is training in {self.path}. Wait for it, or stop it.") from None
        except (OSError, NotImplementedError):  # Some network file systems have no locks.
            pass
        try:
            yield
        finally:
            lock.release()

    def latest_save(self) -> Path | None:
        """The model, unless the checkpoint has trained for longer."""
        saved = [path for path in (self.model, self.checkpoint) if path.is_file()]
        if len(saved) < 2:
            return next(iter(saved), None)
        return max(saved, key=lambda path: timesteps_in(path) or 0)

    def is_finished(self) -> bool:
        """Whether its model has taken all of its steps. A run of RL Zoo only saves one at its end."""
        if not self.model.is_file():
            return False
        try:
            with open_zip(self.model, "checkpoint") as archive:
                progress = archive.data.get("progress")
        except CheckpointError:
            if self.checkpoint.is_file():  # The run can go on from that.
                return False
            raise
        return progress is None or bool(progress["num_timesteps"] >= self.settings().get("n_timesteps", 0))

    def describe(self, arguments: dict[str, Any], settings: dict[str, Any]) -> None:
        write_file(self.path / self.name / "config.yml", to_yaml(settings))
        write_file(self.path / self.name / "args.yml", to_yaml(arguments))

    def arguments(self) -> dict[str, Any]:
        """``algo``, ``env`` and ``seed``, and the flags that a resumed run keeps."""
        path = self.path / self.name / "args.yml"
        arguments = read_yaml(path)
        if not (isinstance(arguments, dict) and {"algo", "env", "seed"} <= arguments.keys()):
            raise ValueError(f"{path} must give the run's algo, env and seed.")
        return arguments

    def settings(self) -> dict[str, Any]:
        path = self.path / self.name / "config.yml"
        return plain_settings(read_yaml(path), str(path))

    def env_kwargs(self) -> dict[str, Any]:
        """They are among the settings, or in a run of RL Zoo among the arguments."""
        return self.settings().get("env_kwargs") or self.arguments().get("env_kwargs") or {}
