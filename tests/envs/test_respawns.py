"""Agents that stay in ``env.agents`` when they end, as game engines keep them."""

from functools import partial

import numpy as np
import pytest
from gymnasium.spaces import Discrete

from sb3_marl import IDQN, IPPO, MAPPO, VDN, evaluate_agents, make_vec_env
from sb3_marl.algorithms import ALGORITHMS
from sb3_marl.extend import OnPolicyLearner
from sb3_marl.wrappers import FixedAgents
from tests.games import Game, clock, team
from tests.helpers import capture_logs, finite
from tests.helpers.buffers import advantages, sample, stored
from tests.helpers.networks import first_layer, last_layer
from tests.helpers.training import n_updates

PLAIN = {"net_arch": [], "normalize_observations": False}


class Arena(Game):
    """``a`` is reported as ended at the steps in ``deaths``. Both agents stay listed, and the reward is the step."""

    def __init__(self, deaths, flag="terminated", action=None, **script):
        agents = team("a", "b", action=action or Discrete(3))
        super().__init__(agents, **{"length": 6, "observe": clock, "pay": lambda game, agent: game.t} | script)
        self.deaths = deaths
        self.flag = flag

    def step(self, actions):
        observations, rewards, terminated, truncated, infos = super().step(actions)
        if self.t in self.deaths:
            {"terminated": terminated, "truncated": truncated}[self.flag]["a"] = True
        self.agents = ["a", "b"]
        return observations, rewards, terminated, truncated, infos


def replayed(game, n_steps=1):
    return stored(IDQN("MlpPolicy", game, gamma=0.5, buffer_size=6).learn(6), n_steps)


@pytest.mark.parametrize("algorithm", ALGORITHMS.values())
def test_every_algorithm_trains_and_counts_all_lives(algorithm):
    action = Discrete(3) if issubclass(algorithm, IDQN) else team("a")["a"][1]
    game = partial(Arena, {2, 4}, action=action)
    own = {"n_steps": 6} if issubclass(algorithm, OnPolicyLearner) else {"learning_starts": 6, "buffer_size": 12}
    model = algorithm("MlpPolicy", game(), batch_size=6, policy_kwargs={"net_arch": [4]}, **own).learn(12)
    assert n_updates(model) > 0
    assert finite(model)
    assert evaluate_agents(model, game(), 1).returns["a"].tolist() == [21]


def test_a_return_stops_at_a_death_and_the_next_life_has_its_own():
    batch = replayed(Arena({2}), n_steps=3)
    assert batch.observations.acting.all()
    assert batch.rewards[0].tolist() == [1 + 2 / 2, 2, 3 + 4 / 2 + 5 / 4, 4 + 5 / 2 + 6 / 4, 5 + 6 / 2, 6]
    assert batch.discounts[0].tolist() == [0, 0, 1 / 8, 1 / 8, 1 / 4, 1 / 2]
    assert (batch.rewards[1, 0], batch.discounts[1, 0]) == (1 + 2 / 2 + 3 / 4, 1 / 8)


def test_a_life_that_runs_out_of_time_is_bootstrapped_where_it_ends():
    batch = replayed(Arena({2}, "truncated"), n_steps=3)
    assert batch.rewards[0, :3].tolist() == [1 + 2 / 2, 2, 3 + 4 / 2 + 5 / 4]
    assert batch.discounts[0, :3].tolist() == [1 / 4, 1 / 2, 1 / 8]
    assert batch.next_observations.vectors[0][0, 0, :3].tolist() == [2, 2, 5]


def test_a_team_keeps_the_rewards_of_both_lives():
    model = VDN("MlpPolicy", Arena({1}), gamma=0.5, buffer_size=3, policy_kwargs=PLAIN, seed=0).learn(3)
    batch = sample(model, 32)
    first = batch.observations.vectors[0][0, 0] == 0
    assert batch.rewards[:, first].unique().tolist() == [1 + 2 / 2 + 3 / 4]


