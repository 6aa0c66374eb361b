"""Multi-agent reinforcement learning with Stable-Baselines3's API.

The public names are those in ``__all__`` here and in the modules that it lists. Everything else is internal.
Each is imported on its first use, so that ``sb3_marl.runtime`` needs no torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from sb3_marl.version import __version__

if TYPE_CHECKING:
    from sb3_marl import buffers, callbacks, extend, imitation, noise, runtime, tasks, tracking, wrappers, zoo
    from sb3_marl.advice.recommendation import Recommendation, recommend
    from sb3_marl.algorithms import load
    from sb3_marl.algorithms.ddpg.counterfactual import CounterfactualMADDPG
    from sb3_marl.algorithms.ddpg.gasil import GASIL
    from sb3_marl.algorithms.ddpg.maddpg import MADDPG
    from sb3_marl.algorithms.ddpg.variants import DDPG, IDDPG, ITD3, MATD3
    from sb3_marl.algorithms.dqn.idqn import IDQN, QMIX, VDN
    from sb3_marl.algorithms.iql.iql import ImplicitQLearning
    from sb3_marl.algorithms.ppo.happo import HAPPO
    from sb3_marl.algorithms.ppo.mappo import IPPO, MAPPO
    from sb3_marl.algorithms.sac.masac import ISAC, MASAC
    from sb3_marl.contests.league import League
    from sb3_marl.contests.mixed_teams import MixedTeams
    from sb3_marl.contests.tournament_result import Tournament
    from sb3_marl.contests.tournaments import tournament
    from sb3_marl.envs.forms.detect import as_team
    from sb3_marl.envs.make import make_vec_env
    from sb3_marl.evaluation.attention import message_attention
    from sb3_marl.evaluation.env_checker import EnvReport, check_env
    from sb3_marl.evaluation.evaluate import Evaluation, evaluate_agents
    from sb3_marl.export import export_onnx, export_team
    from sb3_marl.messages.muting import losing_messages
    from sb3_marl.offline.evaluation import OfflineEvaluation, evaluate_offline
    from sb3_marl.sb3_files.model import SB3Model
    from sb3_marl.storage.archive import CheckpointError

__all__ = [
    "DDPG",
    "GASIL",
    "HAPPO",
    "IDDPG",
    "IDQN",
    "IPPO",
    "ISAC",
    "ITD3",
    "MADDPG",
    "MAPPO",
    "MASAC",
    "MATD3",
    "QMIX",
    "VDN",
    "CheckpointError",
    "CounterfactualMADDPG",
    "EnvReport",
    "Evaluation",
    "ImplicitQLearning",
    "League",
    "MixedTeams",
    "OfflineEvaluation",
    "Recommendation",
    "SB3Model",
    "Tournament",
    "__version__",
    "as_team",
    "buffers",
    "callbacks",
    "check_env",
    "evaluate_agents",
    "evaluate_offline",
    "export_onnx",
    "export_team",
    "extend",
    "imitation",
    "load",
    "losing_messages",
    "make_vec_env",
    "message_attention",
    "noise",
    "recommend",
    "runtime",
    "tasks",
    "tournament",
    "tracking",
    "wrappers",
    "zoo",
]

#: The same imports, for when the program runs. The other public names are modules.
_NAMES_BY_MODULE = {
    "advice.recommendation": ("Recommendation", "recommend"),
    "algorithms": ("load",),
    "algorithms.ddpg.counterfactual": ("CounterfactualMADDPG",),
    "algorithms.ddpg.gasil": ("GASIL",),
    "algorithms.ddpg.maddpg": ("MADDPG",),
    "algorithms.ddpg.variants": ("DDPG", "IDDPG", "ITD3", "MATD3"),
    "algorithms.dqn.idqn": ("IDQN", "QMIX", "VDN"),
    "algorithms.iql.iql": ("ImplicitQLearning",),
    "algorithms.ppo.happo": ("HAPPO",),
    "algorithms.ppo.mappo": ("IPPO", "MAPPO"),
    "algorithms.sac.masac": ("ISAC", "MASAC"),
    "contests.league": ("League",),
    "contests.mixed_teams": ("MixedTeams",),
    "contests.tournament_result": ("Tournament",),
    "contests.tournaments": ("tournament",),
    "envs.forms.detect": ("as_team",),
    "envs.make": ("make_vec_env",),
    "evaluation.attention": ("message_attention",),
    "evaluation.env_checker": ("EnvReport", "check_env"),
    "evaluation.evaluate": ("Evaluation", "evaluate_agents"),
    "export": ("export_onnx", "export_team"),
    "messages.muting": ("losing_messages",),
    "offline.evaluation": ("OfflineEvaluation", "evaluate_offline"),
    "sb3_files.model": ("SB3Model",),
    "storage.archive": ("CheckpointError",),
}

# Type checkers do not see this, so that they still report a misspelt name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                globals()[name] = getattr(import_module(f"{__name__}.{module}"), name)
                return globals()[name]
        return import_module(f"{__name__}.{name}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
