"""Moved."""

from sb3_marl.spaces.tensors import ActionScale, bounded

__all__ = ["ActionScale", "bounded"]
