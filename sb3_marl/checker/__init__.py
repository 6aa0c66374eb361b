"""Plays an env with random actions, and reports what would go wrong in training. Internal."""
