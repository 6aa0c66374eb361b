"""Training under ``cost_limits``."""

from functools import partial

import gymnasium
import numpy as np
import pytest
import torch as th
from stable_baselines3.common import callbacks

from examples.charging import Depot
from sb3_marl import GASIL, IDDPG, IDQN, IPPO, MADDPG, MAPPO, League, MixedTeams, evaluate_agents, load, make_vec_env
from sb3_marl.callbacks import EvalCallback
from sb3_marl.imitation import record_demonstrations
from tests.families import action_for, each_base, each_family, each_of
from tests.games import LINE, UNIT, Game, Timetable, team
from tests.helpers import ONE, act, capture_logs, same_weights
from tests.helpers.buffers import sample
from tests.helpers.limits import fix_price, measured_costs, prices

SMALL = {"buffer_size": 200, "learning_starts": 10, "batch_size": 8, "seed": 0, "device": "cpu"}
pytestmark = pytest.mark.filterwarnings("ignore:The limit on")


def own_action(game, agent):
    return float(np.ravel(game.actions.get(agent, 0))[0])


def greedy_game(algorithm=MADDPG, unit=1.0, cost=own_action, length=1):
    """An agent earns its action, from -1 to 1. By default, that costs it up to 4."""
    spaces = team("a", "b", action=action_for(algorithm))
    return Game(spaces, length, pay=own_action, inform=lambda *args: {"cost": unit * 2 * (1 + cost(*args))})


def actions(model):
    return [float(np.ravel(action)[0]) for action in act(model, {"a": ONE, "b": ONE}).values()]


@pytest.fixture
def quick_multipliers(monkeypatch):
    monkeypatch.setattr("sb3_marl.training.limits.multiplier._UPDATES_PER_E_FOLD", 15)


@each_family
@pytest.mark.usefixtures("quick_multipliers")
def test_an_agent_gives_up_its_reward_for_its_limit_and_another_does_not(solve, algorithm):
    limits = {"cost": {"a": 0.01, "b": 100}}
    model = solve(partial(greedy_game, algorithm), updates=240, gamma=0.0, cost_limits=limits)
    first, second = actions(model)
    assert first < -0.5 < 0.5 < second


@pytest.mark.usefixtures("quick_multipliers")
@each_of(MAPPO)
def test_an_agent_keeps_the_limit_on_a_cost_that_it_causes_and_another_reports(solve):
    def game():
        return Game(
            length=1,
            pay=own_action,
            inform=lambda game, agent: {"cost": 1 + own_action(game, "b")} if agent == "a" else {},
        )

    assert actions(solve(game, updates=240, gamma=0.0, cost_limits={"cost": 0.01}))[1] < -0.5


@each_base
def test_the_costs_units_change_nothing(make_model):
    def learned(unit):
        return make_model(greedy_game(unit=unit, length=2), cost_limits={"cost": unit}).learn(60)

    plain, huge, tiny = map(learned, (1, 2**20, 2**-20))
    assert same_weights(plain, huge)
    assert same_weights(plain, tiny)
    assert not same_weights(plain, make_model(greedy_game(length=2)).learn(60))
    assert prices(huge)[0] * 2**20 == pytest.approx(prices(plain)[0])


@pytest.mark.parametrize("policy", ["MlpPolicy", "MlpLstmPolicy"])
@each_base
def test_the_measured_cost_is_that_of_the_deterministic_team(make_model, policy):
    """Exploration costs most here, since the cost grows with the action's square."""
    game = partial(greedy_game, cost=lambda *args: own_action(*args) ** 2 - 1, length=3)
    model = make_model(
        game(), policy, learning_rate=0.0, cost_limits={"cost": 9}, policy_kwargs={"normalize_observations": False}
    )
    logs = capture_logs(model)
    model.learn(90, log_interval=1)
    expected = evaluate_agents(model, game(), 1).infos["cost"]
    assert measured_costs(model) == pytest.approx([np.mean(list(expected.values()))], abs=1e-6)
    assert logs["deterministic_cost/cost"] == pytest.approx(measured_costs(model)[0])
    assert logs["multiplier/cost"] > 0


def test_a_probes_actions_are_replayed_and_are_no_part_of_a_rollout():
    game = greedy_game(length=3)
    model = MADDPG("MlpPolicy", game, cost_limits={"cost": 1}, **SMALL).learn(60)
    assert model.replay_buffer.arrays["actions"][:60, :1] == pytest.approx(np.array(game.actions_of("a")), abs=1e-6)
    model = MAPPO("MlpPolicy", greedy_game(length=3), n_steps=24, cost_limits={"cost": 1}, seed=0).learn(71)
    assert model.rollout_buffer.arrays["team.present"][:23, 0, 0].tolist().count(False) in (5, 6)


