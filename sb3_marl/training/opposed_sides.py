"""Moved to ``scoring/opposed_sides.py``."""

from sb3_marl.training.scoring.opposed_sides import OpposedSides, Sides, cancelling_sides  # noqa: F401
