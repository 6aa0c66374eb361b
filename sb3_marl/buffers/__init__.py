"""Replay buffers, for ``replay_buffer_class``."""

from sb3_marl.buffers.prioritized import PrioritizedReplayBuffer
from sb3_marl.buffers.replay import ReplayBuffer

__all__ = ["PrioritizedReplayBuffer", "ReplayBuffer"]
