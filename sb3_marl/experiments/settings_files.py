"""From a user's file of settings to those of one run."""

import difflib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sb3_marl.envs.make import check_env_name
from sb3_marl.experiments.methods import method_of
from sb3_marl.experiments.runs import Run
from sb3_marl.utils.spelling import misspelt_name
from sb3_marl.utils.text import shortened
from sb3_marl.utils.typed_text import HOW_TO_WRITE_NUMBERS
from sb3_marl.utils.validation import check_count, format_bytes, listing, suggest, total_memory
from sb3_marl.utils.yaml_reader import read_yaml, reused_keys
from sb3_marl.zoo.settings import plain_settings, warn_of_quoted_values

#: A lower bound on the memory that each of ``n_envs`` takes, with its stored steps.
_LEAST_BYTES_PER_ENV = 1000
#: How alike two names must be, from 0 to 1, for one to count as a misspelling of the other.
_ALIKE = 0.8


def read_settings(path: str | Path, algo: str, env: str) -> dict[str, Any]:
    """A file holds either settings, or blocks of them by env, with ``default`` for the others."""
    content = read_yaml(path)
    if isinstance(content, Mapping):
        content = _block_for(env, content, method_of(algo).setting_keys({}), path)
    settings = plain_settings(content, str(path))
    warn_of_quoted_values(settings)
    return settings


def checked_run(algo: str, env: str, settings: dict[str, Any], variant: str = "") -> Run:
    """A run with seed 0, whose settings have passed every check that needs no env."""
    _check_single_numbers(algo, settings)
    _check_n_envs(settings.get("n_envs", 1))
    run = Run(algo, env, 0, settings, variant)
    run.method.check_values(settings)
    return run


def _check_single_numbers(algo: str, settings: Mapping[str, Any]) -> None:
    """``250,500`` and ``0,95`` are read as lists, as they are in Python."""
    defaults = method_of(algo).defaults(settings)
    for key, value in settings.items():
        takes_a_number = key in ("n_timesteps", "n_envs", "n_workers") or isinstance(defaults.get(key), int | float)
        if takes_a_number and isinstance(value, list) and all(isinstance(item, int | float) for item in value):
            raise ValueError(f"{key} takes one number, not the list {shortened(value)}. {HOW_TO_WRITE_NUMBERS}.")


def _check_n_envs(value: object) -> None:
    n_envs = check_count("n_envs", value)
    if n_envs * _LEAST_BYTES_PER_ENV > total_memory():
        raise ValueError(
            f"n_envs is the number of copies of the env, and {n_envs:,} do not fit in {format_bytes(total_memory())} "
            "of memory. Lower it. The length of a run is n_timesteps."
        )


def _block_for(env: str, content: Mapping[Any, Any], known_keys: list[str], path: str | Path) -> object:
    # PettingZoo takes both simple_spread_v4 and simple_spread-v4.
    spellings = [env, env.replace("_v", "-v"), env.replace("-v", "_v")]
    chosen = next((name for name in (*spellings, "default") if name in content), None)
    if chosen is None:
        only_blocks = all(isinstance(block, Mapping) and key not in known_keys for key, block in content.items())
        if content and only_blocks:
            raise ValueError(f"{path} has no settings for {env!r}. {suggest(env, content)} Or name a block 'default'.")
        return content

    others = {shortened(key): value for key, value in content.items() if key not in (chosen, "default")}
    _check_strays(others, known_keys, path)
    if chosen == "default":
        _check_block_names(list(others), env, path)
    return content[chosen]


def _check_strays(others: Mapping[str, Any], known_keys: list[str], path: str | Path) -> None:
    """Refuse lines outside of the blocks, which apply to no env, unless they are anchors: "rate: &rate 0.1"."""
    reused = reused_keys(path) if others else set()
    for key in others:
        setting = misspelt_name(key, known_keys)
        if setting is not None and (key in known_keys or key not in reused):
            spelling = "" if key in known_keys else f" Did you mean {setting!r}?"
            raise ValueError(f"{path} has {key!r} outside of its blocks.{spelling} Move it into one.")
    strays = [key for key, value in others.items() if not isinstance(value, Mapping) and key not in reused]
    if strays:
        raise ValueError(
            f"{path} has lines outside of its blocks, which set nothing: {listing(strays)}. Move them into a block "
            "by indenting them, or delete them."
        )


def _check_block_names(names: list[str], env: str, path: str | Path) -> None:
    """Refuse to fall back on ``default``, if one of these blocks may have been meant for this env."""
    for name in names:
        is_misspelt = misspelt_name(name, [env]) is not None
        if not is_misspelt and difflib.SequenceMatcher(None, _stem(name), _stem(env)).ratio() < _ALIKE:
            continue
        if not _can_be_checked(name, env):
            if is_misspelt:
                raise ValueError(
                    f"{path} has a block for {name!r} but none for {env!r}. If that is a misspelling, correct it. If "
                    f"it is another env, give {env!r} a block of its own, which may be an alias of 'default'."
                )
            continue
        try:
            check_env_name(name)
        except ValueError:
            raise ValueError(f"{path} has a block for {name!r}, which is no env. Did you mean {env!r}?") from None


def _can_be_checked(name: str, env: str) -> bool:
    """Whether ``check_env_name(name)`` needs no import that the run itself would not make."""
    if name.startswith(("vmas/", "jaxmarl/")):
        return False
    module, colon, _ = name.rpartition(":")
    return not colon or module == env.rpartition(":")[0]


def _stem(env: str) -> str:
    """An env's name without its package, which it shares with many others."""
    return re.split("[:/]", env)[-1].lower()
