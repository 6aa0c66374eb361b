"""Replay of consecutive steps, for LSTMs and for TD(λ).

A sequence is drawn around one row, and follows that row's env copy across the ends of episodes, so that an episode's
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

from sb3_marl.buffers.columns import EPISODE_STARTS, N_ENVS, NEXT, NEXT_ROW, NOW, RNN_STATES
from sb3_marl.buffers.decisions import Teams, for_any_member
from sb3_marl.buffers.replay import Relabel, ReplayBuffer
from sb3_marl.spaces.roster import ACTING, STATE
from sb3_marl.spaces.tensors import Batch, ObservationSequence, Trace, batch_last, observation_tensors, to_device


class SequenceShape(NamedTuple):
    n_sequences: int
    #: The slots whose steps are samples, and those before them.
    length: int
    burn_in: int


class Timelines:
    """Where the sequences around some rows are in the buffer. Arrays are ``[slots, sequences]``.

    :param slots: the slot of each of those rows.
    :param strides: how far apart the steps of one env copy are, at each of those rows.
    """

    def __init__(
        self, buffer: ReplayBuffer, rows: np.ndarray, slots: np.ndarray, strides: np.ndarray, n_slots: int
    ) -> None:
        arrays = buffer.arrays
        sequences = np.arange(len(rows))
        # As many rows as slots, in order of age. Counted from the oldest row, they never wrap round the ring.
        steps = np.arange(n_slots)[:, None] - slots
        oldest = buffer.pos if buffer.full else 0
        positions = (rows - oldest) % buffer.buffer_size + strides * steps
        window = (positions + oldest) % buffer.buffer_size
        is_gap = (positions < 0) | (positions >= buffer.size())
        if N_ENVS in arrays:
            is_gap |= arrays[N_ENVS][window] != strides
        n_gaps = is_gap.cumsum(axis=0)
        is_reached = (n_gaps == n_gaps[slots, sequences]) & ~is_gap

        # A row whose next observation is valued, and is in no later row, takes a second slot for it.
        has_final = is_reached & (arrays[NEXT_ROW][window] == window) & arrays[NEXT + ACTING][window].any(axis=2)
        n_finals_before = has_final.cumsum(axis=0) - has_final
        own_slots = slots + steps + n_finals_before - n_finals_before[slots, sequences]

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


def sample_sequences(
    buffer: ReplayBuffer,
    shape: SequenceShape,
    rng: np.random.Generator,
    n_envs: int,
    n_steps: int,
    gamma: float,
    td_lambda: float,
    relabel: Relabel | None,
    teams: Teams,
) -> Batch:
    """A batch whose axis holds all sequences' first samples, then their second ones, and so on."""
    n_sequences, length, burn_in = shape
    drawn = buffer.draw_rows(n_sequences, rng)
    slots = burn_in + rng.integers(length, size=n_sequences)
    strides = buffer.arrays[N_ENVS][drawn] if buffer.rnn_size else np.full(n_sequences, n_envs)
    n_slots = burn_in + length
    timelines = Timelines(buffer, drawn, slots, strides, n_slots + n_steps)

    rows = timelines.rows[burn_in:n_slots]
    is_sample = timelines.is_step[burn_in:n_slots]
    batch, last_rows = buffer.read_transitions(rows.ravel(), n_steps, gamma, relabel, teams=teams, rng=rng)
    last_rows = last_rows.reshape(rows.shape)
    loss_mask = batch.observations.counted * batch_last(is_sample.ravel(), buffer.device)
    batch = batch._replace(observations=batch.observations._replace(loss_mask=loss_mask))
    batch = buffer.weigh_sequences(batch, rows, is_sample)
    counts = (loss_mask > 0).T.cpu().numpy().reshape(*rows.shape, -1)

    next_slots = timelines.slots_after(last_rows)
    if td_lambda:
        trace = _trace(buffer, rows, last_rows, next_slots - burn_in, for_any_member(counts, teams), td_lambda)
        batch = batch._replace(trace=trace)
    if not buffer.rnn_size:
        return batch

    # After a wait, a transition may end anywhere. Doubling keeps the shapes few, which a compiled update needs.
    is_valued = (counts & (batch.discounts > 0).T.cpu().numpy().reshape(counts.shape)).any(axis=2)
    look_ahead = n_steps
    while (next_slots[is_valued] >= n_slots + look_ahead).any() and look_ahead < 2 * buffer.size() // strides.min():
        look_ahead *= 2
        timelines = Timelines(buffer, drawn, slots, strides, n_slots + look_ahead)
        next_slots = timelines.slots_after(last_rows)

    own_places = th.arange(burn_in * n_sequences, n_slots * n_sequences, device=buffer.device)
    history = _history(buffer, timelines, burn_in, own_places)
    next_places = _places(np.where(is_valued, next_slots, 0), buffer.device)
    return batch._replace(
        observations=batch.observations._replace(memory=history),
        next_observations=batch.next_observations._replace(memory=history._replace(places=next_places)),
    )


def _places(steps: np.ndarray, device: th.device) -> th.Tensor:
    """Where these ``[samples, sequences]`` steps of each sequence are along a batch's axis."""
    n_sequences = steps.shape[1]
    return to_device((steps * n_sequences + np.arange(n_sequences)).ravel(), device)


def _trace(
    buffer: ReplayBuffer,
    rows: np.ndarray,
    last_rows: np.ndarray,
    next_samples: np.ndarray,
    counts: np.ndarray,
    td_lambda: float,
) -> Trace:
    """:param counts: ``[samples, sequences, agents]``: who has a target of its own in each sample."""
    length, n_sequences = rows.shape
    successors = np.clip(next_samples, 0, length - 1)
    successor = successors, np.arange(n_sequences)
    next_rows = buffer.arrays[NEXT_ROW][last_rows]
    goes_on = (next_rows != last_rows) & (rows[successor] == next_rows)
    weights = td_lambda * (goes_on[..., None] & counts[successor])
    return Trace(_places(successors, buffer.device), batch_last(weights.reshape(rows.size, -1), buffer.device), length)


def _history(buffer: ReplayBuffer, timelines: Timelines, burn_in: int, places: th.Tensor) -> ObservationSequence:
    arrays = buffer.arrays
    rows = timelines.rows
    is_step = timelines.is_step
    is_final = timelines.is_final
    observation = {key: array for key, array in buffer.observation_at(rows.ravel(), arrays).items() if key != STATE}
    for key, array in observation.items():
        array[is_final.ravel()] = arrays[NEXT + key][rows[is_final]]
    observation[ACTING] = (arrays[NOW + ACTING][rows] & is_step[..., None]).reshape(rows.size, -1)

    # An LSTM forgets when its episode starts, and once its own agent has ended. An agent that is still to be valued
    # keeps its memory for that, which takes one more slot.
    has_ended = (arrays["terminated"][rows] | arrays["truncated"][rows]) & (is_step | is_final)[..., None]
    starts = np.zeros_like(has_ended)
    starts[1:] = has_ended[:-1] & is_step[1:, :, None]
    starts |= (arrays[EPISODE_STARTS][rows] & is_step)[..., None]
    if not buffer.bootstrap_terminal:
        starts |= arrays["terminated"][rows] & is_final[..., None]

    first_rows = rows[is_step.argmax(axis=0), np.arange(rows.shape[1])]
    return ObservationSequence(
        observation_tensors(buffer.roster, observation, buffer.device),
        batch_last(arrays[RNN_STATES][first_rows], buffer.device),
        to_device(np.ascontiguousarray(starts.transpose(2, 0, 1)), buffer.device),
        burn_in,
        places,
    )