@pytest.mark.parametrize("settings", [{"n_steps": 1}, {"n_steps": 1, "td_lambda": 0.5, "sequence_length": 2}])
def test_a_replayed_reward_gets_todays_price_on_half_the_own_cost_and_half_the_mean(settings):
    """Agent c has no limit. Agent a is charged (2 + 4) / 2, and b (6 + 4) / 2."""
    game = Game(team("a", "b", "c"), inform=lambda game, agent: {"cost": {"a": 2, "b": 6, "c": 50}[agent]})
    options = {"policy_kwargs": {"normalize_rewards": False}} | SMALL | settings
    model = MADDPG("MlpPolicy", game, cost_limits={"cost": {("a", "b"): 1}}, **options).learn(20)
    for price in (0.5, 2):
        fix_price(model, price)
        th.testing.assert_close(
            sample(model, 4).rewards, th.tensor([[1 - 3 * price], [1 - 5 * price], [1.0]]).expand(3, 4)
        )


def test_costs_while_an_agent_waits_count_for_its_last_move():
    class Costly(Timetable):
        def step(self, actions):
            return *super().step(actions)[:4], {agent: {"cost": 2} for agent in "ab"}

    options = {"gamma": 1.0, "n_steps": 1, "policy_kwargs": {"normalize_rewards": False}} | SMALL
    game = Costly(["a", "b", "b"], has_turns=True, pay=lambda game, agent: 0.0)
    model = MADDPG("MlpPolicy", game, cost_limits={"cost": {"a": 1}}, **options).learn(30)
    fix_price(model, 1)
    batch = sample(model, 32)
    assert set(batch.rewards[0][batch.observations.acting[0] > 0].round(decimals=4).tolist()) == {-3 * 2}


def test_gasil_and_the_return_bound_take_limits():
    model = GASIL("MlpPolicy", greedy_game(length=2), cost_limits={"cost": 1}, ramp_episodes=1, **SMALL).learn(40)
    assert measured_costs(model)[0] > 0


@pytest.mark.parametrize("policy", ["MlpPolicy", "MlpLstmPolicy"])
@each_base
def test_a_run_resumes_exactly(make_model, algorithm, policy, tmp_path):
    def env():
        venv = make_vec_env(Depot, 3, env_kwargs={"n_chargers": 2})
        venv.unwrapped.max_cycles = 7
        return venv

    def build():
        settings = {"replay": {"train_freq": 4, "gradient_steps": 1}, "sequence_length": 2}
        return make_model(env(), policy, cost_limits={"overload": 0.1}, **settings)

    model = build().learn(93)
    model.save(tmp_path / "model")
    resumed = load(tmp_path / "model", env(), device="cpu")
    assert prices(resumed) == prices(model) != [0]
    assert same_weights(*(each.learn(90, reset_num_timesteps=False) for each in (model, resumed)))
    assert measured_costs(resumed) == measured_costs(model)


def test_a_bound_may_change_and_other_limits_need_a_new_buffer(tmp_path):
    model = MADDPG("MlpPolicy", greedy_game(), cost_limits={"cost": 100}, **SMALL).learn(30)
    before = prices(model)[0]
    model.cost_limits = {"cost": 0.1}
    assert prices(model.learn(1))[0] > before
    model.cost_limits = {"cost": {"a": 1}}
    with pytest.raises(ValueError, match="Only their bounds may change"):
        model.learn(1)
    MADDPG("MlpPolicy", greedy_game(), **SMALL).learn(30).save(tmp_path / "plain")
    with pytest.warns(UserWarning, match="starts empty"):
        assert prices(load(tmp_path / "plain", greedy_game(), cost_limits={"cost": 1}).learn(30))[0] > 0


def test_a_whole_buffer_without_the_costs_is_left_behind_like_any_other(tmp_path):
    MADDPG("MlpPolicy", greedy_game(), **SMALL).learn(30).save(tmp_path / "plain", include=["replay_buffer"])
    with pytest.warns(UserWarning, match="starts empty, without the checkpoint's steps"):
        model = load(tmp_path / "plain", greedy_game(), cost_limits={"cost": 1}).learn(20)
    assert model.replay_buffer.size() == 20


