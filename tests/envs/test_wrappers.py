"""Wrappers that change who plays and who is paid."""

import numpy as np
import pytest
from gymnasium.spaces import Discrete
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.vec_env import VecEnvWrapper

from sb3_marl import MADDPG, evaluate_agents, make_vec_env
from sb3_marl.wrappers import FixedAgents, ScoreBy, TeamReward
from tests.games import Game, clock, team
from tests.helpers import ONE
from tests.helpers.buffers import stored

WAGES = {"red_0": 1, "red_1": 3, "blue_0": 8}


def paid(**script):
    return Game(team(*WAGES), length=2, pay=lambda game, agent: WAGES[agent], **script)


def idle(observations):
    return dict.fromkeys(observations, ONE * 0)


@pytest.mark.parametrize(
    ("options", "script", "returns"),
    [
        ({}, {}, [8, 8, 8]),
        ({"pool": "sum"}, {}, [24, 24, 24]),
        ({"teams": "by_role"}, {}, [4, 4, 16]),
        ({}, {"stays": {"blue_0": (0, 1)}}, [4 + 2, 4 + 2, 4 + 2]),
    ],
)
def test_team_reward(options, script, returns):
    result = evaluate_agents(idle, TeamReward(paid(**script), **options), 1)
    assert [result.returns[agent].item() for agent in WAGES] == returns


def test_score_by_changes_the_one_reward_and_no_agents_own():
    env = ScoreBy(paid(), "red_*")
    env.reset()
    env.step(np.zeros((1, 3)))
    _, rewards, _, infos = env.step(np.zeros((1, 3)))
    assert (rewards.item(), infos[0]["episode"]["r"], infos[0]["agent_rewards"].tolist()) == (2, 4, [1, 3, 8])


def test_fixed_agents_are_hidden_from_the_learner():
    env = FixedAgents(make_vec_env(lambda: paid(observe=clock), 2), {"red_1": idle})
    model = MADDPG("MlpPolicy", env, buffer_size=4).learn(4)
    batch = stored(model)
    assert model.agents == ["red_0", "blue_0"]
    assert batch.rewards.tolist() == [[1] * 4, [8] * 4]
    assert batch.next_observations.vectors[0][:, 0].tolist() == [[1, 1, 2, 2]] * 2


def test_learning_goes_on_after_the_last_learner_has_died():
    env = FixedAgents(Game(length=9, stays={"a": (0, 1)}), {"b": idle})
    model = MADDPG("MlpPolicy", env, buffer_size=50, learning_starts=9, batch_size=2, seed=0)
    model.learn(45, log_interval=1)
    assert [episode["agents"].tolist() for episode in model.ep_info_buffer] == [[1]] * 5


def test_a_learner_can_be_the_next_opponent_and_obeys_masks():
    def game():
        mask = {"action_mask": np.int8([0, 0, 1])}
        return Game(team("a", "b", action=Discrete(3)), inform=lambda game, agent: mask)

    snapshot = MADDPG("MlpPolicy", FixedAgents(game(), {"a": lambda observations: {"a": 2}}), buffer_size=9)
    rematch = game()
    MADDPG("MlpPolicy", FixedAgents(rematch, {"b": snapshot}, deterministic=False), buffer_size=9).learn(9)
    assert rematch.actions_of("b") == [2] * 9


@pytest.mark.parametrize(
    ("policies", "message"),
    [
        ({"*": idle}, "none is left to learn"),
        ({"green_*": idle}, "matches no agent"),
        ({"blue_0": 3}, "Cannot drive 'blue_0' with a int"),
        ({"blue_0": lambda observations: {}}, "no action for agent 'blue_0'"),
        ({"blue_0": lambda observations: {"blue_0": np.ones(4)}}, "action of agent 'blue_0' has shape"),
    ],
)
def test_fixed_agents_refusals(policies, message):
    with pytest.raises(ValueError, match=message):
        evaluate_agents(idle, FixedAgents(paid(), policies))


def test_cross_play_needs_a_fitting_model_for_every_agent():
    with pytest.raises(ValueError, match="No model drives 'blue_0'"):
        evaluate_agents({"red_*": idle}, paid())
    with pytest.raises(ValueError, match="cannot drive agent 'blue_0': it was trained for 'a', 'b'"):
        evaluate_agents({"red_*": idle, "blue_0": MADDPG("MlpPolicy", Game(), buffer_size=9)}, paid())


class Bonus(VecEnvWrapper):
    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        observation, rewards, dones, infos = self.venv.step_wait()
        return observation, rewards + 1, dones, infos


def test_a_reward_that_no_agent_would_learn_from_is_refused():
    with pytest.raises(ValueError, match=r"Change info\['agent_rewards'\]"):
        MADDPG("MlpPolicy", Bonus(make_vec_env(Game)), buffer_size=9).learn(1)


def chooser(mask=lambda game, agent: [1, 1, 1]):
    return Game(
        team("a", "b", action=Discrete(3)),
        pay=lambda game, agent: game.actions[agent],
        inform=lambda game, agent: {"action_mask": np.int8(mask(game, agent))},
    )


def test_sampled_actions_follow_the_seed():
    model = MADDPG("MlpPolicy", chooser(), buffer_size=9, seed=0)
    first, again, other = (
        evaluate_agents(model, chooser(), 4, False, seed).returns["a"].tolist() for seed in (0, 0, 1)
    )
    assert first == again != other


def test_a_function_gets_masks_if_it_asks():
    def first_allowed(observations, action_masks):
        return {agent: mask.argmax() for agent, mask in action_masks.items()}

    assert evaluate_agents(first_allowed, chooser(lambda game, agent: [0, 0, 1]), 1).mean == 10


def test_an_empty_mask_at_a_time_limit_is_replaced_by_the_last_one():
    model = MADDPG("MlpPolicy", chooser(lambda game, agent: [0, game.t < 5, 0]), buffer_size=9).learn(5)
    assert stored(model).next_observations.masks[0][0, :, 4].tolist() == [False, True, False]


def test_training_does_not_go_on_from_an_episode_that_evaluation_ended():
    game = Game(observe=clock)
    model = MADDPG("MlpPolicy", game, buffer_size=9).learn(2)
    evaluate_agents(model, game, 1)
    assert stored(model.learn(1, reset_num_timesteps=False)).observations.vectors[0][0, 0].tolist() == [0, 1, 0]


def test_a_callback_may_evaluate_on_the_training_env():
    model = MADDPG("MlpPolicy", Game(observe=clock), buffer_size=9)
    evaluate = ConvertCallback(lambda *args: model.num_timesteps != 2 or bool(evaluate_agents(model, model.env, 1)))
    assert stored(model.learn(4, evaluate)).observations.vectors[0][0, 0].tolist() == [0, 1, 0, 1]
