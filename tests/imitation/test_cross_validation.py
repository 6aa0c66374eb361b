"""The discriminators of pairs, and the weights that held-out episodes give them."""

import math

import numpy as np
import pytest
import torch as th
from gymnasium.spaces import Box

from sb3_marl import IDDPG, make_vec_env
from sb3_marl.imitation import GAILRewardWrapper
from tests.games import LINE, UNIT, Game
from tests.helpers.imitation import NO_CLONING, expert_fold, gail_trainer, learner_actions
from tests.imitation.verdicts import NEUTRAL


def vectors(width):
    return Box(-np.inf, np.inf, (width,))


def standard_steps(width):
    """Each feature has the mean 0 and the deviation 1, so standardising leaves an observation as it is."""
    return np.float32([[1] * width, [-1] * width]), np.zeros(2)


def pairs_only(game, demos):
    env = GAILRewardWrapper(game, demos, discriminators="ensemble")
    gail_trainer(env).whole_weights.weight.data.zero_()
    return env, gail_trainer(env)


def pair_neighbours(env):
    for fold in gail_trainer(env).pairs:
        fold[0].features[0] = th.arange(fold[0].n_pairs)[:, None] + th.tensor([0, 1])


def first_logits(env, n_agents):
    env.reset()
    return (env.step(np.zeros((1, n_agents)))[3][0]["agent_rewards"] + NEUTRAL).tolist()


def test_the_reward_on_paper():
    game = Game({"a": (vectors(3), UNIT)}, observe=lambda game, agent: np.float32([2.4, 3.2, 0]))
    env, trainer = pairs_only(game, [{"a": standard_steps(3)}])
    pair_neighbours(env)
    # Each peak lies at 0. In widths of 0.8, the pairs are 5 and 4 away from it.
    trainer.pairs[0][0].heights.data[0, :, 0] = th.tensor([100.0, 10.0])
    trainer.pairs[1][0].bias.data[0, :, 0] = th.tensor([1.0, 3.0])
    trainer.pair_weights.weight.data[0, :, 0] = th.tensor([2.0, 0.5])
    trainer.pair_weights.bias.data[...] = -1
    expected = 2 * (100 * math.exp(-5) + 1) / 2 + 0.5 * (10 * math.exp(-4) + 3) / 2 - 1
    assert first_logits(env, 1) == pytest.approx([expected], abs=1e-3)


def test_a_team_pair_pays_everyone_for_the_nearest_peer():
    """Agent c is nearer still, but has no demonstrations, so the experts' side could not have counted it."""
    seen = {"a": [2.4, 3.2], "b": [0, 1.6], "c": [0, 0]}
    game = Game(dict.fromkeys(seen, (vectors(2), UNIT)), observe=lambda game, agent: np.float32(seen[agent]))
    env, trainer = pairs_only(game, [dict.fromkeys("ab", standard_steps(2))])
    for _, team_pairs in trainer.pairs:
        team_pairs.heights.data[...] = 10
    assert first_logits(env, 3)[:2] == pytest.approx([0.3 * 10 * math.exp(-2)] * 2, abs=1e-3)


def test_the_weights_joint_logit_and_penalty_on_paper():
    """Two peers have an own and a team member each, all with the weight 0.3. Only b's second step is masked out."""
    game = Game(dict.fromkeys("ab", (vectors(2), UNIT)))
    weights = pairs_only(game, [dict.fromkeys("ab", standard_steps(2))] * 4)[1].pair_weights
    logits = th.tensor([[[1.0, 3], [10, 20]], [[2, 100], [10, 20]]])
    mask = th.tensor([[1.0, 1], [1, 0]])
    assert weights.joint_logits(logits, mask)[0].tolist() == pytest.approx([0.3 * 13, 0.3 * 23])
    # For agent a, the deviations are 1 (its own), 0 (b's) and 5 (the team's).
    lasso = 0.4 / math.sqrt(4) * (0.3 / math.sqrt(2) + 1.5)
    assert weights.penalty(logits, mask)[0].item() == pytest.approx(lasso + 0.05 * (0.3**2 + 1.5**2))


def test_peers_are_drawn_from_one_timestep_and_agents_with_other_lengths_are_no_peers():
    def experts(b_length):
        episode = {"a": (np.ones(4), np.arange(4) / 4), "b": (np.ones(b_length), np.arange(b_length) / 4)}
        return gail_trainer(GAILRewardWrapper(Game(dict.fromkeys("ab", (LINE, UNIT))), [episode] * 2)).experts

    actions = experts(4).sample(50, np.random.default_rng(0), fold=0)["actions"]
    assert {tuple(row) for row in actions.tolist()} == {(step / 4, step / 4) for step in range(4)}
    assert experts(4).has_peers.tolist() == [True, True]
    assert experts(3).has_peers.tolist() == [False, False]


def test_folds_take_whole_episodes_in_turn_and_share_a_lone_one():
    def episode(*actions):
        return {"a": (np.ones(len(actions)), np.float32(actions))}

    game = Game({"a": (LINE, UNIT)})
    env = GAILRewardWrapper(game, [episode(0, 0.25), {}, episode(0.5, 0.75), episode(1, -1)])
    assert [expert_fold(env, fold) for fold in (0, 1)] == [{0, 0.25, 1, -1}, {0.5, 0.75}]
    env = GAILRewardWrapper(game, [episode(0, 0.25)])
    assert [expert_fold(env, fold) for fold in (0, 1)] == [{0, 0.25}, {0, 0.25}]