@pytest.mark.filterwarnings("ignore:Nothing has been learned")
@pytest.mark.parametrize(("flag", "last_value"), [("terminated", 0), ("truncated", 12)])
def test_advantages_do_not_reach_into_the_next_life(flag, last_value):
    """The value is the step plus 10."""
    settings = {"critic_scope": "self", "gamma": 0.5, "gae_lambda": 1.0, "n_steps": 3}
    model = MAPPO("MlpPolicy", Arena({2}, flag), policy_kwargs=PLAIN | {"normalize_values": False}, **settings)
    layer = first_layer(model.policy.critic[0])
    layer.weight.data.fill_(1)
    layer.bias.data.fill_(10)
    model.learn(3, lambda _locals, _globals: not model.rollout_buffer.full)
    returns = advantages(model)[:, 0, 0] + [10, 11, 12]
    assert returns.tolist() == [1 + 2 / 2 + last_value / 4, 2 + last_value / 2, 3 + 13 / 2]


@pytest.mark.parametrize(
    ("deaths", "acting"),
    [({1, 2, 3}, [1, 1, 0, 0, 1, 1]), ({2, 3, 4, 5, 6}, [1, 1, 1, 0, 0, 0]), ({1, 3, 4}, [1] * 6)],
    ids=["lies dead for a while", "lies dead to the end", "dies twice in a row"],
)
def test_an_agent_that_is_reported_again_lies_dead_unless_the_env_respawns_at_once(deaths, acting):
    assert replayed(Arena(deaths)).observations.acting[0].tolist() == acting


def test_the_dead_get_an_allowed_action():
    game = Arena({1, 2, 3, 4}, inform=lambda game, agent: {"action_mask": np.eye(3, dtype=np.int8)[game.t % 3]})
    replayed(game)
    assert game.actions_of("a") == [0, 1, 2] * 2


@pytest.mark.parametrize("withheld", ["observation", "actions"])
def test_an_agent_that_cannot_act_does_not_respawn(withheld):
    class Morgue(Arena):
        def step(self, actions):
            self.agents = list(actions)
            observations, rewards, terminated, truncated, infos = super().step(actions)
            observations["a"] = clock(self, "a")
            if terminated.get("a") and withheld == "observation":
                del observations["a"]
            elif terminated.get("a"):
                infos["a"] = {"action_mask": np.zeros(3, np.int8)}
            return observations, rewards, terminated, truncated, infos

    game = Morgue({2, 3})
    assert replayed(game).observations.acting[0].tolist() == [1, 1, 0, 0, 1, 1]
    assert len(game.actions_of("a")) == {"observation": 6, "actions": 4}[withheld]


def test_a_fixed_agent_starts_each_life_without_memory():
    """With observations that never change, an LSTM's actions tell how many steps it remembers."""
    arena = partial(Arena, {2}, action=team("a")["a"][1], observe=lambda game, agent: np.ones(1, np.float32))
    opponent = MAPPO("MlpLstmPolicy", arena(), seed=0)
    game = arena()
    env = FixedAgents(make_vec_env(game), {"a": opponent})
    env.reset()
    for _ in range(4):
        env.step(np.zeros((1, 1)))
    actions = np.ravel(game.actions_of("a")).tolist()
    assert actions[0] != actions[1]
    assert actions[2:] == actions[:2]


def test_an_lstm_starts_each_life_anew_in_the_rollout_and_in_the_update():
    game = Arena({2}, observe=lambda game, agent: np.ones(1, np.float32))
    options = {"normalize_observations": False, "normalize_values": False}
    model = IPPO("MlpLstmPolicy", game, 0.0, n_steps=6, n_epochs=1, clip_range=1e-5, policy_kwargs=options, seed=0)
    last_layer(model.policy.actor).weight.data *= 100
    logs = capture_logs(model)
    values = model.learn(6).rollout_buffer.arrays["values"][:, 0]
    assert values[2:4, 0].tolist() == values[:2, 0].tolist()
    assert values[2, 1] != values[0, 1]
    assert logs["train/clip_fraction"] == 0
