"""The settings that ship with the package: tuned ones by algorithm and env, and those of published systems."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sb3_marl.utils.validation import check_choice, suggest
from sb3_marl.utils.yaml_reader import read_yaml
from sb3_marl.zoo.settings import algorithm_arguments, plain_settings

_FOLDER = Path(__file__).parent


def preset(name: str) -> dict[str, Any]:
    """The settings of a published system, as arguments: ``MADDPG("MlpPolicy", env, **preset("lowe2017"))``.

    :param name: ``"lowe2017"``, ``"gonzalez"``, ``"svnerd"``, ``"coach"``, ``"hao2019"`` or ``"svnerd-dqn"``.
    """
    return algorithm_arguments(preset_settings(name))


def preset_settings(name: str) -> dict[str, Any]:
    presets = read_yaml(_FOLDER / "presets.yml")
    check_choice("preset", name, presets)
    return plain_settings(presets[name], f"The preset {name!r}")


def tuned_settings(algorithm_name: str, env: str) -> dict[str, Any]:
    """Empty if this pair has not been tuned; the algorithm's defaults then apply."""
    path = _FOLDER / "tuned" / f"{algorithm_name.lower()}.yml"
    by_env = read_yaml(path) if path.is_file() else {}
    return plain_settings(by_env.get(env.replace("_v", "-v") if env.startswith("mpe/") else env, {}), str(path))


def file_settings(path: str | Path, env: str, known_keys: list[str]) -> dict[str, Any]:
    """From a user's file: either settings, or blocks of them by env, with ``default`` for the others."""
    content = read_yaml(path)
    if isinstance(content, Mapping) and content and not set(content) & set(known_keys):
        if env in content or "default" in content:
            content = content.get(env, content.get("default"))
        elif all(isinstance(block, Mapping) for block in content.values()):
            raise ValueError(f"{path} has no settings for {env!r}. {suggest(env, content)} Or name a block 'default'.")
    return plain_settings(content, str(path))
