"""Actors that read from each other fit behind ``actors_class``, in either base."""

import numpy as np
import pytest
from gymnasium.spaces import Discrete

from sb3_marl import IDQN, IPPO, make_vec_env
from sb3_marl.extend import Actors
from tests.games import Game, team
from tests.helpers import act


class HearingActors(Actors):
    """Each agent adds the sum of all agents' features to its own."""

    decentralized = False

    def encode(self, observations, training=False):
        encoded = super().encode(observations, training)
        message = sum(part.features.sum(0) for part in encoded)
        return [part._replace(features=part.features + message) for part in encoded]


class Secret(Game):
    """Only a sees the secret, and only b's guess counts."""

    def __init__(self):
        super().__init__(
            team("a", "b", action=Discrete(2)),
            length=1,
            observe=lambda game, agent: np.float32([game.secret if agent == "a" else 0]),
            pay=lambda game, agent: float(game.actions["b"] == game.secret),
            terminal=True,
        )

    def reset(self, seed=None, options=None):
        self.secret = self.rng.integers(2)
        return super().reset(seed, options)


def hearing_policy(algorithm):
    return type("Hearing", (algorithm.policy_aliases["MlpPolicy"],), {"actors_class": HearingActors})


@pytest.mark.parametrize("algorithm", [IDQN, IPPO])
def test_an_agent_learns_to_act_on_what_another_sees(algorithm):
    policy = hearing_policy(algorithm)
    settings = {"n_steps": 8} if algorithm is IPPO else {"learning_starts": 64, "buffer_size": 999}
    model = algorithm(policy, make_vec_env(Secret, 8), 0.01, batch_size=64, seed=0, **settings).learn(640)
    guesses = [act(model, {"a": np.float32([secret]), "b": np.float32([0])})["b"] for secret in (0, 1)]
    assert guesses == [0, 1]
    with pytest.raises(ValueError, match="not decentralized"):
        model.actor_module("b")


def test_message_size_is_refused_beside_them():
    with pytest.raises(ValueError, match="actors_class of its own"):
        IPPO(hearing_policy(IPPO), Secret(), policy_kwargs={"message_size": 2})
