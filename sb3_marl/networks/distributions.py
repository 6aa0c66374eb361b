"""Moved."""

from sb3_marl.networks.heads import Distribution, distributions_of

__all__ = ["Distribution", "distributions_of"]
