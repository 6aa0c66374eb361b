"""From any supported env to a ``VecEnv`` of copies of it. Internal."""
