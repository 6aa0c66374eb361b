"""A replay buffer in files: whole in a file of its own, and its newest steps in every checkpoint."""

import warnings
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np

from sb3_marl.backends.distributed.files import file_of_first, gathering, own_part
from sb3_marl.buffers import ReplayBuffer
from sb3_marl.buffers.store import newest_part
from sb3_marl.envs.identity import Likeness
from sb3_marl.envs.learned_reward import RewardFunction
from sb3_marl.spaces.packed import PackedRoster
from sb3_marl.spaces.roster import JointObservation
from sb3_marl.storage.archive import CheckpointError, File, read_archive, write_archive
from sb3_marl.storage.upgrades.buffers import upgrade_replay
from sb3_marl.storage.upgrades.players import upgraded_env_snapshot
from sb3_marl.storage.values import Decoder, Encoder
from sb3_marl.training.stored_columns import StoringAlgorithm
from sb3_marl.utils.validation import check_keys, check_subclass, format_bytes, keyword_defaults, without_sb3_defaults

#: A checkpoint holds this much of the replay buffer, and more only if that is too few steps to learn from.
RECENT_BYTES = 32 * 2**20
FEWEST_RECENT_STEPS = 1000


def n_recent_steps(buffer: ReplayBuffer) -> int:
    """The most steps of this buffer that a default checkpoint holds."""
    return max(RECENT_BYTES // buffer.store.row_bytes, FEWEST_RECENT_STEPS)


class ReplayOwner(StoringAlgorithm):
    """The part of ``OffPolicyLearner`` that builds, saves and loads its buffer."""

    replay_buffer: ReplayBuffer | None
    buffer_size: int
    replay_buffer_class: Any
    replay_buffer_kwargs: dict[str, Any]

    @abstractmethod
    def _update_statistics(self, observation: JointObservation, rewards: np.ndarray) -> None: ...

    def _init_parts(self) -> None:
        super()._init_parts()
        #: A checkpoint's newest steps, until the buffer is built.
        self._saved_steps: dict[str, Any] | None = None
        #: If the buffer's older steps may be from another env: how many have been added since.
        self._n_trusted_steps: int | None = None
        #: Runs over all steps that the model has collected, to tell its own saved buffer from another run's.
        self._steps_checksum = 0

    def check_settings(self) -> None:
        super().check_settings()
        if self.replay_buffer_class is not None:
            check_subclass("replay_buffer_class", self.replay_buffer_class, ReplayBuffer)
        self.replay_buffer_kwargs = without_sb3_defaults(self.replay_buffer_kwargs, handle_timeout_termination=True)
        buffer_options = keyword_defaults(self.replay_buffer_class or ReplayBuffer)
        check_keys("replay_buffer_kwargs", self.replay_buffer_kwargs, buffer_options)

    def connect(self, n_envs: int, relabel: RewardFunction | None = None) -> None:
        super().connect(n_envs, relabel)
        if hasattr(self, "policy") and self.policy.can_train:
            self._buffer()

    def _buffer(self) -> ReplayBuffer:
        """The replay buffer, which is built when it is first needed."""
        if self.replay_buffer is None:
            if self.policy.has_lstms:  # Its rows hold the critics' state too, whose size is known once they are built.
                super()._setup_training()
            packed = self._narrowest_packing()
            self.replay_buffer = (self.replay_buffer_class or ReplayBuffer)(
                self.buffer_size,
                packed or self.roster,
                self.device,
                self.policy.sharing.uses_state,
                sum(self.policy.rnn_sizes),
                self._checked_columns(),
                **self.replay_buffer_kwargs,
            )
            self._fix_settings("replay_buffer")
            self._take_saved_steps()
            if self.verbose and self.trainer.ranks.rank == 0 and packed is None:
                print(f"The replay buffer will grow to {format_bytes(self.replay_buffer.n_bytes)}")
        return self.replay_buffer

    def _fit_packing(self) -> None:
        """Unpack the buffer if the model as it is now, with its critics, cannot take packed batches."""
        buffer = self.replay_buffer
        if buffer is not None and isinstance(buffer.roster, PackedRoster) and self._narrowest_packing() is None:
            buffer.unpack()

    def save_replay_buffer(self, path: File) -> None:
        """Write the buffer as plain arrays, with the state of a batched task. ``.npz`` is added to a bare name."""
        own = {"replay_buffer": self._get_buffer_state()}
        with gathering(self.trainer.ranks, own) as others:
            if self.trainer.ranks.rank == 0:
                encoder = Encoder()
                data = encoder.encode({"team": self.roster, **own, **others})
                write_archive(path, "replay buffer", data, encoder.arrays, {})

    def load_replay_buffer(self, path: File, truncate_last_traj: bool = True) -> None:
        """Replace the buffer's contents with saved ones. If they do not fit, nothing changes.

        The statistics of observations and rewards take in the steps, unless they were saved along with this model.

        :param truncate_last_traj: has no effect, as in SB3 without HER: returns never run across an env reset.
        """
        ranks = self.trainer.ranks
        with read_archive(file_of_first(ranks, path, "replay buffer"), "replay buffer") as archive:
            decoder = Decoder(archive.array)
            difference = self.roster.difference(decoder.decode(archive.data["team"]))
            if difference is not None:
                raise CheckpointError(f"it is from another env: {difference}")
            part, is_borrowed = own_part(archive.data, ranks.rank)
            state = decoder.decode(part["replay_buffer"])
            try:
                if archive.version == 1:
                    upgrade_replay(state)
                    state["env"] = upgraded_env_snapshot(state["env"])
                elif archive.data["replay_buffer"]["steps_checksum"] == self._steps_checksum:
                    state["steps_checksum"] = self._steps_checksum  # From a default checkpoint, all have rank 0's.
                self._set_buffer_state(state)
            except ValueError as error:
                raise CheckpointError(str(error).rstrip(".")) from None
        # The user has chosen these steps, whatever env they are from.
        self._has_recent_steps = False
        self._n_trusted_steps = None
        if is_borrowed:
            self.collector.saved_env = None
        if not self._has_collected(state):
            self._add_buffer_to_statistics()

    def _has_collected(self, state: Mapping[str, Any]) -> bool:
        """Whether a saved buffer is from the very step that this model is at."""
        is_same_run = state["steps_checksum"] == self._steps_checksum
        return bool(is_same_run and 0 < state["lifetime_timesteps"] == self._lifetime_timesteps)

    def _add_buffer_to_statistics(self) -> None:
        """Let the normalisers see the buffer's steps, as if the model had collected them."""
        self._setup_training()
        for observation, actions, rewards in self._buffer().steps.in_chunks():
            self.policy.note_masks(observation)
            self._update_statistics(
                observation, rewards if self.relabel is None else self.relabel(observation, actions, rewards)
            )

    # Steps of an env that may be another one only serve until there are enough new ones.

    def review_steps(self, likeness: Likeness) -> bool:
        if self._has_recent_steps and likeness is Likeness.UNKNOWN and self._n_trusted_steps is None:
            self._n_trusted_steps = 0
        return super().review_steps(likeness)

    def _drop_steps(self) -> None:
        self._keep_newest_steps(0)

    def _keep_newest_steps(self, n_steps: int) -> None:
        """Forget the older steps. An algorithm that keeps steps of its own extends this."""
        buffer = self._buffer()
        if not n_steps:
            buffer.reset()
        elif n_steps < buffer.size():
            buffer.set_state(buffer.get_state(n_steps))
        self._n_trusted_steps = None

    # What a checkpoint holds.

    def _get_progress(self) -> dict[str, Any]:
        own = {"n_trusted_steps": self._n_trusted_steps, "steps_checksum": self._steps_checksum}
        return super()._get_progress() | own

    def _set_progress(self, progress: Mapping[str, Any]) -> None:
        super()._set_progress(progress)
        self._n_trusted_steps = progress["n_trusted_steps"]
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
            warnings.warn(f"The replay buffer starts empty, and not with the checkpoint's: {error}.", stacklevel=2)
