"""Credit in games whose contributions are known."""

import numpy as np
import pytest
import torch as th
from gymnasium.spaces import Discrete

from sb3_marl import CounterfactualMADDPG, make_vec_env
from sb3_marl.tasks import BatchedTask, Role
from tests.games import LINE, UNIT
from tests.helpers import ONE, act, capture_logs
from tests.helpers.networks import actor_losses, first_layer, make_constant
from tests.learner.on_paper import HALF, linear_team, per_agent


class Effort(BatchedTask):
    """All are paid ``3 a_0 + a_1``. The worst action is -1, so the credits are ``3 (a_0 + 1)``, ``a_1 + 1`` and 0."""

    def __init__(self, n_envs):
        super().__init__(n_envs, {"agent": Role(3, LINE, UNIT)}, max_cycles=1)

    def restart(self, copies):
        pass

    def observe(self):
        return {"agent": np.ones((self.num_envs, 3, 1))}

    def advance(self, actions):
        return {"agent": actions["agent"][..., 0] @ [[3.0], [1.0], [0.0]]}

    def terminated(self):
        return {"agent": np.ones((self.num_envs, 1), bool)}


class TwoPaths(BatchedTask):
    """Action 0 leads to a choice between +1 and -10, and action 1 to a sure +10."""

    def __init__(self, n_envs):
        super().__init__(n_envs, {"agent": Role(1, Discrete(4), Discrete(2))}, max_cycles=2)
        self.place = np.zeros((n_envs, 1), int)

    def restart(self, copies):
        self.place[copies] = 0

    def observe(self):
        return {"agent": self.place}

    def advance(self, actions):
        paid = np.array([[0, 0], [1, -10], [10, 10]])[self.place, actions["agent"]]
        self.place[:] = np.where(self.place == 0, 1 + actions["agent"], 3)
        return {"agent": paid}

    def terminated(self):
        return {"agent": self.place == 3}


def trained(task, seed, updates):
    model = CounterfactualMADDPG(
        "MlpPolicy",
        make_vec_env(task, 16),
        lambda remaining: min(0.02, 0.1 * remaining),
        actor_learning_rate=0.01,
        learning_starts=2048,
        buffer_size=10_000,
        batch_size=128,
        tau=0.2,
        n_steps=1,
        policy_kwargs={"net_arch": [32]},
        seed=seed,
        device="cpu",
    )
    return model.learn(2048 + 4 * updates, log_interval=None)


def credits(model, effort):
    return list(model.credit(dict.fromkeys(model.agents, ONE), dict.fromkeys(model.agents, effort * ONE)).values())


def test_recovers_known_contributions_and_logs_them():
    model = trained(Effort, 0, 200)
    assert credits(model, 1.0) == pytest.approx([6, 2, 0], rel=0.1, abs=0.1)
    assert credits(model, 0.0) == pytest.approx([3, 1, 0], rel=0.1, abs=0.1)
    logs = capture_logs(model)
    model.dump_logs()
    assert logs["train/credit/agent_0"] > 2 * logs["train/credit/agent_1"] > 10 * abs(logs["train/credit/agent_2"])


def test_takes_the_sure_ten():
    model = trained(TwoPaths, 0, 150)
    assert act(model, {"agent_0": 0}) == {"agent_0": 1}
    asked = [
        model.credit({"agent_0": place}, {"agent_0": action})["agent_0"] for place, action in ((0, 1), (1, 0), (2, 0))
    ]
    assert asked == pytest.approx([0.95 * 9, 11, 0], rel=0.1, abs=0.3)


def test_losses_on_paper():
    """The worst actors give -0.5, so the credits are 2 (0.2 + 0.5) and -(-0.4 + 0.5). P_a = u_a and P_b = 4 u_b."""
    model, batch = linear_team(CounterfactualMADDPG)
    make_constant(first_layer(model.worst_actor), -HALF)
    personal = first_layer(model.personal_critic)
    personal.bias.data.zero_()
    personal.weight.data = th.tensor([[[0.0, 1.0]], [[0.0, 4.0]]])
    assert per_agent(model.compute_worst_actor_loss(batch, model.generator).terms) == pytest.approx(
        [2 * -0.5 - 0.4, 3 * 0.2 + 0.5 + 1]
    )
    assert per_agent(model.compute_personal_critic_loss(batch).terms) == pytest.approx(
        [(0.2 - 1.4) ** 2, (-1.6 + 0.1) ** 2]
    )
    assert per_agent(actor_losses(model, batch)) == pytest.approx([-0.5, -2])
