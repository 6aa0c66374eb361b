"""The settings that a search may change, and their ranges."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sb3_marl.experiments.methods import method_of
from sb3_marl.utils.validation import check_flag, check_keys, check_number
from sb3_marl.utils.yaml_reader import read_yaml
from sb3_marl.zoo.settings import plain_settings

if TYPE_CHECKING:
    from optuna import Trial

#: A list of choices, or a range with ``low``, ``high`` and perhaps ``log``.
Dimension = list[Any] | dict[str, Any]
Space = dict[str, Dimension]

_COMMON: Space = {
    "learning_rate": {"low": 1e-4, "high": 1e-2, "log": True},
    "gamma": [0.85, 0.9, 0.95, 0.98, 0.99],
    "batch_size": [128, 256, 512],
}
#: What each family of algorithms adds, under a setting that only that family has.
_BY_FAMILY: dict[str, Space] = {
    "tau": {"tau": {"low": 0.005, "high": 0.2, "log": True}, "n_steps": [1, 3, 5]},
    "preactivation_penalty": {
        "preactivation_penalty": {"low": 1e-4, "high": 0.05, "log": True},
        "action_noise": [{"type": "gaussian", "sigma": sigma} for sigma in (0.1, 0.2, 0.3, 0.5)],
    },
    "double_q": {"exploration_fraction": {"low": 0.05, "high": 0.5}},
    "gae_lambda": {
        "gae_lambda": [0.7, 0.8, 0.9, 0.95],
        "n_epochs": [2, 3, 5, 10],
        "ent_coef": {"low": 1e-4, "high": 0.05, "log": True},
    },
}


def default_space(algo: str, settings: Mapping[str, Any]) -> Space:
    known = method_of(algo).setting_keys(settings)
    space = dict(_COMMON)
    for marker, family_space in _BY_FAMILY.items():
        if marker in known:
            space |= family_space
    if settings.get("boltzmann_temperature") is not None:  # Epsilon is then unused.
        space.pop("exploration_fraction", None)
    space = {key: dimension for key, dimension in space.items() if key in known}
    if not space:
        raise ValueError(f"There is no usual search space for {algo}. Give one with --space.")
    return space


def read_space(path: str | Path) -> Space:
    space = read_yaml(path)
    if not (isinstance(space, Mapping) and space):
        raise ValueError(f"{path} must hold lines such as 'gamma: [0.9, 0.95]' or 'tau: {{low: 0.01, high: 0.1}}'.")
    try:
        return {str(key): _dimension(key, written) for key, written in space.items()}
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path}: {error}") from None


def _dimension(key: str, written: object) -> Dimension:
    if isinstance(written, list) and written:
        return written
    if not isinstance(written, Mapping):
        raise ValueError(f"{key} must be a list of choices, or have a low and a high, not {written!r}.")
    check_keys(key, written, ("low", "high", "log"))
    bounds = plain_settings(written, key)
    log = bounds.get("log", False)
    check_flag(f"{key}'s log", log)
    low = check_number(f"{key}'s low", bounds.get("low"), 0.0 if log else -float("inf"), above=log)
    check_number(f"{key}'s high", bounds.get("high"), low)
    return bounds


def corners(space: Space) -> list[dict[str, Any]]:
    """A few points that hold every choice, and both ends of every range."""
    values = {key: each if isinstance(each, list) else [each["low"], each["high"]] for key, each in space.items()}
    n_points = max(map(len, values.values()))
    return [{key: each[number % len(each)] for key, each in values.items()} for number in range(n_points)]


def suggested(trial: "Trial", space: Space) -> dict[str, Any]:
    return {key: _suggested(trial, key, dimension) for key, dimension in space.items()}


def _suggested(trial: "Trial", key: str, dimension: Dimension) -> object:
    if isinstance(dimension, list):
        # Optuna stores only plain choices, so each is known by its text.
        texts = [json.dumps(choice) for choice in dimension]
        return dimension[texts.index(trial.suggest_categorical(key, texts))]
    low = dimension["low"]
    high = dimension["high"]
    log = dimension.get("log", False)
    if low % 1 == 0 and high % 1 == 0 and high > 1:
        return trial.suggest_int(key, int(low), int(high), log=log)
    return float(f"{trial.suggest_float(key, low, high, log=log):.4g}")
