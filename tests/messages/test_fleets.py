"""``predict`` and ``EvalCallback`` for other agents than a team with messages was trained with."""

from functools import partial

import numpy as np
import pytest
from stable_baselines3.common.callbacks import EvalCallback

from sb3_marl import IPPO, MAPPO, evaluate_agents, make_vec_env
from sb3_marl.wrappers import FixedAgents
from tests.games import Game, team
from tests.helpers import act
from tests.messages.games import SEEN, links_of, noisy, observations_of, robots, with_flags


def build(env, policy="MlpPolicy"):
    options = {"net_arch": [8], "message_size": 2}
    return IPPO(policy, env, policy_groups="shared", n_steps=4, batch_size=4, policy_kwargs=options, seed=0)


def test_the_lstms_go_on_when_a_new_agent_arrives():
    model = build(noisy(robots(2)), "MlpLstmPolicy")
    _, state = model.predict(observations_of(robots(2)))
    by_agent = {agent: state[0][:, index] for index, agent in enumerate(robots(2))}
    later = observations_of(robots(3), seed=1)
    np.testing.assert_equal(act(model, later, state=state), act(model, later, state=by_agent))
    assert np.any(act(model, later, state=state)["robot_0"] != act(model, later, state={})["robot_0"])


def test_a_new_agent_that_is_asked_alone_is_told_that_it_hears_nobody():
    with pytest.warns(UserWarning, match="hear only those in the same call"):
        act(build(noisy(robots(2))), observations_of(["robot_5"]))


def test_flags_beside_an_action_mask_do_not_follow_the_order_of_the_call():
    observations = observations_of(robots(4), {"robot_0": ["robot_3"]})
    wrapped = {agent: {"observation": observations[agent]} for agent in reversed(robots(4))}
    expected, actions = (act(build(noisy(robots(2), with_flags(2))), each) for each in (observations, wrapped))
    np.testing.assert_allclose(actions["robot_0"], expected["robot_0"], atol=1e-7)


def test_eval_callback_plays_a_larger_fleet_as_evaluate_agents_does():
    observations = observations_of(robots(4), {"robot_0": ["robot_3"]})
    game = Game(team(*robots(4), observed=with_flags(4), action=SEEN), 1, lambda _, agent: observations[agent])
    model = build(noisy(robots(2), with_flags(2))).learn(4)
    evaluate_agents(model, game, 1)
    model.learn(4, callback=EvalCallback(make_vec_env(lambda: game, 1), eval_freq=3, n_eval_episodes=1, verbose=0))
    expected, played = game.actions_of("robot_0")
    np.testing.assert_allclose(played, expected, atol=1e-7)


def test_a_fleet_in_which_one_role_grows_and_another_shrinks_is_evaluated_as_one_side():
    model = build(noisy(["scout_0", "scout_1", "worker_0", "worker_1"]))
    observations = observations_of(["scout_0", "worker_0", "worker_1", "worker_2"])
    game = Game(team(*observations, observed=SEEN, action=SEEN), 1, lambda _, agent: observations[agent])
    evaluate_agents(model, game, 1)
    with pytest.warns(UserWarning, match="lacks 'scout_1'"):
        np.testing.assert_allclose(game.actions_of("scout_0")[0], act(model, observations)["scout_0"], atol=1e-7)


def test_eval_callback_refuses_to_let_one_side_play_its_opponents_too():
    model = build(FixedAgents(noisy(robots(4)), {"robot_[23]": "random"}))
    with pytest.raises(ValueError, match="plays one side"):
        model.learn(4, callback=EvalCallback(make_vec_env(lambda: noisy(robots(4)), 1)))


@pytest.mark.filterwarnings("ignore:The model is built anew")
def test_opponents_stay_apart_when_their_teams_shrink_to_one_agent():
    env = noisy(["red_0", "red_1", "blue_0", "blue_1"])
    model = MAPPO("MlpPolicy", env, policy_groups="by_role", critic_scope="role", policy_kwargs={"message_size": 2})
    model.set_env(noisy(["red_0", "blue_0"]))
    assert not links_of(partial(act, model), observations_of(["red_0", "blue_0"]))
