"""Deterministic actor-critics: MADDPG and its relatives."""
