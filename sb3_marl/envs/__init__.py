"""From any supported env to a ``VecEnv`` with one world per slot. Internal."""
