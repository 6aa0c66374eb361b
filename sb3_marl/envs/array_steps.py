from sb3_marl.envs.batched import LazyInfos

__all__ = ["LazyInfos"]
