"""Agents that wait between their decisions, and rewards that come between decisions or after an agent has left."""

import io
from functools import partial

import numpy as np
import pytest
from gymnasium.spaces import Discrete

from sb3_marl import IDQN, IPPO, MADDPG, MAPPO, QMIX, VDN, load, make_vec_env
from sb3_marl.buffers import PrioritizedReplayBuffer, carried
from tests import games
from tests.families import each_base, each_of
from tests.games import team
from tests.helpers import finite
from tests.helpers.buffers import advantages, sample, stored
from tests.helpers.training import n_updates

PLAIN = {"net_arch": [], "normalize_observations": False}
#: Q-learners take these actions too.
timetable = partial(games.Timetable, action=games.THREE_LEVELS)


def replayed(game, n_steps=1, algorithm=IDQN, steps=None):
    steps = steps or len(game.movers)
    return stored(algorithm("MlpPolicy", game, gamma=0.5, buffer_size=steps).learn(steps), n_steps)


def decisions(batch, agent):
    """The step, the reward, the discount and the next observed step of each of an agent's complete transitions."""
    steps = np.flatnonzero(batch.observations.counted[agent])
    next_steps = batch.next_observations.vectors[0][agent, 0] * (batch.discounts[agent] > 0)
    return [(t, batch.rewards[agent, t].item(), batch.discounts[agent, t].item(), next_steps[t].item()) for t in steps]


def test_a_transition_runs_to_the_agents_next_decision():
    """Every agent gets the number of the step, from 1, at every step."""
    batch = replayed(timetable(["a", "b", "b", "a", "b"]))
    assert decisions(batch, 0) == [(0, 1 + 2 / 2 + 3 / 4, 1 / 8, 3), (3, 4 + 5 / 2, 0, 0)]
    assert decisions(batch, 1) == [(1, 2, 1 / 2, 2), (2, 3 + 4 / 2, 1 / 4, 4), (4, 5, 0, 0)]


def test_n_steps_counts_decisions():
    batch = replayed(timetable(["a", "b", "b", "a", "b", "b"]), n_steps=2)
    assert decisions(batch, 1)[0] == (1, 2 + 3 / 2 + 4 / 4, 1 / 8, 4)


def test_a_transition_that_is_not_complete_is_not_learned_from():
    batch = replayed(timetable(["a", "b", "b", "b", "a"]), steps=3)
    assert decisions(batch, 0) == []
    assert len(decisions(batch, 1)) == 2


def test_a_waiting_agent_is_bootstrapped_at_a_time_limit():
    assert decisions(replayed(timetable(["a", "b", "b"], terminal=False)), 0) == [(0, 1 + 2 / 2 + 3 / 4, 1 / 8, 3)]


def test_rewards_after_a_death_count_from_the_very_first():
    game = timetable(["ab", "ab", "b", "b"], deaths={"a": 2}, pay=lambda game, agent: 8.0 * (game.t == 4))
    assert decisions(replayed(game), 0) == [(0, 0, 1 / 2, 1), (1, 2, 0, 0)]


def test_a_mixed_team_decides_whenever_a_member_does():
    batch = replayed(timetable(["a", "b", "a"]), algorithm=VDN)
    assert batch.rewards.tolist() == [[1, 2, 3]] * 2
    assert batch.discounts.tolist() == [[0.5, 0.5, 0]] * 2


def test_agents_that_act_together_and_arrive_apart_count_equally_on_average():
    model = IDQN("MlpPolicy", timetable(["ab", "b", "ab"]), gamma=0.5, n_steps=1, buffer_size=3, seed=0).learn(3)
    batch = sample(model, 6000)
    first_step = batch.observations.vectors[0][0, 0] == 0
    weights = batch.observations.counted[:, first_step & (batch.observations.acting[0] > 0)]
    assert weights.mean(1).tolist() == pytest.approx([1, 1], abs=0.08)
    for agent, next_step in enumerate([2, 1]):
        counted = first_step & (batch.observations.counted[agent] > 0) & (batch.observations.acting[0] > 0)
        assert batch.next_observations.vectors[0][agent, 0, counted].unique().tolist() == [next_step]


def test_a_buffer_goes_on_after_it_is_loaded_into_a_larger_one():
    make_game = partial(timetable, ["a", "b", "b", "a", "b"])
    model = IDQN("MlpPolicy", make_game(), gamma=0.5, buffer_size=7).learn(10)
    model.save_replay_buffer(file := io.BytesIO())
    larger = IDQN("MlpPolicy", make_game(), gamma=0.5, buffer_size=20)
    larger.load_replay_buffer(file)
    assert [d[1:] for d in decisions(stored(larger), 0)] == [(6.5, 0, 0), (2.75, 1 / 8, 3), (6.5, 0, 0)]


class Recording(IPPO):
    """Its values are the number of the step. It records the returns that it is given, and learns nothing."""

    def __init__(self, env, n_steps, **settings):
        options = PLAIN | {"normalize_values": False}
        super().__init__("MlpPolicy", env, n_steps=n_steps, n_epochs=1, gamma=0.5, policy_kwargs=options, **settings)
        for parameter, value in zip(self.policy.critic.parameters(), (1, 0), strict=True):
            parameter.data.fill_(value)
        self.returns = [[], []]

    def update(self, batch):
        for agent, sample_index in batch.observations.counted.nonzero().tolist():
            step = batch.observations.vectors[0][agent, 0, sample_index].item()
            self.returns[agent].append((step, batch.returns[agent, sample_index].item()))


