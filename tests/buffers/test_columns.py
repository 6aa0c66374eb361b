"""An algorithm declares columns of its own, and gets their sums or their advantages in its batches."""

import io

import numpy as np
import pytest

from sb3_marl import IPPO, MADDPG, load
from sb3_marl.buffers.batches import AgentColumn
from sb3_marl.policies.on_policy import StochasticPolicy
from tests.games import Game, Timetable, clock
from tests.helpers.buffers import stored


class Costs:
    """The cost of an agent's step is in its info, and it also keeps the step's actions twice."""

    def declare_columns(self):
        return {"cost": AgentColumn(is_reward=True), "pair": AgentColumn(shape=(2,))}

    def read_columns(self, transition):
        infos = [info["agent_infos"] for info in transition.step.infos]
        costs = [[info.get(agent, {}).get("cost", 0) for agent in self.agents] for info in infos]
        return {"cost": np.array(costs), "pair": transition.actions[..., None].repeat(2, axis=-1)}


class CostlyMADDPG(Costs, MADDPG):
    pass


class CostCritic(StochasticPolicy):
    """It values all costs to come at 8."""

    def act(self, *args, **kwargs):
        actions, extras, rnn_state = super().act(*args, **kwargs)
        if extras:
            extras = extras | {"cost_values": np.full_like(extras["values"], 8), "mood": extras["values"] > np.inf}
        return actions, extras, rnn_state


class CostlyIPPO(Costs, IPPO):
    def update(self, batch):
        self.batch = batch


class CostlyTimetable(Timetable):
    def step(self, actions):
        *results, _ = super().step(actions)
        return *results, {agent: {"cost": 4.0 * self.t} for agent in self.possible_agents}


def costly_game():
    """The costs are 4, 8 and 12, and then time is up."""
    return Game(length=3, observe=clock, inform=lambda game, agent: {"cost": 4.0 * game.t})


def test_replay_sums_a_cost_like_the_reward_and_a_checkpoint_keeps_it():
    model = CostlyMADDPG("MlpPolicy", costly_game(), gamma=0.5, buffer_size=9).learn(3)
    model.save(file := io.BytesIO(), include=["replay_buffer"])
    for batch in (stored(model, n_steps=2), stored(load(file, costly_game()), n_steps=2)):
        assert batch.columns["cost"].tolist() == [[4 + 8 / 2, 8 + 12 / 2, 12]] * 2
        np.testing.assert_allclose(batch.columns["pair"], batch.actions[0].expand(-1, 2, -1), rtol=1e-6)


def test_replay_gives_a_decision_the_costs_of_its_wait_and_of_after_its_death():
    game = CostlyTimetable(["a", "b", "ab", "b"], deaths={"a": 3}, pay=lambda game, agent: 0.0)
    batch = stored(CostlyMADDPG("MlpPolicy", game, gamma=0.5, buffer_size=9).learn(4))
    assert batch.columns["cost"][0].tolist() == [4 + 8 / 2, 0, 12 + 16 / 2, 0]


def test_a_rollout_gives_a_cost_its_own_advantages_and_every_extra_a_column():
    batch = CostlyIPPO(CostCritic, costly_game(), gamma=0.5, gae_lambda=0.5, n_steps=3).learn(3).batch
    in_order = batch.steps.argsort()
    errors = [4 + 8 / 2 - 8, 8 + 8 / 2 - 8, 12 + 8 / 2 - 8]
    expected = [errors[0] + errors[1] / 4 + errors[2] / 16, errors[1] + errors[2] / 4, errors[2]]
    assert batch.columns["cost_advantages"][:, in_order].tolist() == [expected] * 2
    assert (batch.columns["cost_returns"] - batch.columns["cost_advantages"]).unique().item() == 8
    assert not batch.columns["mood"].any()


def test_a_cost_waits_with_its_decision_for_the_rollout_that_completes_it():
    model = CostlyIPPO(CostCritic, CostlyTimetable(["a", "b", "b", "a"]), gamma=0.5, gae_lambda=0, n_steps=1).learn(3)
    counted = model.batch.observations.counted[0] > 0
    assert model.batch.columns["cost_returns"][0, counted].tolist() == [4 + 8 / 2 + 12 / 4 + 8 / 8]


@pytest.mark.parametrize(
    ("algorithm", "changes", "message"),
    [
        (CostlyIPPO, {}, "'cost' need 'cost_values' among the extras of policy.act"),
        (CostlyMADDPG, {"declare_columns": lambda self: {"rewards": AgentColumn()}}, "'rewards' cannot name a column"),
        (CostlyMADDPG, {"declare_columns": lambda self: {"cost": float}}, "must be an AgentColumn"),
        (CostlyMADDPG, {"read_columns": lambda self, _: {}}, r"'cost' as an array of the shape \(1, 2\).*missing"),
        (CostlyMADDPG, {"read_columns": lambda self, _: {"cost": np.zeros(2)}}, r"it has the shape \(2,\)"),
        (CostlyMADDPG, {"read_columns": lambda self, _: {"cost": np.full((1, 2), np.nan)}}, "NaN"),
    ],
)
def test_a_column_that_cannot_work_is_refused(algorithm, changes, message):
    with pytest.raises(ValueError, match=message):
        type("Faulty", (algorithm,), changes)("MlpPolicy", costly_game()).learn(1)


def test_a_subclass_with_a_column_goes_on_from_a_checkpoint_without_it():
    columns = {
        "declare_columns": lambda self: {"copy": AgentColumn()},
        "read_columns": lambda self, transition: {"copy": transition.step.rewards},
    }
    IPPO("MlpPolicy", Game(), n_steps=2).learn(3).save(file := io.BytesIO())
    with pytest.warns(UserWarning, match=r"rollout starts empty.*are \[\], and not \['copy'\]"):
        model = type("Mine", (IPPO,), columns).load(file, Game()).learn(1)
    assert model.rollout_buffer.pos == 1
