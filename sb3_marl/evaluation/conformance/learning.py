"""Checks that an algorithm learns tiny games whose best play is known."""

import numpy as np
from gymnasium import spaces

from sb3_marl.evaluation.conformance.games import Matching, Patience, Relay, Survivor, as_lever
from sb3_marl.evaluation.conformance.subject import Fault, Subject
from sb3_marl.training.algorithm import MultiAgentAlgorithm

_SIGNALS = np.array([-1.0, 1.0], np.float32)
#: The best lever is -1 or 1. This share of that value counts as learned, since an entropy bonus keeps it nearer to 0.
_FAR_ENOUGH = 0.3


def check_learning(subject: Subject) -> None:
    for space in subject.simple_spaces:
        model = subject.solve(Matching, space)
        for agent in model.agents:
            _require(
                _first_levers(model, agent, space),
                f"In a game of one step in {space}, {agent} did not learn to repeat its signal",
                "Check the losses' signs, that each actor gets a gradient, and that the agents explore.",
            )


def check_delayed_rewards(subject: Subject) -> None:
    space = subject.simple_spaces[0]
    _require(
        _first_levers(subject.solve(Survivor, space), "agent_1", space),
        "An agent did not learn an action that is rewarded a step later, after its teammate has died",
        "See that targets add the value of batch.next_observations for as long as any agent goes on.",
    )


def check_turns(subject: Subject) -> None:
    space = subject.simple_spaces[0]
    subject.skip_if_refused(Relay(space), "games of turns")
    _require(
        _first_levers(subject.solve(Relay, space), "agent_1", space),
        "In a game of turns, an agent did not learn from a reward that comes while it waits",
        "See that a sample counts for the agents that act in it, even if the others do not.",
    )


def check_time_limits(subject: Subject) -> None:
    space = subject.simple_spaces[0]
    _require(
        _first_levers(subject.solve(Patience, space), "agent_0", space),
        "An agent quit for a reward of 2, when staying gives 1 at every step",
        "A time limit must be bootstrapped, and a termination must not. Use batch.discounts or batch.returns.",
        best=np.ones(2),
    )


def _first_levers(model: MultiAgentAlgorithm, agent: str, space: spaces.Space) -> np.ndarray:
    """What an agent does at the first step, for each of the two signals."""
    observations = np.stack([_SIGNALS, np.zeros_like(_SIGNALS)], axis=1)
    # All agents are in the call, since they may hear each other's messages.
    actions, _ = model.predict(dict.fromkeys(model.agents, observations), deterministic=True)
    return as_lever(actions[agent], space)


def _require(levers: np.ndarray, problem: str, fix: str, best: np.ndarray = _SIGNALS) -> None:
    if (levers * best).min() < _FAR_ENOUGH:
        raise Fault(
            f"{problem}: it chose {levers[0]:.2g} and {levers[1]:.2g} in place of {best[0]:g} and {best[1]:g}. "
            f"{fix} If it only learns slowly, raise effort."
        )
