"""Each diagnosis on histories that are written by hand, and the warnings of ``learn``."""

import warnings

import numpy as np
import pytest
import torch as th

from sb3_marl import IPPO, MADDPG, MAPPO, League, MixedTeams, load
from sb3_marl.diagnostics.diagnoses import diagnose
from sb3_marl.diagnostics.history import History
from sb3_marl.tasks import BatchedTask, Role
from tests.games import UNIT

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

TIMESTEPS = np.arange(1, 101) * 1000.0
WOBBLE = np.resize([0.5, -0.5], 100)


def curve(*corners):
    """100 rows, straight between evenly spaced corners."""
    return np.interp(np.arange(100), np.linspace(0, 99, len(corners)), corners)


LEARNING = curve(-30, -10, -10, -10) + WOBBLE
COLLAPSING = curve(-30, -10, -10, -25, -25) + WOBBLE
FLAT = curve(-30, -30) + WOBBLE
RANDOM = np.resize([-32.0, -28.0], 50)


def history(a, b=None, columns=None, **more):
    b = a if b is None else b
    returns = {"recent/ep_rew_mean": (a + b) / 2, "recent/ep_rew/a": a, "recent/ep_rew/b": b}
    columns = {name: np.resize(np.asarray(values, float), len(a)) for name, values in (columns or {}).items()}
    return History({"timesteps": TIMESTEPS[: len(a)], **returns, **columns}, **more)


def names(*args, **kwargs):
    return [diagnosis.name for diagnosis in diagnose(history(*args, **kwargs))]


def evaluated(*means, spread=1.0):
    timesteps = np.linspace(10_000, 100_000, len(means))
    return {"evaluation_timesteps": timesteps, "evaluations": np.add.outer(means, np.resize([spread, -spread], 10))}


def test_a_collapse_is_named_with_its_figures():
    (found,) = diagnose(history(np.repeat([-30.0, -20.0, -10.0, -25.0], 25)))
    assert found.name == "Collapse"
    assert "reached -10 by step 55,000, a gain of 20, and has fallen to -25 by step 100,000" in found.finding


@pytest.mark.parametrize(
    "returns",
    [
        LEARNING,
        curve(-30, -10, -10, -18, -18) + WOBBLE,
        curve(-30, -10, -30, -10, -10) + WOBBLE,
        curve(-30, -30, -60, -60) + WOBBLE,
        curve(100, 101, 101, 100),
        COLLAPSING + 10 * WOBBLE,
        COLLAPSING[::8],
        np.where(np.arange(100) == 50, 1000.0, 0.0),
        np.full(100, np.nan),
        np.zeros(0),
    ],
    ids=["learning", "setback", "recovered", "first dip", "drift", "noise", "short", "jackpot", "no episode", "no row"],
)
def test_what_is_no_collapse(returns):
    assert names(returns) == []


def test_noise_alone_never_looks_like_a_collapse_however_often_it_is_looked_at():
    rng = np.random.default_rng(0)
    for returns in [*rng.normal(size=(10, 100)), *rng.standard_cauchy((10, 100)), *(rng.random((10, 100)) < 0.1)]:
        assert not any(names(returns[:n_rows].astype(float)) for n_rows in range(15, 101, 3))


def test_the_fall_of_one_side_or_in_self_play_is_no_collapse():
    assert names(COLLAPSING, FLAT) == ["Collapse"]
    assert names(3 * COLLAPSING, -COLLAPSING) == []
    assert names(3 * COLLAPSING, curve(0, 0, 0, 15, 15) + WOBBLE) == []
    assert names(COLLAPSING, is_self_play=True) == []


def test_a_collapse_of_the_evaluations_is_judged_against_their_noise():
    assert names(LEARNING, **evaluated(-30, -10, -25)) == ["Collapse"]
    assert names(LEARNING, **evaluated(-30, -10, -25, spread=10)) == []
    # The first evaluation may come when all has been learned.
    assert names(LEARNING, **evaluated(-10, -10, -25), random_returns=RANDOM) == ["Collapse"]


@pytest.mark.parametrize(
    ("values", "largest", "fires"),
    [
        (curve(0, -110), 20, True),
        (curve(0, np.inf), 20, True),
        (curve(0, 99), 20, False),
        (curve(0, 999, 0), 20, False),
        (curve(0, 999), 0, False),
        (curve(0, 99), curve(20, 1), False),
    ],
)
def test_values_run_away_beyond_five_times_the_largest_return(values, largest, fires):
    columns = {"values.side/predicted/a": values, "values.side/largest_return": largest}
    assert names(LEARNING, columns=columns) == ["Runaway values"] * fires


