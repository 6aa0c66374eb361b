"""Calls to an env's ``reset`` and ``step`` that name the cause when the env follows another API."""

from typing import Any

RESET_API = (
    "Since PettingZoo 1.23 and Gymnasium 0.26, the API is reset(seed=None, options=None), "
    "and it returns (observations, infos). Update the env."
)
STEP_API = (
    "Since PettingZoo 1.21 and Gymnasium 0.26, step returns five values: observations, rewards, terminations, "
    "truncations and infos. Split 'done' into terminated and truncated (a time limit)."
)


def checked_reset(env: Any, **kwargs: Any) -> tuple[Any, Any]:
    try:
        result = env.reset(**kwargs)
    except TypeError as error:
        if "reset()" in str(error) and "argument" in str(error):
            raise ValueError(f"The env's {error}. {RESET_API}") from error
        raise
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise ValueError(f"The env's reset() returned a {type(result).__name__}, without infos. {RESET_API}")
    return result


def checked_step(env: Any, actions: Any) -> tuple[Any, ...]:
    result = env.step(actions)
    if not isinstance(result, tuple | list) or len(result) != 5:
        returned = f"{len(result)} values" if isinstance(result, tuple | list) else type(result).__name__
        raise ValueError(f"The env's step() returned {returned}. {STEP_API}")
    return tuple(result)
