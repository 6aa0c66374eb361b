"""A replay buffer in files: whole in a file of its own, and its newest steps in every checkpoint."""

import warnings
import zlib
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from sb3_marl.backends.distributed.files import file_of_first, gathering, own_part
from sb3_marl.buffers import ReplayBuffer
from sb3_marl.buffers.newest import newest_steps
from sb3_marl.spaces.packed import PackedRoster, moved
from sb3_marl.spaces.roster import MEMBERS, JointObservation
from sb3_marl.storage.archive import CheckpointError, File, read_archive, write_archive
from sb3_marl.storage.values import Decoder, Encoder
from sb3_marl.training.collector import Transition

if TYPE_CHECKING:
    from sb3_marl.training.off_policy import OffPolicyLearner

#: A checkpoint holds this much of the replay buffer, and more only if that is too few steps to learn from.
RECENT_BYTES = 32 * 2**20
FEWEST_RECENT_STEPS = 1000
#: Statistics take in a loaded buffer this many agents' steps at a time.
_SAMPLES_PER_CHUNK = 2**12


def buffer_state(model: "OffPolicyLearner") -> dict[str, Any]:
    """The whole buffer, with the env's episodes in progress."""
    if model.replay_buffer is None and model._saved_steps is None:
        raise ValueError("This model has no replay buffer to save: it was loaded without one, and without an env.")
    return {
        "buffer": model._buffer().get_state(),
        "num_timesteps": model.num_timesteps,
        "lifetime_timesteps": model._lifetime_timesteps,
        "steps_checksum": model._steps_checksum,
        "env": model.collector.snapshot(),
    }


def set_buffer_state(model: "OffPolicyLearner", state: Mapping[str, Any]) -> None:
    buffer = model._buffer()
    buffer.set_state(state["buffer"])
    if _was_saved_with(model, state):
        model.collector.saved_env = state["env"]
    else:
        buffer.break_episodes()


def save_buffer(model: "OffPolicyLearner", path: File) -> None:
    own = {"replay_buffer": model._get_buffer_state()}
    with gathering(model.collector.ranks, own) as others:
        if model.collector.ranks.rank == 0:
            encoder = Encoder()
            data = encoder.encode({"team": model.roster, **own, **others})
            write_archive(path, "replay buffer", data, encoder.arrays, {})


def load_buffer(model: "OffPolicyLearner", path: File) -> None:
    ranks = model.collector.ranks
    with read_archive(file_of_first(ranks, path, "replay buffer"), "replay buffer") as archive:
        decoder = Decoder(archive.array)
        difference = model.roster.difference(decoder.decode(archive.data["team"]))
        if difference is not None:
            raise CheckpointError(f"it is from another env: {difference}")
        part, is_borrowed = own_part(archive.data, ranks.rank)
        state = decoder.decode(part["replay_buffer"])
        if archive.data["replay_buffer"].get("steps_checksum") == model._steps_checksum:
            state["steps_checksum"] = model._steps_checksum  # From a default checkpoint, every rank has rank 0's.
        try:
            model._set_buffer_state(state)
        except ValueError as error:
            raise CheckpointError(str(error).rstrip(".")) from None
    # The user has chosen these steps, whatever env they are from.
    model._has_recent_steps = False
    model._n_trusted_steps = None
    if is_borrowed:
        model.collector.saved_env = None
    if not _was_saved_with(model, state):
        _add_to_statistics(model)


def _was_saved_with(model: "OffPolicyLearner", state: Mapping[str, Any]) -> bool:
    """Whether a saved buffer is from the very step that the model is at, and so the model has seen its steps."""
    if state.get("steps_checksum", 0) != model._steps_checksum:
        return False
    if "lifetime_timesteps" in state:
        return bool(0 < state["lifetime_timesteps"] == model._lifetime_timesteps)
    return bool(0 < state["num_timesteps"] == model.num_timesteps)


def _add_to_statistics(model: "OffPolicyLearner") -> None:
    """Let the normalisers see the buffer's steps, as if the model had collected them."""
    model._setup_training()
    driver = model.collector.driver
    for observation, actions, rewards in _steps_in(model._buffer()):
        if driver is not None and driver.learned_reward is not None:
            rewards = driver.learned_reward._rewards(observation, actions, rewards)
        model.policy.note_masks(observation)
        model._update_statistics(observation, rewards)


def _steps_in(buffer: ReplayBuffer) -> Iterator[tuple[JointObservation, np.ndarray, np.ndarray]]:
    """The observations, actions and rewards of all rows, in chunks, with a place for every agent."""
    roster = buffer.roster
    full = roster.full if isinstance(roster, PackedRoster) else roster
    n_rows = max(_SAMPLES_PER_CHUNK // len(full), 1)
    for first in range(0, buffer.size(), n_rows):
        rows = np.arange(first, min(first + n_rows, buffer.size()))
        steps = buffer.observation_at(rows, buffer.arrays)
        steps |= {name: buffer.arrays[name][rows] for name in ("actions", "rewards")}
        if isinstance(roster, PackedRoster):
            steps = moved(steps, roster, full, roster.moves_out_of_lanes(steps.pop(MEMBERS), full))
        actions = steps.pop("actions")
        rewards = steps.pop("rewards")
        yield steps, actions, rewards


def note_step(model: "OffPolicyLearner", transition: Transition) -> None:
    """Follow a step that has been stored. Steps of an unknown env only serve until there are enough new ones."""
    first_copy = [array[:1] for array in transition.observation.values()]
    for array in (*first_copy, transition.actions, transition.step.env_rewards):
        model._steps_checksum = zlib.crc32(array.tobytes(), model._steps_checksum)
    if model._n_trusted_steps is not None:
        model._n_trusted_steps += len(transition.actions)
        if model._n_trusted_steps >= max(model._n_steps_needed(), model.batch_size):
            model._keep_newest_steps(model._n_trusted_steps)


def keep_newest(buffer: ReplayBuffer, n_steps: int) -> None:
    if not n_steps:
        buffer.reset()
    elif n_steps < buffer.size():
        buffer.set_state(newest_steps(buffer.get_state(), n_steps))


def n_recent_steps(buffer: ReplayBuffer) -> int:
    """The most steps of this buffer that a default checkpoint holds."""
    row_bytes = sum(array[:1].nbytes for array in buffer.arrays.values())
    return max(RECENT_BYTES // row_bytes, FEWEST_RECENT_STEPS)


def recent_state(model: "OffPolicyLearner") -> dict[str, Any] | None:
    """What a default checkpoint holds of the replay buffer."""
    if model.replay_buffer is None:
        saved = model._saved_steps
        return None if saved is None else saved | {"env": model.collector.snapshot()}
    state = model._get_buffer_state()
    return state | {"buffer": newest_steps(state["buffer"], n_recent_steps(model.replay_buffer))}


def take_saved_steps(model: "OffPolicyLearner") -> None:
    """Move a checkpoint's recent steps into the new buffer. Until training needs one, a loaded model builds none."""
    saved = model._saved_steps
    model._saved_steps = None
    if saved is None:
        return
    state = saved | {"buffer": newest_steps(saved["buffer"], model.buffer_size), "env": model.collector.saved_env}
    try:
        model._set_buffer_state(state)
    except ValueError as error:
        warnings.warn(f"The replay buffer starts empty, and not with the checkpoint's: {error}.", stacklevel=2)
