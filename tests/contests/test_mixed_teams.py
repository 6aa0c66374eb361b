"""An algorithm for each side, all learning from the same steps."""

import copy
import io
from functools import partial

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from stable_baselines3.common.callbacks import CheckpointCallback

from sb3_marl import (
    IDQN,
    IPPO,
    MADDPG,
    MAPPO,
    QMIX,
    CheckpointError,
    League,
    MixedTeams,
    export_onnx,
    load,
    make_vec_env,
)
from sb3_marl.wrappers import FixedAgents
from tests.games import LINE, UNIT, Game, Timetable, clock, one_shot, team
from tests.helpers import ONE, act, capture_logs, rewrite, same_weights
from tests.helpers.buffers import stored
from tests.helpers.contests import is_logged

REPLAY = {"buffer_size": 200, "learning_starts": 16, "batch_size": 16}
ROLLOUT = {"n_steps": 5, "batch_size": 16, "n_epochs": 1}


def tag(n_envs=4):
    return make_vec_env("batched/simple_tag", n_envs, env_kwargs={"max_cycles": 7})


def mixed(prey=IPPO, **settings):
    return MixedTeams({"adversary_*": (MADDPG, REPLAY), "agent_*": (prey, ROLLOUT | settings)}, tag(), seed=0)


def same_sides(first, second):
    return all(same_weights(first.model_for(agent)[0], second.model_for(agent)[0]) for agent in first.agents)


def test_each_side_learns_its_own_best_move():
    """``a`` earns its action, and ``b`` earns 1 for the action 2."""
    spaces = {"a": (LINE, UNIT), "b": (LINE, Discrete(3))}
    game = partial(
        one_shot, spaces, lambda game, agent: float(game.actions["a"][0] if agent == "a" else game.actions["b"] == 2)
    )
    teams = {"a": (MADDPG, REPLAY | {"learning_rate": 0.02}), "b": (IPPO, ROLLOUT | {"learning_rate": 0.02})}
    chosen = act(MixedTeams(teams, make_vec_env(game, 8), seed=0).learn(400), {"a": ONE, "b": ONE})
    assert chosen["a"] > 0.8
    assert chosen["b"] == 2


def test_a_side_stores_its_own_actions_and_rewards_and_sees_the_others():
    spaces = {"a": (LINE, UNIT), "b": (Box(-9, 9, (2,)), Discrete(3)), "c": (LINE, UNIT)}
    views = {"a": lambda t: [t], "b": lambda t: [10 + t, 20], "c": lambda t: [30 + t]}
    game = Game(
        spaces,
        observe=lambda game, agent: np.float32(views[agent](game.t)),
        pay=lambda game, agent: "abc".index(agent),
        stays={"a": (0, 1)},
    )
    teams = MixedTeams({("a", "b"): (IPPO, ROLLOUT), "c": (MADDPG, REPLAY)}, game).learn(2)
    batch = stored(teams.model_for("c")[0])
    assert batch.rewards.tolist() == [[2, 2]]
    assert batch.observations.vectors[0].flatten().tolist() == [30, 31]
    assert batch.actions[0].flatten().tolist() == pytest.approx(np.ravel(game.actions_of("c")))
    assert batch.observations.state[0].T.tolist() == [[1, 0, 1, 10, 20], [0, 0, 1, 11, 20]]


@pytest.mark.parametrize(("algorithm", "sees_others"), [(MAPPO, True), (IPPO, False)])
def test_only_a_central_critic_reads_the_other_sides(algorithm, sees_others):
    def first_value(shown):
        game = Game(observe=lambda game, agent: ONE * (shown if agent == "b" else 1))
        plain = ROLLOUT | {"policy_kwargs": {"normalize_observations": False, "normalize_values": False}}
        teams = MixedTeams({"a": (algorithm, plain), "b": (IPPO, ROLLOUT)}, game, seed=0).learn(1)
        return teams.model_for("a")[0].rollout_buffer.arrays["values"][0, 0, 0]

    assert (first_value(1) != first_value(2)) == sees_others


def test_sides_take_turns():
    game = partial(Timetable, ["a", "b", "b", "a"], team("a", "b", action=Discrete(2)), observe=clock, has_turns=True)
    teams = MixedTeams({"a": (QMIX, REPLAY | {"gamma": 0.5}), "b": (MAPPO, ROLLOUT)}, game()).learn(4)
    batch = stored(teams.model_for("a")[0])
    assert (batch.rewards[0] * batch.observations.counted[0]).tolist() == [1 + 2 / 2 + 3 / 4, 0, 0, 4]


