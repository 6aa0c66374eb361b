"""A rollout that release 0.2 saved half full, with LSTMs and with decisions carried over from the one before."""

import json
from pathlib import Path

import numpy as np

from sb3_marl import IPPO, make_vec_env

FOLDER = Path(__file__).parents[1] / "storage" / "fixtures" / "buffers"


def next_update():
    """What the first update after loading gets for each decision: its return, and its value by the saved LSTM state."""
    model = IPPO.load(FOLDER / "turns_rollout.zip", make_vec_env("batched/tictactoe", 2), force_reset=False)
    samples = []

    def record(batch):
        counted = batch.observations.counted > 0
        values = model.policy.assess(batch.observations, batch.actions, batch.lstm_inputs)[2]
        samples.extend(zip(batch.returns[counted].tolist(), values[counted].tolist(), strict=True))

    model.update = record
    model.learn(2, reset_num_timesteps=False)
    return sorted(samples)


def write_fixture():
    """Run once, with that release."""
    options = {"net_arch": [], "lstm_hidden_size": 2}
    settings = {"n_steps": 4, "sequence_length": 2, "n_epochs": 1, "gamma": 0.5, "policy_kwargs": options, "seed": 0}
    model = IPPO("MlpLstmPolicy", make_vec_env("batched/tictactoe", 2), **settings).learn(22)
    model.save(FOLDER / "turns_rollout.zip", include=["rollout_buffer"])
    (FOLDER / "turns_rollout.json").write_text(json.dumps(next_update()))


def test_it_goes_on_as_in_that_release():
    expected = json.loads((FOLDER / "turns_rollout.json").read_text())
    np.testing.assert_allclose(next_update(), expected, atol=1e-5)
