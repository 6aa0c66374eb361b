"""``"jaxmarl/<name>"`` beside JaxMARL itself. The tests share their envs' sizes, as each new one is compiled."""

import io
import json
import sys
from contextlib import redirect_stderr, redirect_stdout

import numpy as np
import pytest

from sb3_marl import MAPPO, QMIX, check_env, evaluate_agents, make_vec_env
from sb3_marl.cli import main
from tests.helpers import capture_logs, finite, same_weights
from tests.helpers.envs import jaxmarl_episodes, report_state

N_ENVS = 32
STOP = 4
SHOOT_FIRST = 5

pytestmark = pytest.mark.usefixtures("quick_compiling")


def marines(seed=0, **env_kwargs):
    return make_vec_env("jaxmarl/3m", N_ENVS, seed=seed, env_kwargs=env_kwargs)


def seen(env, observation):
    """Each agent's observations, in all copies."""
    roster = env.unwrapped.sb3_marl_roster
    return [roster.unpack(observation, agent) for agent in roster.agents]


def seen_in_one_copy(env, observation):
    roster = env.unwrapped.sb3_marl_roster
    with_copy_axis = {key: array[None] for key, array in observation.items()}
    return [roster.unpack(with_copy_axis, agent, 0) for agent in roster.agents]


def staged_battle(health, armed):
    """In copy 0, the three allies and then the three enemies have this health, and face each other within range."""
    env = marines()
    report_state(env.unwrapped)
    env.reset()
    units = jaxmarl_episodes(env).env_state.state
    units.unit_positions[0] = [[14, 14], [14, 16], [14, 18], [17, 14], [17, 16], [17, 18]]
    units.unit_health[0] = health
    units.unit_alive[0] = np.array(health) > 0
    units.unit_weapon_cooldowns[0] = np.where(armed, 0, 1000)
    return env


def step_all(env, actions):
    return env.step(np.tile(actions, (N_ENVS, 1)))


def play_beside_jaxmarl(env, n_steps, rng):
    """Yield what copy 0 and JaxMARL's own ``step_env`` make of the same actions, from the same state and random key."""
    import jax

    theirs = env.unwrapped.env
    step = jax.jit(theirs.step_env)
    observation = env.reset()
    key, state, _ = jax.tree.map(lambda array: array[0].copy(), jaxmarl_episodes(env))
    for _ in range(n_steps):
        masks = observation["block0.mask"]
        actions = (rng.random(masks.shape) * masks).argmax(axis=2)
        observation, _, dones, infos = env.step(actions)
        key, step_key = jax.random.split(key)
        expected, state, *results = step(step_key, state, dict(zip(theirs.agents, actions[0], strict=True)))
        ours = infos[0]["terminal_observation"] if dones[0] else {name: part[0] for name, part in observation.items()}
        yield ours, dones[0], infos[0], (expected, state, *results)
        if dones[0]:
            return


def test_a_battle_is_that_of_jaxmarl_up_to_its_last_observation():
    import jax

    env = marines()
    report_state(env.unwrapped)
    theirs = env.unwrapped.env
    available = jax.jit(theirs.get_avail_actions)
    steps = list(play_beside_jaxmarl(env, 101, np.random.default_rng(0)))
    for ours, done, info, (expected, state, rewards, dones, _) in steps:
        assert done == dones["__all__"]
        masks = available(state)
        views = seen_in_one_copy(env, ours)
        for agent, own, reward in zip(theirs.agents, views, info["agent_rewards"], strict=True):
            np.testing.assert_allclose(own["observation"], expected[agent], atol=1e-4)
            np.testing.assert_array_equal(own["action_mask"], masks[agent])
            assert reward == pytest.approx(float(rewards[agent]), abs=1e-6)
        np.testing.assert_allclose(ours["team.state"], expected["world_state"], atol=1e-4)
    assert done
    assert sum(info["agent_rewards"][0] for _, _, info, _ in steps) > 0


@pytest.mark.parametrize(
    ("armed", "reward", "won"),
    [([1, 0, 0, 0, 0, 0], 1 + 1 / 135, True), ([0, 0, 0, 1, 0, 0], 0, False), ([1, 0, 0, 1, 0, 0], 1 / 135, False)],
    ids=["win", "loss", "draw"],
)
def test_the_fall_of_an_army_is_a_true_end(armed, reward, won):
    env = staged_battle([1, 0, 0, 1, 0, 0], armed)
    observation, _, dones, infos = step_all(env, [SHOOT_FIRST, STOP, STOP])
    assert dones.tolist() == [True] + [False] * (N_ENVS - 1)
    assert infos[0]["agent_terminated"].all()
    assert not infos[0]["TimeLimit.truncated"]
    assert infos[0]["is_success"] is won
    assert "is_success" not in infos[1]
    assert infos[0]["agent_rewards"] == pytest.approx([reward] * 3)
    # Each unit has ten features in the state, and the first is its health.
    last_health = infos[0]["terminal_observation"]["team.state"][:60:10]
    assert last_health == pytest.approx([(1 - armed[3]) / 45, 0, 0, (1 - armed[0]) / 45, 0, 0])
    assert observation["team.state"][0, :60:10].tolist() == [1] * 6


