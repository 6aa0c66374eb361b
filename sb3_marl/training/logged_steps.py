"""Puts logs beside the steps of a replay buffer, and keeps the LSTMs' stored states of those up to date."""

import warnings

import numpy as np

from sb3_marl.buffers import ReplayBuffer
from sb3_marl.buffers.links import CONTINUES, TERMINATED, TRUNCATED
from sb3_marl.buffers.transitions import RNN_STATES
from sb3_marl.datasets.demonstrations import Demonstrations
from sb3_marl.datasets.joint_steps import JointSteps
from sb3_marl.policies.base import MultiAgentPolicy
from sb3_marl.spaces.roster import Roster

#: The default of ``learn_offline`` shows each step this often, within these numbers of updates.
_EPOCHS = 100
_FEWEST_UPDATES = 3000
_MOST_UPDATES = 15_000
#: Logs hold no states of LSTMs. Those are computed anew after this many updates.
UPDATES_PER_RNN_REFRESH = 1000
#: A longer episode is read in pieces of this many steps side by side. Each starts from the state of the last refresh.
LONGEST_PIECE = 512
#: Episodes of two steps lose half of a dense reward with their last steps. To lose more than this is a sign of a fault.
_MOST_UNUSED_REWARD = 2 / 3


def default_n_updates(n_steps: int, batch_size: int) -> int:
    return int(np.clip(_EPOCHS * n_steps // batch_size, _FEWEST_UPDATES, _MOST_UPDATES))


def replay_columns(logs: Demonstrations, roster: Roster, buffer: ReplayBuffer) -> dict[str, np.ndarray]:
    """The logs in the columns of this buffer, if they have what it holds."""
    if buffer.with_state:
        raise ValueError("Logs hold no state() of the env, but the critics read that. Leave critic_scope out.")
    if buffer.declared:
        raise ValueError(
            f"Logs do not hold the columns {list(buffer.declared)}, which cost_limits or the algorithm need. To keep "
            "limits, learn offline without them. Then go on in an env, with load(path, env, cost_limits=...)."
        )
    steps = JointSteps(logs, roster)
    columns = steps.replay_columns(with_terminations=not buffer.bootstrap_terminal)
    n_rows = len(columns[CONTINUES])
    if not n_rows:
        raise ValueError(
            "The logs hold no transition: each episode has one step, which is not marked as terminated. Check the "
            "episode and step columns, or name the column that marks terminations."
        )
    _refuse_unused_rewards(steps, buffer.bootstrap_terminal)
    if buffer.rnn_size:
        columns[RNN_STATES] = np.zeros((n_rows, len(roster), buffer.rnn_size), np.float16)
    return columns


def _refuse_unused_rewards(steps: JointSteps, bootstrap_terminal: bool) -> None:
    unused = steps.unfinished_rewards(with_terminations=not bootstrap_terminal)
    if np.abs(unused).sum() > _MOST_UNUSED_REWARD * np.abs(steps.rewards).sum():
        fix = "leave bootstrap_terminal out, and mark them" if bootstrap_terminal else "mark them"
        raise ValueError(
            "Most of the logs' reward is in their episodes' last steps. Those cannot be learned from, since nothing "
            f"tells what follows them. If the episodes end there, {fix} as terminated. If they go on, log one more "
            "step of each. For behavior_cloning alone, leave the rewards out."
        )


def warn_of_missing_logs(buffer: ReplayBuffer, n_logged_steps: int) -> None:
    if n_logged_steps and buffer.logs is None:
        warnings.warn(
            f"The checkpoint was saved without its {n_logged_steps:,} logged steps. To go on learning from them, pass "
            "the logs to load_replay_buffer.",
            stacklevel=3,
        )


def refresh_rnn_states(policy: MultiAgentPolicy, logs: ReplayBuffer) -> None:
    """Let the LSTMs read the logged episodes, and store their state before each step."""
    arrays = logs.arrays
    starts_episode = np.append(True, ~arrays[CONTINUES][:-1])
    row_numbers = np.arange(len(starts_episode))
    steps_into_episode = row_numbers - np.maximum.accumulate(row_numbers * starts_episode)
    starts_piece = steps_into_episode % LONGEST_PIECE == 0
    rows = np.flatnonzero(starts_piece)
    while len(rows := rows[arrays[CONTINUES][rows]]):
        before = arrays[RNN_STATES][rows].astype(np.float32)
        _, _, (after,) = policy.act(logs.steps.observation_at(rows), (before,), sample=False, with_critics=True)
        after[arrays[TERMINATED][rows] | arrays[TRUNCATED][rows]] = 0
        rows = rows + 1
        arrays[RNN_STATES][rows] = after
        rows = rows[~starts_piece[rows]]
