"""An exported team that exchanges messages acts as its model does, together or agent by agent."""

import numpy as np
import pytest
from gymnasium.spaces import Dict, Discrete, Graph, GraphInstance, MultiBinary

from sb3_marl import IPPO, League, export_team, runtime
from sb3_marl.wrappers import FixedAgents
from tests.deployment.actors import shake
from tests.games import Game, team
from tests.helpers import ROOT, act, run_python
from tests.messages.games import SEEN, links_of, noisy, observations_of, robots, with_flags

SMALL = {"policy_groups": "shared", "n_steps": 4, "batch_size": 4, "n_epochs": 1, "seed": 0}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    options = {"net_arch": [6], "lstm_hidden_size": 4, "message_size": 3, "message_rounds": 2}
    model = IPPO("MlpLstmPolicy", noisy(robots(3), with_flags(3)), policy_kwargs=options, **SMALL).learn(8)
    shake(model)
    return model, runtime.load(export_team(model, tmp_path_factory.mktemp("team")))


def random_step(n_agents, seed):
    rng = np.random.default_rng(seed)
    agents = robots(n_agents)
    return observations_of(agents, {one: [other for other in agents if rng.random() < 0.6] for one in agents}, seed)


@pytest.mark.parametrize("n_agents", [3, 6])
def test_together_or_apart_the_agents_act_as_the_model(fleet, n_agents):
    model, exported = fleet
    agents = robots(n_agents)
    state = exported_state = None
    own_states = dict.fromkeys(agents)
    for step in range(3):
        observations = random_step(n_agents, step)
        expected, state = model.predict(observations, state, deterministic=True)
        together, exported_state = exported.predict(observations, exported_state, deterministic=True)
        received = []
        for _ in range(2):
            received.append({one: exported.speak(one, observations[one], received, own_states[one]) for one in agents})
        for agent in agents:
            alone, own_states[agent] = exported.act(agent, observations[agent], received, own_states[agent], True)
            np.testing.assert_allclose([together[agent], alone], [expected[agent]] * 2, atol=1e-5)


def test_flags_beside_an_action_mask_limit_who_is_heard(tmp_path):
    observed = Dict(observation=with_flags(3), action_mask=MultiBinary(2))
    action = Dict(push=SEEN, pick=Discrete(2))

    def masked(observations):
        return {agent: {"observation": own, "action_mask": np.int8([1, 1])} for agent, own in observations.items()}

    model = IPPO("MlpPolicy", noisy(robots(3), observed, action), policy_kwargs={"message_size": 3}, **SMALL)
    for served in (model, runtime.load(export_team(model, tmp_path / "team"))):

        def pushes(observations, served=served):
            actions, _ = served.predict(masked(observations), deterministic=True)
            return {agent: own["push"] for agent, own in actions.items()}

        for n_agents in (3, 5):
            observations = observations_of(robots(n_agents), {"robot_0": ["robot_2"]})
            assert links_of(pushes, observations) == {("robot_0", "robot_2")}


def test_a_damaged_message_from_out_of_range_is_ignored(fleet):
    _, exported = fleet
    alone = observations_of(robots(3), {})["robot_0"]
    actions = [
        exported.act("robot_0", alone, [heard] * 2, deterministic=True)[0] for heard in ({}, {"robot_1": [np.nan] * 3})
    ]
    np.testing.assert_equal(*actions)
    with pytest.raises(ValueError, match="Pass a list"):
        exported.act("robot_0", alone, None)


def test_a_lost_message_is_as_no_link(fleet):
    model, exported = fleet
    everyone = observations_of(robots(3), {"robot_0": robots(3)})
    action, _ = exported.act("robot_0", everyone["robot_0"], [{}, {}], deterministic=True)
    np.testing.assert_allclose(action, act(model, observations_of(robots(3), {}))["robot_0"], atol=1e-5)
    with pytest.warns(UserWarning, match="use speak and act"):
        exported.predict({"robot_0": everyone["robot_0"]})