def test_a_dead_unit_can_only_stop_and_still_gets_the_reward():
    env = staged_battle([45, 1, 45, 45, 45, 45], armed=[0, 0, 0, 0, 1, 0])
    observation, _, _, infos = step_all(env, [STOP] * 3)
    dead = seen(env, observation)[1]
    assert np.flatnonzero(dead["action_mask"][0]).tolist() == [STOP]
    assert not dead["observation"][0].any()
    assert not infos[0]["agent_terminated"].any()
    jaxmarl_episodes(env).env_state.state.unit_weapon_cooldowns[0, 0] = 0
    assert step_all(env, [SHOOT_FIRST, STOP, STOP])[3][0]["agent_rewards"] == pytest.approx([9 / 135] * 3)


@pytest.mark.parametrize("wins_at_the_limit", [False, True])
def test_the_time_limit_truncates_when_jaxmarl_is_done(wins_at_the_limit):
    env = staged_battle([45, 45, 45, 1, 0, 0], armed=[0] * 6)
    for _ in range(100):
        assert not step_all(env, [STOP] * 3)[2][0]
    units = jaxmarl_episodes(env).env_state.state
    assert not units.done[0]
    assert units.step[0] == env.unwrapped.env.max_steps  # JaxMARL's next step is its last.
    units.unit_weapon_cooldowns[0, 0] = 0 if wins_at_the_limit else 1000
    _, _, dones, infos = step_all(env, [SHOOT_FIRST, STOP, STOP])
    assert dones[0]
    assert infos[0]["agent_terminated"].tolist() == [wins_at_the_limit] * 3
    assert infos[0]["agent_truncated"].tolist() == [not wins_at_the_limit] * 3
    assert infos[0]["is_success"] is wins_at_the_limit
    assert seen_in_one_copy(env, infos[0]["terminal_observation"])[0]["observation"].any()


def shoot_on_sight(observations):
    return {agent: np.flatnonzero(own["action_mask"])[-1] for agent, own in observations.items()}


def test_a_battle_depends_on_its_own_seed_alone():
    first = evaluate_agents(shoot_on_sight, marines(), N_ENVS, seed=0)
    second = evaluate_agents(shoot_on_sight, marines(), N_ENVS - 8, seed=8)
    assert len(set(first.lengths)) > 1
    assert first.lengths[8:].tolist() == second.lengths.tolist()
    assert first.returns["ally_0"][8:].tolist() == second.returns["ally_0"].tolist()


def test_mappo_learns_to_win_and_the_rate_is_logged_and_evaluated(tmp_path, capsys):
    settings = {"policy_groups": "shared", "critic_scope": "state", "n_steps": 32, "n_epochs": 2, "batch_size": 256}
    model = MAPPO("MlpPolicy", marines(), seed=0, learning_rate=4e-3, **settings)
    logs = capture_logs(model)
    model.learn(2048)
    assert logs["rollout/success_rate"] < 0.05
    model.learn(30_000, reset_num_timesteps=False)
    assert logs["rollout/success_rate"] > 0.1
    assert logs["recent/success_rate"] > 0.1

    result = evaluate_agents(model, marines(), N_ENVS, seed=0)
    assert 0.2 < result.success_rate < 1
    assert result.successes.tolist() == (result.returns["ally_0"] > 1.5).tolist()  # Only a win earns the bonus.

    model.save(tmp_path / "model")
    command = ["eval", str(tmp_path / "model.zip"), "--env", "jaxmarl/3m", "--episodes", str(N_ENVS), "--seed", "0"]
    assert main(command) == 0
    assert f"Success rate: {result.success_rate:.2%}" in capsys.readouterr().out
    assert main([*command, "--baseline", "random", "--json", str(tmp_path / "scores.json")]) == 0
    assert "Success rate of random: 0.00%" in capsys.readouterr().err
    assert json.loads((tmp_path / "scores.json").read_text())["runs"][0]["successes"] == result.successes.tolist()