def test_a_run_resumes_bit_for_bit(tmp_path):
    recurrent = {
        "policy": "MlpLstmPolicy",
        "sequence_length": 4,
        "policy_kwargs": {"net_arch": [8], "lstm_hidden_size": 4},
    }
    sides = {"adversary_*": (MADDPG, REPLAY | recurrent), "agent_*": (IPPO, ROLLOUT | recurrent)}
    unbroken = MixedTeams(sides, tag(), seed=0)
    unbroken.learn(
        56, lambda names, _: unbroken.num_timesteps != 32 or unbroken.save(tmp_path / "run", include="buffers") or True
    )
    resumed = load(tmp_path / "run", tag())
    assert not same_sides(resumed, unbroken)
    assert same_sides(resumed.learn(24, reset_num_timesteps=False), unbroken)
    twin = copy.deepcopy(resumed)
    assert same_sides(twin.learn(12, reset_num_timesteps=False), resumed.learn(12, reset_num_timesteps=False))


def test_actors_alone_predict_the_same_in_every_form():
    teams = mixed(policy="MlpLstmPolicy").learn(40)
    teams.save(file := io.BytesIO(), exclude=["critic"])
    joint = tag().reset()
    by_agent = {agent: teams.roster.unpack(joint, agent) for agent in reversed(teams.agents)}
    actions, state = MixedTeams.load(file).predict(by_agent, deterministic=True)
    assert list(actions) == list(by_agent)
    assert np.column_stack([actions[agent] for agent in teams.agents]).tolist() == act(teams, joint).tolist()
    assert teams.predict({"adversary_0": by_agent["adversary_0"]}, state)[1][1][0].any()
    assert not teams.predict({"adversary_0": by_agent["adversary_0"]}, state, np.ones(4))[1][1][0].any()


def test_logs_and_callbacks(tmp_path):
    teams = mixed()
    logs = capture_logs(teams)
    teams.learn(80, CheckpointCallback(10, tmp_path))
    assert {"train.adversary_0/critic_loss", "train.agent_0/value_loss", "rollout/ep_rew/agent_0"} <= logs.keys()
    assert load(tmp_path / "rl_model_40_steps").num_timesteps == 40


def test_sides_only_gather_metrics_while_the_contest_has_a_log():
    teams = mixed().learn(20)
    assert not any(is_logged(teams.model_for(agent)[0]) for agent in teams.agents)
    capture_logs(teams)
    assert all(is_logged(teams.learn(4).model_for(agent)[0]) for agent in teams.agents)


def test_a_sides_model_that_gets_an_env_of_its_own_leaves_the_contest_intact():
    teams = mixed().learn(20)
    prey, _ = teams.model_for("agent_0")
    prey.set_env(FixedAgents(tag(2), {"adv*": "random"}))
    assert (prey.learn(6).num_timesteps, teams.num_timesteps) == (6, 20)
    assert teams.learn(20, reset_num_timesteps=False).num_timesteps == prey.num_timesteps == 40


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: MixedTeams({"adversary_*": IDQN}, tag()), "no algorithm for 'agent_0'"),
        (lambda: MixedTeams({"*": IDQN, "agent_0": IDQN}, tag()), "names agent 'agent_0' twice"),
        (lambda: MixedTeams({"*": (IDQN, 0.1)}, tag()), "with a dict of settings"),
        (lambda: MixedTeams({"*": dict}, tag()), "must be a subclass of"),
        (lambda: MixedTeams({"*": (IDQN, {"distributed": True})}, tag()), "Pass distributed to MixedTeams itself"),
        (lambda: League(IPPO, "CartPole-v1"), "several agents"),
        (lambda: League(IPPO, tag(), sides="shared"), "nobody to play against"),
        (lambda: League(IPPO, tag(), pool_size=0), "pool_size"),
        (lambda: League(IPPO("MlpPolicy", tag()), tag()), "must be a class, such as IPPO"),
        (lambda: mixed(MAPPO).model_for("agent_0")[0].set_env(FixedAgents(tag(), {"adv*": "random"})), "was one side"),
        (lambda: export_onnx(mixed(), "unwritten"), "Name the agent"),
        (lambda: mixed().model_for("agent_0")[0].learn(1), "one side of a League or of MixedTeams"),
    ],
)
def test_refusals(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_a_misspelt_argument_of_the_league_is_named():
    with pytest.raises(TypeError, match="Did you mean 'pool_size'"):
        League(IPPO, tag(), pool_sise=3)


@pytest.mark.parametrize("damage", [{"sides": None}, {"progress": {}}, {"team": 3}])
def test_a_damaged_file_is_reported_as_such(tmp_path, damage):
    mixed().save(tmp_path / "whole.zip")
    with pytest.raises(CheckpointError, match=r"damaged\.zip"):
        load(rewrite(tmp_path / "whole.zip", tmp_path / "damaged.zip", damage))
