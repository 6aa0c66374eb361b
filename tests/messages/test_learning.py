"""Games that cannot be solved without messages."""

import warnings

import numpy as np
import pytest

from examples.facmac import FACMAC
from sb3_marl import HAPPO, IDQN, IPPO, MADDPG, MAPPO, MASAC, QMIX, evaluate_agents, losing_messages
from sb3_marl.extend import check_algorithm
from sb3_marl.imitation import behavior_cloning
from tests.families import each_of
from tests.games import Game, noise, team
from tests.helpers import act, same_weights, weights
from tests.helpers.limits import measured_costs
from tests.messages.games import Secret, noisy, with_flags

TALK = {"net_arch": [16], "message_size": 2}


def assert_solved_by_messages(model, **arguments):
    assert evaluate_agents(model, Secret(200, **arguments), 200).mean == 1
    with losing_messages():
        assert evaluate_agents(model, Secret(200, **arguments), 200, seed=0).mean == pytest.approx(0.5, abs=0.1)


@each_of(MADDPG, MASAC, IDQN, QMIX, MAPPO, HAPPO)
def test_each_family_learns_to_tell_a_secret(solve):
    assert_solved_by_messages(solve(Secret(8), 100, policy_kwargs=TALK))


@each_of(IDQN, IPPO)
def test_an_agent_that_waits_is_heard(solve):
    model = solve(Secret(8, has_turns=True), 60, policy="MlpLstmPolicy", policy_kwargs=TALK | {"lstm_hidden_size": 8})
    assert_solved_by_messages(model, has_turns=True)
    for sign in (-1, 1):
        observations = {"spy_0": np.float32([sign]), "guesser_0": np.zeros(2)}
        actions, (state,) = model.predict(observations, deterministic=True, action_masks={"spy_0": [0]})
        assert actions["guesser_0"] == (sign > 0)
        assert state[0].any(axis=1).tolist() == [False, True]


@each_of(IDQN, IPPO)
def test_an_agent_tells_what_it_remembers(solve):
    options = TALK | {"lstm_hidden_size": 8}
    model = solve(Secret(8, delay=1), 100, policy="MlpLstmPolicy", policy_kwargs=options, sequence_length=2)
    assert_solved_by_messages(model, delay=1)


@each_of(IPPO)
def test_an_update_loses_the_messages_that_its_rollout_lost(make_model):
    model = make_model(Secret(8, continuous=True), policy_kwargs=TALK | {"message_loss": 0.5}, learning_rate=1e-12)
    for weight in model.policy.actor.parameters():
        weight.data.normal_()
    model.learn(48 * 3, log_interval=None)
    assert model.logger.name_to_value["train/approx_kl"] == pytest.approx(0, abs=1e-6)


@each_of(IDQN, IPPO)
def test_a_team_that_loses_all_messages_in_training_learns_nothing_from_them(make_model):
    model = make_model(Secret(8), policy_kwargs=TALK | {"message_loss": 1.0})
    speakers = {name: weight.clone() for name, weight in model.policy.actor.named_parameters() if "speakers" in name}
    model.learn(100)
    assert all(model.policy.actor.get_parameter(name).equal(before) for name, before in speakers.items())


@each_of(IPPO)
@pytest.mark.parametrize("policy", ["MlpPolicy", "MlpLstmPolicy"])
def test_cloning_learns_the_messages_from_steps_that_are_lined_up(make_model, policy):
    """Agent b copies what a sees. It stays a step longer, so their steps do not line up by themselves."""
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (40, 1, 1))
    episodes = [{"a": (sign, 0 * sign), "b": (np.zeros((2, 1)), np.vstack([sign, 0 * sign]) / 2)} for sign in signs]
    model = make_model(Game(team("a", "b")), policy, TALK, sequence_length=2)
    behavior_cloning(model, episodes, gradient_steps=100, batch_size=32, learning_rate=0.02)
    for sign in (-1, 1):
        assert act(model, {"a": np.float32([sign]), "b": np.zeros(1)})["b"] == pytest.approx(sign / 2, abs=0.1)


@each_of(FACMAC)
def test_an_outside_algorithms_mixer_learns_beside_flags_of_neighbors(make_model):
    model = make_model(noisy("ab", with_flags(2)), policy_kwargs=TALK)
    before = weights(model)
    assert not same_weights(model.learn(15), before)


def test_check_algorithm_asks_a_team_with_messages_together():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "These agents exchange messages")
        report = check_algorithm(IPPO, {"policy_kwargs": TALK}, checks=["delayed rewards"], verbose=False)
    assert report.passed == ["delayed rewards"]


@each_of(MADDPG, IPPO)
def test_a_cost_limit_is_measured_with_the_messages_lost_that_training_loses(make_model):
    """Agent a always sees the same, so only a message from b could vary its deterministic action, which is its cost."""
    game = Game(
        team("a", "b"),
        length=2,
        observe=lambda game, agent: noise(game, agent) * (agent == "b"),
        inform=lambda game, agent: {"cost": 1 + float(game.actions.get("a", [0])[0])},
    )
    options = TALK | {"message_loss": 1.0}
    model = make_model(game, policy_kwargs=options, cost_limits={"cost": 100}, learning_rate=1e-12)
    for weight in model.policy.actor.parameters():
        weight.data.normal_(std=0.1)
    model.learn(400)
    with losing_messages():
        action = model.predict({"a": np.zeros(1), "b": np.zeros(1)}, deterministic=True)[0]["a"]
    assert measured_costs(model) == pytest.approx([2 * (1 + action[0])], abs=1e-5)
