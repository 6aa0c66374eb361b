"""A policy can keep each group's actor in a module of its own."""

import io

import numpy as np

from sb3_marl import MAPPO
from sb3_marl.extend import StochasticPolicy
from tests.games import Game, team
from tests.helpers import ONE, act


class SeparatePolicy(StochasticPolicy):
    separate_actors = True


def test_separate_actors_act_like_stacked_ones():
    agents = ["a", "b", "c", "d"]
    settings = {"policy_groups": {"pair": ["a", "c"]}, "n_steps": 4, "n_epochs": 1}
    stacked = MAPPO("MlpPolicy", Game(team(*agents)), seed=0, **settings)
    separate = MAPPO(SeparatePolicy, Game(team(*agents)), seed=1, **settings)
    assert [network.stack.groups for network in stacked.policy.actor.networks] == [((0, 2),), ((1,), (3,))]
    assert [network.stack.groups for network in separate.policy.actor.networks] == [((0, 2),), ((1,),), ((3,),)]

    for agent in agents:
        file = io.BytesIO()
        stacked.save_agent(file, agent)
        file.seek(0)
        separate.load_agent(file, agent)
    observations = {agent: ONE * number for number, agent in enumerate(agents)}
    for agent in agents:
        np.testing.assert_allclose(act(separate, observations)[agent], act(stacked, observations)[agent], atol=1e-7)
