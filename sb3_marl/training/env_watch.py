from sb3_marl.envs.watch import EnvWatch

__all__ = ["EnvWatch"]
