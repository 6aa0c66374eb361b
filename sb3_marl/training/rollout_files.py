"""An unfinished rollout outlasts a call of ``learn``, a checkpoint, and a change of its shape."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

from sb3_marl.backends.distributed.sync import checksum
from sb3_marl.buffers.links import DONES
from sb3_marl.buffers.rollouts import RolloutBuffer
from sb3_marl.buffers.store import Arrays
from sb3_marl.envs.identity import Likeness
from sb3_marl.spaces.roster import JointObservation
from sb3_marl.training.stored_columns import StoringAlgorithm

#: With ``n_steps=None``, a rollout has this many joint steps, unless that leaves a copy too few to look ahead.
_STEPS_PER_ROLLOUT = 2048
_FEWEST_STEPS_PER_ENV = 16
_NOT_REPLACED = (-1, 0)


class RolloutOwner(StoringAlgorithm):
    """The part of ``OnPolicyLearner`` that builds, saves and loads its buffer."""

    rollout_buffer: RolloutBuffer | None
    n_steps: int | None
    gae_lambda: float
    sequence_length: int

    @abstractmethod
    def _values_of(self, next_observation: JointObservation) -> Arrays: ...

    def _init_parts(self) -> None:
        super()._init_parts()
        self.rollout_buffer = None
        #: The rollout as it was saved, until the model has an env to go on in.
        self._saved_rollout: dict[str, Any] | None = None
        #: The lifetime timestep at which weights were replaced, and a checksum of the actors from before.
        self._former_actors: tuple[int, int] = _NOT_REPLACED
        self._dropped_at_update = -1

    def _buffer(self) -> RolloutBuffer:
        return self._fit_buffer() if self.rollout_buffer is None else self.rollout_buffer

    def _fit_buffer(self) -> RolloutBuffer:
        """Build the buffer anew if the settings or the number of env copies have changed."""
        n_steps = self.n_steps or max(_STEPS_PER_ROLLOUT // self.n_envs, _FEWEST_STEPS_PER_ENV)
        shape = n_steps, self.n_envs, self.sequence_length
        buffer = self.rollout_buffer
        saved = self._rollout_state()
        if buffer is None or self._saved_rollout is not None or not buffer.has_shape(*shape):
            with_state = self.policy.sharing.uses_state
            buffer = RolloutBuffer(*shape, self.roster, with_state, self.policy.rnn_sizes, self._checked_columns())
            if saved is not None:
                buffer.resume(saved, self._values_of, self.gamma, self.gae_lambda)
        self.rollout_buffer = buffer
        self._saved_rollout = None
        return buffer

    def _drop_steps(self) -> None:
        self._saved_rollout = None
        if self.rollout_buffer is not None:
            self.rollout_buffer.clear()

    # Steps that other actors have taken are not on-policy.

    def review_steps(self, likeness: Likeness) -> bool:
        """Also drop the steps of actors that have been replaced since the last run.

        A script may replace actors before each of many short runs. So that it learns, an update follows each drop.
        """
        timestep, former_actors = self._former_actors
        are_replaced = timestep == self._lifetime_timesteps and former_actors != self._actor_checksum()
        if self.trainer.ranks.any("start training", are_replaced) and self._dropped_at_update != self.updater.n_updates:
            self._dropped_at_update = self.updater.n_updates
            self._drop_steps()
        self._former_actors = _NOT_REPLACED
        return super().review_steps(likeness)

    def _warm_start(self, hold_updates: int = 0) -> None:
        """Drop the steps that the former actors took. No hold is needed, since an on-policy update moves little."""
        super()._warm_start()
        self._drop_steps()

    def _before_new_weights(self) -> None:
        """The next run decides, so that weights which are put back, or set on one rank alone, cost no steps."""
        rollout = self._rollout_state()
        has_steps = rollout is not None and (len(rollout["arrays"][DONES]) or rollout["leftover"])
        if has_steps and self._former_actors[0] != self._lifetime_timesteps:
            self._former_actors = self._lifetime_timesteps, self._actor_checksum()

    def _actor_checksum(self) -> int:
        return checksum(list(self.policy.actor.parameters()))

    # What a checkpoint holds.

    def _get_progress(self) -> dict[str, Any]:
        replaced = {"former_actors": self._former_actors, "dropped_at_update": self._dropped_at_update}
        return super()._get_progress() | replaced

    def _set_progress(self, progress: Mapping[str, Any]) -> None:
        super()._set_progress(progress)
        self._former_actors = progress["former_actors"]
        self._dropped_at_update = progress["dropped_at_update"]

    def _rollout_state(self) -> dict[str, Any] | None:
        if self._saved_rollout is None and self.rollout_buffer is not None:
            return self.rollout_buffer.get_state()
        return self._saved_rollout

    def _get_buffer_state(self) -> dict[str, Any]:
        return {"buffer": self._rollout_state(), "env": self.collector.snapshot()}

    def _set_buffer_state(self, state: Mapping[str, Any]) -> None:
        self._saved_rollout = state["buffer"]
        self.collector.saved_env = state["env"]
