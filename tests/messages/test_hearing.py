"""Whose observation can change whose action."""

import io
import warnings
from functools import partial
from itertools import permutations

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from stable_baselines3.common.vec_env import VecFrameStack

from sb3_marl import (
    HAPPO,
    IPPO,
    MADDPG,
    MAPPO,
    League,
    evaluate_agents,
    load,
    losing_messages,
    make_vec_env,
    message_attention,
)
from sb3_marl.wrappers import FixedAgents
from tests.families import CASES, Masked, each_of
from tests.games import Game, noise, team
from tests.helpers import act
from tests.messages.games import SEEN, links_of, noisy, observations_of, robots, with_flags

TALK = {"message_size": 4}
CHAIN = {"b": "a", "c": "b"}


def links(model, observations):
    return links_of(partial(act, model), observations)


def reloaded(model):
    file = io.BytesIO()
    model.save(file)
    file.seek(0)
    return load(file)


def test_all_agents_hear_each_other_unless_muted(make_model):
    model = make_model(noisy("abc"), policy_kwargs=TALK)
    assert links(model, observations_of("abc")) == set(permutations("abc", 2))
    with losing_messages():
        assert not links(model, observations_of("abc"))


@pytest.mark.parametrize(("rounds", "further"), [(1, set()), (2, {("c", "a")})])
def test_news_travels_one_link_in_each_round(make_model, rounds, further):
    model = make_model(noisy("abc", with_flags(3)), policy_kwargs=TALK | {"message_rounds": rounds})
    assert links(model, observations_of("abc", CHAIN)) == {("b", "a"), ("c", "b")} | further


def test_flags_follow_possible_agents_where_unlike_agents_alternate(make_model):
    spaces = dict.fromkeys("abc", (with_flags(3), SEEN)) | {"b": (with_flags(3), Box(-2, 2, (1,)))}
    model = make_model(Game(spaces, observe=noise), policy_kwargs=TALK)
    for own in (model, reloaded(model)):
        assert links(own, observations_of("abc", CHAIN)) == {("b", "a"), ("c", "b")}


def test_under_a_frame_stack_the_latest_flags_count(make_model):
    def observe(game, agent):
        return {"own": np.float32([game.rng.random(), 1]), "neighbors": np.int8([game.t == 0] * 2)}

    env = VecFrameStack(make_vec_env(lambda: Game(team("a", "b", observed=with_flags(2)), observe=observe), 1), 2)
    model = make_model(env, policy_kwargs=TALK)
    assert message_attention(model, env.reset())["a"]["b"] > 0
    assert message_attention(model, env.step(np.zeros((1, 2)))[0])["a"]["b"] == 0


@pytest.mark.parametrize(
    "settings",
    [{"critic_scope": "role", "policy_kwargs": TALK}, {"policy_kwargs": TALK | {"message_groups": "by_role"}}],
)
def test_sides_within_one_model_do_not_hear_each_other(make_model, settings):
    agents = ["red_0", "blue_0", "red_1"]
    assert links(make_model(noisy(agents), **settings), observations_of(agents)) == {
        ("red_0", "red_1"),
        ("red_1", "red_0"),
    }


@pytest.mark.parametrize(
    ("observed", "problem"),
    [
        (Dict(own=SEEN, neighbours=MultiBinary(3)), "'neighbours', which would not limit whom it hears"),
        (Dict(radio=with_flags(3)), "'radio/neighbors', which would not limit whom it hears"),
        (Dict(own=SEEN, neighbors=Box(-1, 2, (3,))), r"Make it MultiBinary\(3\)"),
    ],
)
def test_flags_that_would_be_misread_are_refused(observed, problem):
    with pytest.raises(ValueError, match=problem):
        IPPO("MlpPolicy", noisy("abc", observed), policy_kwargs=TALK)


@pytest.mark.parametrize(
    ("build", "problem"),
    [
        (partial(MAPPO, "MlpPolicy", critic_scope="role", policy_kwargs=TALK), "No messages pass to or from 'scout_0'"),
        (partial(IPPO, "MlpPolicy", policy_kwargs=TALK | {"message_groups": "independent"}), "has no effect"),
        (partial(League, IPPO, sides="independent", policy_kwargs=TALK), "has no effect"),
    ],
)
def test_an_agent_that_can_hear_nobody_is_pointed_out(build, problem):
    with pytest.warns(UserWarning, match=problem):
        build(noisy(["scout_0", "worker_0", "worker_1"])).learn(1)


def test_a_league_names_a_missing_agent_by_the_envs_id():
    sides = {"even": ["robot_0", "robot_2"], "odd": ["robot_1", "robot_3"]}
    league = League(IPPO, noisy(robots(4)), sides=sides, share_sides=True, policy_kwargs=TALK)
    with pytest.warns(UserWarning, match="which lacks 'robot_1'"):
        league.predict(observations_of(["robot_0", "robot_2", "robot_3"]))


