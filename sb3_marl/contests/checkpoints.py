"""Saves and loads a league or mixed teams. Each model's own file lies within the contest's, as an array of bytes."""

import io
import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, Self

import numpy as np
import torch as th
from stable_baselines3.common.utils import get_system_info

from sb3_marl import algorithms
from sb3_marl.backends.distributed.files import checkpoint_for, file_of_first, gathering, own_part
from sb3_marl.backends.distributed.ranks import ALONE, is_under_torchrun
from sb3_marl.contests.contest import RUN_SETTINGS, Contest
from sb3_marl.contests.side_learner import SideLearner
from sb3_marl.contests.sides import settings_for_sides
from sb3_marl.envs.names import saved_name
from sb3_marl.storage.archive import CheckpointError, File, read_archive, reporting_damage, write_archive
from sb3_marl.storage.upgrades.contests import upgraded_contest
from sb3_marl.storage.values import Decoder, Encoder
from sb3_marl.training.checkpoints import as_names
from sb3_marl.training.subclasses.attribute_states import NotBuiltError, restored, state_of
from sb3_marl.training.subclasses.classes import class_to_build, is_built_in
from sb3_marl.utils.validation import check_choice, listing

#: ``include`` and ``exclude`` take the names that the models' own ``save`` takes too.
_BUFFER_NAMES = ("buffers", "replay_buffer", "rollout_buffer")
#: The library's attributes that may be set only after the constructor.
_LATE_ATTRIBUTES = {"_library_attributes", "n_envs"}


