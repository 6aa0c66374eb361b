"""Saves and loads a league or mixed teams. Each side's own file lies within the contest's, as an array of bytes."""

import io
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch as th

from sb3_marl import algorithms
from sb3_marl.contests.side_learner import SideLearner
from sb3_marl.storage.archive import CheckpointError, File, read_archive, reporting_damage, write_archive
from sb3_marl.storage.upgrades.checkpoints import upgraded_progress
from sb3_marl.storage.values import Decoder, Encoder
from sb3_marl.training.added_state import NotBuiltError, restored, state_of
from sb3_marl.training.checkpoints import class_to_build
from sb3_marl.training.off_policy import OffPolicyLearner
from sb3_marl.training.rebuilding import is_built_in
from sb3_marl.utils.validation import check_choice, listing

if TYPE_CHECKING:
    from sb3_marl.contests.contest import Contest

_Contest = TypeVar("_Contest", bound="Contest")
#: ``include`` and ``exclude`` take the names that the sides' own ``save`` takes too.
_BUFFER_NAMES = ("buffers", "replay_buffer", "rollout_buffer")


def save(contest: "Contest", path: File, exclude: Iterable[str] | None, include: Iterable[str] | None) -> None:
    exclude = [exclude] if isinstance(exclude, str) else list(exclude or ())
    include = [include] if isinstance(include, str) else list(include or ())
    attributes = contest._subclass_attributes()
    for name in exclude:
        check_choice("exclude", name, ["critic", *_BUFFER_NAMES, *attributes])
    for name in include:
        check_choice("include", name, _BUFFER_NAMES)
    actors_only = "critic" in exclude
    is_best_model = path in contest.collector.best_model_paths
    without_steps = not include and (actors_only or is_best_model or bool(set(exclude) & set(_BUFFER_NAMES)))

    sides = []
    for side in contest.sides:
        model = side.model
        own_exclude = ["critic"] if actors_only else model.extras if without_steps else ()
        file = _as_bytes(model.save, own_exclude, model.extras if include else None)
        sides.append({"seats": side.view.seats, "checkpoint": file})
    parts = {id(contest), *(id(side.model) for side in contest.sides)}
    states = {name: state_of(value, parts) for name, value in attributes.items() if name not in exclude}
    data = {
        "algorithm": contest.algorithm_name,
        "team": contest.roster,
        "settings": {name: getattr(contest, name) for name in ("seed", "verbose", "tensorboard_log")},
        "contest_settings": contest._own_settings(),
        "sides": sides,
        "progress": None if actors_only else contest._get_progress(),
        "env": None if without_steps else contest.collector.snapshot(),
        "attributes": {name: state or {"kind": "code"} for name, state in states.items()},
    }
    cls = type(contest)
    if not is_built_in(cls):
        data["subclass"] = {"module": cls.__module__, "name": cls.__qualname__}
    encoder = Encoder()
    write_archive(path, "checkpoint", encoder.encode(data), encoder.arrays, {})


def load(
    cls: type[_Contest],
    path: File,
    device: th.device | str,
    custom_objects: Mapping[str, Any],
    changes: Mapping[str, Any],
) -> _Contest:
    """A contest without an env. No constructor of a subclass runs, so all of its attributes come from the file."""
    with read_archive(path, "checkpoint") as archive:
        cls = class_to_build(cls, archive.data)  # type: ignore[type-var]
        with reporting_damage("checkpoint"):
            data = Decoder(archive.array).decode(dict(archive.data))
            if archive.version == 1 and data["progress"] is not None:
                data["progress"] = upgraded_progress(data["progress"])
        return _restored(cls, data, device, custom_objects, changes)


def _restored(
    cls: type[_Contest],
    data: dict[str, Any],
    device: th.device | str,
    custom_objects: Mapping[str, Any],
    changes: Mapping[str, Any],
) -> _Contest:
    replacements = {**custom_objects, **changes}

    def with_replacements(saved: Mapping[str, Any]) -> dict[str, Any]:
        return {name: replacements.get(name, value) for name, value in saved.items()}

    settings = with_replacements(data["settings"])
    own_settings = with_replacements(cls._former_settings | data["contest_settings"])
    attributes = data.get("attributes", {})
    own_names = {*settings, *own_settings, *attributes}
    side_objects = {name: value for name, value in custom_objects.items() if name not in own_names}
    side_changes = {name: value for name, value in changes.items() if name not in own_names}

    contest = cls.__new__(cls)
    contest._start(device=device, **settings)
    contest._adopt(data["team"])
    for saved in data["sides"]:
        if "seed" in replacements:
            side_changes["seed"] = contest._side_settings({})["seed"]
        file = io.BytesIO(saved["checkpoint"].data)
        model = algorithms.load(file, None, device, custom_objects=side_objects, **side_changes)
        contest._add_side(SideLearner.for_model(model, contest.roster, saved["seats"]))
    contest._take_own_settings(**own_settings)
    if data["progress"] is not None:
        contest._set_progress(data["progress"])
    if replacements.get("seed") is None:
        contest.collector.saved_env = data["env"]
    contest._built()
    _restore_attributes(contest, attributes, replacements)
    return contest