def test_a_call_for_some_agents_hears_only_those_and_says_so_once(make_model):
    model = make_model(noisy("abc", with_flags(3)), policy_kwargs=TALK)
    everyone = observations_of("abc", dict.fromkeys("abc", "abc"))
    two = {agent: everyone[agent] for agent in "ab"}
    with pytest.warns(UserWarning, match="hear only those in the same call, which lacks 'c'"):
        actions = act(model, two)
    np.testing.assert_allclose(actions["a"], act(model, observations_of("abc", {"a": "b"}))["a"], atol=1e-6)
    with warnings.catch_warnings(action="error"):
        act(model, two)


def test_attention_is_on_the_neighbors_alone(make_model):
    model = make_model(noisy("abc", with_flags(3)), policy_kwargs=TALK)
    attention = message_attention(model, observations_of("abc", CHAIN))
    assert {(one, other) for one in "abc" for other in "abc" if attention[one][other]} == {("b", "a"), ("c", "b")}


@pytest.fixture(scope="module")
def league():
    agents = ["red_0", "blue_0", "blue_1", "red_1"]
    settings = {"n_steps": 5, "batch_size": 5, "n_epochs": 1, "policy_kwargs": TALK | {"net_arch": [8]}}
    return agents, League(IPPO, noisy(agents, with_flags(4)), share_sides=True, seed=0, **settings).learn(20)


@pytest.mark.parametrize("pair", [("red_1", "red_0"), ("blue_1", "blue_0"), ("blue_0", "blue_1")])
def test_in_a_league_each_side_follows_its_own_flags_and_no_opponent_hears(league, pair):
    agents, model = league
    listener, speaker = pair
    opponents = [agent for agent in agents if agent[0] != listener[0]]
    assert not links(model, observations_of(agents, {listener: opponents}))
    observations = observations_of(agents, {listener: [speaker, *opponents]})
    assert links(model, observations) == {pair}

    def evaluated(observations):
        game = Game(team(*agents, observed=with_flags(4), action=SEEN), 1, lambda _, agent: observations[agent])
        evaluate_agents(model, game, 1, deterministic=True)
        return game.history[-1][1]

    assert links_of(evaluated, observations) == {pair}


def test_a_side_refuses_to_act_for_its_opponents_in_one_call():
    settings = {"policy_groups": "shared", "policy_kwargs": TALK, "n_steps": 8, "batch_size": 8}
    contest = League(IPPO, noisy(robots(4)), sides={"a": robots(4)[:2], "b": robots(4)[2:]}, **settings)
    with pytest.raises(ValueError, match="plays one side"):
        act(contest.model_for("robot_0")[0], observations_of(robots(4)))


@pytest.mark.parametrize("n_agents", [2, 7])
def test_a_fleet_of_another_size_follows_its_flags(make_model, n_agents):
    model = make_model(noisy(robots(3), with_flags(3)), policy_groups="shared", policy_kwargs=TALK).learn(20)
    fleet = robots(n_agents)
    observations = observations_of(fleet, {fleet[-1]: [fleet[0]]})
    assert links(model, dict(reversed(observations.items()))) == {(fleet[-1], fleet[0])}

    expected = act(model.learn(5), observations)[fleet[-1]]
    game = Game(team(*fleet, observed=with_flags(n_agents), action=SEEN), 1, lambda _, agent: observations[agent])
    evaluate_agents(model, game, 1)
    np.testing.assert_allclose(game.actions_of(fleet[-1])[-1], expected, atol=1e-6)
    with pytest.warns(UserWarning, match="built anew"):
        model.set_env(game)
    np.testing.assert_allclose(act(model, observations)[fleet[-1]], expected, atol=1e-6)


def test_all_of_a_larger_fleet_hear_each_other(make_model):
    model = make_model(noisy(robots(2)), "MlpLstmPolicy", TALK, policy_groups="shared")
    with warnings.catch_warnings(action="ignore"):  # Each call starts an episode.
        assert links(model, observations_of(robots(5))) == set(permutations(robots(5), 2))


def test_flags_of_a_fleet_whose_order_is_unknown_are_refused(make_model):
    model = make_model(noisy(["robot_1", "robot_0"], with_flags(2)), policy_groups="shared", policy_kwargs=TALK)
    with pytest.raises(ValueError, match="cannot tell whom 3 flags"):
        act(model, observations_of(robots(3), {}))


@each_of(MAPPO)
def test_a_message_reaches_the_choice_of_an_entity_and_a_hidden_one_stays_hidden(make_model):
    observed = Dict(own=SEEN, food=Box(-1, 1, (3, 2)), food_mask=MultiBinary(3))
    model = make_model(noisy("ab", observed, Dict(eat_food=Discrete(3))), "EntityPolicy", TALK)
    food = np.float32([[1, 0], [0, 1], [1, 1]])
    own = observations_of("ab")
    observations = {agent: {"own": own[agent], "food": food, "food_mask": np.int8([1, 1, 0])} for agent in "ab"}
    assert links_of(model.action_probabilities, observations) == {("a", "b"), ("b", "a")}
    moved = {agent: each | {"food": food * [[1], [1], [-1]]} for agent, each in observations.items()}
    np.testing.assert_array_equal(model.action_probabilities(moved)["a"], model.action_probabilities(observations)["a"])