@pytest.mark.parametrize(
    ("received", "problem"),
    [
        ([{"robot_1": np.full(3, np.nan)}, {}], "message of agent 'robot_1' is damaged"),
        ([{"robot_1": np.zeros(4)}, {}], "message of agent 'robot_1' is damaged"),
        ([{"stranger": np.zeros(3)}, {}], "Unknown agent 'stranger'"),
        ([{"robot_3": np.zeros(3)}, {}], "which of the 3 flags"),
        ({"robot_1": np.zeros(3)}, "message_rounds=2"),
    ],
)
def test_bad_messages_never_become_an_action(fleet, received, problem):
    with pytest.raises(ValueError, match=problem):
        fleet[1].act("robot_0", random_step(3, 0)["robot_0"], received)


def test_the_sides_of_a_league_share_a_network_and_no_message(tmp_path):
    agents = ["red_0", "blue_0", "blue_1", "red_1"]
    options = {"net_arch": [6], "message_size": 3, "agent_index": True}
    league = League(IPPO, noisy(agents), share_sides=True, policy_kwargs=options, **SMALL)
    exported = runtime.load(export_team(league, tmp_path / "team"))
    observations = observations_of(agents)
    heard = links_of(lambda seen: act(exported, seen), observations)
    assert heard == {(one, other) for one in agents for other in agents if one != other and one[0] == other[0]}
    expected = act(league, observations)
    messages = {agent: exported.speak(agent, observations[agent]) for agent in agents}
    for agent in agents:
        action, _ = exported.act(agent, observations[agent], messages, deterministic=True)
        np.testing.assert_allclose(action, expected[agent], atol=1e-6)


def test_picks_of_nodes_follow_messages_as_in_the_model(tmp_path):
    def observe(game, agent):
        nodes = game.rng.uniform(-1, 1, (game.rng.integers(2, 4), 2)).astype(np.float32)
        return {"food": GraphInstance(nodes, None, np.array([[0, 1]])), "neighbors": np.ones(2, np.int8)}

    observed = Dict(food=Graph(SEEN, None), neighbors=MultiBinary(2))
    game = Game(team(*robots(2), observed=observed, action=Dict(eat_food=Discrete(3))), observe=observe)
    options = {"message_size": 2, "embedding_size": 4, "graph_layers": 1}
    model = IPPO("EntityPolicy", game, policy_kwargs=options, **SMALL)
    shake(model)
    exported = runtime.load(export_team(model, tmp_path / "team"))
    for seed in range(20):
        observations, _ = game.reset(seed)
        expected = act(model, observations)
        assert act(exported, observations) == expected
        received = {"robot_1": exported.speak("robot_1", observations["robot_1"])}
        assert exported.act("robot_0", observations["robot_0"], received, None, True)[0] == expected["robot_0"]

    larger = {"food": GraphInstance(np.ones((5, 2), np.float32), None, None), "neighbors": np.ones(3, np.int8)}
    assert len(model.action_probabilities(dict.fromkeys(robots(3), larger))["robot_2"]) >= 5


def test_one_exported_side_neither_hears_nor_plays_its_opponents(tmp_path):
    env = FixedAgents(noisy(robots(3)), {"robot_2": "random"})
    model = IPPO("MlpPolicy", env, policy_kwargs={"net_arch": [6], "message_size": 3}, **SMALL)
    exported = runtime.load(export_team(model, tmp_path / "team"))
    observations = observations_of(robots(3))
    alone, overhearing = (
        exported.act("robot_0", observations["robot_0"], received, deterministic=True)[0]
        for received in ({}, {"robot_2": np.ones(3)})
    )
    np.testing.assert_array_equal(overhearing, alone)
    with pytest.raises(ValueError, match="This team is one side"):
        exported.predict(observations)


def test_the_example_scores_the_same_with_each_agent_in_a_process_of_its_own(tmp_path):
    printed = run_python(ROOT / "examples/talking_processes.py", "--episodes", "2", cwd=tmp_path)
    together, apart = (line.split(": ")[1] for line in printed.splitlines())
    assert together == apart
