"""The logs that show the present, against figures worked out on paper."""

import csv
import io

import gymnasium
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.logger import HumanOutputFormat, Logger

from sb3_marl import IDQN, IPPO, MADDPG, MAPPO, VDN, League, MixedTeams, evaluate_agents, make_vec_env
from sb3_marl.callbacks import EvalCallback
from sb3_marl.cli import main
from sb3_marl.diagnostics.actions import ActionStats
from sb3_marl.diagnostics.numbers import MOST_KEYS
from sb3_marl.diagnostics.tracker import Tracker
from sb3_marl.experiments.folders import RunFolder
from sb3_marl.extend import OnPolicyLearner
from sb3_marl.spaces.roster import ACTING, Roster
from tests.families import CASES, Masked
from tests.games import LINE, THREE_LEVELS, Game, Timetable, team
from tests.helpers import capture_logs, same_weights

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def small(algorithm, env, policy="MlpPolicy", policy_kwargs=None, **settings):
    is_on_policy = issubclass(algorithm, OnPolicyLearner)
    own = {"n_steps": 20, "n_epochs": 1} if is_on_policy else {"learning_starts": 10, "train_freq": 20}
    own |= {} if is_on_policy else {"gradient_steps": 1, "buffer_size": 500}
    options = {"net_arch": [8, 8], **(policy_kwargs or {})}
    return algorithm(
        policy, env, policy_kwargs=options, **{"batch_size": 8, "seed": 0, "device": "cpu"} | own | settings
    )


def one_log(model, n_steps):
    """The one log of these steps."""
    logs = capture_logs(model)
    model.learn(n_steps, log_interval=None, reset_num_timesteps=model.num_timesteps == 0)
    model.dump_logs()
    return logs


def section(logs, prefix):
    return {key.removeprefix(prefix): value for key, value in logs.items() if key.startswith(prefix)}


def test_recent_returns_are_those_since_the_last_log():
    game = Game(length=1, pay=lambda game, agent: len(game.history) * {"a": 1.0, "b": 3.0}[agent])
    model = small(MAPPO, game, n_steps=4)
    one_log(model, 4)
    logs = one_log(model, 2)
    assert section(logs, "recent/") == {"ep_rew_mean": 11, "ep_rew/a": 5.5, "ep_rew/b": 16.5}
    assert logs["rollout/ep_rew_mean"] == 7
    assert not section(one_log(model, 0), "recent/")


def test_all_episodes_since_the_last_log_count_however_many_they_are():
    game = Game(length=1, pay=lambda game, agent: float(len(game.history)))
    assert one_log(small(MADDPG, game, learning_starts=999), 599)["recent/ep_rew_mean"] == 300


def succeeding():
    """Agent b ends early, and always with success. Agent a succeeds at the end of every second episode."""

    def inform(game, agent):
        return {"is_success": np.bool_(agent == "b" or len(game.history) % 8 == 0)}

    return Game(length=4, inform=inform, stays={"b": (0, 2)})


def test_success_is_the_share_of_agents_whose_last_word_was_success():
    model = small(MADDPG, succeeding())
    logs = capture_logs(model)
    model.learn(16, EvalCallback(succeeding(), n_eval_episodes=2, eval_freq=16, verbose=0))
    assert [logs[f"{name}/success_rate"] for name in ("rollout", "recent", "eval")] == [0.75] * 3
    assert not section(logs, "env/")


def test_an_evaluation_has_the_successes_of_the_episodes_that_report_one():
    result = evaluate_agents("random", succeeding(), 4)
    assert result.successes.tolist() == [0.5, 1, 0.5, 1]
    assert str(result).endswith("Success rate: 75.00%")
    silent = evaluate_agents("random", Game(), 2)
    assert silent.success_rate is None
    assert "Success" not in str(silent)


def test_evaluations_are_saved_when_only_some_episodes_report_success(tmp_path):
    def inform(game, agent):
        return {"is_success": True} if len(game.history) in (5, 15, 20) else {}

    # With one agent, no episodes are played to look for opposed sides, so these are the evaluations' steps.
    model = small(MADDPG, Game(team("a")))
    logs = capture_logs(model)
    game = Game(team("a"), inform=inform)
    model.learn(2, EvalCallback(game, n_eval_episodes=2, eval_freq=1, log_path=tmp_path, verbose=0))
    assert np.load(tmp_path / "evaluations.npz")["timesteps"].tolist() == [1, 2]
    assert logs["eval/success_rate"] == 1


