"""Races between teams whose learning curves are scripted, and real runs by a clock that counts the env's steps."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces

from sb3_marl import MAPPO, load, make_vec_env, recommend
from sb3_marl.advice import race as race_module
from sb3_marl.advice import time_budget
from sb3_marl.advice.plans import Plan
from sb3_marl.advice.profiles import profile_of
from sb3_marl.advice.race import Candidate, Race, clearly_beats, race_table, why_no_race
from sb3_marl.cli import main
from sb3_marl.experiments.folders import RunFolder
from tests.games import LINE, Game, noise, team
from tests.helpers.experiments import shorten_random_play

FAVOURITE = Plan("mappo", 0.99, "by_role")
CHANGES = [{"gamma": 0.95}, {"has_memory": True}]


@pytest.fixture
def clock(monkeypatch):
    """Each reading takes a sixteenth of a second, and training reads it once in each step."""
    readings = iter(range(10**9))
    monkeypatch.setattr(time_budget, "now", lambda: next(readings) / 16)
    shorten_random_play(monkeypatch, enough_steps=60, most_steps=500)
    monkeypatch.setattr(race_module, "FEWEST_HEAT_STEPS", 1)
    return time_budget.now


class Scripted:
    """After each turn, it earns the next entry of its curve. None diverges."""

    num_timesteps = 0

    def __init__(self, curve):
        self.curve = list(curve)

    def learn(self, *args, **kwargs):
        self.reward = self.curve.pop(0)
        if self.reward is None:
            raise FloatingPointError

    def __call__(self, observations):
        return {agent: np.float32([self.reward]) for agent in observations}


def raced(curves):
    """The race and its winner. A curve goes by what its plan changes, and is flat at 0 if there is none."""
    agents = team("bot_0", "bot_1", action=spaces.Box(-100, 100, (1,)))
    env = make_vec_env(partial(Game, agents, length=1, pay=lambda game, agent: float(game.actions[agent][0])), 2)
    profile = profile_of(env)
    profile.episodes.clear()  # A random team's return then counts as 0.

    def build(plan):
        return Scripted(curves.get(tuple(new for new, old in zip(plan, FAVOURITE, strict=True) if new != old), [0, 0]))

    race = Race(build, env, profile, budget=0.1, seed=0)
    return race, race.run(FAVOURITE, ["maddpg", "masac"], CHANGES)


@pytest.mark.parametrize(
    ("curves", "changes"),
    [
        pytest.param({(): [10, 20], ("maddpg",): [10.2, 20.5]}, {}, id="a small lead is a tie"),
        pytest.param({(): [1, 20], ("maddpg",): [10, 12]}, {}, id="a quick starter loses the final"),
        pytest.param({(): [1, 10], ("maddpg",): [10, 13]}, {}, id="a shrinking lead does not count"),
        pytest.param({(): [5, 10], ("masac",): [2, 30]}, {"algo": "masac"}, id="a slow starter gets its final"),
        pytest.param({(): [5, 20], (0.95,): [9, 15]}, {}, id="a short horizon must keep its lead"),
        pytest.param({(): [None], ("masac",): [1, 2]}, {"algo": "masac"}, id="the favourite diverges"),
        pytest.param({(): [1, 2], ("masac",): [50, None]}, {}, id="a rival diverges"),
        pytest.param(
            {(): [1, 2], ("maddpg",): [3, 6], ("maddpg", 0.95): [4, 7], ("maddpg", 0.95, True): [6, 12]},
            {"algo": "maddpg", "gamma": 0.95, "has_memory": True},
            id="changes add up",
        ),
    ],
)
def test_who_wins(curves, changes, monkeypatch):
    monkeypatch.setattr(time_budget, "now", lambda: 0.0)
    race, winner = raced(curves)
    assert winner.plan == FAVOURITE._replace(**changes)
    assert [candidate for candidate in race.candidates if candidate.model is not None] == [winner]
    (row,) = [line for line in race_table(race.candidates, winner).splitlines() if line.endswith("winner")]
    assert row.startswith(str(winner.plan))


def test_no_heat_begins_once_the_time_is_short(clock):
    race, winner = raced({("maddpg",): [50, 50]})
    assert race.candidates == [winner]


@pytest.mark.parametrize(("leads", "wins"), [([1, 1, 1, 2], True), ([9, -7, 9, -6], False)])
def test_a_lead_must_stand_out_from_the_episodes_noise(leads, wins):
    returns = np.array([0.0, 30, -30, 4])
    favourite = Candidate(FAVOURITE, None, [returns])
    assert clearly_beats(Candidate(FAVOURITE, None, [returns + leads]), favourite, random_return=0) is wins


def test_schedules_follow_the_time_over_several_runs(clock):
    progress = []
    model = MAPPO("MlpPolicy", Game(), n_steps=1, n_epochs=1, learning_rate=lambda remaining: remaining, device="cpu")

    class Rates(time_budget.BlindCallback):
        def _on_step(self):
            progress.append(1 - model.scheduled(model.learning_rate))
            return True

    time_budget.TimedRun(2 / 16, (0, 0.2)).train(model, Rates())
    time_budget.TimedRun(4 / 16, (0.2, 1)).train(model, Rates())
    np.testing.assert_allclose(progress, [0, 0.1, 0.2, 0.4, 0.6, 0.8, 1], atol=1e-6)


@pytest.mark.filterwarnings("ignore:Nothing has been learned")
@pytest.mark.parametrize("is_built", [False, True])
def test_the_winner_goes_on_until_the_minutes_are_spent(clock, is_built):
    env = partial(Game, team("bot_0", "bot_1"), observe=noise)
    started = clock()
    advice = recommend(env() if is_built else env, minutes=0.15, seed=0)
    lines = str(advice).splitlines()
    assert lines[0].split() == ["candidate", "steps", "heat", "final"]
    assert not any("qmix" in line or "vdn" in line for line in lines)

    winner = advice.model
    n_race_steps = winner.num_timesteps
    with pytest.raises(TypeError, match="takes no number of steps"):
        advice.learn(1000)
    seen = []
    assert advice.learn(lambda *_: seen.append(winner.num_timesteps) or True) is winner
    assert seen[-1] == winner.num_timesteps
    assert winner.num_timesteps > n_race_steps > 0
    assert clock() - started == pytest.approx(9, abs=0.3)
    assert type(advice.build()) is type(winner)
    assert (advice.build().seed, advice.build(seed=3).seed) == (0, 3)
    with pytest.raises(ValueError, match="minutes are spent"):
        advice.learn()


@pytest.mark.filterwarnings("ignore:Nothing has been learned")
def test_after_an_interrupt_the_rest_of_the_time_is_left(clock):
    class Interrupt(time_budget.BlindCallback):
        def _on_step(self):
            if self.n_calls == 20:
                raise KeyboardInterrupt
            return True

    advice = recommend("batched/tictactoe", minutes=1 / 16)
    before = advice.model.num_timesteps
    with pytest.raises(KeyboardInterrupt):
        advice.learn(Interrupt())
    n_steps = (advice.learn().num_timesteps - before) / advice.model.n_envs
    assert 50 < n_steps < 60


def one_point_to_the_winner(game, agent):
    return float(agent == max(game.actions, key=lambda player: game.actions[player][0]))


@pytest.mark.parametrize(
    ("env", "minutes", "reason"),
    [
        ("batched/tictactoe", 0.01, "play against each other"),
        ("batched/simple_adversary", 0.01, "play against each other"),
        (partial(Game, team("bot_0", "bot_1"), length=1, pay=one_point_to_the_winner), 1 / 60, "against each other"),
        (partial(Game, length=400), 0.001, "A race needs minutes="),
    ],
)
@pytest.mark.filterwarnings("ignore:Nothing has been learned")
def test_where_a_race_would_mislead_there_is_none(clock, env, minutes, reason):
    advice = recommend(env, minutes=minutes)
    assert reason in str(advice).splitlines()[0]
    assert advice.learn().num_timesteps > 0


def test_a_slow_env_races_only_if_each_heat_holds_two_rollouts():
    env = make_vec_env(Game)
    # With the actors' 0.4 ms, 4,096 steps take 40.96 s, which is 4% of 17.07 minutes.
    profile = replace(profile_of(env), seconds_per_step=0.0096)
    assert "needs minutes=18 or more" in why_no_race(profile, env, budget=17 * 60)
    assert why_no_race(profile, env, budget=18 * 60) is None


def test_minutes_that_end_before_the_first_update_bring_a_warning(clock):
    advice = recommend(partial(Game, team("a", action=LINE), length=400), minutes=0.001)
    with pytest.warns(UserWarning, match="Nothing has been learned"):
        advice.learn()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"minutes": 0}, "minutes"), ({"minutes": "20"}, "minutes"), ({"minutes": 1, "total_timesteps": 9}, "Pass one")],
)
def test_a_bad_budget_is_refused_before_the_env_is_built(arguments, message):
    with pytest.raises(ValueError, match=message):
        recommend(lambda: 1 / 0, **arguments)


def test_advice_without_minutes_has_nothing_to_go_on_with(clock):
    with pytest.raises(ValueError, match="Pass minutes"):
        recommend(Game).learn()


@pytest.mark.filterwarnings("ignore:Nothing has been learned")
def test_the_command_races_and_records_an_ordinary_run(clock, tmp_path, capsys):
    flags = ["train", "--env", "tests.games:Game", "-f", str(tmp_path), "--minutes", "0.1"]
    assert main([*flags, "--algo", "auto"]) == 0
    printed = capsys.readouterr().out
    assert printed.index("own actors: return 5 after") < printed.index("winner")
    (folder,) = RunFolder.within(tmp_path)
    assert load(folder.model).num_timesteps >= folder.settings()["n_timesteps"] > 100

    refusals = {
        "--algo mappo": "budget of --algo auto",
        "--algo auto --resume": "for a new run",
        "--algo auto -n 9": "Pass one",
        "--algo auto -params gamma:0.9": "a race chooses the settings",
    }
    for more, message in refusals.items():
        assert main([*flags, *more.split()]) == 1
        assert message in capsys.readouterr().err


def test_teammates_that_get_their_rewards_in_turns_are_no_opponents(clock):
    def pay(game, agent):
        game.mood = game.rng.uniform(1, 2) if (game.t, agent) == (1, "cook") else game.mood
        return game.mood * (game.t % 2 == (agent == "cook"))

    assert not profile_of(make_vec_env(Game(team("cook", "waiter"), length=4, pay=pay))).has_opposed_roles


def test_an_interrupted_race_closes_its_envs(clock):
    open_envs = []

    class Interrupted(Game):
        def __init__(self):
            super().__init__()
            open_envs.append(self)

        def step(self, actions):
            if len(open_envs) > 1:
                raise KeyboardInterrupt
            return super().step(actions)

        def close(self):
            open_envs.remove(self)

    with pytest.raises(KeyboardInterrupt):
        recommend(Interrupted, minutes=1)
    assert not open_envs