def test_features_that_only_tell_the_demonstrated_episodes_apart_lose_their_weight():
    """Experts keep features 0 and 1 near 0. Features 2 and 3 are the layout, which lasts for an episode."""
    rng = np.random.default_rng(0)
    layouts = [(1, 1), (-1, -1), (1, 1.2), (-1, -1.2)]
    errors = rng.normal(size=(4, 20, 2)) * np.geomspace(1.5, 0.01, 20)[:, None]
    demos = [{"a": (np.c_[own, [layout] * 20], np.zeros(20))} for own, layout in zip(errors, layouts, strict=True)]

    def game():
        return Game({"a": (vectors(4), UNIT)}, observe=lambda game, agent: rng.normal(size=4).astype(np.float32))

    env = GAILRewardWrapper(make_vec_env(game, 16), demos, discriminators="ensemble", learning_rate=0.003, seed=0)
    pair_neighbours(env)
    env.reset()
    for _ in range(120):
        env.step(np.zeros((16, 1)))
    trainer = gail_trainer(env)
    heights = sum(fold[0].heights for fold in trainer.pairs) / 2
    skill, _, layout = (trainer.pair_weights.weight * heights).flatten().tolist()
    assert skill > 0.5
    assert 0 <= layout < 0.05 * skill


def test_the_learners_first_steps_outlast_the_buffer_and_fill_most_of_the_pairs_batches():
    settings = {"discriminators": "ensemble", "buffer_size": 100, "steps_per_update": 1000}
    env = GAILRewardWrapper(Game({"a": (LINE, UNIT)}), [{"a": ([1], [0])}], **settings)
    env.reset()
    for step in range(130):
        env.step(np.full((1, 1), step / 256))
    steps = 256 * learner_actions(env, 10_000)
    assert set(steps.tolist()) == {0, 1, *range(32, 130)}
    # Four in five are drawn from the first two steps, and those are also a fiftieth of the rest.
    assert np.mean(steps < 2) == pytest.approx(0.804, abs=0.01)


@pytest.mark.parametrize(("width", "n_episodes", "kind"), [(128, 2, "ensemble"), (129, 2, "whole"), (1, 1, "whole")])
def test_auto_takes_the_ensemble_if_there_are_pairs_and_an_episode_to_hold_out(width, n_episodes, kind):
    demos = [{"a": standard_steps(width)}] * n_episodes
    assert GAILRewardWrapper(Game({"a": (vectors(width), UNIT)}), demos, buffer_size=8).discriminators == kind


@pytest.mark.parametrize("order", [[0, 1, 2, 3, 4], [0, 2, 4, 1, 3], [4, 3, 0, 2, 1]])
def test_features_that_come_to_rest_together_are_paired_wherever_they_lie(order):
    """Features 0 and 1 are one offset, 2 and 3 are another, and 4 is constant."""
    rng = np.random.default_rng(0)
    distances = rng.choice([0.01, 1], size=(300, 2)).repeat(2, axis=1)
    observations = np.c_[rng.normal(size=(300, 4)) * distances, np.ones(300)]

    def pairs(order):
        demos = [{"a": (observations[:, order], np.zeros(300))}] * 2
        trainer = gail_trainer(GAILRewardWrapper(Game({"a": (vectors(5), UNIT)}), demos, buffer_size=8))
        return {frozenset(np.take(order, pair)) for pair in trainer.pairs[0][0].features[0].tolist()}

    assert pairs(order) == pairs(range(5)) > {frozenset({0, 1}), frozenset({2, 3})}


def test_a_pair_never_rewards_leaving_where_the_experts_are():
    """The learner stays at the experts' mean, so a pit there would tell the two apart."""
    game = Game({"a": (vectors(2), UNIT)}, observe=lambda game, agent: np.zeros(2, np.float32))
    env = GAILRewardWrapper(game, [{"a": standard_steps(2)}] * 2, steps_per_update=1, batch_size=8, seed=0)
    env.reset()
    for _ in range(4):
        env.step(np.zeros((1, 1)))
    assert min(pairs[0].heights.min() for pairs in gail_trainer(env).pairs) == 0


def test_a_run_keeps_its_kind_when_a_new_wrapper_would_choose_the_other(tmp_path):
    def wrapped(**settings):
        return GAILRewardWrapper(Game({"a": (LINE, UNIT)}), [{"a": ([1, 1], [0, 0])}] * 2, **settings, **NO_CLONING)

    IDDPG("MlpPolicy", wrapped(discriminators="whole"), buffer_size=100).learn(20).save(tmp_path / "model")
    env = wrapped()
    IDDPG.load(tmp_path / "model", env)
    assert env.discriminators == "whole"


@pytest.mark.filterwarnings("error")
def test_a_run_keeps_the_settings_that_the_caller_leaves_open_and_its_first_steps(tmp_path):
    def wrapped(**settings):
        demos = [{"a": ([value] * 2, [0, 0])} for value in (0, 1)]
        return GAILRewardWrapper(Game({"a": (LINE, UNIT)}), demos, buffer_size=200, **settings, **NO_CLONING)

    env = wrapped(reward="positive", steps_per_update=5)
    model = IDDPG("MlpPolicy", env, buffer_size=100).learn(20)
    first_actions = gail_trainer(env).recent.arrays["actions"][:4].tolist()
    for _ in range(2):
        model.save(tmp_path / "model")
        env = wrapped()
        model = IDDPG.load(tmp_path / "model", env).learn(8, reset_num_timesteps=False)
    assert gail_trainer(env).recent.arrays["actions"][:4].tolist() == first_actions


def test_the_demonstrations_count_once_for_each_episode_with_steps_and_more_for_a_long_one():
    demos = [{"a": (np.ones(length), np.zeros(length))} for length in (3, 50)]
    env = GAILRewardWrapper(Game({"a": (LINE, UNIT)}), [*demos, {}, {}])
    assert gail_trainer(env).experts.n_independent == 3
