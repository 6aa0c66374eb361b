"""Moved."""

from sb3_marl.backends.compiling.updates import CompiledBackend as Compiler  # noqa: F401
