"""An AEC env only observes its waiting agents on request, and each way to play a team with messages must ask."""

import numpy as np
import pytest
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_marl import IPPO, evaluate_agents, make_vec_env
from sb3_marl.wrappers import FixedAgents
from tests.messages.games import Whisper


def build(env):
    options = {"net_arch": [8], "message_size": 2, "normalize_observations": False}
    groups = {"message_groups": {"pair": ["spy", "guesser"]}}
    return IPPO("MlpPolicy", env, n_steps=2, batch_size=2, learning_rate=1e-12, policy_kwargs=options | groups, seed=0)


def by_evaluate_agents(model, env):
    evaluate_agents(model, env, 1)


def by_eval_callback(model, env):
    model.learn(2, callback=EvalCallback(env, eval_freq=2, n_eval_episodes=1, verbose=0))


def by_own_loop_after_another_team(model, env):
    evaluate_agents("random", env, 1)
    evaluate_policy(model, env, 1)


def by_fixed_agents(model, env):
    evaluate_agents("random", FixedAgents(env, {("spy", "guesser"): model}), 1)


def by_fixed_agents_swapped_in_training(model, env):
    fixed = FixedAgents(env, {("spy", "guesser"): "random"})
    IPPO("MlpPolicy", fixed, n_steps=2, batch_size=2).learn(2)
    fixed.set_policies({("spy", "guesser"): model})
    for _ in range(2):
        fixed.step(np.zeros((1, 2), np.float32))


@pytest.mark.filterwarnings("ignore:Nothing has been learned")
@pytest.mark.parametrize(
    "play",
    [
        by_evaluate_agents,
        by_eval_callback,
        by_own_loop_after_another_team,
        by_fixed_agents,
        by_fixed_agents_swapped_in_training,
    ],
)
def test_a_waiting_agent_tells_what_it_sees_now(play):
    game = Whisper(sign=1)
    play(build(Whisper(sign=1)), make_vec_env(lambda: game, 1))
    before, after = game.guesses[-2:]
    assert np.abs(after - before).max() > 1e-6
