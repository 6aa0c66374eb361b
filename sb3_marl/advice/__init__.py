"""``recommend``: it measures an env, and chooses what no default can."""
