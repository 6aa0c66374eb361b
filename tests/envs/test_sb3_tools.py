"""Stable-Baselines3's own tools work unchanged."""

import json

import numpy as np
import pytest
from mpe2 import simple_spread_v4
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback, StopTrainingOnMaxEpisodes
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecFrameStack, VecVideoRecorder
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sb3_marl import MADDPG, evaluate_agents, make_vec_env
from tests.games import Game, clock
from tests.helpers import same_weights
from tests.helpers.buffers import stored


def small(env, **settings):
    return MADDPG("MlpPolicy", env, learning_starts=10, batch_size=8, buffer_size=100, seed=0, **settings)


def spread(n_envs=1, source="mpe/simple_spread-v4", **arguments):
    return make_vec_env(source, n_envs, seed=5, env_kwargs={"max_cycles": 5, **arguments})


@pytest.mark.parametrize("source", ["mpe/simple_spread-v4", "batched/simple_spread"])
def test_evaluate_policy_agrees_with_evaluate_agents(source):
    model = small(spread(source=source))
    returns, lengths = evaluate_policy(model, spread(3, source), 3, return_episode_rewards=True)
    ours = evaluate_agents(model, spread(2, source), 3, seed=5)
    np.testing.assert_allclose(returns, np.mean(list(ours.returns.values()), axis=0), rtol=1e-5)
    assert lengths == ours.lengths.tolist() == [5] * 3
    assert f"mean over agents  {ours.mean:6.2f}" in str(ours)


def test_evaluation_equals_a_plain_pettingzoo_loop():
    env = simple_spread_v4.parallel_env(max_cycles=5, continuous_actions=True)
    model, returns = small(env), dict.fromkeys(env.possible_agents, 0.0)
    observations, _ = env.reset(seed=8)
    while env.agents:
        observations, rewards, *_ = env.step(model.predict(observations, deterministic=True)[0])
        returns = {agent: returns[agent] + rewards[agent] for agent in returns}
    assert {a: r[1] for a, r in evaluate_agents(model, env, 2, seed=7).returns.items()} == pytest.approx(returns)


def test_callbacks_progress_bar_and_tensorboard(tmp_path, capsys):
    callbacks = [
        CheckpointCallback(10, str(tmp_path), save_replay_buffer=True),
        EvalCallback(spread(), n_eval_episodes=1, eval_freq=5, best_model_save_path=str(tmp_path), verbose=0),
        StopTrainingOnMaxEpisodes(4),
    ]
    model = small(spread(2), tensorboard_log=str(tmp_path)).learn(100, callbacks, log_interval=2, progress_bar=True)
    assert model.num_timesteps == 40
    assert "40/100" in capsys.readouterr().out

    loaded = MADDPG.load(tmp_path / "rl_model_40_steps")
    loaded.load_replay_buffer(tmp_path / "rl_model_replay_buffer_40_steps.pkl")
    assert same_weights(loaded, model)
    assert loaded.replay_buffer.size() == 40
    assert MADDPG.load(tmp_path / "best_model").agents == model.agents
    tags = EventAccumulator(str(tmp_path / "MADDPG_1")).Reload().Tags()["scalars"]
    assert {"rollout/ep_rew/agent_2", "rollout/ep_rew_mean", "eval/mean_reward", "train/critic_loss"} <= set(tags)


@pytest.mark.parametrize("source", ["mpe/simple_spread-v4", "batched/simple_spread"])
def test_video_recorder(source, tmp_path):
    env = VecVideoRecorder(spread(1, source, render_mode="rgb_array"), str(tmp_path), lambda step: step == 0, 3)
    small(env).learn(5)
    env.close()
    (video,) = tmp_path.glob("*.mp4")
    assert video.stat().st_size > 1000


def test_frame_stack():
    model = small(VecFrameStack(make_vec_env(lambda: Game(length=3, observe=clock)), 2)).learn(15)
    assert stored(model).next_observations.vectors[0][0, :, :4].T.tolist() == [[0, 1], [1, 2], [2, 3], [0, 1]]
    with pytest.raises(ValueError, match="stacks 1 frames, where the model needs 2"):
        evaluate_agents(model, Game())


@pytest.mark.parametrize("env", [Game, "batched/simple_spread"])
def test_evaluate_policy_gives_what_json_takes(env):
    venv = make_vec_env(env, 2)
    model = small(venv)
    for by_episode in (False, True):
        result = evaluate_policy(model, venv, 2, return_episode_rewards=by_episode)
        assert json.loads(json.dumps(result)) == list(result)
