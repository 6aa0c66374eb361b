"""Agents' ids and their order."""

import numpy as np
import pytest

from tests.families import each_base
from tests.games import Game, team
from tests.helpers import ONE, act, same_weights

TEXTS = ["agent_10", "agent_2", "a.b", "", "training", "é ✓", "x*[0]", "../up", 'line\nbreak,"', "team.present"]


@each_base
@pytest.mark.parametrize("ids", [[0, 1, 10], [1, "1"], [("red", 0), ("red", 1)], TEXTS], ids=repr)
def test_ids_come_back_as_they_went_in(make_model, algorithm, ids, tmp_path):
    model = make_model(Game(team(*ids)), verbose=1).learn(20, log_interval=1)
    observations = {agent: ONE * number for number, agent in enumerate(ids)}
    actions = act(model, observations)
    assert list(actions) == ids
    model.save(tmp_path / "model")
    loaded = algorithm.load(tmp_path / "model")
    assert [(agent, type(agent)) for agent in loaded.agents] == [(agent, type(agent)) for agent in ids]
    np.testing.assert_equal(act(loaded, observations), actions)


class Reversed(Game):
    def reset(self, seed=None, options=None):
        return self._reversed(super().reset(seed))

    def step(self, actions):
        return self._reversed(super().step(actions))

    def _reversed(self, results):
        self.agents = self.agents[::-1]
        return tuple({agent: part[agent] for agent in sorted(part, reverse=True)} for part in results)


@each_base
def test_the_order_of_dicts_does_not_matter(make_model):
    script = {
        "spaces_by_agent": team(0, 1, 2),
        "observe": lambda game, agent: ONE * game.t * agent,
        "pay": lambda game, agent: agent - game.actions[agent][0],
    }
    first, second = (make_model(game(**script)).learn(30) for game in (Game, Reversed))
    assert same_weights(first, second)
    observations = {0: ONE, 1: ONE * 2, 2: ONE * 3}
    np.testing.assert_equal(act(first, dict(reversed(observations.items()))), act(first, observations))


@each_base
def test_each_agent_acts_from_its_own_observation_alone(make_model):
    model = make_model(Game()).learn(20)
    alone = act(model, {"b": ONE * 2})
    assert list(alone) == ["b"]
    np.testing.assert_equal(act(model, {"a": ONE * 9, "b": ONE * 2})["b"], alone["b"])
    np.testing.assert_allclose(act(model, {"b": np.array([[5.0], [2.0]])})["b"][1], alone["b"], atol=1e-6)
    assert act(model, {}) == {}
