"""A shared actor serves, and goes on learning with, other numbers of agents than it was trained with."""

import copy
import io
import warnings

import numpy as np
import pytest
import torch as th
from gymnasium.spaces import Box, Discrete
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_marl import IDDPG, IDQN, IPPO, ISAC, MADDPG, MAPPO, QMIX, evaluate_agents, load, make_vec_env
from sb3_marl.callbacks import EvalCallback
from sb3_marl.cli import main
from sb3_marl.imitation import record_demonstrations
from sb3_marl.noise import GaussianNoise
from tests.families import action_for, each_of
from tests.games import LINE, UNIT, Game, noise, team
from tests.helpers import act, capture_logs, same_weights, values_of, weights
from tests.helpers.limits import prices

SEEN = Box(-9, 9, (2,))
SHARED = {"policy_groups": "shared"}


def chargers(count):
    return [f"charger_{number}" for number in range(count)]


def own_number(game, agent):
    """It differs by agent, so that the statistics of one agent are not those of the team."""
    return np.float32([game.possible_agents.index(agent) % 7, np.sin(game.t)])


def own_action(game, agent):
    return float(np.ravel(game.actions[agent])[0])


def depot(count=6, action=UNIT, others=None, **script):
    agents = team(*chargers(count), observed=SEEN, action=action) | (others or {})
    return Game(agents, **{"observe": own_number, "pay": own_action} | script)


def observations_of(agents, batch=()):
    rng = np.random.default_rng(0)
    return {agent: rng.normal(3, 3, (*batch, 2)).astype(np.float32) for agent in agents}


def assert_acts_as_its_actor(trained, observations, actions):
    assert list(actions) == list(observations)
    for agent, observation in observations.items():
        np.testing.assert_allclose(actions[agent], act(trained, {"charger_0": observation})["charger_0"], atol=1e-5)


def saved(model, **options):
    file = io.BytesIO()
    model.save(file, **options)
    file.seek(0)
    return file


def actor_weights(model):
    return {name: tensor for name, tensor in weights(model).items() if name.startswith("actor.")}


@each_of(IDDPG, MAPPO, QMIX)
@pytest.mark.parametrize("count", [3, 60])
def test_a_team_of_six_runs_and_learns_with_another_number(algorithm, make_model, count):
    action = action_for(algorithm)
    six = make_model(depot(6, action), **SHARED).learn(24)
    seen = observations_of(chargers(count), batch=(4,))
    assert_acts_as_its_actor(six, seen, act(six, seen))
    assert len({tuple(chosen.ravel()) for chosen in act(six, observations_of(chargers(60), (4,))).values()}) > 1

    env = depot(count, action)
    returns = evaluate_agents(six, env, 1).returns
    env.t = 0
    assert_acts_as_its_actor(six, {agent: own_number(env, agent) for agent in chargers(count)}, env.history[0][1])
    mean, _ = evaluate_policy(six, make_vec_env(depot(count, action)), 1)
    assert mean == pytest.approx(np.mean(list(returns.values())), abs=1e-4)

    with pytest.warns(UserWarning, match="built anew"):
        loaded = load(saved(six), depot(count, action))
    moved = copy.deepcopy(six)
    with pytest.warns(UserWarning, match="built anew"):
        moved.set_env(depot(count, action))
    assert (loaded.num_timesteps, moved.num_timesteps) == (0, 24)
    for model in (loaded, moved):
        assert model.agents == chargers(count)
        assert_acts_as_its_actor(six, seen, act(model, seen))
        before = actor_weights(model)
        assert not same_weights(actor_weights(model.learn(24)), before)
    np.testing.assert_array_equal(act(load(saved(moved)), seen)["charger_2"], act(moved, seen)["charger_2"])


def test_the_statistics_are_those_of_the_whole_group(make_model):
    model = make_model(depot(), **SHARED).learn(24)
    model.policy.normalizer.refresh()
    seen = observations_of(chargers(9))
    bigger = load(saved(model, exclude=["critic"]), depot(9))
    bigger.policy.normalizer.refresh()
    assert_acts_as_its_actor(model, seen, act(bigger, seen))


@each_of(IPPO)
def test_new_agents_obey_masks_and_need_them(make_model):
    def inform(game, agent):
        return {"action_mask": np.int8([1, 1, agent != "charger_4"])}

    model = make_model(depot(6, Discrete(3), inform=inform), **SHARED).learn(6)
    seen = observations_of(chargers(60), batch=(5,))
    masks = {agent: np.tile(np.eye(3)[number % 3], (5, 1)) for number, agent in enumerate(seen)}
    actions, _ = model.predict(seen, action_masks=masks)
    assert [set(chosen) for chosen in actions.values()] == [{0}, {1}, {2}] * 20
    assert model.actor_module("charger_9").needs_mask
    with pytest.raises(ValueError, match="Agent 'charger_9' was trained with action masks"):
        model.predict({"charger_9": np.ones(2)})
    with pytest.raises(ValueError, match="observation of agent 'charger_9' holds NaN"):
        model.predict({"charger_9": np.full(2, np.nan)}, action_masks={"charger_9": np.ones(3)})


