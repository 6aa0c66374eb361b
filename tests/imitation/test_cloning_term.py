"""Under GAIL, untrained actors start as clones, and cloning stays in their loss."""

import numpy as np
import pytest
import torch as th

from sb3_marl import HAPPO, IDDPG, IPPO, MADDPG, MAPPO, MixedTeams, make_vec_env, recommend
from sb3_marl.imitation import GAILRewardWrapper, behavior_cloning
from tests.families import action_for, each_family, each_of
from tests.games import Game, team
from tests.helpers import ONE, act, same_weights
from tests.helpers.backends import n_graphs, without_kernels
from tests.helpers.imitation import cloning_term, gail_steps

SMALL = {"buffer_size": 200, "learning_starts": 20, "batch_size": 16, "seed": 0, "device": "cpu"}
TINY = {"net_arch": [4], "batch_size": 4, "buffer_size": 100, "steps_per_update": 1000}


def demos(**actions):
    return [{agent: (np.ones((4, 1)), np.full((4, 1), action)) for agent, action in actions.items()}]


def wrapped(game=Game, **settings):
    return GAILRewardWrapper(game(), demos(a=0.5, b=-0.5), **TINY | {"cloning_steps": 60} | settings)


def actions(model):
    return [float(np.ravel(action)[0]) for action in act(model, {"a": ONE, "b": ONE}).values()]


def test_the_term_on_paper():
    """Agent b has no demonstrations, and the weight has fallen to a half of 8."""
    settings = {"cloning_steps": 0, "cloning_weight": lambda remaining: 8 * remaining, "schedule_steps": 20}
    model = MADDPG("MlpPolicy", GAILRewardWrapper(Game(), demos(a=0.5), **TINY, **settings), **SMALL).learn(10)
    term = cloning_term(model)
    expected = [4 * (actions(model)[0] - 0.5) ** 2, 0]
    assert term.losses(term.sample(8)).sum(1).tolist() == pytest.approx(expected, abs=1e-5)


def test_the_default_weight_falls_with_what_the_clone_cannot_fit_and_is_saved(tmp_path):
    """The expert takes 0.2 and -0.2 at one observation, which leaves a loss of 0.04, and a weight of 100 / 21."""

    def noisy_expert():
        shown = [{"a": (np.ones(2), np.float32([0.2, -0.2]))}]
        return GAILRewardWrapper(Game(team("a")), shown, **TINY, cloning_steps=60)

    model = MADDPG("MlpPolicy", noisy_expert(), **SMALL).learn(1)
    model.save(tmp_path / "model")
    for own in (model, MADDPG.load(tmp_path / "model", noisy_expert()).learn(1)):
        assert cloning_term(own).sample(1).weight == pytest.approx(100 / 21, rel=0.05)


def test_untrained_actors_start_as_clones_and_still_warm_up_at_random():
    game = Game()
    model = MADDPG("MlpPolicy", wrapped(lambda: game), **SMALL).learn(10)
    assert actions(model) == pytest.approx([0.5, -0.5], abs=0.05)
    assert same_weights(model.actor.state_dict(), model.policy.actor_target.state_dict())
    assert np.std(game.actions_of("a")) > 0.3


def test_without_the_term_a_clone_waits_for_its_critics():
    model = MADDPG("MlpPolicy", wrapped(cloning_weight=0), **SMALL).learn(200)
    assert actions(model) == pytest.approx([0.5, -0.5], abs=0.05)


def test_each_side_of_a_contest_starts_as_a_clone():
    contest = MixedTeams({"a": (IDDPG, {"buffer_size": 9}), "b": IPPO}, wrapped(), seed=0)
    with pytest.warns(UserWarning, match="Nothing has been learned"):
        contest.learn(2)
    assert actions(contest) == pytest.approx([0.5, -0.5], abs=0.05)


@pytest.mark.parametrize("source", ["file", "weights", "cloning", "learning"])
def test_actors_that_are_not_new_are_never_overwritten_by_a_cloning(source, tmp_path):
    model = MADDPG("MlpPolicy", Game(), **SMALL)
    if source == "file":
        model.save(tmp_path / "model", exclude=["critic"])
        model = MADDPG.load(tmp_path / "model")
    elif source == "weights":
        model.policy.load_state_dict(MADDPG("MlpPolicy", Game(), **SMALL | {"seed": 1}).policy.state_dict())
    elif source == "cloning":
        behavior_cloning(model, demos(a=-0.5), gradient_steps=5)
    else:
        model.learn(40)
    before = actions(model)
    model.set_env(wrapped())
    assert actions(model.learn(1)) == before


