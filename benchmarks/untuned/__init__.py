"""Scores with no tuning: ``recommend`` and the pure defaults, beside published figures, a search and SB3's PPO."""
