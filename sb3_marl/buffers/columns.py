"""The names of a replay buffer's columns."""

NOW = "observation/"
NEXT = "next_observation/"
#: The column of each row's next row. Its name is part of the file format.
NEXT_ROW = "following"
#: Only with LSTMs: their state before each step, whether an episode starts there, and how many env copies there were.
RNN_STATES = "lstm_states"
EPISODE_STARTS = "episode_starts"
N_ENVS = "n_envs"