def test_a_model_from_logs_goes_on_under_limits_without_them(tmp_path):
    logs = record_demonstrations("random", greedy_game(length=3), 2)
    MADDPG("MlpPolicy", logs, **SMALL).learn_offline(1).save(tmp_path / "offline")
    with pytest.warns(UserWarning, match=r"starts empty, without the checkpoint's steps and its \d+ logged") as said:
        load(tmp_path / "offline", greedy_game(), cost_limits={"cost": 1}).learn(20)
    assert not any("load_replay_buffer" in str(warning.message) for warning in said)


def pumps(*numbers, costs=(1, 1, 1, 1)):
    names = [f"pump_{number}" for number in numbers]
    cost_of = dict(zip(names, costs, strict=False))
    return Game(team(*names), length=1, inform=lambda _, agent: {"cost": cost_of[agent]})


@pytest.mark.filterwarnings("ignore:The model is built anew")
@pytest.mark.parametrize(
    ("limits", "numbers", "restated"),
    [
        ({"pump_0": 3, "pump_1": 0.5}, (0, 1, 2), {"pump_0": 3, "pump_1": 0.5, ("pump_2",): 0.5}),
        ({"pump_0": 3, "pump_1": 0.5}, (7, 8), {("pump_7", "pump_8"): 0.5}),
        ({"pump_0": 0.5}, (0, 1, 2), {"pump_0": 0.5}),
    ],
)
def test_new_agents_of_a_role_whose_agents_all_have_limits_get_the_lowest(limits, numbers, restated):
    model = IPPO("MlpPolicy", pumps(0, 1), policy_groups="shared", cost_limits={"cost": limits})
    assert not evaluate_agents(model, pumps(*numbers), 1).keeps_limits
    model.set_env(pumps(*numbers))
    assert model.cost_limits == {"cost": restated}


@pytest.mark.filterwarnings("ignore:The model is built anew")
@pytest.mark.parametrize("limits", [{"pump_3": 2}, {("pump_0", "pump_1"): 2}])
def test_limits_that_are_passed_with_a_larger_env_name_its_agents(limits, tmp_path):
    IDDPG("MlpPolicy", pumps(0, 1), policy_groups="shared", **SMALL).save(tmp_path / "model")
    model = load(tmp_path / "model", pumps(0, 1, 2, 3), cost_limits={"cost": limits}).learn(30)
    assert model.cost_limits == {"cost": limits}
    assert measured_costs(model) == [1]
    with pytest.raises(ValueError, match="'pump_9', which matches no agent"):
        load(tmp_path / "model", pumps(0, 1), cost_limits={"cost": {"pump_9": 2}})


def test_a_contest_is_loaded_with_limits_for_each_side(tmp_path):
    League(IPPO, Timetable(["a", "b"], has_turns=True), share_sides=False).save(tmp_path / "league")
    league = load(tmp_path / "league", cost_limits={"cost": {"a": 1, "b": 7}})
    assert [league.model_for(agent)[0].cost_limits for agent in "ab"] == [{"cost": {"*": 1}}, {"cost": {"*": 7}}]


def test_a_larger_side_of_a_contest_has_one_limit():
    def game(n_pumps):
        costs = {"pump_0": 0, "pump_1": 0, "pump_2": 9, "other": 0}
        return Game(team(*list(costs)[:n_pumps], "other"), length=1, inform=lambda _, agent: {"cost": costs[agent]})

    limited = {"policy_groups": "shared", "cost_limits": {"cost": 5}}
    contest = MixedTeams({"pump_*": (IPPO, limited), "other": IPPO}, game(2))
    (verdict,) = evaluate_agents(contest, game(3), 1).verdicts()
    assert "was kept: 3 per agent" in verdict


def test_costs_that_add_up_to_the_bound_keep_it():
    game = partial(Game, length=3, inform=lambda *_: {"cost": 0.1})
    assert evaluate_agents(IPPO("MlpPolicy", game(), cost_limits={"cost": 0.3}), game(), 1).keeps_limits
    assert not evaluate_agents(IPPO("MlpPolicy", game(), cost_limits={"cost": 0.299}), game(), 1).keeps_limits


def test_a_baselines_cost_may_be_an_array_of_one_number_as_a_models_may():
    game = Game(length=3, inform=lambda *_: {"cost": np.array([2.0])})
    assert evaluate_agents("random", game, 1).infos["cost"]["a"].tolist() == [6]


