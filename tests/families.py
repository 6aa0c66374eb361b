"""Every family with its main options, and a game that each of them can play."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

from sb3_marl import GASIL, IDQN, MADDPG, MAPPO, MASAC, MATD3, QMIX, VDN, CounterfactualMADDPG
from sb3_marl.buffers import PrioritizedReplayBuffer
from tests.games import THREE_LEVELS, UNIT, Game, noise
from tests.samples import EVERY_LAYER, SCENE

VECTOR = Box(-1, 1, (3,))
OBSERVED = {
    "MlpPolicy": VECTOR,
    "MlpLstmPolicy": VECTOR,
    "MultiInputPolicy": Dict(eyes=Box(0, 255, (4, 4, 3), np.uint8), mood=Discrete(2)),
    "CnnPolicy": Dict(view=Box(-1, 1, (4, 4, 2)), mood=Discrete(2)),
    "EntityPolicy": SCENE,
    "EntityLstmPolicy": SCENE,
}
PRIORITIZED = {"replay_buffer_class": PrioritizedReplayBuffer}
SHARED = {"policy_groups": "shared"}
STATE = {"critic_scope": "state"}
SEQUENCES = {"sequence_length": 3, "burn_in": 1, "td_lambda": 0.5}
#: The algorithm, its policy, its settings and its ``policy_kwargs``.
CASES = [
    (MADDPG, "MultiInputPolicy", PRIORITIZED, {"pooled_critic": True}),
    (MADDPG, "EntityPolicy", SHARED, {"weight_decay": 0.01}),
    (MATD3, "MlpPolicy", STATE | {"target_clip": (-9, 9)}, {"late_actions": True, "batch_norm": True}),
    (CounterfactualMADDPG, "MlpPolicy", {}, {"layer_norm": True}),
    (GASIL, "MlpPolicy", {"ramp_episodes": 1}, {}),
    (MASAC, "MlpPolicy", SHARED | PRIORITIZED, {"agent_index": True}),
    (IDQN, "EntityPolicy", {"boltzmann_temperature": 1.0}, {}),
    (VDN, "CnnPolicy", PRIORITIZED, {}),
    (QMIX, "MlpPolicy", STATE, {}),
    (QMIX, "MlpLstmPolicy", SHARED | PRIORITIZED | SEQUENCES, {"lstm_hidden_size": 4}),
    (MADDPG, "MlpLstmPolicy", SEQUENCES, {"lstm_hidden_size": 4}),
    (MAPPO, "MultiInputPolicy", {"target_kl": 1.0, "clip_range_vf": 0.2}, {"share_features_extractor": True}),
    (MAPPO, "MlpLstmPolicy", STATE, {"state_dependent_std": True}),
    (MAPPO, "EntityLstmPolicy", SHARED, {"v_network_spec": EVERY_LAYER}),
]


def each_of(*algorithms):
    """Run a test once for each of these classes, which the fixtures ``make_model`` and ``solve`` then build."""
    return pytest.mark.parametrize("algorithm", algorithms, ids=lambda algorithm: algorithm.__name__)


#: For code of the off-policy and of the on-policy base class.
each_base = each_of(MADDPG, MAPPO)
#: For code that differs by family: action heads, targets and mixers.
each_family = each_of(MADDPG, MASAC, IDQN, QMIX, MAPPO)


def action_for(algorithm):
    """One value from -1 to 1: continuous if the algorithm takes that, and otherwise in three levels."""
    return THREE_LEVELS if issubclass(algorithm, IDQN) else UNIT


class Masked(Game):
    """It has a state and action masks, and agent b comes late and leaves early."""

    state_space = UNIT

    def __init__(self, algorithm, policy):
        parts = {"eat_food": Discrete(5)} if issubclass(algorithm, IDQN) else {"eat_food": Discrete(5), "move": UNIT}
        super().__init__(
            dict.fromkeys("ab", (OBSERVED[policy], Dict(parts))),
            length=4,
            observe=noise,
            pay=lambda game, agent: game.rng.normal(),
            inform=lambda game, agent: {"action_mask": np.array([1, 1, 1, 0, 1])},
            stays={"b": (1, 3)},
        )

    def state(self):
        return np.float32([self.t / 4])
