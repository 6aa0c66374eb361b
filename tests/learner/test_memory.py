"""Off-policy models with an LSTM, as they are used."""

import numpy as np
import pytest
from gymnasium.spaces import Discrete

from benchmarks.memory import Recall
from examples.facmac import FACMAC
from sb3_marl import IDQN, MADDPG, MAPPO, MASAC, QMIX, evaluate_agents, load, make_vec_env
from sb3_marl.imitation import Trajectory, behavior_cloning
from tests.deployment.actors import check_module
from tests.families import Masked
from tests.games import Game, team
from tests.helpers import ONE, act, capture_logs, finite, same_weights, weights
from tests.helpers.training import n_updates

SMALL = {"net_arch": [32], "lstm_hidden_size": 16}
TWO_LSTMS = [
    {"type": "lstm", "input": "own", "units": 2},
    {"type": "auxiliary_loss", "target": "own"},
    {"type": "lstm", "units": 3},
]


def recall(algorithm, n_envs, length=3):
    return make_vec_env(Recall, n_envs, env_kwargs={"length": length, "continuous": algorithm in (MADDPG, MASAC)})


def score(model, length=3):
    return evaluate_agents(model, recall(type(model), 200, length), 200, seed=0).mean


@pytest.mark.parametrize("algorithm", [MADDPG, MASAC, QMIX])
def test_each_family_recalls_with_an_lstm_and_not_without(algorithm, tmp_path):
    settings = {"learning_starts": 320, "gradient_steps": 1, "batch_size": 128, "sequence_length": 4, "burn_in": 0}
    settings |= {"seed": 0, "device": "cpu"} | ({} if algorithm is QMIX else {"policy_delay": 1})
    model = algorithm("MlpLstmPolicy", recall(algorithm, 16), 0.01, policy_kwargs=SMALL, **settings)
    logs = capture_logs(model)
    model.learn(2560, log_interval=200).save(tmp_path / "actors", exclude=["critic"])
    assert score(load(tmp_path / "actors")) > 0.95
    assert any("predicted" in key for key in logs), logs
    check_module(model, "agent_1", varies=False)
    if algorithm is not MASAC:  # Its game is MADDPG's.
        assert (
            score(algorithm("MlpPolicy", recall(algorithm, 16), 0.01, **settings).learn(2560, log_interval=None)) < 0.7
        )


def test_q_values_follow_what_an_lstm_has_seen():
    """The first step shows a cue, and the second shows nothing. Naming the cue then earns 1, and ends the game."""

    def observe(game, agent):
        if game.t == 0:
            game.cue = game.rng.integers(2)
        return ONE * (2 * game.cue - 1) * (game.t == 0)

    def reward(game, agent):
        return float(game.t == 2 and game.actions[agent] == game.cue)

    env = make_vec_env(lambda: Game(team("a", action=Discrete(2)), 2, observe, reward, terminal=True), 4)
    settings = {"gamma": 0.5, "n_steps": 1, "learning_starts": 40, "batch_size": 64, "sequence_length": 2, "burn_in": 2}
    model = IDQN("MlpLstmPolicy", env, 0.01, gradient_steps=1, policy_kwargs=SMALL, seed=0, **settings).learn(800)

    cues = {"a": np.array([[-1], [-1], [1], [1]])}
    actions = {"a": np.array([0, 1, 0, 1])}
    first, state = model.q_values(cues, actions)
    second, _ = model.q_values({"a": np.zeros((4, 1))}, actions, state=state)
    assert first["a"] == pytest.approx([0.5] * 4, abs=0.1)
    assert second["a"] == pytest.approx([1, 0, 0, 1], abs=0.1)
    restarted, _ = model.q_values(cues, actions, state=state, episode_start=np.ones(4, bool))
    np.testing.assert_array_equal(restarted["a"], first["a"])
    with pytest.raises(ValueError, match="state must be None, or what the last call of this method returned"):
        model.q_values({"a": ONE}, {"a": 0}, state=state)


