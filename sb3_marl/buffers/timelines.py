"""Replay of consecutive steps, for LSTMs and for TD(λ).

A sequence is drawn around one row, and follows that row's env across the ends of episodes, so that an episode's
first and last steps are replayed as often as the others. Its timeline has a slot for each observation::

    slot          0    1  |  2    3    4    5  |  6
    observation   a3   a4 |  a5   a6*  b0   b1 |  b2         episode a, then episode b
                  burn-in |      samples       |  look-ahead

``a6*`` is the last observation before a time limit. It is valued, but nobody acts on it, so it is no sample. Nor are
the slots that lie beyond the steps in the buffer. A transition always ends in the slot after that of its last row.
"""

from typing import NamedTuple

import numpy as np
import torch as th

from sb3_marl.buffers.batches import Batch
from sb3_marl.buffers.links import CONTINUES, N_ENVS, NEXT_STEP, TERMINATED, TRUNCATED, for_any_member
from sb3_marl.buffers.samplers import windows
from sb3_marl.buffers.store import Store
from sb3_marl.buffers.transitions import NEXT, NOW, RNN_STATES, ReplaySteps, ReturnOptions
from sb3_marl.spaces.roster import ACTING, STATE
from sb3_marl.spaces.tensors import RnnSequence, batch_last, observation_tensors, to_device

#: An optional ``[rows]`` column. A sequence stays among the rows that have the same entry in it.
SEGMENTS = "segments"


class SequenceOptions(NamedTuple):
    #: The slots whose steps are samples.
    length: int
    #: The slots before them, which only refresh the LSTMs' state. None if there are no LSTMs.
    burn_in: int | None
    td_lambda: float = 0.0


class SequenceBatch(NamedTuple):
    #: Its axis holds all sequences' first samples, then their second ones, and so on.
    batch: Batch
    #: ``[length, sequences]``: the row that each place shows, and whether that is a sample.
    rows: np.ndarray
    is_sample: np.ndarray


class Timelines:
    """Where the sequences around some rows are in a store. Arrays are ``[slots, sequences]``.

    :param slots: the slot of each of those rows.
    """

    def __init__(self, store: Store, rows: np.ndarray, slots: np.ndarray, n_slots: int) -> None:
        arrays = store.arrays
        sequences = np.arange(len(rows))
        strides = arrays[N_ENVS][rows]
        # As many rows as slots. Counted from the oldest row, they never wrap round the ring.
        oldest = store.position - store.size
        positions = windows((rows - oldest) % store.capacity - strides * slots, n_slots, strides)
        window = (positions + oldest) % store.capacity
        segments = arrays.get(SEGMENTS, arrays[N_ENVS])
        is_gap = (positions < 0) | (positions >= store.size) | (segments[window] != segments[rows])
        n_gaps = is_gap.cumsum(axis=0)
        is_reached = (n_gaps == n_gaps[slots, sequences]) & ~is_gap

        # A row whose next observation is valued, and is in no later row, takes a second slot for it.
        has_final = is_reached & (arrays[NEXT_STEP][window] == 0) & arrays[NEXT + ACTING][window].any(axis=2)
        n_finals_before = has_final.cumsum(axis=0) - has_final
        own_slots = np.arange(n_slots)[:, None] + n_finals_before - n_finals_before[slots, sequences]

        #: The row that each slot shows. One that shows nothing repeats the drawn row.
        self.rows = np.tile(rows, (n_slots, 1))
        #: Whether a slot shows a step, or the observation that followed one.
        self.is_step = np.zeros(self.rows.shape, bool)
        self.is_final = np.zeros(self.rows.shape, bool)
        for kind, wanted, places in ((self.is_step, is_reached, own_slots), (self.is_final, has_final, own_slots + 1)):
            fits = wanted & (places >= 0) & (places < n_slots)
            place = places[fits], fits.nonzero()[1]
            self.rows[place] = window[fits]
            kind[place] = True

    def slots_after(self, rows: np.ndarray) -> np.ndarray:
        """For ``[samples, sequences]`` rows, the slot that follows each. A row that is not here gives one too many."""
        matches = (self.rows == rows[:, None]) & self.is_step
        return np.where(matches.any(axis=1), matches.argmax(axis=1) + 1, len(self.rows))


