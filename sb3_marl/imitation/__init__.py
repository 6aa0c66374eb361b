"""Learning from demonstrations."""

from sb3_marl.datasets.demonstrations import Demonstrations
from sb3_marl.datasets.trajectories import Trajectory
from sb3_marl.imitation.cloning import behavior_cloning
from sb3_marl.imitation.gail import GAILRewardWrapper
from sb3_marl.imitation.recording import record_demonstrations

__all__ = ["Demonstrations", "GAILRewardWrapper", "Trajectory", "behavior_cloning", "record_demonstrations"]
