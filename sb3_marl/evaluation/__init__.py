"""Playing without learning: scoring a model, and checking an env."""