def read_sequences(
    steps: ReplaySteps, drawn: np.ndarray, shape: SequenceOptions, options: ReturnOptions, rng: np.random.Generator
) -> SequenceBatch:
    """A sequence around each of the ``drawn`` rows, which may be at any place in it."""
    store = steps.store
    burn_in = shape.burn_in or 0
    slots = burn_in + rng.integers(shape.length, size=len(drawn))
    n_slots = burn_in + shape.length
    timelines = Timelines(store, drawn, slots, n_slots + options.n_steps)

    rows = timelines.rows[burn_in:n_slots]
    is_sample = timelines.is_step[burn_in:n_slots]
    batch, last_rows = steps.read(rows.ravel(), options, rng)
    last_rows = last_rows.reshape(rows.shape)
    loss_mask = batch.observations.counted * batch_last(is_sample.ravel(), steps.device)
    batch = batch._replace(observations=batch.observations._replace(loss_mask=loss_mask))
    counts = (loss_mask > 0).T.cpu().numpy().reshape(*rows.shape, -1)

    next_slots = timelines.slots_after(last_rows)
    if shape.td_lambda:
        has_target = for_any_member(counts, options.teams)
        trace = _trace(steps, rows, last_rows, next_slots - burn_in, has_target, shape.td_lambda)
        batch = batch._replace(columns={**batch.columns, **trace})
    if shape.burn_in is None:
        return SequenceBatch(batch, rows, is_sample)

    # After a wait, a transition may end anywhere. Doubling keeps the shapes few, which a compiled update needs.
    is_valued = (counts & (batch.discounts > 0).T.cpu().numpy().reshape(counts.shape)).any(axis=2)
    look_ahead = options.n_steps
    longest = 2 * store.size // store.arrays[N_ENVS][drawn].min()
    while (next_slots[is_valued] >= n_slots + look_ahead).any() and look_ahead < longest:
        look_ahead *= 2
        timelines = Timelines(store, drawn, slots, n_slots + look_ahead)
        next_slots = timelines.slots_after(last_rows)

    own_places = th.arange(burn_in * len(drawn), n_slots * len(drawn), device=steps.device)
    sequence = _rnn_inputs(steps, timelines, burn_in, own_places)
    next_places = _places(np.where(is_valued, next_slots, 0), steps.device).flatten()
    batch = batch._replace(
        observations=batch.observations._replace(sequence=sequence),
        next_observations=batch.next_observations._replace(sequence=sequence._replace(places=next_places)),
    )
    return SequenceBatch(batch, rows, is_sample)


def _places(steps: np.ndarray, device: th.device) -> th.Tensor:
    """Where these ``[samples, sequences]`` steps of each sequence are along a batch's axis."""
    n_sequences = steps.shape[1]
    return to_device(steps * n_sequences + np.arange(n_sequences), device)


def _trace(
    steps: ReplaySteps,
    rows: np.ndarray,
    last_rows: np.ndarray,
    next_samples: np.ndarray,
    has_target: np.ndarray,
    td_lambda: float,
) -> dict[str, th.Tensor]:
    """The columns of TD(λ): the sample that starts where each one ends, and λ, or 0 if the batch holds no such sample.

    :param has_target: ``[samples, sequences, agents]``: who has a target of its own in each sample.
    """
    length, n_sequences = rows.shape
    successors = np.clip(next_samples, 0, length - 1)
    successor = successors, np.arange(n_sequences)
    offsets = steps.store.arrays[NEXT_STEP][last_rows]
    goes_on = (offsets > 0) & (rows[successor] == (last_rows + offsets) % steps.store.capacity)
    weights = td_lambda * (goes_on[..., None] & has_target[successor])
    return {
        "successors": _places(successors, steps.device),
        "trace_weights": batch_last(weights.reshape(rows.size, -1), steps.device),
    }


def _rnn_inputs(steps: ReplaySteps, timelines: Timelines, burn_in: int, places: th.Tensor) -> RnnSequence:
    """All slots' observations, with the LSTMs' stored state at the first, and where that is reset."""
    arrays = steps.store.arrays
    rows = timelines.rows
    is_step = timelines.is_step
    is_final = timelines.is_final
    observation = {key: array for key, array in steps.observation_at(rows.ravel()).items() if key != STATE}
    for key, array in observation.items():
        array[is_final.ravel()] = arrays[NEXT + key][rows[is_final]]
    observation[ACTING] = (arrays[NOW + ACTING][rows] & is_step[..., None]).reshape(rows.size, -1)

    # An LSTM is reset once its episode or its own agent has ended. A truncated agent is valued first, in the slot of
    # its last observation.
    has_ended = arrays[TERMINATED][rows] | arrays[TRUNCATED][rows] | ~arrays[CONTINUES][rows][..., None]
    starts = arrays[TERMINATED][rows] & is_final[..., None]
    starts[1:] |= has_ended[:-1] & ((is_step | is_final)[:-1] & is_step[1:])[..., None]

    first_rows = rows[is_step.argmax(axis=0), np.arange(rows.shape[1])]
    return RnnSequence(
        batch_last(arrays[RNN_STATES][first_rows], steps.device),
        to_device(np.ascontiguousarray(starts.transpose(2, 0, 1)), steps.device),
        observation_tensors(steps.roster, observation, steps.device),
        places,
        burn_in,
    )
