"""What an algorithm of one's own is built from. The manual's page on extending lists what each name promises."""

from sb3_marl.algorithms import register_algorithm
from sb3_marl.algorithms.ppo.mappo import LEAK_COEF
from sb3_marl.buffers.batches import AgentColumn, Batch, Minibatch
from sb3_marl.evaluation.algorithm_checker import AlgorithmReport, check_algorithm
from sb3_marl.networks.actors import Actors
from sb3_marl.networks.critics import Critics
from sb3_marl.networks.losses import (
    bounded_values,
    clipped_surrogate_loss,
    probability_leak_loss,
    squared_outputs,
    td_loss,
    td_target,
)
from sb3_marl.networks.team_mixer import TeamMixer
from sb3_marl.policies.off_policy import DeterministicPolicy
from sb3_marl.policies.on_policy import QPolicy, StochasticPolicy
from sb3_marl.policies.separate_actors import SeparateActorsPolicy
from sb3_marl.policies.variants import policy_variants
from sb3_marl.spaces.roster import Roster
from sb3_marl.spaces.tensors import Observations
from sb3_marl.training.epsilon_greedy import EpsilonGreedy
from sb3_marl.training.off_policy import OffPolicyLearner
from sb3_marl.training.on_policy import OnPolicyLearner
from sb3_marl.training.rollout import Rollout
from sb3_marl.training.updater import Loss, Updater
from sb3_marl.utils.settings import count, flag, number, one_of, optional, schedule, setting

__all__ = [
    "LEAK_COEF",
    "Actors",
    "AgentColumn",
    "AlgorithmReport",
    "Batch",
    "Critics",
    "DeterministicPolicy",
    "EpsilonGreedy",
    "Loss",
    "Minibatch",
    "Observations",
    "OffPolicyLearner",
    "OnPolicyLearner",
    "QPolicy",
    "Rollout",
    "Roster",
    "SeparateActorsPolicy",
    "StochasticPolicy",
    "TeamMixer",
    "Updater",
    "bounded_values",
    "check_algorithm",
    "clipped_surrogate_loss",
    "count",
    "flag",
    "number",
    "one_of",
    "optional",
    "policy_variants",
    "probability_leak_loss",
    "register_algorithm",
    "schedule",
    "setting",
    "squared_outputs",
    "td_loss",
    "td_target",
]
