"""What a collector hands its learners after each step."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from sb3_marl.envs.contract import Step
from sb3_marl.spaces.roster import JointObservation

#: An entry of SB3's ``ep_info_buffer``: the mean return ``r``, the length ``l``, and the returns of the ``agents``.
EpisodeInfo = dict[str, Any]


class Transition(NamedTuple):
    """One step of all envs."""

    #: What the agents acted on.
    observation: JointObservation
    #: ``[envs, joint action]`` in the env's units, and the same in the form that ``VecEnv.step`` got.
    actions: np.ndarray
    env_actions: np.ndarray
    step: Step
    #: The indices of the envs whose episodes have ended, and those episodes' returns and lengths.
    ended: np.ndarray
    episodes: list[EpisodeInfo]
    #: The timesteps that this step adds to the run: the envs of all ranks.
    n_timesteps: int
    #: ``[envs, agents]`` by name, where a contest or ``cost_limits`` has read them from the infos already.
    costs: Mapping[str, np.ndarray] | None = None
