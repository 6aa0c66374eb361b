"""A model's settings as its constructor takes them."""

import inspect
from typing import Any

from stable_baselines3.common.type_aliases import TrainFreq

from sb3_marl.training.model import Model
from sb3_marl.training.subclasses.classes import is_built_in
from sb3_marl.training.subclasses.constructors import written_constructors


def constructor_settings(model: Model) -> dict[str, Any]:
    """All arguments but the policy and the env. The containers are new, so changing them leaves the model alone."""
    cls = type(model)
    added = model.additions
    settings = model.saved_settings() | {"device": str(model.device)} | added.arguments
    del settings["policy"]
    # A subclass's constructor may pass some settings on by itself, and would then get those twice.
    outermost = written_constructors(cls, next(base for base in cls.__mro__ if is_built_in(base)))[:1]
    named = {parameter.name for parameters in outermost for parameter in parameters}
    fixed = added.received_settings - named - {*added.given_settings}
    taken = inspect.signature(cls).parameters.keys() - fixed
    return {name: _plain(value) for name, value in settings.items() if name in taken}


def _plain(value: Any) -> Any:
    if isinstance(value, TrainFreq):
        return value.frequency, value.unit.value
    if type(value) is dict:
        return {key: _plain(entry) for key, entry in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_plain(entry) for entry in value)
    return value
