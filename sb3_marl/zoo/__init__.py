"""Settings that are known to work."""

from sb3_marl.zoo.catalogue import preset

__all__ = ["preset"]
