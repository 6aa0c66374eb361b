"""Multi-agent reinforcement learning with Stable-Baselines3's API.

The public names are those in ``__all__`` here and in the modules that it lists. Everything else is internal.
"""

from sb3_marl import buffers, callbacks, extend, imitation, noise, tasks, tracking, wrappers, zoo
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
from sb3_marl.evaluation.env_checker import EnvReport, check_env
from sb3_marl.evaluation.evaluate import Evaluation, evaluate_agents
from sb3_marl.export import export_onnx
from sb3_marl.offline.evaluation import OfflineEvaluation, evaluate_offline
from sb3_marl.sb3_files.model import SB3Model
from sb3_marl.storage.archive import CheckpointError
from sb3_marl.version import __version__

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
    "extend",
    "imitation",
    "load",
    "make_vec_env",
    "noise",
    "recommend",
    "tasks",
    "tournament",
    "tracking",
    "wrappers",
    "zoo",
]
