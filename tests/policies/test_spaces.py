"""Observation and action spaces of every fixed-size kind."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Graph, MultiBinary, Sequence, Text

from sb3_marl import IDQN, MADDPG, MAPPO, MASAC
from sb3_marl.algorithms import ALGORITHMS
from sb3_marl.extend import OnPolicyLearner
from sb3_marl.noise import GaussianNoise
from sb3_marl.spaces.roster import Roster
from tests.families import action_for, each_family, each_of
from tests.games import LINE, UNIT, Game, noise, team
from tests.helpers import act, finite
from tests.samples import MENAGERIE


def spaces_for(algorithm):
    """Where the algorithm lacks continuous actions, it gets a discrete one with the same observation."""
    return {
        agent: pair
        if not algorithm.unsupported_reason(Roster({agent: pair}))
        else (pair[0], Dict(say=Discrete(2), bit=MultiBinary(1)))
        for agent, pair in MENAGERIE.items()
    }


@each_family
def test_unlike_agents_train_together_and_survive_a_checkpoint(make_model, algorithm, tmp_path):
    """Encoders know nothing of the family, so the families share the two between them."""
    policy = "MultiInputPolicy" if algorithm in (MADDPG, MAPPO) else "MlpPolicy"
    spaces = spaces_for(algorithm)
    game = Game(spaces, observe=noise, pay=lambda game, agent: int(game.t))
    model = make_model(game, policy).learn(18)
    assert finite(model)
    model.save(tmp_path / "model")
    observations = game.reset()[0]
    actions = act(model, observations)
    np.testing.assert_equal(act(algorithm.load(tmp_path / "model"), observations), actions)
    for agent, (_, space) in spaces.items():
        assert all(space.contains(action) for action in [*game.actions_of(agent), actions[agent]]), agent


@each_of(MADDPG, MASAC, MAPPO)
def test_warm_up_and_noise_cover_an_uneven_range(make_model):
    space = Box(np.float32([-2, 0]), np.float32([1, 5]))
    game = Game(team("a", action=space))
    replay = {"learning_starts": 100, "gradient_steps": 0, "action_noise": GaussianNoise(0.7)}
    make_model(game, learning_rate=0, replay=replay, rollout={"n_steps": 200}).learn(200)
    actions = np.array(game.actions_of("a"))
    assert all(space.contains(action) for action in actions)
    np.testing.assert_allclose(actions[:100].mean(0), [-0.5, 2.5], atol=0.4)
    for phase in (actions[:100], actions[100:]):
        np.testing.assert_allclose([phase.min(0), phase.max(0)], [space.low, space.high], atol=0.3)


@each_of(MADDPG, IDQN, MAPPO)
@pytest.mark.parametrize(
    ("spaces", "settings", "message"),
    [
        ({"b": (Text(5), UNIT)}, {}, "observation space of agent 'b' holds Text.*Encode it as"),
        ({"b": (Dict(g=Graph(UNIT, None)), Discrete(2))}, {}, "Agent 'b' observes a Sequence or a Graph.*EntityPolicy"),
        ({"b": (LINE, Sequence(UNIT))}, {}, "action space of agent 'b' holds Sequence"),
        ({"b": (UNIT, Discrete(2))}, {"policy_groups": "shared"}, "policy_groups makes 'a' and 'b' share.*'by_role'"),
        ({"b": (UNIT, Discrete(2))}, {"critic_groups": "shared"}, "critic_groups (makes 'a' and 'b' share|out)"),
        ({}, {"policy_groups": {"hunters": ["wolf_*"]}}, r"policy_groups\['hunters'\] names 'wolf_\*'.*no agent"),
        ({}, {"policy_groups": {"hunters": []}}, "names no agent"),
        ({}, {"policy_groups": {"x": ["a"], "y": ["*"]}}, "puts agent 'a' in both 'x' and 'y'"),
        ({}, {"policy_groups": "share"}, "Did you mean 'shared'"),
        ({}, {"critic_scope": {"c": "all"}}, "critic_scope (names 'c', which matches no agent|out)"),
        ({}, {"critic_scope": "state"}, "'state' for agent 'a', but the env has no state|critic_scope out"),
        ({}, {"policy": "CnnPolicy"}, "CnnPolicy needs images.*agent 'a'.*Use MlpPolicy"),
    ],
)
def test_refuses_before_training(make_model, algorithm, spaces, settings, message):
    game = Game(team("a", "b", action=action_for(algorithm)) | spaces)
    with pytest.raises(ValueError, match=message):
        make_model(game, **settings)
    assert not game.history


@each_of(*ALGORITHMS.values())
@pytest.mark.parametrize(
    "action", [UNIT, LINE, Dict(x=Box(0, np.inf, (1,)), y=Discrete(2))], ids=["box", "line", "half"]
)
def test_an_action_space_works_or_is_refused_with_algorithms_that_take_it(make_model, algorithm, action):
    game = Game(team("a", action=action_for(algorithm)) | team("b", action=action))
    if issubclass(algorithm, OnPolicyLearner) or (action is UNIT and not issubclass(algorithm, IDQN)):
        assert finite(make_model(game).learn(14))
        assert all(map(action.contains, game.actions_of("b")))
        return
    with pytest.raises(ValueError, match="gent 'b' (is unbounded.*finite low and high|has continuous)") as refusal:
        make_model(game)
    named = [other for other in ALGORITHMS.values() if other.algorithm_name in str(refusal.value)]
    assert named
    assert not any(other.unsupported_reason(Roster(game.spaces_by_agent)) for other in named)


def test_refuses_an_env_without_possible_agents(make_model):
    game = Game()
    del game.possible_agents
    with pytest.raises(ValueError, match="no possible_agents.*list every agent"):
        make_model(game)
