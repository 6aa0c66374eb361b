"""A replay buffer in files: whole in a file of its own, and its newest steps in every checkpoint."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from sb3_marl.backends.distributed.files import file_of_first, gathering, own_part
from sb3_marl.backends.distributed.ranks import Ranks
from sb3_marl.buffers import ReplayBuffer
from sb3_marl.spaces.roster import Roster
from sb3_marl.storage.archive import CheckpointError, File, read_archive, write_archive
from sb3_marl.storage.upgrades.buffers import upgrade_replay
from sb3_marl.storage.upgrades.players import upgraded_env_snapshot
from sb3_marl.storage.values import Decoder, Encoder

#: A checkpoint holds this much of the collected steps, and more only if that is too few steps to learn from.
RECENT_BYTES = 32 * 2**20
FEWEST_RECENT_STEPS = 1000


def n_recent_steps(buffer: ReplayBuffer) -> int:
    """The most collected steps of this buffer that a default checkpoint holds."""
    return max(RECENT_BYTES // buffer.store.row_bytes, FEWEST_RECENT_STEPS)


def write_replay_file(path: File, state: Mapping[str, Any], roster: Roster, ranks: Ranks) -> None:
    """Rank 0 writes the states of all ranks."""
    own = {"replay_buffer": state}
    with gathering(ranks, own) as others:
        if ranks.rank == 0:
            encoder = Encoder()
            data = encoder.encode({"team": roster, **own, **others})
            write_archive(path, "replay buffer", data, encoder.arrays, {})


@contextmanager
def read_replay_file(path: File, roster: Roster, ranks: Ranks, steps_checksum: int) -> Iterator[dict[str, Any]]:
    """This rank's state. A ``ValueError`` in the ``with`` block becomes a ``CheckpointError`` that names the file.

    :param steps_checksum: the model's. If it was loaded from a default checkpoint, it has rank 0's on every rank.
    """
    with read_archive(file_of_first(ranks, path, "replay buffer"), "replay buffer") as archive:
        decoder = Decoder(archive.array)
        difference = roster.difference(decoder.decode(archive.data["team"]))
        if difference is not None:
            raise CheckpointError(f"it is from another env: {difference}")
        part, is_borrowed = own_part(archive.data, ranks.rank)
        state = decoder.decode(part["replay_buffer"])
        try:
            if archive.version == 1:
                upgrade_replay(state)
                state["env"] = upgraded_env_snapshot(state["env"])
            elif archive.data["replay_buffer"]["steps_checksum"] == steps_checksum:
                state["steps_checksum"] = steps_checksum
            # A rank that has another's steps must not repeat that rank's episodes.
            yield state | {"env": None} if is_borrowed else state
        except ValueError as error:
            raise CheckpointError(str(error).rstrip(".")) from None
