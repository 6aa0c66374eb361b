"""Refuses the wrappers of SuperSuit and PettingZoo that would corrupt the data without an error.

They are known by name, so that SuperSuit need not be installed.
"""

from typing import Any

from pettingzoo.utils.conversions import aec_to_parallel_wrapper

from sb3_marl.envs.layers import env_layers

#: AEC wrappers that update an agent's observation only when its turn comes. A parallel env observes all agents at the
#: end of a cycle, when it is the first agent's turn. For each: how the user knows it, and what to call in its place.
_OBSERVE_AT_TURNS = {
    "supersuit.shared_wrapper_aec": (
        "SuperSuit's frame_stack, max_observation, delay_observations, sticky_actions or nan_random",
        "supersuit.frame_stack_v2",
    ),
    "pettingzoo._FrameStackAEC": ("FrameStackV3", "FrameStackV3"),
    "pettingzoo.MaxObservationV1": ("MaxObservationV1", "MaxObservationParallelV1"),
    "pettingzoo.DelayObservationV1": ("DelayObservationV1", "DelayObservationParallelV1"),
}
_BLACK_DEATH = "supersuit.black_death_par"


def refuse_faulty_wrappers(env: Any) -> None:
    stepped_by_cycles = False
    for layer in env_layers(env):
        names = {f"{cls.__module__.partition('.')[0]}.{cls.__name__}" for cls in type(layer).__mro__}
        if _BLACK_DEATH in names:
            raise ValueError(
                "SuperSuit's black_death adds an empty step to each episode, and reports time limits as terminations. "
                "Remove it: agents may die and leave without it. If the dead must go on seeing zeros, use "
                "pettingzoo.utils.wrappers.BlackDeathParallelV4."
            )
        if isinstance(layer, aec_to_parallel_wrapper):
            stepped_by_cycles = len(env.possible_agents) > 1
        faulty = names & _OBSERVE_AT_TURNS.keys()
        if faulty and stepped_by_cycles:
            wrapper, replacement = _OBSERVE_AT_TURNS[faulty.pop()]
            raise ValueError(
                f"{wrapper} wraps an AEC env here, so every agent but the first would see the step before. Wrap the "
                f"parallel env instead, as in {replacement}(parallel_env(), ...). If the env has no parallel_env, "
                "make one with pettingzoo.utils.aec_to_parallel(env)."
            )