def _restore_attributes(contest: "Contest", states: Mapping[str, Any], replacements: Mapping[str, Any]) -> None:
    """A module's weights go into the module that the user has passed under its name."""
    cls = type(contest)
    library_class = next(base for base in cls.__mro__ if is_built_in(base))
    missing = []
    for name, state in states.items():
        # A file may set data, but never replace a method or a part.
        if name in contest._library_attributes or hasattr(library_class, name) or callable(getattr(cls, name, None)):
            continue
        if name in replacements and state["kind"] in ("code", "value"):
            vars(contest)[name] = replacements[name]
            continue
        try:
            vars(contest)[name] = restored(replacements.get(name), state, contest.device)
        except NotBuiltError:
            missing.append(name)
    if missing:
        warnings.warn(
            f"A checkpoint holds no code, so this {cls.__name__} lacks {listing(missing)}. Pass new objects to load() "
            "in custom_objects, and they get any saved weights.",
            stacklevel=5,
        )


def set_parameters(contest: "Contest", source: File | Mapping[str, Any], exact_match: bool) -> None:
    sides = {side.name: side for side in contest.sides}
    parameters = source if isinstance(source, Mapping) else _saved_parameters(contest, source)
    for name in parameters:
        check_choice("A side's name", name, sides)
    missing = [name for name in sides if name not in parameters]
    if exact_match and missing:
        raise ValueError(
            f"The parameters lack the side of {listing(missing)}. To keep its own, pass exact_match=False."
        )
    before = contest.get_parameters()
    try:
        for name, own in parameters.items():
            sides[name].model.set_parameters(own, exact_match)
    except ValueError:
        for name, own in before.items():
            sides[name].model.set_parameters(own)
        raise


def _saved_parameters(contest: "Contest", path: File) -> dict[str, Any]:
    """Each side gets the model that plays its seats in the file, where that may have played further seats."""
    saved = type(contest).load(path, device="cpu")
    parameters = {}
    for side in contest.sides:
        models = {saved.model_for(seat[0])[0] for seat in side.view.seats}
        if len(models) > 1:
            raise ValueError(
                f"The file has a model for each of {listing(side.view.seats)}, which share one here. "
                "Build the league with share_seats=False."
            )
        parameters[side.name] = models.pop().get_parameters()
    return parameters


def save_replay_buffers(contest: "Contest", path: File) -> None:
    files = {name: _as_bytes(model.save_replay_buffer) for name, model in _off_policy_models(contest).items()}
    encoder = Encoder()
    write_archive(path, "replay buffer", encoder.encode({"sides": files}), encoder.arrays, {})


def load_replay_buffers(contest: "Contest", path: File) -> None:
    models = _off_policy_models(contest)
    with read_archive(path, "replay buffer") as archive:
        if set(archive.data.get("sides", ())) != set(models):
            raise CheckpointError(f"it does not hold a buffer for each of the sides of {listing(models)}")
        with reporting_damage("replay buffer"):
            files = {name: file.data for name, file in Decoder(archive.array).decode(archive.data["sides"]).items()}
    for name, model in models.items():
        model.load_replay_buffer(io.BytesIO(files[name]))


def _off_policy_models(contest: "Contest") -> dict[str, OffPolicyLearner]:
    models = {side.name: side.model for side in contest.sides if isinstance(side.model, OffPolicyLearner)}
    if not models:
        raise ValueError("No side has a replay buffer: all learn on-policy. save() keeps their unfinished rollouts.")
    return models


def _as_bytes(write: Callable[..., None], *arguments: Any) -> np.ndarray:
    file = io.BytesIO()
    write(file, *arguments)
    return np.frombuffer(file.getbuffer(), np.uint8)
