"""From any supported env to a ``VecEnv`` of its copies. Internal."""