def test_the_envs_numbers_are_summed_by_episode_and_all_else_is_left_out():
    def inform(game, agent):
        junk = {"text": "7", "none": None, "list": [1], "array": np.ones(2), "dict": {"x": 1}, "huge": 10**400}
        numbers = {
            "step": np.float16(game.t),
            "flag": agent == "a",
            7: np.array(2),
            "gaps": [np.nan, 3, np.inf][game.t % 3],
        }
        return junk | numbers | ({"final": 9} if game.t == 5 and agent == "b" else {})

    logs = one_log(small(MADDPG, make_vec_env(lambda: Game(inform=inform), 2)), 10)
    assert section(logs, "env/") == {"step": 15, "flag": 2.5, "7": 10, "gaps": 6, "final": 9}
    assert section(logs, "env_max/") == {"step": 5, "flag": 1, "7": 2, "gaps": 3, "final": 9}
    assert set(section(logs, "env_nonzero/").values()) == {1}


def test_a_gymnasium_envs_numbers_are_in_its_info():
    logs = one_log(small(MAPPO, gymnasium.make("FrozenLake-v1", is_slippery=False)), 20)
    assert section(logs, "env_max/") == {"prob": 1}


def test_awkward_keys_get_distinct_labels_and_are_capped():
    keys = ["a,b", "a\nb", "a/b", "", "x" * 50 + "1", "x" * 50 + "2"]

    def inform(game, agent):
        return {key: number for number, key in enumerate(keys)} | {f"at step {len(game.history)}": -1}

    model = small(MAPPO, Game(team("n" * 50, "n" * 51), inform=inform))
    logs = capture_logs(model)
    model.logger.output_formats.append(HumanOutputFormat(io.StringIO()))
    model.learn(100)
    numbers = section(logs, "env_max/")
    assert list(numbers.items())[:4] == [("a_b", 0), ("a_b#1", 1), ("a_b#2", 2), ("#3", 3)]
    assert {4, 5} <= set(numbers.values())
    assert len(numbers) == MOST_KEYS


def test_action_statistics_leave_out_absent_agents_forced_moves_and_missing_bounds():
    lever = spaces.Box(np.float32([0, -np.inf]), np.float32([10, np.inf]))
    roster = Roster({"a": (LINE, lever), "b": (LINE, spaces.MultiDiscrete([3, 2])), "never": (LINE, THREE_LEVELS)})
    observation = roster.blank((5,))
    observation[ACTING][:4, 0] = observation[ACTING][:, 1] = True
    observation["block1.mask"][:3, 0, 3] = False
    # Scaled, a's first entry is -1, 1, 0, 0 and its second 2, 2, -2, -2.
    # Of b's 7 free choices, 3 + 1 are the commonest.
    actions = np.float32([[0, 2, 2, 1, 0], [10, 2, 2, 1, 0], [5, -2, 2, 1, 0], [5, -2, 0, 1, 0], [10, 9, 1, 0, 0]])
    stats = ActionStats(roster)
    stats.add(observation, actions)
    logger = Logger(None, [])
    stats.record(logger, ["a", "b", "never"])
    expected = {"at_bound/a": 0.5, "std/a": (0.5**0.5 + 2) / 2, "commonest/b": 4 / 7}
    assert section(logger.name_to_value, "actions/") == pytest.approx(expected)


def test_the_sample_of_actions_favours_no_step_of_an_episode():
    class Scripted(MADDPG):
        def act(self, observation, actions):
            super().act(observation, actions)
            actions[:] = self.num_timesteps % 4 == 0

    logs = one_log(small(Scripted, Game(length=4), learning_starts=999), 600)
    assert logs["actions/at_bound/a"] == pytest.approx(0.25, abs=0.03)


def certain(algorithm, game, **settings):
    """A model with gamma = 1/2, whose every network says 8 and never learns."""
    unscaled = {"normalize_values" if algorithm is MAPPO else "normalize_rewards": False}
    model = small(algorithm, game, policy_kwargs=unscaled, learning_rate=0.0, gamma=0.5, **settings)
    critics = model.policy.actor if issubclass(algorithm, IDQN) else model.policy.critic
    with th.no_grad():
        for name, parameter in critics.named_parameters():
            parameter.fill_(8.0 if name.endswith("bias") else 0.0)
    return model


@pytest.mark.parametrize("algorithm", [MAPPO, MADDPG, IDQN])
@pytest.mark.parametrize(("terminal", "realized", "largest"), [(True, 5, 5), (False, 5 + 8 / 8, 5 / (1 - 1 / 8))])
def test_values_stand_beside_the_discounted_return_that_followed(algorithm, terminal, realized, largest):
    # Agent a decides once, and then earns 2 + 4 / 2 + 4 / 4. After a time limit, the value of 8 stands in for the rest.
    game = Timetable(
        ["a", "b", "b"],
        team("a", "b", action=THREE_LEVELS),
        has_turns=True,
        terminal=terminal,
        pay=lambda game, agent: [2.0, 4.0, 4.0][game.t - 1] * (agent == "a"),
    )
    logs = one_log(certain(algorithm, game), 200)
    assert (logs["values/predicted/a"], logs["values/realized/a"]) == pytest.approx((8, realized))
    assert logs["values/largest_return"] == pytest.approx(largest)


