"""SB3's algorithms have methods for subclasses to override. Our loop calls only some, and reports the others."""

import warnings

_USE_A_CALLBACK = "Use a callback, or a VecEnv wrapper."
#: What to do in place of overriding each hook that is never called here.
_DEAD_HOOKS = {
    "collect_rollouts": _USE_A_CALLBACK,
    "_store_transition": _USE_A_CALLBACK,
    "_update_info_buffer": _USE_A_CALLBACK,
    "_sample_action": "Pass action_noise, or a policy class with an act() of its own.",
    "_setup_lr_schedule": "Pass a function as learning_rate.",
    "_update_learning_rate": "Pass a function as learning_rate.",
    "_update_current_progress_remaining": "Pass schedules that rescale the progress themselves.",
    "_convert_train_freq": "Pass train_freq.",
    "_dump_logs": "Override dump_logs.",
}
_LIBRARIES = ("stable_baselines3", "sb3_marl")


def warn_of_dead_hooks(cls: type) -> None:
    for name, advice in _DEAD_HOOKS.items():
        owner = next((base for base in cls.__mro__ if name in vars(base)), None)
        if owner is not None and owner.__module__.partition(".")[0] not in _LIBRARIES:
            warnings.warn(
                f"{owner.__name__}.{name} overrides a method of SB3 that sb3_marl never calls, so it has no effect. "
                f"{advice}",
                stacklevel=4,
            )