@pytest.mark.parametrize(
    ("algorithm", "policy", "settings", "options"),
    [*CASES, (HAPPO, "MlpLstmPolicy", {}, {})],
    ids=lambda value: getattr(value, "__name__", value if isinstance(value, str) else ""),
)
def test_every_policy_trains_its_speakers_with_neighbors_deaths_and_losses(
    make_model, algorithm, policy, settings, options
):
    game = Masked(algorithm, policy)
    for agent, (observed, action) in game.spaces_by_agent.items():
        parts = observed.spaces if isinstance(observed, Dict) else {"own": observed}
        game.spaces_by_agent[agent] = Dict(parts | {"neighbors": MultiBinary(2)}), action
    model = make_model(game, policy, options | TALK | {"message_rounds": 2, "message_loss": 0.1}, **settings)
    speakers = {name: weight.clone() for name, weight in model.policy.actor.named_parameters() if "speakers" in name}
    model.learn(30)
    assert not any(model.policy.actor.get_parameter(name).equal(before) for name, before in speakers.items())


@pytest.mark.parametrize(
    ("observed", "options", "message"),
    [
        (with_flags(3), TALK, r"Make it MultiBinary\(2\)"),
        (Dict(neighbors=MultiBinary(2)), TALK, "observes only 'neighbors'"),
        (SEEN, {"message_rounds": 2}, "Set message_size too"),
        (SEEN, {"message_size": 0}, "message_size must be"),
        (SEEN, TALK | {"message_loss": 20}, "message_loss must be"),
    ],
)
def test_bad_settings_are_refused(observed, options, message):
    with pytest.raises(ValueError, match=message):
        MADDPG("MlpPolicy", noisy("ab", observed), policy_kwargs=options)


def test_opponents_in_a_plain_model_are_noticed(make_model):
    with pytest.warns(UserWarning, match="hear each other's messages, but they seem to be opponents"):
        IPPO("MlpPolicy", make_vec_env("batched/simple_adversary", 500), n_steps=20, policy_kwargs=TALK).learn(5000)
    zero_sum = noisy("ab", length=1, pay=lambda game, agent: 1.0 if agent == "a" else -1.0)
    with pytest.raises(ValueError, match="message_groups"), pytest.warns(UserWarning, match="add up to 0"):
        make_model(zero_sum, policy_kwargs=TALK, learning_starts=999).learn(300)
    make_model(zero_sum, policy_kwargs=TALK | {"message_groups": "shared"}, learning_starts=999).learn(300)


def evaluated_links(policy, agents):
    """The links while ``evaluate_agents`` plays these agents."""

    def evaluated(observations):
        game = Game(team(*agents, observed=SEEN, action=SEEN), 1, lambda _, agent: observations[agent])
        evaluate_agents(policy, game, 1)
        return game.history[-1][1]

    return links_of(evaluated, observations_of(agents))


def standing_still(observations):
    return dict.fromkeys(observations, np.zeros(2))


def test_one_sides_model_keeps_the_sides_apart_when_it_plays_both():
    agents = ["red_0", "blue_0", "blue_1", "red_1"]
    contest = League(IPPO, noisy(agents), share_sides=True, policy_kwargs=TALK, n_steps=8, batch_size=8)
    red, _ = contest.model_for("red_0")
    teammates = {(one, other) for one, other in permutations(agents, 2) if one[0] == other[0]}
    assert evaluated_links(red, agents) == teammates
    with pytest.raises(ValueError, match="unclear who hears whom"):
        evaluate_agents(contest, noisy([*agents, "red_2", "blue_2"]), 1)


def test_a_larger_side_stays_whole_beside_another_policy(make_model):
    model = make_model(noisy(robots(2)), policy_groups="shared", policy_kwargs=TALK)
    heard = evaluated_links({"robot_*": model, "rock": standing_still}, [*robots(3), "rock"])
    assert heard == set(permutations(robots(3), 2))


def test_a_side_that_several_policies_play_is_told_that_it_loses_messages(make_model):
    model = make_model(noisy("abc"), policy_kwargs=TALK)
    with pytest.warns(UserWarning, match="'a', 'b' will not hear 'c'"):
        assert evaluated_links({("a", "b"): model, "c": standing_still}, "abc") == {("a", "b"), ("b", "a")}


def test_muting_a_team_leaves_the_agents_that_are_part_of_its_env_talking(make_model):
    opponents = make_model(noisy("ab"), policy_kwargs=TALK)

    def opponents_actions(observations):
        game = Game(team(*"abc", observed=SEEN, action=SEEN), 1, lambda _, agent: observations[agent])
        with losing_messages():
            evaluate_agents(standing_still, FixedAgents(game, {("a", "b"): opponents}), 1)
        return game.history[-1][1]

    assert links_of(opponents_actions, observations_of("abc")) == {("a", "b"), ("b", "a")}
