"""MADDPG's relatives. Each states only its difference, and takes all of MADDPG's arguments."""

from typing import Any

from sb3_marl.algorithms.ddpg.from_sb3 import StartsFromSB3
from sb3_marl.algorithms.ddpg.maddpg import MADDPG


class MATD3(MADDPG):
    """MADDPG with TD3's remedies for overestimated values: twin critics, smoothed targets and delayed actors."""

    algorithm_name = "MATD3"

    def __init__(
        self, policy: Any, env: Any, *args: Any, policy_delay: int = 2, target_policy_noise: float = 0.2, **kwargs: Any
    ) -> None:
        super().__init__(
            policy, env, *args, policy_delay=policy_delay, target_policy_noise=target_policy_noise, **kwargs
        )

    def _check_settings(self) -> None:
        super()._check_settings()
        self.policy_kwargs.setdefault("n_critics", 2)


class IDDPG(StartsFromSB3):
    """Independent DDPG: each critic sees only its own agent."""

    algorithm_name = "IDDPG"
    default_scope = "self"


class ITD3(StartsFromSB3, MATD3):
    """Independent TD3: each critic sees only its own agent."""

    algorithm_name = "ITD3"
    default_scope = "self"


DDPG = IDDPG