def test_an_on_policy_model_takes_limits_in_the_middle_of_an_episode():
    model = MAPPO("MlpPolicy", greedy_game(length=5), n_steps=4, batch_size=4, seed=0).learn(7)
    model.cost_limits = {"cost": 1}
    assert measured_costs(model.learn(20))[0] > 0


def test_every_env_copy_is_probed_in_its_turn():
    costs = iter([0, 0, 0, 8])

    def game():
        cost = next(costs)
        return Game(length=1, inform=lambda *_: {"cost": cost})

    model = MAPPO("MlpPolicy", make_vec_env(game, 4), n_steps=5, cost_limits={"cost": 1}, seed=0).learn(40)
    assert measured_costs(model) == [2]


def test_an_agent_that_sits_episodes_out_is_measured_as_evaluations_do():
    class Visits(Game):
        def reset(self, seed=None, options=None):
            self.stays["b"] = (0, np.inf) if len(self.history) % 3 == 0 else (9, 9)
            return super().reset(seed)

    game = partial(Visits, length=1, inform=lambda *_: {"cost": 6})
    model = MAPPO("MlpPolicy", game(), n_steps=12, cost_limits={"cost": {"b": 9}}, seed=0).learn(24)
    assert measured_costs(model) == [2] == [evaluate_agents(model, game(), 3).infos["cost"]["b"].mean()]


def test_a_limit_that_nothing_has_measured_is_said_and_is_not_trained_offline():
    with pytest.warns(UserWarning, match="NOT CHECKED"):
        model = MADDPG("MlpPolicy", greedy_game(length=99), cost_limits={"cost": 1}, **SMALL).learn(20)
    with pytest.raises(ValueError, match="nothing would enforce the limit on cost"):
        model.learn_offline(1)


def test_a_leagues_sides_keep_their_tightest_limits_apart():
    game = partial(Timetable, ["a", "b"], has_turns=True)
    league = League(IPPO, game(), cost_limits={"cost": {"a": 1, "*": 100}})
    assert [league.model_for(agent)[0].cost_limits for agent in "ab"] == [{"cost": {"*": 1}}, {"cost": {"*": 100}}]
    with pytest.raises(ValueError, match="sides cannot share a model"):
        League(IPPO, game(), share_sides=True, cost_limits={"cost": 1})


def test_a_limit_that_was_not_kept_is_said_at_the_end():
    with pytest.warns(UserWarning, match="The limit on cost was NOT KEPT: .* against -1"):
        MADDPG("MlpPolicy", greedy_game(), cost_limits={"cost": -1}, **SMALL).learn(40)


@pytest.mark.parametrize(
    "build",
    [
        lambda env, limits: MixedTeams(
            {
                "a": (IDDPG, {"buffer_size": 99, "learning_starts": 9, "cost_limits": limits}),
                "b": (IPPO, {"n_steps": 4}),
            },
            env,
        ),
        lambda env, limits: League(IPPO, env, cost_limits=limits, n_steps=4),
    ],
)
def test_a_contests_side_has_its_own_limit(build):
    game = partial(Game, length=2, inform=lambda game, agent: {"cost": {"a": 1, "b": 50}[agent]})
    contest = build(game(), {"cost": {"a": 1.5}}).learn(120)
    assert measured_costs(contest.model_for("a")[0]) == [2]
    assert not contest.model_for("b")[0].cost_limits
    assert "cost of a was NOT KEPT: 2 per agent and episode, against 1.5" in repr(evaluate_agents(contest, game(), 1))


class SixValues(gymnasium.Env):
    observation_space, action_space = LINE, UNIT

    def reset(self, seed=None, options=None):
        return ONE, {}

    def step(self, action):
        return ONE, 1.0, 3.0, True, False, {"other": 7}


class SixByAgent(Game):
    def step(self, actions):
        observations, rewards, *rest = super().step(actions)
        return observations, rewards, {"a": 1.0, "b": 2.0}, *rest


class SixByPosition(SixValues):
    observation_space, action_space = gymnasium.spaces.Tuple([LINE] * 2), gymnasium.spaces.Tuple([UNIT] * 2)

    def reset(self, seed=None, options=None):
        return (ONE, ONE), {}

    def step(self, action):
        return (ONE, ONE), [1.0, 1.0], [2.0, 4.0], True, False, {}


@pytest.mark.parametrize(("env", "cost"), [(SixValues, 3), (SixByAgent, 7.5), (SixByPosition, 3)])
def test_the_third_of_six_values_is_the_cost(env, cost):
    assert measured_costs(MADDPG("MlpPolicy", env, cost_limits={"cost": 9}, **SMALL).learn(40)) == [cost]


