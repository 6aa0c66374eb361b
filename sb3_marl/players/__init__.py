"""Fixed policies in an env: models, checkpoints, functions and random agents."""