def test_the_lstm_state_follows_each_agent_by_its_id(make_model):
    model = make_model(depot(), "MlpLstmPolicy", {"lstm_hidden_size": 4}, **SHARED)
    rng = np.random.default_rng(0)
    calls = [
        (["charger_1"], None),
        (["charger_9", "charger_1", "charger_7"], None),
        (["charger_1"], None),
        (chargers(20)[::-1], {"charger_7": [True, False]}),
        (["charger_7", "charger_9"], [False, True]),
        (chargers(20), None),
    ]
    state = None
    alone = dict.fromkeys(chargers(20))
    for agents, starts in calls:
        seen = {agent: rng.normal(size=(2, 2)) for agent in agents}
        actions, state = model.predict(seen, state, starts, deterministic=True)
        for agent in alone:
            own_starts = starts.get(agent) if isinstance(starts, dict) else starts
            # An agent that is not asked only hears of the starts, for which another agent is asked here.
            asked = {"charger_0": seen[agent]} if agent in seen else {"charger_5": np.zeros((2, 2))}
            own_starts = True if alone[agent] is None else own_starts
            expected, alone[agent] = model.predict(asked, alone[agent], own_starts, deterministic=True)
            if agent in seen:
                np.testing.assert_allclose(actions[agent], expected["charger_0"], atol=1e-6)
    with pytest.raises(ValueError, match="state must be None"):
        model.predict({"charger_9": np.ones(2)}, state)


def test_agents_that_are_known_by_position_may_come_in_a_longer_list(make_model):
    model = make_model(Game(team("agent_0", "agent_1")), **SHARED)
    actions = act(model, [np.float32([number]) for number in range(5)])
    assert len(actions) == 5
    assert actions[4] == pytest.approx(act(model, {"agent_0": np.float32([4])})["agent_0"], abs=1e-6)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "policy_groups='shared' or 'by_role'"),
        ({"policy_groups": {"first": chargers(3), "second": chargers(6)[3:]}}, "one shared actor"),
        (SHARED | {"policy_kwargs": {"agent_index": True}}, "'agent_index': False.*recommend"),
    ],
)
def test_actors_for_one_number_are_refused_with_the_fix(make_model, settings, message):
    model = make_model(depot(), **settings)
    for call in (
        lambda: model.predict({"charger_9": np.ones(2)}),
        lambda: model.predict(make_vec_env(depot(9)).reset()),
        lambda: model.actor_module("charger_9"),
        lambda: model.set_env(depot(3)),
        lambda: load(saved(model), depot(9)),
        lambda: evaluate_agents(model, depot(9)),
        lambda: model.learn(1, EvalCallback(depot(9))),
    ):
        with pytest.raises(ValueError, match=message):
            call()


def test_one_agent_scales_only_if_its_actor_is_declared_shared(make_model):
    seen = observations_of(chargers(3))
    shared = make_model(depot(1), **SHARED)
    assert_acts_as_its_actor(shared, seen, act(shared, seen))
    with pytest.raises(ValueError, match="one shared actor"):
        act(make_model(depot(1)), seen)


def test_another_role_or_other_spaces_are_refused(make_model):
    model = make_model(depot(), **SHARED)
    with pytest.raises(ValueError, match="Unknown agent 'chager_1'. Did you mean 'charger_1'"):
        model.predict({"chager_1": np.ones(2)})
    for env, message in [
        (depot(others=team("chager_6", observed=SEEN)), "Unknown agent 'chager_6'"),
        (depot(others=team("charger_6")), "Agent 'charger_6' has the observation space"),
    ]:
        for call in (model.set_env, lambda env: evaluate_agents(model, env)):
            with pytest.raises(ValueError, match=message):
                call(env)


@pytest.mark.filterwarnings("ignore:The model is built anew")
def test_settings_that_name_agents_follow_the_roles(make_model):
    def with_hub(count):
        return depot(count, others=team("hub", observed=LINE), observe=noise)

    groups = {"chargers": chargers(6)}
    noises = {tuple(chargers(6)): GaussianNoise(0.3), "hub": None}
    model = make_model(with_hub(6), policy_groups=groups, action_noise=noises, critic_scope={"charger_*": "self"})
    hub_action = act(model, {"hub": np.ones(1)})
    for count in (2, 8):
        model.set_env(with_hub(count))
        assert model.policy_groups == {"chargers": chargers(count)}
        assert list(model.action_noise) == [tuple(chargers(count)), "hub"]
        assert model.critic_scope == {"charger_*": "self"}
        assert act(model, {"charger_11": np.ones(2), "hub": np.ones(1)})["hub"] == pytest.approx(hub_action["hub"])
    model.learn(12)