@pytest.mark.parametrize("algorithm", [IDQN, MAPPO])
def test_cloning_teaches_an_lstm_to_recall(algorithm):
    """The agents' episodes differ in number and length, and some are longer than a sequence."""

    def episode(sign, length):
        return sign * np.eye(length, 1), np.eye(length, dtype=int)[-1] * (sign > 0)

    episodes = [{"agent_0": episode(1, 5), "agent_1": episode(-1, 5)}, {"agent_0": episode(-1, 5)}]
    episodes += [{"agent_1": episode(1, 5)}, {"agent_1": (np.ones((2, 1)), np.zeros(2, int))}]
    model = algorithm("MlpLstmPolicy", recall(algorithm, 1, 5), sequence_length=4, policy_kwargs=SMALL, seed=0)
    behavior_cloning(model, episodes, gradient_steps=120, batch_size=32, learning_rate=0.03)
    assert score(model, 5) == 1


def test_cloning_starts_each_life_anew():
    """With its memory of the first life, an LSTM would learn to tell the second from it."""
    lives = Trajectory(np.zeros((2, 1)), np.array([[0.0], [0.8]]), terminated=[True, True])
    model = MADDPG("MlpLstmPolicy", Game(), sequence_length=4, policy_kwargs=SMALL, seed=0)
    behavior_cloning(model, [{"a": lives}], gradient_steps=60, batch_size=64, learning_rate=0.03)
    assert act(model, {"a": 0 * ONE})["a"] == pytest.approx(0.4, abs=0.1)


@pytest.mark.filterwarnings("ignore:.*masks")
@pytest.mark.parametrize(
    ("algorithm", "policy", "options"),
    [
        (QMIX, "EntityLstmPolicy", {"network_spec": TWO_LSTMS}),
        (MASAC, "EntityLstmPolicy", {"pooled_critic": True, "net_arch": [4, 4]}),
        (MADDPG, "EntityPolicy", {"v_network_spec": TWO_LSTMS}),
        (FACMAC, "MlpLstmPolicy", {}),
    ],
)
def test_every_lstm_is_trained(algorithm, policy, options):
    """Also two in a row beside an auxiliary loss, a critic's alone, and those of a user's algorithm."""
    settings = {"learning_starts": 8, "batch_size": 8, "sequence_length": 4, "buffer_size": 99, "seed": 0}
    model = algorithm(policy, Masked(algorithm, policy), policy_kwargs=options, **settings)
    before = weights(model)
    after = weights(model.learn(16))
    recurrent = [name for name in before if "recurrent_weight" in name]
    assert recurrent
    assert finite(model)
    assert not any(before[name].equal(after[name]) for name in recurrent)


def small(policy="MlpLstmPolicy", size=2, **settings):
    options = {"net_arch": [4]} | ({"lstm_hidden_size": size} if "Lstm" in policy else {})
    return MADDPG(policy, Game(), learning_starts=8, batch_size=8, policy_kwargs=options, seed=0, **settings)


def test_a_buffer_only_loads_where_its_states_fit(tmp_path):
    model = small().learn(12)
    model.save_replay_buffer(tmp_path / "with")
    small("MlpPolicy").learn(12).save_replay_buffer(tmp_path / "without")
    with pytest.raises(ValueError, match="holds 0 numbers of LSTM state for each agent, and this model needs 8"):
        small().load_replay_buffer(tmp_path / "without")
    with pytest.raises(ValueError, match="holds 8 numbers of LSTM state for each agent, and this model needs 12"):
        small(size=3).load_replay_buffer(tmp_path / "with")

    model.save(tmp_path / "actors", exclude=["critic"])
    for other in (load(tmp_path / "actors", Game()), small("MlpPolicy", td_lambda=0.5)):
        other.load_replay_buffer(tmp_path / "with")
        before = weights(other)
        other.train(2, 8)
        assert n_updates(other) == 2
        assert not same_weights(other, before)


def test_td_lambda_takes_the_place_of_n_steps_unless_both_are_given():
    game = Game(team("a", action=Discrete(2)))
    assert IDQN("MlpPolicy", game, td_lambda=0.6).n_steps == 1
    assert IDQN("MlpPolicy", game, td_lambda=0.6, n_steps=2).n_steps == 2
    assert IDQN("MlpPolicy", game).n_steps == 3
