"""Leagues and mixed teams learn from demonstrations."""

import numpy as np
import pytest

from sb3_marl import IDDPG, IPPO, League, MixedTeams
from sb3_marl.envs.contract import roster_of
from sb3_marl.imitation import GAILRewardWrapper, behavior_cloning
from sb3_marl.spaces.roster import ACTING
from sb3_marl.spaces.views import AgentView
from tests.games import UNIT, Game, team
from tests.helpers import ONE, act

QUICK = {"gradient_steps": 60, "batch_size": 4, "learning_rate": 0.01}


def steps(observation, action):
    return np.full((2, 1), observation), np.full((2, 1), action)


def test_each_side_of_mixed_teams_clones_its_own_agents():
    contest = MixedTeams({"a": (IDDPG, {"buffer_size": 9}), "b": IPPO, "c": IPPO}, Game(team("a", "b", "c")), seed=0)
    seen = dict.fromkeys("abc", ONE)
    before = act(contest, seen)
    assert behavior_cloning(contest, [{"a": steps(1, 0.5), "b": steps(1, -0.5)}], **QUICK) is contest
    after = act(contest, seen)
    assert [after["a"], after["b"]] == pytest.approx([0.5, -0.5], abs=0.05)
    assert after["c"] == before["c"]
    with pytest.raises(ValueError, match="Unknown agent 'd'"):
        behavior_cloning(contest, [{"d": steps(1, 0)}])


def test_a_model_that_plays_both_sides_of_a_league_clones_both():
    league = League(IPPO, Game(), share_sides=True, seed=0)
    behavior_cloning(league, [{"a": steps(1, 0.5), "b": steps(-1, -0.5)}], **QUICK)
    # Each agent is shown what only the other's expert has seen.
    assert list(act(league, {"a": -ONE, "b": ONE}).values()) == pytest.approx([-0.5, 0.5], abs=0.05)


def test_a_sides_steps_get_the_reward_that_they_have_in_the_whole_env():
    game = Game(team("a", "b") | team("c", "d", observed=UNIT))
    demos = [{"a": steps(1, 0.5), "b": steps(0, 0), "c": steps(-1, -0.5)}]
    env = GAILRewardWrapper(game, demos, env_reward_weight=0.5, seed=0)
    rng = np.random.default_rng(0)
    observation = {
        key: array if key == ACTING else rng.normal(size=array.shape).astype(np.float32)
        for key, array in env.reset().items()
    }
    actions, env_rewards = rng.uniform(-1, 1, (2, 1, 4)).astype(np.float32)
    view = AgentView.of_sides(roster_of(env), [("b", "c", "d")])
    relabel = env.relabel_for(view.roster, view.sides)
    own = relabel(view.observation(observation), view.actions(actions), view.by_agent(env_rewards))
    assert own == pytest.approx(env.relabel(observation, actions, env_rewards)[:, 1:])


@pytest.mark.parametrize(
    ("settings", "sides", "message"),
    [
        ({}, [("a",), ("b",)], "discriminator_groups='shared'"),
        ({"discriminators": "ensemble"}, [("a",)], "scores 'a', 'b' together"),
    ],
)
def test_a_reward_that_a_sides_steps_do_not_determine_is_refused(settings, sides, message):
    demos = [{"a": steps(1, 0.5), "b": steps(1, 0.5)}] * 2
    shared = GAILRewardWrapper(Game(), demos, discriminator_groups="shared")
    assert shared.discriminators == "ensemble"
    roster = AgentView.of_sides(roster_of(shared), sides).roster
    shared.relabel_for(roster, sides)
    assert shared.discriminators == "whole"
    with pytest.raises(ValueError, match=message):
        GAILRewardWrapper(Game(), demos, **settings).relabel_for(roster, sides)