@pytest.mark.parametrize(
    ("limits", "info", "message"),
    [
        (5, {}, "must be a dict by the key"),
        ({"cost": "low"}, {}, r"cost_limits\['cost'\] must be a finite number"),
        ({"cost": {"c*": 1}}, {}, "matches no agent"),
        ({"cots": 1}, {"cost": 1}, "no agent's info held 'cots'.*Did you mean 'cost'"),
        ({"cost": 1}, {"cost": np.nan}, "'cost' in the info of agent 'a' is nan"),
        ({"cost": 1}, {"cost": [1, 2]}, "Give one finite number"),
    ],
)
def test_refusals(limits, info, message):
    with pytest.raises(ValueError, match=message):
        IDQN(
            "MlpPolicy", Game(team("a", action=action_for(IDQN)), inform=lambda *_: info), cost_limits=limits, **SMALL
        ).learn(9)


def test_logs_hold_no_costs():
    with pytest.raises(ValueError, match="Logs do not hold.*cost_limits"):
        MADDPG("MlpPolicy", record_demonstrations("random", Game(), 1), cost_limits={"cost": 1}, **SMALL)


def test_the_best_model_is_the_best_one_within_its_limits(tmp_path):
    """In the four evaluations, the returns are 1, 9, 2 and 8, and only the second and the last cost too much."""
    scores = [1, 9, 2, 8]
    scored = Game(
        length=1,
        pay=lambda game, _: scores[len(game.history) - 1],
        inform=lambda game, _: {"cost": scores[len(game.history) - 1]},
    )
    bests = []

    class Notes(callbacks.BaseCallback):
        def _on_step(self):
            bests.append(self.parent.best_mean_reward)
            return True

    model = MADDPG("MlpPolicy", greedy_game(), cost_limits={"cost": 5}, **SMALL)
    logs = capture_logs(model)
    callback = EvalCallback(scored, None, Notes(), 1, 1, best_model_save_path=tmp_path, verbose=0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sb3_marl.training.scoring.opposed_sides.OpposedSides.for_model", lambda *_: ())
        model.learn(4, callback)
    assert bests == [1, 1, 2, 2]
    assert load(tmp_path / "best_model").num_timesteps == 3
    assert (logs["eval_env/cost"], logs["eval/keeps_limits"]) == (8, 0)


def test_a_best_model_that_breaks_a_lowered_bound_gives_way(tmp_path):
    scores = [9, 2]
    scored = Game(
        length=1,
        pay=lambda game, _: scores[len(game.history) - 1],
        inform=lambda game, _: {"cost": scores[len(game.history) - 1]},
    )
    model = MADDPG("MlpPolicy", greedy_game(), cost_limits={"cost": 10}, **SMALL)
    callback = EvalCallback(scored, n_eval_episodes=1, eval_freq=1, best_model_save_path=tmp_path, verbose=0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sb3_marl.training.scoring.opposed_sides.OpposedSides.for_model", lambda *_: ())
        model.learn(1, callback)
        model.cost_limits = {"cost": 5}
        with pytest.warns(UserWarning, match="best model so far does not keep"):
            model.learn(1, callback, reset_num_timesteps=False)
    assert callback.best_mean_reward == 2
    assert load(tmp_path / "best_model").num_timesteps == 2


def test_without_a_model_within_its_limits_there_is_no_best_one(tmp_path):
    model = MADDPG("MlpPolicy", greedy_game(), cost_limits={"cost": -1}, **SMALL)
    with pytest.warns(UserWarning, match="There is no best model"):
        model.learn(
            2, EvalCallback(make_vec_env(greedy_game, 3), eval_freq=1, best_model_save_path=tmp_path, verbose=0)
        )
    assert not list(tmp_path.iterdir())
    with pytest.raises(ValueError, match="Use sb3_marl.callbacks.EvalCallback"):
        model.learn(2, callbacks.EvalCallback(make_vec_env(greedy_game), best_model_save_path=tmp_path))


def test_a_missing_best_model_is_also_said_if_the_run_ends_between_evaluations():
    model = MADDPG("MlpPolicy", greedy_game(), cost_limits={"cost": -1}, **SMALL)
    with pytest.warns(UserWarning, match="There is no best model"):
        model.learn(3, EvalCallback(greedy_game, eval_freq=2, verbose=0))
