"""A model's networks, and the way from observations to actions."""
