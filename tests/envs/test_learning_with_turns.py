"""Models on real games of turns: short runs, exact resume, imitation and export."""

import numpy as np
import onnxruntime
import pytest
from pettingzoo.utils.conversions import turn_based_aec_to_parallel

from sb3_marl import IDQN, IPPO, MAPPO, evaluate_agents, export_onnx, load, make_vec_env
from sb3_marl.envs.make import make_env
from sb3_marl.imitation import behavior_cloning, record_demonstrations
from sb3_marl.wrappers import TeamReward
from tests.helpers import act, finite, same_weights, weights

SMALL = {"policy_kwargs": {"net_arch": [8]}, "seed": 0, "device": "cpu"}
ROLLOUTS = {"n_steps": 12, "batch_size": 12, "n_epochs": 1, **SMALL}
REPLAY = {"learning_starts": 12, "batch_size": 8, "buffer_size": 60, **SMALL}


def converted_tictactoe():
    return turn_based_aec_to_parallel(make_env("classic/tictactoe-v3"))


@pytest.mark.parametrize(
    ("env", "algorithm", "options"),
    [
        ("classic/tictactoe-v3", IDQN, REPLAY),
        (converted_tictactoe, IPPO, ROLLOUTS),
        ("classic/connect_four-v3", MAPPO, ROLLOUTS),
        ("classic/leduc_holdem-v4", IPPO, ROLLOUTS),
        ("classic/hanabi-v5", MAPPO, ROLLOUTS),
        ("classic/chess-v6", IDQN, REPLAY),
    ],
    ids=["tictactoe", "converted", "connect four", "leduc", "hanabi", "chess"],
)
def test_pettingzoos_games_train_without_an_illegal_move(env, algorithm, options, monkeypatch):
    monkeypatch.setattr("pettingzoo.utils.env_logger.EnvLogger.warn_on_illegal_move", lambda: pytest.fail("illegal"))
    model = algorithm("MlpPolicy", make_vec_env(env), **options)
    before = weights(model)
    model.learn(24)
    assert finite(model)
    assert not same_weights(before, model)


def test_a_model_of_the_batched_game_plays_pettingzoos():
    model = IPPO("MlpPolicy", make_vec_env("batched/connect_four", 2), **ROLLOUTS).learn(24)
    ours, theirs = (evaluate_agents(model, env, 1) for env in ("batched/connect_four", "classic/connect_four-v3"))
    np.testing.assert_equal(ours.returns, theirs.returns)
    np.testing.assert_equal(ours.lengths, theirs.lengths)
    assert ours.lengths[0] >= 7


@pytest.mark.filterwarnings("error:Training goes on with new episodes")
@pytest.mark.parametrize(
    "build",
    [
        lambda: make_vec_env("batched/tictactoe", 3),
        lambda: make_vec_env("openspiel/kuhn_poker", 3),
        lambda: make_vec_env("openspiel/goofspiel", 3, env_kwargs={"num_cards": 4}),
        lambda: TeamReward(make_vec_env("openspiel/tiny_hanabi", 3)),
    ],
    ids=["a board game", "from tables", "moves at once", "a team reward"],
)
def test_a_resumed_run_equals_an_unbroken_one(build, tmp_path):
    unbroken = IPPO("MlpPolicy", build(), **ROLLOUTS).learn(72)
    stopped = IPPO("MlpPolicy", build(), **ROLLOUTS).learn(36)
    stopped.save(tmp_path / "model", include=stopped.extras)
    resumed = load(tmp_path / "model", env=build(), device="cpu").learn(36, reset_num_timesteps=False)
    assert same_weights(unbroken, resumed)


def first_free_cell(observations):
    return {agent: int(np.argmax(seen["action_mask"])) for agent, seen in observations.items()}


def test_a_games_demonstrations_are_cloned_and_the_clone_is_exported(tmp_path):
    demonstrations = record_demonstrations(first_free_cell, "classic/tictactoe-v3", 1)
    (episode,) = demonstrations.episodes
    assert {agent: moves.tolist() for agent, (_, moves) in episode.items()} == {
        "player_1": [0, 2, 4, 6],
        "player_2": [1, 3, 5],
    }
    model = IPPO("MlpPolicy", "batched/tictactoe", **ROLLOUTS)
    behavior_cloning(model, demonstrations, gradient_steps=60, batch_size=8, learning_rate=0.03)
    seen, moves = episode["player_2"]
    assert act(model, {"player_2": seen})["player_2"].tolist() == moves.tolist()

    session = onnxruntime.InferenceSession(export_onnx(model, tmp_path / "actor", "player_2"))
    inputs = {f"observation/{key}": array for key, array in seen.items()}
    assert session.run(None, inputs)[0].tolist() == moves.tolist()
    inputs["observation/action_mask"] = np.eye(9, dtype=np.int8)[[8, 8, 8]]
    assert session.run(None, inputs)[0].tolist() == [8, 8, 8]
