"""What a subclass, or a user's assignment, has added to a model: arguments of its constructor, and attributes."""

import inspect
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any

from stable_baselines3.common.save_util import recursive_getattr

from sb3_marl.training.subclasses.attribute_states import NotBuiltError, restored, state_of
from sb3_marl.training.subclasses.classes import is_built_in
from sb3_marl.training.subclasses.state_parts import (
    checksums,
    is_reshaped,
    objects_in,
    users_parts,
    weights_in,
    without,
)

#: Constructor arguments that are never saved.
NOT_SAVED = ("policy", "env", "device", "_init_setup_model")
#: Attributes that the library sets only after its constructor has built the parts.
_LATE_ATTRIBUTES = {"additions", "roster", "_labels", "observation_space", "action_space"}

#: By the name of an attribute, what ``state_of`` has made of it.
States = dict[str, Any]


class Additions:
    """Keeps track of them for one model.

    :param library_attributes: the names of the library's own attributes, which are saved in other ways.
    :param received_settings: the names of the settings that have reached the library's constructor.
    """

    def __init__(self, model: Any, library_attributes: set[str], received_settings: set[str]) -> None:
        self._model = model
        self.received_settings = received_settings
        self._library_attributes = library_attributes | _LATE_ATTRIBUTES | {"policy", *model.SETTINGS}
        #: The values of a subclass's own arguments, and the names of the settings that its constructor was given.
        self.arguments: dict[str, Any] = {}
        self.given_settings: list[str] = []
        #: For each attribute, the checksums of its parts as the constructor left them.
        self.first_checksums: dict[str, Any] = {}
        #: From a checkpoint: attributes that have not been built, and all of a subclass that is not imported.
        self.unrestored: States = {}
        self.unopened_subclass: dict[str, Any] | None = None

    def note_construction(self, arguments: Mapping[str, Any]) -> None:
        """Called with the arguments of the outermost constructor, once that has returned."""
        model = self._model
        parameters = inspect.signature(type(model)).parameters
        defaults = {name: p.default for name, p in parameters.items() if p.default is not p.empty}
        for name, value in (defaults | dict(arguments)).items():
            if name in parameters and name not in model.SETTINGS and name not in NOT_SAVED:
                self.arguments[name] = value
        self.given_settings = [name for name in arguments if name in model.SETTINGS]
        if hasattr(model, "policy"):
            self.first_checksums = {name: checksums(state) for name, state in self._all_states().items()}

    def states(self) -> States:
        """The attributes to save. A plain value that the constructor would set again is left out."""
        states = self._all_states()
        for name, state in list(states.items()):
            if state["kind"] == "value" and checksums(state) == self.first_checksums.get(name):
                del states[name]
        return self.unrestored | states

    def restore(self, states: States, given: Mapping[str, Any]) -> None:
        """:param given: the user's objects, to be used in place of the saved attributes of their names."""
        for name in filter(self._is_data, states.keys() & given.keys()):
            vars(self._model)[name] = given[name]
        self.unrestored = {name: state for name, state in states.items() if name not in given}
        self.restore_built()

    def restore_built(self) -> None:
        """Restore the states that have an object to go into. A model of only actors builds some later."""
        model = self._model
        for name, state in list(self.unrestored.items()):
            try:
                if self._is_data(name):
                    vars(model)[name] = restored(vars(model).get(name), state, model.device)
            except NotBuiltError:
                continue
            del self.unrestored[name]
        if self.unrestored and model.policy.can_train:
            warnings.warn(
                f"The checkpoint holds the state of {sorted(self.unrestored)}, which {type(model).__name__} has not "
                "built. Saving keeps that state. To use it, build those in the constructor or in build_networks.",
                stacklevel=2,
            )

    def _is_data(self, name: str) -> bool:
        """A file may set data, but never replace a method or a part."""
        return not (name in self._library_attributes or callable(getattr(type(self._model), name, None)))

    def _all_states(self) -> States:
        """A subclass's attributes, and the public ones that a user has set on a model of a built-in class."""
        model = self._model
        names = [name for name in vars(model) if name not in self._library_attributes]
        if is_built_in(type(model)):
            names = [name for name in names if not name.startswith("_")]
        # A subclass may also name what to save and what to leave out, as in SB3.
        state_dicts, variables = model._get_torch_save_params()
        excluded = set(model._excluded_save_params()) - {name.partition(".")[0] for name in variables}
        policy = model.policy
        saved_elsewhere = [model.rng, model.generator, *policy.modules(), *policy.parameters(), *policy.buffers()]
        saved_elsewhere += [recursive_getattr(model, name) for name in (*state_dicts, *model.updater.optimizers)]
        skipped = {id(part) for part in saved_elsewhere}
        states = {name: state_of(vars(model)[name], skipped) for name in names if name not in excluded}
        return {name: state for name, state in states.items() if state is not None}


def unaffected(
    states: States, first_checksums: Mapping[str, Any], build: Callable[[], Any], given: Collection[object]
) -> States:
    """What is left to restore into a model that is built from other arguments than the saved one was.

    A part follows from those if the constructor now makes it differently, and twice alike, so not at random.

    :param first_checksums: those of the saved model.
    :param build: builds such a model, for a trial.
    :param given: the user's new arguments. The objects in them stay as they are.
    """
    if not states:
        return states
    trial = build()
    again = build().additions.first_checksums
    users = objects_in(given)

    left = {}
    for name, state in states.items():
        new = trial.additions.first_checksums.get(name, {})
        old = first_checksums.get(name, new)
        if is_reshaped(old, new):
            continue
        parts = checksums(state)
        trained = {path for path in weights_in(state) if parts[path] != old.get(path)}
        following = {path for path in old if old[path] != new.get(path) == again.get(name, {}).get(path)} - trained
        held = users_parts(vars(trial).get(name), users)
        if name in first_checksums and held & trained:
            warnings.warn(
                f"Training had changed the weights in {name!r}, but the object that you have passed keeps its own. To "
                "have the saved ones restored, let the constructor build or copy that module.",
                stacklevel=4,
            )
        left[name] = without(state, following | held)
    return left
