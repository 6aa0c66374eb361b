"""Tasks that step all of their copies at once, on arrays."""

from sb3_marl.envs.batched import BatchedTask, Role

__all__ = ["BatchedTask", "Role"]
