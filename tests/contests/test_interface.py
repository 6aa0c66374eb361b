"""A contest does what it is told, as a plain model does."""

import io

import pytest
import torch as th
from gymnasium.spaces import Discrete
from stable_baselines3.common.callbacks import CheckpointCallback

from sb3_marl import IDQN, IPPO, CheckpointError, League, MixedTeams, load, make_vec_env
from sb3_marl.wrappers import FixedAgents
from tests.games import Game, team
from tests.helpers import capture_logs, rewrite, same_weights
from tests.helpers.training import n_updates

ROLLOUT = {"n_steps": 4, "n_epochs": 1, "policy_kwargs": {"net_arch": [8], "normalize_observations": False}}
REPLAY = {"buffer_size": 100, "learning_starts": 1000}


class Curriculum(League):
    level = 0

    def __init__(self, env):
        self.name = "early"
        super().__init__(IPPO, env, **ROLLOUT)


def board():
    return make_vec_env("batched/tictactoe", 2)


def mixed(seed=0, first=(IPPO, ROLLOUT), second=(IPPO, ROLLOUT)):
    return MixedTeams({"player_1": first, "player_2": second}, board(), seed=seed)


def models(contest):
    return [contest.model_for(agent)[0] for agent in contest.agents]


def test_a_setting_reaches_every_side_that_has_it():
    teams = mixed(second=(IDQN, REPLAY | {"gamma": 0.9}))
    with pytest.raises(AttributeError, match="The sides differ in gamma"):
        _ = teams.gamma
    teams.gamma = 0.5
    teams.n_epochs = 3
    assert [teams.gamma, *(model.gamma for model in models(teams))] == [0.5] * 3
    assert [getattr(model, "n_epochs", None) for model in models(teams)] == [3, None]
    assert n_updates(models(teams.learn(8))[0]) == 3


def test_episodes_are_averaged_over_the_sides_window():
    assert len(League(IPPO, board(), stats_window_size=2, **ROLLOUT).learn(60).ep_info_buffer) == 2


def test_callbacks_find_a_sides_metrics_before_they_are_written():
    assert mixed().learn(8, log_interval=None).logger.name_to_value["train.player_2/n_updates"] == 1


def test_a_log_comes_once_there_have_been_enough_episodes_and_an_update():
    """Episodes end at every third step, and updates come at every fourth."""
    league = League(IPPO, Game(team("a", "b", action=Discrete(2)), 3), **ROLLOUT)
    logs = capture_logs(league)
    logged_at = set()
    league.learn(20, lambda *_: logged_at.add(logs.get("time/total_timesteps")) or True, log_interval=2)
    assert logged_at == {None, 6, 12, 18}


def test_a_side_and_its_contest_may_be_given_one_logger():
    teams = mixed()
    logs = capture_logs(teams)
    models(teams)[0].set_logger(teams.logger)
    teams.learn(32, log_interval=1)
    assert "train.player_1/loss" in logs


def test_a_side_that_trains_alone_has_its_own_counts_and_logs(capsys):
    teams = mixed(first=(IDQN, REPLAY), second=(IPPO, ROLLOUT | {"verbose": 1})).learn(8)
    replaying, side = models(teams)
    replaying.trainer.run_offline(1)
    side.set_env(FixedAgents(board(), {"player_1": "random"}))
    side.learn(16)
    assert "train/" in capsys.readouterr().out
    assert (teams.num_timesteps, replaying.num_timesteps, side.num_timesteps) == (8, 1, 16)
    assert teams.learn(8, reset_num_timesteps=False).num_timesteps == side.num_timesteps == 16


def test_a_contest_without_an_env_takes_a_seed():
    mixed().save(file := io.BytesIO())
    loaded = [load(file), load(file)]
    for teams, seed in zip(loaded, (1, 2), strict=True):
        teams.set_random_seed(seed)
    assert models(loaded[0])[1].rng.random() == models(loaded[1])[0].rng.random()


def test_a_rate_of_0_stops_learning():
    league = League(IPPO, board(), **ROLLOUT)
    actor = models(league)[0].policy.actor
    before = [weights.tolist() for weights in actor.parameters()]
    league.learning_rate = 0.0
    assert n_updates(models(league.learn(16))[0]) == 2
    assert [weights.tolist() for weights in actor.parameters()] == before