class SavableContest(Contest):
    """A contest, with SB3's methods for files and parameters."""

    extras = ("buffers",)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        algorithms.CONTESTS.setdefault(cls.algorithm_name, cls)

    # What a kind of contest fills in.

    def _own_settings(self) -> dict[str, Any]:
        return {}

    def _finish(self, early_attributes: Iterable[str]) -> None:
        """The last step of a constructor or of ``load``. A subclass takes its ``_own_settings`` as keywords.

        :param early_attributes: those that a user's subclass had set before it called the constructor.
        """
        self._enlist()
        self.trainer.restart()
        self._library_attributes = (vars(self).keys() - early_attributes) | _LATE_ATTRIBUTES

    def _get_progress(self) -> dict[str, Any]:
        return self.trainer.state_dict()

    def _set_progress(self, progress: Mapping[str, Any]) -> None:
        self.trainer.load_state_dict(progress)

    # Checkpoints.

    def save(self, path: File, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """Write one checkpoint with all sides. If that fails, a previous file at ``path`` stays whole.

        In a distributed run only rank 0 writes. With ``include``, it writes every rank's steps, so all must call this.

        :param exclude: ``["critic"]`` keeps only what ``predict`` needs. ``["buffers"]`` leaves out the latest steps.
        :param include: ``["buffers"]`` adds the sides' whole replay buffers, and not only their newest steps.
        """
        exclude = as_names(exclude)
        include = as_names(include)
        added = vars(self).keys() - {*self._library_attributes, *self._excluded_save_params()}
        for name in exclude:
            check_choice("exclude", name, ["critic", *_BUFFER_NAMES, *sorted(added)])
        for name in include:
            check_choice("include", name, _BUFFER_NAMES)
        actors_only = "critic" in exclude
        is_best_model = path in self.trainer.best_model_paths
        without_steps = not include and (actors_only or is_best_model or bool(set(exclude) & set(_BUFFER_NAMES)))

        self.trainer.drop_interrupted_episodes()
        sides = []
        for learner in self.learners:
            model = learner.model
            own_exclude = ["critic"] if actors_only else model.extras if without_steps else ()
            file = _as_bytes(model.save, own_exclude, model.extras if include else None)
            sides.append({"agents": learner.view.sides, "checkpoint": file})
        parts = {id(self), *(id(learner.model) for learner in self.learners)}
        states = {name: state_of(value, parts) for name, value in vars(self).items() if name in added - set(exclude)}
        data = {
            "algorithm": self.algorithm_name,
            "env_name": self.env_name,
            "team": self.roster,
            "settings": {name: getattr(self, name) for name in RUN_SETTINGS if name != "device"},
            "contest_settings": self._own_settings(),
            "sides": sides,
            "attributes": {name: state or {"kind": "code"} for name, state in states.items()},
        }
        if not is_built_in(type(self)):
            data["subclass"] = {"module": type(self).__module__, "name": type(self).__qualname__}
        own = {
            "progress": None if actors_only else self._get_progress(),
            "env": None if without_steps else self.collector.snapshot(),
        }
        with gathering(self.trainer.ranks if include else ALONE, own) as others:
            self._write(path, "checkpoint", data | own | others)

    @classmethod
    def load(
        cls,
        path: File,
        env: Any = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> Self:
        """As ``MADDPG.load``. Settings in ``kwargs`` that are not this class's own change those of every side."""
        custom_objects = dict(custom_objects or {})
        path = checkpoint_for(path, device, custom_objects | kwargs)
        if env is None or not is_under_torchrun():
            custom_objects.setdefault("distributed", False)
        with read_archive(path, "checkpoint") as archive:
            contest = object.__new__(class_to_build(cls, archive.data))
            with reporting_damage("checkpoint"):
                data = Decoder(archive.array).decode(dict(archive.data))
            contest._restore(upgraded_contest(data) if archive.version == 1 else data, device, custom_objects, kwargs)
        if print_system_info:
            get_system_info()
        contest.finish_loading(env, force_reset)
        return contest

    def _restore(
        self, data: dict[str, Any], device: th.device | str, custom_objects: dict[str, Any], changes: dict[str, Any]
    ) -> None:
        """No constructor of a subclass runs, so all of its attributes come from the file."""
        replacements = custom_objects | changes
        settings, own_settings = (
            {name: replacements.get(name, value) for name, value in data[key].items()}
            for key in ("settings", "contest_settings")
        )
        Contest.__init__(self, data["team"], device=device, **settings)
        self.env_name = saved_name(data)
        own_names = {*settings, *own_settings, *data["attributes"]}
        model_objects = {name: value for name, value in custom_objects.items() if name not in own_names}
        model_changes = {name: value for name, value in changes.items() if name not in own_names}
        model_changes["distributed"] = self.distributed
        for saved in data["sides"]:
            if "seed" in replacements:
                model_changes["seed"] = self._next_seed()
            file = io.BytesIO(saved["checkpoint"].data)
            # Settings that name agents are cut down to this model's, which are those of its first side.
            for_side = partial(settings_for_sides, self.roster, saved["agents"], model_agents=saved["agents"][0])
            model = algorithms.load(
                file, None, device, custom_objects=for_side(model_objects), **for_side(model_changes)
            )
            self.learners.append(SideLearner(model, self.roster, saved["agents"]))
        self._finish((), **own_settings)

        part, is_borrowed = own_part(data, self.trainer.ranks.rank)
        if part["progress"] is not None:
            self._set_progress(part["progress"])
        if is_borrowed:
            self._leave_borrowed_run()
        elif replacements.get("seed") is None:
            self.collector.saved_env = part["env"]
        self._restore_attributes(data["attributes"], replacements)

    def _leave_borrowed_run(self) -> None:
        """A rank that has loaded another's progress, for lack of its own, must not repeat that one's episodes."""
        self.collector.forget_episodes()

    def _restore_attributes(self, states: Mapping[str, Any], replacements: Mapping[str, Any]) -> None:
        """A module's weights go into the module that the user has passed under its name."""
        cls = type(self)
        library_class = next(base for base in cls.__mro__ if is_built_in(base))
        missing = []
        for name, state in states.items():
            # A file may set data, but never replace a method or a part.
            if name in self._library_attributes or hasattr(library_class, name) or callable(getattr(cls, name, None)):
                continue
            if name in replacements and state["kind"] in ("code", "value"):
                vars(self)[name] = replacements[name]
                continue
            try:
                vars(self)[name] = restored(replacements.get(name), state, self.device)
            except NotBuiltError:
                missing.append(name)
        if missing:
            warnings.warn(
                f"A checkpoint holds no code, so this {cls.__name__} lacks {listing(missing)}. Pass new objects to "
                "load() in custom_objects, and they get any saved weights.",
                stacklevel=4,
            )

    def _write(self, path: File, kind: str, data: Mapping[str, Any]) -> None:
        if self.trainer.ranks.rank == 0:
            encoder = Encoder()
            write_archive(path, kind, encoder.encode(data), encoder.arrays, {})

    # Parameters.

    def get_parameters(self) -> dict[str, dict]:
        """Each side's ``get_parameters``, under the id of its first agent."""
        return {learner.name: learner.model.get_parameters() for learner in self.learners}

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: th.device | str = "auto"
    ) -> None:
        """Take over parameters from ``get_parameters`` or from a checkpoint. If they do not fit, nothing changes."""
        models = {learner.name: learner.model for learner in self.learners}
        is_dict = isinstance(load_path_or_dict, Mapping)
        parameters = load_path_or_dict if is_dict else self._saved_parameters(load_path_or_dict)
        for name in parameters:
            check_choice("A side's name", name, models)
        missing = [name for name in models if name not in parameters]
        if exact_match and missing:
            raise ValueError(
                f"The parameters lack the side of {listing(missing)}. To keep its own, pass exact_match=False."
            )
        before = self.get_parameters()
        try:
            for name, own in parameters.items():
                models[name].set_parameters(own, exact_match)
        except ValueError:
            for name, own in before.items():
                models[name].set_parameters(own)
            raise

    def _saved_parameters(self, path: File) -> dict[str, Any]:
        """Each model gets the parameters of the one that plays its sides in the file, where that may play more."""
        saved = type(self).load(path, device="cpu")
        parameters = {}
        for learner in self.learners:
            models = {saved.model_for(side[0])[0] for side in learner.view.sides}
            if len(models) > 1:
                raise ValueError(
                    f"The file has a model for each of {listing(learner.view.sides)}, which share one here. "
                    "Build the league with share_sides=False."
                )
            parameters[learner.name] = models.pop().get_parameters()
        return parameters

    # Replay buffers.

    @property
    def replay_buffer(self) -> dict[str, Any] | None:
        """Each off-policy side's buffer, under the id of its first agent. None if no side has one."""
        buffers = {learner.name: getattr(learner.model, "replay_buffer", None) for learner in self.learners}
        return {name: buffer for name, buffer in buffers.items() if buffer is not None} or None

    def save_replay_buffer(self, path: File) -> None:
        """Write the buffers of all off-policy sides to one file."""
        files = {name: _as_bytes(model.save_replay_buffer) for name, model in self._models_with_replay().items()}
        try:
            self._write(path, "replay buffer", {"sides": files})
        finally:
            self.trainer.ranks.meet("save a buffer")  # No rank goes on before the file is there.

    def load_replay_buffer(self, path: File, truncate_last_traj: bool = True) -> None:
        """Give each off-policy side its buffer from ``save_replay_buffer``."""
        models = self._models_with_replay()
        with read_archive(file_of_first(self.trainer.ranks, path, "replay buffer"), "replay buffer") as archive:
            if set(archive.data.get("sides", ())) != set(models):
                raise CheckpointError(f"it does not hold a buffer for each of the sides of {listing(models)}")
            with reporting_damage("replay buffer"):
                files = {name: file.data for name, file in Decoder(archive.array).decode(archive.data["sides"]).items()}
        for name, model in models.items():
            model.load_replay_buffer(io.BytesIO(files[name]))

    def _models_with_replay(self) -> dict[str, Any]:
        models = {learner.name: learner.model for learner in self.learners if "replay_buffer" in learner.model.extras}
        if not models:
            raise ValueError(
                "No side has a replay buffer: all learn on-policy. save() keeps their unfinished rollouts."
            )
        return models


def _as_bytes(write: Callable[..., None], *arguments: Any) -> np.ndarray:
    file = io.BytesIO()
    write(file, *arguments)
    return np.frombuffer(file.getbuffer(), np.uint8)