def test_advantages_run_over_each_agents_own_decisions():
    model = Recording(timetable(["a", "b", "b", "a", "b"]), n_steps=5, gae_lambda=0.5)
    model.learn(5, lambda names, _: model.num_timesteps < 5)
    last = 4 + 5 / 2 - 3
    assert advantages(model)[:, 0, 0].tolist() == [2.75 + (3 + last / 2) / 8 - 0, 0, 0, last, 0]


@pytest.mark.parametrize("n_steps", [1, 2, 3, 6])
def test_a_decision_waits_for_the_rollout_that_completes_it(n_steps):
    model = Recording(timetable(["a", "b", "b", "b", "a", "b"]), n_steps, gae_lambda=0).learn(6)
    assert sorted(model.returns[0]) == [(0, 1 + 2 / 2 + 3 / 4 + 4 / 8 + 4 / 16), (4, 5 + 6 / 2)]
    assert sorted(model.returns[1]) == [(1, 2 + 2 / 2), (2, 3 + 3 / 2), (3, 4 + 5 / 2 + 5 / 4), (5, 6)]


def late_reward(has_one=lambda game: True):
    """``a`` dies at its first step, and gets a reward of 8 three steps later."""
    return timetable(["ab", "b", "b", "b"], deaths={"a": 1}, pay=lambda game, _: 8.0 * (game.t == 4) * has_one(game))


@pytest.mark.parametrize(("n_steps", "before_it"), [(1, [(0, 0)]), (3, [(0, 0)]), (4, [])])
def test_the_first_reward_after_a_death_counts_and_later_deaths_wait_for_theirs(n_steps, before_it):
    assert Recording(late_reward(), n_steps).learn(12).returns[0] == before_it + [(0, 1)] * 3


def test_a_death_that_no_reward_follows_is_learned_from_at_once_and_only_once():
    model = Recording(late_reward(lambda game: len(game.history) > 8), n_steps=1)
    assert model.learn(1).returns[0] == [(0, 0)]
    assert model.learn(11).returns[0] == [(0, 0)] * 3 + [(0, 1)]


def test_deaths_that_only_wait_in_case_take_bounded_memory(monkeypatch):
    monkeypatch.setattr(carried, "SPARE_BYTES", 0)
    deaths = {"a": 1, "b": 2, "c": 3}
    game = timetable(["abcd", "bcd", "cd", "d", "d", "d"], deaths=deaths, pay=lambda game, _: 0.0)
    kept = IPPO("MlpPolicy", game, n_steps=2).learn(4).rollout_buffer.get_state()["carried"]
    assert kept["decisions"]["agents"].tolist() == [1, 2]
    assert len(kept["sequences"]["steps"]["actions"]) == 2


def test_a_decision_that_a_reset_cuts_off_is_dropped():
    model = Recording(timetable(["a", "b", "b", "b", "a"]), n_steps=2).learn(3)
    model.env.reset()
    assert model.learn(1).returns[0] == []


def test_carried_decisions_are_saved():
    model = Recording(timetable(["a", "b", "b", "b", "a", "b"]), 2, gae_lambda=0).learn(3)
    model.save(file := io.BytesIO(), include=["rollout_buffer"])
    loaded = load(file, model.env, force_reset=False).learn(3, reset_num_timesteps=False)
    assert sorted(loaded.returns[0]) == [(0, 3.5), (4, 8)]


@each_base
def test_a_model_trains_on_agents_with_unlike_clocks(make_model):
    game = partial(timetable, ["abc", "a", "ab", "a", "ac", "b"], deaths={"c": 5}, terminal=False, has_turns=True)
    model = make_model(make_vec_env(game, 2), replay={"replay_buffer_class": PrioritizedReplayBuffer}).learn(40)
    assert n_updates(model) > 0
    assert finite(model)


@each_of(MAPPO)
def test_an_lstm_replays_carried_decisions_as_they_were_played(make_model):
    game = partial(timetable, ["ab", "b", "b", "b", "b", "a", "b"])
    settings = {"rollout": {"n_steps": 3, "sequence_length": 2, "clip_range": 1e-5}, "learning_rate": 0.0}
    model = make_model(make_vec_env(game, 2), "MlpLstmPolicy", {"normalize_observations": False}, **settings)
    for parameter in model.policy.actor.parameters():
        parameter.data *= 5
    fractions = []
    model.dump_logs = lambda: fractions.append(model.logger.name_to_value["train/clip_fraction"])
    model.learn(48)
    assert fractions == [0] * 8


def test_a_central_critic_sees_a_waiting_agent_and_no_action_of_its():
    model = MADDPG("MlpPolicy", timetable(["b", "a"], has_turns=True), buffer_size=2, seed=0).learn(2)
    batch, critic = stored(model), model.policy.critic[0]
    values = critic(batch.observations, batch.actions)[0, 1]
    batch.actions[0][1] += 1
    assert critic(batch.observations, batch.actions)[0, 1] == values
    batch.observations.vectors[0][1] += 1
    assert critic(batch.observations, batch.actions)[0, 1] != values


def duel(**options):
    spaces = team("a", "b", action=Discrete(2))
    return timetable(["a", "b"], spaces, pay=lambda game, agent: {"a": 1.0, "b": -1.0}[agent], **options)


@pytest.mark.parametrize("mixing", [VDN, QMIX])
def test_one_team_over_two_opponents_is_refused(mixing):
    with pytest.raises(ValueError, match="'a', 'b' are mixed into one.*opponents.*League"):
        mixing("MlpPolicy", duel(has_turns=True), buffer_size=9).learn(9)
    with pytest.warns(UserWarning, match="opponents"):
        mixing("MlpPolicy", duel(), buffer_size=9).learn(9)
