"""The settings that ship with the package: tuned ones by algorithm and env, and those of published systems."""

from pathlib import Path
from typing import Any

from sb3_marl.utils.validation import check_choice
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
    """Return the settings that were tuned for this pair. If there are none, the algorithm's defaults apply."""
    path = _FOLDER / "tuned" / f"{algorithm_name.lower()}.yml"
    by_env = read_yaml(path) if path.is_file() else {}
    if env.startswith("mpe/"):
        env = env.replace("_v", "-v")  # PettingZoo spells an id's version both ways.
    return plain_settings(by_env.get(env, {}), str(path))
