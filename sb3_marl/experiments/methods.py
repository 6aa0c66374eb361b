"""What ``--algo`` can name: one algorithm, a league or mixed teams. Each turns a run's settings into a model."""

from collections.abc import Mapping
from typing import Any

from stable_baselines3.common.vec_env import VecEnv

from sb3_marl.algorithms import algorithm_key, find_algorithm
from sb3_marl.contests.league import League
from sb3_marl.contests.mixed_teams import MixedTeams
from sb3_marl.training.algorithm import MultiAgentAlgorithm
from sb3_marl.utils.validation import check_keys, keyword_defaults
from sb3_marl.zoo.catalogue import tuned_settings
from sb3_marl.zoo.settings import NOISE_KEYS, RUN_KEYS, algorithm_arguments, plain_settings

Model = MultiAgentAlgorithm | League | MixedTeams
Settings = Mapping[str, Any]

#: Arguments of a model that have flags of their own, and are no settings.
FLAGS = ("seed", "device", "tensorboard_log", "verbose", "distributed")
#: The settings of a run that concern its env and its length, and not its model.
_ENV_KEYS = tuple(key for key in RUN_KEYS if key != "policy")


class Method:
    """One algorithm for all agents. Any method but ``algorithm_names`` may import a user's algorithm."""

    def __init__(self, name: str) -> None:
        self.name = name

    def algorithm_names(self, settings: Settings) -> list[str]:
        """The algorithms that a run with these settings uses."""
        return [self.name]

    def model_class(self) -> type[Model]:
        return find_algorithm(self.name)

    def tuned_settings(self, env: str, changes: Settings) -> dict[str, Any]:
        """The settings to start from, for a run that is going to get these changes."""
        return tuned_settings(self.model_class().algorithm_name, env)

    def defaults(self, settings: Settings) -> dict[str, Any]:
        """The model's arguments that are settings, with their default values."""
        return _settings_of(self.model_class())

    def setting_keys(self, settings: Settings) -> list[str]:
        return [*RUN_KEYS, *NOISE_KEYS, *self.defaults(settings)]

    def check_values(self, settings: Settings) -> None:
        """Let the algorithm's constructor refuse bad settings, as far as it can without an env."""
        _check_without_env(find_algorithm(self.name), settings)

    def build(self, settings: Settings, env: VecEnv, **flags: Any) -> Model:
        algorithm = find_algorithm(self.name)
        # A user's algorithm may have only an MlpPolicy.
        default_policy = "MultiInputPolicy" if "MultiInputPolicy" in algorithm.policy_aliases else "MlpPolicy"
        return algorithm(settings.get("policy", default_policy), env, **flags, **algorithm_arguments(settings))


class LeagueMethod(Method):
    """The setting ``algorithm`` names what learns. The league's settings and that algorithm's stand side by side."""

    def algorithm_names(self, settings: Settings) -> list[str]:
        return [_algorithm_name(settings.get("algorithm", "ippo"), "algorithm")]

    def model_class(self) -> type[Model]:
        return League

    def tuned_settings(self, env: str, changes: Settings) -> dict[str, Any]:
        tuned = super().tuned_settings(env, changes)
        if self.algorithm_names(tuned | dict(changes)) == self.algorithm_names(tuned):
            return tuned
        # What was tuned for one algorithm does not suit another.
        return {key: value for key, value in tuned.items() if key in _ENV_KEYS}

    def defaults(self, settings: Settings) -> dict[str, Any]:
        return {"algorithm": "ippo", **_settings_of(League), **_settings_of(self._algorithm(settings))}

    def check_values(self, settings: Settings) -> None:
        own_keys = ["algorithm", *_settings_of(League)]
        algorithm_settings = {key: value for key, value in settings.items() if key not in own_keys}
        _check_without_env(self._algorithm(settings), algorithm_settings)

    def build(self, settings: Settings, env: VecEnv, **flags: Any) -> Model:
        return League(self._algorithm(settings), env, **flags, **_side_arguments(settings))

    def _algorithm(self, settings: Settings) -> type[MultiAgentAlgorithm]:
        return find_algorithm(self.algorithm_names(settings)[0])


class MixedMethod(Method):
    """The setting ``teams`` gives each side an algorithm's name, or a block of ``algorithm`` and its settings."""

    def algorithm_names(self, settings: Settings) -> list[str]:
        return [team["algorithm"] for team in _teams(settings).values()]

    def model_class(self) -> type[Model]:
        return MixedTeams

    def defaults(self, settings: Settings) -> dict[str, Any]:
        return {"teams": None}

    def setting_keys(self, settings: Settings) -> list[str]:
        return [*_ENV_KEYS, "teams"]

    def check_values(self, settings: Settings) -> None:
        for pattern, team in _teams(settings).items():
            algorithm = find_algorithm(team.pop("algorithm"))
            try:
                check_keys(algorithm.__name__, team, ["policy", *_settings_of(algorithm)])
                _check_without_env(algorithm, team)
            except (ValueError, TypeError) as error:
                raise ValueError(f"teams[{pattern!r}]: {error}") from None

    def build(self, settings: Settings, env: VecEnv, **flags: Any) -> Model:
        teams = {
            pattern: (find_algorithm(team["algorithm"]), _side_arguments(team))
            for pattern, team in _teams(settings).items()
        }
        return MixedTeams(teams, env, **flags)


def method_of(algo: str) -> Method:
    kinds = {"league": LeagueMethod, "mixed": MixedMethod}
    return kinds.get(algorithm_key(algo), Method)(algo)


def _settings_of(model_class: type) -> dict[str, Any]:
    return {key: value for key, value in keyword_defaults(model_class).items() if key not in FLAGS}


def _check_without_env(algorithm: type[MultiAgentAlgorithm], settings: Settings) -> None:
    algorithm(settings.get("policy", "MlpPolicy"), None, _init_setup_model=False, **algorithm_arguments(settings))


def _side_arguments(settings: Settings) -> dict[str, Any]:
    """A side of a league or of mixed teams takes its policy as one more keyword."""
    arguments = algorithm_arguments({key: value for key, value in settings.items() if key != "algorithm"})
    if "policy" in settings:
        arguments["policy"] = settings["policy"]
    return arguments


def _teams(settings: Settings) -> dict[Any, dict[str, Any]]:
    """For each pattern, the settings of its side, with ``algorithm`` among them."""
    written = settings.get("teams")
    if not (isinstance(written, Mapping) and written):
        raise ValueError(
            "--algo mixed needs the setting teams, such as teams: {adversary_*: maddpg, agent_*: {algorithm: ippo, "
            f"gamma: 0.9}}}}, not {written!r}."
        )
    teams = {}
    for pattern, entry in written.items():
        source = f"teams[{pattern!r}]"
        team = plain_settings(entry, source) if isinstance(entry, Mapping) else {"algorithm": entry}
        team["algorithm"] = _algorithm_name(team.get("algorithm"), f"The algorithm of {source}")
        teams[pattern] = team
    return teams


def _algorithm_name(value: object, subject: str) -> str:
    if not isinstance(value, str) or algorithm_key(value) in ("league", "mixed"):
        raise ValueError(f"{subject} must name one algorithm, such as ippo or module:Class, and not {value!r}.")
    return algorithm_key(value)