@pytest.mark.parametrize(
    ("algorithm", "options", "count"),
    [(ISAC, {}, 9), (IPPO, {}, 1), (IDQN, {}, 9), (MADDPG, {"pooled_critic": True}, 9)],
)
def test_critics_that_do_not_depend_on_the_number_are_kept(algorithm, make_model, options, count):
    action = action_for(algorithm)
    model = make_model(depot(6, action), policy_kwargs=options, **SHARED).learn(24)
    with warnings.catch_warnings(action="error"):
        resized = load(saved(model, exclude=model.extras), depot(count, action))
    seen = observations_of(chargers(min(count, 6)))
    assert values_of(resized, seen) == pytest.approx(values_of(model, seen), abs=1e-4)
    if algorithm is ISAC:
        assert th.equal(resized.policy.temperature.logarithm, model.policy.temperature.logarithm)


def test_new_critics_and_dropped_steps_are_said_and_the_actors_wait(make_model):
    model = make_model(depot(), **SHARED).learn(24)
    logs = capture_logs(model)
    model.note = print
    model.buffer_size = 100
    with pytest.warns(UserWarning, match="Only the actors carry over.*stored steps do not fit it, and are dropped"):
        model.set_env(depot(9))
    assert (model.replay_buffer.size(), model.replay_buffer.buffer_size, model.note) == (0, 100, print)
    before = actor_weights(model)
    assert same_weights(actor_weights(model.learn(24, log_interval=1)), before)
    assert "train/q/charger_8" in logs


@pytest.mark.filterwarnings("ignore:The model is built anew", "ignore:The limit on")
def test_cost_limits_cover_the_new_agents_and_keep_their_multipliers(make_model):
    def costly(count):
        return depot(count, inform=lambda game, agent: {"cost": float(agent not in chargers(6)) + 0.1})

    model = make_model(costly(6), cost_limits={"cost": {tuple(chargers(6)): 1.0}}, **SHARED).learn(24)
    assert "was kept" in evaluate_agents(model, costly(3), 1).verdicts()[0]
    assert not evaluate_agents(model, costly(9), 1).keeps_limits
    callback = EvalCallback(costly(9), n_eval_episodes=1, eval_freq=1, verbose=0)
    with pytest.warns(UserWarning, match="best model"):
        model.learn(1, callback)
    before = prices(model)
    model.set_env(costly(9))
    assert model.cost_limits == {"cost": {tuple(chargers(9)): 1.0}}
    assert prices(model) == before != [0]
    model.learn(12)


def test_a_failed_change_loses_nothing(make_model):
    model = make_model(depot(), **SHARED).learn(24)
    before = weights(model)
    model.buffer_size = 10**13
    with pytest.raises(ValueError, match="buffer_size"):
        model.set_env(depot(60))
    model.buffer_size = 5000
    assert same_weights(model, before)
    assert model.learn(6).replay_buffer.size() == 30

    class Grow(BaseCallback):
        def _on_step(self):
            self.model.set_env(depot(9))

    with pytest.raises(ValueError, match="cannot change during learn"):
        model.learn(1, Grow())


@pytest.mark.filterwarnings("ignore:The model is built anew")
def test_eval_callback_scores_another_number_also_after_a_change(make_model):
    def two_roles(count):
        return depot(count, others=team("van_0", "van_1", observed=SEEN))

    model = make_model(two_roles(6), policy_groups="by_role", replay={"learning_starts": 100})
    expected = evaluate_agents(model, two_roles(9), 1).mean
    callback = EvalCallback(two_roles(9), n_eval_episodes=1, eval_freq=1, verbose=0)
    for count in (6, 9, 3):
        model.set_env(two_roles(count))
        callback.last_mean_reward = None
        model.learn(1, callback)
        assert callback.last_mean_reward == pytest.approx(expected, abs=1e-4)


@pytest.mark.filterwarnings("ignore:The model is built anew")
def test_a_model_from_logs_goes_on_with_more_agents(make_model):
    model = make_model(record_demonstrations("random", depot(), 2), **SHARED).learn_offline(2)
    assert set(record_demonstrations(model, depot(9), 1).agents) == set(chargers(9))
    seen = observations_of(chargers(9))
    resized = load(saved(model), depot(9))
    assert_acts_as_its_actor(model, seen, act(resized, seen))
    assert resized.learn(12).replay_buffer.size() == 12


@each_of(IPPO)
def test_an_entity_policy_is_evaluated_with_other_numbers_of_entities(make_model):
    def spread(count):
        return make_vec_env("batched/simple_spread", env_kwargs={"N": count, "entity_observations": True})

    model = make_model(spread(2), "EntityPolicy", **SHARED)
    expected = evaluate_agents(load(saved(model), spread(3)), spread(3), 1, seed=0).mean
    assert evaluate_agents(model, spread(3), 1, seed=0).mean == expected


def test_the_command_line_scores_more_agents(make_model, tmp_path, capsys):
    make_model(depot(), **SHARED).save(tmp_path / "six")
    env = f"{__name__}:depot"
    flags = ["--env", env, "--env-kwargs", "count:9", "--episodes", "1", "--no-random"]
    assert main(["eval", str(tmp_path / "six.zip"), *flags]) == 0
    assert "charger_8" in capsys.readouterr().out