def test_a_resumed_run_equals_an_unbroken_one(tmp_path):
    def new_model():
        return QMIX("MlpPolicy", marines(), seed=0, learning_starts=64, batch_size=8, buffer_size=2000, **steady)

    steady = {"exploration_initial_eps": 0.5, "exploration_final_eps": 0.5, "gradient_steps": 1}
    unbroken = new_model().learn(40 * N_ENVS)
    new_model().learn(10 * N_ENVS).save(tmp_path / "model", include=["replay_buffer"])
    same_map = make_vec_env("jaxmarl/HeuristicEnemySMAX", N_ENVS, seed=99, env_kwargs={"scenario": "3m"})
    resumed = QMIX.load(tmp_path / "model", same_map).learn(30 * N_ENVS, reset_num_timesteps=False)
    assert same_weights(resumed, unbroken)


def test_a_battle_is_drawn_without_its_dead_and_passes_the_checker():
    env = marines(render_mode="rgb_array")
    assert check_env(env, verbose=False).errors == []
    before = env.get_images()[0]
    jaxmarl_episodes(env).env_state.state.unit_alive[0, 3:] = False
    after = env.get_images()[0]
    assert before.shape == (512, 512, 3)
    assert len(np.unique(after.reshape(-1, 3), axis=0)) < len(np.unique(before.reshape(-1, 3), axis=0))


@pytest.mark.parametrize("name", ["overcooked", "overcooked_v2"])
def test_a_kitchen_is_that_of_jaxmarl_and_only_runs_out_of_time(name):
    env = make_vec_env(f"jaxmarl/{name}", 2, seed=0, env_kwargs={"max_steps": 300, "reward_shaping": 0.5})
    report_state(env.unwrapped)
    steps = list(play_beside_jaxmarl(env, 300, np.random.default_rng(0)))
    for ours, done, info, (expected, _, rewards, dones, extras) in steps:
        assert done == dones["__all__"]
        views = seen_in_one_copy(env, ours)
        for agent, own, reward in zip(("agent_0", "agent_1"), views, info["agent_rewards"], strict=True):
            np.testing.assert_array_equal(own, expected[agent])
            assert reward == float(rewards[agent]) + 0.5 * float(extras["shaped_reward"][agent])
        np.testing.assert_array_equal(ours["team.state"], np.ravel(expected["agent_0"]))
    assert any(info["agent_rewards"].any() for _, _, info, _ in steps)
    assert info["agent_truncated"].all()
    assert not info["agent_terminated"].any()
    assert "is_success" not in info
    assert finite(MAPPO("MlpPolicy", env, n_steps=4).learn(8))


@pytest.mark.parametrize(
    ("name", "env_kwargs", "message"),
    [
        ("2s3y", {}, "Did you mean '2s3z'"),
        ("hanabi", {}, "has no adapter"),
        ("3m", {"num_allies": 4}, "fixes the armies"),
        ("3m", {"max_step": 4}, "Did you mean 'max_steps'"),
        ("3m", {"max_steps": 0}, "max_steps must be a whole number"),
        ("3m", {"attack_mode": "nearest"}, "attack_mode cannot be"),
        ("3m", {"unit_type_health": [45]}, "a number for each of the 6 unit types"),
        ("HeuristicEnemySMAX", {"scenario": "3n"}, "scenario cannot be"),
        ("overcooked", {"layout": "cramped"}, "Did you mean 'cramped_room'"),
        ("overcooked_v2", {"layout": "cramped_rom"}, "Did you mean 'cramped_room'"),
        ("overcooked", {"reward_shaping": -1}, "reward_shaping must be"),
    ],
)
def test_bad_names_and_arguments_are_refused(name, env_kwargs, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make_vec_env(f"jaxmarl/{name}", env_kwargs=env_kwargs)


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "jaxmarl", None)
    with pytest.raises(ImportError, match=r"pip install 'sb3_marl\[jaxmarl\]'"):
        make_vec_env("jaxmarl/3m")


def test_importing_jaxmarl_prints_nothing_and_leaves_a_notebooks_streams_alone(monkeypatch, capfd):
    marines()
    for module in ("jaxmarl", "jaxmarl.registration", "jaxmarl.environments"):
        monkeypatch.delitem(sys.modules, module)
    streams = io.StringIO(), io.StringIO()
    with redirect_stdout(streams[0]), redirect_stderr(streams[1]):
        marines()
        assert (sys.stdout, sys.stderr) == streams
    sys.__stdout__.flush()
    assert streams[0].getvalue() == capfd.readouterr().out == ""
