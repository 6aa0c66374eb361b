"""Pretrained teams, and settings that are known to work."""

from sb3_marl.zoo.catalogue import preset
from sb3_marl.zoo.teams import available, describe, load

__all__ = ["available", "describe", "load", "preset"]
