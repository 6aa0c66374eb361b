from sb3_marl.envs.identity import EnvIdentity, Likeness

__all__ = ["EnvIdentity", "Likeness"]
