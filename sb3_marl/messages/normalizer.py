"""The observations' statistics of a policy with messages."""

from typing import Any

import numpy as np

from sb3_marl.networks.normalizers import ObservationNormalizer
from sb3_marl.spaces.layouts import VECTOR
from sb3_marl.spaces.roster import ACTING, WAITING, JointObservation


class SpeakersNormalizer(ObservationNormalizer):
    """It also counts the agents that wait for their turn, since those speak, and leaves out any flags of neighbours.

    :param columns: for each block, where its features are in the env's vectors. None is all of them.
    """

    def __init__(self, *arguments: Any, columns: list[np.ndarray] | None) -> None:
        super().__init__(*arguments)
        self._columns = columns

    def update(self, observation: JointObservation) -> None:
        counted = {**observation, ACTING: observation[ACTING] | observation.get(WAITING, False)}
        if self._columns is not None:
            for block, columns in zip(self._roster.blocks, self._columns, strict=True):
                if block.observation.size:
                    counted[block.keys[VECTOR]] = observation[block.keys[VECTOR]][..., columns]
        super().update(counted)
