"""Stacked networks take the same steps as a plain loop."""

import copy

import numpy as np
import pytest
import torch as th
from gymnasium.spaces import Box
from torch import nn

from sb3_marl import MADDPG
from sb3_marl.networks.layers import StackedBatchNorm
from tests.games import Game, team
from tests.helpers.buffers import sample
from tests.learner.plain_loop import PlainTeam, plain_networks

WOLVES = team("wolf_0", "wolf_1", "wolf_2", "wolf_3", observed=Box(-9, 9, (3,)), action=Box(-1, 1, (2,)))
SHEEP = team("sheep_0", "sheep_1", observed=Box(-9, 9, (2,)), action=Box(0, 1, (1,)))


class Pasture(Game):
    def __init__(self):
        super().__init__(
            WOLVES | SHEEP,
            observe=lambda game, agent: game.rng.normal(size=game.observation_space(agent).shape),
            pay=lambda game, agent: game.rng.normal(),
            stays={"wolf_1": (0, 3), "sheep_1": (2, 9)},
        )

    def state(self):
        return self.rng.normal(size=4)


PAIRS = {"odd": ["wolf_1", "wolf_3"], "even": ["wolf_0", "wolf_2"]}
CASES = {
    "independent": {},
    "local": {"critic_scope": "self"},
    "by role": {"policy_groups": "by_role", "policy_kwargs": {"agent_index": True}},
    "by role, local": {"policy_groups": "by_role", "critic_scope": "self"},
    "pairs": {"policy_groups": PAIRS, "critic_scope": "role", "other_actions": "current"},
    "one pair": {"critic_groups": {"some": ["wolf_0", "wolf_3"]}, "policy_kwargs": {"layer_norm": True}},
    "mixed scopes": {"critic_scope": {"wolf_0": "self", "wolf_2": "state", "sheep_*": "role"}},
    "clipped": {"policy_groups": PAIRS, "max_grad_norm": 0.05},
    "clipped, by role": {"policy_groups": "by_role", "max_grad_norm": 0.05},
    "under the limit": {"policy_groups": "by_role", "max_grad_norm": 1000.0},
}


# SGD's step is the gradient itself, whose scale Adam would hide.
@pytest.mark.parametrize(("optimizer", "rate"), [(th.optim.SGD, 0.1), (th.optim.Adam, 0.003)], ids=["sgd", "adam"])
@pytest.mark.parametrize("settings", CASES.values(), ids=CASES)
def test_same_losses_and_steps(settings, optimizer, rate):
    options = {"net_arch": [8, 6], "optimizer_class": optimizer, "normalize_rewards": False}
    settings = {**settings, "policy_kwargs": options | settings.get("policy_kwargs", {})}
    model = MADDPG("MlpPolicy", Pasture(), rate, tau=0.3, buffer_size=30, seed=0, device="cpu", **settings).learn(30)
    policy, plain = model.policy, PlainTeam(model)
    policy.refresh_statistics()
    for _ in range(3):
        rng = copy.deepcopy(model.rng)
        losses = plain.update(sample(model, 32))
        model.rng = rng
        model.train(1, 32)
        logged = [model.logger.name_to_value[f"train/{k}_loss"] * len(plain.groups[k]) for k in ("critic", "actor")]
        np.testing.assert_allclose(logged, losses, rtol=1e-4, atol=1e-5)

    for stacked, kind, expected in [
        (policy.actor, "actor", plain.online),
        (policy.actor_target, "actor", plain.target),
        (policy.critic[0], "critic", plain.online),
        (policy.critic_target[0], "critic", plain.target),
    ]:
        for ours, theirs in zip(plain_networks(stacked, plain.groups[kind]), expected[kind], strict=True):
            th.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-3, atol=2e-5)


def test_batch_norm_equals_torchs_on_the_samples_that_are_present():
    th.manual_seed(0)
    inputs, acting = th.randn(2, 3, 10) * 2 + 1, (th.rand(2, 1, 10) < 0.7).float()
    stacked = StackedBatchNorm(2, 3)
    trained, evaluated = stacked(inputs, acting), stacked(inputs, None)
    for slot in range(2):
        plain, kept = nn.BatchNorm1d(3), acting[slot, 0] > 0
        th.testing.assert_close(trained[slot].T[kept], plain(inputs[slot].T[kept]))
        th.testing.assert_close(evaluated[slot].T, plain.eval()(inputs[slot].T))