def test_a_team_is_no_better_than_random_unless_training_or_evaluation_says_so():
    assert names(FLAT, random_returns=RANDOM, **evaluated(-30, -30, -29.5)) == ["No better than random"]
    assert names(FLAT, random_returns=RANDOM, **evaluated(-30, -30, -29)) == []
    assert names(FLAT, random_returns=RANDOM, **evaluated(-25, -25, -25)) == ["No better than random"]
    assert names(LEARNING, random_returns=RANDOM, **evaluated(-30, -30, -30)) == []
    assert names(FLAT + 0.9, random_returns=RANDOM) == ["No better than random"]
    assert names(FLAT + 1.1, random_returns=RANDOM) == []
    assert names(curve(-40, -29.1, -29.1) + WOBBLE, random_returns=RANDOM) == []
    assert names(FLAT[:9], random_returns=RANDOM) == []
    assert names(FLAT, -FLAT, random_returns=np.zeros(50)) == []


SYMPTOMS = [
    ("Saturated actions", {"actions/at_bound/a": 0.9, "actions/std/a": 0.9}),
    ("Entropy gone", {"actions/commonest/a": 0.99, "actions/std/b": 0.01}),
    ("Entropy gone", {"actions/commonest/a": 0.5, "train/entropy_loss": curve(-1.6, -0.01, -0.01)}),
    ("Idle agent", {"actions/commonest/a": 0.99, "actions/commonest/b": 0.5}),
]


@pytest.mark.parametrize(("name", "columns"), SYMPTOMS)
def test_symptoms_only_count_with_a_poor_return(name, columns):
    assert names(FLAT, columns=columns) == [name]
    assert names(FLAT, columns=columns, random_returns=RANDOM) == ["No better than random", name]
    assert names(LEARNING, columns=columns) == []
    assert names(FLAT, -FLAT, columns=columns) == []
    # It was solved before the first row.
    assert names(FLAT + 20, columns=columns, random_returns=RANDOM, stand_in_gains={"a": RANDOM}) == []


def test_a_poor_return_alone_names_no_symptom():
    columns = {"actions/at_bound/a": 0.2, "actions/std/a": 0.5, "actions/commonest/b": 0.6, "train/entropy_loss": -1}
    assert names(FLAT, columns=columns) == []


def test_an_agent_that_rides_on_its_teams_gain_is_idle_if_random_actions_do_as_well():
    _, columns = SYMPTOMS[-1]
    # The team leads by 20, so an even share is 10.
    for loss, found in [(0.9, ["Idle agent"]), (1.1, [])]:
        assert names(LEARNING, columns=columns, random_returns=RANDOM, stand_in_gains={"a": WOBBLE - loss}) == found


PPO = {"n_steps": 50, "n_epochs": 1, "learning_rate": 0.0, "policy_kwargs": {"net_arch": [4]}}


class Pay(BatchedTask):
    """Whatever the agents do, their pay rises for 2,000 timesteps, stays for 1,000, and is then gone."""

    def __init__(self, levels=(0, 1, 1, 0)):
        super().__init__(40, {"agent": Role(2, UNIT, UNIT)}, max_cycles=5)
        self.levels = levels
        self.timesteps = 0

    def restart(self, copies):
        return

    def observe(self):
        return {"agent": np.zeros((self.num_envs, 2, 1))}

    def advance(self, actions):
        self.timesteps += self.num_envs
        return {"agent": np.full((self.num_envs, 1), np.interp(self.timesteps, [0, 2000, 3000, 3400], self.levels))}


def warnings_of(model, n_steps, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.learn(n_steps, log_interval=None, **options)
    return [str(warning.message).partition(":")[0] for warning in caught]


def test_learn_warns_of_a_collapse_once_also_after_resuming(tmp_path):
    game = Pay()
    model = MAPPO("MlpPolicy", game, seed=0, device="cpu", **PPO)
    assert warnings_of(model, 3000) == []
    model.save(tmp_path / "model")
    assert warnings_of(load(tmp_path / "model", game, device="cpu"), 1600, reset_num_timesteps=False) == ["Collapse"]
    model.set_env(Pay([0] * 4))
    assert warnings_of(model, 1600, reset_num_timesteps=False) == []


def test_mixed_teams_warn_of_a_collapse_and_a_league_does_not():
    assert warnings_of(MixedTeams({"agent_0": (IPPO, PPO), "agent_1": (IPPO, PPO)}, Pay(), seed=0), 4200) == [
        "Collapse"
    ]
    assert warnings_of(League(IPPO, Pay(), seed=0, **PPO), 4200) == []


def test_learn_warns_of_runaway_values_once():
    settings = {"learning_rate": 0.0, "learning_starts": 10, "train_freq": 5, "gradient_steps": 1, "buffer_size": 99}
    model = MADDPG("MlpPolicy", Pay([1] * 4), seed=0, device="cpu", **settings)
    with th.no_grad():
        for parameter in model.policy.critic.parameters():
            parameter.fill_(1.0)
    assert warnings_of(model, 8000) == ["Runaway values"]


def test_a_few_long_episodes_are_too_few_to_judge():
    """With three points on the curve, a steep rise would pass for noise."""
    returns = np.full(100, np.nan)
    returns[[32, 65, 98]] = -30, -29, 20
    assert names(returns, random_returns=RANDOM, columns=SYMPTOMS[0][1]) == []
