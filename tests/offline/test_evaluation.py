"""Fitted Q evaluation on logs whose teams' returns are known."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from sb3_marl import MAPPO, evaluate_agents, evaluate_offline
from sb3_marl.cli import main
from sb3_marl.imitation import Demonstrations, Trajectory, record_demonstrations
from sb3_marl.offline import evaluation
from sb3_marl.offline.fitted_q import time_limits
from tests.games import Game, team


class Savings(Game):
    """Each of a's choices of 1 costs it 1 now, and earns b 3 at the next step. The last step's is lost."""

    def __init__(self):
        super().__init__(team("a", "b", action=Discrete(2)), length=4, observe=self.look, pay=self.earn)

    @staticmethod
    def look(game, agent):
        return np.float32([game.actions.get("a", 0)])

    @staticmethod
    def earn(game, agent):
        return -float(game.actions["a"]) if agent == "a" else 3.0 * (game.t > 1 and game.history[-2][1]["a"])


def always(action):
    return lambda seen: dict.fromkeys(seen, action)


def test_a_team_that_the_logs_cover_gets_its_own_return_and_not_theirs():
    logs = record_demonstrations("random", Savings(), 100, seed=0)
    result = evaluate_offline(always(1), logs, n_updates=600)
    assert [result.returns[agent].mean() for agent in "ab"] == pytest.approx([-4, 9], abs=0.3)
    assert result.logged_mean == pytest.approx(evaluate_agents("random", Savings(), 100, seed=0).mean)
    assert result.interval[0] < 2.5 < result.interval[1] < result.interval[0] + 3
    assert result.is_reliable
    assert "95% interval of the mean, from 100 logged episodes" in repr(result)


def test_the_logging_team_gets_the_logged_return_with_students_interval():
    episodes = [(Trajectory([[0.0]], [1], rewards=[reward], terminated=[1])) for reward in (1, 2, 3, 4, 5)]
    result = evaluate_offline(always(1), episodes, n_updates=100)
    margin = 2.776 * np.sqrt(2.5 / 5)
    assert (result.mean, *result.interval) == pytest.approx((3, 3 - margin, 3 + margin), abs=0.01)
    assert "One episode gives no interval" in repr(evaluate_offline(always(1), episodes[:1], n_updates=100))


@pytest.mark.parametrize("is_discrete", [True, False])
def test_a_team_far_from_the_logs_is_called_so(is_discrete):
    rng = np.random.default_rng(0)
    if is_discrete:
        logs = record_demonstrations(always(0), Savings(), 20)
        near, far = always(0), lambda _: {"a": 0, "b": 1}
    else:
        logs = record_demonstrations(lambda seen: {agent: rng.normal(0, 0.1, 1) for agent in seen}, Game(), 40)
        near, far = always([0.15]), lambda _: {"a": [0.0], "b": [0.6]}
    assert evaluate_offline(near, logs, n_updates=600).is_reliable
    result = evaluate_offline(far, logs, n_updates=300)
    assert result.coverage == {"a": 1, "b": 0}
    assert not result.is_reliable
    assert "too far from the logs" in repr(result)


def one_step_logs(actions, rewards, **spaces):
    steps = zip(actions, rewards, strict=True)
    return Demonstrations([Trajectory([[0.0]], [[own]], rewards=[pay], terminated=[1]) for own, pay in steps], **spaces)


def test_a_narrow_band_of_a_wide_range_is_judged_by_its_own_width():
    actions = np.random.default_rng(0).uniform(49.5, 50.5, 200)
    logs = one_step_logs(actions, actions - 50, action_space=Box(0, 200, (1,)))
    inside = evaluate_offline(always([50.4]), logs, n_updates=400)
    assert inside.is_reliable
    assert inside.mean == pytest.approx(0.4, abs=0.05)
    assert evaluate_offline(always([52.0]), logs, n_updates=100).coverage == {"agent_0": 0}


def test_a_controller_that_is_on_or_off_does_not_cover_half_power():
    logs = one_step_logs([0.0, 10.0] * 20, [1.0] * 40)
    assert [evaluate_offline(always([power]), logs, n_updates=100).is_reliable for power in (10, 5)] == [True, False]


def test_one_longer_episode_does_not_hide_the_last_steps_of_the_others():
    def episode(length):
        actions = rng.uniform(-1, 1, (length, 1))
        return Trajectory(np.zeros((length, 1)), actions, rewards=10 * actions[:, 0] * (np.arange(length) == 1))

    rng = np.random.default_rng(0)
    logs = [episode(3)] + [episode(2) for _ in range(100)]
    assert evaluate_offline(always([0.9]), logs, n_updates=400).mean == pytest.approx(9, abs=1)


def test_the_time_limit_of_a_terminated_episode_is_drawn_from_those_that_it_may_have_had():
    """Of the episodes that reach a limit of 2 or go beyond it, a quarter stop there."""
    lengths = np.repeat([1, 2, 3, 5], [1000, 1000, 1500, 1500])
    has_terminated = np.isin(lengths, [1, 3])
    limits = time_limits(lengths, has_terminated, np.random.default_rng(0))
    assert [set(limits[lengths == length]) for length in (1, 2, 3, 5)] == [{2, 5}, {2}, {5}, {5}]
    assert np.mean(limits[lengths == 1] == 2) == pytest.approx(1 / 4, abs=0.03)


def test_fits_that_disagree_make_an_estimate_unreliable(monkeypatch):
    logs = record_demonstrations("random", Savings(), 20, seed=0)
    gains = np.float64([-9, 9, 0, 0, 0])[:, None, None] * np.ones((20, 2))
    monkeypatch.setattr(evaluation, "fitted_gains", lambda *_: gains)
    result = evaluate_offline(always(1), logs, n_updates=20)
    assert min(result.coverage.values()) == 1
    assert not result.is_reliable
    assert result.interval[1] - result.mean == pytest.approx(2.776 * np.sqrt(162 / 4), rel=0.01)


def test_the_interval_allows_for_a_bias_that_all_fits_share(monkeypatch):
    """The fits agree that the team earns 3 in every episode: 2 more than in one that was logged, and 2 less than in
    the other."""
    episodes = [Trajectory([[0.0]], [1], rewards=[reward], terminated=[1]) for reward in (1, 5)]
    monkeypatch.setattr(evaluation, "fitted_gains", lambda *_: np.tile([[2.0], [-2.0]], (5, 1, 1)))
    assert evaluate_offline(always(1), episodes, n_updates=20).interval == pytest.approx((3 - 0.8, 3 + 0.8))


def test_a_saving_now_and_its_cost_later_do_not_cancel_in_the_interval(monkeypatch):
    """The team saves 1 at once in every episode, and the fits say that it gains nothing. So it loses 1 later."""
    episodes = [Trajectory([[0.0]], [1], rewards=[5], terminated=[1])] * 2
    monkeypatch.setattr(evaluation, "fitted_gains", lambda *_: np.zeros((5, 2, 1)))
    monkeypatch.setattr(evaluation, "immediate_gains", lambda *_: np.ones((2, 1)))
    assert evaluate_offline(always(1), episodes, n_updates=20).interval == pytest.approx((5 - 0.8, 5 + 0.8))


def test_a_small_delayed_reward_is_found_beside_a_large_running_cost():
    """Each choice of 1 costs 1, and earns 2 at the next step. Every step also costs 100."""

    def episode():
        actions = rng.integers(2, size=100)
        before = np.append(0, actions[:-1])
        return Trajectory(np.float32(before)[:, None], actions, rewards=2 * before - actions - 100)

    rng = np.random.default_rng(0)
    result = evaluate_offline(always(1), [episode() for _ in range(20)], n_updates=600)
    assert result.mean == pytest.approx(2 * 99 - 100 - 100 * 100, abs=10)


def test_many_one_step_episodes_with_a_large_constant_cost():
    actions = np.random.default_rng(0).uniform(-1, 1, 1000)
    result = evaluate_offline(always([0.5]), one_step_logs(actions, actions - 1e4), n_updates=400)
    assert result.mean + 1e4 == pytest.approx(0.5, abs=0.05)


def test_the_effect_of_an_hour_that_is_not_observed_does_not_widen_the_interval():
    """The logs choose 1 less often in the costly half of the day. Each such choice earns 0.1."""

    def episode():
        actions = (rng.random(8) < np.where(is_peak, 0.2, 0.8)).astype(int)
        return Trajectory(np.zeros((8, 1)), actions, rewards=0.1 * actions - 10 * is_peak)

    rng = np.random.default_rng(0)
    is_peak = np.arange(8) >= 4
    low, high = evaluate_offline(always(1), [episode() for _ in range(100)], n_updates=1000).interval
    assert low < 0.8 - 40 < high < low + 5


def test_each_agents_fits_are_judged_by_its_own_returns(monkeypatch):
    """In a zero-sum game the mean over agents never varies, and opposite errors cancel in it."""
    game = Game(
        team("a", "b", action=Discrete(2)),
        length=1,
        pay=lambda game, agent: (1 if agent == "a" else -1) * game.actions["a"],
    )
    logs = record_demonstrations("random", game, 20, seed=0)
    for errors, agree in (([0.01, 0.01], True), ([5, -5], False)):
        gains = np.float64([-1, 1, 0, 0, 0])[:, None, None] * np.ones((20, 1)) * errors
        monkeypatch.setattr(evaluation, "fitted_gains", lambda *_, gains=gains: gains)
        assert evaluate_offline("random", logs, n_updates=2).fits_agree is agree


def test_new_logs_may_exceed_the_range_of_the_old_and_teams_may_be_mixed():
    def logs_up_to(high):
        return Demonstrations([dict.fromkeys("ab", Trajectory([[0.0], [1.0]], [[0.0], [high]], rewards=[1, 2]))])

    teams = [MAPPO("MlpPolicy", logs_up_to(0.5)), {"a": MAPPO("MlpPolicy", Game()), "b": "random"}]
    assert [evaluate_offline(each, logs_up_to(0.9), n_updates=2).logged_mean for each in teams] == [3, 3]


def test_a_model_with_memory_reads_the_logged_episodes():
    model = MAPPO("MlpLstmPolicy", Game(length=3), seed=0)
    logs = record_demonstrations(model, Game(length=3, pay=lambda game, _: game.rng.normal()), 3, seed=0)
    result = evaluate_offline(model, logs, n_updates=40)
    np.testing.assert_allclose(result.returns["a"], result.logged_returns["a"], atol=1e-5)


def test_eval_reads_the_columns_that_a_pattern_matched_in_training(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(evaluate_offline.__kwdefaults__, "n_updates", 2)
    table = record_demonstrations("random", Game(), 5, seed=0).to_table()
    table = table.assign(s_load=range(len(table)), s_age=-table["step"])
    table.to_csv("old.csv")
    table[table.columns[::-1]].to_csv("new.csv")
    assert main(["train", "--table", "old.csv", "--columns", "observation:s_*", "-n", "2"]) == 0
    capsys.readouterr()
    for name in ("old.csv", "new.csv"):
        assert main(["eval", "logs/implicitqlearning/old_1", "--table", name, "--csv", f"of_{name}"]) == 0
    assert (tmp_path / "of_new.csv").read_text() == (tmp_path / "of_old.csv").read_text()


def test_the_command_line_trains_from_a_table_reports_and_estimates(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(evaluate_offline.__kwdefaults__, "n_updates", 40)
    table = record_demonstrations("random", Savings(), 10, seed=0).to_table().replace({"agent": {"a": "<b>"}})
    table.drop(columns=["mask_0", "mask_1"]).rename(columns={"reward": "Net profit"}).to_csv("plant.csv", sep=";")
    columns = ["--columns", "observation:observation_0", "action:action_0", "reward:net profit"]
    assert main(["train", "--table", "plant.csv", *columns, "--n-choices", "3", "-n", "4", "--seed", "0"]) == 0
    run = tmp_path / "logs/implicitqlearning/plant_1"
    page = (run / "report.html").read_text()
    assert "&lt;b&gt;" in page
    assert "train/critic_loss" in page
    trained = capsys.readouterr().out

    assert main(["eval", str(run), "--table", "plant.csv", "--baseline", "random", "--csv", "teams.csv"]) == 0
    (line,) = (line for line in trained.splitlines() if line.startswith("mean over agents"))
    assert line in capsys.readouterr().out
    assert len((tmp_path / "teams.csv").read_text().splitlines()) == 3

    refusals = {
        "needs an env": ["train", "--table", "plant.csv", "--eval-freq", "5"],
        "only goes with --table": ["train", "--env", "batched/simple_spread", *columns],
        "fresh steps": ["train", "--table", "plant.csv", *columns, "--algo", "mappo"],
        "no steps with rewards": ["train", "--table", "plant.csv", *columns[:3]],
        "Did you mean 'reward'": ["train", "--table", "plant.csv", "--columns", "rewards:x"],
        "cannot be resumed": ["train", "--resume", str(run)],
        "Add --env": ["eval", str(run)],
        "wrote its report itself": ["report", str(run)],
    }
    for message, command in refusals.items():
        assert main(command) == 1
        assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.glob("logs/*/*")] == ["plant_1"]
