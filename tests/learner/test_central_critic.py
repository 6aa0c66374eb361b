"""A game that a central critic solves and a local one cannot."""

import pytest

from sb3_marl import IDDPG, ITD3, MADDPG, MATD3, evaluate_agents, make_vec_env
from tests.games import Game, team
from tests.helpers import ONE


class Farm(Game):
    """Sowing u costs u / 2 now and yields 2 u at the next step. Only the watcher sees what was sown.

    To a one-step critic that sees the sower alone, the yield is luck and sowing only costs.
    """

    def __init__(self):
        super().__init__(
            team("sower", "watcher"),
            length=10,
            observe=lambda game, agent: ONE * (game.sown if agent == "watcher" else 0),
            pay=lambda game, agent: 2 * game.ripe - game.sown / 2,
        )

    def reset(self, seed=None, options=None):
        self.sown = 0.0
        return super().reset(seed)

    def step(self, actions):
        self.ripe, self.sown = self.sown, float(actions["sower"][0])
        return super().step(actions)

    def state(self):
        return ONE * self.sown


@pytest.mark.parametrize(
    ("algorithm", "scope", "sown"),
    [(MADDPG, None, 1), (MATD3, None, 1), (MADDPG, "state", 1), (IDDPG, None, -1), (ITD3, None, -1)],
)
def test_only_a_central_critic_sees_the_harvest(algorithm, scope, sown):
    settings = {"n_steps": 1, "gamma": 0.7, "tau": 0.5, "learning_starts": 400, "batch_size": 128, "seed": 0}
    model = algorithm(
        "MlpPolicy", make_vec_env(Farm, 4), 0.01, critic_scope=scope, policy_kwargs={"net_arch": [32]}, **settings
    )
    model.learn(400).train(200, 128)
    assert evaluate_agents(model, Farm(), 1).mean == pytest.approx(sown * (9 * 2 - 10 / 2), rel=0.1)