def test_a_mixed_teams_value_stands_beside_its_mean_reward_until_its_last_member_ends():
    game = Game(
        team("a", "b", action=THREE_LEVELS),
        length=2,
        terminal=True,
        stays={"b": (0, 1)},
        pay=lambda game, agent: {"a": 4.0, "b": -2.0}[agent],
    )
    logs = one_log(certain(VDN, game), 200)
    assert (logs["values/predicted/b"], logs["values/realized/b"]) == pytest.approx((16, (4 - 2) / 2 + 4 / 2 / 2))


@pytest.mark.parametrize(("algorithm", "policy", "settings", "options"), CASES)
def test_every_family_logs_values_and_learns_as_if_nobody_watched(algorithm, policy, settings, options, monkeypatch):
    def train():
        model = small(algorithm, Masked(algorithm, policy), policy, options, **settings)
        return model, one_log(model, 60), th.get_rng_state()

    watched, logs, global_state = train()
    assert {"values/predicted/a", "values/realized/a", "actions/commonest/a"} <= logs.keys()
    monkeypatch.setattr(Tracker, "observe", lambda *args, **kwargs: None)
    unwatched, _, unwatched_state = train()
    assert same_weights(watched, unwatched)
    assert th.equal(global_state, unwatched_state)


def test_an_algorithm_without_critics_still_trains():
    class Uncritical(MADDPG):
        def build_networks(self):
            self.add_optimizer("actor", self.policy.actor)

        def update(self, batch):
            return

    logs = one_log(small(Uncritical, Game()), 100)
    assert "actions/std/a" in logs
    assert "values/predicted/a" not in logs


def test_contests_log_the_whole_envs_results_and_each_sides_actions_and_values():
    ppo = {"n_steps": 20, "n_epochs": 1}
    teams = {"a": (IPPO, ppo), "b": (MADDPG, {"learning_starts": 10, "buffer_size": 99, "batch_size": 8})}
    logs = one_log(MixedTeams(teams, succeeding(), seed=0, device="cpu"), 120)
    assert section(logs, "recent/") == {"ep_rew_mean": 3, "ep_rew/a": 4, "ep_rew/b": 2, "success_rate": 0.75}
    assert {"actions.a/std/a", "actions.b/std/b", "values.a/realized/a", "rollout/success_rate"} <= logs.keys()
    logs = one_log(League(IPPO, Game(), share_sides=True, seed=0, device="cpu", **ppo), 60)
    assert {"recent/ep_rew/b", "actions/std/a", "values/realized/a"} <= logs.keys()


def late_reporter():
    def inform(game, agent):
        return {"is_success": agent == "a"} | ({"late, \n<b>": 2.5} if len(game.history) > 100 else {})

    return Game(inform=inform)


def train_in(folder, *flags):
    settings = ["-params", "n_steps:20", "n_epochs:1"] if "--resume" not in flags else []
    assert main(["train", "--algo", "mappo", "--env", f"{__name__}:late_reporter", *flags, *settings]) == 0
    (run,) = RunFolder.within(folder)
    with run.progress.open() as file:
        return run, list(csv.DictReader(file))


def test_progress_csv_has_losses_and_late_columns_and_evaluations_have_successes(tmp_path):
    run, rows = train_in(tmp_path, "-f", str(tmp_path), "-n", "200", "--eval-freq", "22", "--eval-episodes", "2")
    assert list(rows[0])[:5] == ["timesteps", "seconds", "ep_rew_mean", "ep_rew/a", "ep_rew/b"]
    assert {row["env_max/late____b_"] for row in rows if int(row["timesteps"]) <= 100} == {"nan"}
    assert {row["env_max/late____b_"] for row in rows if int(row["timesteps"]) > 100} - {"nan"} == {"2.5"}
    assert sum(row["train/value_loss"] != "nan" for row in rows) == 9  # The last update comes after the last row.
    assert np.load(run.evaluations)["successes"].tolist() == [[0.5, 0.5]] * 9


def test_a_run_with_only_the_first_columns_resumes(tmp_path):
    run, before = train_in(tmp_path, "-f", str(tmp_path), "-n", "100")
    lines = run.progress.read_text().splitlines()
    run.progress.write_text("".join(",".join(line.split(",")[:5]) + "\n" for line in lines))
    _, rows = train_in(tmp_path, "--resume", str(run.path), "-n", "200")
    assert [list(row.values())[:5] for row in rows[: len(before)]] == [list(row.values())[:5] for row in before]
    assert {row["recent/ep_rew_mean"] for row in rows[: len(before)]} == {"nan"}
    assert rows[-1]["recent/ep_rew_mean"] == "5"