def follows_the_experts(make_model, algorithm, policy="MlpPolicy", **settings):
    """The env pays for the opposite of what the experts do, and far more than the discriminators do."""
    spaces = team("a", "b", action=action_for(algorithm))
    game = Game(spaces, length=1, pay=lambda game, agent: -100 * float(game.actions[agent][0]))
    env = GAILRewardWrapper(game, demos(a=1, b=1), **TINY, cloning_steps=0, env_reward_weight=1, **settings)
    return min(actions(make_model(env, policy=policy, learning_rate=0.01).learn(160))) > 0.5


@each_family
def test_the_term_holds_the_actors_to_the_demonstrations(make_model, algorithm):
    assert follows_the_experts(make_model, algorithm, cloning_weight=100)


@each_of(MADDPG, MAPPO, HAPPO)
def test_the_term_reaches_an_lstm(make_model, algorithm):
    assert follows_the_experts(make_model, algorithm, "MlpLstmPolicy", cloning_weight=100)


@each_of(MADDPG, MAPPO)
def test_by_default_a_team_that_gets_the_envs_reward_may_depart_from_its_experts(make_model, algorithm):
    assert not follows_the_experts(make_model, algorithm)


@each_of(MADDPG, HAPPO)
def test_a_compiled_update_follows_the_terms_batches_and_its_schedule(make_model):
    def learned(compile):
        shown = [{agent: (np.arange(4.0), np.linspace(-1, 1, 4)) for agent in "ab"}]
        settings = {"cloning_steps": 0, "cloning_weight": lambda remaining: remaining, "schedule_steps": 40}
        return make_model(GAILRewardWrapper(Game(), shown, **TINY, **settings), batch_size=6, compile=compile).learn(36)

    with without_kernels():
        eager, compiled = learned(False), learned(True)
    assert 0 < n_graphs(compiled) <= 6
    assert actions(compiled) == pytest.approx(actions(eager), abs=1e-3)


def test_an_lstm_is_told_where_the_experts_episodes_start():
    shown = [{"a": (np.arange(3.0), np.zeros(3))}] * 2
    policy_kwargs = {"normalize_observations": False}
    env = GAILRewardWrapper(Game(team("a")), shown, **TINY, cloning_steps=0)
    model = MADDPG("MlpLstmPolicy", env, sequence_length=4, policy_kwargs=policy_kwargs, **SMALL).learn(1)
    observations = cloning_term(model).sample(32).observations
    clocks = observations.vectors[0].reshape(4, 8)
    assert th.equal(clocks[1:], (clocks[:-1] + 1) % 3)
    assert th.equal(observations.sequence.starts[0], clocks == 0)


def test_the_term_ends_with_the_wrapper():
    model = MADDPG("MlpPolicy", wrapped(cloning_steps=0), **SMALL).learn(1)
    assert cloning_term(model) is not None
    model.set_env(Game())
    assert cloning_term(model.learn(1)) is None


def test_a_clone_acts_the_same_after_its_first_steps_have_shown_it_wider_observations():
    shown = [{"a": (np.float32([-1, 1]), np.float32([-0.5, 0.5]))}]
    game = Game(team("a"), observe=lambda game, agent: 10 * game.rng.choice([-1, 1]) * ONE)
    model = behavior_cloning(MADDPG("MlpPolicy", game, **SMALL), shown, gradient_steps=100, batch_size=8)
    assert act(model.learn(40), {"a": ONE})["a"] == pytest.approx(0.5, abs=0.05)


def test_recommend_goes_by_the_learned_reward_and_leaves_the_discriminators_alone():
    """The env's own reward is always 0, which would call for PPO and an exploration bonus."""
    env = GAILRewardWrapper(make_vec_env(lambda: Game(pay=lambda game, agent: 0.0), 4), demos(a=0.5, b=-0.5))
    assert recommend(env.venv).algo == "mappo"
    assert recommend(env).algo == "maddpg"
    assert gail_steps(env) == 0