def test_a_setting_that_can_no_longer_change_is_refused():
    league = League(IPPO, board(), share_sides=False, **ROLLOUT)
    with pytest.raises(AttributeError, match="share_sides"):
        league.share_sides = True
    league.save(file := io.BytesIO())
    with pytest.raises(ValueError, match="cannot be merged"):
        load(file, share_sides=True)
    league.critic_scope = "all"
    with pytest.raises(ValueError, match="critic_scope has changed"):
        league.learn(8)


def test_a_seed_makes_leagues_with_equal_weights_train_alike():
    leagues = [League(IPPO, board(), seed=seed, snapshot_interval=2, self_play=0.2, **ROLLOUT) for seed in (0, 1)]
    leagues[1].set_parameters(leagues[0].get_parameters())
    for league in leagues:
        league.set_random_seed(7)
        league.learn(48)
    assert same_weights(*(models(league)[0] for league in leagues))


def test_a_subclass_comes_back_with_its_attributes(tmp_path):
    league = Curriculum(board())
    league.level = 3
    league.learn(8).save(tmp_path / "run.zip")
    loaded = load(tmp_path / "run.zip", board()).learn(8)
    assert (type(loaded), loaded.name, loaded.level) == (Curriculum, "early", 3)

    loaded.report = print
    loaded.judge = th.nn.Linear(1, 1)
    loaded.save(tmp_path / "run.zip")
    with pytest.warns(UserWarning, match="lacks 'report', 'judge'"):
        load(tmp_path / "run.zip")
    again = load(tmp_path / "run.zip", custom_objects={"report": repr, "judge": th.nn.Linear(1, 1)})
    assert (again.report, again.judge.weight.item()) == (repr, loaded.judge.weight.item())

    parts = {name: {"kind": "value", "value": 1} for name in ("learn", "sides")}
    changed = rewrite(tmp_path / "run.zip", tmp_path / "changed.zip", {"attributes": parts})
    assert load(changed, board()).learn(8).num_timesteps == 8


def test_custom_objects_reach_the_league_and_its_sides():
    League(IPPO, board(), **ROLLOUT).save(file := io.BytesIO())
    loaded = load(file, custom_objects={"self_play": 0.1, "gamma": 0.3, "verbose": 1})
    assert (loaded.self_play, loaded.verbose, models(loaded)[0].gamma) == (0.1, 1, 0.3)


def test_parameters_that_do_not_fit_one_side_change_no_side():
    teams = mixed()
    wider = mixed(seed=5, second=(IPPO, ROLLOUT | {"policy_kwargs": {"net_arch": [9]}})).get_parameters()
    with pytest.raises(ValueError, match="do not fit"):
        teams.set_parameters(wider)
    del wider["player_2"]
    with pytest.raises(ValueError, match="lack the side of 'player_2'"):
        teams.set_parameters(wider)
    assert all(map(same_weights, models(teams), models(mixed())))


def test_a_shared_models_file_fits_a_league_with_a_model_for_each_side_but_not_the_reverse(tmp_path):
    shared = League(IPPO, board(), **ROLLOUT)
    apart = League(IPPO, board(), share_sides=False, **ROLLOUT)
    shared.save(tmp_path / "shared")
    apart.save(tmp_path / "apart")
    with pytest.raises(ValueError, match="share_sides=False"):
        shared.set_parameters(tmp_path / "apart")
    apart.set_parameters(tmp_path / "shared")
    assert all(map(same_weights, models(apart), models(shared)))


def test_the_checkpoint_callback_saves_the_replay_buffers(tmp_path):
    teams = mixed(second=(IDQN, REPLAY)).learn(8, CheckpointCallback(4, tmp_path, save_replay_buffer=True))
    path = tmp_path / "rl_model_replay_buffer_8_steps.pkl"
    fresh = mixed(second=(IDQN, REPLAY))
    fresh.load_replay_buffer(path)
    assert fresh.replay_buffer["player_2"].size() == teams.replay_buffer["player_2"].size() == 8
    with pytest.raises(CheckpointError, match="a buffer for each of the sides"):
        mixed(first=(IDQN, REPLAY)).load_replay_buffer(path)


def test_buffers_that_only_fit_one_at_a_time_are_refused(monkeypatch):
    one_buffer = mixed(second=(IDQN, REPLAY)).replay_buffer["player_2"].n_bytes
    monkeypatch.setattr("sb3_marl.contests.contest.total_memory", lambda: int(1.5 * one_buffer))
    League(IDQN, board(), **REPLAY)
    with pytest.raises(ValueError, match=r"buffers of 2 sides need .* together"):
        mixed(first=(IDQN, REPLAY), second=(IDQN, REPLAY))
