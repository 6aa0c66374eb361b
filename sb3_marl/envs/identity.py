"""Tells whether a loaded model's env is the one that its saved steps came from.

An env's settings are those of its values that training has never seen change. The rest is the state of its episodes.
"""

from collections.abc import Callable, Mapping
from enum import IntEnum
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_marl.envs.fingerprint import UNREADABLE, Fingerprint, fingerprint_of


class Likeness(IntEnum):
    """How an env compares with the one of the last run."""

    SAME = 0
    UNKNOWN = 1
    OTHER = 2


class EnvIdentity:
    """The settings of the env that a model has last trained on."""

    def __init__(self) -> None:
        self._settings = Fingerprint({}, set())
        self._n_envs = 0
        #: Whether the settings come from a file, and have not been compared with an env yet.
        self.is_newly_loaded = False
        #: The keys of the values that have changed during training.
        self._state: set[int] = set()
        #: The keys of the settings that have differed between two runs.
        self._differed: set[int] = set()

    def start_run(self, venv: VecEnv, reset: Callable[[], object] | None = None) -> Likeness:
        """Compare ``venv`` with the last run's env, and take its settings in place of those.

        :param reset: resets the env, if that may be done, to see whether what differs is the state of an episode.
        """
        self.is_newly_loaded = False
        before = self._settings
        n_envs_before = self._n_envs
        self._settings = fingerprint_of(venv, self._state)
        self._n_envs = venv.num_envs
        differing = _differing(before, self._settings, n_envs_before == venv.num_envs)
        checksums = [*before.checksums.values(), *self._settings.checksums.values()]
        is_known = bool(before.checksums) and UNREADABLE not in checksums
        if differing and reset is not None:
            reset()
            self.note_state(venv)
            differing -= self._state
        # A value that differs a second time may be random in each new env. Short runs must then still add up.
        is_other = bool(differing - self._differed)
        self._differed |= differing
        if is_other:
            return Likeness.OTHER
        return Likeness.SAME if is_known and not differing else Likeness.UNKNOWN

    def note_state(self, venv: VecEnv) -> None:
        """Count every value that has changed since ``start_run`` as state, and no longer as a setting."""
        before = self._settings.checksums
        now = fingerprint_of(venv, self._state).checksums
        changed = {key for key, checksum in now.items() if checksum not in (before.get(key), UNREADABLE)}
        self._state |= changed
        kept = {key: checksum for key, checksum in before.items() if now.get(key) == checksum or checksum == UNREADABLE}
        self._settings = Fingerprint(kept, self._settings.per_env & kept.keys())

    def state_dict(self) -> dict[str, Any]:
        checksums = self._settings.checksums
        keys = {"per_env": self._settings.per_env, "state": self._state, "differed": self._differed}
        arrays = {name: np.array(sorted(members), np.int64) for name, members in keys.items()}
        return arrays | {"settings": np.array(list(checksums.items()), np.int64), "n_envs": self._n_envs}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._settings = Fingerprint(dict(state["settings"].tolist()), set(state["per_env"].tolist()))
        self._n_envs = state["n_envs"]
        self.is_newly_loaded = True
        self._state = set(state["state"].tolist())
        self._differed = set(state["differed"].tolist())


def _differing(before: Fingerprint, now: Fingerprint, has_as_many_envs: bool) -> set[int]:
    """The keys whose values differ. A value that only one env has was made by a reset or a step, and is left out."""
    shared = before.checksums.keys() & now.checksums.keys()
    if not has_as_many_envs:
        shared -= before.per_env & now.per_env
    pairs = {key: (before.checksums[key], now.checksums[key]) for key in shared}
    return {key for key, (old, new) in pairs.items() if old != new and UNREADABLE not in (old, new)}
