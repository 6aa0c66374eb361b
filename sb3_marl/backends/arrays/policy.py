"""A policy's way from an observation to its networks' outputs, in NumPy."""

from typing import Any

import numpy as np
from torch import nn

from sb3_marl.backends.arrays.heads import ArrayOutputs
from sb3_marl.backends.arrays.networks import ALL, ArrayActors, ArrayCritics, ArrayMoments, join
from sb3_marl.networks.normalizers import Moments
from sb3_marl.spaces.layouts import VECTOR
from sb3_marl.spaces.roster import STATE, Block, JointObservation
from sb3_marl.utils.flags import all_set

#: The methods that the way through torch calls. A class that changes one must be asked, so it acts in torch.
_TORCH_METHODS = ("_act", "normalized", "tensors")


class ArrayPolicy:
    """Runs the acting actors of a policy on the CPU, if ``can_run`` allows."""

    def __init__(self, policy: Any) -> None:
        self._roster = policy.roster
        self._actors = ArrayActors(policy.acting_actor)
        normalizer = policy.normalizer
        self._moments = None if normalizer is None else [ArrayMoments(moments) for moments in normalizer.moments]

    @staticmethod
    def can_run(policy: Any) -> bool:
        family = next(base for base in type(policy).__mro__ if "act_on_arrays" in vars(base))
        if any(getattr(type(policy), name) is not getattr(family, name) for name in _TORCH_METHODS):
            return False
        if policy.blank_hidden is not None:
            return False
        moments = () if policy.normalizer is None else policy.normalizer.moments
        return ArrayActors.can_run(policy.acting_actor) and all(type(part) is Moments for part in moments)

    def vectors(self, observation: JointObservation) -> list[np.ndarray]:
        """Each block's normalised ``[agents, features, batch]`` observations."""
        return [self._vectors(observation, block, ALL) for block in self._roster.blocks]

    def outputs(self, observation: JointObservation, vectors: list[np.ndarray]) -> list[ArrayOutputs]:
        by_block = zip(self._roster.blocks, self._actors.outputs(vectors), strict=True)
        return [ArrayOutputs(block.action, outputs, _mask(observation, block, ALL)) for block, outputs in by_block]

    def outputs_of(self, observation: JointObservation, block: Block, seat: int) -> ArrayOutputs:
        """The outputs of one agent."""
        seats = slice(seat, seat + 1)
        outputs = self._actors.outputs_of(block.rows.start + seat, self._vectors(observation, block, seats))
        return ArrayOutputs(block.action, outputs, _mask(observation, block, seats))

    def _vectors(self, observation: JointObservation, block: Block, seats: slice) -> np.ndarray:
        vectors = np.array(observation[block.keys[VECTOR]][:, seats].transpose(1, 2, 0), np.float32, order="C")
        if self._moments is not None:
            self._moments[block.index].standardize(vectors, seats)
        return vectors


class ArrayValues:
    """Runs the critics of an on-policy model beside its ``ArrayPolicy``, if ``ArrayCritics.can_run`` allows."""

    def __init__(self, policy: Any) -> None:
        self.critics = policy.critic[0]
        self._array_critics = ArrayCritics(self.critics)
        self._uses_state = policy.sharing.uses_state
        state_moments = None if policy.normalizer is None else policy.normalizer.state
        self._state_moments = None if state_moments is None else ArrayMoments(state_moments)
        self._value_moments = None if policy.value_moments is None else ArrayMoments(policy.value_moments)

    def __call__(self, observation: JointObservation, vectors: list[np.ndarray]) -> np.ndarray:
        """``[agents, batch]``, in the env's reward units."""
        state = np.array(observation[STATE].T[None], np.float32, order="C") if self._uses_state else None
        if state is not None and self._state_moments is not None:
            self._state_moments.standardize(state)
        values = self._array_critics.values(observation, vectors, state)
        return values if self._value_moments is None else self._value_moments.unnormalized(values)


def is_watched(networks: nn.Module) -> bool:
    """Whether a user's hook waits for these networks to run in torch."""
    return bool(networks._forward_hooks or networks._forward_pre_hooks)


def joined_actions(by_block: list[np.ndarray]) -> np.ndarray:
    """``[batch, joint action]``, from each block's ``[agents, action size, batch]``."""
    return np.ascontiguousarray(join([part.reshape(-1, part.shape[2]) for part in by_block]).T)


def _mask(observation: JointObservation, block: Block, seats: slice) -> np.ndarray | None:
    if block.mask_key is None or all_set(observation[block.mask_key]):
        return None
    return observation[block.mask_key][:, seats].transpose(1, 2, 0)
