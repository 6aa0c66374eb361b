"""Detects that someone else has stepped or reset a model's env, which makes its last observation stale.

A user's env has no counter of its uses, and must not be patched. So the watch learns which attributes a step or a
reset changes, on the ``VecEnv`` and on the envs in this process. It remembers their values, and later compares them.
"""

from collections.abc import Callable
from typing import Any, Literal, TypeVar
from weakref import WeakValueDictionary

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from sb3_marl.envs.contract import layers_of
from sb3_marl.envs.layers import user_layers

#: The attributes in which SB3, PettingZoo and Gymnasium keep track of steps and resets.
_BOOKKEEPING = ("_seeds", "_options", "reset_infos", "actions", "episode_lengths", "agents", "_elapsed_steps")
#: Larger arrays are compared by identity alone.
_LARGEST_COMPARED_ARRAY = 2**20

#: The ``VecEnv`` that last claimed each raw env, by the env's ``id``. Several of them may hold one raw env.
_CLAIMED_BY: "WeakValueDictionary[int, VecEnv]" = WeakValueDictionary()

#: The index of a layer (a ``VecEnv``, a wrapper or an env), and the name of one of its attributes.
_Attribute = tuple[int, str]
_Values = dict[_Attribute, list[Any]]
_Result = TypeVar("_Result")


class EnvWatch:
    def __init__(self, venv: VecEnv) -> None:
        envs = [user_layers(env) for env in vars(venv.unwrapped).get("envs", ())]
        self._raw_ids = {id(layers[-1]) for layers in envs}
        self._root = venv.unwrapped
        layers = [*layers_of(venv), *(layer for layers in envs for layer in layers)]
        self._layers = [layer for layer in layers if hasattr(layer, "__dict__")]
        self._layer_ids = {id(layer) for layer in layers}
        self._studied: set[str] = set()
        #: The attributes that the model's first step and first reset have changed.
        self._episode_state: set[_Attribute] = set()
        #: For each raw env, those that the step has changed.
        self._changed_by_step: dict[int, list[_Attribute]] = {}
        #: Those of them that went up by one, with their values before that step.
        self._step_counters: dict[_Attribute, int] = {}
        #: Groups of remembered values. A group whose values have all changed shows play.
        self._remembered: list[_Values] = []

    def claim(self) -> None:
        """Take the raw envs over, so that the watches of other ``VecEnv``s that hold them report play."""
        _CLAIMED_BY.update(dict.fromkeys(self._raw_ids, self._root))

    def study(self, kind: Literal["step", "reset"], play: Callable[[], _Result]) -> _Result:
        """Call ``play``. The first time for each kind, note which attributes it changes."""
        if kind in self._studied:
            return play()
        before = self._read_all()
        result = play()
        self._studied.add(kind)
        for attribute, now in self._read_all().items():
            if _same(before.get(attribute, []), now):
                continue
            self._episode_state.add(attribute)
            if kind == "step" and id(self._layers[attribute[0]]) in self._raw_ids:
                self._changed_by_step.setdefault(attribute[0], []).append(attribute)
                old = before.get(attribute, [None])[0]
                if isinstance(old, int | np.integer) and np.array_equal(now[0], old + 1):
                    self._step_counters[attribute] = int(old)
        return result

    def remember(self, only_bookkeeping: bool = False) -> None:
        """Note the values that ``was_played_on`` compares with.

        :param only_bookkeeping: for a callback, which may set parts of an episode's state without playing.
        """
        attributes = [(i, name) for i, layer in enumerate(self._layers) for name in _BOOKKEEPING if name in vars(layer)]
        attributes += self._step_counters if only_bookkeeping else self._episode_state
        self._remembered = [{attribute: self._read(attribute)} for attribute in attributes]
        for changed in self._changed_by_step.values():
            counters = self._step_counters.keys() & changed
            others = {attribute for attribute in changed if attribute not in counters}
            # A reset does not show on a counter that is still at its start.
            if others and (not counters or any(self._read(c)[0] == self._step_counters[c] for c in counters)):
                self._remembered.append({attribute: self._read(attribute) for attribute in others})

    def was_played_on(self) -> bool:
        """Whether the env has been stepped, reset or seeded since ``remember``."""
        if any(_CLAIMED_BY.get(key) is not self._root for key in self._raw_ids):
            return True
        return not all(self._has_unchanged_value(group) for group in self._remembered)

    def _has_unchanged_value(self, group: _Values) -> bool:
        return any(_same(value, self._read(attribute)) for attribute, value in group.items())

    def _read_all(self) -> _Values:
        return {(i, name): self._read((i, name)) for i, layer in enumerate(self._layers) for name in vars(layer)}

    def _read(self, attribute: _Attribute) -> list[Any]:
        """An attribute's value and what that directly holds, since a step may replace it or change it in place."""
        index, name = attribute
        value = vars(self._layers[index]).get(name)
        if name == "actions":  # Each step has new ones, and a callback may write into the old.
            return [value]
        if isinstance(value, np.ndarray):
            return [value, value.tobytes()] if value.nbytes <= _LARGEST_COMPARED_ARRAY else [value]
        if isinstance(value, list | set):
            return [value, *value]
        if isinstance(value, dict):
            return [value, *value.values()]
        if id(value) in self._layer_ids or isinstance(value, BaseAlgorithm):  # An env may hold the model itself.
            return [value]
        return [value, *getattr(value, "__dict__", {}).values()]


def _same(before: list[Any], now: list[Any]) -> bool:
    """Compares by identity, which any value supports, and which also tells a new episode from an equal one."""
    if len(before) != len(now):
        return False
    return all(a is b or (type(a) is type(b) is bytes and a == b) for a, b in zip(before, now, strict=True))
