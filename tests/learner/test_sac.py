"""MASAC's entropy terms, on paper and in a one-step game."""

import math
from functools import partial

import numpy as np
import pytest
import torch as th
from gymnasium.spaces import Dict, Discrete

from sb3_marl import ISAC, MASAC, make_vec_env
from sb3_marl.networks.heads import Distribution
from sb3_marl.spaces.layouts import ActionLayout
from tests.games import UNIT, Game, one_shot, team
from tests.helpers import ONE, capture_logs
from tests.helpers.buffers import sample
from tests.helpers.networks import automatic_entropy_target, critic_losses, first_layer, make_constant
from tests.learner.on_paper import per_agent


def test_the_squashed_entropy_is_torchs():
    outputs = th.tensor([0.7, -0.3]).view(1, 2, 1).expand(-1, -1, 50)
    actions, entropy = Distribution(ActionLayout(UNIT), outputs, None).squashed_sample(
        th.Generator().manual_seed(0), True
    )
    squashed = th.distributions.TransformedDistribution(
        th.distributions.Normal(0.7, math.exp(-0.3)), th.distributions.TanhTransform()
    )
    th.testing.assert_close(entropy[0], -squashed.log_prob(actions[0, 0]), atol=1e-3, rtol=1e-3)


def constant_team(**settings):
    """Both agents toss a fair coin, and are paid 1. The twins say (2, 5) and (3, 4); their targets ten times that."""
    plain = {"net_arch": [], "normalize_rewards": False}
    game = Game(team("a", "b", action=Discrete(2)), length=1)
    model = MASAC("MlpPolicy", game, gamma=0.5, buffer_size=1, policy_kwargs=plain, device="cpu", **settings).learn(1)
    first_layer(model.actor).weight.data.zero_()
    for critics, factor in ((model.critic, 1), (model.policy.critic_target, 10)):
        for critic, values in zip(critics, ([2.0, 5.0], [3.0, 4.0]), strict=True):
            make_constant(first_layer(critic), factor * th.tensor(values))
    return model, sample(model, 4)


def test_losses_on_paper():
    model, batch = constant_team(ent_coef="auto_3")
    model.policy.temperature.logarithm.data[1] = math.log(6)
    bonus = np.array([3, 6]) * math.log(2)
    targets = 1 + 0.5 * ([20, 40] + bonus)
    assert per_agent(critic_losses(model, batch)) == pytest.approx((targets - [2, 5]) ** 2 + (targets - [3, 4]) ** 2)
    losses, metrics = model.compute_actor_loss(batch, model.generator)
    entropy = metrics["entropy"]
    assert per_agent(losses) == pytest.approx(-([2, 4] + bonus))
    (slope,) = th.autograd.grad(
        model.compute_temperature_loss(batch, entropy).terms.sum(), model.policy.temperature.logarithm
    )
    assert slope.flatten().tolist() == pytest.approx([(1 - 0.4) * math.log(2)] * 2)


def test_the_automatic_target_counts_only_allowed_choices():
    game = Game(
        team("a", action=Dict(move=UNIT, say=Discrete(5))),
        inform=lambda game, agent: {"action_mask": np.int8([1, 1, 1, 0, 0])},
    )
    model = MASAC("MlpPolicy", game, buffer_size=1).learn(1)
    assert automatic_entropy_target(model, sample(model, 1).observations).item() == pytest.approx(
        -1 + 0.4 * math.log(3)
    )


@pytest.mark.parametrize(("action", "target"), [(UNIT, -0.5), (Discrete(4), 0.7)], ids=["continuous", "discrete"])
def test_the_temperature_holds_the_entropy_at_its_target(action, target):
    game = partial(one_shot, team("a", action=action), lambda game, agent: -np.square(game.actions["a"] - 0.2).sum())
    settings = {"learning_starts": 200, "batch_size": 128, "buffer_size": 999, "policy_kwargs": {"net_arch": [16]}}
    model = ISAC("MlpPolicy", make_vec_env(game, 4), 0.02, target_entropy=target, seed=0, **settings)
    logs = capture_logs(model)
    model.learn(1000, log_interval=1000)
    assert logs["train/entropy/a"] == pytest.approx(target, abs=0.25)
    assert model.predict({"a": ONE}, deterministic=True)[0]["a"] == pytest.approx(0.2, abs=0.21)


def test_a_bad_temperature_is_refused():
    with pytest.raises(ValueError, match="ent_coef must be a number, 'auto' or the like of 'auto_0.1', not 'auto0.1'"):
        MASAC("MlpPolicy", Game(), ent_coef="auto0.1")


def test_only_allowed_options_that_are_nearly_impossible_count_as_saturated():
    """With four options, the floor is ln(0.0025), or -5.99. The third lies 4.01 below it, and the fourth is masked."""
    layout = ISAC("MlpPolicy", Game(team("a", action=Discrete(4))), buffer_size=1).roster.blocks[0].action
    logits = th.tensor([math.log(0.5), math.log(0.5), -10.0, -50.0]).view(1, 4, 1)
    choice = Distribution(layout, logits, th.tensor([True, True, True, False]).view(1, 4, 1))
    assert choice.saturation(0.01).item() == pytest.approx((10 + math.log(0.0025)) ** 2, abs=1e-3)


@pytest.mark.parametrize(("settings", "saturates"), [({}, False), ({"saturation_penalty": 0}, True)])
def test_a_choice_does_not_saturate(settings, saturates):
    game = partial(one_shot, team("a", action=Discrete(2)), lambda game, agent: game.actions["a"])
    small = {"learning_starts": 40, "batch_size": 32, "buffer_size": 999, "policy_kwargs": {"net_arch": [16]}}
    model = ISAC("MlpPolicy", make_vec_env(game, 4), 0.05, ent_coef=0.01, seed=0, **small, **settings).learn(600)
    (logits,) = model.policy.actor(sample(model, 1).observations)
    assert (logits[0, 1] - logits[0, 0] > 8) == saturates
