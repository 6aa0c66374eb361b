"""After a change of ``gamma``, stored steps read as if they had been collected under the new one."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_marl import GASIL, IDQN, IPPO, MADDPG, VDN, load, make_vec_env
from tests.games import Game, Timetable, team
from tests.helpers.buffers import sample, whole_returns
from tests.runs.small import build, kept_episodes, saved

CHOICE = spaces.Discrete(2)
#: The warm-up's random actions do not depend on ``gamma``. The ring wraps, in the middle of a step.
COLLECTING = {"learning_starts": 999, "buffer_size": 41}


def random_timetable(seed, action=CHOICE):
    """Waits of any length, with a death, and with rewards for the dead in half of the seeds."""
    rng = np.random.default_rng(seed)
    death = int(rng.integers(2, 7))
    movers = ["abc"] * (1 + seed % 2)
    while len(movers) < 9:
        alive = "abc" if len(movers) < death else "ab"
        movers.append("".join(rng.permutation(list(alive))[: rng.integers(1, 3)]))

    def pay(game, agent):
        return 0.0 if agent == "c" and game.t > death and seed % 4 < 2 else float(game.t + ord(agent) % 3)

    return Timetable(movers, team(*"abc", action=action), {"c": death}, pay=pay, terminal=seed % 3 > 0)


def assert_same_targets(first, second):
    batches = sample(first, 200), sample(second, 200)
    for name in ("rewards", "discounts"):
        th.testing.assert_close(*(getattr(batch, name) * batch.observations.counted for batch in batches))
    np.testing.assert_allclose(*map(whole_returns, (first, second), batches), rtol=1e-6)


@pytest.mark.parametrize("seed", [0, 2, 3, 4, 5, 9])
@pytest.mark.parametrize("algorithm", [IDQN, VDN])
def test_replayed_decisions_and_returns_follow_it(algorithm, seed):
    settings = COLLECTING | {"replay_buffer_kwargs": {"bootstrap_terminal": seed % 5 == 4}}
    changed, expected = (
        build(algorithm, make_vec_env(lambda: random_timetable(seed), 2), gamma=gamma, **settings).learn(44 + 2 * seed)
        for gamma in (0.9 * (seed % 6 > 0), 0.5)
    )
    changed.gamma = 0.5
    assert_same_targets(changed, expected)
    # Decisions that were open at the change end right too.
    assert_same_targets(changed.learn(12), expected.learn(12))


def test_load_and_a_loaded_buffer_change_it_too(tmp_path):
    def game():
        return Timetable(["a", "b", "b", "b"], team("a", "b", action=CHOICE), pay=lambda game, _: float(game.t == 4))

    model = build(IDQN, game(), gamma=0.9, **COLLECTING).learn(4)
    model.save_replay_buffer(tmp_path / "buffer")
    new = build(IDQN, game(), gamma=0.5, **COLLECTING)
    new.load_replay_buffer(tmp_path / "buffer")
    for other in (new, load(saved(model), game(), gamma=0.5)):
        batch = sample(other, 64)
        assert set(batch.rewards[0][batch.observations.counted[0] > 0].tolist()) == {0.5**3}


def test_returns_run_past_another_agents_time_limit_whatever_the_number_of_env_copies():
    class OneLeaves(Game):
        def step(self, actions):
            observations, rewards, terminated, truncated, infos = super().step(actions)
            return observations, rewards, dict.fromkeys(actions, False), truncated | {"b": terminated.get("b")}, infos

    def game():
        return OneLeaves(length=4, stays={"b": (0, 2)})

    model = build(MADDPG, game(), return_bound=1.0, **COLLECTING).learn(4)
    model.set_env(make_vec_env(game, 2))
    model.learn(8)
    model.gamma = 0.5
    returns, steps_left = whole_returns(model, sample(model, 64))
    assert set(zip(steps_left[0], returns[0], strict=True)) == {(0, 1), (1, 1.5), (2, 1.75), (3, 1.875)}


def test_gasils_episodes_and_their_scores_follow_it():
    changed, expected = (
        build(GASIL, random_timetable(3), gamma=gamma, n_suffixes=2, **COLLECTING).learn(18) for gamma in (0.9, 0.5)
    )
    changed.gamma = 0.5
    states = [kept_episodes(model.learn(9)) for model in (changed, expected)]
    th.testing.assert_close(*(state["best"] + state["recent"] for state in states))
    np.testing.assert_allclose(*(state["scores"] for state in states), rtol=1e-5)


@pytest.mark.parametrize("n_steps_before", [2, 4])
def test_a_decision_that_waits_for_several_rollouts_follows_it(n_steps_before):
    game = Timetable(["b", "a", "b", "b", "b", "b"], team("a", "b", action=CHOICE))
    model = build(IPPO, game, gamma=0.9, n_steps=2, policy_kwargs={"normalize_values": False})
    returns = []
    model.update = lambda batch: returns.extend(batch.returns[0][batch.observations.counted[0] > 0].tolist())
    model.learn(n_steps_before)
    model.gamma = 0.5
    model.learn(6 - n_steps_before)
    assert returns == pytest.approx([2 + 3 / 2 + 4 / 4 + 5 / 8 + 6 / 16])
