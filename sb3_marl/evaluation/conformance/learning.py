"""Checks that an algorithm learns tiny games whose best play is known."""

from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_marl.evaluation.conformance.games import Matching, Patience, Survivor, as_lever
from sb3_marl.evaluation.conformance.subject import Fault, Subject

_SIGNALS = np.array([-1.0, 1.0], np.float32)
#: The best lever is at one end. This much of the way there counts, since an entropy bonus holds it back.
_FAR_ENOUGH = 0.3
_IF_SLOW = "If it only learns slowly, raise effort."


def check_learning(subject: Subject) -> None:
    for space in subject.simple_spaces():
        model = subject.solve(Matching(space))
        for agent in model.agents:
            levers = _first_levers(model, agent, space)
            if (levers * _SIGNALS).min() < _FAR_ENOUGH:
                raise Fault(
                    f"In a game of one step in {space}, {agent} should answer the signals -1 and 1 with the same "
                    f"values, but chose {_shown(levers)}. Check the losses' signs, that each actor gets a gradient, "
                    f"and that the agents explore. {_IF_SLOW}"
                )


def check_delayed_rewards(subject: Subject) -> None:
    space = subject.simple_spaces()[0]
    levers = _first_levers(subject.solve(Survivor(space)), "agent_1", space)
    if (levers * _SIGNALS).min() < _FAR_ENOUGH:
        raise Fault(
            "An agent did not learn an action that is paid a step later, after its teammate has died: it chose "
            f"{_shown(levers)} in place of -1 and 1. See that targets add the value of batch.next_observations for "
            f"as long as any agent goes on. {_IF_SLOW}"
        )


def check_time_limits(subject: Subject) -> None:
    space = subject.simple_spaces()[0]
    levers = _first_levers(subject.solve(Patience(space)), "agent_0", space)
    if levers.min() < _FAR_ENOUGH:
        raise Fault(
            "An agent quit for a reward of 2, when staying pays 1 at every step. A time limit must be bootstrapped, "
            f"and a termination must not. Leave that to batch.discounts or batch.returns. {_IF_SLOW}"
        )


def _first_levers(model: Any, agent: str, space: spaces.Space) -> np.ndarray:
    """What an agent does at the first step, for each of the two signals."""
    observations = np.stack([_SIGNALS, np.zeros_like(_SIGNALS)], axis=1)
    actions, _ = model.predict({agent: observations}, deterministic=True)
    return as_lever(actions[agent], space)


def _shown(levers: np.ndarray) -> str:
    return " and ".join(f"{lever:.2g}" for lever in levers)
