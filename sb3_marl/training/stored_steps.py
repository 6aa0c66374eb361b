"""Steps that enter or leave a replay buffer other than by collecting: logs, buffer files and checkpoints."""

import warnings
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np

from sb3_marl.buffers import ReplayBuffer
from sb3_marl.buffers.store import newest_part
from sb3_marl.datasets.agent_steps import has_rewards
from sb3_marl.datasets.demonstrations import Demonstrations, as_demonstrations
from sb3_marl.datasets.trajectories import refuse_table
from sb3_marl.envs.identity import Likeness
from sb3_marl.policies.off_policy import ValuePolicy
from sb3_marl.spaces.roster import JointObservation
from sb3_marl.storage.archive import File
from sb3_marl.training.limits.learner import cost_columns
from sb3_marl.training.logged_steps import replay_columns
from sb3_marl.training.model import Model
from sb3_marl.training.opponent_check import OpponentCheck
from sb3_marl.training.replay_files import n_recent_steps, read_replay_file, write_replay_file


class StoredSteps(Model):
    """The half of ``OffPolicyLearner`` that loads and saves steps."""

    policy: ValuePolicy
    buffer_size: int
    replay_buffer: ReplayBuffer | None

    @abstractmethod
    def _buffer(self) -> ReplayBuffer:
        """The replay buffer, which is built when it is first needed."""

    @abstractmethod
    def _fit_packing(self) -> None:
        """Unpack the buffer if the model cannot take packed batches."""

    @abstractmethod
    def _update_statistics(self, observation: JointObservation, rewards: np.ndarray) -> None:
        """Let the normalisers see these steps."""

    def _init_parts(self) -> None:
        super()._init_parts()
        #: A checkpoint's newest steps, until the buffer is built.
        self._saved_steps: dict[str, Any] | None = None
        #: If the buffer's older steps may be from another env: how many have been added since.
        self._n_trusted_steps: int | None = None
        #: Runs over all steps that the model has collected, to tell its own saved buffer from another run's.
        self._steps_checksum = 0
        #: The size of the logs, which a checkpoint may have been saved without.
        self._n_logged_steps = 0
        self._team_check = OpponentCheck()

    # Buffer files.

    def save_replay_buffer(self, path: File) -> None:
        """Write the buffer as plain arrays, with the state of a batched task. ``.npz`` is added to a bare name."""
        write_replay_file(path, self._get_buffer_state(), self.roster, self.trainer.ranks)

    def load_replay_buffer(self, path: File | Demonstrations, truncate_last_traj: bool = True) -> None:
        """Replace the buffer's contents with saved ones. If they do not fit, nothing changes.

        The statistics of observations and rewards take in the steps, unless they were saved along with this model.

        :param path: a file, or ``Demonstrations`` with rewards. Those only replace earlier logs. They stay beside the
            collected steps for good, and half of the batches are from them.
        :param truncate_last_traj: has no effect, as in SB3 without HER: returns never run across an env reset.
        """
        if isinstance(path, Demonstrations | list):
            self._load_logs(as_demonstrations(path))
            return
        refuse_table(path)
        with read_replay_file(path, self.roster, self.trainer.ranks, self._steps_checksum) as state:
            self._set_buffer_state(state)
        # The user has chosen these steps, whatever env they are from.
        self._has_recent_steps = False
        self._n_trusted_steps = None
        new_logs = self._buffer().logs if "logs" in state["buffer"] else None
        if new_logs is not None:
            self._n_logged_steps = new_logs.size()
        if not self._has_collected(state):
            for buffer in filter(None, (self._buffer(), new_logs)):
                self._add_to_statistics(buffer)

    def _add_to_statistics(self, buffer: ReplayBuffer) -> None:
        """Let the normalisers see a buffer's steps, as if the model had collected them."""
        self._setup_training()
        for observation, actions, rewards in buffer.steps.in_chunks():
            self.policy.note_masks(observation)
            self._update_statistics(
                observation, rewards if self.relabel is None else self.relabel(observation, actions, rewards)
            )

    # Logs.

    def _take_logs(self, logs: Demonstrations) -> None:
        # Logs without rewards can still be cloned, but they must not seem to replace earlier ones.
        if self._n_logged_steps or any(map(has_rewards, logs.by_agent())):
            self._load_logs(logs)

    def _load_logs(self, logs: Demonstrations) -> None:
        self._setup_training()
        buffer = self._buffer()
        columns = replay_columns(logs, self.roster, buffer)
        self._team_check.add(columns["rewards"], self.mixed_teams or (), self.roster, len(logs))
        buffer.set_logs(columns)
        self._fit_packing()
        assert buffer.logs is not None
        self._n_logged_steps = buffer.logs.size()
        self._add_to_statistics(buffer.logs)
        self.policy.refresh_statistics()

    # Steps of an env that may be another one only serve until there are enough new ones.

    def review_steps(self, likeness: Likeness) -> bool:
        if self._has_recent_steps and likeness is Likeness.UNKNOWN and self._n_trusted_steps is None:
            self._n_trusted_steps = 0
        return super().review_steps(likeness)

    def _drop_steps(self) -> None:
        self._keep_newest_steps(0)

    def _keep_newest_steps(self, n_steps: int) -> None:
        """Forget the older steps. An algorithm that keeps steps of its own extends this."""
        self._buffer().keep_newest(n_steps)
        self._n_trusted_steps = None

    # What a checkpoint holds.

    def load_run_state(self, state: Mapping[str, Any]) -> None:
        whole = state["extras"].get("replay_buffer")
        own_costs = set(self.limiter.columns() if self.limiter else ())
        if whole is not None and not own_costs <= cost_columns(whole["buffer"]["arrays"]):
            # The user has loaded it with other limits, so the file is not at fault. Training will say what is lost.
            state = {**state, "extras": {}, "recent": whole}
        super().load_run_state(state)

    def _get_progress(self) -> dict[str, Any]:
        return super()._get_progress() | {
            "n_trusted_steps": self._n_trusted_steps,
            "n_logged_steps": self._n_logged_steps,
            "steps_checksum": self._steps_checksum,
        }

    def _set_progress(self, progress: Mapping[str, Any]) -> None:
        super()._set_progress(progress)
        self._n_trusted_steps = progress["n_trusted_steps"]
        self._n_logged_steps = progress["n_logged_steps"]
        self._steps_checksum = progress["steps_checksum"]

    def _get_buffer_state(self) -> dict[str, Any]:
        if self.replay_buffer is None and self._saved_steps is None:
            raise ValueError("This model has no replay buffer to save: it was loaded without one, and without an env.")
        return {
            "buffer": self._buffer().get_state(),
            "lifetime_timesteps": self._lifetime_timesteps,
            "steps_checksum": self._steps_checksum,
            "env": self.collector.snapshot(),
        }

    def _set_buffer_state(self, state: Mapping[str, Any]) -> None:
        buffer = self._buffer()
        buffer.set_state(state["buffer"])
        if self._has_collected(state):
            self.collector.saved_env = state["env"]
        else:
            buffer.break_episodes()

    def _has_collected(self, state: Mapping[str, Any]) -> bool:
        """Whether a saved buffer is from the very step that this model is at."""
        is_same_run = state["steps_checksum"] == self._steps_checksum
        return bool(is_same_run and 0 < state["lifetime_timesteps"] == self._lifetime_timesteps)

    def _get_recent_state(self) -> dict[str, Any] | None:
        if self.replay_buffer is None:
            return None if self._saved_steps is None else self._saved_steps | {"env": self.collector.snapshot()}
        return self._get_buffer_state() | {"buffer": self.replay_buffer.get_state(n_recent_steps(self.replay_buffer))}

    def _set_recent_state(self, state: dict[str, Any]) -> None:
        """Until training needs a buffer, a loaded model builds none."""
        self._saved_steps = state
        self.collector.saved_env = state["env"]

    def _take_saved_steps(self) -> None:
        """Move a checkpoint's newest steps into the new buffer."""
        saved = self._saved_steps
        self._saved_steps = None
        if saved is None:
            return
        fitting = saved["buffer"] | newest_part(saved["buffer"], self.buffer_size)
        try:
            self._set_buffer_state(saved | {"buffer": fitting, "env": self.collector.saved_env})
        except ValueError as error:
            lost = f"steps and its {self._n_logged_steps:,} logged steps" if "logs" in saved["buffer"] else "steps"
            warnings.warn(f"The replay buffer starts empty, without the checkpoint's {lost}: {error}.", stacklevel=2)
            self._n_logged_steps = 0
