"""What it takes to call a model's constructor again, as ``load`` does, also for a user's subclass."""

import inspect
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from sb3_marl.spaces.roster import Roster
from sb3_marl.storage.values import Encoder, can_be_saved

#: Attributes that the library sets only after its constructor has built the parts.
_LATE_ATTRIBUTES = {"_constructor_call", "roster", "_labels", "observation_space", "action_space"}
#: Constructor arguments that are never saved.
NOT_SAVED = ("policy", "env", "device", "_init_setup_model")


@dataclass(frozen=True)
class Blueprint:
    """Stands in for the env when a saved model is built again.

    It carries the settings past a subclass's constructor, which may not take all of them.
    """

    roster: Roster
    policy: Any
    settings: Mapping[str, Any]
    actors_only: bool = False


@dataclass
class ConstructorCall:
    """How a model was built, and so what a subclass has added to it.

    :param own_attributes: the model's attributes that are the library's, and are saved in other ways.
    """

    own_attributes: set[str]
    #: The arguments that were passed: the values of a subclass's own, and only the names of settings.
    arguments: dict[str, Any] = field(default_factory=dict)
    given_settings: list[str] = field(default_factory=list)
    #: The subclass's plain attributes as its constructor left them, encoded.
    first_values: dict[str, Any] = field(default_factory=dict)
    #: Checksums of the parts of all its attributes at that time, by which ``load`` sees what other arguments change.
    first_states: dict[str, Any] = field(default_factory=dict)
    #: From a checkpoint: the states of attributes that have not been built, and all of a subclass that is not imported.
    unrestored: dict[str, Any] = field(default_factory=dict)
    unopened_subclass: dict[str, Any] | None = None

    def finish(self, model: Any, arguments: Mapping[str, Any]) -> None:
        parameters = inspect.signature(type(model)).parameters
        defaults = {name: p.default for name, p in parameters.items() if p.default is not p.empty}
        for name, value in (defaults | dict(arguments)).items():
            if name in parameters and name not in model.SETTINGS and name not in NOT_SAVED:
                self.arguments[name] = value
        self.given_settings = [name for name in arguments if name in model.SETTINGS]
        self.first_values = {name: _fingerprint(value) for name, value in self._plain_attributes(model).items()}

    def changed_attributes(self, model: Any, excluded: Collection[str]) -> dict[str, Any]:
        """The subclass's attributes that calling its constructor again would not bring back."""
        first = self.first_values
        return {
            name: value
            for name, value in self._plain_attributes(model).items()
            if name not in excluded and first.get(name) != _fingerprint(value)
        }

    def is_the_librarys(self, name: str) -> bool:
        return name in self.own_attributes or name in _LATE_ATTRIBUTES

    def added_attributes(self, model: Any) -> dict[str, Any]:
        """Those of a subclass, and the public ones that a user has set on a model of a built-in class."""
        names = [name for name in vars(model) if not self.is_the_librarys(name) and name not in model.SETTINGS]
        return {name: vars(model)[name] for name in names if not (is_built_in(type(model)) and name.startswith("_"))}

    def _plain_attributes(self, model: Any) -> dict[str, Any]:
        return {name: value for name, value in self.added_attributes(model).items() if can_be_saved(value)}


def refuse_changed_settings(model: Any, built_from: Mapping[str, Any]) -> None:
    """:param built_from: the settings that only the constructor reads, as it read them."""
    for name, value in built_from.items():
        if Encoder().encode(getattr(model, name)) != Encoder().encode(value):
            raise ValueError(
                f"{name} has changed since the model was built from it, which has no effect. "
                f"Set it back to {value!r}, or build a new model."
            )


def is_built_in(cls: type) -> bool:
    return cls.__module__.partition(".")[0] == "sb3_marl"


def _fingerprint(value: object) -> object:
    encoder = Encoder()
    return encoder.encode(value), [hash(array.tobytes()) for array in encoder.arrays.values()]
