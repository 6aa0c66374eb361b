from sb3_marl.training.subclasses.classes import is_built_in  # noqa: F401
