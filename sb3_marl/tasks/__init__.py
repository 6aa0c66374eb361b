"""Tasks that step all of their envs at once, on arrays."""

from sb3_marl.envs.batched import BatchedTask, Role
from sb3_marl.tasks.connect_four_features import ConnectFourLines
from sb3_marl.tasks.spread_features import SpreadDistances

__all__ = ["BatchedTask", "ConnectFourLines", "Role", "SpreadDistances"]
