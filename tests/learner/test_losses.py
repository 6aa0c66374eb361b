"""Targets and losses against values worked out on paper."""

import pytest
import torch as th
from gymnasium.spaces import Dict, Discrete

from sb3_marl import MATD3
from sb3_marl.networks.heads import GREEDY, Head, smoothed
from sb3_marl.networks.losses import group_weights, td_loss, td_target, weighted
from sb3_marl.spaces.layouts import ActionLayout
from tests.games import UNIT
from tests.helpers.buffers import sample
from tests.helpers.networks import actor_losses, critic_losses, first_layer, td_targets
from tests.learner.on_paper import HALF, linear_team, per_agent, set_critic


def test_td_target():
    target = td_target(th.tensor([[1.0, 2.0]]), th.tensor([[0.9, 0.0]]), th.tensor([[10.0, 10.0]]))
    assert target.tolist() == [[10.0, 2.0]]


@pytest.mark.parametrize(("kind", "expected"), [("mse", [0.25, 9.0]), ("huber", [0.125, 2.5])])
def test_td_loss(kind, expected):
    assert td_loss(th.tensor([[1.5, -2.0]]), th.ones(1, 2), kind).tolist() == [expected]


def test_weights_average_within_a_group_and_skip_the_absent():
    acting = th.tensor([[1.0, 1.0], [1.0, 0.0], [0.0, 1.0], [0.0, 0.0]])
    expected = th.tensor([[1 / 3, 1 / 3], [1 / 3, 0], [0, 1], [0, 0]])
    th.testing.assert_close(group_weights(acting, th.tensor([0, 0, 1, 2])), expected)


@pytest.mark.parametrize("function", [weighted, td_loss, lambda a, b: td_target(a, a, b)])
def test_shapes_that_would_broadcast_are_refused(function):
    with pytest.raises(ValueError, match="Shapes must be equal"):
        function(th.ones(4, 1), th.ones(4))


@pytest.mark.parametrize(
    ("settings", "targets"),
    [
        ({}, [1 + 0.5 * 5, 2 + 0.5 * 6]),
        ({"terminal": True}, [1, 2]),
        ({"terminal": True, "replay_buffer_kwargs": {"bootstrap_terminal": True}}, [3.5, 5]),
        ({"target_clip": (3.75, 4.5)}, [3.75, 4.5]),
    ],
)
def test_critic_loss(settings, targets):
    """Q = (0, 2) and Q' = (5, 6)."""
    model, batch = linear_team(**settings)
    assert per_agent(critic_losses(model, batch)) == pytest.approx([targets[0] ** 2, (2 - targets[1]) ** 2], abs=1e-5)


def test_huber_critic_loss():
    model, batch = linear_team(critic_loss="huber")
    assert per_agent(critic_losses(model, batch)) == pytest.approx([3.5 - 0.5, 3 - 0.5])


def test_twin_critics_learn_from_each_agents_smaller_target():
    model, batch = linear_team(MATD3)
    set_critic(model.policy.critic_target[1], [[0.0, 0.0]] * 2, [[0.0, 0.0]] * 2, [2.0, 100.0])
    assert per_agent(critic_losses(model, batch)) == pytest.approx([2 * (1 + 0.5 * 2) ** 2, 2 * (5 - 2) ** 2])


@pytest.mark.parametrize(
    ("settings", "losses", "penalty_slope"),
    [
        ({}, [-(2 * 0.5 - 0.4), -(3 * 0.2 - 0.5 + 1)], 0),
        ({"other_actions": "current"}, [-(2 * 0.5 + 0.5), -(3 * 0.5 - 0.5 + 1)], 0),
        ({"preactivation_penalty": 2}, [-0.6 + 2 * HALF**2, -1.1 + 2 * HALF**2], 4 * HALF),
    ],
)
def test_each_actor_climbs_its_online_critic_through_its_own_action(settings, losses, penalty_slope):
    model, batch = linear_team(**settings)
    result = actor_losses(model, batch)
    assert per_agent(result) == pytest.approx(losses, abs=1e-6)
    (gradient,) = th.autograd.grad(result.sum(), first_layer(model.actor).bias)
    slope_of_tanh = 1 - 0.5**2
    assert gradient.flatten().tolist() == pytest.approx(
        [-2 * slope_of_tanh + penalty_slope, slope_of_tanh + penalty_slope]
    )


@pytest.mark.parametrize(("limit", "deviation"), [(0.5, 0.1), (0.05, 0.043)])
def test_td3_smooths_each_target_action_with_noise_of_its_own(limit, deviation):
    """With noises e, the targets are 3.5 + 2 e_a and 5 + e_b. A clip at sigma / 2 leaves 0.43 sigma."""
    model, _ = linear_team(MATD3, target_policy_noise=0.1, target_noise_clip=limit, seed=0)
    targets = td_targets(model, sample(model, 4000))
    noises = th.stack([(targets[0] - 3.5) / 2, targets[1] - 5])
    assert noises.mean(dim=1).tolist() == pytest.approx([0, 0], abs=0.006)
    assert noises.std(dim=1).tolist() == pytest.approx([deviation, deviation], rel=0.05)
    assert noises.abs().max() <= limit + 1e-5
    assert th.corrcoef(noises)[0, 1].abs() < 0.06


def test_smoothing_noise_is_clipped_and_spares_choices():
    layout = ActionLayout(Dict(move=UNIT, say=Discrete(2)))
    actions = th.tensor([[0.0, 1.0, 0.0], [0.9, 0.0, 1.0]])[..., None].expand(-1, -1, 5000)
    result = smoothed(layout, actions, 0.2, 0.5, th.Generator().manual_seed(0))
    assert result[0, 0].std().item() == pytest.approx(0.2, abs=0.01)
    assert (result[0, 0].min(), result[0, 0].max(), result[1, 0].max()) == (-0.5, 0.5, 1.0)
    assert th.equal(result[:, 1:], actions[:, 1:])


def test_gumbel_samples_follow_the_softmax_of_the_allowed_logits():
    layout, generator = ActionLayout(Discrete(3)), th.Generator().manual_seed(0)
    logits = th.tensor([1.0, 3.0, 50.0]).log().view(1, 3, 1).expand(-1, -1, 10_000)
    mask = th.tensor([True, True, False]).view(1, 3, 1)
    relaxed = Head().for_critics(layout, logits, mask, True, generator, relaxed=True)
    th.testing.assert_close(relaxed[:, :2].sum(1), th.ones(1, 10_000))
    for choices in (Head().sample(layout, logits, mask, generator, GREEDY), relaxed.argmax(1)):
        shares = choices.flatten().long().bincount(minlength=3) / 10_000
        assert shares.tolist() == pytest.approx([0.25, 0.75, 0], abs=0.015)
