"""Generalised advantage estimation: step by step, or over each agent's own decisions where agents wait between them.

A decision earns the discounted rewards up to its agent's next one, whose value is discounted by ``gamma ** steps``.
``gae_lambda`` applies once per decision. A decision is complete once its agent has acted again, or has ended.
"""

from typing import NamedTuple

import numpy as np

from sb3_marl.spaces.roster import ACTING

#: Whether an env copy is at the first step of an episode.
STARTS = "starts"


def generalized_advantages(
    rewards: np.ndarray, values: np.ndarray, next_values: np.ndarray, ends: np.ndarray, gamma: float, gae_lambda: float
) -> np.ndarray:
    """GAE along the first axis. Where ``ends`` is set, nothing later counts except that step's ``next_values``."""
    advantages = rewards + gamma * next_values - values
    carried = np.float32(gamma * gae_lambda) * ~ends
    for step in range(len(advantages) - 2, -1, -1):
        advantages[step] += carried[step] * advantages[step + 1]
    return advantages


class NextStep(NamedTuple):
    """Where the env stands after a rollout."""

    #: ``[envs, agents]``: who acts next, and their values.
    acting: np.ndarray
    values: np.ndarray
    #: ``[envs]``
    starts: np.ndarray


class Future:
    """What follows a point in a rollout for each ``[env copy, agent]``, up to the agent's next decision.

    It starts at the rollout's end, and is moved back step by step.
    """

    def __init__(self, next_step: NextStep) -> None:
        shape = next_step.acting.shape
        #: The discounted rewards on the way, and the discount of ``next_return``.
        self.rewards = np.zeros(shape, np.float32)
        self.discounts = np.ones(shape, np.float32)
        #: The value of the next decision, plus ``gae_lambda`` times its advantage.
        self.next_return = next_step.values.astype(np.float32)
        #: Whether the way ends within this rollout, and whether a transition along it is complete. A way that a
        #: reset of the env has cut off is closed but not complete.
        self.is_closed = next_step.acting.copy()
        self.is_complete = next_step.acting.copy()
        self.dies = np.zeros(shape, bool)

    def returns(self) -> np.ndarray:
        return np.asarray(self.rewards + self.discounts * self.next_return)

    def end_episodes(self, dones: np.ndarray) -> None:
        self.rewards[dones] = 0
        self.next_return[dones] = 0
        self.is_closed[dones] = True
        self.is_complete[dones] = False

    def end_lives(self, ends: np.ndarray, timed_out: np.ndarray, final_values: np.ndarray, pays_the_dead: bool) -> None:
        # The value after a time limit stands for all later rewards. Those after a death still count.
        self.rewards[timed_out] = 0
        self.discounts[ends] = 1
        self.next_return[ends] = final_values[ends]
        self.dies |= ends & ~timed_out
        self.is_closed |= timed_out if pays_the_dead else ends
        self.is_complete |= ends & self.is_closed

    def add_step(self, rewards: np.ndarray, gamma: float) -> None:
        self.rewards = rewards + np.float32(gamma) * self.rewards
        self.discounts *= gamma

    def start_at(self, decides: np.ndarray, next_return: np.ndarray) -> None:
        self.rewards[decides] = 0
        self.discounts[decides] = 1
        self.next_return[decides] = next_return[decides]
        self.is_closed |= decides
        self.is_complete |= decides
        self.dies &= ~decides


class Advantages(NamedTuple):
    """Of a rollout's decisions, as ``[steps, envs, agents]`` arrays."""

    values: np.ndarray
    is_complete: np.ndarray
    #: The decisions that a later rollout may complete, their rewards so far, and whether their agents have died.
    is_open: np.ndarray
    rewards: np.ndarray
    has_died: np.ndarray
    #: What follows the start of the rollout, for the open decisions of earlier ones.
    from_start: Future


def decision_advantages(
    arrays: dict[str, np.ndarray], next_step: NextStep, gamma: float, gae_lambda: float, pays_the_dead: bool
) -> Advantages:
    """:param arrays: those of a full ``RolloutBuffer``.
    :param pays_the_dead: rewards may follow a death, so a death alone does not complete a decision.
    """
    acting = arrays[ACTING]
    dones = np.concatenate([arrays[STARTS][1:], next_step.starts[None]])
    future = Future(next_step)
    result = Advantages(
        values=np.zeros(acting.shape, np.float32),
        is_complete=np.zeros_like(acting),
        is_open=np.zeros_like(acting),
        rewards=np.zeros(acting.shape, np.float32),
        has_died=np.zeros_like(acting),
        from_start=future,
    )
    for step in reversed(range(len(acting))):
        future.end_episodes(dones[step])
        future.end_lives(arrays["ends"][step], arrays["timed_out"][step], arrays["final_values"][step], pays_the_dead)
        future.add_step(arrays["rewards"][step], gamma)

        values = arrays["values"][step]
        result.is_complete[step] = acting[step] & future.is_complete
        result.values[step] = np.where(result.is_complete[step], future.returns() - values, 0)
        result.is_open[step] = acting[step] & ~future.is_closed
        result.rewards[step] = future.rewards
        result.has_died[step] = future.dies
        future.start_at(acting[step], values + np.float32(gae_lambda) * result.values[step])
    return result
