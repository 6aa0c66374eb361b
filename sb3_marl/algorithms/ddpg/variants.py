"""MADDPG's relatives. Each states only how it differs."""

from sb3_marl.algorithms.ddpg.from_sb3 import load_ours_or_sb3s
from sb3_marl.algorithms.ddpg.maddpg import MADDPG


class MATD3(MADDPG):
    """MADDPG with TD3's remedies for overestimated values: twin critics, smoothed targets and delayed actors."""

    algorithm_name = "MATD3"
    default_policy_kwargs = {"n_critics": 2}
    policy_delay = 2
    target_policy_noise = 0.2


class IDDPG(MADDPG):
    """Independent DDPG: each critic sees only its own agent."""

    algorithm_name = "IDDPG"
    default_scope = "self"
    load = classmethod(load_ours_or_sb3s)  # type: ignore[assignment]


class ITD3(MATD3):
    """Independent TD3: each critic sees only its own agent."""

    algorithm_name = "ITD3"
    default_scope = "self"
    load = classmethod(load_ours_or_sb3s)  # type: ignore[assignment]


DDPG = IDDPG
